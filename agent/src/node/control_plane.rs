//! Whether a worker's `cluster.endpoint` leads to a control plane that nodeboot runs. Such a control
//! plane trusts only serving certificates that it has signed. Others may never approve a CSR.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::clients::cluster_info;
use crate::config::saved::Loaded;
use crate::engine::pinned_certificates;
use crate::host::{Root, saved};
use crate::model::addons::MANAGED_BY;
use crate::model::join;
use crate::net::Deadline;
use crate::stored::{Stored, files};
use crate::types::HttpUrl;

/// The downloads must not wait for a control plane that is still starting.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    endpoint: HttpUrl,
    is_nodeboot: bool,
}

impl Stored for Answer {
    const FILE: files::File = files::CONTROL_PLANE;
}

pub(super) async fn joins_nodeboot(root: &Root, loaded: &Loaded) -> bool {
    (ask_or_recall(root, loaded).await).is_some_and(|answer| answer.is_nodeboot)
}

/// Like [`joins_nodeboot`], and saves the answer for later runs.
pub(super) async fn ask_and_save(root: &Root, loaded: &Loaded) -> Result<bool> {
    match ask_or_recall(root, loaded).await {
        Some(answer) => saved::write(root, &answer).map(|()| answer.is_nodeboot),
        None => Ok(false),
    }
}

/// The saved answer, or else the endpoint's, if it gives one now.
async fn ask_or_recall(root: &Root, loaded: &Loaded) -> Option<Answer> {
    let config = &loaded.config;
    if config.uses_discovery() {
        return None;
    }
    let endpoint = config.cluster.endpoint.as_ref()?;
    let saved = saved::read_or_none::<Answer>(root);
    if !root.is_live() || saved.as_ref().is_some_and(|it| it.endpoint == *endpoint) {
        return saved;
    }
    let deadline = Deadline::after(TIMEOUT);
    let asked = ask(loaded, endpoint, deadline);
    let asked = deadline.wait("asking who runs the control plane", asked);
    match asked.await.flatten() {
        Ok(is_nodeboot) => Some(Answer {
            endpoint: endpoint.clone(),
            is_nodeboot,
        }),
        Err(cause) => {
            log::debug!("{cause:#}");
            // A new endpoint most likely leads to the same cluster.
            saved
        }
    }
}

async fn ask(loaded: &Loaded, endpoint: &HttpUrl, deadline: Deadline) -> Result<bool> {
    let authority = authority(loaded, endpoint, deadline).await?;
    let info = cluster_info::read_anonymously(endpoint, &authority).await?;
    Ok(info.metadata.label(MANAGED_BY.0) == Some(MANAGED_BY.1))
}

/// The cluster's CA, as the config gives or pins it, or as a rotation has left it.
pub(super) async fn authority(
    loaded: &Loaded,
    endpoint: &HttpUrl,
    deadline: Deadline,
) -> Result<String> {
    let (cluster, ca) = (&loaded.config.cluster, &loaded.config.cluster.ca);
    if let Some(trust) = &loaded.trust {
        return Ok(join::rotated(cluster, &loaded.secrets, trust));
    }
    match &ca.certificate {
        Some(secret) => join::pem(loaded.secrets.get(secret).context("the CA was not read")?),
        None => {
            let offered = cluster_info::untrusted_authority(endpoint, deadline).await?;
            pinned_certificates(&ca.sha256.0, &offered)
        }
    }
}
