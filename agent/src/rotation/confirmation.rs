//! Which nodes have yet to confirm a phase, going by their reports. No I/O.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;

use crate::config::Problems;
use crate::inspect::fleet::{FleetNode, Health, Position};
use crate::logging::printable;
use crate::node::change::state::Stage;
use crate::pki::key_history::KeyName;
use crate::pki::rotation::Rotation;
use crate::pki::trust::Trust;
use crate::types::ShortDigest;

const NODES_SHOWN: usize = 10;
const NO_REPORT: &str =
    "does not report its keys, so it needs a daemon of this version of nodeboot";

#[derive(Serialize)]
pub struct Behind {
    pub node: String,
    /// It continues a sentence that begins with the node's name.
    pub reason: String,
    /// It has rolled a change back. That may be an earlier phase, until this time has passed.
    #[serde(skip)]
    pub failed: Option<Duration>,
    /// It only waits for its turn.
    #[serde(skip)]
    is_queued: bool,
}

fn concerns(node: &FleetNode, names: &BTreeSet<KeyName>) -> bool {
    node.is_control_plane()
        || names.contains(&KeyName::Cluster)
        || names.contains(&KeyName::ServiceAccount)
}

pub fn check_skipped(nodes: &[FleetNode], skip: &[String]) -> Result<(), Problems> {
    for name in skip {
        let cause = match nodes.iter().find(|node| node.name == *name) {
            None => "the cluster has no such Node",
            Some(node) if node.is_control_plane() => {
                "a control-plane node cannot be left behind; bring it back, replace it or remove it"
            }
            Some(_) => continue,
        };
        return Err(Problems::one(format!(
            "--skip {}: {cause}",
            printable(name)
        )));
    }
    Ok(())
}

/// A phase would reach a node together with the config that it has yet to take, or has rejected.
/// The error is [`Problems`] if waiting will not help.
pub fn check_ready(nodes: &[FleetNode], names: &BTreeSet<KeyName>, skip: &[String]) -> Result<()> {
    let (mut lasting, mut passing) = (Vec::new(), None);
    for node in nodes
        .iter()
        .filter(|it| concerns(it, names) && !skip.contains(&it.name))
    {
        let has_report = node.progress().is_some_and(|it| it.keys.is_some());
        let cause = printable(&format!("{} {}", node.name, reason(node, has_report)));
        match node.change {
            _ if node.health == Health::Unreachable => lasting.push(cause),
            Position::Failed | Position::Refusing | Position::Paused => lasting.push(cause),
            Position::Current if has_report => {}
            _ => passing = Some(cause),
        }
    }
    lasting.truncate(NODES_SHOWN);
    match passing {
        _ if !lasting.is_empty() => {
            bail!(Problems::from_iter((lasting.iter()).flat_map(|it| {
                Problems::one(format!("no rotation begins while {it}"))
            })))
        }
        Some(cause) => bail!("a rotation begins when the nodes have their config, and {cause}"),
        None => Ok(()),
    }
}

/// After a rotation has finished, these are the nodes that missed it.
pub fn behind(nodes: &[FleetNode], rotation: &Rotation, skip: &[String]) -> Result<Vec<Behind>> {
    let of_workers = Trust::of(&rotation.keys)?.as_ref().map(Trust::digest);
    let is_concerned = |node: &&FleetNode| match &rotation.unfinished {
        Some(current) => concerns(node, &current.names) && !skip.contains(&node.name),
        None => !node.is_control_plane() && of_workers.is_some(),
    };
    let of_control_plane = Some(rotation.keys.digest());
    let lag = |node: &FleetNode| match node.is_control_plane() {
        true => lag(node, of_control_plane),
        false => lag(node, of_workers),
    };
    Ok(nodes.iter().filter(is_concerned).filter_map(lag).collect())
}

/// A node has confirmed when its generation has the `wanted` keys and has passed its probes.
fn lag(node: &FleetNode, wanted: Option<ShortDigest>) -> Option<Behind> {
    let (progress, mut failed) = (node.progress(), None);
    let keys = progress.and_then(|it| it.keys.as_ref());
    if let Some(progress) = progress.filter(|it| it.stage.has_failed()) {
        failed = Some(Duration::from_secs(
            progress.poll_interval.saturating_mul(2).min(3600) + 30,
        ));
    }
    let is_verified = progress.is_some_and(|it| !it.stage.is_in_flight()) && failed.is_none();
    let reason = match keys.filter(|it| it.digest == wanted && is_verified) {
        Some(keys) => format!("is replacing its credentials: {}", keys.stale.as_ref()?),
        None => reason(node, keys.is_some()),
    };
    let is_well = node.health != Health::Unreachable;
    Some(Behind {
        node: node.name.clone(),
        reason,
        failed: failed.filter(|_| is_well),
        is_queued: is_well
            && keys.is_some()
            && matches!(node.change, Position::Current | Position::Waiting),
    })
}

