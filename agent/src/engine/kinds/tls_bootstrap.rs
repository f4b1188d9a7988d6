//! Trading the join token for kubelet's first certificate, just before kubelet starts.
//!
//! A kubelet that does this itself closes all its connections a second after its start. Its watches
//! then back off, and a status update that is cut waits ten seconds for the next.

use std::time::Duration;

use anyhow::Result;
use tokio::task::block_in_place;

use crate::clients::kubeconfig::Access;
use crate::clients::kubelet_csr;
use crate::clients::kubernetes::Kubernetes;
use crate::host::{Root, fs, kubelet_credential};
use crate::model::join::{BOOTSTRAP_KUBECONFIG, CLIENT_CERTIFICATE};
use crate::net::Deadline;

/// Long enough for a pool that joins all at once.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Says whether it has installed a certificate. A failure stops nothing, since kubelet then asks by
/// itself, and goes on asking.
pub async fn attempt(root: &Root, node: &str, deadline: Deadline) -> bool {
    // The rest of the run's time is for starting kubelet.
    let timeout = (deadline.remaining()).map_or(TIMEOUT, |left| TIMEOUT.min(left / 2));
    (obtain(root, node, Deadline::after(timeout)).await)
        .inspect_err(|cause| log::info!("kubelet will ask for its certificate itself: {cause:#}"))
        .unwrap_or(false)
}

/// For a kubelet that did not start. With a certificate the machine would count as having joined,
/// and a corrected name or cluster would be refused.
pub fn undo(root: &Root) {
    if let Err(cause) = block_in_place(|| kubelet_credential::remove_installed(root)) {
        log::warn!("{cause:#}");
    }
}

async fn obtain(root: &Root, node: &str, deadline: Deadline) -> Result<bool> {
    if fs::inspect(&root.locate(CLIENT_CERTIFICATE)?)?.is_some() {
        return Ok(false);
    }
    let api = Kubernetes::new(&Access::read(root, BOOTSTRAP_KUBECONFIG)?)?;
    let both = kubelet_csr::request(&api, node, deadline).await?;
    block_in_place(|| kubelet_credential::install(root, both.as_bytes()))?;
    Ok(true)
}
