//! The one path to a GPU. Errors are per card, and none is ever read as "free".

mod raw;

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpulease_core::text::clean;
use gpulease_core::{Device, Mib, NodeName};
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::error::NvmlError;

use raw::List;

/// The unversioned name is often missing in containers, and may be a stub for linking.
pub const LIBRARY: &str = "libnvidia-ml.so.1";

/// The driver's library cannot be loaded. Unlike its other faults, waiting will not mend this.
#[derive(Debug, Clone)]
pub struct NoLibrary(pub String);

/// One card, as the driver gives it.
#[derive(Debug, Clone)]
pub(crate) struct Sample {
    pub device: Device,
    pub fault: Option<String>,
    pub exclusive: bool,
    /// The larger of the figures from before and after the process lists.
    pub used: Mib,
    /// `None` if the driver gives no trustworthy list.
    pub processes: Option<Vec<Listed>>,
    /// Some process here is an MPS client.
    pub mps: bool,
    /// Its place on the PCI bus. `None` if CUDA may count cards differently because of this one.
    bus: Option<(u32, u32, u32)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Listed {
    pub pid: u32,
    pub used: Option<Mib>,
    pub compute: bool,
}

pub(crate) struct Driver {
    library: PathBuf,
    node: NodeName,
    /// Never dropped: shutting down can hang, and panics if the library lacks the function.
    nvml: Option<&'static Nvml>,
    /// What each card last said about itself, for when it stops answering.
    known: BTreeMap<u32, Device>,
}

impl Driver {
    pub fn new(library: PathBuf, node: NodeName) -> Driver {
        Driver { library, node, nvml: None, known: BTreeMap::new() }
    }

    pub fn check_library(&mut self) -> Result<(), NoLibrary> {
        match self.connect() {
            Err(error @ (NvmlError::LibloadingError(_) | NvmlError::FailedToLoadSymbol(_))) => {
                Err(NoLibrary(explain(&error)))
            }
            _ => Ok(()),
        }
    }

    fn connect(&mut self) -> Result<&'static Nvml, NvmlError> {
        if let Some(nvml) = self.nvml {
            return Ok(nvml);
        }
        let nvml = Nvml::builder().lib_path(self.library.as_os_str()).init()?;
        Ok(*self.nvml.insert(Box::leak(Box::new(nvml))))
    }

    /// Every card, and the driver's own fault if it has one. It may block for ever.
    pub fn sample(&mut self) -> (Vec<Sample>, Option<String>) {
        let (nvml, count) = match self.connect().and_then(|nvml| Ok((nvml, nvml.device_count()?))) {
            Ok(found) => found,
            Err(error) => {
                self.nvml.take_if(|_| matches!(error, NvmlError::Uninitialized));
                let fault = format!("the NVIDIA driver cannot be used: {}", explain(&error));
                return (
                    self.known.values().map(|device| failed(device.clone(), fault.clone())).collect(),
                    Some(fault),
                );
            }
        };
        let results: Vec<_> = (0..count.min(256)).map(|index| read_card(nvml, index)).collect();
        for sample in results.iter().flatten() {
            // Where a card is gone, those after it move up.
            self.known.retain(|index, device| *index == sample.device.index || device.uuid != sample.device.uuid);
        }
        let mut samples: Vec<Sample> =
            results.into_iter().zip(0..).map(|(result, index)| self.recall(index, result)).collect();
        number_for_cuda(&mut samples);
        (samples, None)
    }

    fn recall(&mut self, index: u32, result: Result<Sample, NvmlError>) -> Sample {
        let known = self.known.get(&index).cloned();
        match result {
            Ok(mut sample) => {
                if let Some(known) =
                    known.filter(|known| sample.device.total == Mib::ZERO && known.uuid == sample.device.uuid)
                {
                    sample.device = known;
                }
                self.known.insert(index, sample.device.clone());
                sample
            }
            Err(error) => {
                let node: String = self.node.as_str().chars().take(64).collect();
                let uuid = format!("unknown-{node}-{index}").parse().expect("a node name is plain");
                let model = "unknown".to_owned();
                let unknown = Device { uuid, index, cuda_index: None, model, total: Mib::ZERO, reserved: Mib::ZERO };
                failed(known.unwrap_or(unknown), explain(&error))
            }
        }
    }
}

