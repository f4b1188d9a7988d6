//! The rule that a node which has joined, or has etcd data, keeps its data and its identity.

use std::collections::BTreeSet;

use super::drift::Applied;
use super::{generations, usage};
use crate::config::abandonment::{between, renames_node};
use crate::config::saved::Loaded;
use crate::config::{NodeConfig, Problems};
use crate::facts::Facts;
use crate::host::{Root, kubelet_credential};
use crate::model::join;
use crate::model::kubelet::node_name;
use crate::pki::key_history::KeyName;
use crate::pki::pin;

/// Refuses a config that would abandon either. `facts` are those that `next` is rendered with.
pub fn check(root: &Root, next: &Loaded, facts: &Facts) -> Result<(), Problems> {
    // The other tool decides who its nodes are, and its command line has no `--force`.
    if next.front_end.is_some() || !next.config.runs_kubelet() {
        return Ok(());
    }
    let current = generations::current_config(root).ok();
    let config = current.as_ref().map(|current| &current.config);
    let joined = kubelet_credential::node_name(root);
    if !config.map_or(joined.is_some(), |config| {
        usage::is_in_cluster(root, config)
    }) {
        return Ok(());
    }
    let mut found = config.map_or(Vec::new(), |config| between(config, &next.config));
    if let (Some(joined), Some(name)) = (joined, name_of(&next.config, facts)) {
        let last_facts = Applied::read(root).facts();
        let last = config.and_then(|config| name_of(config, last_facts.as_ref().unwrap_or(facts)));
        // The certificate knows better than the current config, which may have been forced.
        found.retain(|it| {
            last.as_ref()
                .is_none_or(|last| *it != renames_node(last, &name))
        });
        let is_named_anew = config.is_none_or(|config| naming(config) != naming(&next.config));
        if is_named_anew && name != joined && last.as_ref() != Some(&name) {
            found.push(renames_node(&joined, &name));
        }
    }
    if changes_authority(root, current.as_ref(), next) {
        found.push("names another CA than that of the cluster which the node has joined".into());
    }
    match found.is_empty() {
        true => Ok(()),
        false => Err(Problems::one(format!(
            "the config would abandon this node's data or identity: it {}; `nodeboot apply --force` applies it anyway",
            found.join(", and it ")
        ))),
    }
}

fn name_of(config: &NodeConfig, facts: &Facts) -> Option<String> {
    Some(node_name(config, facts).ok()??.to_string())
}

fn naming(config: &NodeConfig) -> (Option<&str>, Option<&str>) {
    let flag = config.kubelet.flag("hostname-override");
    (config.node.name.as_deref(), flag)
}

/// Whether the CAs before and after have no key in common. A control-plane node has a stricter
/// rule, in `keys`.
fn changes_authority(root: &Root, current: Option<&Loaded>, next: &Loaded) -> bool {
    if current.is_some_and(|current| current.config.control_plane.is_some()) {
        return false;
    }
    // The config counts too, so that a wrong file on the disk can be repaired.
    let mut trusted = pin::all(&root.text(join::CA).unwrap_or_default());
    trusted.extend(current.into_iter().flat_map(pins));
    let mut wanted = pins(next);
    wanted.extend(next.trust.iter().flat_map(|trust| trust.pins.clone()));
    !trusted.is_empty() && !wanted.is_empty() && trusted.is_disjoint(&wanted)
}

fn pins(loaded: &Loaded) -> BTreeSet<String> {
    let mut pins = join::given_pins(&loaded.config.cluster, &loaded.secrets);
    pins.extend((loaded.keys().iter()).flat_map(|keys| pin::all(keys.trusted(KeyName::Cluster))));
    pins
}
