//! Keeping a worker's copy of what its cluster trusts up to date.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::clients::cluster_info;
use crate::clients::daemon::keys::TRUST;
use crate::cluster::discovery::Discovery;
use crate::config::saved::Loaded;
use crate::host::{Root, saved};
use crate::model::join;
use crate::model::watched::Watched;
use crate::net::Deadline;
use crate::node::{api_access, rotation};
use crate::pki::trust::SignedStatement;

const TIMEOUT: Duration = Duration::from_secs(3);

/// It does nothing on a control-plane node, or where nodeboot does not run the control plane.
pub async fn refresh(
    root: &Root,
    loaded: &Loaded,
    watched: &Watched,
    discovery: Option<&Discovery>,
) -> Result<()> {
    if watched.is_control_plane || !watched.is_nodeboot_cluster || !watched.joins_cluster() {
        return Ok(());
    }
    let known = rotation::statement(root, loaded)?;
    let authority = root.text(join::CA)?;
    let ask = ask(root, loaded, watched, discovery, &authority);
    let asked = Deadline::after(TIMEOUT)
        .bound("asking the control plane", ask)
        .await;
    // Other loops report a control plane that is down.
    let Ok(Some(signed)) = asked.flatten() else {
        return Ok(());
    };
    let step = signed.unverified()?.step;
    if known.as_ref().is_some_and(|known| known.step >= step) {
        return Ok(());
    }
    let trusted = known.map_or(authority, |known| known.trust.trusted);
    let statement = signed.verify(&trusted);
    let statement = statement.context("refused the cluster's list of CAs")?;
    saved::write(root, &statement)
}

/// The API refuses the certificate of a node that has missed a rotation, and may allow no anonymous
/// request either.
async fn ask(
    root: &Root,
    loaded: &Loaded,
    watched: &Watched,
    discovery: Option<&Discovery>,
    authority: &str,
) -> Result<Option<SignedStatement>> {
    let as_node = async { cluster_info::read(&api_access::connect(root, watched)?.0).await };
    let info = match (as_node.await, discovery, &loaded.config.cluster.endpoint) {
        (Err(_), Some(discovery), _) => {
            let addresses =
                Vec::from_iter(discovery.live().into_iter().flat_map(|it| it.addresses));
            let address = fastrand::choice(addresses).context("no control-plane node is heard")?;
            let to = (address, discovery.settings.port).into();
            return discovery.client()?.json(to, TRUST, None).await;
        }
        (Err(_), None, Some(endpoint)) => {
            cluster_info::read_anonymously(endpoint, authority).await?
        }
        (info, ..) => info?,
    };
    Ok(cluster_info::statement(&info))
}
