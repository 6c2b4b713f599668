//! The file that a lease's processes and its wrapper all map.
//!
//! There is no shared total and no lock. A process adds to its own slot, sums all slots, and takes the addition back if
//! the sum is too large; so two that race may both be refused for an instant, but never both allowed. A slot is live
//! while its process holds a POSIX lock on one byte of the file, which the kernel drops when that process dies.
//!
//! Sizes are in bytes. The layout is private to one build: a job's guard and its wrapper come from the same binary.

use core::ffi::{c_int, c_short};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

/// How many processes of one lease can use CUDA at once under the guard. Any more go uncounted.
pub const SLOTS: usize = 1024;
const MAGIC: u64 = u64::from_le_bytes(*b"gpulgd01");
const MAX_SEATS: u64 = 64;
const REFUSALS_KEPT: usize = 8;

unsafe extern "C" {
    fn fcntl(descriptor: c_int, command: c_int, ...) -> c_int;
}

#[repr(C, align(64))]
pub struct Header {
    magic: AtomicU64,
    seats: AtomicU64,
    /// Slots from here on have never been used.
    slots_used: AtomicU64,
    /// Changes whenever a context or a process comes or goes.
    pub epoch: AtomicU64,
    /// A process that wants the wrapper's help takes the next number, rings the bell, and waits for it to be answered.
    pub asked: AtomicU64,
    pub answered: AtomicU64,
    /// Wrappers compare the counts with NVML over numbered windows. The epoch and `asked` are as the window opened.
    pub window: AtomicU64,
    pub window_epoch: AtomicU64,
    pub window_asked: AtomicU64,
    /// The last answer was given without hearing from the agent.
    pub unsure: AtomicU64,
    /// How many allocations have failed.
    pub refusals: AtomicU64,
    /// The number of the last refusal, or zero if the job has allocated since.
    pub standing: AtomicU64,
    log: [[AtomicU64; 6]; REFUSALS_KEPT],
}

/// One leased card.
#[repr(C, align(64))]
pub struct Seat {
    /// Zero if the card's UUID is not in the usual form.
    pub uuid: [AtomicU64; 2],
    pub limit: AtomicU64,
    /// What the limit may grow to.
    pub ceiling: AtomicU64,
    /// What a process waits for the limit to reach.
    pub wanted: AtomicU64,
    /// What a context is taken to cost until NVML has shown it.
    pub estimate: AtomicU64,
    /// The largest total, ever and since the wrapper last looked.
    pub peak: AtomicU64,
    pub recent_peak: AtomicU64,
}

/// One process on one card.
#[repr(C, align(64))]
pub struct Cell {
    /// Set in a slot's first cell.
    live: AtomicU64,
    pub allocated: AtomicU64,
    /// The part of `allocated` that the card may not hold yet: managed memory, and graphs that have not run.
    pub soft: AtomicU64,
    /// The most that was allocated, and the least that was not soft, since the wrapper last looked.
    pub high: AtomicU64,
    pub low: AtomicU64,
    /// Contexts, kernels and all else that no hook sees.
    pub overhead: AtomicU64,
    pub contexts: AtomicU64,
    /// `overhead` comes from NVML.
    pub measured: AtomicU64,
}

/// An allocation that failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Refusal {
    /// `None` for a card outside the lease.
    pub seat: Option<usize>,
    /// The guard let it through, and the driver refused.
    pub by_driver: bool,
    pub asked: u64,
    /// By the whole lease, overhead included.
    pub held: u64,
    pub overhead: u64,
    pub limit: u64,
    /// Milliseconds on the monotonic clock.
    pub at: u64,
}

#[derive(Clone, Copy)]
pub struct Counters {
    pub header: &'static Header,
    pub seats: &'static [Seat],
    cells: &'static [Cell],
    descriptor: c_int,
}

