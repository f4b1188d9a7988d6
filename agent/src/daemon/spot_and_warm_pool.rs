//! What the cloud does with the instance: it leaves or enters a warm pool, or is taken back.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use reqwest::StatusCode;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::node_reporter::INTERRUPTED;
use super::rendered::LastRendered;
use super::shared_status::SharedStatus;
use super::status::Reason;
use crate::clients::kubernetes::unless;
use crate::cloud::{self, aws};
use crate::cluster::rollout::drain;
use crate::config::defaults::Defaults;
use crate::host::Root;
use crate::logging::notice::Notice;
use crate::net::retry::Fault;
use crate::node::{Machine, api_access};
use crate::types::{Cloud, Instance};

/// A spot interruption notice may come only 30 s ahead.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The part of the notice period in which kubelet kills the remaining pods and reports it.
const MARGIN: Duration = Duration::from_secs(5);
/// How long pods get to end when the instance returns to a warm pool, which sets no limit itself.
const RETURN_GRACE: Duration = Duration::from_secs(120);

pub async fn run(
    machine: &Machine,
    defaults: Defaults,
    status: &SharedStatus,
    rendered: &LastRendered,
    converge: &Notify,
) {
    // The first rendering asks the cloud about the instance.
    rendered.watched().await;
    let instance = machine.instance.known().await.filter(|_| defaults.cloud);
    status.update(|status| status.standby = instance.as_ref().is_some_and(|i| i.standby));
    let Some(instance) = instance else { return };
    let warm_pool = async {
        if instance.provider == Cloud::Aws {
            follow_warm_pool(machine, status, rendered, converge, instance.standby).await;
        }
    };
    let interruptions = async {
        if instance.spot {
            loop {
                await_interruption(machine, status, rendered, &instance).await;
            }
        }
    };
    tokio::join!(warm_pool, interruptions);
}

/// Auto Scaling may name the state only after the node has joined, and may take the instance back
/// into its pool at a scale-in.
async fn follow_warm_pool(
    machine: &Machine,
    status: &SharedStatus,
    rendered: &LastRendered,
    converge: &Notify,
    mut is_standby: bool,
) {
    let mut notice = Notice::default();
    if is_standby {
        log::info!("waiting for the instance to leave its warm pool");
    }
    loop {
        let asked = aws::is_warmed(&machine.session).await;
        let asked = asked.map_err(Fault::into_cause);
        let is_warmed = notice.check(asked.context("cannot ask for the lifecycle state"));
        if is_warmed.is_some_and(|now| now.unwrap_or_default() != is_standby) {
            is_standby = !is_standby;
            status.update(|status| status.standby = is_standby);
            if is_standby {
                enter_warm_pool(&machine.root, status, rendered).await;
            } else {
                let message = "the instance has left its warm pool";
                status.announce(Reason::EnteredService, message.into());
            }
            // The next run starts or stops kubelet.
            machine.instance.forget().await;
            converge.notify_one();
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn enter_warm_pool(root: &Root, status: &SharedStatus, rendered: &LastRendered) {
    let message = "the instance goes into its warm pool; ending its pods";
    status.announce(Reason::Interrupted, message.into());
    let (mut notice, end) = (Notice::default(), Instant::now() + RETURN_GRACE);
    while Instant::now() < end + MARGIN {
        let ended = end_pods(root, rendered, end).await;
        if notice.check(ended.context("cannot end the pods")) == Some(true) {
            return;
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns when a notice has been withdrawn, as after hibernation.
async fn await_interruption(
    machine: &Machine,
    status: &SharedStatus,
    rendered: &LastRendered,
    instance: &Instance,
) {
    let (mut notice, mut end, mut is_empty) = (Notice::default(), None, false);
    loop {
        match notice.check(cloud::interruption(instance.provider, &machine.session).await) {
            Some(Some(left)) if end.is_none() => {
                end = Some(Instant::now() + left - MARGIN);
                status.update(|status| status.interrupted = true);
                let message =
                    format!("the cloud takes the machine back within {left:?}; ending its pods");
                status.announce(Reason::Interrupted, message);
            }
            Some(None) if end.is_some() => {
                return status.update(|status| status.interrupted = false);
            }
            _ => {}
        }
        if let Some(end) = end.filter(|_| !is_empty) {
            let ended = end_pods(&machine.root, rendered, end).await;
            is_empty = notice.check(ended.context("cannot end the pods")) == Some(true);
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Deletes and does not evict, since no PodDisruptionBudget can keep the machine. Says whether
/// all pods are gone.
async fn end_pods(root: &Root, rendered: &LastRendered, end: Instant) -> Result<bool> {
    let watched = rendered.watched().await;
    let (api, name) = api_access::connect(root, &watched)?;
    let path = ["api", "v1", "nodes", &name];
    if (api.node(&name).await?).is_some_and(|node| !node.spec.unschedulable) {
        let patch = json!({"metadata": {"annotations": {INTERRUPTED: ""}}, "spec": {"unschedulable": true}});
        api.merge(&path, &patch).await?;
    }
    let pods = drain::pods_on(&api, &name).await?;
    for pod in pods.iter().filter(|pod| !pod.is_ending) {
        // Zero would mean deleting it by force, without waiting for it to end.
        let left = end.saturating_duration_since(Instant::now()).as_secs();
        let options = json!({"gracePeriodSeconds": left.min(pod.grace_seconds).max(1)});
        let deleted = api.delete_with(&pod.path(), &options).await;
        unless(&[StatusCode::NOT_FOUND], deleted)?;
    }
    Ok(pods.is_empty())
}
