//! The guard's counts beside NVML's figures.
//!
//! Wrappers are told what NVML shows, to correct the guard's idea of overhead. Where NVML cannot say who uses what, the
//! guard's count stands in. A count may be used only if it held all through the reading, so such a reading waits a
//! moment for the wrappers' answers.

use std::cmp::Reverse;
use std::time::Duration;

use gpulease_core::accounting::capacity;
use gpulease_core::hold::{Count, Measure, Measured, Tally, ToWrapper};
use gpulease_core::{Culprit, DeviceReading, LeaseId, Mib, Now, ProcessId, Reading, Seat, Tick, Usage};

use super::watchdog::SLACK;
use super::{Action, Core, Journal, Stay};

/// Readings that nobody waits for are passed on no more often than this.
const TELL_EVERY: Duration = Duration::from_millis(900);

/// With less than this unaccounted for, a lease that NVML does not list holds nothing.
const NOISE: Mib = Mib(32);

const NAMED: usize = 3;

/// One lease's exchange with its wrapper.
#[derive(Debug, Default)]
pub(super) struct Counting {
    latest: Option<Count>,
    /// The job waits for the next reading.
    urgent: bool,
    /// The window and `urgent`, as they were when the present reading began.
    at_start: (u64, bool),
    /// For each seat, the least that it has held since then.
    floors: Vec<Mib>,
    /// The wrapper has yet to answer, and is sent no more until it has.
    awaited: bool,
    told_at: Tick,
    /// The guest that asked last, and so is the one to answer.
    asker: Option<ProcessId>,
}

impl Counting {
    /// A wrapper has come or gone, and no answer may be on its way.
    pub fn forget_wrapper(&mut self) {
        (self.awaited, self.floors) = (false, Vec::new());
    }

    pub fn reading_begins(&mut self) {
        self.at_start = (self.latest.as_ref().map_or(0, |count| count.window), std::mem::take(&mut self.urgent));
        self.floors.fill(Mib::MAX);
    }

    fn tally(&self, seat: usize) -> Tally {
        self.latest.as_ref().and_then(|count| count.seats.get(seat)).copied().unwrap_or_default()
    }
}

impl Stay {
    /// The seats for which only the guard can speak, with their places in the reading.
    fn unattributed<'a>(&'a self, reading: &'a Reading) -> impl Iterator<Item = (usize, usize)> + 'a {
        let seats = self.tenancy.lease.seats.iter().enumerate().filter(|_| self.counting.latest.is_some());
        seats.filter_map(|(seat, own)| {
            let (at, card) = reading.devices.iter().enumerate().find(|(_, card)| card.device.uuid == own.uuid)?;
            (card.used_by(self.tenancy.lease.id()) == Mib::ZERO && card.anonymous() > Mib::ZERO).then_some((seat, at))
        })
    }
}

impl<J: Journal> Core<J> {
    pub fn on_count(&mut self, id: LeaseId, guest: Option<ProcessId>, count: Count, now: Now) {
        let Some(stay) = self.stays.get_mut(&id).filter(|stay| stay.is_held()) else { return };
        stay.tenancy.lease.raise_peaks(count.seats.iter().map(|tally| tally.peak));
        let counting = &mut stay.counting;
        counting.floors.resize(count.seats.len(), Mib::ZERO);
        counting.floors.iter_mut().zip(&count.seats).for_each(|(floor, tally)| *floor = tally.floor.min(*floor));
        if count.urgent {
            (counting.urgent, counting.asker) = (true, guest);
            self.readings.fresh(now.tick);
        } else {
            counting.awaited = false;
        }
        counting.latest = Some(count);
    }

    /// Passes a reading on to the wrappers, and returns the leases whose answers it needs.
    pub(super) fn tell_measurements(&mut self, reading: &Reading, now: Tick) -> Vec<LeaseId> {
        let (mut told, mut needed) = (Vec::new(), Vec::new());
        for (id, stay) in self.stays.iter().filter(|(_, stay)| stay.is_held() && stay.keepers().next().is_some()) {
            let (counting, stands_in) = (&stay.counting, stay.unattributed(reading).next().is_some());
            let (window, urgent) = counting.at_start;
            let active = counting.latest.is_some() || reading.devices.iter().any(|card| card.used_by(*id) > Mib::ZERO);
            if urgent || (active && !counting.awaited && (stands_in || now.since(counting.told_at) >= TELL_EVERY)) {
                let seats = stay.tenancy.lease.seats.iter().map(|seat| self.measure_seat(stay, seat, reading));
                let seats: Vec<Measure> = seats.collect();
                let answerer = stay.keepers().find(|keeper| *keeper == counting.asker).or(stay.keepers().next());
                for keeper in stay.keepers() {
                    let measured =
                        Measured { window: Some(window).filter(|_| Some(keeper) == answerer), seats: seats.clone() };
                    self.actions.push(Action::tell(*id, keeper, ToWrapper::Measured(measured)));
                }
                told.push(*id);
                needed.extend(Some(*id).filter(|_| stands_in && !counting.awaited));
            }
        }
        for id in told {
            self.stays.entry(id).and_modify(|stay| (stay.counting.awaited, stay.counting.told_at) = (true, now));
        }
        needed
    }

