//! Which cards a request gets.

use gpulease_core::{Memory, NodeName, Request, Seat};

use crate::node::Card;

/// An idle card shows a few MiB in use. Less than this does not make one card worse than another.
const NOISE_MIB: u64 = 64;

/// Best fit: the cards with the least left over, so that large gaps stay whole. All of the GPUs, or none.
pub(crate) fn place(node: &NodeName, cards: &[Card], request: &Request) -> Option<Vec<Seat>> {
    let mut offers: Vec<_> = (cards.iter())
        .filter_map(|card| Some((card, card.account.offer(request.memory)?)))
        .filter(|(card, _)| request.accepts(&card.reading.device))
        .collect();
    if offers.len() < request.gpus as usize {
        return None;
    }
    offers.sort_by_key(|(card, budget)| {
        let most = request.max_memory.unwrap_or_default().max(*budget);
        let waste = match request.memory {
            Memory::All => card.account.outside.0 / NOISE_MIB,
            _ => (card.account.available - most).0,
        };
        // A lease that may grow wants first of all the room to do so.
        (most - card.account.available, waste, card.reading.device.index)
    });
    offers.truncate(request.gpus as usize);
    offers.sort_by_key(|(card, _)| card.reading.device.index);
    let seat = |(card, budget): (&Card, _)| {
        let device = &card.reading.device;
        Seat::new(node.clone(), device.uuid.clone(), device.index, budget)
    };
    Some(offers.into_iter().map(seat).collect())
}
