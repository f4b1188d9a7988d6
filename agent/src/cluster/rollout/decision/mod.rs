//! The coordinator's state machine: from the Nodes to one step for each. It remembers nothing, so
//! any leader can take the next round. No I/O.

mod capacity;
mod order;
mod versions;

use std::time::{Duration, UNIX_EPOCH};

use super::control::Control;
use super::report::Request;
use super::slot::{Now, Phase, Record, Slot};
use super::summary::NodeSummary;
use crate::config::rollout::Rollout;
use crate::node::change::gate::SlotKind;
use crate::node::change::probes::ProbeId;
use crate::node::change::state::{Stage, Wave};
use capacity::Capacity;
pub use versions::ForeignControlPlane;
use versions::Versions;

const NO_WINDOW: &str = "no window for reboots is configured; reboot the node yourself, or add \
    `controlPlane: {rollout: {window: {start: \"02:00\", length: 4h}}}` to the control plane's config, \
    or that `window` to the policy of `nodeboot coordinator`";

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Nothing,
    Wait(String),
    /// Like `Wait`, for what only an operator or the clock can change, so it is not checked often.
    Defer(String),
    /// Give it this slot, and cordon it if that begins with a drain.
    Start(Box<Slot>),
    Drain,
    /// Probe it before its change, and then let it go ahead.
    Baseline,
    /// Probe it as it has asked, and answer.
    Probe {
        id: ProbeId,
        follows_outage: bool,
    },
    Release,
}

/// Of the process that coordinates.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub rollout: &'a Rollout,
    /// How many control-plane nodes nodeboot is to run.
    pub members: usize,
    pub poll_interval: Duration,
    /// Its Node's name. Empty if it runs on none.
    pub leader: &'a str,
}

/// What one round goes by, besides the node in hand.
struct Round<'a> {
    nodes: &'a [NodeSummary],
    control: &'a Control,
    settings: Settings<'a>,
    now: Now,
    versions: Versions<'a>,
    control_plane: Vec<&'a NodeSummary>,
    /// Those whose change may have failed.
    recovering: Vec<&'a NodeSummary>,
}

/// `control` has this round's halts.
pub fn decide(
    nodes: &[NodeSummary],
    foreign: Option<&ForeignControlPlane>,
    control: &Control,
    settings: Settings,
    now: Now,
) -> Vec<Step> {
    let is_recovering = |node: &&NodeSummary| {
        matches!(node.report.stage(), Stage::Recovering | Stage::Retrying)
            && node.uses_slot(now.time)
    };
    let round = Round {
        nodes,
        control,
        settings,
        now,
        versions: Versions::of(nodes, foreign),
        control_plane: nodes.iter().filter(|node| node.is_control_plane).collect(),
        recovering: nodes.iter().filter(is_recovering).collect(),
    };
    let mut capacity = Capacity::of(nodes, settings, now.time);
    let mut steps = vec![Step::Nothing; nodes.len()];
    // A healthy node has more probes to pass, and so makes the better canary. The coordinator
    // sees a worker that it runs on only from inside, and would be harmed with it.
    let mut turns = Vec::from_iter(nodes.iter().enumerate());
    turns.sort_by_key(|(_, node)| {
        let is_worker = !node.is_control_plane;
        (
            is_worker,
            !node.is_healthy(),
            is_worker && node.name == settings.leader,
        )
    });
    for (index, node) in turns {
        steps[index] = match (&node.slot, node.waits_for()) {
            (Some(slot), _) => round.with_slot(node, slot),
            (None, Some((kind, request))) => {
                match round.admit(node, kind, request, &mut capacity) {
                    Ok(wave) => round.start(node, kind, request, wave),
                    Err(wait) => wait,
                }
            }
            (None, None) => Step::Nothing,
        };
    }
    steps
}

