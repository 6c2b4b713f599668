//! What a wrapper and its host's agent say to each other. `proto/gpulease/v1/host.proto` gives the rules.

use std::time::Duration;

use crate::{EndReason, LeaseId, Mib, NodeName, ProcessId, Refusal, Request, Seat, Simulation, Wait};

/// The most processes that a wrapper names as left behind. The agent finds any others by descent.
pub const MAX_LEFTOVERS: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FromWrapper {
    Open(Box<Open>),
    Attach(ProcessId),
    Finish { reason: EndReason, leftovers: Vec<ProcessId> },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Open {
    pub lease: LeaseId,
    pub request: Request,
    /// The start time of the wrapper's own process.
    pub start: u64,
    /// The wrapper acts on the first answer, so that answer must rest on a fresh reading.
    pub impatient: bool,
    pub running: Option<Running>,
}

/// What a wrapper whose job has started tells an agent that may not know of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Running {
    pub seats: Vec<Seat>,
    pub command: ProcessId,
    pub elapsed: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ToWrapper {
    Waiting(Wait),
    Refused(Refusal),
    Granted(Grant),
    Attached,
    Stop(EndReason),
    Closed(Closed),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grant {
    pub seats: Vec<Seat>,
    /// CUDA's number for each seat, in PCI order. Empty where only UUIDs are safe.
    pub cuda_indices: Vec<u32>,
    /// How many cards the agent sees. The indices hold only for a job that sees as many.
    pub host_gpus: u32,
    pub simulation: Option<Simulation>,
}

/// The wrapper's part is over.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Closed {
    pub reason: EndReason,
    pub peak: Mib,
    /// What went wrong, if gpulease failed.
    pub failure: Option<String>,
}

/// Who answers on a host's socket.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostInfo {
    pub node: NodeName,
    /// The Unix user that the server runs as.
    pub user: String,
    pub version: String,
    pub simulation: Option<Simulation>,
}
