use serde_json::{Value, json};

use super::*;
use crate::cluster::rollout::report::{Progress, Report};
use crate::cluster::rollout::summary::{LONGEST_ABSENCE, Readiness};
use crate::node::change::identity::Change;
use crate::node::change::probes::{Failure, Probe};
use crate::node::change::state::Proof;
use crate::types::{ShortDigest, Version};
use SlotKind::{Drained, Staged};

/// Midnight.
const NOW: Now = Now {
    time: 86_400,
    term: 0,
};
const BAD: u8 = 1;
const FIX: u8 = 2;

struct Cluster {
    nodes: Vec<NodeSummary>,
    rollout: Rollout,
    foreign: Option<ForeignControlPlane>,
    leader: &'static str,
    control: Control,
}

fn change(number: u8) -> Change {
    let document = ShortDigest([number; 6]);
    Change::of_documents(document, &[ShortDigest([0; 6])], &[document])
}

impl Cluster {
    /// Three control-plane nodes and `workers` workers on 1.33, all healthy.
    fn new(workers: usize, rollout: Value) -> Self {
        let node = |index| NodeSummary {
            name: format!("n{index}"),
            is_control_plane: index < 3,
            readiness: Readiness::Ready,
            readiness_age: NOW.time,
            kubelet: Some(Version::new(1, 33, 0)),
            report: Report {
                healthy: true,
                ..Report::default()
            },
            slot: None,
            most_pods: 110,
        };
        Self {
            nodes: (0..3 + workers).map(node).collect(),
            rollout: serde_json::from_value(rollout).unwrap(),
            foreign: None,
            leader: "n1",
            control: Control::default(),
        }
    }

    fn report(&mut self, index: usize, stage: Stage, number: u8) -> &mut Report {
        let report = &mut self.nodes[index].report;
        let proof = (stage == Stage::Done).then_some(Proof::Full);
        report.progress = Some(Progress {
            stage,
            proof,
            change: Some(change(number)),
            ..Progress::default()
        });
        (report.failed, report.request, report.staged_request) = (stage.has_failed(), None, None);
        report
    }

    fn ask(
        &mut self,
        nodes: impl IntoIterator<Item = usize>,
        kind: SlotKind,
        number: u8,
        minor: u64,
    ) {
        for index in nodes {
            let report = self.report(index, Stage::Waiting, number);
            let field = if kind == Drained {
                &mut report.request
            } else {
                &mut report.staged_request
            };
            *field = Some(Request {
                id: number.to_string().parse().unwrap(),
                kubernetes: Some(Version::new(1, minor, 0)),
                needs_window: false,
            });
        }
    }

    fn steps(&mut self) -> Vec<Step> {
        self.control = self.control.updated(&self.nodes, NOW.time);
        let settings = Settings {
            rollout: &self.rollout,
            members: 3,
            poll_interval: Duration::from_secs(60),
            leader: self.leader,
        };
        decide(
            &self.nodes,
            self.foreign.as_ref(),
            &self.control,
            settings,
            NOW,
        )
    }

    /// The nodes that get a slot in the next round.
    fn going(&mut self) -> Vec<usize> {
        let steps = self.steps();
        (0..steps.len())
            .filter(|index| matches!(steps[*index], Step::Start(_)))
            .collect()
    }

    fn start(&mut self, index: usize) -> &mut Slot {
        let Step::Start(slot) = self.steps().remove(index) else {
            panic!("n{index} gets no slot")
        };
        self.nodes[index].slot.insert(*slot)
    }

    /// The size of each wave, if every node succeeds.
    fn waves(&mut self) -> Vec<usize> {
        let waves = std::iter::from_fn(|| {
            let going = self.going();
            going
                .iter()
                .for_each(|index| _ = self.report(*index, Stage::Done, FIX));
            (!going.is_empty()).then_some(going.len())
        });
        waves.collect()
    }

    fn set_absent(&mut self, index: usize, seconds: u64) {
        (self.nodes[index].readiness, self.nodes[index].readiness_age) =
            (Readiness::Unknown, seconds);
    }

    #[track_caller]
    fn assert_waits(&mut self, index: usize, words: &str) {
        let step = &self.steps()[index];
        assert!(
            matches!(step, Step::Wait(why) | Step::Defer(why) if why.contains(words)),
            "{step:?}"
        );
    }
}

#[test]
fn after_the_canary_staged_waves_double_up_to_a_quarter_and_drains_follow_max_unavailable() {
    for (kind, most, expected) in [
        (Staged, "1", &[1, 2, 4, 6, 6, 5][..]),
        (Drained, "10", &[1, 10, 10, 3]),
        (Staged, "0", &[]),
        (Drained, "0", &[]),
    ] {
        let mut cluster = Cluster::new(24, json!({"maxUnavailable": most}));
        cluster.ask(3..27, kind, FIX, 33);
        assert_eq!(cluster.waves(), expected, "{kind:?} {most}");
    }
}

