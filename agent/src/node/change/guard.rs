//! The rollback guard, which verifies a generation in the place of a daemon that has just failed.

use std::time::Duration;

use anyhow::Result;

use crate::host::journal;
use crate::host::lock;
use crate::model::agent::DAEMON;
use crate::net::Deadline;
use crate::node::etcd::Backup;
use crate::node::rollback::{self, Cause};
use crate::node::{Machine, generations, pause};
use crate::stored::files;

const TIMEOUT: Duration = Duration::from_secs(600);

pub async fn run(machine: &Machine, backup: &impl Backup) -> Result<()> {
    let root = &machine.root;
    let history = generations::history(root)?;
    let is_busy = lock::owner(&root.follow(files::LOCK.path)?).is_some();
    let unverified = history.current().filter(|current| current.is_unverified());
    let (Some(current), Some(earlier)) = (unverified, history.rollback_target()) else {
        return Ok(());
    };
    if is_busy || pause::current(root).is_some() {
        return Ok(());
    }
    // This nodeboot may be too old for the new config.
    let loaded =
        generations::config_of(root, current).or_else(|_| generations::config_of(root, earlier))?;
    let (limit, deadline) = (
        loaded.config.daemon.health_deadline,
        Deadline::after(TIMEOUT),
    );
    if generations::verification_age(root, &history, deadline).await? >= limit.0 {
        let log = journal::last_log_lines(DAEMON).await;
        let why = format!("{DAEMON} was still failing after {limit}{log}");
        let cause = Cause::Unhealthy(current.number, why);
        let done = rollback::roll_back(machine, backup, cause, deadline).await?;
        let (to, from) = (done.to, done.from);
        log::warn!("returned to generation {to}, since the daemon does not run on {from}");
    }
    Ok(())
}
