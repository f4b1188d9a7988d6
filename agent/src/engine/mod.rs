//! Makes the host match the resources: observe, diff, apply concurrently, record, prune.

mod disruption;
mod execute;
mod graph;
mod kinds;
pub mod ledger;
mod plan;
mod prune;
mod reload;
pub mod report;
mod run;
mod state;
mod steps;
mod succession;
mod tree;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use caps::Capability;
use tokio::task::block_in_place;

pub use prune::Pruning;

use crate::config::saved::Scope;
use crate::config::values::{AbsolutePath, Digest, Mode};
use crate::host::lock::RunLock;
use crate::host::{Root, STATE_FOLDER, capabilities, fs, saved};
use crate::model::Resources;
use crate::model::resource::{Component, Module, Need, Retention, Spec};
use crate::source::Sources;
use execute::{Executed, Progress};
use kinds::{Verdict, entry, image, removal, unit};
use ledger::Ledger;
use plan::Plan;
use report::{Change, Failure, Outcome, Report, Status};
use run::Run;
use state::{Detail, Event, Record};

pub const LAST_RUN: &str = "/var/lib/nodeboot/last-run.json";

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
        Ok(Report {
            disruptions: disruptions(&run, &plan),
            ..report(&run, &plan, None, started)
        })
    }

    pub async fn apply(self, _lock: &RunLock) -> Result<Report> {
        let started = Instant::now();
        let selected = plan::select(&self.resources, &self.options.only)?;
        let run = Arc::new(Run::begin(self)?);
        block_in_place(|| sweep(&run))?;
        let plan = Arc::new(plan::make(&run, &selected).await?);
        let steps = steps::arrange(&run.resources, &plan)?;
        require_capabilities(&run, &plan)?;
        let disruptions = disruptions(&run, &plan);

        let mut executed = execute::execute(&run, &plan, steps).await;
        note_unchanged(&run, &plan);
        let is_broken = plan
            .verdicts
            .iter()
            .any(|v| matches!(v, Verdict::Broken(_)));
        let mut endings = Vec::new();
        if executed.failures.is_empty() && !is_broken {
            endings.push(prune_the_rest(&run, &plan, &mut executed).await);
        }
        endings.push(close(&run).await);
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

/// The downloads that something on the node was installed from.
pub fn installed_downloads(root: &Root) -> Result<Vec<Digest>> {
    let digest = |record: &Record| match &record.detail {
        Detail::Asset(installed) => Some(installed.digest),
        Detail::Package { digest, .. } | Detail::Image { digest, .. } => Some(*digest),
        _ => None,
    };
    Ok(Ledger::open(root)?
        .state()
        .resources
        .values()
        .filter_map(digest)
        .collect())
}

/// The sets of config locations that have installed something.
pub fn scopes(root: &Root) -> Result<BTreeSet<Scope>> {
    let scopes = |record: &Record| record.scopes.clone();
    Ok(Ledger::open(root)?
        .state()
        .resources
        .values()
        .flat_map(scopes)
        .collect())
}

/// Whether nodeboot has set up kubelet.
pub fn has_kubelet(root: &Root) -> Result<bool> {
    let is_kubelet = |record: &Record| record.retention == Retention::Vital(Component::Kubelet);
    Ok(Ledger::open(root)?
        .state()
        .resources
        .values()
        .any(is_kubelet))
}

fn disruptions(run: &Run, plan: &Plan) -> Vec<String> {
    let state = run.ledger.state();
    let found =
        (run.resources.iter().zip(&plan.verdicts)).filter_map(
            |(resource, verdict)| match verdict {
                Verdict::Change(change) => disruption::of(resource, change, &state),
                _ => None,
            },
        );
    found.collect()
}

/// Removes what a killed run left half written.
fn sweep(run: &Run) -> Result<()> {
    let folders = run.ledger.state().scratch.clone();
    let own = ["", "/displaced", "/generations"].map(|name| format!("{STATE_FOLDER}{name}"));
    for folder in (folders.iter().map(|f| f.as_str())).chain(own.iter().map(String::as_str)) {
        fs::sweep(&run.root.follow(folder)?)?;
    }
    run.fetcher.cache().sweep()
}

fn require_capabilities(run: &Run, plan: &Plan) -> Result<()> {
    let changing = run
        .resources
        .iter()
        .zip(&plan.verdicts)
        .filter(|(_, v)| v.is_change());
    for (resource, _) in changing {
        let needed = match &resource.spec {
            Spec::Module(Module {
                need: Need::Required,
                ..
            }) => Capability::CAP_SYS_MODULE,
            Spec::Sysctl(sysctl) if sysctl.key.starts_with("net.") => Capability::CAP_NET_ADMIN,
            Spec::SwapOff => Capability::CAP_SYS_ADMIN,
            Spec::Immutable(_) => Capability::CAP_LINUX_IMMUTABLE,
            _ => continue,
        };
        capabilities::require(&[needed], &format!("for {}", resource.id))?;
    }
    Ok(())
}

/// Resources that needed no work are this config's too, and a unit among them owes nothing.
fn note_unchanged(run: &Run, plan: &Plan) {
    for (resource, verdict) in run.resources.iter().zip(&plan.verdicts) {
        if !matches!(verdict, Verdict::Unchanged) {
            continue;
        }
        let detail = match &resource.spec {
            Spec::Entry(spec) => entry::detail(spec),
            Spec::Image(spec) => image::detail(spec),
            Spec::HostsBlock(_) => Detail::Plain,
            Spec::Unit(spec) => {
                if run.root.is_live() && run.ledger.state().restarts.contains_key(&spec.name) {
                    (run.ledger).note(vec![Event::Restart(spec.name.clone(), None)]);
                }
                unit::detail(run, spec)
            }
            _ => continue,
        };
        run.ledger
            .note(Vec::from_iter(run.record(resource, detail)));
    }
}

async fn prune_the_rest(run: &Run, plan: &Plan, executed: &mut Executed) -> Result<()> {
    let started = Instant::now();
    let rest: Vec<_> = (plan.removals.iter())
        .filter(|removal| !executed.progress.contains_key(&removal.id))
        .collect();
    let ids: Vec<_> = rest.iter().map(|removal| &removal.id).collect();
    let removed = removal::apply(run, &ids).await;
    let outcome = if removed.is_ok() {
        Outcome::Done
    } else {
        Outcome::Failed
    };
    for change in rest.iter().filter_map(|removal| removal.change.as_ref()) {
        if outcome == Outcome::Done {
            log_done(change);
        }
        let ended = Instant::now();
        (executed.progress).insert(
            change.resource.clone(),
            Progress {
                started,
                ended,
                outcome,
            },
        );
    }
    for id in &plan.released {
        let mut record = run.ledger.state().resources.get(id).cloned();
        if let Some(record) = &mut record {
            record.scopes.remove(&run.scope);
        }
        run.ledger.note(vec![Event::Resource(id.clone(), record)]);
    }
    removed
}

/// Leaves systemd and the state with nothing owed.
async fn close(run: &Run) -> Result<()> {
    let (mut reloaded, mut tidied) = (Ok(()), Ok(()));
    if run.root.is_live() && run.ledger.state().reload_owed {
        // Files for a machine whose systemd is not running are read when it starts.
        if crate::host::systemd::is_running() {
            reloaded = run.reloaded_systemd().await.map(drop);
        }
        run.ledger.note(vec![Event::ReloadOwed(reloaded.is_err())]);
    }
    if !run.ledger.state().scratch.is_empty() {
        tidied = block_in_place(|| tree::remove_spare_folders(run, &AbsolutePath::known("/")));
        run.ledger.note(vec![Event::Swept]);
    }
    (block_in_place(|| run.ledger.close()).and(reloaded)).and(tidied)
}

fn log_done(change: &Change) {
    let (resource, action) = (change.resource.to_string(), change.action.to_string());
    log::info!(resource = resource.as_str(), action = action.as_str(); "{change}");
}

fn report(run: &Run, plan: &Plan, executed: Option<Executed>, started: Instant) -> Report {
    let millis = |from: Instant, to: Instant| to.saturating_duration_since(from).as_millis() as u64;
    let mut report = Report {
        warnings: run.take_warnings(),
        millis: millis(started, Instant::now()),
        ..Report::default()
    };
    for (resource, verdict) in run.resources.iter().zip(&plan.verdicts) {
        match verdict {
            Verdict::Change(change) => report.changes.push(change.clone()),
            Verdict::Deferred => report.deferred.push(resource.id.clone()),
            Verdict::Broken(cause) => report.errors.push(Failure::new(Some(&resource.id), cause)),
            Verdict::Unchanged | Verdict::Ignored => {}
        }
    }
    (report.changes).extend(
        plan.removals
            .iter()
            .filter_map(|removal| removal.change.clone()),
    );
    if let Some(executed) = executed {
        report.errors.extend(executed.failures);
        for change in &mut report.changes {
            change.outcome = Outcome::Skipped;
            if let Some(progress) = executed.progress.get(&change.resource) {
                change.outcome = progress.outcome;
                change.start_millis = millis(started, progress.started);
                change.millis = millis(progress.started, progress.ended);
            }
        }
    }
    if !report.errors.is_empty() {
        report.status = Status::Failed;
    } else if report
        .changes
        .iter()
        .any(|change| change.outcome != Outcome::Done)
    {
        report.status = Status::Pending;
    }
    report
}

/// The record of the last run, for whoever looks at the node later.
fn save_report(run: &Run, report: &Report) -> Result<()> {
    let record = serde_json::json!({"ended": saved::now(), "config": run.scope, "report": report});
    let path = run.root.locate(LAST_RUN)?;
    fs::write(
        &path,
        crate::stored::encode(&record).as_bytes(),
        Mode::PRIVATE,
    )
}
