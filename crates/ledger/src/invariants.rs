//! What must hold between any two events.

use gpulease_core::LeaseState;

use crate::{HISTORY_LIMIT, Ledger};

impl Ledger {
    /// For tests and simulations: checks that each lease is well formed and that the indexes agree with the leases.
    ///
    /// # Panics
    /// If they do not.
    pub fn check_invariants(&self) {
        let book = &self.book;
        let (mut waiters, mut seats) = (0, 0);
        for (id, entry) in &book.entries {
            let lease = &entry.lease;
            assert_eq!(lease.end_reason.is_some(), lease.state >= LeaseState::Ending, "{lease:?}");
            assert_eq!(lease.ended_at.is_some(), lease.state == LeaseState::Ended, "{lease:?}");
            if lease.state == LeaseState::Ended {
                continue;
            }
            assert_eq!(book.live.get(&entry.arrival), Some(id));
            if lease.state == LeaseState::Waiting {
                assert!(lease.seats.is_empty(), "{lease:?}");
                assert_eq!(book.nodes[&lease.ticket.node].queue.get(&entry.arrival), Some(id));
                waiters += 1;
                continue;
            }
            assert_eq!(lease.seats.len(), lease.ticket.request.gpus as usize, "all or nothing: {lease:?}");
            for (seat, claim) in entry.claims() {
                let claims = book.nodes[&seat.node].claims_on(&seat.uuid);
                let own: Vec<_> = claims.iter().filter(|claim| claim.lease == *id).collect();
                assert_eq!(own, [&claim]);
                seats += 1;
            }
        }
        assert_eq!(book.nodes.values().map(|node| node.queue.len()).sum::<usize>(), waiters);
        assert_eq!(book.nodes.values().flat_map(|node| node.claims.values()).map(Vec::len).sum::<usize>(), seats);
        assert_eq!(book.live.len() + book.history.len(), book.entries.len());
        assert!(book.history.len() <= HISTORY_LIMIT);
    }
}
