//! Unary gRPC calls over a Unix socket.

use std::time::Duration;

use anyhow::{Result, anyhow};
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::net::UnixStream;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};
use tonic_prost::ProstCodec;

use crate::types::AbsolutePath;

/// The same limit as kubelet's and ctr's.
const MESSAGE_LIMIT: usize = 16 << 20;

/// Connects on first use, and again after a failure.
pub(super) struct LocalService(Channel);

impl LocalService {
    pub fn new(socket: &AbsolutePath) -> Self {
        let socket = socket.to_string();
        let connect = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        Self(Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect))
    }

    /// `method` is written as in `/package.Service/Method`.
    pub async fn unary<Response: Message + Default + 'static>(
        &self,
        method: &str,
        request: Request<impl Message + 'static>,
    ) -> Result<Response, Status> {
        let path = method.parse().map_err(|_| Status::unimplemented(method))?;
        let mut grpc = Grpc::new(self.0.clone()).max_decoding_message_size(MESSAGE_LIMIT);
        let ready = grpc.ready().await;
        ready.map_err(|cause| Status::unavailable(cause.to_string()))?;
        let reply = grpc.unary(request, path, ProstCodec::default()).await?;
        Ok(reply.into_inner())
    }
}

/// The reply of `call`, or else the server's message, or that it took too long.
pub(super) async fn reply_within<Response>(
    timeout: Duration,
    call: impl Future<Output = Result<Response, Status>>,
) -> Result<Response> {
    match tokio::time::timeout(timeout, call).await {
        Ok(reply) => reply.map_err(|status| anyhow!("{}", status.message())),
        Err(_) => Err(anyhow!("no answer in {timeout:?}")),
    }
}
