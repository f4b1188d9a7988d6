//! What a node tells the coordinator and the operator, in an annotation of its Node. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::clients::kubernetes::Node;
use crate::cluster::rotation::KeyReport;
use crate::config::node::{LabelKey, LabelValue, Taint};
use crate::node::change::gate::{Gate, SlotKind};
use crate::node::change::identity::Change;
use crate::node::change::probes::ProbeId;
use crate::node::change::state::{Proof, Stage, State};
use crate::types::{ShortDigest, Version};

/// The annotation with the node's [`Report`].
pub const REPORT: &str = "nodeboot/report";
/// The label that a node sets with a new report, so that the coordinator need not list all nodes.
pub const ATTENTION: &str = "nodeboot/attention";
/// The annotation in which an operator names the rejected generation that is to be tried again.
pub const RETRY: &str = "nodeboot/retry";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    pub pool: Option<LabelValue>,
    pub labels: BTreeMap<LabelKey, LabelValue>,
    pub taints: Vec<Taint>,
    /// containerd, kubelet and the control plane's programs work.
    pub healthy: bool,
    /// The published config failed on this node.
    pub failed: bool,
    /// For a slot with a drain.
    pub request: Option<Request>,
    /// For one without. It has a field of its own, since 0.1.0 drains for any `request`.
    pub staged_request: Option<Request>,
    /// 0.1.0 sends none.
    pub progress: Option<Progress>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    pub id: LabelValue,
    pub kubernetes: Option<Version>,
    /// It is for a reboot, and the node has no window of its own.
    #[serde(default)]
    pub needs_window: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Progress {
    pub stage: Stage,
    /// When the stage began, in Unix time.
    pub since: u64,
    pub change: Option<Change>,
    /// How many attempts came before this one.
    pub attempts: u8,
    pub proof: Option<Proof>,
    /// The generation that was rejected.
    pub rejected: Option<u64>,
    /// The node waits for the coordinator's probes.
    pub probe: Option<ProbeId>,
    /// What it waits for besides a slot, what has failed, or which probes were skipped.
    pub detail: Option<String>,
    pub generation: Option<u64>,
    /// The revisions that it last read from its config's locations.
    pub documents: Vec<ShortDigest>,
    /// Whether its current generation is what those give.
    pub is_current: bool,
    /// Why it cannot read or use them.
    pub config_error: Option<String>,
    pub is_paused: bool,
    /// Its change waits for an operator, or for another version elsewhere.
    pub is_held: bool,
    /// In seconds.
    pub poll_interval: u64,
    /// Of nodeboot.
    pub version: String,
    /// The image for the coordinator's Pod.
    pub pause_image: String,
    pub keys: Option<KeyReport>,
}

impl Report {
    pub fn on(node: &Node) -> Option<Self> {
        serde_json::from_str(node.metadata.annotation(REPORT)?).ok()
    }

    /// The parts that follow from the node's state. A paused node asks for no slot, but keeps one
    /// under which it has begun.
    pub fn of_state(state: &State, is_paused: bool, probe: Option<ProbeId>) -> Self {
        let (stage, target) = (state.stage(), state.target());
        let mut report = Self {
            failed: stage.has_failed(),
            // The coordinator of 0.1.0 ends the slot of a healthy node that has no request, and after
            // an upgrade from it the node does not know its request.
            healthy: !stage.is_in_flight() || state.change().is_some(),
            progress: Some(Progress {
                stage,
                change: state.change().cloned(),
                attempts: target.map_or(0, |(_, attempts)| attempts),
                proof: match state {
                    State::Done { proof, .. } => Some(*proof),
                    _ => None,
                },
                rejected: match state {
                    State::Rejected(rejection) => Some(rejection.generation),
                    _ => None,
                },
                probe,
                is_paused,
                is_held: target.is_some_and(|(it, _)| matches!(it.gate, Gate::Held(_))),
                ..Progress::default()
            }),
            ..Self::default()
        };
        if let Some((target, attempts)) = target.filter(|_| stage.is_in_flight() || !is_paused)
            && let Some((kind, id)) = target.slot(attempts)
        {
            let field = match kind {
                SlotKind::Drained => &mut report.request,
                SlotKind::Staged => &mut report.staged_request,
            };
            *field = id.parse().ok().map(|id| Request {
                id,
                kubernetes: target.kubernetes.clone(),
                needs_window: false,
            });
        }
        report
    }

    pub fn slot_request(&self) -> Option<(SlotKind, &Request)> {
        let drained = (self.request.as_ref()).map(|it| (SlotKind::Drained, it));
        drained.or((self.staged_request.as_ref()).map(|it| (SlotKind::Staged, it)))
    }

    pub fn stage(&self) -> Stage {
        self.progress.as_ref().map_or(Stage::Idle, |it| it.stage)
    }

    pub fn attempts(&self) -> u8 {
        self.progress.as_ref().map_or(0, |it| it.attempts)
    }

    pub fn change(&self) -> Option<&Change> {
        self.progress.as_ref()?.change.as_ref()
    }

    /// The change that a slot is asked for. A reboot has none, and 0.1.0 names none.
    pub fn requested_change(&self) -> Option<&Change> {
        let stage = self.stage();
        (self.change()).filter(|_| stage == Stage::Waiting || stage.is_in_flight())
    }
}
