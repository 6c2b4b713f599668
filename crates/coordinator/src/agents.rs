//! `AgentService`: one stream for each agent.

use gpulease_core::NodeName;
use gpulease_core::link::{Hello, PROTOCOL_VERSION, ToAgent};
use gpulease_proto::denied;
use gpulease_proto::v1::agent_service_server::AgentService;
use gpulease_proto::v1::{JoinRequest, JoinResponse, join_request};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::Coordinator;

type Outbox = mpsc::UnboundedSender<Result<JoinResponse, Status>>;

#[tonic::async_trait]
impl AgentService for Coordinator {
    type JoinStream = UnboundedReceiverStream<Result<JoinResponse, Status>>;

    async fn join(&self, request: Request<Streaming<JoinRequest>>) -> Result<Response<Self::JoinStream>, Status> {
        let mut inbound = request.into_inner();
        let Some(JoinRequest { kind: Some(join_request::Kind::Hello(hello)) }) = inbound.message().await? else {
            return Err(Status::invalid_argument("the first message must be `hello`"));
        };
        if hello.protocol_version > PROTOCOL_VERSION {
            return Err(Status::failed_precondition(
                "this agent is newer than the coordinator; upgrade the coordinator first",
            ));
        }
        let hello = Hello::try_from(hello).map_err(denied)?;
        let (outbox, outbound) = mpsc::unbounded_channel();
        let (accept, accepted) = oneshot::channel();
        // A task of its own sees the connection through, so that a call dropped half-way cannot leave the node taken.
        tokio::spawn(self.clone().attend(hello, inbound, outbox, accept));
        accepted.await.map_err(|_| Status::unavailable("the coordinator has stopped"))??;
        Ok(Response::new(UnboundedReceiverStream::new(outbound)))
    }
}

impl Coordinator {
    async fn attend(
        self,
        hello: Hello,
        inbound: Streaming<JoinRequest>,
        outbox: Outbox,
        accept: oneshot::Sender<Result<(), Status>>,
    ) {
        let (node, registered) = (hello.node.clone(), outbox.clone());
        let joined = self.ask(move |engine, now| {
            let node = hello.node.clone();
            engine
                .ledger
                .on_hello(hello, now, &mut engine.effects)
                .map_err(|taken| Status::already_exists(taken.to_string()))?;
            engine.effects.messages.push((node.clone(), ToAgent::Welcome));
            engine.agents.insert(node, registered);
            Ok(())
        });
        if let Err(status) = joined.await {
            accept.send(Err(status)).ok();
            return;
        }
        accept.send(Ok(())).ok();
        tracing::info!(%node, "an agent has joined");
        if let Err(status) = self.relay(&node, inbound).await {
            tracing::warn!(%node, cause = status.message(), "an agent's stream has failed");
            outbox.send(Err(status)).ok();
        }
        self.submit(move |engine, _| {
            engine.agents.remove(&node);
            // What was meant for this stream must not reach the next: `hello` settles all of it.
            engine.effects.messages.retain(|(to, _)| *to != node);
            engine.ledger.on_disconnect(&node, &mut engine.effects);
        });
    }

    async fn relay(&self, node: &NodeName, mut inbound: Streaming<JoinRequest>) -> Result<(), Status> {
        while let Some(request) = inbound.message().await? {
            if let Some(message) = request.into_message().map_err(denied)? {
                let node = node.clone();
                self.submit(move |engine, now| engine.ledger.on_message(&node, message, now, &mut engine.effects));
            }
        }
        Ok(())
    }
}
