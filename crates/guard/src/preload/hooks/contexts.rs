//! Contexts, which cost memory and free theirs when they go, and the size of the card as the job sees it.

use core::sync::atomic::Ordering::SeqCst;

use super::{Argument, hooks};
use crate::counters::raise;
use crate::preload::books::{Charge, Context, Owner, Place};
use crate::preload::budget::Guard;
use crate::preload::driver::{self, ask};
use crate::preload::{Code, OUT_OF_MEMORY};

hooks! {
    [cuCtxCreate_v2](context: Argument<usize>, flags: u32, device: i32) |guard, real| guard.create(context, device, None, real);
    [cuCtxCreate_v3](context: Argument<usize>, affinity: usize, count: i32, flags: u32, device: i32)
        |guard, real| guard.create(context, device, None, real);
    [cuCtxCreate_v4](context: Argument<usize>, parameters: usize, flags: u32, device: i32)
        |guard, real| guard.create(context, device, None, real);
    [cuCtxDestroy, cuCtxDestroy_v2](context: usize) |guard, real| guard.destroy(context, real());
    [cuDevicePrimaryCtxRetain](context: Argument<usize>, device: i32) |guard, real| guard.retain(context, device, real);
    [cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2](device: i32) |guard, real| guard.release(device, true, real());
    [cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2](device: i32) |guard, real| guard.release(device, false, real());
    [cuDeviceTotalMem_v2](total: Argument<u64>, device: i32) |guard, real| guard.total_memory(total, device, real());
    [cuMemGetInfo_v2](free: Argument<u64>, total: Argument<u64>) |guard, real| guard.memory_info(free, total, real());
}

impl Guard {
    /// The calling thread's context and its card. `None` if it has none, which the driver will tell it.
    pub(super) fn current(&self) -> Option<(usize, Place)> {
        let handle = driver::current_context();
        let known =
            |handle| self.books.with(|books| books.contexts.get(&handle).filter(|it| it.charged).map(|it| it.place));
        match handle.and_then(known) {
            Some(place) => Some((handle?, place)),
            None => self.discover(handle),
        }
    }

    /// A context that came by a route that no hook sees, or that is in use again after a reset.
    #[cold]
    fn discover(&self, handle: Option<usize>) -> Option<(usize, Place)> {
        let place = match driver::current_device() {
            Some(device) => self.place_of(device),
            // A driver that cannot say which device is current is taken to mean the first.
            None if handle.is_some() || !ask!(cuCtxGetCurrent(&mut 0 => &mut usize)) => self.place_of(0),
            None => return None,
        };
        // A second one may be a view of the first, as a green context is, and cost nothing.
        if let (Some(handle), Some(seat)) = (handle, place.filter(|seat| self.cell(*seat).contexts.load(SeqCst) == 0)) {
            self.enter(handle, seat, None);
            self.have_measured(true);
        }
        Some((handle.unwrap_or(0), place))
    }

    fn estimate(&self, seat: usize) -> u64 {
        self.counters.seats[seat].estimate.load(SeqCst)
    }

    /// Charges a context's overhead, unless another thread just has.
    fn enter(&self, handle: usize, seat: usize, primary: Option<i32>) {
        self.books.with(|books| {
            let context =
                books.contexts.entry(handle).or_insert(Context { place: Some(seat), primary: None, charged: false });
            if let Some(device) = primary {
                context.primary.get_or_insert((device, 0)).1 += 1;
            }
            if !core::mem::replace(&mut context.charged, true) {
                let cell = self.cell(seat);
                cell.measured.store(0, SeqCst);
                cell.overhead.fetch_add(self.estimate(seat), SeqCst);
                cell.contexts.fetch_add(1, SeqCst);
                self.counters.header.epoch.fetch_add(1, SeqCst);
            }
        });
    }

