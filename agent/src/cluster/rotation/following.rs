//! Keeping a worker's copy of what its cluster trusts up to date.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::clients::cluster_info;
use crate::config::saved::Loaded;
use crate::host::{Root, saved};
use crate::model::watched::Watched;
use crate::model::{balancer, join};
use crate::net::Deadline;
use crate::node::{api_access, rotation};
use crate::types::{HttpUrl, Known};

const TIMEOUT: Duration = Duration::from_secs(3);

/// It does nothing on a control-plane node, or where nodeboot does not run the control plane.
pub async fn refresh(root: &Root, loaded: &Loaded, watched: &Watched) -> Result<()> {
    if watched.is_control_plane || !watched.has_coordinator || !watched.joins_cluster() {
        return Ok(());
    }
    let known = rotation::statement(root, loaded)?;
    let authority = root.text(join::CA)?;
    let ask = async {
        let as_node = async { cluster_info::read(&api_access::connect(root, watched)?.0).await };
        if let Ok(info) = as_node.await {
            return Ok(info);
        }
        // The cluster refuses the certificate of a node that has missed a rotation.
        let server = loaded.config.cluster.endpoint.clone();
        let server = server.unwrap_or_else(|| HttpUrl::known(&balancer::url()));
        cluster_info::read_anonymously(&server, &authority).await
    };
    let asked = Deadline::after(TIMEOUT)
        .bound("reading cluster-info", ask)
        .await;
    // Other loops report an API that is down.
    let Some(signed) = asked
        .flatten()
        .ok()
        .and_then(|it| cluster_info::statement(&it))
    else {
        return Ok(());
    };
    let step = signed.unverified()?.step;
    if known.as_ref().is_some_and(|known| known.step >= step) {
        return Ok(());
    }
    let trusted = known.map_or(authority, |known| known.trust.trusted);
    let statement = signed.verify(&trusted);
    let statement = statement.context("refused the list of CAs in kube-public/cluster-info")?;
    saved::write(root, &statement)
}
