//! Keeping a node's name when its host name changes, as it may at any boot with DHCP.

use super::drift::Applied;
use crate::config::node::is_placeholder_name;
use crate::config::{NodeConfig, Problems};
use crate::facts::Facts;
use crate::host::{self, Root, kubelet_credential};
use crate::model::kubelet::node_name;
use crate::types::{Cloud, DnsName};

/// Identifies this machine. One with a copy of its disk has another ID.
pub fn machine_id(root: &Root) -> String {
    let id = root.text("/etc/machine-id").unwrap_or_default();
    let uuid = host::facts::dmi(root).uuid.to_lowercase();
    format!("{uuid}/{}", id.trim())
}

/// The name of a node that runs on `config`, by the facts of its last run.
pub fn current(root: &Root, config: &NodeConfig) -> Option<DnsName> {
    let by_facts = || node_name(config, &Applied::read(root).facts()?).ok()?;
    config.node.name.clone().or_else(by_facts)
}

/// Refuses to join a cluster as `localhost`. A node that has done so already runs on.
pub(super) fn refuse_placeholder(
    root: &Root,
    config: &NodeConfig,
    facts: &Facts,
) -> Result<(), Problems> {
    let joins = config.cluster != Default::default();
    let Ok(Some(name)) = node_name(config, facts) else {
        return Ok(());
    };
    let is_overridden = (config.kubelet.flag("hostname-override")).is_some_and(|it| !it.is_empty());
    let is_new = || kubelet_credential::node_name(root).as_deref() != Some(&*name);
    match joins && is_placeholder_name(&name) && !is_overridden && is_new() {
        true => Err(Problems::one(format!(
            "the node would join as {name}, a name that any machine may have; \
             set the host name, or add `node: {{name: NAME}}` to the config"
        ))),
        false => Ok(()),
    }
}

/// Uses the name in kubelet's credential as the host name, since the API server would refuse that
/// kubelet under any other.
pub(super) fn keep_name(root: &Root, cloud: Option<Cloud>, config: &NodeConfig, facts: &mut Facts) {
    let follows_host = config.node.name.is_none() && cloud.is_none();
    if !follows_host || !config.runs_kubelet() {
        return;
    }
    let Some(joined) = kubelet_credential::node_name(root) else {
        return;
    };
    let names_it = |facts: &Facts| {
        node_name(config, facts).is_ok_and(|name| name.is_some_and(|name| *name == joined))
    };
    if names_it(facts) {
        return;
    }
    let last = Applied::read(root);
    if last.machine == machine_id(root) && last.facts().is_some_and(|last| names_it(&last)) {
        log::debug!("the host name has changed, and the node stays {joined}");
        facts.hostname = Some(joined);
    }
}
