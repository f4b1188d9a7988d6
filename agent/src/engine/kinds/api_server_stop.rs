//! Letting an API server that is being replaced stop before its etcd restarts.
//!
//! It needs etcd to take itself out of the Service's endpoints. Without, it stays in them and holds
//! the requests of pods until they time out.

use std::time::Duration;

use crate::clients::cri::Runtime;
use crate::model::Resources;
use crate::model::control_plane::api_server_manifest;
use crate::model::watched::{REVISION, static_pod};

/// kubelet may be down, and etcd must restart all the same.
const TIMEOUT: Duration = Duration::from_secs(20);
const INTERVAL: Duration = Duration::from_millis(200);

/// The new manifest is written already.
pub async fn wait(resources: &Resources) {
    let wanted = resources.find(&api_server_manifest()).and_then(static_pod);
    let Some((wanted, socket)) = wanted.zip(resources.runtime_socket.as_ref()) else {
        return;
    };
    let runtime = Runtime::new(socket);
    let is_running = async || {
        let sandboxes = runtime.sandboxes().await.unwrap_or_default();
        sandboxes.iter().any(|it| {
            it.is_ready()
                && it.labels.get("component") == Some(&wanted.name)
                && (it.annotations.get(REVISION)).is_some_and(|it| *it != wanted.revision)
        })
    };
    let stopped = async {
        while is_running().await {
            tokio::time::sleep(INTERVAL).await;
        }
    };
    if tokio::time::timeout(TIMEOUT, stopped).await.is_err() {
        log::warn!("the old API server has not stopped, and etcd restarts under it");
    }
}
