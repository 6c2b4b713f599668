//! What the driver knows about the calling process.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Code, INVALID_CONTEXT, INVALID_DEVICE, NO_DEVICE, NOT_INITIALIZED, OUT_OF_MEMORY};
use crate::{Card, Share, World};

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);

thread_local! {
    /// This thread's contexts, with the current one last.
    pub static STACK: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

pub struct Driver {
    pid: u32,
    pub world: World,
    share: Share,
    /// The visible cards, by ordinal.
    pub cards: Vec<Card>,
    pub contexts: BTreeMap<usize, Context>,
    /// By address or handle.
    pub blocks: BTreeMap<u64, Block>,
    next_address: u64,
}

pub struct Context {
    pub ordinal: i32,
    /// How often a primary context has been retained. `None` for any other.
    pub retained: Option<u32>,
    /// It holds its overhead.
    pub active: bool,
}

/// Memory that goes with its context.
pub struct Block {
    pub context: usize,
    pub ordinal: i32,
    pub bytes: u64,
}

fn lock() -> MutexGuard<'static, Option<Driver>> {
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn init() -> Result<(), Code> {
    let mut driver = lock();
    if driver.is_none() {
        let world = World::from_env().ok_or(NO_DEVICE)?;
        let cards = visible_cards(&world);
        let share = world.join().ok().filter(|_| !cards.is_empty()).ok_or(NO_DEVICE)?;
        *driver = Some(Driver {
            pid: std::process::id(),
            world,
            share,
            cards,
            contexts: BTreeMap::new(),
            blocks: BTreeMap::new(),
            next_address: 0x7000_0000_0000,
        });
    }
    Ok(())
}

/// As with the real driver, nothing works in a child that was forked after `cuInit`.
pub fn with(call: impl FnOnce(&mut Driver) -> Result<(), Code>) -> Code {
    let mut driver = lock();
    let driver = driver.as_mut().filter(|driver| driver.pid == std::process::id());
    driver.ok_or(NOT_INITIALIZED).and_then(call).err().unwrap_or(0)
}

/// Fastest first (here: largest) unless told otherwise, then narrowed by `CUDA_VISIBLE_DEVICES`.
fn visible_cards(world: &World) -> Vec<Card> {
    let mut cards = world.cards(&world.settings());
    cards.retain(|card| !card.lost);
    cards.sort_by_key(|card| card.bus);
    if std::env::var("CUDA_DEVICE_ORDER").as_deref() != Ok("PCI_BUS_ID") {
        cards.sort_by_key(|card| Reverse(card.total));
    }
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else { return cards };
    let find = |entry: &str| match entry.parse::<usize>() {
        Ok(index) => cards.get(index),
        Err(_) => cards.iter().find(|card| entry.starts_with("GPU-") && card.uuid_text().starts_with(entry)),
    };
    list.split(',').map_while(|entry| find(entry.trim()).cloned()).collect()
}

impl Driver {
    pub fn card(&self, ordinal: i32) -> Result<&Card, Code> {
        usize::try_from(ordinal).ok().and_then(|ordinal| self.cards.get(ordinal)).ok_or(INVALID_DEVICE)
    }

    /// The current context and its device.
    pub fn current(&self) -> Result<(usize, i32), Code> {
        let handle = STACK.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)?;
        self.contexts
            .get(&handle)
            .filter(|context| context.active)
            .map(|it| (handle, it.ordinal))
            .ok_or(INVALID_CONTEXT)
    }

    pub fn take(&mut self, ordinal: i32, bytes: u64) -> Result<(), Code> {
        let card = self.card(ordinal)?.clone();
        self.share.take(&card, bytes).then_some(()).ok_or(OUT_OF_MEMORY)
    }

    pub fn give_back(&mut self, ordinal: i32, bytes: u64) {
        self.share.give_back(&self.cards[ordinal as usize], bytes);
    }

    /// A range of addresses, or a handle, that has never been used.
    pub fn fresh_address(&mut self, bytes: u64) -> u64 {
        let address = self.next_address;
        self.next_address += bytes.clamp(1, 1 << 44).next_multiple_of(512);
        address
    }
}
