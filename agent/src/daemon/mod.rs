//! `nodeboot daemon`: independent loops, each of which observes, decides and acts. They save
//! facts and ask for a converge, and write no file of the node themselves.
//!
//! Every step can be cut short at any point, so the daemon needs no orderly shutdown.

pub mod balancer;
mod cluster;
mod converge;
mod discovery;
mod dns;
mod enrolment;
pub mod etcd;
mod hints;
mod listener;
mod node;
mod notice;
mod presence;

use anyhow::Result;
use sd_notify::NotifyState;
use tokio::sync::{Notify, watch};

pub use enrolment::enrol;
pub use node::Node;

use crate::pki::pin;

/// Returns only when it cannot run at all.
pub async fn run(node: &Node) -> Result<()> {
    let (bell, cleared) = (Notify::new(), watch::Sender::new(node.site.is_none()));
    let etcd = async {
        if let Some(site) = &node.site {
            etcd::run(site, &bell, &cleared).await;
        }
    };
    let endless = async {
        tokio::join!(
            converge::run(node, &bell),
            etcd,
            cluster::run(node),
            hints::run(node),
            supervise(node, &cleared)
        );
        Ok(())
    };
    let owner = pin::of_pem(&node.authority)?;
    let dns = dns::run(
        node.discovery.clone(),
        owner,
        &node.loaded.secrets,
        &node.sources,
    );
    tokio::try_join!(presence::run(node, &bell), dns, endless).map(drop)
}

/// Tells systemd when etcd may start, and then feeds the watchdog. The loops share this task, so
/// one that blocks starves the watchdog too.
async fn supervise(node: &Node, cleared: &watch::Sender<bool>) {
    let (limit, mut cleared) = (node.loaded.config.etcd.startup_wait.0, cleared.subscribe());
    if tokio::time::timeout(limit, cleared.wait_for(|cleared| *cleared))
        .await
        .is_err()
    {
        log::warn!(
            "not every member answered within etcd.startupWait; etcd starts on the data that it has"
        );
    }
    _ = sd_notify::notify(&[NotifyState::Ready]);
    while let Some(period) = sd_notify::watchdog_enabled() {
        tokio::time::sleep(period / 3).await;
        _ = sd_notify::notify(&[NotifyState::Watchdog]);
    }
}
