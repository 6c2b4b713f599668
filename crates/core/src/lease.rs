//! A lease, from request to end.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::accounting::Claim;
use crate::{DeviceUuid, Invalid, LeaseId, Memory, Mib, NodeName, Oom, Request, User, WallTime};

/// Who asked for what, and when. Only the size ever changes, by an estimate or a resize.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub id: LeaseId,
    pub owner: User,
    /// The host on which the request was made.
    pub node: NodeName,
    pub request: Request,
    pub created_at: WallTime,
}

impl Ticket {
    pub fn claim(&self, seat: &Seat) -> Claim {
        Claim { lease: self.id, budget: seat.budget, whole: self.request.memory == Memory::All }
    }
}

/// A lease's share of one card.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub node: NodeName,
    pub uuid: DeviceUuid,
    /// The card's NVML index at the time of the grant.
    pub index: u32,
    pub budget: Mib,
    /// By the latest reading, and so not stored.
    #[serde(skip)]
    pub used: Mib,
    pub peak: Mib,
}

impl Seat {
    pub fn new(node: NodeName, uuid: DeviceUuid, index: u32, budget: Mib) -> Seat {
        Seat { node, uuid, index, budget, used: Mib::ZERO, peak: Mib::ZERO }
    }

    pub fn measure(&mut self, used: Mib) {
        self.used = used;
        self.peak = self.peak.max(used);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeaseState {
    Waiting,
    /// The coordinator has promised seats and the agent has yet to admit them. Clients see this as waiting.
    Offered,
    Granted,
    Running,
    /// The job is being stopped. Its budget stays charged.
    Ending,
    Ended,
}

impl LeaseState {
    pub fn as_str(self) -> &'static str {
        match self {
            LeaseState::Waiting | LeaseState::Offered => "waiting",
            LeaseState::Granted => "granted",
            LeaseState::Running => "running",
            LeaseState::Ending => "ending",
            LeaseState::Ended => "ended",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    /// The command ended by itself, whatever its status.
    Exited,
    Released,
    /// The run reached its time limit.
    TimeLimit,
    /// The request was withdrawn before its command started.
    Cancelled,
    /// No card could ever hold the request.
    Refused,
    /// The lease's processes went away with nobody to say how.
    Lost,
    /// gpulease could not start the job.
    Failed,
    /// The job used memory that was promised to another.
    Overrun,
}

/// How a process ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    pub const OK: Exit = Exit::Code(0);

    pub fn code_and_signal(self) -> (Option<i32>, Option<i32>) {
        match self {
            Exit::Code(code) => (Some(code), None),
            Exit::Signal(signal) => (None, Some(signal)),
        }
    }
}

impl EndReason {
    pub fn as_str(self) -> &'static str {
        match self {
            EndReason::Exited => "exited",
            EndReason::Released => "released",
            EndReason::TimeLimit => "time_limit",
            EndReason::Cancelled => "cancelled",
            EndReason::Refused => "refused",
            EndReason::Lost => "lost",
            EndReason::Failed => "failed",
            EndReason::Overrun => "overrun",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub ticket: Ticket,
    pub state: LeaseState,
    /// Empty while waiting. An ended lease keeps them, for history.
    pub seats: Vec<Seat>,
    pub started_at: Option<WallTime>,
    pub ended_at: Option<WallTime>,
    /// Set from the moment that the lease is ending.
    pub end_reason: Option<EndReason>,
    /// A waiter whose wrapper did not take up a grant, as after Ctrl-Z. It keeps its place, and is passed over.
    #[serde(default)]
    pub suspended: bool,
    /// Why only the watchdog holds the job to its budget.
    #[serde(default)]
    pub unguarded: Option<String>,
    /// How the command ended, if a wrapper saw it.
    #[serde(default)]
    pub exit: Option<Exit>,
    #[serde(default)]
    pub oom: Option<Oom>,
}

impl Lease {
    pub fn waiting(ticket: Ticket) -> Lease {
        Lease {
            ticket,
            state: LeaseState::Waiting,
            seats: Vec::new(),
            started_at: None,
            ended_at: None,
            end_reason: None,
            suspended: false,
            unguarded: None,
            exit: None,
            oom: None,
        }
    }

    /// Checks a lease that another process made.
    pub fn validated(mut self) -> Result<Lease, Invalid> {
        self.ticket.request = self.ticket.request.validated()?;
        let cards: BTreeSet<&DeviceUuid> = self.seats.iter().map(|seat| &seat.uuid).collect();
        let seated = cards.len() == self.seats.len() && cards.len() == self.ticket.request.gpus as usize;
        let sound = match self.state {
            LeaseState::Waiting => self.seats.is_empty(),
            LeaseState::Ended => seated || self.seats.is_empty(),
            _ => seated,
        };
        if sound && self.end_reason.is_some() == (self.state >= LeaseState::Ending) {
            return Ok(self);
        }
        Err(Invalid::new(
            format!("lease {} does not match its state", self.id()),
            "a lease has one device for each GPU",
        ))
    }

    /// The same lease on a host that has been renamed.
    pub fn moved_to(mut self, node: &NodeName) -> Lease {
        self.ticket.node = node.clone();
        self.seats.iter_mut().for_each(|seat| seat.node = node.clone());
        self
    }

    pub fn id(&self) -> LeaseId {
        self.ticket.id
    }

    /// Whether its seats are charged.
    pub fn holds_memory(&self) -> bool {
        !matches!(self.state, LeaseState::Waiting | LeaseState::Ended)
    }

    pub fn budgets(&self) -> Vec<Mib> {
        self.seats.iter().map(|seat| seat.budget).collect()
    }

    /// Gives each seat its budget, in order.
    pub fn set_budgets(&mut self, budgets: impl IntoIterator<Item = Mib>) {
        self.seats.iter_mut().zip(budgets).for_each(|(seat, budget)| seat.budget = budget);
    }

    pub fn raise_peaks(&mut self, peaks: impl IntoIterator<Item = Mib>) {
        self.seats.iter_mut().zip(peaks).for_each(|(seat, peak)| seat.peak = seat.peak.max(peak));
    }

    pub fn peak(&self) -> Mib {
        self.seats.iter().map(|seat| seat.peak).max().unwrap_or_default()
    }

    /// When the time limit runs out.
    pub fn ends_by(&self) -> Option<WallTime> {
        Some(self.started_at? + self.ticket.request.time_limit?)
    }
}
