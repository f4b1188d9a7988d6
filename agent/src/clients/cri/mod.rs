//! A thin client of the container runtime's CRI API.

mod messages;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use prost::Message;
use serde::Deserialize;
use tonic::Code;

pub use messages::{PodSandbox, RuntimeCondition};

use super::grpc::{LocalService, reply_within};
use crate::logging;
use crate::model::cni::Directories;
use crate::net::Deadline;
use crate::net::retry::{Fault, retry};
use crate::types::AbsolutePath;
use messages::*;

const TIMEOUT: Duration = Duration::from_secs(10);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(120);

/// What the runtime says of the pod network.
#[derive(Default)]
pub struct NetworkStatus {
    /// Why `NetworkReady` is false, if it is.
    pub not_ready: Option<String>,
    pub directories: Option<Directories>,
}

impl NetworkStatus {
    fn of(response: StatusResponse) -> Self {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct CniConfig {
            plugin_conf_dir: String,
            plugin_dirs: Vec<String>,
            plugin_max_conf_num: i64,
        }
        let cni = response.info.get("cniconfig");
        let cni = cni.and_then(|text| serde_json::from_str::<CniConfig>(text).ok());
        let mut conditions = response.status.unwrap_or_default().conditions.into_iter();
        let not_ready = conditions.find(|it| it.r#type == "NetworkReady" && !it.status);
        Self {
            not_ready: not_ready.map(|condition| condition.message),
            directories: cni.map(|cni| Directories {
                config: cni.plugin_conf_dir,
                plugins: cni.plugin_dirs,
                max_configs: cni.plugin_max_conf_num,
            }),
        }
    }
}

pub struct Runtime(LocalService);

impl Runtime {
    pub fn new(socket: &AbsolutePath) -> Self {
        Self(LocalService::new(socket))
    }

    pub async fn conditions(&self) -> Result<Vec<RuntimeCondition>> {
        let request = StatusRequest { verbose: false };
        let response: StatusResponse = self.call("Status", request, TIMEOUT).await?;
        Ok(response.status.unwrap_or_default().conditions)
    }

    pub async fn network(&self) -> Result<NetworkStatus> {
        let request = StatusRequest { verbose: true };
        self.call("Status", request, TIMEOUT)
            .await
            .map(NetworkStatus::of)
    }

    pub async fn sandboxes(&self) -> Result<Vec<PodSandbox>> {
        let request = ListPodSandboxRequest {};
        let response: ListPodSandboxResponse =
            self.call("ListPodSandbox", request, TIMEOUT).await?;
        Ok(response.items)
    }

    /// Kills the sandbox's containers, and removes them.
    pub async fn remove(&self, sandbox: &PodSandbox) -> Result<()> {
        let pod_sandbox_id = sandbox.id.clone();
        let stop = StopPodSandboxRequest { pod_sandbox_id };
        let StopPodSandboxResponse {} = self.call("StopPodSandbox", stop, REMOVAL_TIMEOUT).await?;
        let pod_sandbox_id = sandbox.id.clone();
        let remove = RemovePodSandboxRequest { pod_sandbox_id };
        let removed = self.call("RemovePodSandbox", remove, REMOVAL_TIMEOUT);
        let RemovePodSandboxResponse {} = removed.await?;
        Ok(())
    }

    pub async fn has_image(&self, image: &str) -> Result<bool> {
        let image = Some(ImageSpec {
            image: image.into(),
        });
        let asked = self.unary("ImageService/ImageStatus", ImageStatusRequest { image });
        let response: ImageStatusResponse = reply_within(TIMEOUT, asked).await?;
        Ok(response.image.is_some())
    }

    /// Pulls as kubelet does. ctr would not know the registries' passwords.
    pub async fn pull(&self, image: &str, deadline: Deadline) -> Result<()> {
        let attempt = || async {
            let image = Some(ImageSpec {
                image: image.into(),
            });
            let response = self.unary("ImageService/PullImage", PullImageRequest { image });
            let PullImageResponse {} = response.await.map_err(pull_fault)?;
            Ok(())
        };
        retry(&format!("pulling {image}"), deadline, attempt).await
    }

    async fn call<Response: Message + Default + 'static>(
        &self,
        method: &str,
        request: impl Message + 'static,
        timeout: Duration,
    ) -> Result<Response> {
        let path = format!("RuntimeService/{method}");
        let reply = reply_within(timeout, self.unary(&path, request)).await;
        reply.with_context(|| format!("containerd's {method} failed"))
    }

    async fn unary<Response: Message + Default + 'static>(
        &self,
        method: &str,
        request: impl Message + 'static,
    ) -> Result<Response, tonic::Status> {
        let path = format!("/runtime.v1.{method}");
        self.0.unary(&path, tonic::Request::new(request)).await
    }
}

/// containerd gives most failures the same code, so the message must tell them apart.
fn pull_fault(status: tonic::Status) -> Fault {
    let message = status.message();
    let refusals = ["401", "403", "authorization failed", "x509:"];
    let is_refusal = |word: &&str| message.contains(&format!(" {word}"));
    let cause = anyhow!("containerd cannot pull it: {}", logging::redact(message));
    match status.code() == Code::NotFound || refusals.iter().any(is_refusal) {
        true => Fault::permanent(cause),
        false => Fault::transient(cause),
    }
}

#[test]
fn a_verbose_status_gives_the_networks_condition_and_directories() {
    let condition = |name: &str| RuntimeCondition {
        r#type: name.into(),
        status: false,
        message: format!("no {name}"),
    };
    let conditions = vec![condition("RuntimeReady"), condition("NetworkReady")];
    let cni =
        r#"{"PluginDirs": ["/a"], "PluginConfDir": "/b", "PluginMaxConfNum": 2, "Networks": []}"#;
    let found = NetworkStatus::of(StatusResponse {
        status: Some(RuntimeStatus { conditions }),
        info: [("cniconfig".into(), cni.into())].into(),
    });
    let Directories {
        config,
        plugins,
        max_configs,
    } = found.directories.unwrap();
    assert_eq!(max_configs, 2);
    assert_eq!(
        [found.not_ready.unwrap(), config, plugins.concat()],
        ["no NetworkReady", "/b", "/a"]
    );
}
