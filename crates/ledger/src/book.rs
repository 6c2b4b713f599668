//! The leases, and the indexes over them. Every change goes through [`Book::put`], which keeps the two in step.

use std::collections::{BTreeMap, BTreeSet, VecDeque, btree_map};
use std::ops::Bound;

use gpulease_core::accounting::Claim;
use gpulease_core::{Lease, LeaseId, LeaseState, Mib, NodeName, Seat, User};

use crate::node::Node;

/// How many ended leases are kept.
pub const HISTORY_LIMIT: usize = 5000;

#[derive(Debug)]
pub(crate) struct Entry {
    /// Its place in the queue, for life.
    pub arrival: u64,
    pub lease: Lease,
    /// The request has been checked against the node's cards, and could fit.
    pub vetted: bool,
    /// It waited before its agent connected, so a card that does not answer now may be the one that it waits for.
    pub returned: bool,
    /// A digest of the explanation that its agent last got.
    pub told: Option<u64>,
    /// The budgets that its agent has been asked to take on. A reconnect settles them, so they are not stored.
    pub resize: Option<Vec<Mib>>,
}

impl Entry {
    /// During a resize each seat is charged the larger of its two budgets.
    pub fn claims(&self) -> impl Iterator<Item = (&Seat, Claim)> {
        self.lease.seats.iter().enumerate().map(|(at, seat)| {
            let budget = self.resize.as_ref().map_or(seat.budget, |budgets| seat.budget.max(budgets[at]));
            (seat, Claim { budget, ..self.lease.ticket.claim(seat) })
        })
    }
}

/// A user and a lease's name: what tells that two runs are of one job.
fn job_of(lease: &Lease) -> (String, String) {
    (lease.ticket.owner.name.clone(), lease.ticket.request.name.clone())
}

#[derive(Debug, Default)]
pub(crate) struct Book {
    pub entries: BTreeMap<LeaseId, Entry>,
    pub nodes: BTreeMap<NodeName, Node>,
    pub live: BTreeMap<u64, LeaseId>,
    /// Ended leases, oldest first.
    pub history: VecDeque<LeaseId>,
    /// The part of the history that started, by job.
    runs: BTreeMap<(String, String), VecDeque<LeaseId>>,
    last_arrival: u64,
}

impl Book {
    pub fn restore(records: impl IntoIterator<Item = (u64, Lease)>) -> Book {
        let mut records: Vec<_> = records.into_iter().collect();
        records.sort_by_key(|(arrival, lease)| (lease.ended_at, *arrival));
        let mut book = Book::default();
        for (arrival, lease) in records {
            book.last_arrival = book.last_arrival.max(arrival);
            book.insert(Entry { arrival, lease, vetted: false, returned: false, told: None, resize: None });
        }
        book
    }

    pub fn entry(&self, id: LeaseId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn lease(&self, id: LeaseId) -> Option<&Lease> {
        self.entry(id).map(|entry| &entry.lease)
    }

    pub fn live(&self, after: u64) -> impl Iterator<Item = (u64, &Lease)> {
        let later = self.live.range((Bound::Excluded(after), Bound::Unbounded));
        later.map(|(arrival, id)| (*arrival, &self.entries[id].lease))
    }

    pub fn node(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn node_mut(&mut self, name: &NodeName) -> &mut Node {
        self.nodes.entry(name.clone()).or_insert_with(|| Node::new(name.clone()))
    }

    pub fn nodes(&self, after: Option<&NodeName>) -> impl Iterator<Item = &Node> + use<'_> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.nodes.range::<NodeName, _>((start, Bound::Unbounded)).map(|(_, node)| node)
    }

    /// Adds a lease, or replaces it and keeps its place.
    pub fn put(&mut self, lease: Lease, changed: &mut BTreeSet<LeaseId>) {
        let id = lease.id();
        if self.lease(id) == Some(&lease) {
            return;
        }
        let entry = match self.remove(id) {
            Some(old) => {
                let resize = old.resize.filter(|budgets| budgets.len() == lease.seats.len());
                Entry { lease, told: None, resize, ..old }
            }
            None => {
                self.last_arrival += 1;
                Entry { arrival: self.last_arrival, lease, vetted: false, returned: false, told: None, resize: None }
            }
        };
        self.insert(entry);
        changed.insert(id);
        while self.history.len() > HISTORY_LIMIT {
            let oldest = self.history[0];
            self.remove(oldest);
            changed.insert(oldest);
        }
    }

    /// Begins or ends a lease's resize, and says whether it had one.
    pub fn set_resize(&mut self, id: LeaseId, resize: Option<Vec<Mib>>) -> bool {
        let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.resize != resize) else { return false };
        let had = std::mem::replace(&mut entry.resize, resize).is_some();
        if let Some(entry) = entry.lease.holds_memory().then(|| self.remove(id)).flatten() {
            self.insert(entry);
        }
        had
    }

    /// A job's earlier runs, newest first.
    pub fn runs_of(&self, user: &User, name: &str) -> impl Iterator<Item = &Lease> + use<'_> {
        self.runs
            .get(&(user.name.clone(), name.to_owned()))
            .into_iter()
            .flatten()
            .rev()
            .map(|id| &self.entries[id].lease)
    }

    fn insert(&mut self, entry: Entry) {
        let Entry { arrival, lease, .. } = &entry;
        if lease.state == LeaseState::Ended {
            self.history.push_back(lease.id());
            if lease.started_at.is_some() {
                self.runs.entry(job_of(lease)).or_default().push_back(lease.id());
            }
        } else {
            self.live.insert(*arrival, lease.id());
            if lease.state == LeaseState::Waiting {
                self.node_mut(&lease.ticket.node).queue.insert(*arrival, lease.id());
            }
            for (seat, claim) in entry.claims() {
                self.node_mut(&seat.node).claims.entry(seat.uuid.clone()).or_default().push(claim);
            }
        }
        self.entries.insert(lease.id(), entry);
    }

    fn remove(&mut self, id: LeaseId) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        if entry.lease.state == LeaseState::Ended {
            let at = self.history.iter().position(|ended| *ended == id);
            self.history.remove(at.expect("every ended lease is in the history"));
            if let btree_map::Entry::Occupied(mut runs) = self.runs.entry(job_of(&entry.lease)) {
                runs.get().iter().position(|run| *run == id).map(|at| runs.get_mut().remove(at));
                if runs.get().is_empty() {
                    runs.remove();
                }
            }
        } else {
            self.live.remove(&entry.arrival);
            self.node_mut(&entry.lease.ticket.node).queue.remove(&entry.arrival);
            for seat in &entry.lease.seats {
                self.node_mut(&seat.node)
                    .claims
                    .entry(seat.uuid.clone())
                    .or_default()
                    .retain(|claim| claim.lease != id);
            }
        }
        Some(entry)
    }

    /// Copies a node's latest reading into the seats of its leases. Readings are not stored, so nothing is marked changed.
    pub fn measure(&mut self, name: &NodeName) {
        let Some(node) = self.nodes.get(name) else { return };
        for card in node.reading.iter().flat_map(|reading| &reading.devices) {
            for claim in node.claims_on(&card.device.uuid) {
                let seats = self.entries.get_mut(&claim.lease).into_iter().flat_map(|entry| &mut entry.lease.seats);
                seats
                    .filter(|seat| seat.uuid == card.device.uuid)
                    .for_each(|seat| seat.measure(card.used_by(claim.lease)));
            }
        }
    }
}
