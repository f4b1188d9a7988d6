//! `NodeConfig`: its types, parsing, merging, validation and schema. No I/O.

pub mod abandonment;
pub mod assets;
pub mod certificate_files;
pub mod class;
pub mod cluster;
pub mod cluster_file;
pub mod components;
pub mod containerd;
pub mod control_plane;
pub mod daemon;
pub mod defaults;
pub mod discovery;
pub mod disks;
pub mod etcd;
mod exposure;
pub mod files;
pub mod hardening;
pub mod hooks;
pub mod identities;
pub mod kernel;
pub mod kubelet;
pub mod layer;
pub mod network;
pub mod node;
pub mod os;
pub mod pod;
mod problems;
pub mod profile;
pub mod proxy;
mod reading;
pub mod rollout;
pub mod runtimes;
pub mod saved;
pub mod schema;
pub mod shape;
pub mod skew;
pub mod sparse;
pub mod tuning;
pub mod units;
pub mod users;
pub mod versions;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use exposure::exposure;
pub(crate) use problems::at;
pub use problems::{Findings, Problem, Problems, Step};
pub use reading::{Document, Origins, SIZE_LIMIT, TotalSize, read, stream, yaml};

use crate::types::{AbsolutePath, HttpUrl, Name, Reference, Secret, Version};

use assets::ImageName;
use daemon::Permission;
use versions::Program;

pub const RESOURCE_LIMIT: usize = 100_000;

