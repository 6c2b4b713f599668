//! The job's environment. It is built here from typed fields: no path or variable comes from a server.

use std::ffi::{OsStr, OsString};

use gpulease_core::hold::Grant;
use gpulease_core::{LeaseId, Simulation};
use gpulease_host::guard;
use gpulease_host::inherited::Inherited;
use gpulease_host::process::LEASE_VARIABLE;

use super::keeper::Keeper;
use crate::exit::Failure;
use crate::simulate;
use crate::site::{Site, TOKEN_VARIABLE};

type Variables = Vec<(OsString, OsString)>;

struct Environment(Variables);

impl Environment {
    /// A `gpulease` command inside the job reaches the same server.
    fn new(site: &Site, inherited: &Inherited, simulation: Option<&Simulation>) -> Result<Environment, Failure> {
        let mut environment = Environment(inherited.environment.clone());
        // A job never gets a token.
        [TOKEN_VARIABLE, "GPULEASE_TOKEN_FILE", "GPULEASE_COORDINATOR"]
            .iter()
            .for_each(|name| _ = environment.remove(name));
        site.variables().into_iter().for_each(|(name, value)| environment.set(name, value));
        if let Some(simulation) = simulation {
            let stand_ins = simulate::install(&site.base, simulation)?;
            environment.set("GPULEASE_SIMULATE", simulation.cards.to_string());
            environment.set(gpulease_sim::DIR_VARIABLE, stand_ins.world);
            environment.prepend("LD_LIBRARY_PATH", stand_ins.libraries.as_os_str());
        }
        Ok(environment)
    }

    fn remove(&mut self, name: &str) -> Option<OsString> {
        self.0.extract_if(.., |(own, _)| own == name).map(|(_, value)| value).last()
    }

    fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.remove(name);
        self.0.push((name.into(), value.into()));
    }

    /// With no keeper, it takes away an outer lease's guard.
    fn set_guard(&mut self, keeper: Option<&Keeper>) {
        let (before, variable) = (self.remove("LD_PRELOAD"), gpulease_guard::COUNTERS_VARIABLE.to_string_lossy());
        if let Some(list) = guard::preload_list(before.as_deref(), keeper.map(|keeper| keeper.preload.as_os_str())) {
            self.set("LD_PRELOAD", list);
        }
        self.remove(&variable);
        if let Some(keeper) = keeper {
            self.set(&variable, keeper.path());
            // AddressSanitizer refuses to start behind any preloaded library unless it is told that this is meant.
            self.prepend("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref());
        }
    }

    fn prepend(&mut self, name: &str, first: &OsStr) {
        let rest = self.remove(name).filter(|rest| !rest.is_empty());
        self.set(name, rest.map_or(first.into(), |rest| [first, &rest].join(":".as_ref())));
    }
}

/// `uuids` asks for UUIDs even where indices would be safe.
pub fn for_grant(
    site: &Site,
    inherited: &Inherited,
    lease: LeaseId,
    grant: &Grant,
    keeper: Option<&Keeper>,
    uuids: bool,
) -> Result<Variables, Failure> {
    let mut environment = Environment::new(site, inherited, grant.simulation.as_ref())?;
    let by_uuid = grant.seats.iter().map(|seat| seat.uuid.to_string()).collect::<Vec<_>>().join(",");
    let by_index = grant.cuda_indices.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let other_view =
        grant.simulation.is_none() && gpulease_host::accessible_gpus().is_some_and(|own| own != grant.host_gpus);
    let under_mps = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").is_some();
    let indices_mislead = grant.cuda_indices.len() != grant.seats.len() || other_view || under_mps;
    let budget = grant.seats.iter().map(|seat| seat.budget).min().unwrap_or_default();
    environment.set("CUDA_VISIBLE_DEVICES", if uuids || indices_mislead { &by_uuid } else { &by_index });
    environment.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    environment.set(LEASE_VARIABLE, lease.as_str());
    environment.set("GPULEASE_MEM_MIB", budget.0.to_string());
    environment.set("GPULEASE_GPU_UUIDS", by_uuid);
    environment.set_guard(keeper);
    Ok(environment.0)
}

pub fn without_gpu(site: &Site, inherited: &Inherited) -> Result<Variables, Failure> {
    let mut environment = Environment::new(site, inherited, site.simulation().as_ref())?;
    environment.set("CUDA_VISIBLE_DEVICES", "");
    environment.set_guard(None);
    for name in [LEASE_VARIABLE, "GPULEASE_MEM_MIB", "GPULEASE_GPU_UUIDS"] {
        environment.remove(name);
    }
    Ok(environment.0)
}
