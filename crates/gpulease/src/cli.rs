//! The commands and their flags.

use std::error::Error as _;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::{ContextKind, ErrorKind};
use clap::{Args, Parser, Subcommand};
use gpulease_core::wording::Message;
use gpulease_core::{
    DeviceSelector, Invalid, LeaseId, MAX_GPUS, Memory, Mib, NodeName, SimulatedCards, parse_duration,
};

use crate::exit::{Failure, USAGE};

/// Share GPUs without running out of memory.
#[derive(Parser)]
#[command(name = "gpulease", version, max_term_width = 100)]
#[command(after_help = "Start with:\n  gpulease acquire --mem 8G -- python train.py")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub site: SiteArgs,
}

#[derive(Subcommand)]
pub enum Command {
    /// Wait for GPU memory on this host, run a command in it, and release it
    #[command(visible_alias = "run", after_help = EXIT_STATUS)]
    Acquire(Box<AcquireArgs>),
    /// Show the cards, who holds what, and who waits
    Status(DataArgs),
    /// End leases, stopping their jobs
    Release(ReleaseArgs),
    /// Say why a lease waits, or how it ended
    Why(WhyArgs),
    /// Change a running lease's budget
    Resize(ResizeArgs),
    /// Put a process that already runs under a lease
    Adopt(AdoptArgs),
    /// Check this host's driver, guard and connection
    Doctor(DataArgs),
    /// The job that `doctor` runs.
    #[command(hide = true)]
    Probe,
    /// Run the server for this host in the foreground
    Serve(ServeArgs),
}

const EXIT_STATUS: &str = "\
Exit status: the command's own, or
    2  bad usage              124  --time ran out     126  the command cannot be run
   69  it can never fit       125  gpulease failed    127  the command was not found
   75  not granted in time                            253  stopped for overrunning";

#[derive(Args)]
#[command(next_help_heading = "Which server")]
pub struct SiteArgs {
    /// The host's Unix socket. When it is given, no server is started on demand
    #[arg(long, global = true, env = "GPULEASE_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Use simulated cards, such as 2x24G, which are kept apart from real ones
    #[arg(long, global = true, env = "GPULEASE_SIMULATE", value_name = "CARDS")]
    pub simulate: Option<SimulatedCards>,
    /// Where each user's records and libraries go. All who share a host's cards must agree on it
    #[arg(long, global = true, env = "GPULEASE_RUNTIME_DIR", value_name = "DIR", default_value = crate::site::DEFAULT_BASE)]
    pub runtime_dir: PathBuf,
}

/// What `--mem` may say in a request.
#[derive(Clone, Copy)]
pub enum Wanted {
    Auto,
    Size(Memory),
}

impl std::str::FromStr for Wanted {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Wanted, Invalid> {
        if text.trim().eq_ignore_ascii_case("auto") { Ok(Wanted::Auto) } else { text.parse().map(Wanted::Size) }
    }
}

#[derive(Args)]
pub struct RequestArgs {
    /// GPU memory for each GPU: a size (8G, 512M), a share of the card (50%), auto (from your earlier runs of the same
    /// name), or all [default: all, or 1G with --max-mem]
    #[arg(long, visible_aliases = ["vram", "gpu-memory"], value_name = "SIZE", allow_hyphen_values = true)]
    pub mem: Option<Wanted>,

    /// Let the budget grow to this on demand, while the card has room
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub max_mem: Option<Mib>,
    /// How many GPUs, all or nothing
    #[arg(long, value_name = "N", default_value = "1", value_parser = gpu_count, allow_hyphen_values = true)]
    pub gpus: u32,
    /// The cards to choose from, by index or UUID, such as 1,3
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    pub gpu_ids: Vec<DeviceSelector>,
    /// Only cards with these words in their name, such as A100
    #[arg(long)]
    pub model: Option<String>,
    /// A label for `status` [default: the program's and the script's name]
    #[arg(long)]
    pub name: Option<String>,
    /// Stop the job after this long, such as 90s, 1h30m or 2d
    #[arg(long, value_name = "D", value_parser = parse_duration, allow_hyphen_values = true)]
    pub time: Option<Duration>,
    /// How long processes left behind may keep the lease without holding GPU memory
    #[arg(long, value_name = "D", default_value = "2m", value_parser = parse_duration, allow_hyphen_values = true)]
    pub linger: Duration,
    /// How long a job that is being stopped has between TERM and KILL
    #[arg(long, value_name = "D", default_value = "10s", value_parser = parse_duration, allow_hyphen_values = true)]
    pub grace: Duration,
}

