//! The events of a lease's life. The rule numbers are those of `docs/architecture.md`.

use gpulease_core::link::{FromAgent, Hello, Report, ToAgent, Vacated};
use gpulease_core::{Denial, EndReason, Lease, LeaseId, LeaseState, NodeName, Now, Reason, User};

use crate::{Effects, Ledger};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("an agent is already connected as node {0}")]
pub struct NodeTaken(pub NodeName);

impl Ledger {
    /// An agent has connected and listed its leases (rule 7). Nothing is granted until its first report.
    pub fn on_hello(&mut self, hello: Hello, now: Now, out: &mut Effects) -> Result<(), NodeTaken> {
        let node = self.book.node_mut(&hello.node);
        if node.up {
            return Err(NodeTaken(hello.node));
        }
        (node.up, node.simulated, node.read_at) = (true, hello.simulated, None);
        let mut unlisted = node.leases();
        for lease in hello.leases {
            let id = lease.id();
            unlisted.remove(&id);
            self.take_agents_view(&hello.node, lease, out);
            self.book.entries.entry(id).and_modify(|entry| entry.returned = true);
        }
        for id in unlisted {
            match self.book.lease(id).cloned() {
                // Only the agent may say that memory is free (rule 5), so it is asked.
                Some(lease) if lease.holds_memory() => self.put_and_send(lease, out),
                Some(lease) => self.end(lease, EndReason::Cancelled, now, out),
                None => {}
            }
        }
        Ok(())
    }

    /// Silence frees nothing (rule 5): the node only stops taking leases.
    pub fn on_disconnect(&mut self, node: &NodeName, out: &mut Effects) {
        self.book.node_mut(node).up = false;
        for id in self.book.nodes[node].leases() {
            let lost = Reason::Unreachable.because(format!("the agent of {node} went away during the resize"));
            self.end_resize(id, Err(lost.hint("`gpulease status` shows the budget once it is back")), out);
        }
    }

    /// A message from the connected agent of `node`.
    pub fn on_message(&mut self, node: &NodeName, message: FromAgent, now: Now, out: &mut Effects) {
        self.book.node_mut(node);
        match message {
            FromAgent::Lease(lease) => self.take_agents_view(node, *lease, out),
            FromAgent::Report(report) => self.on_report(node, report, now, out),
            FromAgent::Grow(id, growth) => self.on_grow(node, id, growth, now, out),
            FromAgent::Resized(id, outcome) if self.lease_on(node, id).is_some() => self.end_resize(id, outcome, out),
            FromAgent::Resized(..) => {}
        }
        self.settle(node, now, out);
    }

    /// Ends a waiter at once. A lease with seats is ending until its agent has stopped the job. Repeating it does no harm.
    pub fn release(&mut self, id: LeaseId, caller: &User, now: Now, out: &mut Effects) -> Result<(), Denial> {
        let lease = self.controlled(id, caller)?;
        match lease.state {
            LeaseState::Ending | LeaseState::Ended => {}
            LeaseState::Waiting => {
                out.messages.push((lease.ticket.node.clone(), ToAgent::Ended(id, EndReason::Released)));
                self.end(lease, EndReason::Released, now, out);
            }
            _ => {
                self.put_and_send(
                    Lease { state: LeaseState::Ending, end_reason: Some(EndReason::Released), ..lease },
                    out,
                );
            }
        }
        Ok(())
    }

    pub(crate) fn controlled(&self, id: LeaseId, caller: &User) -> Result<Lease, Denial> {
        let lease = self.find(id)?;
        if caller.controls(&lease.ticket.owner) {
            return Ok(lease.clone());
        }
        let cause = format!("lease {id} belongs to {}", lease.ticket.owner.name);
        Err(Reason::NotOwner.because(cause).hint("only its owner or root may change it"))
    }

