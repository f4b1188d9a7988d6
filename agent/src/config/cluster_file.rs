//! `kind: Cluster`: a cluster's hosts, and the config that they get.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::control_plane::{ControlPlane, MemberName};
use super::layer::{LONGEST_NAME, Layer};
use super::node::{LabelValue, is_placeholder_name};
use super::{ApiVersion, Findings, NodeConfig, Step, at};
use crate::types::{DnsName, checked_text, expect, made_of};

/// A whole cluster, for `nodeboot cluster`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ClusterFile {
    api_version: ApiVersion,
    kind: ClusterKind,
    pub hosts: Vec<Host>,
    #[serde(default)]
    config: Configs,
}

#[derive(Serialize, Deserialize, JsonSchema)]
enum ClusterKind {
    Cluster,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ClusterHost")]
pub struct Host {
    /// The name of its Node.
    pub name: DnsName,
    pub ssh: Destination,
    #[serde(default)]
    pub role: HostRole,
    /// A worker's pool.
    pub pool: Option<LabelValue>,
    /// For this host alone.
    config: Option<Box<NodeConfig>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HostRole {
    ControlPlane,
    #[default]
    Worker,
}

/// A host merges those that are for it in this order, and then its own.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Configs {
    all: Option<Box<NodeConfig>>,
    control_plane: Option<Box<NodeConfig>>,
    workers: Option<Box<NodeConfig>>,
    pools: BTreeMap<LabelValue, Option<Box<NodeConfig>>>,
}

checked_text!(
    /// As for `ssh`: `[USER@]HOST`, `ssh://[USER@]HOST[:PORT]`, or an alias from ssh's config.
    Destination,
    |text| {
        let has_bare_port = text.matches(':').count() == 1 && !text.starts_with("ssh://");
        expect(
            made_of(text, "._-@:/[]%+", 512) && !text.starts_with('-') && !has_bare_port,
            text,
            "an SSH destination: write USER@HOST or ssh://USER@HOST:PORT, and put options in ssh's config",
        )
    }
);

/// One NodeConfig in the file.
pub struct Section<'a> {
    pub layer: Layer,
    pub path: Vec<Step>,
    config: &'a NodeConfig,
}

impl Host {
    pub fn is_control_plane(&self) -> bool {
        self.role == HostRole::ControlPlane
    }

    /// `None` for an empty name too, which is no pool.
    pub fn pool(&self) -> Option<&LabelValue> {
        self.pool.as_ref().filter(|name| !name.is_empty())
    }

    pub fn layers(&self) -> Vec<Layer> {
        match self.role {
            HostRole::ControlPlane => Layer::of_control_plane(Some(&self.name)),
            HostRole::Worker => Layer::of_worker(self.pool(), Some(&self.name)),
        }
    }

    /// The first of `node.addresses` in its own config.
    pub fn given_address(&self) -> Option<std::net::IpAddr> {
        self.config.as_ref()?.node.addresses.first().copied()
    }
}

impl ClusterFile {
    pub fn host(&self, name: &str) -> Option<&Host> {
        self.hosts.iter().find(|host| *host.name == *name)
    }

    pub fn control_plane(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().filter(|host| host.is_control_plane())
    }

