//! `LeaseService` and `ClusterService`.

use gpulease_core::{Denial, Lease, LeaseId, LeaseState, NodeName, Now, Reason, User};
use gpulease_ledger::Ledger;
use gpulease_proto::v1::cluster_service_server::ClusterService;
use gpulease_proto::v1::explain_request::Subject;
use gpulease_proto::v1::lease_service_server::LeaseService;
use gpulease_proto::{denied, list, required, v1};
use tokio::sync::oneshot;
use tonic::{Request, Response, Status};

use crate::Coordinator;

/// Pages of these sizes stay within gRPC's usual limit of 4 MiB a message.
const MAX_LEASES_PER_PAGE: u32 = 200;
const MAX_NODES_PER_PAGE: u32 = 20;

type Reply<T> = Result<Response<T>, Status>;

/// No client hears of seats before the agent has admitted them.
fn published(lease: &Lease) -> v1::Lease {
    match lease.state {
        LeaseState::Offered => Lease::waiting(lease.ticket.clone()).into(),
        _ => lease.clone().into(),
    }
}

fn find(ledger: &Ledger, id: LeaseId) -> Result<Option<v1::Lease>, Status> {
    ledger.find(id).map(published).map(Some).map_err(denied)
}

fn caller<T>(request: &Request<T>) -> Result<User, Status> {
    request.extensions().get::<User>().cloned().ok_or_else(|| Status::unauthenticated("the caller is unknown"))
}

/// One page of `items`, and the token of its last item if more follow.
fn page<T>(
    mut items: impl Iterator<Item = T>,
    asked: u32,
    most: u32,
    token: impl Fn(&T) -> String,
) -> (Vec<T>, String) {
    let size = if asked == 0 { most } else { asked.min(most) };
    let page: Vec<T> = items.by_ref().take(size as usize).collect();
    let next = items.next().and(page.last()).map(token).unwrap_or_default();
    (page, next)
}

fn page_start<T: std::str::FromStr>(token: &str) -> Result<Option<T>, Status> {
    let start = (!token.is_empty()).then(|| token.parse());
    start.transpose().map_err(|_| Status::invalid_argument("`page_token` is not from an earlier page"))
}

#[tonic::async_trait]
impl LeaseService for Coordinator {
    async fn get(&self, request: Request<v1::GetRequest>) -> Reply<v1::GetResponse> {
        let id = request.get_ref().lease_id.parse().map_err(denied)?;
        let lease = self.ask(move |engine, _| find(&engine.ledger, id)).await?;
        Ok(Response::new(v1::GetResponse { lease }))
    }

    async fn list(&self, request: Request<v1::ListRequest>) -> Reply<v1::ListResponse> {
        let v1::ListRequest { page_size, page_token } = request.into_inner();
        let after = page_start(&page_token)?.unwrap_or(0);
        self.ask(move |engine, _| {
            let live = engine.ledger.live_leases(after);
            let (leases, next_page_token) =
                page(live, page_size, MAX_LEASES_PER_PAGE, |(arrival, _)| arrival.to_string());
            let leases = leases.into_iter().map(|(_, lease)| published(lease)).collect();
            Ok(Response::new(v1::ListResponse { leases, next_page_token }))
        })
        .await
    }

    async fn release(&self, request: Request<v1::ReleaseRequest>) -> Reply<v1::ReleaseResponse> {
        let caller = caller(&request)?;
        let id = request.get_ref().lease_id.parse().map_err(denied)?;
        self.ask(move |engine, now| {
            engine.ledger.release(id, &caller, now, &mut engine.effects).map_err(denied)?;
            Ok(Response::new(v1::ReleaseResponse { lease: find(&engine.ledger, id)? }))
        })
        .await
    }

    async fn resize(&self, request: Request<v1::ResizeRequest>) -> Reply<v1::ResizeResponse> {
        let caller = caller(&request)?;
        let v1::ResizeRequest { lease_id, size } = request.into_inner();
        let (id, memory) = (lease_id.parse().map_err(denied)?, required(size, "size").map_err(denied)?);
        let (answer, answered) = oneshot::channel();
        self.ask(move |engine, now| {
            engine.ledger.resize(id, memory, &caller, now, &mut engine.effects).map_err(denied)?;
            engine.resizes.insert(id, answer);
            Ok(())
        })
        .await?;
        answered.await.map_err(|_| Status::unavailable("the coordinator has stopped"))?.map_err(denied)?;
        self.ask(move |engine, _| Ok(Response::new(v1::ResizeResponse { lease: find(&engine.ledger, id)? }))).await
    }

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Reply<v1::ExplainResponse> {
        let caller = caller(&request)?;
        let v1::ExplainRequest { subject, node } = request.into_inner();
        let explained =
            self.ask(move |engine, now| explain(&engine.ledger, subject, &node, &caller, now).map_err(denied));
        explained.await.map(Response::new)
    }
}

fn explain(
    ledger: &Ledger,
    subject: Option<Subject>,
    node: &str,
    caller: &User,
    now: Now,
) -> Result<v1::ExplainResponse, Denial> {
    let lease = match subject {
        Some(Subject::Request(request)) => {
            let outlook = ledger.outlook(&node.parse()?, caller, &request.try_into()?, now);
            return Ok(outlook.ok_or_else(|| Reason::NotFound.because(format!("there is no node {node}")))?.into());
        }
        Some(Subject::LeaseId(id)) => ledger.find(id.parse()?)?,
        Some(Subject::Latest(true)) => ledger.latest_of(caller).ok_or_else(|| {
            Reason::NotFound.because("you have had no lease here").hint("name a lease, as in `gpulease why ID`")
        })?,
        _ => {
            return Err(Reason::Invalid.because("there is nothing to explain").hint("set request, lease_id or latest"));
        }
    };
    let outlook = ledger.wait_of(lease.id(), now).map(|wait| v1::explain_response::Outlook::Waits(wait.into()));
    Ok(v1::ExplainResponse { outlook, lease: Some(published(lease)) })
}

#[tonic::async_trait]
impl ClusterService for Coordinator {
    async fn list_nodes(&self, request: Request<v1::ListNodesRequest>) -> Reply<v1::ListNodesResponse> {
        let v1::ListNodesRequest { page_size, page_token } = request.into_inner();
        let after: Option<NodeName> = page_start(&page_token)?;
        self.ask(move |engine, now| {
            let nodes = engine.ledger.nodes(after.as_ref(), now);
            let (nodes, next_page_token) = page(nodes, page_size, MAX_NODES_PER_PAGE, |node| node.name.to_string());
            Ok(Response::new(v1::ListNodesResponse { nodes: list(nodes), next_page_token }))
        })
        .await
    }
}
