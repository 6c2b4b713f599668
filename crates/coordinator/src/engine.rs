//! The one thread that owns the ledger and the store.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use gpulease_core::{Denial, LeaseId, NodeName, Now};
use gpulease_ledger::{Effects, Ledger};
use gpulease_proto::v1::JoinResponse;
use gpulease_store::{Record, Store, StoreError};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tonic::Status;

/// The most events that share one commit.
const MAX_GROUP: usize = 1024;
/// A change that nobody waits for is held back this long at most, to share the next commit.
const LAZY_COMMIT: Duration = Duration::from_millis(100);

type Job = Box<dyn FnOnce(&mut Engine, Now) + Send>;

/// A handle on the coordinator's thread, which runs until the last handle is dropped or a commit fails.
#[derive(Clone)]
pub struct Coordinator {
    jobs: mpsc::Sender<Job>,
}

pub(crate) struct Engine {
    pub ledger: Ledger,
    pub effects: Effects,
    pub agents: HashMap<NodeName, UnboundedSender<Result<JoinResponse, Status>>>,
    /// Callers who wait for a resize to end.
    pub resizes: HashMap<LeaseId, oneshot::Sender<Result<(), Denial>>>,
    answers: Vec<Box<dyn FnOnce() + Send>>,
    store: Store,
}

impl Coordinator {
    /// Starts the thread. The receiver gives the write error that stopped it, upon which the process should exit.
    pub fn start(
        store: Store,
        records: Vec<Record>,
        clock: fn() -> Now,
    ) -> (Coordinator, oneshot::Receiver<StoreError>) {
        let (jobs, inbox) = mpsc::channel();
        let (failed, failure) = oneshot::channel();
        let ledger = Ledger::restore(records);
        let engine = Engine {
            ledger,
            effects: Effects::default(),
            agents: HashMap::new(),
            resizes: HashMap::new(),
            answers: Vec::new(),
            store,
        };
        std::thread::spawn(move || engine.run(&inbox, clock).map_err(|error| failed.send(error)).ok());
        (Coordinator { jobs }, failure)
    }

    /// Runs `job` on the coordinator's thread, after those submitted before it.
    pub(crate) fn submit(&self, job: impl FnOnce(&mut Engine, Now) + Send + 'static) {
        self.jobs.send(Box::new(job)).ok();
    }

    /// Like [`Self::submit`], and gives the result once all that it saw or changed is synced.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine, Now) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let (answer, answered) = oneshot::channel();
        self.submit(move |engine, now| {
            let result = job(engine, now);
            engine.answers.push(Box::new(move || _ = answer.send(result)));
        });
        answered.await.unwrap_or_else(|_| Err(Status::unavailable("the coordinator has stopped")))
    }
}

impl Engine {
    fn run(mut self, inbox: &Receiver<Job>, clock: fn() -> Now) -> Result<(), StoreError> {
        loop {
            let patience = if self.effects.changed.is_empty() { Duration::MAX } else { LAZY_COMMIT };
            match inbox.recv_timeout(patience) {
                Ok(first) => {
                    std::iter::once(first)
                        .chain(inbox.try_iter())
                        .take(MAX_GROUP)
                        .for_each(|job| job(&mut self, clock()));
                    if !self.answers.is_empty() || !self.effects.messages.is_empty() || !self.effects.resized.is_empty()
                    {
                        self.commit_then_answer()?;
                    }
                }
                Err(RecvTimeoutError::Timeout) => self.commit_then_answer()?,
                Err(RecvTimeoutError::Disconnected) => return self.commit_then_answer(),
            }
        }
    }

    /// The only way in which anything leaves this thread.
    fn commit_then_answer(&mut self) -> Result<(), StoreError> {
        let Effects { changed, messages, resized } = std::mem::take(&mut self.effects);
        if !changed.is_empty() {
            self.store.commit(changed.into_iter().map(|id| (id, self.ledger.record(id))))?;
        }
        for (node, message) in messages {
            if let Some(agent) = self.agents.get(&node) {
                agent.send(Ok(message.into())).ok();
            }
        }
        for (id, outcome) in resized {
            self.resizes.remove(&id).map(|caller| caller.send(outcome));
        }
        self.answers.drain(..).for_each(|answer| answer());
        Ok(())
    }
}
