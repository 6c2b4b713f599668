//! `LeaseService` and `ClusterService`.

use gpulease_core::{Lease, LeaseId, LeaseState, NodeName, User};
use gpulease_ledger::{Ledger, ReleaseError};
use gpulease_proto::v1::cluster_service_server::ClusterService;
use gpulease_proto::v1::lease_service_server::LeaseService;
use gpulease_proto::{invalid_argument, list, required, v1};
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
    ledger.lease(id).map(published).map(Some).ok_or_else(|| Status::not_found(ReleaseError::Unknown(id).to_string()))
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
        let id = request.get_ref().lease_id.parse().map_err(invalid_argument)?;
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
        let caller = request.extensions().get::<User>().cloned();
        let caller = caller.ok_or_else(|| Status::unauthenticated("the caller is unknown"))?;
        let id = request.get_ref().lease_id.parse().map_err(invalid_argument)?;
        self.ask(move |engine, now| {
            engine.ledger.release(id, &caller, now, &mut engine.effects).map_err(|error| match error {
                ReleaseError::Unknown(_) => Status::not_found(error.to_string()),
                ReleaseError::NotOwner { .. } => Status::permission_denied(error.to_string()),
            })?;
            Ok(Response::new(v1::ReleaseResponse { lease: find(&engine.ledger, id)? }))
        })
        .await
    }

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Reply<v1::ExplainResponse> {
        let v1::ExplainRequest { request, node } = request.into_inner();
        let request = required(request, "request").map_err(invalid_argument)?;
        let node: NodeName = node.parse().map_err(invalid_argument)?;
        self.ask(move |engine, now| match engine.ledger.outlook(&node, &request, now) {
            Some(outlook) => Ok(Response::new(outlook.into())),
            None => Err(Status::not_found(format!("there is no node {node}"))),
        })
        .await
    }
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
