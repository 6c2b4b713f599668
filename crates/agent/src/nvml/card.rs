//! One reading of one card, or of each MIG instance on it.

use std::collections::BTreeMap;

use gpulease_core::text::clean;
use gpulease_core::{Device, Mib};
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::error::NvmlError;

use super::raw::{self, List};
use super::{Listed, Sample, Settings, explain, failed, is_missing};

/// No card has more, whatever a driver says.
const MAX_INSTANCES: u32 = 16;

fn facts(handle: &nvml_wrapper::Device, index: u32) -> Result<Device, NvmlError> {
    let uuid = handle.uuid()?.parse().map_err(|_| NvmlError::Unknown)?;
    Ok(Device::new(uuid, index, handle.name().map_or_else(|_| "unknown".to_owned(), |name| clean(&name, 96))))
}

pub(super) fn read(card: &nvml_wrapper::Device, index: u32, settings: &Settings) -> Result<Vec<Sample>, NvmlError> {
    let device = facts(card, index)?;
    let bus = card.pci_info().ok().map(|pci| (pci.domain, pci.bus, pci.device));
    let excluded = |device: &Device| settings.excluded.iter().any(|selector| selector.selects(index, device));
    let sample = |handle: &nvml_wrapper::Device, device: Device| match excluded(&device) {
        true => Sample { on_purpose: true, ..failed(device, "the operator has excluded it".into()) },
        false => measure(handle, device, settings),
    };
    if excluded(&device) || !card.mig_mode().is_ok_and(|mode| mode.current == 1) {
        let sample = sample(card, device);
        return Ok(vec![Sample { bus: bus.filter(|_| sample.fault.is_none() || sample.on_purpose), ..sample }]);
    }
    // The count is of slots, some of them empty, and handles go stale when MIG is reconfigured. The card itself is never leased.
    let instance = |slot| {
        let handle = card.mig_device_by_index(slot).ok()?;
        Some((
            raw::gpu_instance(&handle),
            sample(&handle, Device { instance: Some(slot), ..facts(&handle, index).ok()? }),
        ))
    };
    let mut instances: Vec<_> =
        (0..card.mig_device_count().unwrap_or(0).min(MAX_INSTANCES)).filter_map(instance).collect();
    // Compute instances of one GPU instance share its memory, which must be promised only once.
    let mut seen = Vec::new();
    for (shared, sample) in &mut instances {
        if shared.is_some() && seen.contains(shared) {
            *sample = Sample {
                on_purpose: true,
                ..failed(
                    Device { total: Mib::ZERO, ..sample.device.clone() },
                    "it shares another instance's memory".into(),
                )
            };
        }
        seen.push(*shared);
    }
    if instances.is_empty() {
        return Ok(vec![Sample { on_purpose: true, ..failed(device, "MIG is on, and it has no instance".into()) }]);
    }
    Ok(instances.into_iter().map(|(_, sample)| sample).collect())
}

fn measure(card: &nvml_wrapper::Device, device: Device, settings: &Settings) -> Sample {
    // The calls are not atomic: memory that a process frees between them is in the first total, and memory that it
    // takes is in the second.
    let before = raw::memory(card);
    let [compute, graphics, mps] = [List::Compute, List::Graphics, List::Mps].map(|list| raw::processes(card, list));
    let clients = mps.unwrap_or_default();
    let (mps, processes) = (
        !clients.is_empty(),
        compute.ok().map(|compute| merge([compute, graphics.unwrap_or_default(), clients].concat())),
    );
    let (total, reserved, used) = match (before, raw::memory(card), settings.unified) {
        (Ok(before), Ok(after), _) if after.total > Mib::ZERO => {
            (after.total, after.reserved, before.used.max(after.used))
        }
        (Err(error), ..) | (_, Err(error), _) if !is_missing(&error) => return failed(device, explain(&error)),
        // It shares the host's memory, so all that is known to be in use is what its processes hold.
        (.., Some(size)) => (size, Mib::ZERO, processes.iter().flatten().filter_map(|process| process.used).sum()),
        _ => {
            return Sample {
                on_purpose: true,
                ..failed(
                    device,
                    "it does not report its memory (not supported); --unified-memory gives it a size".into(),
                )
            };
        }
    };
    let mode = card.compute_mode().ok();
    let prohibited = mode == Some(ComputeMode::Prohibited);
    Sample {
        fault: prohibited.then(|| "its compute mode is 'prohibited'".to_owned()),
        on_purpose: prohibited,
        exclusive: matches!(mode, Some(ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread)),
        used,
        mps,
        processes,
        ..failed(Device { total, reserved, ..device }, String::new())
    }
}

/// A process can be in several lists, each giving its whole use.
fn merge(listed: Vec<Listed>) -> Vec<Listed> {
    let mut by_pid: BTreeMap<u32, Listed> = BTreeMap::new();
    for process in listed {
        let merged = by_pid.entry(process.pid).or_insert(process);
        (merged.used, merged.compute) = (merged.used.max(process.used), merged.compute || process.compute);
    }
    by_pid.into_values().collect()
}