#[derive(Args)]
pub struct AcquireArgs {
    #[command(flatten)]
    pub request: RequestArgs,
    /// Give up after waiting this long [default: never]
    #[arg(long, value_name = "D", value_parser = parse_duration, allow_hyphen_values = true)]
    pub wait: Option<Duration>,
    /// Give up at once if there is no room
    #[arg(long, conflicts_with = "wait")]
    pub no_wait: bool,
    /// With no room now (or within --wait), or no GPU at all, run with no GPU visible
    #[arg(long)]
    pub or_cpu: bool,
    /// Do not preload the guard; only the watchdog holds the job to its budget
    #[arg(long, conflicts_with = "max_mem")]
    pub no_guard: bool,

    /// Put UUIDs, not indices, in CUDA_VISIBLE_DEVICES
    #[arg(long)]
    pub uuids: bool,
    /// Say what would happen, and run nothing
    #[arg(long)]
    pub dry_run: bool,
    /// When done, write the lease, whether the command started, the reason and the peak as JSON
    #[arg(long, value_name = "FILE")]
    pub result_file: Option<PathBuf>,
    /// Print nothing but errors
    #[arg(short, long)]
    pub quiet: bool,
    /// The command and its arguments, best put after --
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct DataArgs {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct ReleaseArgs {
    /// The leases to end, as `gpulease status` lists them
    #[arg(value_name = "ID", required = true)]
    pub ids: Vec<LeaseId>,
    /// Print nothing but errors
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct WhyArgs {
    /// The lease [default: your latest]
    pub id: Option<LeaseId>,

    #[command(flatten)]
    pub data: DataArgs,
}

#[derive(Args)]
pub struct ResizeArgs {
    /// The lease, as `gpulease status` lists it
    pub id: LeaseId,

    /// Its new budget on each GPU: a size, a share of the card, or all that is available
    #[arg(long, visible_aliases = ["vram", "gpu-memory"], value_name = "SIZE", allow_hyphen_values = true)]
    pub mem: Memory,

    /// Print nothing but errors
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct AdoptArgs {
    /// A process of yours. Its descendants join the lease too
    pub pid: u32,

    /// Its budget on each GPU that it uses
    #[arg(long, visible_aliases = ["vram", "gpu-memory"], value_name = "SIZE", allow_hyphen_values = true)]
    pub mem: Memory,

    /// Cards to lease besides those on which the driver shows it
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    pub gpu_ids: Vec<DeviceSelector>,

    /// A label for `status` [default: the process's name]
    #[arg(long)]
    pub name: Option<String>,

    /// Stop the process after this long
    #[arg(long, value_name = "D", value_parser = parse_duration, allow_hyphen_values = true)]
    pub time: Option<Duration>,

    #[command(flatten)]
    pub data: DataArgs,
}

#[derive(Args)]
pub struct ServeArgs {
    /// Where leases are stored. It must be on a local disk
    #[arg(long, env = "GPULEASE_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// This host's name in `status` [default: the host name]
    #[arg(long, env = "GPULEASE_NODE_NAME", value_name = "NAME")]
    pub node_name: Option<NodeName>,
    /// Exit after this long with no lease [default: never, or 10m for a server started on demand]
    #[arg(long, env = "GPULEASE_IDLE_EXIT", value_name = "D", value_parser = parse_duration)]
    pub idle_exit: Option<Duration>,
    /// This server was started on demand.
    #[arg(long, hide = true)]
    pub background: bool,
}

fn gpu_count(text: &str) -> Result<u32, Invalid> {
    text.trim().parse().ok().filter(|count| (1..=MAX_GPUS).contains(count)).ok_or_else(|| {
        let cause = format!("{} is not a number from 1 to {MAX_GPUS}", gpulease_core::text::quoted(text));
        Invalid::new(cause, "--gpus counts cards, as in --gpus 2; --gpu-ids chooses among them")
    })
}

pub fn parse() -> Result<Cli, Failure> {
    Cli::try_parse().map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        _ => Failure::new(USAGE, reworded(&error)),
    })
}

/// Puts clap's errors in the voice of the others: a cause, then a hint.
fn reworded(error: &clap::Error) -> Message {
    if let Some(invalid) = error.source().and_then(|source| source.downcast_ref::<Invalid>()) {
        let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        let flag = flag.split(' ').next().filter(|flag| flag.starts_with('-')).map(|flag| format!("{flag}: "));
        return Message::new(flag.unwrap_or_default() + &invalid.cause).hint(&invalid.hint);
    }
    let text = error.render().to_string();
    let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    let similar = error.get(ContextKind::SuggestedArg).or(error.get(ContextKind::SuggestedSubcommand));
    let hint =
        similar.map_or_else(|| "--help lists the commands and flags".to_owned(), |it| format!("did you mean {it}?"));
    Message::new(cause.split_whitespace().collect::<Vec<_>>().join(" ")).hint(hint)
}
