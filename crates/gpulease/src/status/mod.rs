//! `gpulease status`.

pub mod json;
mod text;

use gpulease_core::hold::HostInfo;
use gpulease_core::{Lease, NodeStatus, WallTime};

use crate::cli::DataArgs;
use crate::exit::{Exit, Failure};
use crate::output::{self, Voice};
use crate::{connect, site::Site};

struct Status {
    host: HostInfo,
    server_pid: Option<u32>,
    /// The no-set-up mode.
    shared: bool,
    nodes: Vec<NodeStatus>,
    leases: Vec<Lease>,
    now: WallTime,
}

pub async fn run(args: &DataArgs, site: &Site) -> Result<Exit, Failure> {
    let (client, host) = connect::describe(site, Voice { quiet: false }).await?;
    let (nodes, leases) = tokio::try_join!(client.nodes(), client.leases())?;
    let status = Status {
        host,
        server_pid: client.server_pid(),
        shared: site.is_shared(),
        nodes,
        leases,
        now: gpulease_host::now().wall,
    };
    output::print(&if args.json { format!("{:#}\n", json::status(&status)) } else { text::status(&status) })
}
