//! `soak GPULEASE CYCLES` takes and releases that many leases on a real server, and prints its memory and disk as it goes.

use std::error::Error;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gpulease_client::{Client, Order};
use gpulease_core::{Memory, Mib, Request};

const CLIENTS: u64 = 100;
const REPORTS: u64 = 10;

fn bytes_on_disk(path: &Path) -> u64 {
    let inside = std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| bytes_on_disk(&entry.path()));
    inside.sum::<u64>() + path.metadata().map_or(0, |found| found.blocks() * 512)
}

async fn cycle(client: Client, times: u64) -> Result<(), gpulease_client::Error> {
    for _ in 0..times {
        let lease = client.acquire(&Order::new(Request::new(Memory::Mib(Mib(100)))), Duration::from_secs(60)).await?;
        client.release(lease.id()).await?;
    }
    Ok(())
}

async fn soak(dir: &Path, server: u32, cycles: u64) -> Result<(), Box<dyn Error>> {
    tokio::time::sleep(Duration::from_secs(2)).await;
    let (client, began) = (Client::connect(&SocketAddr::from_pathname(dir.join("sock"))?).await?, Instant::now());
    for report in 1..=REPORTS {
        let clients = (0..CLIENTS).map(|_| cycle(client.clone(), cycles / REPORTS / CLIENTS));
        clients.collect::<tokio::task::JoinSet<_>>().join_all().await.into_iter().collect::<Result<(), _>>()?;
        let status = std::fs::read_to_string(format!("/proc/{server}/status"))?;
        let memory = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or_default().trim();
        let (done, disk) = (cycles * report / REPORTS, bytes_on_disk(&dir.join("state")) / 1000);
        println!("{done:>9} cycles {:>5} s   memory {memory}   disk {disk} kB", began.elapsed().as_secs());
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, binary, cycles] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: soak GPULEASE CYCLES".into());
    };
    let (cycles, dir) = (cycles.parse()?, tempfile::tempdir_in("/var/tmp")?);
    let mut server = Command::new(std::fs::canonicalize(binary)?)
        .args(["serve", "--simulate", "2x24G", "--state-dir", "state", "--socket"])
        .arg(dir.path().join("sock"))
        .env("GPULEASE_RUNTIME_DIR", dir.path())
        .current_dir(dir.path())
        .stderr(Stdio::null())
        .spawn()?;
    let result = soak(dir.path(), server.id(), cycles).await;
    server.kill().and_then(|()| server.wait())?;
    result
}