impl Cell {
    pub fn add(&self, bytes: u64, soft: bool) {
        if soft {
            self.soft.fetch_add(bytes, SeqCst);
        }
        self.allocated.fetch_add(bytes, SeqCst);
    }

    pub fn subtract(&self, bytes: u64, soft: bool) {
        // A process that has closed the file loses its lock, and a sweep then empties its slot under it.
        let lower =
            |counter: &AtomicU64| _ = counter.fetch_update(SeqCst, SeqCst, |held| Some(held.saturating_sub(bytes)));
        lower(&self.allocated);
        if soft {
            lower(&self.soft);
        }
        let firm = self.firm();
        if firm < self.low.load(Relaxed) {
            self.low.fetch_min(firm, SeqCst);
        }
    }

    /// What the card certainly holds.
    pub fn firm(&self) -> u64 {
        self.allocated.load(SeqCst).saturating_sub(self.soft.load(SeqCst))
    }

    fn clear(&self) {
        let Cell { live, allocated, soft, high, low, overhead, contexts, measured } = self;
        [allocated, soft, high, low, overhead, contexts, measured, live].iter().for_each(|it| it.store(0, SeqCst));
    }
}

pub fn raise(most: &AtomicU64, value: u64) {
    if value > most.load(Relaxed) {
        most.fetch_max(value, SeqCst);
    }
}

impl Counters {
    pub const fn bytes_for(seats: usize) -> usize {
        size_of::<Header>() + seats * (size_of::<Seat>() + SLOTS * size_of::<Cell>())
    }

    /// Reads a mapping as counters, first marking it as such if `new_with_seats` is given.
    ///
    /// # Safety
    /// `mapping` must be a shared, writable mapping of `length` bytes of the open file `descriptor`. Both must last for
    /// the rest of the process.
    pub unsafe fn at(
        mapping: *mut u8,
        length: usize,
        descriptor: c_int,
        new_with_seats: Option<usize>,
    ) -> Option<Counters> {
        // SAFETY: the mapping is page-aligned and long enough, and any bytes are valid atomics.
        let header = (length >= size_of::<Header>()).then(|| unsafe { &*mapping.cast::<Header>() })?;
        if let Some(seats) = new_with_seats {
            header.seats.store(seats as u64, SeqCst);
            header.magic.store(MAGIC, SeqCst);
        }
        let seats = header.seats.load(SeqCst).min(MAX_SEATS) as usize;
        if header.magic.load(SeqCst) != MAGIC || seats == 0 || length < Self::bytes_for(seats) {
            return None;
        }
        // SAFETY: as above.
        unsafe {
            let first_seat = mapping.add(size_of::<Header>()).cast::<Seat>();
            let cells = core::slice::from_raw_parts(first_seat.add(seats).cast::<Cell>(), seats * SLOTS);
            Some(Counters { header, seats: core::slice::from_raw_parts(first_seat, seats), cells, descriptor })
        }
    }