/// The whole configuration of one node. Every section is optional.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct NodeConfig {
    pub api_version: Option<ApiVersion>,
    pub kind: Option<Kind>,
    pub versions: versions::Versions,
    pub cluster: cluster::Cluster,
    pub node: node::Node,
    pub network: network::Network,
    pub containerd: containerd::Containerd,
    pub kubelet: kubelet::Kubelet,
    /// Makes the node a control-plane node.
    pub control_plane: Option<control_plane::ControlPlane>,
    pub etcd: etcd::Etcd,
    pub discovery: discovery::Discovery,
    /// Files and archives to download.
    pub assets: Vec<assets::Asset>,
    /// Container images to load from archives, or to pull by digest.
    pub images: Vec<assets::Image>,
    /// Packages by name, or `.deb` or `.rpm` files by hash.
    pub packages: Vec<assets::Package>,
    pub downloads: assets::Downloads,
    pub files: Vec<files::File>,
    pub units: Vec<units::Unit>,
    /// Kernel modules, loaded now and at every boot.
    pub modules: Vec<Name>,
    pub sysctls: BTreeMap<kernel::SysctlKey, kernel::Sysctl>,
    pub proxy: proxy::Proxy,
    pub updates: node::Updates,
    pub os: os::Os,
    pub users: Vec<users::User>,
    pub disks: Vec<disks::Disk>,
    pub runtimes: runtimes::Runtimes,
    pub tuning: tuning::Tuning,
    pub hooks: Vec<hooks::Hook>,
    pub daemon: daemon::Daemon,
    /// `cis` adds those settings of the CIS Kubernetes Benchmark that can break a workload.
    pub hardening: hardening::Hardening,
    pub defaults: defaults::Defaults,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ApiVersion {
    #[serde(rename = "nodeboot/v1")]
    V1,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Kind {
    NodeConfig,
}

impl NodeConfig {
    /// Merges `documents` in order and checks the result.
    pub fn parse(documents: Vec<Document>) -> Result<(Self, Origins), Problems> {
        read(documents, Self::check)
    }

    fn check(&self, findings: &mut Findings) {
        if self.api_version.is_none() {
            let message = "missing; write `apiVersion: nodeboot/v1`";
            findings.add(at!["apiVersion"], message);
        }
        if self.kind.is_none() {
            findings.add(at!["kind"], "missing; write `kind: NodeConfig`");
        }
        self.versions.check(findings);
        versions::check_etcd(self.version(Program::Etcd), findings);
        self.cluster.check(findings);
        if self.cluster.identity
            && (self.cluster.token.is_some()
                || self.control_plane.is_some()
                || !self.discovery.has_seeds())
        {
            let message = "is for a worker that has `discovery` and no `token`";
            findings.add(at!["cluster", "identity"], message);
        }
        if let Some(plane) = &self.control_plane {
            plane.check(&self.cluster, findings);
        }
        self.etcd.check(self, findings);
        self.discovery.check(self, findings);
        self.daemon.check(self, findings);
        self.node.check(findings);
        self.network.check(self, findings);
        self.containerd.check(findings);
        self.downloads.check(findings);
        assets::check(self, findings);
        files::check(&self.files, findings);
        units::check(&self.units, findings);
        self.kubelet.check(findings);
        self.os.check(findings);
        self.runtimes.check(findings);
        users::check(&self.users, findings);
        disks::check(&self.disks, findings);
        tuning::check(self, findings);
        hooks::check(self, findings);
    }

    /// Whether the node gets kubelet's config and unit.
    pub fn runs_kubelet(&self) -> bool {
        self.cluster != Default::default() || self.kubelet != Default::default()
    }

    /// Whether the node gets containerd's config and unit.
    pub fn runs_containerd(&self) -> bool {
        self.runs_kubelet()
            || self.containerd != Default::default()
            || self.runtimes != Default::default()
            || !self.images.is_empty()
            || self.hooks.iter().any(|hook| hook.container.is_some())
    }

    /// Whether the node belongs to a cluster whose control plane nodeboot runs.
    pub fn uses_discovery(&self) -> bool {
        self.control_plane.is_some() || self.discovery.has_seeds()
    }

    /// Whether the node gets `nodeboot daemon` as a service.
    pub fn has_daemon(&self) -> bool {
        self.uses_discovery() || self.daemon.enabled.unwrap_or(self.runs_kubelet())
    }

    pub fn permission(&self, has_coordinator: bool) -> Permission {
        (self.daemon.disruptive).unwrap_or(match has_coordinator {
            true => Permission::Slot,
            false => Permission::Operator,
        })
    }

    /// The API server that must say where pods' DNS is, since the config does not.
    pub fn source_of_dns(&self) -> Option<&HttpUrl> {
        let is_given = !self.cluster.dns.is_empty() || self.kubelet.sets_cluster_dns();
        let must_ask = !is_given && !self.uses_discovery();
        self.cluster.endpoint.as_ref().filter(|_| must_ask)
    }

    pub fn is_hardened(&self) -> bool {
        self.hardening == hardening::Hardening::Cis
    }

    pub fn runs_etcd(&self) -> bool {
        self.control_plane.is_some() && self.etcd.external.is_none()
    }

    /// Whether max pods are left to the instance's type.
    pub fn needs_pod_capacity(&self) -> bool {
        let is_given = self.kubelet.config.contains_key("maxPods")
            || self.kubelet.flags.keys().any(|flag| **flag == *"max-pods");
        self.network.aws_vpc.is_some() && self.runs_kubelet() && !is_given
    }

    pub fn asset(&self, name: &str) -> Option<&assets::Asset> {
        self.assets.iter().find(|asset| *asset.name == *name)
    }

    pub fn image(&self, name: &ImageName) -> Option<&assets::Image> {
        let name = name.normalized();
        self.images.iter().find(|it| it.name.normalized() == name)
    }

    /// The image of one of Kubernetes's programs: the operator's, or the one in kubelet's version.
    pub fn kubernetes_image(&self, name: &str, given: Option<&ImageName>) -> Option<String> {
        let default = || Some(self.cluster.image(name, self.version(Program::Kubelet)?));
        given.map(ToString::to_string).or_else(default)
    }

    /// A program that the config says is on the machine already.
    pub fn binary(&self, program: Program) -> Option<&AbsolutePath> {
        match program {
            Program::Kubelet => self.kubelet.binary.as_ref(),
            Program::Containerd => self.containerd.binary.as_ref(),
            _ => None,
        }
    }

    /// The version of `program` that the node gets, if the config tells.
    pub fn version(&self, program: Program) -> Option<&Version> {
        let locked = self.asset(program.asset()).and_then(|a| a.version.as_ref());
        locked.or(self.versions.version(program))
    }

    /// Every value that may be a reference.
    fn secrets(&self) -> impl Iterator<Item = &Secret> {
        let files = self.files.iter().filter_map(|file| file.content.as_ref());
        files
            .chain(&self.cluster.token)
            .chain(&self.cluster.ca.certificate)
            .chain(&self.downloads.ca_certificates)
            .chain(self.proxy.secrets())
            .chain(&self.os.ca_certificates)
            .chain(self.users.iter().flat_map(|user| &user.ssh_keys))
            .chain(self.containerd.secrets())
            .chain(self.hooks.iter().flat_map(|hook| hook.environment.values()))
            .chain(self.kubelet.secrets())
            .chain(self.control_plane.iter().flat_map(|plane| plane.secrets()))
            .chain(self.etcd.secrets())
            .chain(self.discovery.secrets())
    }

    /// What must be read before the node can be rendered.
    pub fn references(&self) -> Vec<Reference> {
        let references = self.secrets().filter_map(Secret::reference);
        let keys = self.control_plane.iter().flat_map(|it| it.references());
        references.cloned().chain(keys).collect()
    }

    /// The values that are secrets whatever they look like.
    pub fn credentials(&self) -> impl Iterator<Item = &Secret> {
        let listed = self.control_plane.iter().flat_map(|plane| &plane.tokens);
        let served = self
            .control_plane
            .iter()
            .flat_map(|it| &it.api_certificates);
        (self.cluster.token.iter())
            .chain(listed.map(|listed| &listed.token))
            .chain(served.map(|pair| &pair.key))
            .chain(self.etcd.external.iter().map(|etcd| &etcd.key))
            .chain(self.containerd.private_values())
            .chain(self.discovery.secrets())
    }

    /// The references to credentials, and to what nodeboot keeps from other users on the node.
    pub fn private_references(&self) -> impl Iterator<Item = &Reference> {
        let files = self.files.iter().filter_map(|file| file.content.as_ref());
        (self.credentials().chain(files))
            .chain(self.hooks.iter().flat_map(|hook| hook.environment.values()))
            .chain(self.kubelet.secrets())
            .filter_map(Secret::reference)
    }

    /// The secrets that are written in the config itself.
    pub fn inline_secrets(&self) -> impl Iterator<Item = &str> {
        let files = self.files.iter().filter(|file| file.sensitive);
        (files.filter_map(|file| file.content.as_ref()))
            .chain(self.credentials())
            .filter_map(Secret::inline)
    }
}