    pub fn sections(&self) -> Vec<Section<'_>> {
        let configs = &self.config;
        let shared = [
            (Layer::All, at!["config", "all"], &configs.all),
            (
                Layer::ControlPlane,
                at!["config", "controlPlane"],
                &configs.control_plane,
            ),
            (Layer::Workers, at!["config", "workers"], &configs.workers),
        ];
        let pools = (configs.pools.iter()).map(|(name, config)| {
            (
                Layer::Pool(name.clone()),
                at!["config", "pools", &**name],
                config,
            )
        });
        let hosts = self.hosts.iter().enumerate().map(|(index, host)| {
            let layer = match host.role {
                HostRole::ControlPlane => Layer::ControlPlaneNode(host.name.clone()),
                HostRole::Worker => Layer::Worker(host.name.clone()),
            };
            (layer, at!["hosts", index, "config"], &host.config)
        });
        let all = shared.into_iter().chain(pools).chain(hosts);
        Vec::from_iter(all.filter_map(|(layer, path, config)| {
            let config = config.as_deref()?;
            Some(Section {
                layer,
                path,
                config,
            })
        }))
    }

    pub fn check(&self, findings: &mut Findings) {
        if self.control_plane().next().is_none() {
            findings.add(at!["hosts"], "none has `role: control-plane`");
        }
        let (mut destinations, mut members) = (BTreeSet::new(), BTreeSet::new());
        for (index, host) in self.hosts.iter().enumerate() {
            let mut add = |key, message: &str| findings.add(at!["hosts", index, key], message);
            if host.name.len() > LONGEST_NAME {
                add(
                    "name",
                    "Kubernetes needs it as a label, so use at most 63 characters",
                );
            } else if is_placeholder_name(&host.name) {
                add(
                    "name",
                    "any machine may have this name; give the node one of its own",
                );
            }
            if !destinations.insert(&host.ssh) {
                add("ssh", "an earlier host has the same destination");
            }
            if host.is_control_plane() {
                match MemberName::of_node(&host.name).map(|member| members.insert(member)) {
                    Ok(true) => {}
                    Ok(false) => add(
                        "name",
                        "control-plane hosts' names must differ before the first dot",
                    ),
                    Err(cause) => add("name", &cause),
                }
                if host.pool.is_some() {
                    add("pool", "only a worker is in a pool");
                }
            }
        }
        for name in self.config.pools.keys() {
            let path = at!["config", "pools", &**name];
            if name.is_empty() {
                findings.add(
                    path,
                    "a pool needs a name; use `config.workers` for all workers",
                );
            } else if self.hosts.iter().all(|host| host.pool() != Some(name)) {
                findings.warn(path, "no host is in this pool");
            }
        }
        self.sections().iter().for_each(|it| it.check(findings));
    }
}

impl Section<'_> {
    fn check(&self, findings: &mut Findings) {
        const OWN: &str =
            "nodeboot sets this itself in a cluster from a cluster file; leave it out";
        const SHARED: &str = "workers would get this too; move it to `config.controlPlane`";
        let NodeConfig {
            node,
            cluster,
            etcd,
            ..
        } = self.config;
        let plane = self.config.control_plane.clone().unwrap_or_default();
        let (for_workers, for_many) = (self.layer.reaches_workers(), !self.layer.is_of_one_node());
        let rules = [
            (
                "node.name",
                node.name.is_some(),
                "a host's `name` sets this",
            ),
            (
                "node.pool",
                node.pool.is_some(),
                "a host's `pool` sets this",
            ),
            (
                "node.addresses",
                for_many && !node.addresses.is_empty(),
                "move this to one host's `config`",
            ),
            (
                "network.bridge.podCidrs",
                for_many && self.config.network.bridge_ranges().next().is_some(),
                "move this to one host's `config`",
            ),
            ("cluster.token", cluster.token.is_some(), OWN),
            ("cluster.identity", cluster.identity, OWN),
            ("cluster.ca", cluster.ca != Default::default(), OWN),
            ("controlPlane.member", plane.member.is_some(), OWN),
            ("controlPlane.members", !plane.members.is_empty(), OWN),
            (
                "controlPlane.secrets",
                plane.secrets != ControlPlane::default().secrets,
                OWN,
            ),
            ("etcd.bootstrapUntil", etcd.bootstrap_until.is_some(), OWN),
            (
                "etcd.volume",
                etcd.volume.is_some(),
                "this needs a cluster from `nodeboot init`",
            ),
            (
                "controlPlane",
                for_workers && self.config.control_plane.is_some(),
                SHARED,
            ),
            ("etcd", for_workers && *etcd != Default::default(), SHARED),
            (
                "discovery.dns",
                for_workers && self.config.discovery.writes_outside_dns(),
                SHARED,
            ),
        ];
        for (key, _, message) in rules.into_iter().filter(|(_, is_broken, _)| *is_broken) {
            let path = self
                .path
                .iter()
                .cloned()
                .chain(key.split('.').map(Step::from));
            findings.add(path.collect(), message);
        }
    }
}
