//! Following what was published through the fleet. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::fleet::{Fleet, FleetNode, Health, Position};
use crate::cluster::rollout::halts::Halt;
use crate::config::layer::Layer;
use crate::types::ShortDigest;

/// In this time every node polls, with the default interval.
const POLL_TIMEOUT: Duration = Duration::from_secs(180);
/// A refusal that outlasts this is no lost request.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(15);

/// What was published.
pub enum Goal {
    /// Its nodes are told by what they have read, since they may name the location otherwise.
    Location {
        revision: ShortDigest,
        replaced: Option<ShortDigest>,
    },
    Layer(Layer, ShortDigest),
    /// Every layer of the cluster's config.
    Cluster(BTreeMap<Layer, ShortDigest>),
}

impl Goal {
    fn reaches(&self, node: &FleetNode) -> bool {
        match self {
            Self::Location { revision, replaced } => {
                // 0.1.0 does not say what it has read.
                let is_busy_release = node.progress().is_none() && node.change != Position::Unknown;
                is_busy_release
                    || has_read(node, *revision)
                    || replaced.is_some_and(|old| has_read(node, old))
            }
            Self::Layer(layer, _) => node.has_layer(layer),
            Self::Cluster(_) => true,
        }
    }

    fn is_read_by(&self, node: &FleetNode) -> bool {
        match self {
            Self::Location { revision, .. } | Self::Layer(_, revision) => has_read(node, *revision),
            Self::Cluster(revisions) => (revisions.iter())
                .all(|(layer, revision)| !node.has_layer(layer) || has_read(node, *revision)),
        }
    }

    fn is_halted_by(&self, halt: &Halt, fleet: &Fleet) -> bool {
        match (halt.change.as_ref().filter(|it| !it.added.is_empty()), self) {
            (Some(change), Self::Location { revision, .. } | Self::Layer(_, revision)) => {
                change.added.contains(revision) || change.kept.contains(revision)
            }
            // Not if a layer of the failed config has been replaced since.
            (Some(change), Self::Cluster(revisions)) => {
                let is_unchanged = |node: &FleetNode| {
                    let own = revisions.iter().filter(|(layer, _)| node.has_layer(layer));
                    own.map(|(_, id)| id)
                        .all(|id| change.added.contains(id) || change.kept.contains(id))
                };
                (fleet.nodes.iter()).any(|it| it.name == halt.node && is_unchanged(it))
            }
            (None, _) => (fleet.nodes.iter())
                .any(|it| it.name == halt.node && (it.progress().is_none() || self.is_read_by(it))),
        }
    }
}

pub struct Follower {
    goal: Goal,
    nodes: BTreeSet<String>,
    /// Since when no node can go on by itself.
    blocked_since: Option<Duration>,
}

pub struct Tally<'a> {
    pub done: usize,
    pub left: Vec<&'a FleetNode>,
    /// They have long been unreachable, or do not say what they have read, and are not waited for.
    pub dead: Vec<&'a FleetNode>,
    pub end: Option<End>,
}

#[derive(Debug, PartialEq)]
pub enum End {
    Done,
    Failed(String),
    /// The nodes that are left cannot go on by themselves.
    Pending,
}

impl Follower {
    pub fn new(goal: Goal) -> Self {
        Self {
            goal,
            nodes: BTreeSet::new(),
            blocked_since: None,
        }
    }

    /// `elapsed` is the time since the publication.
    pub fn observe<'a>(&mut self, fleet: &'a Fleet, elapsed: Duration) -> Tally<'a> {
        let reached = fleet
            .nodes
            .iter()
            .filter(|node| node.managed && self.goal.reaches(node));
        self.nodes.extend(reached.map(|node| node.name.clone()));
        let ours = fleet
            .nodes
            .iter()
            .filter(|node| self.nodes.contains(&node.name));
        let (done, left): (Vec<_>, Vec<_>) = ours.partition(|node| {
            let is_settled = matches!(node.change, Position::Current | Position::Paused);
            let is_current = node
                .progress()
                .is_some_and(|it| it.is_current && !it.stage.is_in_flight());
            self.goal.is_read_by(node) && is_settled && is_current
        });
        let (dead, left): (Vec<_>, Vec<_>) = left
            .into_iter()
            .partition(|it| it.change == Position::Unknown);

        let is_blocked = left.iter().all(|node| {
            fleet.lacks_coordinator && node.awaits_coordinator() || self.is_blocked(node, elapsed)
        });
        self.blocked_since = is_blocked.then(|| self.blocked_since.unwrap_or(elapsed));
        let blocked_for = self.blocked_since.map(|since| elapsed - since);
        let end = if let Some(halt) = fleet
            .halts
            .iter()
            .find(|halt| self.goal.is_halted_by(halt, fleet))
        {
            Some(End::Failed(format!(
                "the rollout is halted by {}: {}",
                halt.node, halt.cause
            )))
        } else if self.nodes.is_empty() {
            let message = "no node has read it; `nodeboot status` on a node shows which locations it \
                           follows, and where nodeboot does not run the control plane, a node reports \
                           only with `daemon.coordinated: true`";
            (elapsed >= POLL_TIMEOUT).then(|| End::Failed(message.into()))
        } else if left.is_empty() {
            Some(End::Done)
        } else {
            (blocked_for >= Some(REFUSAL_TIMEOUT)).then(|| end_blocked(&left))
        };
        Tally {
            done: done.len(),
            left,
            dead,
            end,
        }
    }

    /// A node with a slot may be unreachable because of the change, and then comes back by itself.
    fn is_blocked(&self, node: &FleetNode, elapsed: Duration) -> bool {
        let Some(progress) = node.progress() else {
            return false;
        };
        // Its location may only have had the same text, or another publication has followed.
        let has_polled =
            elapsed.as_secs() >= 3 * progress.poll_interval + REFUSAL_TIMEOUT.as_secs();
        match (node.change, self.goal.is_read_by(node)) {
            (Position::Changing | Position::RollingBack, _) => false,
            (Position::Paused, _) | (Position::Refusing, true) => true,
            _ if node.health == Health::Unreachable => true,
            (_, true) => progress.is_held,
            (_, false) => has_polled,
        }
    }
}

