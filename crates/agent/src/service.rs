//! `HostService`: the wrappers' side of the agent. The socket's peer credentials are the caller's identity.

use gpulease_core::hold::{FromWrapper, Open};
use gpulease_core::{LeaseId, ProcessId, Reason, Ticket, User};
use gpulease_host::process;
use gpulease_proto::v1::host_service_server::{HostService, HostServiceServer};
use gpulease_proto::v1::{AdoptRequest, AdoptResponse, DescribeRequest, DescribeResponse, HoldRequest, HoldResponse};
use gpulease_proto::{denied, required};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::Agent;
use crate::shell::WrapperLink;
use crate::socket::Caller;

impl Agent {
    /// Calls must have passed through [`crate::socket::identify`].
    pub fn host_service(&self) -> HostServiceServer<Agent> {
        HostServiceServer::new(self.clone())
    }
}

#[tonic::async_trait]
impl HostService for Agent {
    type HoldStream = UnboundedReceiverStream<Result<HoldResponse, Status>>;

    async fn describe(&self, _: Request<DescribeRequest>) -> Result<Response<DescribeResponse>, Status> {
        self.refresh().await;
        Ok(Response::new((*self.info).clone().into()))
    }

    async fn adopt(&self, request: Request<AdoptRequest>) -> Result<Response<AdoptResponse>, Status> {
        let owner = caller(&request)?.user;
        let AdoptRequest { lease_id, pid, request } = request.into_inner();
        let (id, request) = (lease_id.parse().map_err(denied)?, required(request, "request").map_err(denied)?);
        let info = own_process(pid, &owner)?;
        let (answer, answered) = oneshot::channel();
        let node = self.info.node.clone();
        let begun = self.ask(move |shell, now| {
            if let Some(lease) = shell.core.roster().lease_by_descent(&info) {
                let cause = format!("PID {pid} is already in lease {lease}");
                return Err(Reason::Conflict
                    .because(cause)
                    .hint(format!("`gpulease resize {lease}` changes its budget")));
            }
            shell.core.on_adopt(Ticket { id, owner, node, request, created_at: now.wall }, info.id, now)?;
            shell.adoptions.insert(id, answer);
            Ok(())
        });
        begun.await.ok_or_else(stopped)?.map_err(denied)?;
        let lease = answered.await.map_err(|_| stopped())?.map_err(denied)?;
        Ok(Response::new(AdoptResponse { lease: Some((*lease).into()) }))
    }

    async fn hold(&self, request: Request<Streaming<HoldRequest>>) -> Result<Response<Self::HoldStream>, Status> {
        let caller = caller(&request)?;
        let (link, outbound) = mpsc::unbounded_channel();
        let agent = self.clone();
        tokio::spawn(async move {
            if let Err(status) = agent.attend(caller, request.into_inner(), &link).await {
                link.send(Err(status)).ok();
            }
        });
        Ok(Response::new(UnboundedReceiverStream::new(outbound)))
    }
}

fn caller<T>(request: &Request<T>) -> Result<Caller, Status> {
    request.extensions().get::<Caller>().cloned().ok_or_else(|| Status::unauthenticated("the caller is unknown"))
}

fn stopped() -> Status {
    Status::unavailable("the agent has stopped")
}

/// A live process of `user`'s. Even root has only its own, since a lease's owner is who its signals are sent as.
fn own_process(pid: u32, user: &User) -> Result<process::Info, Status> {
    let info = process::inspect(pid).ok_or_else(|| {
        Reason::NotFound
            .because(format!("there is no process {pid}"))
            .hint("`gpulease status` names the processes that have no lease")
    });
    let foreign = || {
        Reason::NotOwner.because(format!("PID {pid} is another user's")).hint("only its owner may put it under a lease")
    };
    info.and_then(|info| Some(info).filter(|info| info.uid == user.uid).ok_or_else(foreign)).map_err(denied)
}

async fn next(inbound: &mut Streaming<HoldRequest>) -> Result<Option<FromWrapper>, Status> {
    while let Some(request) = inbound.message().await? {
        if let Some(message) = request.into_message().map_err(denied)? {
            return Ok(Some(message));
        }
    }
    Ok(None)
}

