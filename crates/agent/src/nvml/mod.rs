//! The one path to a GPU. Errors are per card, and none is ever read as "free".

mod card;
mod health;
mod raw;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpulease_core::text::clean;
use gpulease_core::{Device, DeviceSelector, DeviceUuid, Drain, Mib, NodeName};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

pub use health::FATAL_XIDS;
use health::Health;

/// Readings can come hundreds of times a second, and what changes slowly is asked no more often than this.
const SLOW_EVERY: Duration = Duration::from_millis(900);

/// NVML sees a lost card again only when it is started anew.
const RESTART_EVERY: Duration = Duration::from_secs(10);

/// What the operator has said about this host's cards.
#[derive(Debug, Clone)]
pub struct Settings {
    pub excluded: Vec<DeviceSelector>,
    /// The size of a device that reports none.
    pub unified: Option<Mib>,
    pub fatal_xids: BTreeSet<u64>,
}

/// Who has computed on a card lately.
#[derive(Debug, Clone, Default)]
pub(crate) enum Activity {
    #[default]
    Unknown,
    Card(bool),
    Processes(Vec<u32>),
}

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
    /// The fault is how it is set up, and no sign that it is broken.
    on_purpose: bool,
    pub let_go: bool,
    pub activity: Activity,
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
    /// Exclusions that have yet to be compared with the cards.
    unchecked: Vec<DeviceSelector>,
    library: PathBuf,
    node: NodeName,
    settings: Settings,
    /// Never dropped: shutting down can hang, and panics if the library lacks the function.
    nvml: Option<&'static Nvml>,
    /// `None` while NVML is shut down.
    session: Option<Session>,
    /// What each card, or its instances, last said about itself, for when it stops answering.
    known: BTreeMap<u32, Vec<Device>>,
    health: Health,
}

/// What is good only until NVML is shut down.
struct Session {
    began: Instant,
    events: Option<raw::Events>,
    /// The cards that have been opened, with their handles.
    opened: BTreeMap<u32, usize>,
    distances: Option<Vec<Vec<u8>>>,
    /// For each card: when it was last asked, the time of the driver's last sample, and the answer.
    activity: BTreeMap<u32, (Instant, u64, Activity)>,
    has_lost_card: bool,
}

impl Driver {
    /// Hardware faults are remembered in `faults_file`.
    pub fn new(library: PathBuf, node: NodeName, settings: Settings, faults_file: PathBuf) -> Driver {
        let health = Health::new(settings.fatal_xids.clone(), faults_file);
        Driver {
            unchecked: settings.excluded.clone(),
            library,
            node,
            settings,
            nvml: None,
            session: None,
            known: BTreeMap::new(),
            health,
        }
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
        let nvml = match self.nvml {
            Some(nvml) if self.session.is_some() => return Ok(nvml),
            Some(nvml) => raw::start_again(nvml).map(|()| nvml)?,
            None => *self.nvml.insert(Box::leak(Box::new(Nvml::builder().lib_path(self.library.as_os_str()).init()?))),
        };
        let (began, events) = (Instant::now(), raw::Events::new(nvml));
        self.session = Some(Session {
            began,
            events,
            opened: BTreeMap::new(),
            distances: None,
            activity: BTreeMap::new(),
            has_lost_card: false,
        });
        Ok(nvml)
    }

    fn disconnect(&mut self) {
        self.take_events();
        if let Some((nvml, session)) = self.nvml.zip(self.session.take()) {
            raw::shut_down(nvml, session.events);
        }
    }

    fn take_events(&mut self) {
        let Some(Session { events: Some(events), opened, .. }) = &self.session else { return };
        for (handle, xid) in events.pending() {
            let cards = opened.iter().filter(|(_, own)| **own == handle).filter_map(|(index, _)| self.known.get(index));
            cards.flatten().for_each(|card| self.health.on_xid(&card.uuid, xid));
        }
    }

    pub fn clear_fault(&mut self, card: &DeviceUuid) {
        self.health.clear(card);
    }

    /// Every card, and the driver's own fault if it has one. It may block for ever.
    ///
    /// A card cannot be reset while any process has it open, so those in `idle` are not: NVML is started anew without
    /// them or, if they are all, not at all.
    pub fn sample(&mut self, idle: &Drain) -> (Vec<Sample>, Option<String>) {
        let spared: BTreeSet<u32> = self
            .known
            .iter()
            .filter(|(_, cards)| cards.iter().all(|card| idle.covers(&card.uuid)))
            .map(|(index, _)| *index)
            .collect();
        let stale = |session: &Session| {
            spared.iter().any(|index| session.opened.contains_key(index))
                || (session.has_lost_card && session.began.elapsed() >= RESTART_EVERY)
        };
        let all_spared = !spared.is_empty() && spared.len() == self.known.len();
        if all_spared || self.session.as_ref().is_some_and(stale) {
            self.disconnect();
        }
        let let_go = |device: &Device| Sample { let_go: true, ..failed(device.clone(), "it is drained".into()) };
        if all_spared {
            return (self.known.values().flatten().map(let_go).collect(), None);
        }
        let (nvml, count) = match self.connect().and_then(|nvml| Ok((nvml, nvml.device_count()?.min(256)))) {
            Ok(found) => found,
            Err(error) => {
                self.session.take_if(|_| matches!(error, NvmlError::Uninitialized));
                let fault = format!("the NVIDIA driver cannot be used: {}", explain(&error));
                return (
                    self.known.values().flatten().map(|device| failed(device.clone(), fault.clone())).collect(),
                    Some(fault),
                );
            }
        };
        let results: Vec<_> =
            (0..count).map(|index| (!spared.contains(&index)).then(|| self.read(nvml, index))).collect();
        for sample in results.iter().flatten().flatten().flatten() {
            // Where a card is gone, those after it move up.
            self.known.retain(|index, cards| {
                *index == sample.device.index || cards.iter().all(|card| card.uuid != sample.device.uuid)
            });
        }
        let mut samples = Vec::new();
        for (result, index) in results.into_iter().zip(0..) {
            samples.extend(match result {
                Some(result) => self.recall(index, result),
                None => self.known.get(&index).into_iter().flatten().map(let_go).collect(),
            });
        }
        self.take_events();
        for selector in std::mem::take(&mut self.unchecked) {
            if samples.iter().all(|it: &Sample| !selector.selects(it.device.index, &it.device)) {
                tracing::warn!("--exclude-gpus names {selector}, and this host has no such card");
            }
        }
        number_for_cuda(&mut samples);
        self.add_distances(nvml, count, &mut samples);
        for sample in &mut samples {
            let broken = sample.fault.is_some() && !sample.on_purpose && !sample.let_go;
            self.session.iter_mut().for_each(|session| session.has_lost_card |= broken);
            if broken {
                self.health.on_condition(&sample.device.uuid, true);
            }
            sample.fault = sample.fault.take().or_else(|| self.health.fault(&sample.device.uuid));
        }
        (samples, None)
    }

