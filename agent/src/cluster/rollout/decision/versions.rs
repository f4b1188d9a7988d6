//! Kubernetes's rules for the versions that may run side by side.

use crate::clients::kubernetes::Node;
use crate::cluster::rollout::report::Request;
use crate::cluster::rollout::summary::NodeSummary;
use crate::config::skew;
use crate::types::Version;

/// A control plane that nodeboot does not run, and whose Nodes send no reports.
pub struct ForeignControlPlane {
    /// Of the API server that answered.
    server: Version,
    /// By the Node's name.
    kubelets: Vec<(String, Version)>,
}

impl ForeignControlPlane {
    pub fn new(server: Version) -> Self {
        let kubelets = Vec::new();
        Self { server, kubelets }
    }

    /// A silent Node is left out, since a replaced machine leaves one behind.
    pub fn observe(&mut self, node: &Node) {
        let ready = node.status.conditions.get("Ready");
        if node.is_control_plane() && ready.is_some_and(|it| it.status != "Unknown") {
            let version = node.status.node_info.kubelet_version.parse().ok();
            (self.kubelets).extend(version.map(|it| (node.metadata.name.clone(), it)));
        }
    }

    /// Of several API servers, the one that answered may be the only one that is upgraded. Each of
    /// the others is known only to be no older than its kubelet.
    fn check(&self, current: Option<&Version>, wanted: &Version) -> Result<(), String> {
        skew::kubelet(wanted, &self.server)?;
        let is_older = |version: &Version| version.series() < wanted.series();
        match self.kubelets.iter().find(|(_, version)| is_older(version)) {
            Some((name, version)) if self.kubelets.len() > 1 && current.is_none_or(is_older) => {
                Err(format!(
                    "the control-plane node {name} has kubelet {version}, so its API server may be \
                     older than kubelet {wanted}; finish the control plane's upgrade first"
                ))
            }
            _ => Ok(()),
        }
    }
}

/// The versions that run. A control-plane node's kubelet has its API server's version.
pub struct Versions<'a> {
    servers: Vec<&'a Version>,
    foreign: Option<&'a ForeignControlPlane>,
    oldest_kubelet: Option<&'a Version>,
}

impl<'a> Versions<'a> {
    pub fn of(nodes: &'a [NodeSummary], foreign: Option<&'a ForeignControlPlane>) -> Self {
        let alive = || nodes.iter().filter(|node| !node.is_silent());
        Self {
            servers: alive()
                .filter(|node| node.is_control_plane)
                .flat_map(|node| &node.kubelet)
                .collect(),
            foreign,
            oldest_kubelet: alive().flat_map(|node| &node.kubelet).min(),
        }
    }

    pub fn check(&self, node: &NodeSummary, request: &Request) -> Result<(), String> {
        let Some(wanted) = &request.kubernetes else {
            return Ok(());
        };
        if let Some(foreign) = self.foreign {
            foreign.check(node.kubelet.as_ref(), wanted)?;
        }
        if !node.is_control_plane {
            return self
                .servers
                .iter()
                .try_for_each(|server| skew::kubelet(wanted, server));
        }
        let oldest = self.servers.iter().min().filter(|oldest| **oldest < wanted);
        oldest.map_or(Ok(()), |oldest| {
            skew::step("the control plane", oldest, wanted)
        })?;
        self.oldest_kubelet
            .filter(|old| *old < wanted)
            .map_or(Ok(()), |old| skew::kubelet(old, wanted))
    }
}