fn reason(node: &FleetNode, has_report: bool) -> String {
    let or_else = match node.is_control_plane() {
        true => "if it has been replaced, delete its Node".into(),
        false => format!("to go on without it, pass `--skip {}`", node.name),
    };
    let detail = (node.reason.as_ref().filter(|it| !it.is_empty()))
        .map_or(String::new(), |it| format!(": {it}"));
    match node.change {
        _ if node.health == Health::Unreachable => format!("is unreachable; {or_else}"),
        Position::Paused => "is paused; run `nodeboot resume` there".into(),
        Position::RollingBack => format!("is rolling a change back{detail}"),
        Position::Failed => format!(
            "has failed{detail}; remove the cause, and run `nodeboot rollout resume --retry`"
        ),
        Position::Refusing => format!("cannot use its config{detail}"),
        Position::Changing => "is making a change".into(),
        Position::Waiting if node.progress().is_some_and(|it| it.stage == Stage::Waiting) => {
            format!("waits for its turn{detail}")
        }
        _ if !has_report => format!("{NO_REPORT}; {or_else}"),
        _ => "has not read this phase yet".into(),
    }
}

/// The nodes worth a line: those that do more than wait, or else the first.
pub fn notable(behind: &[Behind]) -> Vec<&Behind> {
    let active = behind.iter().filter(|it| !it.is_queued).take(NODES_SHOWN);
    match Vec::from_iter(active) {
        none if none.is_empty() => Vec::from_iter(behind.first()),
        active => active,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::rollout::report::REPORT;
    use crate::model::control_plane::ROLE;
    use crate::pki::rotation::tests::{new_keys, phases};

    fn node(name: &str, ready: &str, progress: Value) -> FleetNode {
        let labels = if name == "a" {
            json!({ROLE: ""})
        } else {
            json!({})
        };
        let node = json!({
            "metadata": {"name": name, "labels": labels, "annotations": {REPORT: json!({"progress": progress}).to_string()}},
            "status": {"conditions": [{"type": "Ready", "status": ready}]},
        });
        FleetNode::of(&serde_json::from_value(node).unwrap(), 0)
    }

    #[test]
    fn a_node_confirms_only_a_verified_generation_with_this_phase_and_nothing_stale() {
        let all = phases(&new_keys());
        let [before, current] =
            [1, 2].map(|it| Trust::of(&all[it].keys).unwrap().unwrap().digest());
        let has =
            |digest, stage| json!({"stage": stage, "isCurrent": true, "keys": {"digest": digest}});
        let nodes = [
            node("a", "True", has(all[1].keys.digest(), "done")),
            node("done", "True", has(current, "done")),
            node("done-and-off", "Unknown", has(current, "done")),
            node("earlier", "True", has(before, "done")),
            node("off", "Unknown", has(before, "done")),
            node("old", "True", json!({})),
            node("rolled-back", "True", has(current, "rejected")),
            node("skipped", "Unknown", has(before, "done")),
            node(
                "stale",
                "True",
                json!({"keys": {"digest": current, "stale": "a token"}}),
            ),
            node("verifying", "True", has(current, "verifying")),
        ];
        let behind = behind(&nodes, &all[2], &["skipped".into()]).unwrap();
        assert_eq!(
            Vec::from_iter(behind.iter().map(|it| &*it.node)),
            [
                "a",
                "earlier",
                "off",
                "old",
                "rolled-back",
                "stale",
                "verifying"
            ]
        );
        assert!(behind[2].reason.contains("--skip off"));
    }

    #[test]
    fn a_worker_that_is_off_holds_up_only_the_keys_that_concern_it() {
        let current = json!({"isCurrent": true, "keys": {}});
        let nodes = [
            node("a", "True", current.clone()),
            node("w", "Unknown", current),
        ];
        let check = |name, skip: &[String]| check_ready(&nodes, &[name].into(), skip);
        assert!(check(KeyName::Cluster, &[]).unwrap_err().is::<Problems>());
        check(KeyName::Cluster, &["w".into()]).unwrap();
        check(KeyName::Etcd, &[]).unwrap();
        for name in ["a", "typo"] {
            assert!(check_skipped(&nodes, &[name.into()]).is_err());
        }
    }
}
