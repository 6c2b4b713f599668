//! Who goes next, and what the others are told.

use std::cmp::Reverse;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use gpulease_core::accounting::{Account, Claim};
use gpulease_core::link::ToAgent;
use gpulease_core::{
    EndReason, Lease, LeaseId, LeaseState, Memory, Mib, NodeName, Now, Obstacle, Refusal, Request, Tick, User, Wait,
};

use crate::book::{Book, Entry};
use crate::estimate::estimate;
use crate::node::{Card, Node};
use crate::{Effects, Ledger, placement};

/// A busy queue changes faster than anyone reads, so explanations are refreshed no more often than this.
const EXPLAIN_EVERY: Duration = Duration::from_millis(500);
/// Less than this would not hold a CUDA context, so it is not worth suggesting.
const SMALLEST_SUGGESTION: Mib = Mib(256);
/// How far up a chain of nested leases is followed.
const MAX_NESTING: usize = 32;

impl Ledger {
    /// Brings a node's queue up to date with a change.
    pub(crate) fn settle(&mut self, name: &NodeName, now: Now, out: &mut Effects) {
        self.estimate_sizes(name, now, out);
        self.refuse_the_hopeless(name, now, out);
        self.offer_seats(name, now, out);
        self.explain_waits(name, now, out);
    }

    fn estimate_sizes(&mut self, name: &NodeName, now: Now, out: &mut Effects) {
        let node = &self.book.nodes[name];
        let waiters =
            node.queue.values().map(|id| &self.book.entries[id].lease).filter(|lease| lease.ticket.request.auto);
        let changed = waiters.filter_map(|lease| {
            let memory = sized(&self.book, &node.cards(now.tick), &lease.ticket.owner, &lease.ticket.request);
            (memory != lease.ticket.request.memory).then(|| (lease.clone(), memory))
        });
        for (mut lease, memory) in changed.collect::<Vec<_>>() {
            lease.ticket.request.memory = memory;
            self.book.put(lease, &mut out.changed);
        }
    }

    /// Checks each request once. One that passes keeps waiting even if its card is later lost, since cards come back.
    fn refuse_the_hopeless(&mut self, name: &NodeName, now: Now, out: &mut Effects) {
        let node = &self.book.nodes[name];
        let Some(reading) = &node.reading else { return };
        let faulty = reading.driver_fault.is_some()
            || reading.devices.iter().any(|card| card.fault.is_some() && card.device.total == Mib::ZERO);
        let due = |entry: &Entry| !(entry.vetted || entry.returned && faulty);
        let unchecked: Vec<LeaseId> = node.queue.values().copied().filter(|id| due(&self.book.entries[id])).collect();
        for id in unchecked {
            let lease = self.book.entries[&id].lease.clone();
            match refusal(&self.book, &self.book.nodes[name], &lease.ticket.request, now.tick) {
                Some(refusal) => {
                    self.end(lease, EndReason::Refused, now, out);
                    out.messages.push((name.clone(), ToAgent::Refused(id, refusal)));
                }
                None => self.book.entries.get_mut(&id).expect("it is in the queue").vetted = true,
            }
        }
    }

    /// In order of arrival, except that a request that fits passes one that does not.
    fn offer_seats(&mut self, name: &NodeName, now: Now, out: &mut Effects) {
        let mut next = 0;
        loop {
            let node = &self.book.nodes[name];
            let cards = node.cards(now.tick);
            let fits = node.queue.range(next..).find_map(|(arrival, id)| {
                let lease = &self.book.entries[id].lease;
                let seats = placement::place(name, &cards, &lease.ticket.request).filter(|_| !lease.suspended)?;
                Some((*arrival, Lease { state: LeaseState::Offered, seats, ..lease.clone() }))
            });
            let Some((arrival, lease)) = fits else { return };
            next = arrival + 1;
            self.put_and_send(lease, out);
        }
    }

    fn explain_waits(&mut self, name: &NodeName, now: Now, out: &mut Effects) {
        let node = &self.book.nodes[name];
        let refresh = now.tick.since(node.explained_at) >= EXPLAIN_EVERY;
        let cards = node.cards(now.tick);
        let due = node.queue.values().map(|id| &self.book.entries[id]).zip(1..);
        let waits: Vec<(LeaseId, Wait)> = (due.filter(|(entry, _)| refresh || entry.told.is_none()))
            .map(|(entry, place)| (entry.lease.id(), explain(&self.book, &cards, &entry.lease.ticket.request, place)))
            .collect();
        if refresh {
            self.book.node_mut(name).explained_at = now.tick;
        }
        for (id, wait) in waits {
            let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(&wait);
            let entry = self.book.entries.get_mut(&id).expect("it is in the queue");
            if entry.told.replace(digest) != Some(digest) {
                out.messages.push((name.clone(), ToAgent::Waiting(id, wait)));
            }
        }
    }
}

