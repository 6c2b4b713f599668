//! The running job. The wrapper passes its signals on, stops when it stops, and ends as it ends.

use std::time::Duration;

use gpulease_core::hold::ToWrapper;
use gpulease_core::wording::Message;
use gpulease_core::{EndReason, ProcessId, Tick, format_duration, text};
use gpulease_host::child::{self, Change, Gated};
use gpulease_host::process::{self, Info, Signal};
use gpulease_host::signals::release_signal;
use gpulease_host::witness::Witness;
use gpulease_host::{inherited, membership, own_uid};
use tokio::time::{Instant, timeout_at};

use super::link::{Event, Link};
use super::outcome::Outcome;
use super::{Wrapper, request, until};
use crate::exit::{Exit, TIME_LIMIT};

/// Helpers such as Python's resource tracker exit just after their parent, and are not worth a warning.
const STRAGGLER_WAIT: Duration = Duration::from_millis(250);
const KILL_AGAIN: Duration = Duration::from_secs(1);

struct Job {
    process: ProcessId,
    witness: Witness,
    /// When the time limit runs out or, once the job is being stopped, when it is killed.
    deadline: Option<Tick>,
    stopping: Option<EndReason>,
    /// The job has stopped, and the wrapper has yet to.
    stopped_by: Option<i32>,
    exit: Option<Exit>,
}

fn instant(tick: Tick) -> Instant {
    Instant::now() + tick.since(gpulease_host::now().tick)
}

impl Job {
    fn processes(&self) -> Vec<Info> {
        let mut processes = membership::descendants(std::process::id());
        processes.retain(|info| Some(info.id.pid) != self.witness.pid());
        processes
    }

    fn signal_all(&self, signals: &[Signal]) {
        let processes = self.processes();
        signals
            .iter()
            .for_each(|signal| processes.iter().for_each(|info| _ = process::signal(info.id, own_uid(), *signal)));
    }

    /// Says whether the wrapper has any child left.
    fn reap(&mut self) -> bool {
        child::reap(|pid, change| match (pid == self.process.pid, change) {
            (true, Change::Exited(code)) => self.exit = Some(Exit::Code(code)),
            (true, Change::Killed(signal)) => self.exit = Some(Exit::Signal(signal)),
            (true, Change::Stopped(signal)) => self.stopped_by = Some(signal),
            (false, Change::Stopped(_)) => {}
            (false, _) => self.witness.reaped(pid),
        })
    }
}

async fn next_event(link: &mut Option<&mut Link<'_>>) -> Event {
    match link {
        Some(link) => link.next().await,
        None => std::future::pending().await,
    }
}

