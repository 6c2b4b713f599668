//! `gpulease acquire`: waits for a lease, runs the command in it, and releases it.

mod admission;
mod budget;
mod dry_run;
mod environment;
mod keeper;
mod link;
mod outcome;
mod progress;
pub mod request;
mod supervise;

use std::ffi::OsString;
use std::time::Duration;

use gpulease_core::hold::Finish;
use gpulease_core::wording::Message;
use gpulease_core::{EndReason, Invalid, Refusal, Request, wording};
use gpulease_host::child::Gated;
use gpulease_host::inherited::Inherited;
use gpulease_host::signals::{self, Received, SignalSet};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use crate::cli::AcquireArgs;
use crate::exit::{self, Exit, Failure};
use crate::output::Voice;
use crate::site::Site;
use admission::Admission;
use link::Link;
pub use link::new_id;
use outcome::{Outcome, ResultFile};

/// One run of `acquire`.
struct Wrapper<'a> {
    args: AcquireArgs,
    request: Request,
    site: &'a Site,
    inherited: &'a Inherited,
    voice: Voice,
    signals: Signals,
}

struct Signals(pipe::Receiver);

impl Signals {
    /// Safe to cancel.
    async fn next(&mut self) -> Received {
        let mut bytes = [0; Received::BYTES];
        while !matches!(self.0.read(&mut bytes).await, Ok(Received::BYTES)) {}
        Received::from_bytes(&bytes)
    }
}

pub async fn run(args: AcquireArgs, site: &Site, inherited: &Inherited) -> Result<Exit, Failure> {
    let request = request::build(&args.request, &args.command)?;
    if args.dry_run {
        args.command.first().map(|program| request::check_runnable(program)).transpose()?;
        return dry_run::run(&args, request, site).await;
    }
    if args.command.is_empty() {
        return Err(Invalid::new(
            "there is no command to run",
            "put it after --, as in `gpulease acquire --mem 8G -- python train.py`",
        )
        .into());
    }
    let result_file = args.result_file.as_deref().map(ResultFile::create).transpose()?;
    inherited.while_waiting().block_only();
    let signals = signals::descriptor().and_then(pipe::Receiver::from_owned_fd_unchecked);
    let signals = Signals(signals.map_err(|error| Failure::failed(format!("cannot watch for signals: {error}")))?);
    let mut wrapper = Wrapper { voice: Voice { quiet: args.quiet }, args, request, site, inherited, signals };
    let outcome = wrapper.run().await.unwrap_or_else(Outcome::failed);
    if let Some(file) = result_file {
        file.write(&outcome);
    }
    Ok(outcome.exit)
}

impl AcquireArgs {
    /// How long to wait for room. `None` is for ever.
    fn patience(&self) -> Option<Duration> {
        self.wait.or((self.no_wait || self.or_cpu).then_some(Duration::ZERO))
    }
}

impl Wrapper<'_> {
    async fn run(&mut self) -> Result<Outcome, Failure> {
        // Nobody should wait an hour for a card to learn of a typing mistake.
        request::check_runnable(&self.args.command[0])?;
        let impatient = self.args.patience().is_some();
        let mut link = Link::new(self.site, self.request.clone(), impatient, self.voice)?;
        let admission = self.await_admission(&mut link).await;
        let (reason, outcome) = match admission {
            Ok(Admission::Attached(child, enforcement)) => {
                return Ok(self.supervise(child, Some((&mut link, *enforcement))).await);
            }
            Ok(Admission::Interrupted(signal)) => {
                (EndReason::Cancelled, Outcome::unstarted("cancelled", Exit::Signal(signal)))
            }
            Ok(Admission::Released) => {
                let failure =
                    Failure::new(exit::NOT_GRANTED, Message::new("the request was released before it started"));
                (EndReason::Released, Outcome::unstarted("released", failure.report()))
            }
            Err(failure)
                if self.args.or_cpu
                    && (failure.no_gpu || [exit::NOT_GRANTED, exit::NEVER_FITS].contains(&failure.code)) =>
            {
                link.finish(Finish::plain(EndReason::Cancelled)).await;
                self.voice.say(on_cpu(&failure));
                let child = self.fork(environment::without_gpu(self.site, self.inherited)?)?;
                return Ok(self.supervise(child, None).await);
            }
            Err(failure) if failure.code == exit::FAILED => (EndReason::Failed, Outcome::failed(failure)),
            Err(failure) => (EndReason::Cancelled, Outcome::failed(failure)),
        };
        link.finish(Finish::plain(reason)).await;
        Ok(Outcome { lease: link.submitted(), ..outcome })
    }

    /// From here on every signal is the job's.
    fn fork(&self, environment: Vec<(OsString, OsString)>) -> Result<Gated, Failure> {
        SignalSet::all().block();
        Gated::fork(&self.args.command, environment, self.inherited)
            .map_err(|error| Failure::failed(format!("cannot start the job: {error}")))
    }
}

fn refused(request: &Request, refusal: &Refusal) -> Failure {
    match refusal {
        Refusal::NoGpu { cause } => Failure::no_gpu(cause),
        _ => Failure::new(exit::NEVER_FITS, wording::refusal(request, refusal)),
    }
}

fn on_cpu(failure: &Failure) -> Message {
    Message::new(format!("running with no GPU: {}", failure.message.headline)).details(failure.message.details.clone())
}

/// Waits until `deadline`, or for ever.
async fn until(deadline: Option<tokio::time::Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