/// The request's size: its own, or under `--mem auto` an estimate.
pub(crate) fn sized(book: &Book, cards: &[Card], user: &User, request: &Request) -> Memory {
    if !request.auto {
        return request.memory;
    }
    let suitable = cards.iter().filter(|card| request.accepts(&card.reading.device));
    let mut sizes: Vec<Mib> = suitable.map(|card| card.account.capacity).collect();
    sizes.sort_by_key(|size| Reverse(*size));
    estimate(book.runs_of(user, &request.name), sizes.get(request.gpus as usize - 1).copied().unwrap_or_default())
}

/// Why no amount of waiting would start this request, if that is so.
pub(crate) fn refusal(book: &Book, node: &Node, request: &Request, now: Tick) -> Option<Refusal> {
    let reading = node.reading.as_ref()?;
    if reading.driver_fault.is_some() || reading.devices.is_empty() {
        let cause = reading.driver_fault.clone().unwrap_or_else(|| "the NVIDIA driver reports no GPU".to_owned());
        return Some(Refusal::NoGpu { cause });
    }
    let cards = node.cards(now);
    let gpus = request.gpus as usize;
    let mut suitable: Vec<&Card> = cards
        .iter()
        .filter(|card| card.account.capacity > Mib::ZERO && request.accepts(&card.reading.device))
        .collect();
    if suitable.len() < gpus {
        let cards = cards.iter().map(|card| card.status(book)).collect();
        return Some(Refusal::TooFew { matching: suitable.len() as u32, cards });
    }
    let enough =
        |accounts: &[Account]| accounts.iter().filter_map(|account| account.offer(request.memory)).count() >= gpus;
    if !enough(&at_best(&suitable, &[])) {
        suitable.sort_by_key(|card| Reverse(card.account.capacity));
        return Some(Refusal::TooLarge { cards: suitable.iter().map(|card| card.status(book)).collect() });
    }
    let parent = request.parent?;
    let ancestors: Vec<LeaseId> =
        std::iter::successors(Some(parent), |id| book.lease(*id)?.ticket.request.parent).take(MAX_NESTING).collect();
    let beside_ancestors = at_best(&suitable, &ancestors);
    (!enough(&beside_ancestors)).then(|| Refusal::Nested { parent, room: room(&beside_ancestors, gpus) })
}

/// Each card's books once everything but the `staying` leases has gone.
fn at_best(cards: &[&Card], staying: &[LeaseId]) -> Vec<Account> {
    let account = |card: &&Card| {
        let claims: Vec<Claim> = card.claims.iter().copied().filter(|claim| staying.contains(&claim.lease)).collect();
        Account::at_best(card.reading, &claims)
    };
    cards.iter().map(account).collect()
}

/// The largest size that `gpus` of these cards each have available.
fn room(accounts: &[Account], gpus: usize) -> Option<Mib> {
    let mut sizes: Vec<Mib> = accounts.iter().map(|account| account.available).collect();
    sizes.sort_by_key(|size| Reverse(*size));
    sizes.get(gpus - 1).copied().filter(|size| *size >= SMALLEST_SUGGESTION)
}

pub(crate) fn explain(book: &Book, cards: &[Card], request: &Request, place: usize) -> Wait {
    let gpus = request.gpus as usize;
    let mut suitable: Vec<&Card> = cards.iter().filter(|card| request.accepts(&card.reading.device)).collect();
    let starts_now = room(&suitable.iter().map(|card| card.account).collect::<Vec<_>>(), gpus);
    // A card that is too small is never the closest, however empty.
    suitable.retain(|card| !matches!(request.memory, Memory::Mib(size) if size > card.account.capacity));
    suitable.sort_by_key(|card| (card.reading.fault.is_some(), Reverse(card.account.available)));
    suitable.truncate(gpus);
    let obstacle = if cards.iter().all(|card| !card.fresh) {
        Obstacle::Stale
    } else if suitable.len() < gpus || suitable.iter().any(|card| card.reading.fault.is_some()) {
        Obstacle::Unavailable
    } else {
        Obstacle::Room
    };
    Wait {
        place: place as u32,
        memory: request.memory,
        obstacle,
        closest: suitable.iter().map(|card| card.status(book)).collect(),
        starts_now,
    }
}