    /// A process's cell for each seat.
    pub fn slot(&self, slot: usize) -> &'static [Cell] {
        self.cells.chunks_exact(self.seats.len()).nth(slot).unwrap_or_default()
    }

    /// Every process's cell for a seat.
    pub fn cells(&self, seat: usize) -> impl Iterator<Item = &'static Cell> + use<> {
        let (cells, seats) = (self.cells, self.seats.len());
        (0..self.header.slots_used.load(SeqCst) as usize).map_while(move |slot| cells.get(slot * seats + seat))
    }

    pub fn sum(&self, seat: usize, of: impl Fn(&Cell) -> u64) -> u64 {
        self.cells(seat).fold(0, |sum, cell| sum.saturating_add(of(cell)))
    }

    /// All that counts against a seat's limit.
    pub fn total(&self, seat: usize) -> u64 {
        self.sum(seat, |cell| cell.allocated.load(SeqCst).saturating_add(cell.overhead.load(SeqCst)))
    }

    /// Charges `cell` if the total stays within the limit plus `allowance`, and gives that total.
    pub fn try_charge(&self, seat: usize, cell: &Cell, bytes: u64, soft: bool, allowance: u64) -> Option<u64> {
        let limit = || Some(self.seats.get(seat)?.limit.load(SeqCst).saturating_add(allowance));
        // A wild size must not wrap the counter, nor hold up the others for an instant.
        limit().filter(|limit| bytes <= *limit)?;
        cell.add(bytes, soft);
        let total = self.total(seat);
        // The limit is read after the addition, and the wrapper sums after lowering it, so one of them sees the other.
        if limit().is_some_and(|limit| total <= limit) {
            raise(&cell.high, cell.allocated.load(Relaxed));
            return Some(total);
        }
        cell.subtract(bytes, soft);
        None
    }

    /// Changes a seat's limit, unless that would put it below the total.
    pub fn try_limit(&self, seat: usize, bytes: u64) -> bool {
        let limit = &self.seats[seat].limit;
        let before = limit.swap(bytes, SeqCst);
        let fits = bytes >= before || self.total(seat) <= bytes;
        if !fits {
            limit.store(before, SeqCst);
        }
        fits
    }

    fn lock(&self, slot: usize, take: bool) -> bool {
        #[repr(C)]
        struct Lock(c_short, c_short, i64, i64, c_int);
        const SET_LOCK: c_int = 6;
        let kind = if take { 1 } else { 2 };
        // SAFETY: `Lock` is the kernel's `struct flock` on 64-bit Linux: kind, whence, start, length, PID.
        unsafe { fcntl(self.descriptor, SET_LOCK, &Lock(kind, 0, slot as i64, 1, 0)) == 0 }
    }

    fn vacate(&self, slot: usize) {
        self.slot(slot).iter().rev().for_each(Cell::clear);
        self.header.epoch.fetch_add(1, SeqCst);
    }

    /// Takes a slot for the calling process, until it exits or runs another program.
    pub fn claim(&self) -> Option<usize> {
        let slot = (0..SLOTS).find(|slot| self.lock(*slot, true))?;
        self.vacate(slot);
        self.slot(slot).first()?.live.store(1, SeqCst);
        self.header.slots_used.fetch_max(slot as u64 + 1, SeqCst);
        Some(slot)
    }

    /// Gives back what dead processes held. Only one thread of a process may do this at a time, since they share its locks.
    pub fn sweep(&self, own: Option<usize>) {
        for (slot, cell) in self.cells(0).enumerate() {
            if Some(slot) != own && cell.live.load(SeqCst) != 0 && self.lock(slot, true) {
                self.vacate(slot);
                self.lock(slot, false);
            }
        }
    }

    /// Returns the refusal's number.
    pub fn log_refusal(&self, refusal: Refusal) -> u64 {
        let Refusal { seat, by_driver, asked, held, overhead, limit, at } = refusal;
        let number = self.header.refusals.fetch_add(1, SeqCst) + 1;
        let place = seat.map_or(0, |seat| seat as u64 + 1) << 1 | u64::from(by_driver);
        let entry = &self.header.log[number as usize % REFUSALS_KEPT];
        entry.iter().zip([place, asked, held, overhead, limit, at]).for_each(|(word, value)| word.store(value, SeqCst));
        self.header.standing.store(number, SeqCst);
        number
    }

    /// The last refusal, if the job has not got over it.
    pub fn standing_refusal(&self) -> Option<Refusal> {
        let number = Some(self.header.standing.load(SeqCst)).filter(|number| *number != 0)?;
        let entry = &self.header.log[number as usize % REFUSALS_KEPT];
        let [place, asked, held, overhead, limit, at] = entry.each_ref().map(|word| word.load(SeqCst));
        let seat = (place as usize >> 1).checked_sub(1).filter(|seat| *seat < self.seats.len());
        Some(Refusal { seat, by_driver: place & 1 == 1, asked, held, overhead, limit, at })
    }
}
