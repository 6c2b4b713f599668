//! Who holds what, and who goes next: `(state, event, now) → effects`, with no I/O and no clock.

mod book;
mod estimate;
mod invariants;
mod lifecycle;
mod node;
mod placement;
mod queue;
mod resizing;

use std::collections::BTreeSet;

use gpulease_core::link::ToAgent;
use gpulease_core::{
    Denial, Lease, LeaseId, LeaseState, NodeName, NodeStatus, Now, Outlook, Reason, Request, User, Wait,
};

pub use book::HISTORY_LIMIT;
pub use lifecycle::NodeTaken;

use book::Book;

/// The coordinator's state.
///
/// Each event is a method that takes the time and adds to an [`Effects`]. The caller must make the changed leases
/// durable before it sends any of the messages, or answers any question from the new state. It may gather the
/// effects of many events first.
#[derive(Debug, Default)]
pub struct Ledger {
    book: Book,
}

#[derive(Debug, Default)]
pub struct Effects {
    /// Leases to store as [`Ledger::record`] now gives them, or to delete if it gives none.
    pub changed: BTreeSet<LeaseId>,
    /// In order. A message for an agent that is not connected may be dropped.
    pub messages: Vec<(NodeName, ToAgent)>,
    /// How resizes have ended.
    pub resized: Vec<(LeaseId, Result<(), Denial>)>,
}

impl Ledger {
    /// Rebuilds a ledger from its records. It grants nothing on a node until that node's agent has reported.
    pub fn restore(records: impl IntoIterator<Item = (u64, Lease)>) -> Ledger {
        Ledger { book: Book::restore(records) }
    }

    /// A lease with its number in order of arrival.
    pub fn record(&self, id: LeaseId) -> Option<(u64, &Lease)> {
        self.book.entry(id).map(|entry| (entry.arrival, &entry.lease))
    }

    pub fn lease(&self, id: LeaseId) -> Option<&Lease> {
        self.book.lease(id)
    }

    /// Like [`Self::lease`], with the answer for a caller who names none.
    pub fn find(&self, id: LeaseId) -> Result<&Lease, Denial> {
        let unknown =
            || Reason::NotFound.because(format!("there is no lease {id}")).hint("`gpulease status` lists the leases");
        self.lease(id).ok_or_else(unknown)
    }

    /// The lease that a user asked for last.
    pub fn latest_of(&self, user: &User) -> Option<&Lease> {
        let own = self.book.entries.values().filter(|entry| entry.lease.ticket.owner.name == user.name);
        own.max_by_key(|entry| entry.arrival).map(|entry| &entry.lease)
    }

    /// Why a lease waits, if it does.
    pub fn wait_of(&self, id: LeaseId, now: Now) -> Option<Wait> {
        let entry = self.book.entry(id).filter(|entry| entry.lease.state == LeaseState::Waiting)?;
        let node = self.book.node(&entry.lease.ticket.node)?;
        let place = node.queue.range(..=entry.arrival).count();
        Some(queue::explain(&self.book, &node.cards(now.tick), &entry.lease.ticket.request, place))
    }

    /// The leases that have not ended and that arrived after number `after`, in order of arrival.
    pub fn live_leases(&self, after: u64) -> impl Iterator<Item = (u64, &Lease)> {
        self.book.live(after)
    }

    /// The nodes whose names sort after `after`.
    pub fn nodes(&self, after: Option<&NodeName>, now: Now) -> impl Iterator<Item = NodeStatus> {
        self.book.nodes(after).map(move |node| node.status(&self.book, now.tick))
    }

    /// What would happen to this request on this node now. `None` if there is no such node.
    pub fn outlook(&self, node: &NodeName, user: &User, request: &Request, now: Now) -> Option<Outlook> {
        let node = self.book.node(node)?;
        let cards = node.cards(now.tick);
        let request = &Request { memory: queue::sized(&self.book, &cards, user, request), ..request.clone() };
        Some(if let Some(refusal) = queue::refusal(&self.book, node, request, now.tick) {
            Outlook::Never(refusal)
        } else if let Some(seats) = placement::place(&node.name, &cards, request) {
            Outlook::Starts(seats)
        } else {
            Outlook::Waits(queue::explain(&self.book, &cards, request, node.queue.len() + 1))
        })
    }
}
