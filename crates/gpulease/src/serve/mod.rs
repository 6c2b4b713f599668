//! `gpulease serve`: a coordinator and an agent in one process.

mod listener;

use std::convert::Infallible;
use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use gpulease_agent::{Agent, Config, NoLibrary, socket};
use gpulease_coordinator::Coordinator;
use gpulease_core::NodeName;
use gpulease_host::records::Records;
use gpulease_host::{background, own_uid};
use gpulease_store::{Store, StoreError};
use tokio::signal::unix::{SignalKind, signal};
use tokio_stream::StreamExt;
use tonic::service::InterceptorLayer;
use tonic::transport::Server;
use tracing::Level;

use crate::cli::ServeArgs;
use crate::connect::StartFailure;
use crate::exit::{Exit, FAILED, Failure};
use crate::site::{Site, Socket};
use crate::{output, simulate};
use listener::Listener;

const IDLE_EXIT: Duration = Duration::from_secs(600);
const MAX_LOG_BYTES: u64 = 1 << 20;

pub async fn run(args: ServeArgs, site: &Site) -> Result<Exit, Failure> {
    if !args.background {
        return serve(&args, site).await;
    }
    background::take_server_name();
    serve(&args, site).await.or_else(|failure| {
        output::to_stderr(&format!("{}\n", serde_json::json!(StartFailure::from(failure))));
        Ok(Exit::Code(FAILED))
    })
}

async fn serve(args: &ServeArgs, site: &Site) -> Result<Exit, Failure> {
    // The shared socket is an election: of all the servers started at once, only its holder goes on.
    let elected = match site.is_shared().then(|| Listener::bind(site)).transpose() {
        Err(listener::Error::InUse) if args.background => return Ok(Exit::OK),
        bound => bound.map_err(|error| error.explain(site))?,
    };
    let level = if args.background { Level::WARN } else { Level::INFO };
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    background::raise_descriptor_limit();
    let stand_ins = site.simulation().map(|simulation| simulate::install(&site.base, &simulation)).transpose()?;
    stand_ins.iter().for_each(simulate::enter);

    let node = args.node_name.clone().unwrap_or_else(gpulease_host::host_name);
    let state_dir = args.state_dir.clone().map_or_else(|| site.default_state_dir(), Ok)?;
    let (store, stored) = Store::open(&state_dir).map_err(store_failure)?;
    let listener = elected.map_or_else(|| Listener::bind(site), Ok).map_err(|error| error.explain(site))?;
    // Every stored lease is this host's, whatever the host was called then.
    let stored = stored.into_iter().map(|(arrival, lease)| (arrival, lease.moved_to(&node))).collect();
    let (coordinator, store_error) = Coordinator::start(store, stored, gpulease_host::now);
    let agent =
        start_agent(site, node.clone(), &state_dir, stand_ins.map(|it| it.libraries).unwrap_or_default().as_path())
            .await?;
    join(&agent, &coordinator).await?;

    let cannot = |error: std::io::Error| Failure::failed(format!("cannot start the server: {error}"));
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate()).map_err(cannot)?, signal(SignalKind::interrupt()).map_err(cannot)?);
    let services = Server::builder()
        .layer(InterceptorLayer::new(socket::identify))
        .add_service(agent.host_service())
        .add_service(coordinator.lease_service())
        .add_service(coordinator.cluster_service())
        .serve_with_incoming(socket::incoming(listener.accept().map_err(cannot)?));
    if args.background {
        open_log(&site.own_dir()?.join("server.log"))
            .and_then(|log| background::announce_ready(&log))
            .map_err(cannot)?;
    }
    let cards = site.cards.as_ref().map_or("this host's cards".into(), |cards| format!("simulated cards ({cards})"));
    let socket = site.path().map_or("the shared socket".into(), |path| path.display().to_string());
    tracing::info!("serving {cards} as node {node} on {socket}, with state in {}", state_dir.display());

    if site.is_host_wide() && matches!(site.socket, Socket::Given(_)) {
        tracing::warn!(
            "commands that are not given this socket use another server, which knows nothing of these leases"
        );
    }
    let idle_exit = args.idle_exit.or(args.background.then_some(IDLE_EXIT));
    tokio::select! {
        ended = services => return Err(Failure::failed(format!("the socket has failed: {ended:?}"))),
        error = store_error => return Err(error.map_or_else(|_| Failure::failed("the coordinator has crashed"), store_failure)),
        () = agent.idle_for(idle_exit.unwrap_or_default()), if idle_exit.is_some() => tracing::info!("idle; exiting"),
        cause = superseded(site, &state_dir), if site.is_shared() => tracing::warn!("{cause}; exiting"),
        _ = terminate.recv() => tracing::info!("exiting; jobs run on"),
        _ = interrupt.recv() => tracing::info!("exiting; jobs run on"),
    }
    Ok(Exit::OK)
}

/// Returns when the no-set-up server should give way. Wrappers then bring their leases to the next one.
async fn superseded(site: &Site, state_dir: &Path) -> &'static str {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if site.successor().is_some() {
            return "the system service is installed";
        }
        if !state_dir.is_dir() {
            return "the state folder has been removed";
        }
    }
}

fn store_failure(error: StoreError) -> Failure {
    Failure::failed(error.to_string()).hint(error.hint())
}

/// With an empty `libraries`, the loader looks for NVML on the library path.
async fn start_agent(site: &Site, node: NodeName, state_dir: &Path, libraries: &Path) -> Result<Agent, Failure> {
    let records = state_dir.join("agent");
    fs::create_dir_all(&records)
        .map_err(|error| store_failure(StoreError { dir: state_dir.into(), problem: error.into() }))?;
    let config = Config {
        node,
        library: libraries.join(gpulease_agent::LIBRARY),
        simulation: site.simulation(),
        confined_to: Some(own_uid()).filter(|uid| site.is_shared() && *uid != 0),
        records: Records::new(records, own_uid()),
        users_records: site.users_records(),
    };
    Agent::start(config).await.map_err(|NoLibrary(cause)| match site.cards {
        Some(_) => Failure::failed(format!("cannot load the simulated driver: {cause}"))
            .hint("set GPULEASE_RUNTIME_DIR to a folder from which programs may run"),
        None => Failure::no_gpu(&format!("no NVIDIA driver was found ({cause})")),
    })
}

/// The agent speaks the cluster's gRPC protocol, over a pipe in memory.
async fn join(agent: &Agent, coordinator: &Coordinator) -> Result<(), Failure> {
    let (near, far) = tokio::io::duplex(256 << 10);
    let only_connection = tokio_stream::once(Ok::<_, Infallible>(far)).chain(tokio_stream::pending());
    tokio::spawn(Server::builder().add_service(coordinator.agent_service()).serve_with_incoming(only_connection));
    tokio::spawn(agent.clone().stay_joined(gpulease_client::channel_over(near).await?));
    // The first client must find the cards read and the stored leases settled.
    agent.refresh().await;
    Ok(())
}

fn open_log(path: &Path) -> std::io::Result<File> {
    if fs::metadata(path).is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        fs::rename(path, path.with_extension("log.old"))?;
    }
    File::options().create(true).append(true).open(path)
}
