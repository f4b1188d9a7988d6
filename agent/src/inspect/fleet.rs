//! The nodes and their rollout, as the API shows them to an operator. This is also the JSON of
//! `nodes` and `rollout status`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use crate::clients::kubernetes::{Kubernetes, NODES, Node};
use crate::cluster::rollout::control::Control;
use crate::cluster::rollout::halts::Halt;
use crate::cluster::rollout::report::Progress;
use crate::cluster::rollout::slot::{Phase, WAITING};
use crate::cluster::rollout::standalone::{self, START_A_COORDINATOR};
use crate::cluster::rollout::summary::NodeSummary;
use crate::config::layer::Layer;
use crate::daemon::status::CONDITION;
use crate::host::saved;
use crate::node::change::state::Stage;

const CONTROL_PLANE_POOL: &str = "(control plane)";

pub struct Fleet {
    pub is_paused: bool,
    /// Nodes wait for a `nodeboot coordinator`, and none runs.
    pub lacks_coordinator: bool,
    pub halts: Vec<Halt>,
    pub nodes: Vec<FleetNode>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetNode {
    pub name: String,
    /// Whether nodeboot's daemon has ever described the node on its Node.
    pub managed: bool,
    pub pool: String,
    pub kubelet: String,
    pub runtime: String,
    /// This and the next are `None` for a node that does not report them.
    pub nodeboot: Option<String>,
    pub generation: Option<u64>,
    pub health: Health,
    pub change: Position,
    /// What it waits for, or what has failed.
    pub reason: Option<String>,
    #[serde(skip)]
    pub summary: Option<NodeSummary>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Health {
    Ready,
    /// The Node is Ready, but nodeboot has found a problem.
    Degraded,
    NotReady,
    /// kubelet has stopped reporting.
    Unreachable,
}

/// Where a node is in a rollout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Position {
    Current,
    Waiting,
    Changing,
    RollingBack,
    Failed,
    /// It cannot read or use the published config.
    Refusing,
    Paused,
    /// It does not report, or has been unreachable for long.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum RolloutState {
    Idle,
    InProgress,
    Paused,
    Halted,
}

impl Fleet {
    pub async fn read(api: &Kubernetes) -> Result<Self> {
        let (time, mut nodes) = (saved::unix_time(), Vec::new());
        api.visit(&NODES, &[], |node| nodes.push(FleetNode::of(&node, time)))
            .await?;
        let control = Control::read(api).await?;
        let summaries = Vec::from_iter(nodes.iter().filter_map(|node| node.summary.clone()));
        let lacks_coordinator =
            nodes.iter().any(FleetNode::awaits_coordinator) && standalone::is_missing(api).await?;
        // What the last coordinator has said no longer holds.
        for node in (nodes.iter_mut()).filter(|it| lacks_coordinator && it.awaits_coordinator()) {
            node.reason = Some(format!("no coordinator runs; {START_A_COORDINATOR}"));
        }
        Ok(Self {
            is_paused: control.is_paused,
            lacks_coordinator,
            halts: control.updated(&summaries, time).halts,
            nodes,
        })
    }

    pub fn state(&self) -> RolloutState {
        let is_moving = |node: &FleetNode| {
            matches!(
                node.change,
                Position::Waiting | Position::Changing | Position::RollingBack
            )
        };
        if !self.halts.is_empty() {
            RolloutState::Halted
        } else if self.is_paused {
            RolloutState::Paused
        } else if self.nodes.iter().any(is_moving) {
            RolloutState::InProgress
        } else {
            RolloutState::Idle
        }
    }

    /// How many managed nodes of each pool are in each position.
    pub fn pools(&self) -> BTreeMap<&str, BTreeMap<Position, usize>> {
        let mut pools = BTreeMap::<_, BTreeMap<_, _>>::new();
        for node in self.nodes.iter().filter(|node| node.managed) {
            *pools
                .entry(&*node.pool)
                .or_default()
                .entry(node.change)
                .or_default() += 1;
        }
        pools
    }
}

impl FleetNode {
    pub fn is_control_plane(&self) -> bool {
        self.pool == CONTROL_PLANE_POOL
    }