fn failed(device: Device, fault: String) -> Sample {
    Sample { device, fault: Some(fault), exclusive: false, used: Mib::ZERO, processes: None, mps: false, bus: None }
}

fn is_missing(error: &NvmlError) -> bool {
    matches!(error, NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound)
}

fn read_card(nvml: &Nvml, index: u32) -> Result<Sample, NvmlError> {
    let card = nvml.device_by_index(index)?;
    let uuid = card.uuid()?.parse().map_err(|_| NvmlError::Unknown)?;
    let model = card.name().map_or_else(|_| "unknown".to_owned(), |name| clean(&name, 96));
    let device = Device { uuid, index, cuda_index: None, model, total: Mib::ZERO, reserved: Mib::ZERO };
    if card.mig_mode().is_ok_and(|mode| mode.current == 1) {
        return Ok(failed(device, "MIG is on, and gpulease does not lease MIG instances".into()));
    }
    let bus = card.pci_info().ok().map(|pci| (pci.domain, pci.bus, pci.device));

    // The calls are not atomic: memory that a process frees between them is in the first total, and memory that it
    // takes is in the second.
    let before = raw::memory(&card);
    let [compute, graphics, mps] = [List::Compute, List::Graphics, List::Mps].map(|list| raw::processes(&card, list));
    let (before, after) = match (before, raw::memory(&card)) {
        (Ok(before), Ok(after)) if after.total > Mib::ZERO => (before, after),
        (Err(error), _) | (_, Err(error)) if !is_missing(&error) => return Ok(failed(device, explain(&error))),
        _ => return Ok(Sample { bus, ..failed(device, "it does not report its memory (not supported)".into()) }),
    };
    let mode = card.compute_mode().ok();
    let clients = mps.unwrap_or_default();
    Ok(Sample {
        device: Device { total: after.total, reserved: after.reserved, ..device },
        fault: (mode == Some(ComputeMode::Prohibited)).then(|| "its compute mode is 'prohibited'".to_owned()),
        exclusive: matches!(mode, Some(ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread)),
        used: before.used.max(after.used),
        mps: !clients.is_empty(),
        processes: compute.ok().map(|compute| merge([compute, graphics.unwrap_or_default(), clients].concat())),
        bus,
    })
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

/// Under `CUDA_DEVICE_ORDER=PCI_BUS_ID` a card's index is its rank on the bus, provided that CUDA counts every card.
fn number_for_cuda(samples: &mut [Sample]) {
    if let [only] = samples {
        only.device.cuda_index = Some(0);
    } else if let Some(buses) = samples.iter().map(|sample| sample.bus).collect::<Option<Vec<_>>>() {
        for (at, sample) in samples.iter_mut().enumerate() {
            let earlier = buses.iter().zip(0..).filter(|(bus, other)| (*bus, *other) < (&buses[at], at));
            sample.device.cuda_index = Some(earlier.count() as u32);
        }
    }
}

fn explain(error: &NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(error) => clean(&error.to_string(), 300),
        NvmlError::FailedToLoadSymbol(cause) => clean(cause, 300),
        NvmlError::DriverNotLoaded => "its kernel module is not loaded".into(),
        NvmlError::LibRmVersionMismatch => {
            "its library and kernel module differ in version, as after an upgrade with no reboot".into()
        }
        NvmlError::GpuLost => "it is lost (fallen off the bus)".into(),
        NvmlError::ResetRequired => "it needs a reset".into(),
        NvmlError::NoPermission => "the server has no permission to open it".into(),
        NvmlError::OperatingSystem => "the operating system blocks access to it".into(),
        NvmlError::UnexpectedVariant(code) => format!("NVML gives error {code}"),
        other => format!("NVML says: {other}"),
    }
}
