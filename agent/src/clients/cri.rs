//! A thin client of the container runtime's CRI API, with only the fields that nodeboot reads.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::net::UnixStream;
use tonic::Code;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

use crate::config::values::AbsolutePath;
use crate::logging;
use crate::source::Deadline;
use crate::source::retry::{Fault, retry};

const PATIENCE: Duration = Duration::from_secs(10);
const REMOVAL_PATIENCE: Duration = Duration::from_secs(120);
/// As kubelet's.
const MESSAGE_LIMIT: usize = 16 << 20;

/// Connects on first use, and again after a failure.
pub struct Runtime(Channel);

/// No request has more than its first field: a sandbox's ID, or an encoded message.
#[derive(Clone, Message)]
struct Request {
    #[prost(bytes = "vec", tag = "1")]
    first: Vec<u8>,
}

#[derive(Clone, Message)]
struct Status {
    #[prost(message, repeated, tag = "1")]
    conditions: Vec<Condition>,
}

/// `RuntimeReady` or `NetworkReady`.
#[derive(Clone, Message)]
pub struct Condition {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bool, tag = "2")]
    pub holds: bool,
    #[prost(string, tag = "4")]
    pub message: String,
}

#[derive(Clone, Message)]
pub struct Sandbox {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(bool, tag = "3")]
    pub is_stopped: bool,
    /// In nanoseconds since 1970.
    #[prost(int64, tag = "4")]
    pub created: i64,
    /// The pod's own.
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
}

impl Runtime {
    pub fn new(socket: &AbsolutePath) -> Self {
        let socket = socket.to_string();
        let connect = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        Self(Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect))
    }

    pub async fn conditions(&self) -> Result<Vec<Condition>> {
        let statuses: Vec<Status> = self.call("Status", "", PATIENCE).await?.decoded()?;
        Ok(statuses
            .into_iter()
            .flat_map(|status| status.conditions)
            .collect())
    }

    pub async fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        self.call("ListPodSandbox", "", PATIENCE).await?.decoded()
    }

    /// Kills the sandbox's containers, and leaves nothing of them.
    pub async fn remove(&self, sandbox: &Sandbox) -> Result<()> {
        for method in ["StopPodSandbox", "RemovePodSandbox"] {
            self.call(method, &sandbox.id, REMOVAL_PATIENCE).await?;
        }
        Ok(())
    }

    /// Pulls as kubelet does. ctr would not know the registries' passwords.
    pub async fn pull(&self, image: &str, deadline: Deadline) -> Result<()> {
        // An ImageSpec has the name as its first field too.
        let spec = Request {
            first: image.into(),
        }
        .encode_to_vec();
        let attempt = || async {
            let reply = self.exchange("ImageService/PullImage", spec.clone()).await;
            reply.map(drop).map_err(pull_fault)
        };
        retry(&format!("pulling {image}"), deadline, attempt).await
    }

    async fn call(&self, method: &str, id: &str, patience: Duration) -> Result<Raw> {
        let path = format!("RuntimeService/{method}");
        match tokio::time::timeout(patience, self.exchange(&path, id.into())).await {
            Ok(reply) => reply.map_err(|status| anyhow!("{}", status.message())),
            Err(_) => Err(anyhow!("no answer in {patience:?}")),
        }
        .with_context(|| format!("containerd's {method} failed"))
    }

    async fn exchange(&self, method: &str, first: Vec<u8>) -> Result<Raw, tonic::Status> {
        let path = format!("/runtime.v1.{method}").parse();
        let path = path.map_err(|_| tonic::Status::unimplemented(method))?;
        let mut grpc = Grpc::new(self.0.clone()).max_decoding_message_size(MESSAGE_LIMIT);
        let ready = grpc.ready().await;
        ready.map_err(|cause| tonic::Status::unavailable(cause.to_string()))?;
        let request = tonic::Request::new(Request { first });
        let reply = grpc.unary(request, path, ProstCodec::default()).await?;
        Ok(reply.into_inner())
    }
}

/// containerd gives most failures the same code, so their words must tell.
fn pull_fault(status: tonic::Status) -> Fault {
    let said = status.message();
    let refusals = ["401", "403", "authorization failed", "x509:"];
    let is_refusal = |word: &&str| said.contains(&format!(" {word}"));
    let cause = anyhow!("containerd cannot pull it: {}", logging::redact(said));
    match status.code() == Code::NotFound || refusals.iter().any(is_refusal) {
        true => Fault::permanent(cause),
        false => Fault::transient(cause),
    }
}

/// Every answer that is read has all that matters in its first field. One type for them keeps one
/// copy of the gRPC client in the binary.
#[derive(Clone, Message)]
struct Raw {
    #[prost(bytes = "vec", repeated, tag = "1")]
    first: Vec<Vec<u8>>,
}

impl Raw {
    fn decoded<T: Message + Default>(&self) -> Result<Vec<T>> {
        let decode =
            |bytes: &Vec<u8>| T::decode(&**bytes).context("containerd's answer is malformed");
        self.first.iter().map(decode).collect()
    }
}
