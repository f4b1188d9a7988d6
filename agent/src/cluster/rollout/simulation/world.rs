//! The simulated cluster: its machines, their Nodes in the API, and the coordinator.

use std::time::Duration;

use fastrand::Rng;

use super::node::{Config, Harm, Machine, Surroundings};
use super::{Checked, Without};
use crate::cluster::rollout::control::Control;
use crate::cluster::rollout::decision::{Settings, Step, decide};
use crate::cluster::rollout::report::Report;
use crate::cluster::rollout::slot::{Now, Phase};
use crate::cluster::rollout::summary::{LONGEST_ABSENCE, NodeSummary, Readiness};
use crate::config::control_plane::ControlPlane;
use crate::config::daemon::Daemon;
use crate::config::rollout::{Pool, Share};
use crate::node::change::decision::SlotView;
use crate::node::change::probes::{Answer, Failure, Probe};
use crate::node::change::state::{Proof, Stage};
use crate::types::Span;

/// In seconds.
const TICK: u64 = 15;
/// How long Kubernetes waits for a kubelet before it calls the Node's state unknown.
const GRACE: u64 = 45;

#[derive(Clone, Copy, PartialEq)]
pub enum Outage {
    Api,
    /// The coordinator keeps its term, and no worker reaches it.
    ControlPlaneCutOff,
    Source,
}

pub struct World {
    random: Rng,
    without: Option<Without>,
    pub time: u64,
    term: u64,
    settings: Daemon,
    plane: ControlPlane,
    most_drained: usize,
    configs: Vec<Config>,
    /// For each config, the machines that it has harmed.
    harmed: Vec<Vec<usize>>,
    pub nodes: Vec<Machine>,
    /// Each machine's Node, and when its kubelet last reported.
    api: Vec<NodeSummary>,
    heard: Vec<u64>,
    pub control: Control,
    pub outage: Option<(Outage, u64)>,
    crashes: u8,
    /// The coordinator's last round had nothing to do, and no Node has changed since.
    is_quiet: bool,
}

impl World {
    pub fn new(mut random: Rng, without: Option<Without>) -> Self {
        let control_plane = if random.u8(..8) == 0 { 3 } else { 1 };
        // Only a pool of eight has waves.
        let workers = if random.u8(..16) == 0 {
            9
        } else {
            random.u8(2..=4)
        };
        let (most_drained, pools) = (random.usize(1..=2), random.u8(1..=2));
        let names = ["a", "b", "c"][..control_plane.into()].iter();
        let mut plane = ControlPlane {
            members: names.map(|it| it.parse().unwrap()).collect(),
            ..ControlPlane::default()
        };
        plane.rollout.max_unavailable = Share::Nodes(match without {
            Some(Without::MaxUnavailable) => 9,
            _ => most_drained,
        });
        let max_unavailable = plane.rollout.max_unavailable;
        plane
            .rollout
            .pools
            .insert("batch".parse().unwrap(), Pool { max_unavailable });
        let mut nodes = Vec::from_iter(
            (0..control_plane + workers).map(|it| Machine::new(it, it < control_plane)),
        );
        let mut api = Vec::from_iter(nodes.iter().map(|node| NodeSummary {
            name: node.number.to_string(),
            is_control_plane: node.is_control_plane,
            readiness: Readiness::Ready,
            readiness_age: LONGEST_ABSENCE,
            kubelet: None,
            most_pods: 110,
            report: Report {
                pool: (workers < 9 && node.number % pools == 1).then(|| "batch".parse().unwrap()),
                healthy: true,
                ..Report::default()
            },
            slot: None,
        }));
        if random.u8(..4) == 0 {
            nodes.last_mut().unwrap().is_dead = true;
            api.last_mut().unwrap().readiness = Readiness::Unknown;
        }
        Self {
            settings: Daemon {
                healthy_for: Span::seconds(TICK),
                health_deadline: Span::seconds(6 * TICK),
                reboot: without != Some(Without::Reboot),
                ..Daemon::default()
            },
            heard: nodes
                .iter()
                .map(|node| if node.is_dead { 0 } else { LONGEST_ABSENCE })
                .collect(),
            random,
            without,
            time: LONGEST_ABSENCE,
            term: 0,
            plane,
            most_drained,
            configs: vec![Config::default()],
            harmed: vec![Vec::new()],
            nodes,
            api,
            control: Control::default(),
            outage: None,
            crashes: 0,
            is_quiet: false,
        }
    }

    pub fn publish(&mut self, config: Config) {
        self.configs.push(config);
        self.harmed.push(Vec::new());
    }

    pub fn begin_outage(&mut self, outage: Outage, ticks: u32) {
        if self.outage.is_none() {
            self.outage = Some((outage, self.time + u64::from(ticks + 1) * TICK));
            self.term += u64::from(outage == Outage::Api);
        }
    }

    pub fn change_leader(&mut self) {
        self.begin_outage(Outage::Api, 0);
    }

