//! Why a request waits, or never could start.

use std::cmp::Reverse;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use gpulease_core::accounting::{Account, Claim};
use gpulease_core::link::ToAgent;
use gpulease_core::{
    LeaseId, LeaseState, Memory, Mib, NodeName, Now, Obstacle, Outlook, Refusal, Request, Tick, User, Wait,
};

use crate::estimate::estimate;
use crate::lines::Shape;
use crate::node::{Card, Node};
use crate::{Effects, Ledger};

/// A busy queue changes faster than anyone reads, so explanations are refreshed no more often than this.
const EXPLAIN_EVERY: Duration = Duration::from_millis(500);

/// Less than this would not hold a CUDA context, so it is not worth suggesting.
const SMALLEST_SUGGESTION: Mib = Mib(256);

/// How far up a chain of nested leases is followed.
const MAX_NESTING: usize = 32;

/// How many other nodes with room are mentioned.
const MENTIONED: usize = 2;

impl Ledger {
    /// What would happen to this request now, if it were made on `home` or, with none, to the coordinator.
    pub fn outlook(&self, home: Option<&NodeName>, user: &User, request: &Request, now: Now) -> Outlook {
        let request = Request { memory: self.sized(user, request, home, now.tick), ..request.clone() };
        let shape = Shape::new(&request, home);
        let refusal = match home.and_then(|home| self.book.node(home)) {
            Some(node) => self.refusal_on(node, &request, now.tick),
            None => self.refusal_anywhere(&shape.request, now.tick),
        };
        match (refusal, self.place(&shape.request, now.tick)) {
            (Some(refusal), _) => Outlook::Never(refusal),
            (None, Some(seats)) => Outlook::Starts(seats),
            (None, None) => Outlook::Waits(self.explain(&shape, self.place_in_line(&shape, u64::MAX), now.tick)),
        }
    }

    /// Why a lease waits, if it does.
    pub fn wait_of(&self, id: LeaseId, now: Now) -> Option<Wait> {
        let entry = self.book.entry(id).filter(|entry| entry.lease.state == LeaseState::Waiting)?;
        let shape = Shape::of(entry);
        Some(self.explain(&shape, self.place_in_line(&shape, entry.arrival), now.tick))
    }

    /// Counts the earlier waiters that may want the same nodes.
    fn place_in_line(&self, shape: &Shape, arrival: u64) -> usize {
        let rivals = self
            .book
            .lines
            .all()
            .filter(|(other, _)| other.home().zip(shape.home()).is_none_or(|(theirs, ours)| theirs == ours));
        1 + rivals.map(|(_, line)| line.range(..arrival).count()).sum::<usize>()
    }

    /// Tells a node's wrappers what has changed about their waits.
    pub(crate) fn explain_waits(&mut self, name: &NodeName, now: Now, out: &mut Effects) {
        let Some(node) = self.book.nodes.get(name).filter(|node| node.up && !node.queue.is_empty()) else { return };
        let refresh = now.tick.since(node.explained_at) >= EXPLAIN_EVERY;
        let due = node
            .queue
            .values()
            .map(|id| &self.book.entries[id])
            .zip(1..)
            .filter(|(entry, _)| refresh || entry.told.is_none());
        let waits: Vec<(LeaseId, Wait)> =
            due.map(|(entry, place)| (entry.lease.id(), self.explain(&Shape::of(entry), place, now.tick))).collect();
        self.book.nodes.get_mut(name).filter(|_| refresh).into_iter().for_each(|node| node.explained_at = now.tick);
        for (id, wait) in waits {
            let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(&wait);
            if self.book.notes(id).told.replace(digest) != Some(digest) {
                out.messages.push((name.clone(), ToAgent::Waiting(id, wait)));
            }
        }
    }

    /// The request's size: its own, or under `--mem auto` an estimate, if any card could hold that.
    pub(crate) fn sized(&self, user: &User, request: &Request, home: Option<&NodeName>, now: Tick) -> Memory {
        if !request.auto {
            return request.memory;
        }
        let memory = estimate(self.book.runs_of(user, &request.name));
        let shape = Shape::new(&Request { memory, ..request.clone() }, home);
        if self.refusal_anywhere(&shape.request, now).is_none() { memory } else { Memory::All }
    }

    fn candidates<'a>(&'a self, request: &'a Request) -> impl Iterator<Item = &'a Node> {
        let any = self
            .book
            .nodes
            .values()
            .take_while(|_| request.nodes.is_empty())
            .filter(|node| self.may_go_to(request, node));
        any.chain(request.nodes.iter().filter_map(|name| self.book.node(name)))
    }

    /// Why no node that has ever joined, and that the request may go to, would hold it.
    pub(crate) fn refusal_anywhere(&self, request: &Request, now: Tick) -> Option<Refusal> {
        let wanted = request.node_count as usize;
        let matching = self.candidates(request).filter(|node| node.could_ever_hold(request)).take(wanted).count();
        (matching < wanted).then(|| {
            let cards =
                self.candidates(request).flat_map(|node| node.cards(now).into_iter().map(move |card| (node, card)));
            let suitable =
                cards.filter(|(_, card)| card.account.capacity > Mib::ZERO && request.accepts(&card.reading.device));
            let largest = suitable.min_by_key(|(_, card)| Reverse(card.account.capacity));
            Refusal::TooFewNodes {
                matching: matching as u32,
                largest: largest.map(|(node, card)| (node.name.clone(), Box::new(card.status(&self.book)))),
            }
        })
    }

