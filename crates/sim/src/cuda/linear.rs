//! Memory that belongs to a context.

use super::driver::{Block, Driver, Form, LARGEST_RANGE, with};
use super::{Code, OUT_OF_MEMORY, valid, written};
use crate::out::Out;

const PITCH_ALIGNMENT: u64 = 512;

impl Driver {
    /// The card holds `resident` of the bytes.
    pub(super) fn allocate(&mut self, address: &Out<u64>, form: Form, bytes: u64, resident: u64) -> Result<(), Code> {
        let (context, ordinal) = self.current()?;
        written(address.put(0).filter(|()| bytes > 0))?;
        if bytes > LARGEST_RANGE {
            return Err(OUT_OF_MEMORY);
        }
        self.take(ordinal, resident)?;
        let fresh = self.fresh_address(bytes);
        self.blocks.insert(fresh, Block { context, ordinal, bytes: resident, form });
        written(address.put(fresh))
    }

    /// `None` if there is no such block.
    pub(super) fn free(&mut self, address: u64, form: Form) -> Option<()> {
        let &Block { ordinal, bytes, .. } = self.blocks.get(&address).filter(|block| block.form == form)?;
        self.blocks.remove(&address);
        self.give_back(ordinal, bytes);
        Some(())
    }

    /// Either kind of free takes either kind of address.
    pub(super) fn free_address(&mut self, address: u64, ordered: bool) -> Result<(), Code> {
        valid(address == 0 || self.free(address, Form::Linear).or_else(|| self.free_pooled(address, ordered)).is_some())
    }
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: u64) -> Code {
    with(|driver| driver.allocate(&address, Form::Linear, bytes, bytes))
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuMemAllocPitch_v2(
    address: Out<u64>,
    pitch: Out<u64>,
    width: u64,
    height: u64,
    element: u32,
) -> Code {
    with(|driver| {
        valid(matches!(element, 4 | 8 | 16))?;
        let row = width.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(OUT_OF_MEMORY)?;
        written(pitch.put(row))?;
        let bytes = row.saturating_mul(height);
        driver.allocate(&address, Form::Linear, bytes, bytes)
    })
}

/// Pages move to the card when a kernel touches them, which here is never.
#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuMemAllocManaged(address: Out<u64>, bytes: u64, flags: u32) -> Code {
    with(|driver| valid(matches!(flags, 1 | 2)).and_then(|()| driver.allocate(&address, Form::Linear, bytes, 0)))
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuMemFree_v2(address: u64) -> Code {
    with(|driver| driver.free_address(address, false))
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Code {
    with(|driver| {
        let card = driver.card(driver.current()?.1)?;
        free.put(driver.world.free(card));
        total.put(card.total - card.reserved);
        Ok(())
    })
}
