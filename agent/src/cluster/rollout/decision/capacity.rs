//! How many nodes may make a change at once: canaries, waves and `maxUnavailable`.

use std::collections::BTreeMap;

use super::{Settings, Step};
use crate::cluster::rollout::summary::NodeSummary;
use crate::config::node::LabelValue;
use crate::config::rollout::Rollout;
use crate::node::change::gate::SlotKind;
use crate::node::change::identity::Change;
use crate::node::change::state::{Proof, Wave};

/// When this many nodes of a pool have skipped probes, that is how the cluster is, and no fault of
/// those nodes.
const PARTIAL_PROOFS: usize = 3;

/// The same for every node of a wave, or each new slot would rewrite all the waiting Nodes.
const NOT_ITS_TURN: &str = "other nodes of its pool go first";
const ONE_AT_A_TIME: &str =
    "control-plane nodes go one at a time, and only while all the others are healthy";
/// The coordinator probes each node of a wave in every round, and a round must stay short.
const LARGEST_WAVE: usize = 250;

pub struct Capacity<'a> {
    rollout: &'a Rollout,
    members: usize,
    is_control_plane_busy: bool,
    working_control_plane: usize,
    /// The nodes that have rolled their change back without blaming it, and want another attempt.
    retrying: Vec<&'a NodeSummary>,
    pools: BTreeMap<Option<&'a LabelValue>, Pool<'a>>,
}

#[derive(Default)]
struct Pool<'a> {
    size: usize,
    unavailable: usize,
    slots: usize,
    has_canary: bool,
    /// The nodes that the coordinator has probed after their last change.
    done: Vec<(&'a NodeSummary, &'a Change, Proof)>,
}

/// A pool that the policy does not list counts as the default pool.
fn pool_of<'a>(node: &NodeSummary, rollout: &'a Rollout) -> Option<&'a LabelValue> {
    Some(rollout.pools.get_key_value(node.report.pool.as_ref()?)?.0)
}

impl<'a> Capacity<'a> {
    pub fn of(nodes: &'a [NodeSummary], settings: Settings<'a>, time: u64) -> Self {
        let Settings {
            rollout, members, ..
        } = settings;
        let control_plane = || nodes.iter().filter(|node| node.is_control_plane);
        let mut pools = BTreeMap::<_, Pool>::new();
        for worker in nodes.iter().filter(|node| !node.is_control_plane) {
            let (pool, uses_slot) = (
                pools.entry(pool_of(worker, rollout)).or_default(),
                worker.uses_slot(time),
            );
            // A replaced machine leaves its Node behind.
            if worker.is_long_absent() && !uses_slot {
                continue;
            }
            let record = worker.slot.as_ref().and_then(|slot| slot.record.as_ref());
            pool.size += 1;
            pool.unavailable += usize::from(!worker.is_healthy() || worker.slot.is_some());
            pool.slots += usize::from(uses_slot);
            pool.has_canary |= uses_slot && record.is_some_and(|it| it.wave == Wave::Canary);
            let proof = worker.report.progress.as_ref().and_then(|it| it.proof);
            let done = worker.report.change().zip(proof);
            pool.done
                .extend(done.map(|(change, proof)| (worker, change, proof)));
        }
        Self {
            rollout,
            members,
            is_control_plane_busy: control_plane().any(|node| node.uses_slot(time)),
            working_control_plane: control_plane().filter(|node| node.works()).count(),
            retrying: Vec::from_iter(
                nodes
                    .iter()
                    .filter(|node| node.report.attempts() > 0 && !node.is_dead()),
            ),
            pools,
        }
    }

    pub fn is_control_plane_busy(&self) -> bool {
        self.is_control_plane_busy
    }

