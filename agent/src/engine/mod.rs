//! Makes the host match the resources: observe, diff, apply concurrently, record, prune.

mod copies;
mod disruption;
mod execute;
mod graph;
mod housekeeping;
mod inventory;
mod join_token;
mod kinds;
mod live_originals;
mod ownership;
mod path_handover;
mod plan;
mod prune;
mod releasing;
mod reload;
pub mod report;
mod rollback;
mod run;
mod state;
pub mod state_file;
mod steps;
mod summary;
mod sysctl_history;
mod tree;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::block_in_place;

use crate::config::saved::Scope;
use crate::host::lock::RunLock;
use crate::host::{Root, account_expiry};
use crate::model::Resources;
use crate::model::impact::Impact;
use crate::model::resource::Spec;
use crate::source::Sources;
use kinds::{Verdict, certificate, entry, sysctl_restore, unit_restore};
use report::{Failure, Report};
use run::Run;
use summary::{report, save_report};

pub use copies::discard_original;
pub use inventory::{Inventory, installed_downloads};
pub use kinds::certificate::pinned_certificates;
pub use kinds::image::{NotInArchive, load as load_image};
pub use prune::{Pruning, Rejected};
pub use summary::LastRun;

pub struct Engine {
    pub root: Root,
    pub resources: Resources,
    pub scope: Scope,
    pub sources: Sources,
    /// How long a mirror may be silent while another is untried.
    pub mirror_idle: Duration,
    pub options: Options,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// If not empty, the run is limited to these resources and prunes nothing.
    pub only: Vec<String>,
    pub pruning: Pruning,
    /// Set if the run is a rollback.
    pub rejected: Option<Rejected>,
    /// Whether changes come with diffs.
    pub diffs: bool,
    /// Whether certificates are issued again although they are still good.
    pub renew: bool,
}

impl Engine {
    /// Refuses options that do not fit the resources, before anything is touched.
    pub fn check(&self) -> Result<()> {
        Ok(plan::select(&self.resources, &self.options.only).map(drop)?)
    }

    /// What `apply` would change. Writes nothing.
    pub async fn plan(self) -> Result<Report> {
        let started = Instant::now();
        let selected = plan::select(&self.resources, &self.options.only)?;
        let run = Run::begin(self)?;
        let plan = plan::make(&run, &selected).await?;
        steps::arrange(&run.resources, &plan)?;
        let disruptions = disruption::describe(&disruption::list(&run, &plan).await);
        Ok(Report {
            disruptions,
            ..report(&run, &plan, None, started)
        })
    }

    /// How `apply` would disrupt the node or its cluster. Writes nothing.
    pub async fn impacts(self) -> Result<Vec<Impact>> {
        let selected = plan::select(&self.resources, &self.options.only)?;
        let run = Run::begin(self)?;
        let plan = plan::make(&run, &selected).await?;
        Ok(disruption::list(&run, &plan).await)
    }

    /// Records which files are just as the resources want them, and so are nodeboot's to delete.
    pub fn recognise_files(self, _lock: &RunLock) -> Result<()> {
        let run = Run::begin(self)?;
        for resource in run.resources.iter() {
            // A file that cannot be read stays unrecorded.
            _ = match &resource.spec {
                Spec::Entry(spec) => entry::observe(&run, resource, spec),
                Spec::Certificate(spec) => certificate::observe(&run, resource, spec),
                Spec::PinnedCa(spec) => certificate::observe_ca(&run, resource, spec),
                _ => continue,
            };
        }
        run.state.close()
    }

    pub async fn apply(self, _lock: &RunLock) -> Result<Report> {
        let started = Instant::now();
        let selected = plan::select(&self.resources, &self.options.only)?;
        let run = Arc::new(Run::begin(self)?);
        block_in_place(|| housekeeping::sweep(&run))?;
        let plan = Arc::new(plan::make(&run, &selected).await?);
        let steps = steps::arrange(&run.resources, &plan)?;
        housekeeping::require_capabilities(&run, &plan)?;
        let disruptions = disruption::describe(&disruption::list(&run, &plan).await);
        block_in_place(|| housekeeping::note_existing(&run))?;
        block_in_place(|| sysctl_restore::record_all(&run, &plan.verdicts))?;
        unit_restore::record_all(&run, &plan.verdicts).await?;

        let is_rollback = run.options.rejected.is_some();
        let mut executed = match is_rollback {
            true => rollback::remove_first(&run, &plan).await,
            false => Default::default(),
        };
        execute::execute(&run, &plan, steps, &mut executed).await;
        housekeeping::note_unchanged(&run, &plan);
        let is_broken = (plan.verdicts.iter()).any(|it| matches!(it, Verdict::Broken(_)));
        let mut endings = Vec::new();
        let has_failed = !executed.failures.is_empty() || is_broken;
        if is_rollback {
            rollback::remove_rest(&run, &plan, &mut executed, has_failed).await;
        } else if !has_failed {
            endings.push(housekeeping::prune_remaining(&run, &plan, &mut executed).await);
        }
        block_in_place(|| copies::note_unchecked(&run));
        endings.push(block_in_place(|| kinds::hosts::restore_block(&run, &plan)));
        endings.push(account_expiry::expire_unlisted(&run.root, run.deadline).await);
        endings.push(housekeeping::close(&run).await);
        let failures = endings.iter().filter_map(|ending| ending.as_ref().err());
        (executed.failures).extend(failures.map(|cause| Failure::new(None, cause)));

        let report = Report {
            disruptions,
            ..report(&run, &plan, Some(executed), started)
        };
        if let Err(cause) = block_in_place(|| save_report(&run, &report)) {
            log::warn!("{cause:#}");
        }
        Ok(report)
    }
}
