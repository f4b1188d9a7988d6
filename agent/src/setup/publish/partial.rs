//! Validating a config that each node may complete with one of its own. No I/O.
//!
//! A config that fails by itself is tried again over a stand-in, which sets only what it leaves
//! unset. What is wrong even then is wrong on every node.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::document::named;
use crate::assets::lock;
use crate::config::daemon::Permission;
use crate::config::saved::Loaded;
use crate::config::versions::{Program, defaults};
use crate::config::{self, Document, NodeConfig, Problems};
use crate::node::{Machine, validation};
use crate::setup::configs::WORKER_TOKEN;
use crate::types::{Cidr, Sha256, Version};

/// How the warning about a partial config begins.
pub const IS_PARTIAL: &str = "the config is partial";
const STAND_IN: &str = "a node's own config";

/// Returns the warnings.
pub fn check(machine: &Machine, files: &[Document]) -> Result<Vec<String>, Problems> {
    let check = |files: Vec<Document>, missing: fn(&NodeConfig) -> Vec<(Program, Version)>| {
        let mut loaded = Loaded::parse(files)?;
        let placeholders = missing(&loaded.config).into_iter().map(lock::placeholder);
        loaded.config.assets.extend(placeholders);
        validation::check(&loaded, machine.overrides.as_ref())
    };
    let alone = match check(files.into(), lock::unlocked) {
        Ok(warnings) => return Ok(warnings),
        Err(problems) => problems,
    };
    let Ok((config, _)) = config::read::<NodeConfig>(files.into(), |_, _| ()) else {
        return Err(alone);
    };
    let mut first_problems = None;
    for kubernetes in releases(&config) {
        let own = named(STAND_IN, &stand_in(&config, &kubernetes).to_string());
        match check([&[own], files].concat(), unsupplied) {
            Ok(mut warnings) => {
                warnings.retain(|warning| !warning.starts_with(STAND_IN));
                let keys = BTreeSet::from_iter(alone.iter().map(|it| format!("`{}`", it.path)));
                warnings.push(format!(
                    "{IS_PARTIAL}, so only a node whose own config completes it accepts \
                     it; see {}",
                    Vec::from_iter(keys).join(", ")
                ));
                return Ok(warnings);
            }
            // The operator has no such file to correct.
            Err(problems)
                if problems
                    .iter()
                    .any(|it| it.file.as_deref() == Some(STAND_IN)) => {}
            Err(problems) => drop(first_problems.get_or_insert(problems)),
        }
    }
    Err(first_problems.unwrap_or(alone))
}

fn unsupplied(config: &NodeConfig) -> Vec<(Program, Version)> {
    let mut wanted = lock::wanted(config);
    wanted.retain(|(program, _)| config.asset(program.asset()).is_none());
    wanted
}

/// The releases of Kubernetes that nodes may run, the newest first, since settings depend on it.
fn releases(config: &NodeConfig) -> Vec<Version> {
    if let Some(version) = config.version(Program::Kubelet) {
        return vec![version.clone()];
    }
    let (major, newest) = defaults::KUBERNETES.series();
    let all = (0..=newest)
        .rev()
        .map(|minor| Version::new(major, minor, 0));
    Vec::from_iter(all.take_while(|it| Program::Kubelet.unsupported(it).is_none()))
}

/// What `init` would give a node of the kind that `config` is for. It lies under `config`.
fn stand_in(config: &NodeConfig, kubernetes: &Version) -> Value {
    let (cluster, dns) = (&config.cluster, &config.discovery.dns);
    let is_control_plane = config.control_plane.is_some()
        || config.etcd != Default::default()
        || config.discovery.writes_outside_dns();
    let needs_discovery = is_control_plane
        || cluster.identity
        || config.network.overlay().is_some()
        || config.discovery != Default::default()
        || config.daemon.disruptive == Some(Permission::Slot) && !config.daemon.coordinated;
    let has_cluster =
        needs_discovery || config.runs_kubelet() || config.tuning != Default::default();

    let mut own = json!({});
    if has_cluster || config.runs_containerd() {
        own["versions"]["kubernetes"] = json!(kubernetes);
    }
    if config.containerd.binary.is_some() && config.version(Program::Containerd).is_none() {
        own["versions"]["containerd"] = json!(defaults::containerd(kubernetes));
    }
    if !has_cluster {
        return own;
    }
    let zone = dns.rfc2136.as_ref().map(|it| &*it.zone);
    own["cluster"]["name"] = json!(zone.unwrap_or("cluster.test"));
    if (needs_discovery || cluster.endpoint.is_none()) && !config.discovery.has_seeds() {
        own["discovery"]["seeds"] = json!(["seed.cluster.test"]);
    }
    if !is_control_plane {
        if !cluster.identity {
            own["cluster"]["token"] = json!({"from": WORKER_TOKEN});
        }
        if cluster.ca == Default::default() {
            own["cluster"]["ca"]["sha256"] = json!(Sha256::of(b""));
        }
        if config.network.overlay().is_some() {
            own["cluster"]["podCidrs"] = json!(["198.19.0.0/16"]);
        }
        return own;
    }

    let plane = config.control_plane.clone().unwrap_or_default();
    let member = Some(plane.member())
        .filter(|it| !it.is_empty())
        .unwrap_or("a");
    own["controlPlane"] = json!({"member": member, "members": [member]});
    if config.etcd.external.is_none() && config.version(Program::Etcd).is_none() {
        own["versions"]["etcd"] = json!(defaults::ETCD);
    }
    // From the ranges that are set aside for benchmarks and examples, so that they overlap no other.
    let like = |ranges: &[Cidr], v4, v6| {
        let family = |range: &Cidr| if range.0.addr().is_ipv4() { v4 } else { v6 };
        json!(Vec::from_iter(ranges.iter().map(family)))
    };
    own["cluster"]["serviceCidrs"] = like(&cluster.pod_cidrs, "198.18.0.0/16", "2001:db8:96::/108");
    if cluster.pod_cidrs.is_empty() {
        let services = cluster.service_cidrs();
        own["cluster"]["podCidrs"] = like(&services, "198.19.0.0/16", "2001:db8:244::/56");
    }
    own
}