fn end_blocked(left: &[&FleetNode]) -> End {
    match left.iter().find(|node| node.change == Position::Refusing) {
        Some(node) => {
            let reason = node.reason.as_deref().unwrap_or_default();
            End::Failed(format!("{} does not use it: {reason}", node.name))
        }
        None => End::Pending,
    }
}

fn has_read(node: &FleetNode, revision: ShortDigest) -> bool {
    (node.progress()).is_some_and(|progress| progress.documents.contains(&revision))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::rollout::halts;

    const OLD: &str = "aaaaaaaaaaaa";
    const NEW: &str = "bbbbbbbbbbbb";

    fn fleet(progresses: &[Value]) -> Fleet {
        let node = |(index, progress): (usize, &Value)| {
            let report = json!({"failed": progress["stage"] == "rejected", "progress": progress});
            let node = json!({
                "metadata": {"name": format!("w{index}"), "annotations": {"nodeboot/report": report.to_string()}},
                "status": {"conditions": [{"type": "Ready", "status": "True"}]},
            });
            FleetNode::of(&serde_json::from_value(node).unwrap(), 0)
        };
        let nodes = Vec::from_iter(progresses.iter().enumerate().map(node));
        let summaries = Vec::from_iter(nodes.iter().filter_map(|it| it.summary.clone()));
        Fleet {
            is_paused: false,
            lacks_coordinator: false,
            halts: halts::find(&summaries, &[], &[], 0),
            nodes,
        }
    }

    /// How the wait ends at its start, and after each of the two timeouts.
    fn ends(progresses: &[Value]) -> [Option<End>; 3] {
        let (fleet, mut follower) = (
            fleet(progresses),
            Follower::new(Goal::Location {
                revision: NEW.parse().unwrap(),
                replaced: OLD.parse().ok(),
            }),
        );
        [Duration::ZERO, REFUSAL_TIMEOUT, POLL_TIMEOUT].map(|at| follower.observe(&fleet, at).end)
    }

    fn on(revision: &str) -> Value {
        json!({"documents": [revision], "isCurrent": true})
    }

    #[test]
    fn it_ends_when_every_node_that_follows_the_location_has_the_revision() {
        assert_eq!(ends(&[on(NEW), on("cccccccccccc")])[0], Some(End::Done));
        assert_eq!(ends(&[on(NEW), on(OLD)]), [None, None, Some(End::Pending)]);
        let verifying = json!({"documents": [NEW], "isCurrent": true, "stage": "verifying"});
        assert_eq!(ends(&[verifying]), [None, None, None]);
        assert!(matches!(
            ends(&[on("cccccccccccc")]),
            [None, None, Some(End::Failed(_))]
        ));
        let paused = json!({"documents": [OLD], "isCurrent": true, "isPaused": true});
        assert_eq!(ends(&[on(NEW), paused])[..2], [None, Some(End::Pending)]);
    }

    #[test]
    fn a_clusters_config_is_done_when_each_node_has_all_its_layers_and_a_mended_one_is_not_halted()
    {
        const BASE: &str = "cccccccccccc";
        let end = |all: &str, progresses: &[Value]| {
            let revisions = [
                (Layer::Base, BASE),
                (Layer::All, all),
                (Layer::Members, "dddddddddddd"),
            ];
            let goal = Goal::Cluster(
                revisions
                    .map(|(layer, id)| (layer, id.parse().unwrap()))
                    .into(),
            );
            Follower::new(goal)
                .observe(&fleet(progresses), Duration::ZERO)
                .end
        };
        let with = |all| json!({"documents": [BASE, all], "isCurrent": true});
        assert_eq!(end(NEW, &[with(NEW)]), Some(End::Done));
        assert_eq!(end(NEW, &[with(NEW), with(OLD)]), None);
        let change = json!({"id": OLD, "added": [NEW], "kept": [BASE], "removed": [OLD]});
        let failed = [json!({"documents": [BASE, NEW], "stage": "rejected", "change": change})];
        assert!(matches!(end(NEW, &failed), Some(End::Failed(_))));
        assert_eq!(end(OLD, &failed), None);
    }

    #[test]
    fn only_a_failure_of_this_revision_fails_it() {
        let rejected = |added| {
            let change = json!({"id": OLD, "added": [added], "kept": [], "removed": []});
            json!({"documents": [NEW], "stage": "rejected", "change": change, "detail": "no pods"})
        };
        let halted = End::Failed("the rollout is halted by w0: no pods".into());
        assert_eq!(ends(&[rejected(NEW)])[0], Some(halted));
        assert_eq!(ends(&[rejected(OLD)])[0], None);
        let refusing = |revision| json!({"documents": [revision], "configError": "it is empty"});
        assert!(matches!(
            ends(&[refusing(NEW)]),
            [None, Some(End::Failed(_)), _]
        ));
        assert!(matches!(
            ends(&[refusing(OLD)]),
            [None, None, Some(End::Failed(_))]
        ));
    }
}