    fn create(&self, context: Argument<usize>, device: i32, primary: Option<i32>, real: impl FnOnce() -> Code) -> Code {
        let place = self.place_of(device);
        if place.is_none() && !ask!(cuDeviceGet(&mut 0 => &mut i32, device => i32)) {
            return real();
        }
        // The estimate may be too high, so only a part of it must fit until the context has been measured.
        let estimate = place.map_or(0, |seat| self.estimate(seat));
        let charge = match self.reserve(place, estimate / 4, true) {
            Ok(reserved) => reserved.charge,
            Err(code) => return code,
        };
        let code = real();
        self.refund(charge);
        if code != 0 {
            return if code == OUT_OF_MEMORY { self.refuse(place, estimate, true) } else { code };
        }
        let (handle, cell, nothing) = (context.get(), self.cell(charge.seat), Charge { bytes: 0, ..charge });
        self.enter(handle, charge.seat, primary);
        self.have_measured(true);
        raise(&self.counters.seats[charge.seat].recent_peak, self.counters.total(charge.seat));
        let cost = cell.overhead.load(SeqCst) / cell.contexts.load(SeqCst).max(1);
        if cell.measured.load(SeqCst) == 0 || self.try_reserve(nothing, 0).or_else(|| self.make_room(nothing)).is_some()
        {
            return 0;
        }
        match primary {
            Some(_) => self.release(device, true, (!ask!(cuDevicePrimaryCtxRelease_v2(device => i32))).into()),
            None => self.destroy(handle, (!ask!(cuCtxDestroy_v2(handle => usize))).into()),
        };
        self.refuse(place, cost, false)
    }

    fn primary(&self, device: i32) -> Option<(usize, bool)> {
        let is_it = |context: &Context| context.primary.is_some_and(|(own, _)| own == device);
        self.books
            .with(|books| books.contexts.iter().find(|(_, it)| is_it(it)).map(|(handle, it)| (*handle, it.charged)))
    }

    fn retain(&self, context: Argument<usize>, device: i32, real: impl FnOnce() -> Code) -> Code {
        let (Some((_, true)), Some(seat)) = (self.primary(device), self.place_of(device)) else {
            return self.create(context, device, Some(device), real);
        };
        let code = real();
        if code == 0 {
            self.enter(context.get(), seat, Some(device));
        }
        code
    }

    /// A primary context is torn down by its last release, and by a reset, which drops no reference.
    fn release(&self, device: i32, drops_reference: bool, code: Code) -> Code {
        let Some((handle, _)) = self.primary(device).filter(|_| code == 0) else { return code };
        let references = self.books.with(|books| {
            let (_, references) = books.contexts.get_mut(&handle)?.primary.as_mut()?;
            *references = references.saturating_sub(drops_reference.into());
            Some(*references)
        });
        let mut active = 0;
        if references == Some(0) {
            // A reference may have been taken by a route that no hook sees.
            ask!(cuDevicePrimaryCtxGetState(device => i32, &mut 0 => &mut u32, &mut active => &mut i32));
        }
        if !drops_reference || (references == Some(0) && active == 0) {
            self.tear_down(handle);
        }
        code
    }

    fn destroy(&self, handle: usize, code: Code) -> Code {
        if code == 0 {
            self.tear_down(handle);
            self.books.with(|books| books.contexts.remove(&handle));
        }
        code
    }

    /// Pools and virtual memory outlive a context.
    fn tear_down(&self, handle: usize) {
        self.books.with(|books| {
            books.blocks.retain(|_, block| {
                let goes = matches!(block.owner, Owner::Context(own) if own == handle);
                if goes {
                    self.refund(block.charge);
                }
                !goes
            });
            if let Some(context) = books.contexts.get_mut(&handle).filter(|context| context.charged)
                && let Some(cell) = context.place.map(|seat| self.cell(seat))
            {
                context.charged = false;
                self.counters.header.epoch.fetch_add(1, SeqCst);
                let (contexts, overhead) = (cell.contexts.fetch_sub(1, SeqCst), cell.overhead.load(SeqCst));
                cell.overhead.store(overhead - overhead / contexts.max(1), SeqCst);
            }
        });
    }

    fn total_memory(&self, total: Argument<u64>, device: i32, code: Code) -> Code {
        if code == 0 {
            total.set(total.get().min(self.place_of(device).map_or(0, |seat| self.limit(seat))));
        }
        code
    }

    fn memory_info(&self, free: Argument<u64>, total: Argument<u64>, code: Code) -> Code {
        if let Some((_, place)) = (code == 0).then(|| self.current()).flatten() {
            self.tidy(false);
            let (limit, held) = place.map_or((0, 0), |seat| (self.limit(seat), self.counters.total(seat)));
            free.set(free.get().min(limit.saturating_sub(held)));
            total.set(total.get().min(limit));
        }
        code
    }
}