impl Wrapper<'_> {
    /// With no `link`, the job has no lease.
    pub(super) async fn supervise(&mut self, child: Gated, mut link: Option<&mut Link<'_>>) -> Outcome {
        let deadline = self.request.time_limit.map(|limit| gpulease_host::now().tick + limit);
        let mut job = Job {
            process: child.process,
            witness: Witness::start(child.process),
            deadline,
            stopping: None,
            stopped_by: None,
            exit: None,
        };
        let launched = child.open();
        inherited::let_go_of_pipes();
        link.iter_mut().for_each(|link| link.job_started());

        let exit = self.follow(&mut job, &mut link).await;
        job.witness.dismiss();
        let leftovers = self.await_stragglers(&mut job).await;
        let reason = job.stopping.unwrap_or(EndReason::Exited);
        let mut outcome = match launched {
            Err(error) => Outcome::failed(request::cannot_run(&self.args.command[0], &error)),
            Ok(()) if reason == EndReason::TimeLimit => {
                Outcome { started: true, ..Outcome::unstarted(reason.as_str(), Exit::Code(TIME_LIMIT)) }
            }
            Ok(()) => Outcome { started: true, ..Outcome::unstarted(reason.as_str(), exit) },
        };
        if let Some(link) = link {
            let closed = link.finish(reason, leftovers.iter().map(|info| info.id).collect()).await;
            (outcome.lease, outcome.peak) = (Some(link.id()), closed.map(|closed| closed.peak).unwrap_or_default());
            if !leftovers.is_empty() {
                self.voice.say(self.left_behind(link, &leftovers));
            }
        }
        outcome
    }

    async fn follow(&mut self, job: &mut Job, link: &mut Option<&mut Link<'_>>) -> Exit {
        loop {
            if let Some(exit) = job.exit {
                return exit;
            }
            tokio::select! {
                biased;
                received = self.signals.next() => match received.signal {
                    libc::SIGCHLD => _ = job.reap(),
                    signal if signal == release_signal().as_raw() => self.stop(job, EndReason::Released),
                    _ => job.witness.forward(received),
                },
                () = until(job.deadline.map(instant)) => match job.stopping {
                    None => self.stop(job, EndReason::TimeLimit),
                    Some(_) => {
                        job.signal_all(&[Signal::KILL]);
                        job.deadline = Some(gpulease_host::now().tick + KILL_AGAIN);
                    }
                },
                event = next_event(link) => match event {
                    Event::Message(ToWrapper::Stop(reason)) if link.as_ref().is_some_and(|link| link.may_stop_job()) => self.stop(job, reason),
                    Event::Lost => self.voice.say(Message::new("the server has gone away; the job runs on, and keeps its lease")),
                    Event::Message(_) | Event::Failed(_) => {}
                },
                // Last, since a signal that is still to be passed on may continue the job.
                Some(signal) = async { job.stopped_by.take() } => {
                    if job.stopping.is_none() {
                        job.witness.stop_with_job(signal, job.deadline);
                    }
                }
            }
        }
    }

    fn stop(&self, job: &mut Job, reason: EndReason) {
        if job.stopping.is_some() {
            return;
        }
        let cause = match (reason, self.request.time_limit) {
            (EndReason::TimeLimit, Some(limit)) => {
                format!("the job has reached its --time of {}", format_duration(limit))
            }
            _ => "the lease was released".to_owned(),
        };
        self.voice.say(Message::new(format!(
            "{cause}; stopping it (TERM now, KILL in {})",
            format_duration(self.request.grace)
        )));
        (job.stopping, job.deadline) = (Some(reason), Some(gpulease_host::now().tick + self.request.grace));
        job.signal_all(&[Signal::TERM, Signal::CONT]);
    }

    /// What the command has left running. A job that is being stopped gets the rest of its grace period, then KILL.
    async fn await_stragglers(&mut self, job: &mut Job) -> Vec<Info> {
        let mut kill = job.stopping.is_some();
        let mut deadline = job.deadline.filter(|_| kill).map_or_else(|| Instant::now() + STRAGGLER_WAIT, instant);
        // For a subreaper, having no child proves that no descendant is left, and saves a look through /proc.
        while job.reap() {
            let processes = job.processes();
            if processes.is_empty() || (Instant::now() >= deadline && !kill) {
                return processes;
            }
            if Instant::now() >= deadline {
                job.signal_all(&[Signal::KILL]);
                (kill, deadline) = (false, Instant::now() + KILL_AGAIN);
            }
            timeout_at(deadline, self.signals.next()).await.ok();
        }
        Vec::new()
    }

    fn left_behind(&self, link: &Link<'_>, leftovers: &[Info]) -> Message {
        let mut names: Vec<String> =
            leftovers.iter().rev().take(3).map(|info| format!("{} (PID {})", info.name, info.id.pid)).collect();
        names.extend((leftovers.len() > 3).then(|| "…".to_owned()));
        let (count, id, linger) =
            (text::count(leftovers.len(), "process"), link.id(), format_duration(self.request.linger));
        Message::new(format!("the command has left {count} running: {}.", names.join(", ")))
            .details(vec![format!("Lease {id} lasts until they exit, or have held no GPU memory for {linger}.")])
            .hint(format!("`gpulease release {id}` stops them"))
    }
}