    /// Takes a slot for the node, or says what it waits for.
    pub fn take(&mut self, node: &NodeSummary, kind: SlotKind) -> Result<Wave, Step> {
        let wave = self.next_wave(node, kind)?;
        // If the change is harmful after all, it is to harm the same node again.
        let group = |it: &NodeSummary| (!it.is_control_plane).then(|| pool_of(it, self.rollout));
        let is_ahead = |it: &&&NodeSummary| {
            group(it) == group(node) && it.has_change_of(node) && !it.is_broken_anyway()
        };
        let ahead = self.retrying.iter().find(is_ahead);
        if let Some(ahead) = ahead.filter(|_| wave == Wave::Canary && node.report.attempts() == 0) {
            return Err(Step::Wait(format!(
                "{} tries this change again first",
                ahead.name
            )));
        }
        if node.is_control_plane {
            self.is_control_plane_busy = true;
        } else if let Some(pool) = self.pools.get_mut(&pool_of(node, self.rollout)) {
            pool.unavailable += usize::from(node.is_healthy());
            pool.slots += 1;
            pool.has_canary |= wave == Wave::Canary;
        }
        Ok(wave)
    }

    fn next_wave(&mut self, node: &NodeSummary, kind: SlotKind) -> Result<Wave, Step> {
        if node.is_control_plane {
            // By number, since a replaced machine leaves its Node behind.
            let others = self.working_control_plane - usize::from(node.works());
            if self.is_control_plane_busy || others + 1 < self.members {
                return Err(Step::Wait(ONE_AT_A_TIME.into()));
            }
            return Ok(Wave::Canary);
        }
        let (name, rollout) = (pool_of(node, self.rollout), self.rollout);
        let share = name.map_or(rollout.max_unavailable, |it| {
            rollout.pools[it].max_unavailable
        });
        let pool = self.pools.entry(name).or_default();
        let most = share.of(pool.size);
        // An unhealthy node is unavailable already, and the change may repair it.
        let is_full = pool.slots >= most || node.is_healthy() && pool.unavailable >= most;
        if most == 0 || kind == SlotKind::Drained && is_full {
            let pool = name.map_or("the default pool".into(), |name| format!("pool {name}"));
            let obstacle = format!("{pool} allows {most} unavailable nodes (`maxUnavailable`)");
            return Err(if most == 0 {
                Step::Defer(obstacle)
            } else {
                Step::Wait(obstacle)
            });
        }
        match node.report.requested_change() {
            Some(change) => pool.wave(change, kind).map_err(Step::Wait),
            None => Ok(Wave::Later),
        }
    }
}

impl Pool<'_> {
    /// A canary goes alone. Then a staged change doubles its wave, up to a quarter of the pool.
    fn wave(&self, change: &Change, kind: SlotKind) -> Result<Wave, String> {
        let is_at_most =
            kind == SlotKind::Staged && self.slots >= (self.size / 4).clamp(1, LARGEST_WAVE);
        if is_at_most || self.has_canary {
            return Err(NOT_ITS_TURN.into());
        }
        let (mut full, mut partial, mut lost) = (0, 0, Vec::new());
        for (node, _, proof) in self.done.iter().filter(|(_, done, _)| done.is_same(change)) {
            match (proof, node.is_healthy()) {
                (Proof::Full, true) => full += 1,
                (Proof::Full, false) => lost.push(&node.name),
                (Proof::Partial, true) => partial += 1,
                _ => {}
            }
        }
        let proved = full
            + if partial >= PARTIAL_PROOFS {
                partial
            } else {
                0
            };
        // In a large pool some node is always on its way out.
        if let Some(name) = lost.first().filter(|_| lost.len() > proved / 4) {
            return Err(format!(
                "{name} has become unhealthy since it made this change"
            ));
        }
        match (proved, kind) {
            (0, _) if self.slots == 0 => Ok(Wave::Canary),
            (1.., SlotKind::Drained) => Ok(Wave::Later),
            (1.., SlotKind::Staged) if self.slots <= proved => Ok(Wave::Later),
            _ => Err(NOT_ITS_TURN.into()),
        }
    }
}
