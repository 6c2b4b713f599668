//! What the agent does about what wrappers say.

use gpulease_core::hold::{Closed, Open, Running, ToWrapper};
use gpulease_core::{EndReason, Lease, LeaseId, LeaseState, Now, ProcessId, Tenancy, Ticket, User, WallTime};

use super::{Action, Core, Journal, Phase, Stay, Stop};

/// The lease id is another process's.
#[derive(Debug, PartialEq, Eq)]
pub struct Taken;

impl<J: Journal> Core<J> {
    /// A wrapper has connected, for the first time or again. Its processes have been checked to be its own.
    pub fn on_open(&mut self, open: Open, owner: User, wrapper: ProcessId, now: Now) -> Result<(), Taken> {
        let id = open.lease;
        let stay = self.stays.entry(id).or_insert_with(|| {
            let ticket = Ticket {
                id,
                owner: owner.clone(),
                node: self.node.clone(),
                request: open.request,
                created_at: now.wall,
            };
            Stay::new(Tenancy::new(Lease::waiting(ticket), Some(wrapper), now.tick), Phase::Queued, now.tick)
        });
        if stay.tenancy.lease.ticket.owner.uid != owner.uid || stay.tenancy.wrapper.is_some_and(|own| own != wrapper) {
            return Err(Taken);
        }
        (stay.tenancy.wrapper, stay.connected, stay.unverified, stay.next_census) = (Some(wrapper), true, false, None);
        self.doubts.remove(&id);
        match (open.running, &stay.phase, stay.tenancy.lease.end_reason) {
            (Some(running), ..) => self.resume(id, running, now),
            (None, Phase::Closing(..) | Phase::Closed(_), _) => {}
            (None, _, Some(reason)) => self.close(id, reason, now.tick),
            // Its command has not started, and another server may have given its seats away meanwhile. So even an
            // admitted lease is checked afresh; the coordinator keeps its seats for it until then.
            (None, ..) => {
                let waiting = Lease::waiting(stay.tenancy.lease.ticket.clone());
                stay.tenancy = Tenancy::new(waiting, Some(wrapper), stay.tenancy.arrived);
                stay.phase = if open.impatient { Phase::Unsent(self.readings.fresh(now.tick)) } else { Phase::Queued };
                self.save(id);
                if !open.impatient {
                    self.publish(id);
                }
            }
        }
        Ok(())
    }

    /// A job that runs is charged, whether or not it fits.
    fn resume(&mut self, id: LeaseId, running: Running, now: Now) {
        let Some(stay) = self.stays.get_mut(&id) else { return };
        let tenancy = &mut stay.tenancy;
        if tenancy.command != Some(running.command) {
            let started_at = Some(WallTime(now.wall.0.saturating_sub(running.elapsed.as_millis() as u64)));
            let state = tenancy.lease.state.max(LeaseState::Running);
            tenancy.lease =
                Lease { state, seats: running.seats, started_at, ..tenancy.lease.clone() }.moved_to(&self.node);
            (tenancy.command, tenancy.started) = (Some(running.command), Some(now.tick.before(running.elapsed)));
        }
        stay.phase = Phase::Held;
        self.actions.extend(tenancy.lease.end_reason.map(|reason| Action::Tell(id, ToWrapper::Stop(reason))));
        self.save(id);
        self.publish(id);
    }

    /// The wrapper's child waits to run its command (rule 4). If the lease is closing, the wrapper hears that instead.
    pub fn on_attach(&mut self, id: LeaseId, command: ProcessId, now: Now) {
        let Some(stay) = self.stays.get(&id).filter(|stay| stay.is_held()) else { return };
        if stay.tenancy.lease.state != LeaseState::Granted {
            return;
        }
        let lease = Lease { state: LeaseState::Running, started_at: Some(now.wall), ..stay.tenancy.lease.clone() };
        let running = Tenancy { lease, command: Some(command), started: Some(now.tick), ..stay.tenancy.clone() };
        if self.record(&running, now.tick) {
            self.stays.entry(id).and_modify(|stay| stay.tenancy = running);
            self.publish(id);
            self.actions.push(Action::Tell(id, ToWrapper::Attached));
        } else {
            let failure = self.journal_fault.as_ref().map(|(cause, _)| cause.clone());
            let closed = Closed { reason: EndReason::Failed, peak: running.lease.peak(), failure };
            self.actions.push(Action::Tell(id, ToWrapper::Closed(closed)));
            self.close(id, EndReason::Failed, now.tick);
        }
    }

    /// The wrapper is about to return. `leftovers` is `None` if it has no descendant, and otherwise holds those of
    /// them that a census could not see.
    pub fn on_finish(&mut self, id: LeaseId, reason: EndReason, leftovers: Option<Vec<ProcessId>>, now: Now) {
        let Some(stay) = self.stays.get_mut(&id) else { return };
        if !stay.is_held() || (leftovers.is_none() && stay.tenancy.others.is_empty()) {
            return self.close(id, reason, now.tick);
        }
        // The wrapper has stopped its descendants. Whatever else belongs to the lease is owed the same warning.
        if stay.stop.is_some() {
            stay.stop = Some(Stop { kill_at: now.tick + stay.tenancy.lease.ticket.request.grace, warned: false });
        }
        stay.tenancy.others.extend(leftovers.into_iter().flatten());
        (stay.outcome, stay.next_census, stay.last_held) = (Some(reason), Some(now.tick), now.tick);
    }

    /// The stream says nothing about the wrapper, which may be alive: [`Self::watched`] now names it.
    pub fn on_disconnect(&mut self, id: LeaseId) {
        self.stays.entry(id).and_modify(|stay| stay.connected = false);
    }
}
