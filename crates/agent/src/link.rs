//! The agent's one stream to the coordinator.

use std::time::Duration;

use gpulease_proto::denied;
use gpulease_proto::v1::agent_service_client::AgentServiceClient;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;
use tonic::transport::Channel;

use crate::Agent;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(2);

impl Agent {
    /// Joins the coordinator at the other end of `channel`, and joins again whenever the stream ends.
    pub async fn stay_joined(self, channel: Channel) {
        let mut pause = FIRST_RETRY;
        loop {
            let ended = self.join(channel.clone(), &mut pause).await;
            self.submit(|shell, now| {
                shell.uplink = None;
                shell.core.on_link_down(now);
            });
            tracing::warn!(cause = ended.message(), "lost the coordinator; jobs run on");
            tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
            pause = LAST_RETRY.min(pause * 2);
        }
    }

    /// Returns why the stream ended.
    async fn join(&self, channel: Channel, pause: &mut Duration) -> Status {
        let (uplink, outbound) = mpsc::unbounded_channel();
        self.submit(|shell, _| {
            shell.next_uplink = Some(uplink);
            shell.core.on_link_up();
        });
        let mut inbound = match AgentServiceClient::new(channel).join(UnboundedReceiverStream::new(outbound)).await {
            Ok(response) => response.into_inner(),
            Err(status) => return status,
        };
        *pause = FIRST_RETRY;
        loop {
            match inbound.message().await.map(|response| response.map(|response| response.into_message())) {
                Ok(Some(Ok(Some(message)))) => self.submit(move |shell, now| shell.core.on_message(message, now)),
                Ok(Some(Ok(None))) => {}
                Ok(Some(Err(invalid))) => return denied(invalid),
                Ok(None) => return Status::unavailable("the coordinator closed the stream"),
                Err(status) => return status,
            }
        }
    }
}