    /// A third crash under one config would rightly be blamed on it.
    pub fn crash(&mut self, node: usize) {
        if self.crashes < 2 {
            self.crashes += 1;
            self.nodes[node].reboot(self.time + self.random.u64(2..8) * TICK);
        }
    }

    /// The operator resumes all that is paused. An outage takes its course.
    pub fn calm(&mut self) {
        (self.control.is_paused, self.is_quiet) = (false, false);
        let paused = self.nodes.iter_mut().filter(|node| node.is_paused);
        paused.for_each(|node| node.toggle_pause(self.time));
    }

    fn is_out(&self, outage: Outage) -> bool {
        self.outage.is_some_and(|(it, _)| it == outage)
    }

    pub fn tick(&mut self) -> Checked {
        self.time += TICK;
        self.outage.take_if(|(_, end)| *end <= self.time);
        for index in 0..self.nodes.len() {
            self.run_node(index)?;
        }
        if !self.is_out(Outage::Api) && (!self.is_quiet || self.time.is_multiple_of(4 * TICK)) {
            self.round()?;
        }
        Ok(())
    }

    fn run_node(&mut self, index: usize) -> Checked {
        let is_api_out = self.is_out(Outage::Api);
        let is_cut_off =
            self.is_out(Outage::ControlPlaneCutOff) && !self.nodes[index].is_control_plane;
        let around = Surroundings {
            time: self.time,
            settings: &self.settings,
            configs: &self.configs,
            has_api: !is_api_out && !is_cut_off,
            has_source: !self.is_out(Outage::Source),
            is_ready: self.api[index].readiness == Readiness::Ready,
            skips_fresh_poll: self.without == Some(Without::FreshPoll),
        };
        let (node, object) = (&mut self.nodes[index], &mut self.api[index]);
        let is_up = !node.is_dead && node.down_until <= self.time;
        let is_connected =
            |node: &Machine| is_up && around.has_api && !node.is_cut_off() && !node.is_dead;

        if is_api_out || is_connected(node) && !node.suffers(Harm::CrashesKubelet) {
            let is_back = !is_api_out || object.readiness == Readiness::Ready;
            self.heard[index] = if is_back {
                self.time
            } else {
                self.heard[index]
            };
        }
        let readiness = match self.time - self.heard[index] < GRACE {
            true => Readiness::Ready,
            false => Readiness::Unknown,
        };
        object.readiness_age += TICK;
        if object.readiness != readiness {
            (object.readiness, object.readiness_age, self.is_quiet) = (readiness, 0, false);
        }
        if self.without == Some(Without::GivingUpOnDeadNodes) && object.is_silent() {
            object.readiness_age = 0;
        }
        if !is_up {
            return Ok(());
        }

        let grant = object.slot.as_ref().and_then(|slot| slot.grant());
        let is_known = is_connected(node)
            && node
                .unsent
                .as_ref()
                .is_none_or(|it| it.slot_request() == object.report.slot_request());
        node.see_slot(is_known.then(|| grant.map_or(SlotView::None, SlotView::Granted)));
        if self.random.bool() || !around.has_source {
            node.poll(&around);
        }
        let applied = node.run(&around)?;
        if is_connected(node)
            && let Some(report) = node.unsent.take()
        {
            let report = Report {
                pool: object.report.pool.take(),
                ..report
            };
            (object.report, self.is_quiet) = (report, false);
        }
        applied.map_or(Ok(()), |config| self.check_applied(index, config))
    }

    fn is_in_pool_of(&self, one: usize, other: usize) -> bool {
        let pool = |it: &NodeSummary| {
            (
                it.is_control_plane,
                it.report.pool.is_some() && !it.is_control_plane,
            )
        };
        pool(&self.api[one]) == pool(&self.api[other])
    }

    fn check_applied(&mut self, index: usize, config: usize) -> Checked {
        if config + 1 != self.configs.len() {
            return Err(format!("{index} has applied a config that was replaced"));
        }
        if self.nodes[index].harm_of(self.configs[config]).is_some() {
            let is_second = |other: &usize| *other != index && self.is_in_pool_of(*other, index);
            if self.harmed[config].iter().any(is_second) {
                return Err(format!(
                    "{index} is a second node to be harmed: {}",
                    self.describe()
                ));
            }
            self.harmed[config].push(index);
        }
        Ok(())
    }

    /// The Nodes as a coordinator that lacks a rule would see them.
    fn distorted(&self) -> Option<Vec<NodeSummary>> {
        let rule = self
            .without
            .filter(|it| matches!(it, Without::Halts | Without::Canary))?;
        let mut nodes = self.api.clone();
        if rule == Without::Halts {
            nodes.iter_mut().for_each(|node| node.report.failed = false);
        } else if let Some(mut proof) = nodes
            .iter()
            .rfind(|node| node.waits_for().is_some())
            .cloned()
        {
            (
                proof.slot,
                proof.report.request,
                proof.report.staged_request,
            ) = Default::default();
            proof.report.progress.as_mut()?.proof = Some(Proof::Full);
            nodes.push(proof);
        }
        Some(nodes)
    }

