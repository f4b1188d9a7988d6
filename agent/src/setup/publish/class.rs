//! The class of a change, as far as two configs show it. No I/O.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::config::class::Class;
use crate::config::versions::Program;
use crate::config::{NodeConfig, abandonment};
use crate::model::agent;
use crate::types::Arch;

/// What a joined node only saves.
const SAVED_ONLY: [&str; 4] = [
    "cluster.token",
    "controlPlane.tokens",
    "controlPlane.rollout",
    "node.pool",
];
/// What etcd or a control-plane pod is started with.
const RESTARTING: [&str; 18] = [
    "cluster.domain",
    "cluster.externalCloudProvider",
    "cluster.imageRepository",
    "cluster.podCidrs",
    "cluster.serviceCidrs",
    "controlPlane",
    "controlPlane.admission",
    "controlPlane.apiCertificates",
    "controlPlane.apiServer",
    "controlPlane.audit",
    "controlPlane.controllerManager",
    "controlPlane.oidc",
    "controlPlane.scheduler",
    "etcd.config",
    "etcd.dataDir",
    "etcd.external",
    "etcd.quotaMiB",
    "hardening",
];

/// The class, and the reasons for it.
pub fn of(current: Option<&NodeConfig>, next: &NodeConfig) -> (Class, Vec<String>) {
    let Some(current) = current else {
        let reason = "no valid config is published to compare it with";
        return (Class::Staged, vec![reason.into()]);
    };
    let (saved, applied): (Vec<_>, Vec<_>) = (changed_keys(current, next).into_iter())
        .partition(|key| SAVED_ONLY.contains(&key.as_str()));
    let describe =
        |keys: &[String]| Vec::from_iter(keys.iter().map(|it| format!("it changes `{it}`")));
    let classes = [
        (Class::Refused, abandonments(current, next)),
        (Class::Disruptive, disruptions(current, next, &applied)),
        (Class::Staged, describe(&applied)),
    ];
    let worst = classes.into_iter().find(|(_, reasons)| !reasons.is_empty());
    worst.unwrap_or_else(|| (Class::None, describe(&saved)))
}

/// Why control-plane nodes would refuse `next`, while workers would take it.
pub fn minor_downgrade(current: &NodeConfig, next: &NodeConfig) -> Option<String> {
    let (from, to) = (
        current.version(Program::Kubelet)?,
        next.version(Program::Kubelet)?,
    );
    (reaches_control_plane(next) && to.series() < from.series()).then(|| {
        format!("a control plane that has run Kubernetes {from} does not go back to {to}, although its workers would")
    })
}

/// Sections, or their keys if both configs have the section. Values are left out, as they may be secret.
fn changed_keys(current: &NodeConfig, next: &NodeConfig) -> Vec<String> {
    let differing = |a: &Value, b: &Value| {
        let keys = [a, b]
            .into_iter()
            .flat_map(Value::as_object)
            .flat_map(|it| it.keys());
        BTreeSet::from_iter(keys.filter(|key| a[*key] != b[*key]).cloned())
    };
    let (current, next, mut keys) = (json!(current), json!(next), Vec::new());
    for section in differing(&current, &next) {
        match (&current[&section], &next[&section]) {
            (a @ Value::Object(_), b @ Value::Object(_)) => {
                keys.extend(differing(a, b).iter().map(|key| format!("{section}.{key}")))
            }
            _ => keys.push(section),
        }
    }
    keys
}

/// The rest of a control-plane node's config may be in its own files.
fn reaches_control_plane(config: &NodeConfig) -> bool {
    config.control_plane.is_some()
        || config.etcd != Default::default()
        || config.version(Program::Etcd).is_some()
}

fn abandonments(current: &NodeConfig, next: &NodeConfig) -> Vec<String> {
    let is_left_to_nodes = [current, next]
        .iter()
        .any(|config| config.control_plane.is_none() && reaches_control_plane(config));
    let [current, next] = [current, next].map(|config| {
        let mut config = config.clone();
        if is_left_to_nodes {
            config.control_plane.get_or_insert_default();
        }
        config
    });
    let phrases = abandonment::between(&current, &next);
    Vec::from_iter(phrases.iter().map(|phrase| format!("it {phrase}")))
}

fn disruptions(current: &NodeConfig, next: &NodeConfig, keys: &[String]) -> Vec<String> {
    let mut replaced = Vec::new();
    for program in [Program::Kubelet, Program::Containerd, Program::Etcd] {
        let binary = |config: &NodeConfig| match config.binary(program) {
            Some(path) => json!([path, config.version(program)]),
            None => content(config, program.asset()),
        };
        replaced.extend((binary(current) != binary(next)).then_some(program.asset()));
    }
    let replaces_agent = next.assets.iter().any(|asset| {
        (asset.install.iter()).any(|file| agent::is_binary_path(&file.path))
            && content(current, &asset.name) != content(next, &asset.name)
    });
    replaced.extend(replaces_agent.then_some("nodeboot"));

    let restarts = reaches_control_plane(current) || reaches_control_plane(next);
    let restarting = (keys.iter())
        .filter(|key| restarts && RESTARTING.contains(&key.as_str()))
        .map(|key| format!("it changes `{key}`, which restarts a part of the control plane"));
    let replaced = replaced
        .iter()
        .map(|name| format!("it replaces the binary of {name}"));
    replaced.chain(restarting).collect()
}

/// What the asset puts where, whichever mirrors it comes from.
fn content(config: &NodeConfig, name: &str) -> Value {
    json!(config.asset(name).map(|asset| {
        let hashes = [Arch::Amd64, Arch::Arm64].map(|arch| {
            let sha256 = asset.sha256.as_ref().and_then(|it| it.get(arch));
            json!([sha256, asset.sha512.as_ref().and_then(|it| it.get(arch))])
        });
        json!([hashes, asset.install, asset.extract])
    }))
}

#[test]
fn every_listed_key_is_one_of_the_config() {
    let control_plane = Some(Default::default());
    let config = json!(NodeConfig {
        control_plane,
        ..NodeConfig::default()
    });
    for key in SAVED_ONLY.into_iter().chain(RESTARTING) {
        let pointer = format!("/{}", key.replace('.', "/"));
        assert!(config.pointer(&pointer).is_some(), "{key}");
    }
}

#[test]
fn only_a_control_planes_minor_release_may_not_go_back() {
    let config = |version: &str, etcd: &str| -> NodeConfig {
        let versions = json!({"kubernetes": version, "etcd": etcd});
        serde_json::from_value(
            json!({"apiVersion": "nodeboot/v1", "kind": "NodeConfig", "versions": versions}),
        )
        .unwrap()
    };
    let goes_back =
        |to, etcd| minor_downgrade(&config("1.34.3", etcd), &config(to, etcd)).is_some();
    assert!(goes_back("1.33.9", "3.5.16"));
    assert!(!goes_back("1.34.1", "3.5.16") && !goes_back("1.33.9", "none"));
}