#[test]
fn a_node_that_skipped_probes_is_no_proof_until_three_have() {
    let mut cluster = Cluster::new(24, json!({}));
    cluster.ask(3..27, Staged, FIX, 33);
    for (index, wave) in [(3, 1), (4, 1), (5, 4)] {
        cluster
            .report(index, Stage::Done, FIX)
            .progress
            .as_mut()
            .unwrap()
            .proof = Some(Proof::Partial);
        assert_eq!(cluster.going().len(), wave);
    }
}

#[test]
fn a_canary_that_fails_after_it_has_passed_holds_its_pool() {
    let mut cluster = Cluster::new(3, json!({}));
    cluster.ask(4..6, Staged, BAD, 33);
    cluster.report(3, Stage::Done, BAD).healthy = false;
    cluster.assert_waits(4, "n3 has become unhealthy");
}

#[test]
fn a_control_plane_node_goes_first_and_only_while_the_others_are_healthy() {
    let mut cluster = Cluster::new(1, json!({}));
    cluster.ask(0..4, Staged, FIX, 33);
    assert_eq!(cluster.going(), [0]);
    cluster.assert_waits(3, "control plane goes first");
    cluster.nodes[2].report.healthy = false;
    assert_eq!(cluster.going(), [2]);
    cluster.set_absent(2, 0);
    assert_eq!(cluster.going(), [0; 0]);
    // Another change has nothing to wait for.
    cluster.ask([3], Staged, BAD, 33);
    assert_eq!(cluster.going(), [3]);
}

#[test]
fn a_worker_waits_a_while_for_a_control_plane_node_that_has_not_polled_yet() {
    let mut cluster = Cluster::new(1, json!({}));
    cluster.ask([3], Staged, FIX, 33);
    let documents = change(FIX).removed;
    cluster.nodes[0].report.progress = Some(Progress {
        documents,
        is_current: true,
        ..Progress::default()
    });
    assert_eq!(cluster.going(), [3]);
    cluster.nodes[3].report.progress.as_mut().unwrap().since = NOW.time - 60;
    cluster.assert_waits(3, "control plane goes first");
}

#[test]
fn a_failure_halts_its_own_change_and_ends_its_drains_and_outlasts_the_node() {
    let mut cluster = Cluster::new(3, json!({"maxUnavailable": "100%"}));
    cluster.ask([5], Drained, BAD, 33);
    cluster.start(5);
    cluster.ask([4], Drained, BAD, 33);
    cluster.report(3, Stage::Rejected, BAD);
    cluster.assert_waits(4, "n3 has failed");
    assert_eq!(cluster.steps()[5], Step::Release);
    cluster.nodes[5].slot = None;
    cluster.nodes.remove(3);
    cluster.assert_waits(3, "n3 has failed");
    cluster.ask([3], Drained, FIX, 33);
    assert_eq!(cluster.going(), [3]);
}

#[test]
fn a_node_that_vanishes_with_its_slot_halts_that_change_and_not_the_fix() {
    let mut cluster = Cluster::new(2, json!({}));
    cluster.ask(3..5, Drained, BAD, 33);
    let slot = cluster.start(3);
    slot.phase = Phase::Granted;
    slot.record.as_mut().unwrap().since -= LONGEST_ABSENCE;
    cluster.set_absent(3, LONGEST_ABSENCE);
    cluster.assert_waits(4, "n3 has failed");
    cluster.ask([4], Drained, FIX, 33);
    assert_eq!(cluster.going(), [4]);
}

#[test]
fn each_known_pool_has_its_own_limit_and_a_long_dead_node_uses_none() {
    let mut cluster = Cluster::new(6, json!({"pools": {"gpu": {"maxUnavailable": "2"}}}));
    cluster.ask(3..8, Drained, FIX, 33);
    cluster.report(8, Stage::Done, FIX);
    for (node, pool) in cluster.nodes[4..]
        .iter_mut()
        .zip(["mine", "gpu", "gpu", "gpu", "gpu"])
    {
        node.report.pool = pool.parse().ok();
    }
    assert_eq!(cluster.going(), [3, 5, 6]);
    cluster.set_absent(7, 0);
    assert_eq!(cluster.going(), [3, 5]);
    cluster.assert_waits(6, "pool gpu allows 2 unavailable nodes");
    cluster.set_absent(7, LONGEST_ABSENCE);
    assert_eq!(cluster.going(), [3, 5, 6]);
}

