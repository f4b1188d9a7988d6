//! Noting an attempt, before a run makes its config the current generation.

use anyhow::{Result, ensure};

use super::decision::Before;
use super::file::ChangeFile;
use super::identity::Change;
use super::probes::Probe;
use super::probing;
use super::state::{Attempt, Origin, State};
use crate::config::saved::Loaded;
use crate::host::Root;
use crate::host::lock::RunLock;
use crate::net::Deadline;
use crate::node::history::History;
use crate::node::{Machine, generations, pause, rotation, usage};

/// Who applies a config.
pub enum Initiator {
    Command,
    /// It has decided on the attempt in the state `from`.
    Daemon {
        from: Box<State>,
        origin: Box<Origin>,
        before: Before,
    },
}

impl Initiator {
    /// Refuses what the daemon decided before it had the lock, if that no longer holds.
    pub fn check(&self, root: &Root, _: &RunLock) -> Result<()> {
        if let Self::Daemon { from, .. } = self {
            ensure!(pause::current(root).is_none(), "the node has been paused");
            let is_same = ChangeFile::read(root).state == **from;
            ensure!(is_same, "a command has changed the node meanwhile");
        }
        Ok(())
    }
}

/// Does nothing if `next` is no new generation, or if no daemon will verify it.
pub async fn note(
    machine: &Machine,
    initiator: Initiator,
    next: &Loaded,
    history: &History,
    lock: &RunLock,
    deadline: Deadline,
) -> Result<()> {
    let root = &machine.root;
    let current = generations::current_config(root).ok();
    let current = current.filter(|_| history.current().is_some());
    let is_same = current.as_ref().is_some_and(|it| it.is_same(next));
    if is_same || !root.is_live() || !next.config.has_daemon() {
        return Ok(());
    }
    let (file, generation) = (ChangeFile::read(root), history.next_number());
    let can_return = |it: &Loaded| history.has_good() || usage::is_in_cluster(root, &it.config);
    let state = match current.filter(can_return) {
        None => State::Idle,
        Some(current) => {
            let (origin, before) = match initiator {
                Initiator::Daemon { origin, before, .. } => (*origin, before),
                Initiator::Command => {
                    let change = Change::between(&current, file.documents(history), next);
                    (Origin::Command(Some(change)), before_command(&file.state))
                }
            };
            let is_probed = matches!(before, Before::Probed(_));
            let baseline = match before {
                Before::Kept(baseline) => baseline,
                Before::Probed(failing) => {
                    let mut baseline = probing::baseline(machine, &current, deadline).await;
                    baseline.failing.extend(failing);
                    baseline
                }
            };
            let mut attempt = Attempt {
                origin,
                generation,
                baseline,
                boots: 0,
            };
            ensure!(
                !is_probed || attempt.may_begin(),
                "the API cannot be reached"
            );
            if rotation::is_locked_out(root, next) {
                // The cluster gives it no config until it has joined again.
                attempt.baseline.failing.push(Probe::Source);
            }
            if let Origin::Command(_) = attempt.origin {
                // The daemon may lack the operator's credentials, and `--force` may change the cluster.
                attempt.baseline.failing.push(Probe::Source);
                attempt.baseline.cluster = None;
            }
            State::Verifying(attempt)
        }
    };
    let file = file.with_documents(generation, next.documents(), history);
    file.enter(state).save(root, lock)
}

/// What an unverified generation has broken must not pass for how the node was before.
fn before_command(state: &State) -> Before {
    match state {
        State::Verifying(attempt) | State::Stuck { attempt, .. } => {
            Before::Kept(attempt.baseline.clone())
        }
        _ => Before::Probed(Vec::new()),
    }
}