    /// Whether it follows this layer of the cluster's config, if it follows any.
    pub fn has_layer(&self, layer: &Layer) -> bool {
        let name = self.name.parse().ok();
        let layers = match self.is_control_plane() {
            true => Layer::of_control_plane(name.as_ref()),
            false => Layer::of_worker(self.pool.parse().ok().as_ref(), name.as_ref()),
        };
        layers.contains(layer)
    }

    pub fn of(node: &Node, time: u64) -> Self {
        let (summary, conditions) = (NodeSummary::of(node, time), &node.status.conditions);
        let progress = summary.as_ref().and_then(|it| it.report.progress.as_ref());
        let (ready, own) = (conditions.get("Ready"), conditions.get(CONDITION));
        // A rejected config shows in the position, and leaves the node as well as it was.
        let problem = own.filter(|it| it.status != "True" && it.reason != "RolledBack");
        let health = match ready.map(|it| &*it.status) {
            Some("True") if problem.is_some() => Health::Degraded,
            Some("True") => Health::Ready,
            Some("False") => Health::NotReady,
            _ => Health::Unreachable,
        };
        let illness = match health {
            Health::Ready => None,
            Health::Degraded => problem,
            Health::NotReady | Health::Unreachable => ready,
        };
        let change = summary.as_ref().map_or(Position::Unknown, position);
        let of_coordinator = (node.metadata.annotation(WAITING))
            .filter(|_| summary.as_ref().is_some_and(|it| it.waits_for().is_some()));
        let of_node = progress.and_then(|it| match change {
            Position::Refusing => it.config_error.clone(),
            Position::Waiting if !it.is_current && it.stage != Stage::Waiting => {
                Some("its downloads".into())
            }
            Position::Unknown => None,
            _ => it.detail.clone(),
        });
        let pool = summary.as_ref().and_then(|it| it.report.pool.as_deref());
        Self {
            name: node.metadata.name.clone(),
            managed: summary.is_some() || own.is_some(),
            pool: match node.is_control_plane() {
                true => CONTROL_PLANE_POOL.into(),
                false => pool.unwrap_or("(default)").into(),
            },
            kubelet: node.status.node_info.kubelet_version.clone(),
            runtime: node.status.node_info.container_runtime_version.clone(),
            nodeboot: progress.map(|it| it.version.clone()),
            generation: progress.and_then(|it| it.generation),
            health,
            change,
            reason: (of_coordinator.map(String::from).or(of_node))
                .or(illness.map(|it| it.message.clone())),
            summary,
        }
    }

    /// It has asked for a slot, and may not go ahead yet.
    pub fn awaits_coordinator(&self) -> bool {
        self.summary.as_ref().is_some_and(|it| {
            it.waits_for().is_some() && it.slot.as_ref().is_none_or(|it| it.phase != Phase::Granted)
        })
    }

    pub fn progress(&self) -> Option<&Progress> {
        self.summary.as_ref()?.report.progress.as_ref()
    }
}

fn position(node: &NodeSummary) -> Position {
    let (report, stage) = (&node.report, node.report.stage());
    let progress = |is: fn(&Progress) -> bool| report.progress.as_ref().is_some_and(is);
    if report.failed {
        Position::Failed
    } else if node.is_dead() && node.slot.is_none() {
        Position::Unknown
    } else if progress(|it| it.is_paused) {
        Position::Paused
    } else if matches!(stage, Stage::Recovering | Stage::Retrying) {
        Position::RollingBack
    } else if stage == Stage::Verifying || node.slot.is_some() {
        Position::Changing
    } else if progress(|it| it.config_error.is_some()) {
        Position::Refusing
    } else if report.slot_request().is_some() || progress(|it| !it.is_current) {
        Position::Waiting
    } else if report.progress.is_some() {
        Position::Current
    } else {
        Position::Unknown
    }
}

/// A variant's name as words, such as "rolling back".
pub fn words(variant: impl std::fmt::Debug) -> String {
    let spaced = format!("{variant:?}")
        .chars()
        .fold(String::new(), |text, letter| {
            let space = if letter.is_uppercase() { " " } else { "" };
            format!("{text}{space}{letter}")
        });
    spaced.trim().to_lowercase()
}
