//! A wrapper's stream to its agent.

use gpulease_core::hold::{FromWrapper, Open, ToWrapper};
use gpulease_proto::v1::host_service_client::HostServiceClient;
use gpulease_proto::v1::{HoldRequest, HoldResponse};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use crate::{Client, Error, call};

/// One call of `HostService.Hold`. Dropping it does not end the lease.
pub struct Hold {
    outbox: mpsc::UnboundedSender<HoldRequest>,
    inbound: Streaming<HoldResponse>,
}

impl Client {
    pub async fn hold(&self, open: Open) -> Result<Hold, Error> {
        let (outbox, outbound) = mpsc::unbounded_channel();
        outbox.send(FromWrapper::Open(Box::new(open)).into()).ok();
        let inbound =
            call(HostServiceClient::new(self.channel.clone()).hold(UnboundedReceiverStream::new(outbound))).await?;
        Ok(Hold { outbox, inbound })
    }
}

impl Hold {
    /// A broken stream shows in [`Self::next`].
    pub fn send(&self, message: FromWrapper) {
        self.outbox.send(message.into()).ok();
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<ToWrapper, Error> {
        loop {
            if let Some(message) = self.inbound.message().await?.ok_or(Error::Lost)?.into_message()? {
                return Ok(message);
            }
        }
    }
}
