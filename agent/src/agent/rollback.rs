//! Returning to the last good generation.

use anyhow::{Context, Result, anyhow, ensure};

use super::history::{Generation, History};
use super::{Agent, Caution, loading};
use crate::config::skew;
use crate::engine::Options;
use crate::engine::report::Report;
use crate::source::Deadline;

pub enum Cause {
    Operator(Caution),
    /// The generation with this number did not prove healthy.
    Unhealthy(u64, String),
}

pub struct RolledBack {
    pub from: u64,
    pub to: u64,
    pub report: Report,
}

/// The generation to leave, and the one to return to.
fn ends(history: &History) -> Result<(&Generation, &Generation)> {
    let bad = history
        .current()
        .context("nothing has been applied here yet")?;
    let from = bad.number;
    let good = history.fallback();
    let good =
        good.with_context(|| format!("there is no good generation before {from} to return to"))?;
    Ok((bad, good))
}

impl Agent {
    pub async fn roll_back(&self, cause: Cause, deadline: Deadline) -> Result<RolledBack> {
        // Before the lock too, which would leave a trace on a tree that is no node's.
        ends(&self.history()?)?;
        let lock = self.lock(deadline).await?;
        let mut history = self.history()?;
        let (bad, good) = ends(&history)?;
        let (from, to) = (bad.number, good.number);
        let (reason, caution) = match cause {
            Cause::Operator(caution) => ("an operator asked for it".into(), caution),
            Cause::Unhealthy(number, reason) => {
                let is_same = number == from && bad.is_unproven();
                ensure!(is_same, "generation {number} is no longer on trial");
                (reason, Caution::Checked)
            }
        };
        let mut loaded = self.config_of(good)?;
        loading::resolve(self, &mut loaded, deadline).await?;
        if let (Ok(left), Caution::Checked) = (self.config_of(bad), caution) {
            skew::etcd(&left.config, &loaded.config).map_err(|cause| {
                anyhow!("{cause}; `nodeboot rollback --force` goes on, and `nodeboot etcd restore` brings back the snapshot from before the upgrade")
            })?;
        }
        let mut run = self.prepare(&loaded, Options::default(), deadline).await?;
        let other_scope = Some(bad.scope.clone()).filter(|scope| *scope != loaded.scope);
        history.fall_back(reason);
        // From here on the daemon, or the next `apply`, finishes an interrupted rollback.
        self.save_history(&history, &lock)?;

        let mut report = Report::default();
        if let Some(scope) = other_scope {
            // A run prunes only what its own locations installed.
            run.engine.scope = scope;
            report = self.carry_out(run, &lock).await?;
            run = self.prepare(&loaded, Options::default(), deadline).await?;
        }
        report.absorb(self.carry_out(run, &lock).await?);
        Ok(RolledBack { from, to, report })
    }
}
