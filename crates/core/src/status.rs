//! A picture of nodes and cards, for `status` and for explanations.

use serde::{Deserialize, Serialize};

use crate::{Device, LeaseId, Mib, NodeName, Outsider, WallTime};

/// What is stored of a node, so that it is known while its agent is away.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownNode {
    pub name: NodeName,
    pub simulated: bool,
    pub devices: Vec<Device>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeStatus {
    pub name: NodeName,
    /// Its agent is connected.
    pub up: bool,
    pub simulated: bool,
    /// Why the driver as a whole cannot be used.
    pub driver_fault: Option<String>,
    pub devices: Vec<DeviceStatus>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum DeviceState {
    Ready,
    /// The latest reading is too old to grant on.
    Stale,
    Unavailable(String),
}

impl DeviceState {
    pub fn as_str(&self) -> &'static str {
        match self {
            DeviceState::Ready => "ready",
            DeviceState::Stale => "stale",
            DeviceState::Unavailable(_) => "unavailable",
        }
    }

    /// Why the card takes no lease.
    pub fn reason(&self) -> Option<&str> {
        match self {
            DeviceState::Ready => None,
            DeviceState::Stale => Some("the driver has given no fresh reading"),
            DeviceState::Unavailable(reason) => Some(reason),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct DeviceStatus {
    pub device: Device,
    pub state: DeviceState,
    pub single_process: bool,
    pub attributable: bool,
    pub capacity: Mib,
    pub leased: Mib,
    pub outside: Mib,
    pub available: Mib,
    /// Largest first, like the outsiders.
    pub holders: Vec<Holder>,
    pub outsiders: Vec<Outsider>,
}

/// A lease that is charged on a card.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Holder {
    pub lease: LeaseId,
    pub user: String,
    pub name: String,
    /// Zero if the job is on a card that it did not lease.
    pub budget: Mib,
    pub charged: Mib,
    pub ends_by: Option<WallTime>,
}
