//! Which cards a request gets.

use std::collections::BTreeMap;

use gpulease_core::{Memory, Mib, NodeName, Request, Seat, Tick};

use crate::Ledger;
use crate::node::{Card, Node};
use crate::vacancies::node_free;

/// An idle card shows a few MiB in use. Less than this does not make one card worse than another.
const NOISE_MIB: u64 = 64;

/// What is left on a card is compared in parts of this many, so that cards of different sizes can tie.
const PARTS: u64 = 200;

/// A request's seats on one node.
#[derive(Debug, Clone)]
pub(crate) struct Fit {
    /// The room to grow that is lacking, what is left on the cards, then what is free on the node.
    pub cost: (Mib, u64, u64),
    pub seats: Vec<Seat>,
}

/// Best fit: the cards with the least left over, so that large gaps stay whole. All of the GPUs, or none.
pub(crate) fn fit(node: &NodeName, cards: &[Card], request: &Request) -> Option<Fit> {
    let offer = |card: &'_ Card| {
        let budget = card.account.offer(request.memory).filter(|_| request.accepts(&card.reading.device))?;
        let most = request.max_memory.unwrap_or_default().max(budget);
        let waste = match request.memory {
            Memory::All => card.account.outside.0 / NOISE_MIB * NOISE_MIB,
            _ => (card.account.available - most).0,
        };
        // A lease that may grow wants first of all the room to do so.
        Some((most - card.account.available, waste, budget))
    };
    let mut offers: Vec<_> = cards.iter().filter_map(|card| Some((offer(card)?, card))).collect();
    if offers.len() < request.gpus as usize {
        return None;
    }
    offers.sort_by_key(|((lacking, waste, _), card)| (*lacking, *waste, card.reading.device.index));
    offers.truncate(request.gpus as usize);
    offers.sort_by_key(|(_, card)| card.reading.device.index);
    let lacking = offers.iter().map(|((lacking, ..), _)| *lacking).sum();
    let left = offers
        .iter()
        .map(|((_, waste, _), card)| (waste * PARTS + card.account.capacity.0 / 2) / card.account.capacity.0.max(1))
        .sum();
    let seat = |((.., budget), card): ((Mib, u64, Mib), &Card)| {
        Seat::new(node.clone(), card.reading.device.uuid.clone(), card.reading.device.index, budget)
    };
    Some(Fit { cost: (lacking, left, node_free(cards)), seats: offers.into_iter().map(seat).collect() })
}

impl Ledger {
    /// Simulated cards serve a request for any node only where there are no real ones.
    pub(crate) fn may_go_to(&self, request: &Request, node: &Node) -> bool {
        match request.nodes.as_slice() {
            [] => !node.simulated || !self.has_real_cards,
            named => named.binary_search(&node.name).is_ok(),
        }
    }

    /// The seats on as many nodes as the request wants, or none.
    pub(crate) fn place(&self, request: &Request, now: Tick) -> Option<Vec<Seat>> {
        let fits = self.best_fits(request, request.node_count as usize, now);
        let mut seats: Vec<Seat> = fits.into_iter().flat_map(|fit| fit.seats).collect();
        seats.sort_by(|a, b| a.node.cmp(&b.node));
        (seats.len() == (request.node_count * request.gpus) as usize).then_some(seats)
    }

    /// Up to `wanted` nodes' fits, best first.
    pub(crate) fn best_fits(&self, request: &Request, wanted: usize, now: Tick) -> Vec<Fit> {
        let mut found: BTreeMap<&NodeName, Fit> = BTreeMap::new();
        let mut look_at = |name: &NodeName| {
            let node =
                self.book.node(name).filter(|node| self.may_go_to(request, node) && !found.contains_key(&node.name))?;
            found.insert(&node.name, fit(name, &node.cards(now), request)?);
            Some(())
        };
        request.nodes.iter().for_each(|name| _ = look_at(name));
        let roomy = request.max_memory.map(|most| Request { memory: Memory::Mib(most), ..request.clone() });
        for searched in roomy.iter().chain([request]).filter(|_| request.nodes.is_empty()) {
            for nodes in self.vacancies.search(searched) {
                nodes.filter_map(&mut look_at).take(wanted).count();
            }
        }
        let mut fits: Vec<Fit> = found.into_values().collect();
        fits.sort_by_key(|fit| fit.cost);
        fits.truncate(wanted);
        fits
    }
}
