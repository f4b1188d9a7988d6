//! The loop that replaces the node's credentials from retired keys, and reports the keys that it
//! runs with. It ends when none is left, since each phase of a rotation restarts the daemon.

use std::time::Duration;

use anyhow::{Context, Result};

use super::rendered::LastRendered;
use super::shared_status::SharedStatus;
use crate::cluster::rotation::{KeyReport, Listener};
use crate::config::saved::Loaded;
use crate::host::Root;
use crate::logging::notice::Notice;
use crate::model::discovery::Names;
use crate::net::retry::Backoff;
use crate::node::admin_kubeconfig;
use crate::node::stale_credentials::Stale;
use crate::stored::files::ADMIN_KUBECONFIG;

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(15));

pub async fn run(root: &Root, loaded: &Loaded, status: &SharedStatus, rendered: &LastRendered) {
    let (config, mut notice, mut backoff) = (&loaded.config, Notice::default(), BACKOFF);
    notice.check(reissue_kubeconfig(root, loaded));
    let daemon = config.control_plane.is_some().then(|| Listener {
        cluster: Names::of(config).cluster().into(),
        port: config.discovery.port,
    });
    let mut has_restarted_kubelet = false;
    loop {
        let stale = Stale::find(root, loaded);
        let report = KeyReport {
            digest: loaded.keys_digest(),
            stale: stale.describe(),
            daemon: daemon.clone(),
        };
        status.update(|status| status.keys = Some(report));
        if stale == Stale::default() {
            return;
        }
        if !has_restarted_kubelet && !status.is_suspended() {
            let watched = rendered.watched().await;
            let replaced = stale.replace(root, loaded, &watched).await;
            let replaced = replaced.context("cannot replace kubelet's credentials");
            has_restarted_kubelet = notice.check(replaced).is_some();
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}

fn reissue_kubeconfig(root: &Root, loaded: &Loaded) -> Result<()> {
    match loaded.keys().filter(|_| loaded.trust.is_some()) {
        Some(keys) => admin_kubeconfig::reissue(&root.follow(ADMIN_KUBECONFIG.path)?, &keys),
        None => Ok(()),
    }
}
