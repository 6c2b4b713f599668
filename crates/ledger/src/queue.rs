//! Who goes next.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulease_core::link::ToAgent;
use gpulease_core::{EndReason, Lease, LeaseId, LeaseState, Mib, Now, Seat};

use crate::lines::Shape;
use crate::{Effects, Ledger, placement};

impl Ledger {
    /// Brings the queue up to date with all that has changed. Every event ends with it.
    pub(crate) fn settle(&mut self, now: Now, out: &mut Effects) {
        while let Some(id) = self.book.to_review.pop_first() {
            self.review(id, now, out);
            self.book.to_review.remove(&id);
        }
        let touched: Vec<_> = self.book.touched.iter().cloned().collect();
        self.offer_seats(now, out);
        touched.iter().for_each(|node| self.explain_waits(node, now, out));
    }

    /// Sizes a waiter, and checks it once against the cards. One that passes keeps waiting even if its card is later
    /// lost, since cards come back.
    fn review(&mut self, id: LeaseId, now: Now, out: &mut Effects) {
        let mut lease = self.book.entries[&id].lease.clone();
        lease.ticket.request.memory =
            self.sized(&lease.ticket.owner, &lease.ticket.request, lease.ticket.node.as_ref(), now.tick);
        self.book.put(lease.clone(), &mut out.changed);

        let entry = &self.book.entries[&id];
        let Some(node) = lease.ticket.node.as_ref().and_then(|home| self.book.node(home)).filter(|node| node.heard)
        else {
            return;
        };
        if entry.vetted || (entry.returned && node.has_unknown_cards()) {
            return;
        }
        match self.refusal_on(node, &lease.ticket.request, now.tick) {
            Some(refusal) => {
                out.messages.push((node.name.clone(), ToAgent::Refused(id, refusal)));
                self.end(lease, EndReason::Refused, now, out);
            }
            None => self.book.notes(id).vetted = true,
        }
    }

    /// In order of arrival, except that a request that fits passes one that does not.
    fn offer_seats(&mut self, now: Now, out: &mut Effects) {
        let mut turns: BTreeMap<u64, (LeaseId, Arc<Shape>)> = BTreeMap::new();
        loop {
            self.take_stock(now);
            for shape in std::mem::take(&mut self.book.lines.due) {
                if let Some((arrival, id)) = self.book.lines.get(&shape).and_then(|line| line.first_key_value()) {
                    turns.insert(*arrival, (*id, shape));
                }
            }
            let Some((_, (id, shape))) = turns.pop_first() else { return };
            if let Some(seats) = self.place(&shape.request, now.tick) {
                self.offer(id, seats, out);
                self.book.lines.due.insert(shape);
            }
        }
    }

    /// Draws up the books of the nodes that have changed, and where there is new room marks the lines that it may serve.
    fn take_stock(&mut self, now: Now) {
        while let Some(name) = self.book.touched.pop_first() {
            let Some(node) = self.book.nodes.get(&name) else { continue };
            let cards = node.cards(now.tick);
            let room: Vec<(Mib, bool)> =
                cards.iter().map(|card| (card.account.available, card.account.vacant)).collect();
            if room == node.room {
                continue;
            }
            let grown = |(at, (available, vacant)): (usize, &(Mib, bool))| {
                node.room.get(at).is_none_or(|old| *available > old.0 || (*vacant && !old.1))
            };
            if room.iter().enumerate().any(grown) {
                let most = room.iter().map(|(available, _)| *available).max().unwrap_or_default();
                let served = |shape: &&Arc<Shape>| {
                    self.may_go_to(&shape.request, node) && placement::fit(&name, &cards, &shape.request).is_some()
                };
                let due: Vec<Arc<Shape>> = self.book.lines.within(&name, most).filter(served).cloned().collect();
                self.book.lines.due.extend(due);
            }
            let listed = self.vacancies.update(&name, &node.listed, &cards);
            let node = self.book.nodes.get_mut(&name).expect("it was just read");
            (node.room, node.listed) = (room, listed);
        }
    }

    fn offer(&mut self, id: LeaseId, seats: Vec<Seat>, out: &mut Effects) {
        let waiting = self.book.entries[&id].lease.clone();
        self.book.notes(id).admitted.clear();
        self.put_and_send(Lease { state: LeaseState::Offered, seats, offer: waiting.offer + 1, ..waiting }, out);
    }
}
