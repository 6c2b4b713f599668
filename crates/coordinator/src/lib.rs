//! Drives the ledger: takes gRPC calls and agents' messages, commits what they change in groups, and only then answers.

mod agents;
mod engine;
mod public;

use gpulease_proto::v1::agent_service_server::AgentServiceServer;
use gpulease_proto::v1::cluster_service_server::ClusterServiceServer;
use gpulease_proto::v1::lease_service_server::LeaseServiceServer;

pub use engine::Coordinator;

/// An agent's first message lists all of its leases.
const MAX_AGENT_MESSAGE_BYTES: usize = 64 << 20;

impl Coordinator {
    /// Calls must carry the caller's [`gpulease_core::User`] as a request extension.
    pub fn lease_service(&self) -> LeaseServiceServer<Coordinator> {
        LeaseServiceServer::new(self.clone())
    }

    pub fn cluster_service(&self) -> ClusterServiceServer<Coordinator> {
        ClusterServiceServer::new(self.clone())
    }

    /// It trusts its callers, so it must be served only where none but agents can reach it.
    pub fn agent_service(&self) -> AgentServiceServer<Coordinator> {
        AgentServiceServer::new(self.clone()).max_decoding_message_size(MAX_AGENT_MESSAGE_BYTES)
    }
}
