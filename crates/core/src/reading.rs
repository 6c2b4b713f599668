//! What an agent sees on its host's cards.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{DeviceUuid, LeaseId, Mib};

/// A device takes no new lease on an older reading than this.
pub const READING_MAX_AGE: Duration = Duration::from_secs(5);

/// The facts about a card that do not change while it works.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Device {
    pub uuid: DeviceUuid,
    /// As NVML and nvidia-smi number it.
    pub index: u32,
    /// As CUDA numbers it in PCI order. `None` where an index could mislead, and only the UUID is safe.
    pub cuda_index: Option<u32>,
    pub model: String,
    /// Zero if the card has never told.
    pub total: Mib,
    /// What the driver keeps for itself.
    pub reserved: Mib,
}

/// A process that uses a card and has no lease.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Outsider {
    pub pid: u32,
    /// Empty, like the name, where the process cannot be seen.
    pub user: String,
    pub name: String,
    pub used: Option<Mib>,
    /// False for a process that only draws, such as a desktop.
    pub compute: bool,
}

/// What one lease's processes hold on a card.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    pub lease: LeaseId,
    pub used: Mib,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceReading {
    pub device: Device,
    /// Why the card cannot be leased now.
    pub fault: Option<String>,
    /// The card is in exclusive-process mode, so it serves one lease at a time.
    pub single_process: bool,
    /// Whether the driver says how much each process uses.
    pub attributable: bool,
    pub usage: Vec<Usage>,
    /// All used memory that belongs to no live lease.
    pub outside: Mib,
    /// Largest first.
    pub outsiders: Vec<Outsider>,
}

impl DeviceReading {
    /// A healthy card with nothing on it.
    pub fn idle(device: Device) -> DeviceReading {
        DeviceReading {
            device,
            fault: None,
            single_process: false,
            attributable: true,
            usage: Vec::new(),
            outside: Mib::ZERO,
            outsiders: Vec::new(),
        }
    }

    pub fn used_by(&self, lease: LeaseId) -> Mib {
        self.usage.iter().filter(|usage| usage.lease == lease).map(|usage| usage.used).sum()
    }

    /// Outside use that may really be a lease's: unlisted, or listed under a PID that cannot be seen.
    pub fn anonymous(&self) -> Mib {
        let unseen = self.outsiders.iter().filter(|outsider| outsider.name.is_empty());
        self.unlisted() + unseen.filter_map(|outsider| outsider.used).sum()
    }

    /// Outside use that no listed process accounts for.
    pub fn unlisted(&self) -> Mib {
        self.outside - self.outsiders.iter().filter_map(|outsider| outsider.used).sum()
    }
}

/// All of a host's cards at one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reading {
    pub devices: Vec<DeviceReading>,
    /// Why the driver as a whole cannot be used.
    pub driver_fault: Option<String>,
    /// How long ago the reading began.
    pub age: Duration,
}

impl Reading {
    pub fn device(&self, uuid: &DeviceUuid) -> Option<&DeviceReading> {
        self.devices.iter().find(|reading| reading.device.uuid == *uuid)
    }
}
