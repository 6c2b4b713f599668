//! The Rust client of gpulease. It speaks in the types of [`gpulease_core`], and prints nothing.

mod hold;

use std::future::Future;
use std::io;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use gpulease_core::hold::HostInfo;
use gpulease_core::text::clean;
use gpulease_core::{Denial, Invalid, Lease, LeaseId, Memory, NodeName, NodeStatus, Outlook, Reason, Request, Wait};
use gpulease_proto::v1::cluster_service_client::ClusterServiceClient;
use gpulease_proto::v1::explain_request::Subject;
use gpulease_proto::v1::host_service_client::HostServiceClient;
use gpulease_proto::v1::lease_service_client::LeaseServiceClient;
use gpulease_proto::{denial_of, required, try_list, v1};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::Code;
use tonic::transport::{Channel, Endpoint};

pub use hold::Hold;

/// How long a call may take before the server is taken to be stuck.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Connect(#[from] io::Error),
    /// The connection broke or the server did not answer. The call may or may not have taken effect.
    #[error("the server is not answering")]
    Lost,
    #[error(transparent)]
    Denied(#[from] Denial),
    #[error("the server's answer makes no sense: {}", .0.cause)]
    Malformed(#[from] Invalid),
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Error {
        match (denial_of(&status), status.code()) {
            (Some(denial), _) => denial.into(),
            (_, Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal) => Error::Lost,
            _ => Reason::Unknown.because(clean(status.message(), 500)).into(),
        }
    }
}

/// One connection to a host's socket. It does not reconnect.
#[derive(Clone)]
pub struct Client {
    channel: Channel,
    server: tokio::net::unix::UCred,
}

/// A gRPC channel over a connection that is already open.
pub async fn channel_over(io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Channel, Error> {
    let mut io = Some(TokioIo::new(io));
    let once =
        tower::service_fn(move |_| std::future::ready(io.take().ok_or(io::Error::from(io::ErrorKind::NotConnected))));
    Endpoint::from_static("http://gpulease").connect_with_connector(once).await.map_err(|_| Error::Lost)
}

async fn call<T>(call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>) -> Result<T, Error> {
    Ok(tokio::time::timeout(CALL_TIMEOUT, call).await.map_err(|_| Error::Lost)??.into_inner())
}

impl Client {
    pub async fn connect(address: &SocketAddr) -> Result<Client, Error> {
        let stream = UnixStream::connect_addr(address)?;
        stream.set_nonblocking(true)?;
        let stream = tokio::net::UnixStream::from_std(stream)?;
        let server = stream.peer_cred()?;
        Ok(Client { channel: channel_over(stream).await?, server })
    }

    /// Who runs the server, by the kernel's word.
    pub fn server_uid(&self) -> u32 {
        self.server.uid()
    }

    /// `None` if the server is outside the caller's PID namespace.
    pub fn server_pid(&self) -> Option<u32> {
        self.server.pid().and_then(|pid| u32::try_from(pid).ok()).filter(|pid| *pid != 0)
    }

    /// Also makes the agent read its cards, so that what is asked next is current.
    pub async fn describe(&self) -> Result<HostInfo, Error> {
        Ok(call(HostServiceClient::new(self.channel.clone()).describe(v1::DescribeRequest {})).await?.try_into()?)
    }

    pub async fn nodes(&self) -> Result<Vec<NodeStatus>, Error> {
        let mut service = ClusterServiceClient::new(self.channel.clone());
        let (mut nodes, mut page_token) = (Vec::new(), String::new());
        loop {
            let page = call(service.list_nodes(v1::ListNodesRequest { page_size: 0, page_token })).await?;
            nodes.extend(page.nodes);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(try_list(nodes)?);
            }
        }
    }

    /// Every lease that has not ended, in order of arrival.
    pub async fn leases(&self) -> Result<Vec<Lease>, Error> {
        let (mut leases, mut page_token) = (Vec::new(), String::new());
        loop {
            let page = call(self.lease_service().list(v1::ListRequest { page_size: 0, page_token })).await?;
            leases.extend(page.leases);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(try_list(leases)?);
            }
        }
    }

    pub async fn lease(&self, id: LeaseId) -> Result<Lease, Error> {
        Ok(required(call(self.lease_service().get(v1::GetRequest { lease_id: id.into() })).await?.lease, "lease")?)
    }

    /// Returns at once, while the job may still be stopping.
    pub async fn release(&self, id: LeaseId) -> Result<Lease, Error> {
        Ok(required(
            call(self.lease_service().release(v1::ReleaseRequest { lease_id: id.into() })).await?.lease,
            "lease",
        )?)
    }

    /// Returns when the guard enforces the new budget.
    pub async fn resize(&self, id: LeaseId, memory: Memory) -> Result<Lease, Error> {
        let request = v1::ResizeRequest { lease_id: id.into(), size: Some(memory.into()) };
        Ok(required(call(self.lease_service().resize(request)).await?.lease, "lease")?)
    }

    pub async fn adopt(&self, id: LeaseId, pid: u32, request: Request) -> Result<Lease, Error> {
        let request = v1::AdoptRequest { lease_id: id.into(), pid, request: Some(request.into()) };
        Ok(required(call(HostServiceClient::new(self.channel.clone()).adopt(request)).await?.lease, "lease")?)
    }

    /// What would happen to a request now.
    pub async fn foresee(&self, node: &NodeName, request: Request) -> Result<Outlook, Error> {
        let request = v1::ExplainRequest { subject: Some(Subject::Request(request.into())), node: node.to_string() };
        Ok(call(self.lease_service().explain(request)).await?.try_into()?)
    }

    /// A lease, by default the caller's latest, and why it waits if it does.
    pub async fn explain(&self, id: Option<LeaseId>) -> Result<(Lease, Option<Wait>), Error> {
        let subject = Some(id.map_or(Subject::Latest(true), |id| Subject::LeaseId(id.into())));
        let answer = call(self.lease_service().explain(v1::ExplainRequest { subject, node: String::new() })).await?;
        let wait = match answer.outlook {
            Some(v1::explain_response::Outlook::Waits(wait)) => Some(wait.try_into()?),
            _ => None,
        };
        Ok((required(answer.lease, "lease")?, wait))
    }

    /// The generated client, for calls that this type has no method for.
    pub fn lease_service(&self) -> LeaseServiceClient<Channel> {
        LeaseServiceClient::new(self.channel.clone())
    }
}
