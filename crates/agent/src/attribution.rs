//! Turns the driver's figures into a reading: what belongs to which lease, and what is outside.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpulease_core::{DeviceReading, LeaseId, Mib, Outsider, ProcessId, Reading, Usage};
use gpulease_host::membership::Roster;
use gpulease_host::process;

use crate::core::{Errand, Observation};
use crate::nvml::{Activity, Driver, Sample};
use crate::users;

/// A reading names this many outside processes on a card. All of them are counted.
const MAX_OUTSIDERS: usize = 32;
/// `nvidia-cuda-mps-server`, as the kernel shortens it.
const MPS_SERVER: &str = "nvidia-cuda-mps";

enum Owner {
    Lease(LeaseId, ProcessId),
    Outside { user: String, name: String, process: Option<(ProcessId, u32)> },
}

/// May block for ever.
pub(crate) fn observe(driver: &mut Driver, Errand { roster, idle, cleared }: &Errand) -> Observation {
    cleared.iter().for_each(|card| driver.clear_fault(card));
    let (samples, driver_fault) = driver.sample(idle);
    let mut owners: BTreeMap<u32, Owner> = BTreeMap::new();
    for listed in samples.iter().flat_map(|sample| sample.processes.iter().flatten()) {
        owners.entry(listed.pid).or_insert_with(|| owner(listed.pid, roster));
    }
    let is_mps_server = |owner: &Owner| matches!(owner, Owner::Outside { name, .. } if name == MPS_SERVER);
    // The MPS daemon renumbers cards for its clients.
    let renumbered = samples.iter().any(|sample| sample.mps) || owners.values().any(is_mps_server);
    let mut devices: Vec<DeviceReading> = samples.into_iter().map(|sample| attribute(sample, &owners)).collect();
    if renumbered {
        devices.iter_mut().for_each(|card| card.device.cuda_index = None);
    }
    let outsiders = owners
        .values()
        .filter_map(|owner| if let Owner::Outside { process, .. } = owner { *process } else { None })
        .collect();
    let holders = owners.into_values().filter_map(|owner| match owner {
        Owner::Lease(lease, process) => Some((lease, process)),
        Owner::Outside { .. } => None,
    });
    Observation {
        reading: Reading { devices, driver_fault, ..Reading::default() },
        holders: holders.collect(),
        outsiders,
        wards: None,
    }
}

fn owner(pid: u32, roster: &Roster) -> Owner {
    match process::inspect(pid) {
        None => Owner::Outside { user: String::new(), name: String::new(), process: None },
        Some(info) => match roster.lease_of(&info) {
            Some(lease) => Owner::Lease(lease, info.id),
            None => Owner::Outside {
                user: users::blocking(info.uid).name,
                name: info.name,
                process: Some((info.id, info.uid)),
            },
        },
    }
}

fn attribute(sample: Sample, owners: &BTreeMap<u32, Owner>) -> DeviceReading {
    let mut by_lease: BTreeMap<LeaseId, Mib> = BTreeMap::new();
    let is_of = |pid: &u32, lease: LeaseId| match owners.get(pid) {
        Some(Owner::Lease(own, _)) => *own == lease,
        Some(Owner::Outside { process, .. }) => process.is_none(),
        // It has exited, or is not listed, and so may be anyone's.
        None => true,
    };
    let active = |lease: Option<LeaseId>| match &sample.activity {
        Activity::Unknown => true,
        Activity::Card(busy) => *busy,
        Activity::Processes(pids) => pids.iter().any(|pid| lease.is_none_or(|lease| is_of(pid, lease))),
    };
    let mut outsiders = Vec::new();
    for listed in sample.processes.iter().flatten() {
        match &owners[&listed.pid] {
            Owner::Lease(lease, _) => *by_lease.entry(*lease).or_default() += listed.used.unwrap_or_default(),
            Owner::Outside { user, name, .. } => outsiders.push(Outsider {
                pid: listed.pid,
                user: user.clone(),
                name: name.clone(),
                used: listed.used,
                stop_by: None,
                // The MPS server computes only for its clients, which are listed themselves.
                compute: listed.compute && name != MPS_SERVER,
            }),
        }
    }
    let listed_outside: Mib = outsiders.iter().filter_map(|outsider| outsider.used).sum();
    let shared_by_mps = sample.mps || outsiders.iter().any(|outsider| outsider.name == MPS_SERVER);
    outsiders.sort_by_key(|outsider| (Reverse(outsider.used), outsider.pid));
    // A card that computes must still look so once the list is cut.
    if let Some(at) = outsiders.iter().position(|outsider| outsider.compute).filter(|at| *at >= MAX_OUTSIDERS) {
        outsiders.swap(MAX_OUTSIDERS - 1, at);
    }
    outsiders.truncate(MAX_OUTSIDERS);
    DeviceReading {
        device: sample.device,
        fault: sample.fault,
        single_process: sample.exclusive && !shared_by_mps,
        attributable: sample.processes.is_some_and(|listed| listed.iter().all(|process| process.used.is_some())),
        outside: (sample.used - by_lease.values().copied().sum()).max(listed_outside),
        usage: by_lease.into_iter().map(|(lease, used)| Usage { lease, used, active: active(Some(lease)) }).collect(),
        busy: active(None),
        let_go: sample.let_go,
        outsiders,
    }
}