    fn measure_seat(&self, stay: &Stay, seat: &Seat, reading: &Reading) -> Measure {
        let Some(card) = reading.device(&seat.uuid).filter(|card| card.fault.is_none()) else {
            return Measure::default();
        };
        let used = card.used_by(stay.tenancy.lease.id());
        Measure {
            used: (used > Mib::ZERO || (card.attributable && card.anonymous() < NOISE)).then_some(used),
            capacity: capacity(&card.device),
            culprits: self.culprits(stay, card, reading),
        }
    }

    /// Who holds memory on a card that the books did not give them when this lease was admitted.
    fn culprits(&self, stay: &Stay, card: &DeviceReading, reading: &Reading) -> Vec<Culprit> {
        let before = stay.admitted_on.as_ref().and_then(|(_, reading)| reading.device(&card.device.uuid));
        let earlier = |pid: u32| before.and_then(|card| card.outsiders.iter().find(|outsider| outsider.pid == pid));
        let counted = self.stays.values().flat_map(|other| {
            let here =
                other.unattributed(reading).filter(|(_, at)| reading.devices[*at].device.uuid == card.device.uuid);
            here.map(|(seat, _)| other.counting.tally(seat).firm)
        });
        let mut unnamed = card.anonymous() - counted.sum() - before.map_or(Mib::ZERO, DeviceReading::anonymous);
        let mut culprits = Vec::new();
        for outsider in card.outsiders.iter().filter(|outsider| !outsider.name.is_empty()) {
            let took = match (outsider.used, earlier(outsider.pid)) {
                (Some(used), earlier) => used - earlier.and_then(|it| it.used).unwrap_or_default(),
                (None, None) => std::mem::take(&mut unnamed),
                (None, Some(_)) => Mib::ZERO,
            };
            culprits.push(Culprit {
                lease: None,
                pid: Some(outsider.pid),
                user: outsider.user.clone(),
                name: outsider.name.clone(),
                took,
            });
        }
        culprits.push(Culprit { lease: None, pid: None, user: String::new(), name: String::new(), took: unnamed });
        for usage in card.usage.iter().filter(|usage| usage.lease != stay.tenancy.lease.id()) {
            let Some(other) = self.stays.get(&usage.lease) else { continue };
            let (ticket, took) = (&other.tenancy.lease.ticket, usage.used - other.budget_on(&card.device.uuid));
            culprits.push(Culprit {
                lease: Some(ticket.id),
                pid: None,
                user: ticket.owner.name.clone(),
                name: ticket.request.name.clone(),
                took,
            });
        }
        culprits.retain(|culprit| culprit.took > SLACK);
        culprits.sort_by_key(|culprit| Reverse(culprit.took));
        culprits.truncate(NAMED);
        culprits
    }

    pub(super) fn awaits_counts(&self, leases: &[LeaseId]) -> bool {
        leases
            .iter()
            .filter_map(|id| self.stays.get(id))
            .any(|stay| stay.keepers().next().is_some() && stay.counting.awaited)
    }

    /// Moves what the guards vouch for from outside use to their leases. Says whether a later reading would move more.
    pub(super) fn credit_counts(&self, leases: &[LeaseId], reading: &mut Reading) -> bool {
        let mut rising = false;
        for stay in
            leases.iter().filter_map(|id| self.stays.get(id)).filter(|stay| stay.is_held() && !stay.counting.awaited)
        {
            for (seat, at) in stay.unattributed(reading).collect::<Vec<_>>() {
                let (card, floor) =
                    (&mut reading.devices[at], stay.counting.floors.get(seat).copied().unwrap_or_default());
                let credit = floor.min(stay.tenancy.lease.seats[seat].budget).min(card.anonymous()).min(card.outside);
                rising |= stay.counting.tally(seat).firm > floor;
                card.outside = card.outside - credit;
                card.attributable &= credit == Mib::ZERO;
                card.usage.push(Usage { lease: stay.tenancy.lease.id(), used: credit, active: card.busy });
            }
        }
        rising
    }
}