#[test]
fn a_control_plane_node_waits_for_kubelets_that_would_fall_too_far_behind_and_lets_them_go() {
    let mut cluster = Cluster::new(1, json!({}));
    cluster.nodes[3].kubelet = Some(Version::new(1, 30, 0));
    cluster.ask(0..3, Drained, FIX, 34);
    cluster.ask([3], Drained, FIX, 33);
    cluster.assert_waits(0, "more than 3 minor releases");
    assert_eq!(cluster.going(), [3]);
    cluster.ask([3], Drained, BAD, 34);
    cluster.assert_waits(3, "newer than the API server");
}

#[test]
fn no_drain_begins_outside_the_window_but_one_that_has_begun_finishes() {
    let window = |start| json!({"window": {"start": start, "length": "1h"}});
    let (mut closed, mut open) = (
        Cluster::new(1, window("02:00")),
        Cluster::new(1, window("23:30")),
    );
    closed.ask([3], Staged, FIX, 33);
    assert_eq!(closed.going(), [3]);
    closed.ask([3], Drained, FIX, 33);
    closed.assert_waits(3, "window is closed");
    open.ask([3], Drained, FIX, 33);
    closed.nodes[3].slot = Some(open.start(3).clone());
    assert_eq!(closed.steps()[3], Step::Drain);
    closed.control.is_paused = true;
    assert_eq!(closed.steps()[3], Step::Release);
}

#[test]
fn a_reboot_needs_a_window_and_holds_nobody_up_without_one() {
    let mut cluster = Cluster::new(1, json!({}));
    cluster.ask(2..4, Drained, FIX, 33);
    cluster
        .nodes
        .iter_mut()
        .for_each(|node| node.report.progress = None);
    cluster.nodes[2]
        .report
        .request
        .as_mut()
        .unwrap()
        .needs_window = true;
    assert_eq!(cluster.steps()[2], Step::Defer(NO_WINDOW.into()));
    assert_eq!(cluster.going(), [3]);
    cluster.rollout =
        Cluster::new(0, json!({"window": {"start": "23:30", "length": "1h"}})).rollout;
    assert_eq!(cluster.going(), [2]);
    cluster.start(2);
    cluster.rollout.window = None;
    assert_eq!(cluster.steps()[2], Step::Release);
}

#[test]
fn a_node_of_the_last_release_keeps_its_slot_until_its_upgrade_is_verified() {
    let mut cluster = Cluster::new(1, json!({}));
    let released =
        r#"{"healthy": true, "failed": false, "request": {"id": "abc", "kubernetes": null}}"#;
    cluster.nodes[3].report = serde_json::from_str(released).unwrap();
    let slot = cluster.start(3);
    *slot = slot.after_drain(NOW);
    assert_eq!(slot.label(), "granted.abc");
    cluster.report(3, Stage::Verifying, FIX);
    assert_eq!(cluster.steps()[3], Step::Nothing);
    cluster.report(3, Stage::Done, FIX);
    assert_eq!(cluster.steps()[3], Step::Release);
}

#[test]
fn the_coordinators_own_node_goes_last_unless_it_is_the_one_that_needs_the_change() {
    let mut cluster = Cluster::new(0, json!({}));
    cluster.ask(1..3, Staged, FIX, 33);
    assert_eq!(cluster.going(), [2]);
    cluster.nodes[1].report.healthy = false;
    assert_eq!(cluster.going(), [1]);
}

#[test]
fn deleting_a_canary_halts_its_change_only_if_it_had_become_unhealthy() {
    for (is_harmed, going) in [(true, &[][..]), (false, &[3])] {
        let mut cluster = Cluster::new(2, json!({}));
        cluster.ask(3..5, Staged, BAD, 33);
        cluster.start(3).phase = Phase::Granted;
        cluster.nodes[3].report.healthy = !is_harmed;
        assert_eq!(cluster.going(), [0; 0]);
        cluster.nodes.remove(3);
        assert_eq!(cluster.going(), going);
    }
}

#[test]
fn a_probe_is_skipped_only_when_one_leader_has_seen_it_fail_for_a_minute() {
    let mut cluster = Cluster::new(1, json!({}));
    cluster.ask([3], Staged, FIX, 33);
    let mut slot = cluster.start(3).clone();
    for (seconds, term, phase) in [
        (100, 0, Phase::Probing),
        (200, 1, Phase::Probing),
        (259, 1, Phase::Probing),
        (260, 1, Phase::Granted),
    ] {
        let failures = vec![Failure::new(Probe::PodStart, "it has not")];
        slot = slot.after_baseline(
            failures,
            true,
            Now {
                time: NOW.time + seconds,
                term,
            },
        );
        assert_eq!(slot.phase, phase, "{seconds}");
    }
}
