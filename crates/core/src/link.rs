//! What an agent and the coordinator say to each other. `proto/gpulease/v1/agent.proto` gives the rules.

use crate::{EndReason, Lease, LeaseId, Mib, NodeName, Reading, Refusal, Wait};

/// The version of the agent protocol that this build speaks.
pub const PROTOCOL_VERSION: u32 = 1;

/// An agent's first message on each connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hello {
    pub node: NodeName,
    pub simulated: bool,
    /// Every lease that the agent holds or awaits, in order of arrival.
    pub leases: Vec<Lease>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FromAgent {
    /// The agent's view of one lease: a new waiter, an admission, a start.
    Lease(Box<Lease>),
    Report(Report),
}

/// A reading, with the news that must not be acted on without it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Report {
    /// `None` while the driver does not answer.
    pub reading: Option<Reading>,
    /// Offers that this reading has no room for.
    pub declined: Vec<LeaseId>,
    pub vacated: Vec<Vacated>,
}

/// A lease that has no process and takes none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Vacated {
    pub lease: LeaseId,
    pub reason: EndReason,
    /// For each seat, in order.
    pub peaks: Vec<Mib>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ToAgent {
    /// All that the hello called for has been sent.
    Welcome,
    /// The coordinator has committed this lease's seats, or its ending.
    Lease(Box<Lease>),
    Waiting(LeaseId, Wait),
    Refused(LeaseId, Refusal),
    /// The end is committed, and the agent may forget the lease.
    Ended(LeaseId, EndReason),
}