    fn round(&mut self) -> Checked {
        let (now, distorted) = (
            Now {
                time: self.time,
                term: self.term,
            },
            self.distorted(),
        );
        let seen = distorted.as_ref().unwrap_or(&self.api);
        self.control = self.control.updated(seen, now.time);
        let settings = Settings {
            rollout: &self.plane.rollout,
            members: self.plane.members.len(),
            poll_interval: Duration::from_secs(2 * TICK),
            leader: "0",
        };
        let steps = decide(seen, None, &self.control, settings, now);
        self.is_quiet = true;
        for (index, step) in steps.into_iter().enumerate().take(self.nodes.len()) {
            if matches!(step, Step::Nothing | Step::Wait(_) | Step::Defer(_)) {
                continue;
            }
            self.is_quiet = false;
            // A patch may be lost, a pod may take long to leave, and the test Pod to start.
            if self.random.u8(..8) == 0 {
                continue;
            }
            let (failures, node) = (self.probe(index), &self.api[index]);
            self.api[index].slot = match (step, &node.slot) {
                (Step::Start(slot), _) => Some(*slot),
                (Step::Drain, Some(slot)) => Some(slot.after_drain(now)),
                (Step::Baseline, Some(slot)) => {
                    let is_ready = node.readiness == Readiness::Ready;
                    Some(slot.after_baseline(failures, is_ready, now))
                }
                (Step::Probe { id, follows_outage }, Some(slot)) => {
                    let follows_outage =
                        follows_outage && self.without != Some(Without::OutageEvidence);
                    Some(slot.with(|it| {
                        it.answer = Some(Answer {
                            id,
                            failures,
                            follows_outage,
                        })
                    }))
                }
                _ => None,
            };
            self.check_drains(index)?;
        }
        Ok(())
    }

    fn probe(&self, index: usize) -> Vec<Failure> {
        let node = &self.nodes[index];
        let is_away = node.is_dead
            || node.down_until > self.time
            || self.is_out(Outage::ControlPlaneCutOff) && !node.is_control_plane;
        let is_closed = is_away
            || [Harm::DropsAll, Harm::DropsInbound, Harm::CrashesKubelet]
                .iter()
                .any(|it| node.suffers(*it));
        let has_no_pod = is_away
            || node.is_cut_off()
            || [Harm::BreaksPods, Harm::CrashesKubelet]
                .iter()
                .any(|it| node.suffers(*it));
        let failing = [(is_closed, Probe::Kubelet), (has_no_pod, Probe::PodStart)].into_iter();
        let failing =
            failing.filter(|(fails, _)| *fails && self.without != Some(Without::OutsideProbes));
        failing
            .map(|(_, probe)| Failure {
                probe,
                message: String::new(),
            })
            .collect()
    }

    fn check_drains(&self, index: usize) -> Checked {
        if self.api[index]
            .slot
            .as_ref()
            .is_none_or(|it| it.phase == Phase::Granted)
        {
            return Ok(());
        }
        let is_control_plane = self.api[index].is_control_plane;
        let is_out = |other: &usize| {
            let slot = self.api[*other].slot.as_ref().filter(|_| {
                !self.nodes[*other].is_dead && !self.api[*other].has_stalled(self.time)
            });
            slot.is_some_and(|it| is_control_plane || it.id.contains("drained"))
                && self.is_in_pool_of(*other, index)
        };
        match (0..self.api.len()).filter(is_out).count()
            > if is_control_plane {
                1
            } else {
                self.most_drained
            } {
            true => Err(format!("too many are drained: {}", self.describe())),
            false => Ok(()),
        }
    }

    fn alive(&self) -> impl Iterator<Item = (&Machine, &NodeSummary)> {
        self.nodes
            .iter()
            .zip(&self.api)
            .filter(|(node, _)| !node.is_dead)
    }

    /// The rollout has ended or halted, and no machine that is alive has any harm left.
    pub fn is_at_rest(&self) -> bool {
        let is_well = |(node, object): (&Machine, &NodeSummary)| {
            !node.is_harmed() && !node.state.stage().is_in_flight() && object.slot.is_none()
        };
        self.is_complete() || !self.control.halts.is_empty() && self.alive().all(is_well)
    }

    pub fn is_complete(&self) -> bool {
        self.alive().all(|(node, object)| {
            let is_done =
                node.config() + 1 == self.configs.len() && node.state.stage() == Stage::Done;
            is_done && !node.is_harmed() && object.slot.is_none()
        })
    }

    pub fn describe(&self) -> String {
        let node = |(node, object): (&Machine, &NodeSummary)| {
            let (state, slot) = (
                node.state.stage(),
                object.slot.as_ref().map(|it| it.label()),
            );
            format!(
                "[config {} {state} {:?} {slot:?} dead={}]",
                node.config(),
                object.readiness,
                node.is_dead
            )
        };
        let nodes = String::from_iter(self.nodes.iter().zip(&self.api).map(node));
        format!("{nodes} {:?} at {}", self.configs, self.time)
    }
}
