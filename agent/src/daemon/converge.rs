//! The one loop that changes the node. The others save a fact and ring its bell.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Node;
use super::notice::Notice;
use crate::engine::Options;
use crate::host::hosts_file;
use crate::model::balancer;
use crate::source::Deadline;

const RUN_TIME: Duration = Duration::from_secs(600);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);
const RENEWAL_CHECK: Duration = Duration::from_secs(3600);

/// Converges at the start, at each ring, after a failure, and on a member often enough to renew
/// its certificates.
pub async fn run(node: &Node, bell: &Notify) {
    let plane = node.loaded.config.control_plane.as_ref();
    let routine = plane.map_or(Duration::MAX, |plane| {
        RENEWAL_CHECK.min(plane.certificate_lifetime.0 / 20)
    });
    let (mut notice, mut retry) = (Notice::default(), FIRST_RETRY);
    loop {
        // Early in a boot this would render a node without addresses, and restart its units.
        while node.addresses().is_empty() {
            notice.say(
                log::Level::Info,
                "waiting for the machine to have an address",
            );
            sleep(Duration::from_millis(200)).await;
        }
        let pause = match notice.check(converge(node).await) {
            Some(()) => {
                retry = FIRST_RETRY;
                routine
            }
            None => {
                retry = LAST_RETRY.min(2 * retry);
                retry
            }
        };
        _ = timeout(pause, bell.notified()).await;
    }
}

/// Addresses go first and alone: looking at the whole node can take seconds on a busy machine.
async fn converge(node: &Node) -> Result<()> {
    let only = [hosts_file::PATH, balancer::SETTINGS]
        .map(String::from)
        .into();
    // Whatever fails here fails again below, and must not hold up the rest.
    _ = apply(
        node,
        Options {
            only,
            ..Options::default()
        },
    )
    .await;
    apply(node, Options::default()).await
}

async fn apply(node: &Node, options: Options) -> Result<()> {
    // A task of its own, since the engine blocks on the disk and the other loops must go on.
    let agent = node.agent.clone();
    let report =
        tokio::spawn(async move { agent.converge(options, Deadline::after(RUN_TIME)).await })
            .await??;
    let errors = Vec::from_iter(report.errors.iter().map(ToString::to_string));
    ensure!(errors.is_empty(), "cannot converge: {}", errors.join("; "));
    Ok(())
}
