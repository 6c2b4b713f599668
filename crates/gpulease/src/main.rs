//! The `gpulease` command: its flags, the wrapper, the server's wiring, and all that is printed.

// Rust's own start-up changes SIGPIPE and closed descriptors, which a job must inherit as they were.
#![no_main]

mod acquire;
mod adjust;
mod admin;
mod backup;
mod bar;
mod cli;
mod connect;
mod container;
mod daemon;
mod doctor;
mod exit;
mod files;
mod history;
mod notes;
mod output;
mod release;
mod report;
mod reserve;
mod simulate;
mod site;
mod status;
mod top;
mod why;

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpulease_host::inherited::Inherited;

use cli::Command;
use exit::{Exit, Failure};
use site::Site;

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn main() -> ! {
    let inherited = Inherited::capture();
    for (name, value) in &inherited.environment {
        if value.is_empty() && name.as_encoded_bytes().starts_with(b"GPULEASE_") {
            // SAFETY: there is no other thread yet. An empty variable is meant as an unset one.
            unsafe { std::env::remove_var(name) };
        }
    }
    let exit = catch_unwind(AssertUnwindSafe(|| run(&inherited).unwrap_or_else(Failure::report)));
    exit::leave(exit.unwrap_or(Exit::Code(exit::FAILED)))
}

fn run(inherited: &Inherited) -> Result<Exit, Failure> {
    let cli = cli::parse()?;

    // One thread: the wrapper forks, and takes its signals through a descriptor.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Failure::failed(format!("cannot start: {error}")))?;
    // Dropping the runtime would wait for calls that may hang.
    Box::leak(Box::new(runtime)).block_on(async {
        match cli.command {
            Command::Serve(args) => daemon::serve(args, cli.site).await,
            Command::Coordinator(args) => daemon::coordinator(args, cli.site).await,
            Command::Agent(args) => daemon::agent(args, cli.site).await,
            Command::Restore(args) => backup::restore(args, cli.site),
            Command::Completions { shell } => cli::manual::completions(shell),
            Command::Manual { man } => cli::manual::write(man.as_deref()),
            command => ask(command, &Site::new(cli.site)?, inherited).await,
        }
    })
}

/// The commands that are a server's clients.
async fn ask(command: Command, site: &Site, inherited: &Inherited) -> Result<Exit, Failure> {
    match command {
        Command::Acquire(args) => acquire::run(*args, site, inherited).await,
        Command::Exec(args) => acquire::exec(args, site, inherited).await,
        Command::Reserve(args) => reserve::run(&args, site, inherited).await,
        Command::Status(args) => status::run(&args, site).await,
        Command::Top(args) => top::run(args, site).await,
        Command::History(args) => history::run(args, site).await,
        Command::Report(args) => report::run(args, site).await,
        Command::Release(args) => release::run(&args, site).await,
        Command::Renew(args) => adjust::renew(&args, site).await,
        Command::Resize(args) => adjust::resize(&args, site).await,
        Command::Adopt(args) => adjust::adopt(args, site).await,
        Command::Why(args) => why::run(&args, site).await,
        Command::Doctor(args) => doctor::run(&args, site).await,
        Command::Socket(args) => admin::socket(&args, site).await,
        Command::Probe => doctor::probe::run(),
        Command::Node(command) => admin::node(command, site).await,
        Command::Token(command) => admin::token(command, site).await,
        Command::Ca(args) => admin::ca(&args, site).await,
        Command::Backup(args) => backup::take(&args, site).await,
        Command::Serve(_)
        | Command::Coordinator(_)
        | Command::Agent(_)
        | Command::Restore(_)
        | Command::Completions { .. }
        | Command::Manual { .. } => {
            unreachable!("it is no client")
        }
    }
}