impl Round<'_> {
    /// The node's wave, or the step that says what it waits for.
    fn admit(
        &self,
        node: &NodeSummary,
        kind: SlotKind,
        request: &Request,
        capacity: &mut Capacity,
    ) -> Result<Wave, Step> {
        self.check_stops(node, request)?;
        let window = self.settings.rollout.window.as_ref();
        let now = UNIX_EPOCH + Duration::from_secs(self.now.time);
        if kind == SlotKind::Drained && window.is_some_and(|window| !window.is_open(now)) {
            return Err(Step::Defer("the maintenance window is closed".into()));
        }
        if !node.is_control_plane
            && (capacity.is_control_plane_busy() || self.is_behind_control_plane(node))
        {
            return Err(Step::Wait("the control plane goes first".into()));
        }
        // It could not probe itself from outside.
        let may_go_last =
            node.name == self.settings.leader && node.works() && node.report.attempts() == 0;
        if may_go_last && self.is_behind_control_plane(node) {
            return Err(Step::Wait("the other control-plane nodes go first".into()));
        }
        self.versions.check(node, request).map_err(Step::Wait)?;
        capacity.take(node, kind)
    }

    fn lacks_window(&self, request: &Request) -> bool {
        request.needs_window && self.settings.rollout.window.is_none()
    }

    fn is_behind_control_plane(&self, node: &NodeSummary) -> bool {
        let mut others = self
            .control_plane
            .iter()
            .filter(|other| other.name != node.name);
        // One that needs the workers to be upgraded first must let them go.
        let may_start = |other: &NodeSummary| {
            (other.waits_for()).is_some_and(|(_, it)| {
                !self.lacks_window(it) && self.versions.check(other, it).is_ok()
            })
        };
        others.any(|other| {
            may_start(other) && order::precedes(other, node)
                || order::has_yet_to_ask(other, node, self.settings.poll_interval, self.now.time)
        })
    }

    /// Why the node may not begin its change, even if it is being drained for it already.
    fn check_stops(&self, node: &NodeSummary, request: &Request) -> Result<(), Step> {
        if self.lacks_window(request) {
            return Err(Step::Defer(NO_WINDOW.into()));
        }
        if let Some(halt) = self.control.halts.iter().find(|halt| halt.stops(node)) {
            return Err(Step::Defer(format!(
                "the rollout is halted, since {} has failed",
                halt.node
            )));
        }
        if self.control.is_paused {
            return Err(Step::Defer(
                "the rollout is paused until `nodeboot rollout resume`".into(),
            ));
        }
        match self
            .recovering
            .iter()
            .find(|other| other.has_change_of(node))
        {
            Some(other) => Err(Step::Wait(format!(
                "{} has rolled this change back, and is finding out why it failed",
                other.name
            ))),
            None => Ok(()),
        }
    }

    fn start(&self, node: &NodeSummary, kind: SlotKind, request: &Request, wave: Wave) -> Step {
        let id = request.id.to_string();
        Step::Start(Box::new(Slot {
            phase: match kind {
                SlotKind::Drained => Phase::Draining,
                SlotKind::Staged => Phase::Probing,
            },
            record: Some(Record {
                id: id.clone(),
                change: node.report.requested_change().cloned(),
                wave,
                was_healthy: node.is_healthy(),
                most_pods: node.most_pods,
                term: self.now.term,
                since: self.now.time,
                pods: None,
                baseline: Vec::new(),
                answer: None,
            }),
            id,
        }))
    }

    fn with_slot(&self, node: &NodeSummary, slot: &Slot) -> Step {
        let is_for_slot = |(_, request): &(SlotKind, &Request)| *request.id == slot.id;
        if slot.phase == Phase::Granted {
            let is_in_use = node.report.stage().is_in_flight()
                || node.report.slot_request().as_ref().is_some_and(is_for_slot);
            // No probes show how a reboot has gone, or a change under 0.1.0.
            let is_unproved =
                slot.change().is_none() && !node.is_healthy() && node.waits_for().is_none();
            return match is_in_use || is_unproved {
                true => self.answer(node, slot),
                false => Step::Release,
            };
        }
        // A window that closes is no stop, so that work in flight finishes.
        let request = node.waits_for().filter(is_for_slot);
        match request.filter(|(_, request)| self.check_stops(node, request).is_ok()) {
            None => Step::Release,
            // 0.1.0 began this drain.
            Some((kind, request)) if slot.record.is_none() => {
                self.start(node, kind, request, Wave::Later)
            }
            Some(_) if slot.phase == Phase::Draining => Step::Drain,
            Some(_) => Step::Baseline,
        }
    }

    fn answer(&self, node: &NodeSummary, slot: &Slot) -> Step {
        let asked = node.report.progress.as_ref().and_then(|it| it.probe);
        let (Some(id), Some(record)) = (asked.filter(|_| !node.is_silent()), &slot.record) else {
            return Step::Nothing;
        };
        if (record.answer.as_ref()).is_some_and(|it| it.id == id && it.failures.is_empty()) {
            return Step::Nothing;
        }
        let is_other_worker =
            |it: &&NodeSummary| it.name != node.name && !it.is_control_plane && !it.is_dead();
        let (others, age) = (
            self.nodes.iter().filter(is_other_worker),
            slot.age(self.now.time),
        );
        let away = others
            .clone()
            .filter(|it| it.is_silent() || it.readiness_age < age);
        // A leader renews its Lease through the API, so an outage ends its term. One that is itself
        // cut off sees the other workers go. With no other worker, it cannot tell.
        let follows_outage = record.term != self.now.term || 2 * away.count() >= others.count();
        Step::Probe { id, follows_outage }
    }
}

#[cfg(test)]
mod tests;
