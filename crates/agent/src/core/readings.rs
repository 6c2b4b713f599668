//! When to read the cards, and who waits for a reading.

use std::collections::BTreeSet;
use std::time::Duration;

use gpulease_core::{DeviceUuid, Drain, LeaseId, Now, READING_MAX_AGE, Reading, Tick};

use super::{Action, Core, Errand, Journal, Link, Observation, Phase};

const READ_EVERY: Duration = Duration::from_secs(1);
/// A driver returns a dead job's memory a moment later, so after an ending the cards are read faster for a while.
const HURRIED: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));
/// Nothing but a grant waits longer than this for the driver.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);

const COUNT_PATIENCE: Duration = Duration::from_millis(200);

/// A wish for a reading that begins after the wish was made. All that wait together share one.
#[derive(Debug, Clone, Copy)]
pub(super) struct Fresh {
    number: u64,
    since: Tick,
}

impl Fresh {
    pub fn is_overdue(self, now: Tick) -> bool {
        now.since(self.since) >= PATIENCE
    }
}

#[derive(Debug, Default)]
pub(super) struct Readings {
    begun: u64,
    finished: u64,
    wanted: u64,
    /// When the reading in progress began, or else the latest.
    began_at: Tick,
    latest: Option<(Reading, Tick)>,
    /// A reading that waits for these leases' counts, until this time.
    pending: Option<(Observation, Vec<LeaseId>, Tick)>,
    repeated: bool,
    /// The latest reading has not been reported.
    pub unsent: bool,
    pub reported_at: Tick,
    hurry_until: Tick,
}

impl Readings {
    pub fn fresh(&mut self, now: Tick) -> Fresh {
        self.wanted = self.begun + 1;
        Fresh { number: self.wanted, since: now }
    }

    pub fn has(&self, fresh: Fresh) -> bool {
        self.finished >= fresh.number
    }

    /// Whether the reading has come, or has been waited for long enough.
    pub fn settled(&self, fresh: Fresh, now: Tick) -> bool {
        self.has(fresh) || fresh.is_overdue(now) || self.busy_for(now) >= PATIENCE
    }

    pub fn is_hung(&self, now: Tick) -> bool {
        self.busy_for(now) > READING_MAX_AGE
    }

    pub fn heartbeat_due(&self, now: Tick) -> bool {
        self.is_hung(now) && now.since(self.reported_at) >= READ_EVERY
    }

    fn busy_for(&self, now: Tick) -> Duration {
        if self.begun > self.finished { now.since(self.began_at) } else { Duration::ZERO }
    }

    pub fn latest(&self, now: Tick) -> Option<Reading> {
        self.latest.as_ref().map(|(reading, began_at)| Reading { age: now.since(*began_at), ..reading.clone() })
    }

    pub fn cards(&self) -> Vec<DeviceUuid> {
        self.latest.iter().flat_map(|(reading, _)| &reading.devices).map(|card| card.device.uuid.clone()).collect()
    }

    pub fn hurry(&mut self, now: Tick) {
        self.hurry_until = now + HURRIED.1;
    }
}

impl<J: Journal> Core<J> {
    pub fn on_observation(&mut self, observation: Observation, now: Now) {
        let awaited = self.tell_measurements(&observation.reading, now.tick);
        self.readings.pending = Some((observation, awaited, now.tick + COUNT_PATIENCE));
    }

    /// Takes the reading that has come, once the guards' counts have.
    pub(super) fn conclude_reading(&mut self, now: Now) {
        let Some((_, awaited, until)) = &self.readings.pending else { return };
        if now.tick < *until && self.awaits_counts(awaited) {
            return;
        }
        let Some((mut observation, awaited, _)) = self.readings.pending.take() else { return };
        // What was allocated just before the reading would count twice. One more reading mends that.
        if self.credit_counts(&awaited, &mut observation.reading)
            && !std::mem::replace(&mut self.readings.repeated, true)
        {
            return self.read();
        }
        self.measure(&observation, self.readings.began_at, now);
        self.watch_budgets(&observation.reading, now.tick);
        self.note_outsiders(&observation.outsiders);
        let readings = &mut self.readings;
        (readings.finished, readings.unsent, readings.repeated) = (readings.begun, true, false);
        readings.latest = Some((observation.reading, readings.began_at));
    }

    fn read(&mut self) {
        self.stays.values_mut().for_each(|stay| stay.counting.reading_begins());
        let in_use: BTreeSet<&DeviceUuid> = self
            .stays
            .values()
            .filter(|stay| stay.is_held())
            .flat_map(|stay| &stay.tenancy.lease.seats)
            .map(|seat| &seat.uuid)
            .collect();
        let drained =
            self.readings.cards().into_iter().filter(|card| self.drain.covers(card) && !in_use.contains(card));
        let errand = Errand {
            roster: self.roster(),
            idle: Drain { whole: false, cards: drained.collect() },
            cleared: std::mem::take(&mut self.cleared),
        };
        self.actions.push(Action::Read(errand));
    }

    /// Someone is about to ask the coordinator about this host, and wants the answer current.
    pub fn on_refresh(&mut self, now: Now) {
        self.refreshes.push(self.readings.fresh(now.tick));
    }

    /// Lets those go on who waited for the coordinator to have a fresh reading.
    pub(super) fn release_the_patient(&mut self, now: Tick) {
        let caught_up = self.link != Link::Greeted && self.stays.values().all(|stay| !stay.unverified);
        let readings = &self.readings;
        let done = |fresh: &Fresh| readings.settled(*fresh, now) && (caught_up || fresh.is_overdue(now));

        let unsent = self.stays.iter().filter(|(_, stay)| matches!(&stay.phase, Phase::Unsent(fresh) if done(fresh)));
        let mut ready: Vec<_> = unsent.map(|(id, stay)| (stay.tenancy.arrived, *id)).collect();
        let refreshed = self.refreshes.iter().take_while(|fresh| done(fresh)).count();
        self.actions.extend(self.refreshes.drain(..refreshed).map(|_| Action::Refreshed));
        ready.sort();
        for (_, id) in ready {
            self.stays.entry(id).and_modify(|stay| stay.phase = Phase::Queued);
            self.submit(id);
        }
    }

    /// Starts a reading if one is due, and says when to look again.
    pub(super) fn keep_reading(&mut self, now: Tick) -> Tick {
        let readings = &mut self.readings;
        let waiters = self.stays.values().any(|stay| matches!(stay.phase, Phase::Queued));
        let due = readings.began_at + if waiters && now < readings.hurry_until { HURRIED.0 } else { READ_EVERY };
        if readings.begun == readings.finished
            && (readings.begun == 0 || readings.wanted > readings.begun || now >= due)
        {
            (readings.begun, readings.began_at) = (readings.begun + 1, now);
            self.read();
        }
        let unsent = self.stays.values().any(|stay| matches!(stay.phase, Phase::Unsent(_)));
        let someone_waits = self.readings.begun > self.readings.finished || unsent || !self.refreshes.is_empty();
        if someone_waits { now + PATIENCE / 5 } else { due }
    }
}
