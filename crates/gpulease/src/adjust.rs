//! `gpulease resize` and `gpulease adopt`: leases that are fitted to a job that already runs.

use gpulease_core::wording::{self, Message};
use gpulease_core::{Request, Tenancy};
use gpulease_host::process;

use crate::cli::{AdoptArgs, ResizeArgs};
use crate::exit::{Exit, Failure};
use crate::output::{self, Voice};
use crate::site::Site;
use crate::status::json;
use crate::{acquire, connect};

pub async fn resize(args: &ResizeArgs, site: &Site) -> Result<Exit, Failure> {
    let voice = Voice { quiet: args.quiet };
    let (client, _) = connect::describe(site, voice).await?;
    let lease = client.resize(args.id, args.mem).await?;
    let record = site.is_shared().then(|| site.own_records().ok()?.get(args.id)).flatten();
    if let Some(record) = record.filter(|record| record.adopted) {
        site.own_records()?.save(&Tenancy { lease: lease.clone(), ..record }).ok();
    }
    voice.say(Message::new(format!("lease {} now has {}", args.id, wording::seats(&lease.seats))));
    Ok(Exit::OK)
}

pub async fn adopt(args: AdoptArgs, site: &Site) -> Result<Exit, Failure> {
    let process = process::inspect(args.pid);
    let name = args.name.or(process.as_ref().map(|info| info.name.clone())).unwrap_or_default();
    let request =
        Request { gpu_ids: args.gpu_ids, name, time_limit: args.time, ..Request::new(args.mem) }.validated()?;
    let voice = Voice { quiet: false };
    let (client, _) = connect::describe(site, voice).await?;
    let lease = client.adopt(acquire::new_id(), args.pid, request).await?;
    if let Some(info) = process.filter(|_| site.is_shared()) {
        site.record_adopted(&lease, info.id)?;
    }
    // The agent has the lease, and the coordinator answers for it once it is committed.
    connect::settled(&client, lease.id()).await?;
    let adopted =
        format!("PID {} has {}, and only the watchdog holds it to that", args.pid, wording::seats(&lease.seats));
    voice.say(Message::new(adopted));
    output::print(&if args.data.json { format!("{:#}\n", json::lease(&lease)) } else { format!("{}\n", lease.id()) })
}
