//! Which server a command deals with, and where that server's files are.

use std::ffi::OsString;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};

use gpulease_core::{Invalid, Lease, ProcessId, SimulatedCards, Simulation, Tenancy};
use gpulease_host::records::Records;
use gpulease_host::{folders, own_uid};

use crate::cli::SiteArgs;
use crate::exit::Failure;

pub const DEFAULT_BASE: &str = "/var/tmp";
/// Where this folder exists, the system service is installed, and clients use only that.
const SYSTEM_DIR: &str = "/run/gpulease";
const SYSTEM_STATE_DIR: &str = "/var/lib/gpulease";
const RECORDS: &str = "leases";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Socket {
    Given(PathBuf),
    System(PathBuf),
    /// The no-set-up mode: an abstract socket, served by whichever user came first.
    Shared,
}

#[derive(Debug, Clone)]
pub struct Site {
    pub socket: Socket,
    pub base: PathBuf,
    pub cards: Option<SimulatedCards>,
    pub address: SocketAddr,
    /// Names this server's folder within each user's.
    scope: String,
}

impl Site {
    pub fn new(args: SiteArgs) -> Result<Site, Failure> {
        let absolute = |path: &Path| std::path::absolute(path).map(|path| path.components().collect::<PathBuf>());
        let lost = |error: io::Error| Failure::failed(format!("cannot find the working directory: {error}"));
        let base = absolute(&args.runtime_dir).map_err(lost)?;
        let socket = match args.socket {
            Some(path) => Socket::Given(absolute(&path).map_err(lost)?),
            None if args.simulate.is_none() && base == Path::new(DEFAULT_BASE) && Path::new(SYSTEM_DIR).is_dir() => {
                Socket::System(Path::new(SYSTEM_DIR).join("gpulease.sock"))
            }
            None => Socket::Shared,
        };
        let digest = |bytes: &[u8]| format!("{:08x}", crc32fast::hash(bytes));
        let mut scope = args
            .simulate
            .as_ref()
            .map_or("real".into(), |cards| format!("sim-{}", digest(cards.to_string().as_bytes())));
        if let Socket::Given(path) = &socket {
            scope += &format!("-at-{}", digest(path.as_os_str().as_encoded_bytes()));
        }
        let address = match &socket {
            Socket::Given(path) | Socket::System(path) => SocketAddr::from_pathname(path),
            Socket::Shared => SocketAddr::from_abstract_name(format!(
                "gpulease/{scope}/{}",
                digest(base.as_os_str().as_encoded_bytes())
            )),
        };
        let address = address
            .map_err(|_| Invalid::new("--socket: the path is too long", "a socket's full path may have 107 bytes"))?;
        Ok(Site { socket, base, cards: args.simulate, address, scope })
    }

    /// The system service's site, if that has been installed since this command began in the no-set-up mode.
    pub fn successor(&self) -> Option<Site> {
        let installed = self.is_shared() && self.is_host_wide() && Path::new(SYSTEM_DIR).is_dir();
        installed
            .then(|| Site::new(SiteArgs { socket: None, simulate: None, runtime_dir: self.base.clone() }).ok())
            .flatten()
    }

    pub fn is_shared(&self) -> bool {
        self.socket == Socket::Shared
    }

    /// Nobody has asked for cards or a server of their own.
    pub fn is_host_wide(&self) -> bool {
        self.cards.is_none() && self.base == Path::new(DEFAULT_BASE)
    }

    pub fn path(&self) -> Option<&Path> {
        self.address.as_pathname()
    }

    /// The cards that this site's server simulates. They are the same for every user, and after a restart.
    pub fn simulation(&self) -> Option<Simulation> {
        Some(Simulation { cards: self.cards.clone()?, world: crc32fast::hash(self.scope.as_bytes()) })
    }

    /// What makes another `gpulease` command reach the same server.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let socket = self
            .path()
            .filter(|_| matches!(self.socket, Socket::Given(_)))
            .map(|path| ("GPULEASE_SOCKET", path.into()));
        let base = (self.base != Path::new(DEFAULT_BASE)).then(|| ("GPULEASE_RUNTIME_DIR", self.base.clone().into()));
        let cards = self.cards.as_ref().map(|cards| ("GPULEASE_SIMULATE", cards.to_string().into()));
        [socket, base, cards].into_iter().flatten().collect()
    }

    /// The caller's own folder for this site, made if need be.
    pub fn own_dir(&self) -> Result<PathBuf, Failure> {
        folders::own(&self.base, &[&self.scope]).map_err(unusable)
    }

    pub fn default_state_dir(&self) -> Result<PathBuf, Failure> {
        match self.socket {
            Socket::System(_) => Ok(SYSTEM_STATE_DIR.into()),
            _ => Ok(self.own_dir()?.join("state")),
        }
    }

    /// Where the caller's wrappers leave their records in the no-set-up mode.
    pub fn own_records(&self) -> Result<Records, Failure> {
        Ok(Records::new(folders::own(&self.base, &[&self.scope, RECORDS]).map_err(unusable)?, own_uid()))
    }

    /// Lets any user's server take over a lease that has no wrapper.
    pub fn record_adopted(&self, lease: &Lease, process: ProcessId) -> Result<(), Failure> {
        let now = gpulease_host::now().tick;
        let tenancy = Tenancy {
            command: Some(process),
            started: Some(now),
            adopted: true,
            ..Tenancy::new(lease.clone(), None, now)
        };
        self.own_records()?.save(&tenancy).map_err(unusable)
    }

    /// Where every user's wrappers have left theirs.
    pub fn users_records(&self) -> Vec<(u32, Records)> {
        let records = |(uid, dir): (u32, PathBuf)| (uid, Records::new(dir.join(&self.scope).join(RECORDS), uid));
        folders::everyones(&self.base).into_iter().map(records).collect()
    }
}

pub fn unusable(error: io::Error) -> Failure {
    Failure::failed(error.to_string())
        .hint("mend that folder, or have everyone on this host set GPULEASE_RUNTIME_DIR to another that all can write")
}