impl Agent {
    async fn attend(
        &self,
        caller: Caller,
        mut inbound: Streaming<HoldRequest>,
        link: &WrapperLink,
    ) -> Result<(), Status> {
        let Some(FromWrapper::Open(open)) = next(&mut inbound).await? else {
            return Err(Status::invalid_argument("the first message must be `open`"));
        };
        let pid = caller.pid.ok_or_else(|| {
            Status::failed_precondition(
                "the server is in another PID namespace and cannot see this process; run it on the host",
            )
        })?;
        let id = open.lease;
        self.open(*open, caller.user, pid, link.clone()).await?;
        let ended = self.relay(id, pid, &mut inbound).await;
        let link = link.clone();
        self.submit(move |shell, _| {
            if shell.wrappers.get(&id).is_some_and(|current| current.same_channel(&link)) {
                shell.wrappers.remove(&id);
                shell.core.on_disconnect(id);
            }
        });
        ended
    }

    async fn open(&self, mut open: Open, user: User, pid: u32, link: WrapperLink) -> Result<(), Status> {
        let seen = process::inspect(pid);
        let wrapper = seen.as_ref().map_or(ProcessId { pid, start: open.start }, |info| info.id);
        if let Some(running) = &mut open.running {
            let cards: std::collections::BTreeSet<_> = running.seats.iter().map(|seat| &seat.uuid).collect();
            if cards.len() != running.seats.len() || cards.len() != open.request.gpus as usize {
                return Err(Status::invalid_argument("`running` must have one device for each GPU"));
            }
            // A command that has just exited is nobody's child, and its id is then harmless.
            running.command = match process::child_of(pid, running.command) {
                Some(command) => command,
                None if process::is_alive(running.command) => return Err(not_a_child()),
                None => ProcessId { pid, start: 0 },
            };
        }
        let opened = self.ask(move |shell, now| {
            let id = open.lease;
            if open.request.parent.is_none() {
                open.request.parent =
                    seen.and_then(|info| shell.core.roster().lease_by_descent(&info)).filter(|it| *it != id);
            }
            shell.core.on_open(open, user, wrapper, now).map(|()| _ = shell.wrappers.insert(id, link))
        });
        let opened = opened.await.ok_or_else(stopped)?;
        opened.map_err(|_| Status::already_exists("that lease id is another process's"))
    }

    async fn relay(&self, id: LeaseId, pid: u32, inbound: &mut Streaming<HoldRequest>) -> Result<(), Status> {
        while let Some(message) = next(inbound).await? {
            match message {
                FromWrapper::Open(_) => return Err(Status::invalid_argument("`open` may come only once")),
                FromWrapper::Attach(child) => {
                    // A wrapper that was suspended answers a grant that has been withdrawn, and may have dropped that child since.
                    if self.ask(move |shell, _| shell.core.on_wake(id)).await != Some(true) {
                        let child = process::child_of(pid, child).ok_or_else(not_a_child)?;
                        self.submit(move |shell, now| shell.core.on_attach(id, child, now));
                    }
                }
                FromWrapper::Finish(finish) => {
                    // The census finds the rest by descent, which the caller cannot feign.
                    let unseen = finish
                        .leftovers
                        .iter()
                        .copied()
                        .filter(|it| process::is_hidden(pid) && process::is_hidden(it.pid));
                    let unseen = (!finish.leftovers.is_empty()).then(|| unseen.collect());
                    self.submit(move |shell, now| shell.core.on_finish(id, *finish, unseen, now));
                }
                FromWrapper::Unguarded(why) => self.submit(move |shell, _| shell.core.on_unguarded(id, why)),
                FromWrapper::Count(count) => self.submit(move |shell, now| shell.core.on_count(id, count, now)),
                FromWrapper::Grow(growth) => self.submit(move |shell, now| shell.core.on_grow(id, growth, now.tick)),
                FromWrapper::Limits(limits) => self.submit(move |shell, _| shell.core.on_limits(id, limits)),
            }
        }
        Ok(())
    }
}

fn not_a_child() -> Status {
    Status::permission_denied("that process is not the caller's child")
}
