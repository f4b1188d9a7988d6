//! Keeping a node's name when its host name changes, as DHCP may have it at any boot.

use super::Agent;
use super::drift::Applied;
use crate::config::NodeConfig;
use crate::facts::Facts;
use crate::host::{self, Root, kubelet_credential};
use crate::model::kubelet::node_name;

/// Stands for this machine, and for no copy of its disk.
pub fn machine(root: &Root) -> String {
    let id = root.text("/etc/machine-id").unwrap_or_default();
    let uuid = host::facts::dmi(root).uuid.to_lowercase();
    format!("{uuid}/{}", id.trim())
}

impl Agent {
    /// Has the name in kubelet's credential stand for the host name: under any other, the API
    /// server would refuse that kubelet.
    pub(super) fn keep_name(&self, config: &NodeConfig, facts: &mut Facts) {
        let follows_host = config.node.name.is_none() && self.session.home.is_none();
        if !follows_host || !config.runs_kubelet() {
            return;
        }
        let Some(joined) = kubelet_credential::node_name(&self.root) else {
            return;
        };
        let names_it = |facts: &Facts| {
            node_name(config, facts).is_ok_and(|name| name.is_some_and(|name| *name == joined))
        };
        if names_it(facts) {
            return;
        }
        let last = Applied::read(&self.root);
        if last.machine == machine(&self.root) && last.facts().is_some_and(|last| names_it(&last)) {
            log::debug!("the host name has changed, and the node stays {joined}");
            facts.hostname = Some(joined);
        }
    }
}