    /// The agent has the last word on its own cards, except that a release stands.
    fn take_agents_view(&mut self, node: &NodeName, theirs: Lease, out: &mut Effects) {
        let id = theirs.id();
        let is_own = |lease: &Lease| lease.ticket.node == *node && lease.seats.iter().all(|seat| seat.node == *node);
        let ours = self.book.lease(id).cloned();
        if !is_own(&theirs)
            || ours.as_ref().is_some_and(|ours| !is_own(ours) || ours.ticket.owner != theirs.ticket.owner)
        {
            return out.messages.push((node.clone(), ToAgent::Ended(id, EndReason::Failed)));
        }
        let Some(ours) = ours else { return self.book.put(theirs, &mut out.changed) };
        match (theirs.state, ours.state, ours.end_reason) {
            (LeaseState::Waiting, LeaseState::Waiting, _) => {
                self.book.put(Lease { suspended: theirs.suspended, ..ours }, &mut out.changed);
                self.book.entries.get_mut(&id).expect("it was just read").told = None;
            }
            (LeaseState::Waiting, LeaseState::Ended, reason) => {
                out.messages.push((node.clone(), ToAgent::Ended(id, reason.unwrap_or(EndReason::Lost))));
            }
            (LeaseState::Waiting, LeaseState::Ending, _) => self.put_and_send(ours, out),
            (LeaseState::Waiting, ..) if theirs.suspended => self.book.put(theirs, &mut out.changed),
            (LeaseState::Waiting, ..) => self.put_and_send(Lease { state: LeaseState::Offered, ..ours }, out),
            (LeaseState::Granted | LeaseState::Running, _, end_reason @ Some(EndReason::Released)) => {
                self.put_and_send(Lease { state: LeaseState::Ending, end_reason, ..theirs }, out);
            }
            _ => self.book.put(theirs, &mut out.changed),
        }
    }

    /// The reading is applied with the news (rules 2 and 5), so memory that the driver has not yet returned counts as
    /// outside use. News with no reading stops grants until the next one.
    fn on_report(&mut self, node: &NodeName, report: Report, now: Now, out: &mut Effects) {
        self.book.node_mut(node).record(report.reading, now.tick);
        for id in report.declined {
            if let Some(lease) = self.lease_on(node, id).filter(|lease| lease.state == LeaseState::Offered) {
                self.book.put(Lease::waiting(lease.ticket), &mut out.changed);
            }
        }
        for Vacated { lease: id, mut reason, peaks, exit, oom } in report.vacated {
            if let Some(mut lease) = self.lease_on(node, id) {
                reason = lease.end_reason.unwrap_or(reason);
                if lease.state != LeaseState::Ended {
                    lease.raise_peaks(peaks);
                    self.end(Lease { exit, oom, ..lease }, reason, now, out);
                }
            }
            out.messages.push((node.clone(), ToAgent::Ended(id, reason)));
        }
        self.book.measure(node);
    }

    pub(crate) fn lease_on(&self, node: &NodeName, id: LeaseId) -> Option<Lease> {
        self.book.lease(id).filter(|lease| lease.ticket.node == *node).cloned()
    }

    pub(crate) fn end(&mut self, mut lease: Lease, reason: EndReason, now: Now, out: &mut Effects) {
        lease.seats.iter_mut().for_each(|seat| seat.measure(gpulease_core::Mib::ZERO));
        self.end_resize(lease.id(), Err(Reason::WrongState.because(format!("lease {} has ended", lease.id()))), out);
        let ended = Lease { state: LeaseState::Ended, end_reason: Some(reason), ended_at: Some(now.wall), ..lease };
        self.book.put(ended, &mut out.changed);
    }

    pub(crate) fn put_and_send(&mut self, lease: Lease, out: &mut Effects) {
        out.messages.push((lease.ticket.node.clone(), ToAgent::Lease(Box::new(lease.clone()))));
        self.book.put(lease, &mut out.changed);
    }
}
