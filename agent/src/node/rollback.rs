//! Returning to the last good generation.

use anyhow::{Context, Result, ensure};

use super::etcd::Backup;
use super::history::{Generation, History};
use super::run::Run;
use super::version_rules::Direction::Rollback;
use super::{
    Machine, VersionCheck, apply, generations, keys, loading, pause, privileges, version_rules,
};
use crate::engine::Options;
use crate::engine::report::Report;
use crate::net::Deadline;

pub enum Cause {
    Operator(VersionCheck),
    /// The generation with this number failed its verification.
    Unhealthy(u64, String),
}

pub struct RolledBack {
    pub from: u64,
    pub to: u64,
    pub report: Report,
}

/// The generation to leave, and the one to return to.
fn from_and_to<'a>(
    history: &'a History,
    cause: &Cause,
) -> Result<(&'a Generation, &'a Generation)> {
    // Running the command again after an interruption must not go one further back.
    if let Cause::Operator(VersionCheck::Checked) = cause
        && let Some(both) = history.unfinished_rollback().zip(history.current())
    {
        return Ok(both);
    }
    let bad = history
        .current()
        .context("nothing has been applied here yet")?;
    let from = bad.number;
    let missing = || format!("there is no good generation before {from} to return to");
    let target = match cause {
        Cause::Operator(_) => history.fallback(),
        Cause::Unhealthy(..) => history.rollback_target(),
    };
    Ok((bad, target.with_context(missing)?))
}

pub async fn roll_back(
    machine: &Machine,
    backup: &impl Backup,
    cause: Cause,
    deadline: Deadline,
) -> Result<RolledBack> {
    let root = &machine.root;
    // Checked before locking too, since the lock would leave a file in a tree that is no node's.
    from_and_to(&generations::history(root)?, &cause)?;
    let lock = privileges::lock(root, deadline).await?;
    let mut history = generations::history(root)?;
    let (bad, good) = from_and_to(&history, &cause)?;
    let (from, to) = (bad.number, good.number);
    let is_resumed = history.leaving == Some(from);
    let (reason, check) = match cause {
        Cause::Operator(check) => ("an operator asked for it".into(), check),
        Cause::Unhealthy(number, reason) => {
            let is_same = number == from && bad.is_unverified();
            ensure!(is_same, "generation {number} is no longer being verified");
            ensure!(pause::current(root).is_none(), "the node has been paused");
            (reason, VersionCheck::Recovering)
        }
    };
    let mut loaded = generations::config_of(root, good)?;
    loading::resolve(machine, &mut loaded, deadline).await?;
    let run = Run::prepare(machine, &loaded, Options::default(), deadline).await?;
    if !is_resumed {
        keys::check(root, &loaded)?;
        if !bad.is_unverified() {
            keys::check_not_rotated(generations::config_of(root, bad).ok().as_ref(), &loaded)?;
        }
        version_rules::prepare_step(machine, backup, &loaded, Rollback, check, deadline).await?;
        history.fall_back(reason);
        // From here on the daemon, `apply` or `rollback` finishes an interrupted rollback.
        generations::save_history(root, &history, &lock)?;
    }
    let report = apply::execute_current(machine, run, &loaded, &lock, deadline).await?;
    Ok(RolledBack { from, to, report })
}
