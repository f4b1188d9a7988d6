//! Pulling an image as kubelet does, over CRI. ctr would not know the registries' passwords.

use anyhow::{Result, anyhow};
use http::uri::PathAndQuery;
use tonic::client::Grpc;
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status};
use tonic_prost::ProstCodec;

use crate::config::values::AbsolutePath;
use crate::logging;
use crate::source::Deadline;
use crate::source::retry::{Fault, retry};

#[derive(prost::Message)]
struct PullImageRequest {
    #[prost(message, tag = "1")]
    image: Option<ImageSpec>,
}

#[derive(prost::Message)]
struct ImageSpec {
    #[prost(string, tag = "1")]
    image: String,
}

pub async fn pull(socket: &AbsolutePath, image: &str, deadline: Deadline) -> Result<()> {
    let endpoint = Endpoint::from_shared(format!("unix://{socket}"))?;
    let attempt = || async {
        let mut grpc = Grpc::new(endpoint.connect().await.map_err(Fault::transient)?);
        grpc.ready().await.map_err(Fault::transient)?;
        let image = Some(ImageSpec {
            image: image.into(),
        });
        let method = PathAndQuery::from_static("/runtime.v1.ImageService/PullImage");
        let codec = ProstCodec::<_, ()>::default();
        let reply = grpc.unary(Request::new(PullImageRequest { image }), method, codec);
        reply.await.map(drop).map_err(fault)
    };
    retry(&format!("pulling {image}"), deadline, attempt).await
}

/// containerd gives most failures the same code, so their words must tell.
fn fault(status: Status) -> Fault {
    let said = status.message();
    let refusals = ["401", "403", "authorization failed", "x509:"];
    let is_refusal = |word: &&str| said.contains(&format!(" {word}"));
    let cause = anyhow!("containerd cannot pull it: {}", logging::redact(said));
    match status.code() == Code::NotFound || refusals.iter().any(is_refusal) {
        true => Fault::permanent(cause),
        false => Fault::transient(cause),
    }
}
