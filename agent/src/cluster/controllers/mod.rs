//! The controllers that a control-plane node runs against its own API server.

mod addons;
pub mod admins;
mod csr_verdict;
mod dns_spread;
mod join_csrs;
pub mod node_names;
mod overlay_peers;
mod serving_csr_rules;
mod serving_csrs;

use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result};
use serde_json::json;

use super::election::Election;
use super::rollout::coordinator::{self, Place};
use super::rollout::decision::Settings;
use super::{OwnAddresses, RESYNC, RETRY};
use crate::clients::kubernetes::{CREDENTIAL_LIFETIME, Kubernetes, Object, node_path};
use crate::config::control_plane::ControlPlane;
use crate::config::saved::Loaded;
use crate::facts::Facts;
use crate::logging::notice::Notice;
use crate::model::addons::coordinator::CONTROL_PLANE_LEASE;
use crate::model::control_plane::{self, ROLE};
use crate::model::kubelet;
use crate::net::Deadline;
use crate::node::{Machine, facts};
use crate::pki::Authority;

pub async fn run(
    machine: &Machine,
    loaded: &Loaded,
    authority: &str,
    own: &OwnAddresses,
    halts: &AtomicU64,
) {
    let Some(plane) = &loaded.config.control_plane else {
        return;
    };
    let mut notice = Notice::default();
    let election = Election::new(CONTROL_PLANE_LEASE, plane.member());
    loop {
        let Some((api, facts)) = notice.check(connect(machine, loaded, authority, plane).await)
        else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        let own_name = kubelet::node_name(&loaded.config, &facts).unwrap_or_default();
        let reserved = plane.members().into_iter();
        let reserved = Vec::from_iter(reserved.chain(own_name.iter().map(|name| name.to_string())));
        let settings = Settings {
            rollout: &plane.rollout,
            members: plane.members.len(),
            poll_interval: loaded.config.daemon.poll_interval.0,
            leader: own_name.as_deref().unwrap_or_default(),
        };
        let controllers = async {
            wait_until_ready(&api).await;
            tokio::join!(
                election.run(&api),
                addons::run(&machine.root, loaded, authority, &facts, &api, &election),
                coordinator::run(Place::ControlPlane, settings, &api, &election, halts),
                serving_csrs::run(&machine.root, &loaded.config, own, &api),
                join_csrs::run(&reserved, &api, &election),
                dns_spread::run(&loaded.config, &api, &election),
                overlay_peers::run(&loaded.config, &api, &election),
                keep_label(own_name.as_deref(), &api)
            )
        };
        // Each controller can be cancelled at any point, and restarts with a new certificate.
        drop(tokio::time::timeout(CREDENTIAL_LIFETIME / 6, controllers).await);
    }
}

async fn connect(
    machine: &Machine,
    loaded: &Loaded,
    certificate: &str,
    plane: &ControlPlane,
) -> Result<(Kubernetes, Facts)> {
    let key = plane.secret("ca.key", &loaded.secrets).unwrap_or_default();
    let authority = Authority::load(certificate, &key)?;
    let name = format!("nodeboot:{}", plane.member());
    let api = Kubernetes::as_admin(&control_plane::local_url(), &name, certificate, &authority)?;
    Ok((api, facts::gather(machine, loaded, Deadline::NEVER).await?))
}

/// The system's namespaces and roles exist once `kube-public` does.
async fn wait_until_ready(api: &Kubernetes) {
    let mut notice = Notice::default();
    let path = ["api", "v1", "namespaces", "kube-public"];
    while !matches!(api.get::<Object>(&path).await, Ok(Some(_))) {
        notice.say(log::Level::Info, "waiting for this node's API server");
        tokio::time::sleep(RETRY / 2).await;
    }
}

async fn keep_label(node: Option<&str>, api: &Kubernetes) {
    let mut notice = Notice::default();
    loop {
        let labelled = label(node, api).await.context("labelling this Node");
        let is_labelled = notice.check(labelled) == Some(true);
        tokio::time::sleep(if is_labelled { RESYNC } else { RETRY }).await;
    }
}

/// Returns `false` until kubelet has registered the Node.
async fn label(name: Option<&str>, api: &Kubernetes) -> Result<bool> {
    let name = name.context("the node has no name")?;
    let Some(node) = api.node(name).await? else {
        return Ok(false);
    };
    if !node.is_control_plane() {
        let patch = json!({"metadata": {"labels": {ROLE: ""}}});
        api.merge(&node_path(name), &patch).await?;
    }
    Ok(true)
}