    fn read(&mut self, nvml: &Nvml, index: u32) -> Result<Vec<Sample>, NvmlError> {
        let (card, session) = (nvml.device_by_index(index)?, self.session.as_mut().ok_or(NvmlError::Uninitialized)?);
        if session.opened.insert(index, raw::handle(&card)).is_none() {
            session.events.iter().for_each(|events| events.register(&card));
        }
        let mut samples = card::read(&card, index, &self.settings)?;
        if session.activity.get(&index).is_none_or(|(at, ..)| at.elapsed() >= SLOW_EVERY) {
            let (seen, activity) = raw::activity(&card, session.activity.get(&index).map_or(0, |(_, seen, _)| *seen));
            session.activity.insert(index, (Instant::now(), seen, activity));
            for sample in samples
                .iter()
                .filter(|sample| sample.fault.is_none() && self.health.fault(&sample.device.uuid).is_some())
                .collect::<Vec<_>>()
            {
                self.health.on_condition(&sample.device.uuid, raw::needs_reset(&card));
            }
        }
        samples.iter_mut().for_each(|sample| sample.activity = session.activity[&index].2.clone());
        Ok(samples)
    }

    /// They do not change while the same cards answer, and cost two calls a pair.
    fn add_distances(&mut self, nvml: &Nvml, count: u32, samples: &mut [Sample]) {
        let Some(Session { distances, opened, .. }) = &mut self.session else { return };
        let open = |index: u32| opened.contains_key(&index).then(|| nvml.device_by_index(index).ok()).flatten();
        distances.take_if(|rows| rows.len() != opened.len());
        let rows = distances.get_or_insert_with(|| {
            let row = |from: &u32| {
                (0..count)
                    .map(|to| {
                        open(*from)
                            .zip(open(to))
                            .filter(|_| *from != to)
                            .and_then(|(from, to)| raw::distance(&from, &to))
                    })
                    .collect::<Vec<_>>()
            };
            let told = |row: Vec<Option<u8>>| {
                if row.iter().any(Option::is_some) {
                    row.iter().map(|it| it.unwrap_or(raw::FARTHEST)).collect()
                } else {
                    Vec::new()
                }
            };
            opened.keys().map(row).map(told).collect()
        });
        for sample in samples {
            sample.device.distances = opened
                .keys()
                .position(|index| *index == sample.device.index)
                .map(|at| rows[at].clone())
                .unwrap_or_default();
        }
    }

    fn recall(&mut self, index: u32, result: Result<Vec<Sample>, NvmlError>) -> Vec<Sample> {
        let known = self.known.get(&index).cloned();
        match result {
            Ok(mut samples) => {
                for sample in samples.iter_mut().filter(|sample| sample.device.total == Mib::ZERO) {
                    let before = known.iter().flatten().find(|known| known.uuid == sample.device.uuid);
                    sample.device = before.unwrap_or(&sample.device).clone();
                }
                self.known.insert(index, samples.iter().map(|sample| sample.device.clone()).collect());
                samples
            }
            Err(error) => {
                let node: String = self.node.as_str().chars().take(64).collect();
                let unknown = Device::new(
                    format!("unknown-{node}-{index}").parse().expect("a node name is plain"),
                    index,
                    "unknown".to_owned(),
                );
                known.unwrap_or(vec![unknown]).into_iter().map(|device| failed(device, explain(&error))).collect()
            }
        }
    }
}

fn failed(device: Device, fault: String) -> Sample {
    let (fault, activity) = (Some(fault), Activity::Unknown);
    Sample {
        device,
        fault,
        on_purpose: false,
        let_go: false,
        activity,
        exclusive: false,
        used: Mib::ZERO,
        processes: None,
        mps: false,
        bus: None,
    }
}

fn is_missing(error: &NvmlError) -> bool {
    matches!(error, NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound)
}

/// Under `CUDA_DEVICE_ORDER=PCI_BUS_ID` a card's index is its rank on the bus, provided that CUDA counts every card.
fn number_for_cuda(samples: &mut [Sample]) {
    if let [only] = samples
        && only.device.instance.is_none()
    {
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
