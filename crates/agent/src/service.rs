//! `HostService`: the wrappers' side of the agent. The socket's peer credentials are the caller's identity.

use gpulease_core::hold::{FromWrapper, Open};
use gpulease_core::{LeaseId, ProcessId, User};
use gpulease_host::process;
use gpulease_proto::invalid_argument;
use gpulease_proto::v1::host_service_server::{HostService, HostServiceServer};
use gpulease_proto::v1::{DescribeRequest, DescribeResponse, HoldRequest, HoldResponse};
use tokio::sync::mpsc;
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

    async fn hold(&self, request: Request<Streaming<HoldRequest>>) -> Result<Response<Self::HoldStream>, Status> {
        let caller = request
            .extensions()
            .get::<Caller>()
            .cloned()
            .ok_or_else(|| Status::unauthenticated("the caller is unknown"))?;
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

async fn next(inbound: &mut Streaming<HoldRequest>) -> Result<Option<FromWrapper>, Status> {
    while let Some(request) = inbound.message().await? {
        if let Some(message) = request.into_message().map_err(invalid_argument)? {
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
        let opened = opened.await.ok_or_else(|| Status::unavailable("the agent has stopped"))?;
        opened.map_err(|_| Status::already_exists("that lease id is another process's"))
    }

    async fn relay(&self, id: LeaseId, pid: u32, inbound: &mut Streaming<HoldRequest>) -> Result<(), Status> {
        while let Some(message) = next(inbound).await? {
            match message {
                FromWrapper::Open(_) => return Err(Status::invalid_argument("`open` may come only once")),
                FromWrapper::Attach(child) => {
                    let child = process::child_of(pid, child).ok_or_else(not_a_child)?;
                    self.submit(move |shell, now| shell.core.on_attach(id, child, now));
                }
                FromWrapper::Finish { reason, leftovers } => {
                    // The census finds the rest by descent, which the caller cannot feign.
                    let unseen =
                        leftovers.iter().copied().filter(|it| process::is_hidden(pid) && process::is_hidden(it.pid));
                    let unseen = (!leftovers.is_empty()).then(|| unseen.collect());
                    self.submit(move |shell, now| shell.core.on_finish(id, reason, unseen, now));
                }
            }
        }
        Ok(())
    }
}

fn not_a_child() -> Status {
    Status::permission_denied("that process is not the caller's child")
}