    /// Why no amount of waiting would start this request on this node, if that is so.
    pub(crate) fn refusal_on(&self, node: &Node, request: &Request, now: Tick) -> Option<Refusal> {
        let (reading, book) = (node.reading.as_ref()?, &self.book);
        if reading.driver_fault.is_some() || reading.devices.is_empty() {
            let cause = reading.driver_fault.clone().unwrap_or_else(|| "the NVIDIA driver reports no GPU".to_owned());
            return Some(Refusal::NoGpu { cause });
        }
        let (cards, gpus) = (node.cards(now), request.gpus as usize);
        let mut suitable: Vec<&Card> = cards
            .iter()
            .filter(|card| card.account.capacity > Mib::ZERO && request.accepts(&card.reading.device))
            .collect();
        if suitable.len() < gpus {
            let cards = cards.iter().map(|card| card.status(book)).collect();
            return Some(Refusal::TooFew { matching: suitable.len() as u32, cards });
        }
        if !node.could_ever_hold(request) {
            suitable.sort_by_key(|card| Reverse(card.account.capacity));
            return Some(Refusal::TooLarge { cards: suitable.iter().map(|card| card.status(book)).collect() });
        }
        let parent = request.parent?;
        let ancestors: Vec<LeaseId> = std::iter::successors(Some(parent), |id| book.lease(*id)?.ticket.request.parent)
            .take(MAX_NESTING)
            .collect();
        let beside_ancestors = |card: &&Card| {
            let claims: Vec<Claim> =
                card.claims.iter().copied().filter(|claim| ancestors.contains(&claim.lease)).collect();
            Account::at_best(card.reading, &claims)
        };
        let accounts: Vec<Account> = suitable.iter().map(beside_ancestors).collect();
        let enough = accounts.iter().filter_map(|account| account.offer(request.memory)).count() >= gpus;
        (!enough).then(|| Refusal::Nested { parent, room: room(accounts.iter(), gpus) })
    }

    fn explain(&self, shape: &Shape, place: usize, now: Tick) -> Wait {
        let (request, gpus) = (&shape.request, shape.request.gpus as usize);
        let room_on = |node: &Node| {
            room(
                node.cards(now).iter().filter(|card| request.accepts(&card.reading.device)).map(|card| &card.account),
                gpus,
            )
        };
        // Of a request for several nodes, the last node to be found is the one in the way.
        let mut nodes: Vec<&Node> =
            self.candidates(request).filter(|node| shape.home().is_some() || node.could_ever_hold(request)).collect();
        nodes.sort_by_cached_key(|node| (Reverse(room_on(node)), !node.is_fresh(now)));
        let node = nodes.get(request.node_count as usize - 1);
        let cards = node.map(|node| node.cards(now)).unwrap_or_default();

        let mut suitable: Vec<&Card> = cards.iter().filter(|card| request.accepts(&card.reading.device)).collect();
        // A card that is too small is never the closest, however empty.
        suitable.retain(|card| !matches!(request.memory, Memory::Mib(size) if size > card.account.capacity));
        suitable.sort_by_key(|card| (card.reading.fault.is_some(), Reverse(card.account.available)));
        suitable.truncate(gpus);
        let obstacle = match node {
            Some(node) if !node.up => Obstacle::Down,
            Some(node) if !node.is_fresh(now) => Obstacle::Stale,
            _ if suitable.len() < gpus || suitable.iter().any(|card| card.reading.fault.is_some()) => {
                Obstacle::Unavailable
            }
            _ => Obstacle::Room,
        };
        Wait {
            place: place as u32,
            memory: request.memory,
            obstacle,
            closest: suitable.iter().map(|card| card.status(&self.book)).collect(),
            starts_now: node.and_then(|node| room_on(node)),
            node: node.filter(|node| shape.home().is_none() || !node.up).map(|node| node.name.clone()),
            elsewhere: shape.home().map(|home| self.elsewhere(request, home, now)).unwrap_or_default(),
        }
    }

    fn elsewhere(&self, request: &Request, home: &NodeName, now: Tick) -> Vec<(NodeName, Mib)> {
        let anywhere = Request { nodes: Vec::new(), gpu_ids: Vec::new(), visible: None, ..request.clone() };
        let fits = self.best_fits(&anywhere, MENTIONED + 1, now).into_iter().map(|fit| fit.seats[0].node.clone());
        let most = |node: NodeName| {
            let cards = self.book.nodes[&node].cards(now);
            (
                node,
                cards
                    .iter()
                    .filter(|card| anywhere.accepts(&card.reading.device))
                    .map(|card| card.account.available)
                    .max()
                    .unwrap_or_default(),
            )
        };
        fits.filter(|node| node != home).take(MENTIONED).map(most).collect()
    }
}

/// The largest size that `gpus` of these cards each have available.
fn room<'a>(accounts: impl Iterator<Item = &'a Account>, gpus: usize) -> Option<Mib> {
    let mut sizes: Vec<Mib> = accounts.map(|account| account.available).collect();
    sizes.sort_by_key(|size| Reverse(*size));
    sizes.get(gpus - 1).copied().filter(|size| *size >= SMALLEST_SUGGESTION)
}
