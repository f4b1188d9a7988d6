//! `nodeboot adopt`: taking over a worker that kubeadm made, while its pods run on.

mod programs;
mod record;
mod undo;
mod versions;
mod worker;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

pub use undo::undo;

use super::kubeadm_config::{self, Follow};
use super::preflight;
use crate::cluster::etcd::before_change::EtcdBackup;
use crate::config::Problems;
use crate::config::saved::Loaded;
use crate::engine::Options;
use crate::engine::report::Report;
use crate::host::journal;
use crate::host::systemd::Systemd;
use crate::host::{Root, fs, saved};
use crate::model::tuning::Policies;
use crate::model::{containerd, kubelet};
use crate::net::Deadline;
use crate::node::change::waiting::{self, Goal};
use crate::node::{
    self, Machine, VersionCheck, apply, facts, generations, loading, plan, privileges, sources,
};
use crate::stored::files::KUBEADM_CONFIG;
use crate::types::Mode;
use record::{Adoption, Phase};
use worker::RunningWorker;

pub const UNFINISHED: &str = "`nodeboot adopt` has begun here, and has not finished";
const SERVICES: [&str; 2] = [containerd::UNIT, kubelet::UNIT];
/// kubelet answers its health check, and its Node is still Ready, before it has read its own state.
const STEADY: Duration = Duration::from_secs(10);

/// A worker that can be adopted, and what that would change.
pub struct Prepared {
    worker: RunningWorker,
    record: Adoption,
    pub plan: Report,
}

/// Where an adoption with these locations stands.
pub enum Progress {
    NotBegun,
    Begun,
    /// An undo was cut short, or an adoption that cannot be carried on.
    Abandoned,
    Done,
}

pub fn progress(root: &Root, follow: &Follow) -> Result<Progress> {
    preflight::require_root_and_systemd(root)?;
    let Some(record) = saved::read::<Adoption>(root)? else {
        kubeadm_config::refuse_own_node(root)?;
        return Ok(Progress::NotBegun);
    };
    let is_same = record.follows == follow.exposed();
    let is_written = root.read(KUBEADM_CONFIG.path)?.is_some();
    Ok(match phase(root, &record)? {
        Phase::Adopted if !is_written => bail!(Problems::one(format!(
            "this worker is adopted, but {} is gone; put it back, or run `nodeboot adopt --undo` first",
            KUBEADM_CONFIG.path
        ))),
        Phase::Adopted if is_same || follow.exposed().is_empty() => Progress::Done,
        Phase::Adopted => bail!(Problems::one(
            "this worker is adopted already, with another --follow; run `nodeboot adopt --undo` first"
        )),
        Phase::Adopting if is_same && is_written => Progress::Begun,
        _ => Progress::Abandoned,
    })
}

fn phase(root: &Root, record: &Adoption) -> Result<Phase> {
    // The daemon goes on after an `adopt` that was killed as it waited, and may have upgraded the worker.
    let history = generations::history(root)?;
    let has_gone_on = history.has_good() || history.generations.len() > 1;
    Ok(match record.phase {
        Phase::Adopting if has_gone_on => Phase::Adopted,
        phase => phase,
    })
}

/// What to do about it, if [`UNFINISHED`] holds.
pub fn unfinished(root: &Root) -> Option<&'static str> {
    match phase(root, &saved::read(root).ok()??).ok()? {
        Phase::Adopted => None,
        Phase::Adopting => {
            Some("unless it still runs, run it again, or run `nodeboot adopt --undo`")
        }
        _ => Some("unless it still runs, run `nodeboot adopt --undo` again"),
    }
}

/// Changes nothing.
pub async fn prepare(machine: &Machine, follow: &Follow, deadline: Deadline) -> Result<Prepared> {
    let root = &machine.root;
    let worker = worker::read(root, deadline).await?;
    let mut loaded = Loaded::parse(vec![kubeadm_config::document(&worker.config)])?;
    loaded.feed = follow.feed(root)?;
    loading::conceal_secrets(&loaded);
    let resources = node::render(&loaded, &facts::gather(machine, &loaded, deadline).await?)?;
    let watched = plan::diff(machine, &loaded, deadline).await?.watched;
    worker::check_state(root, &loaded, &watched).await?;
    // The daemon would only report a mistake in these, and nobody may be looking.
    let followed = kubeadm_config::merged(machine, &worker.config, follow, deadline).await?;
    plan::diff(machine, &followed, deadline).await?;

    let options = Options {
        diffs: true,
        ..Options::default()
    };
    let mut plan = plan::plan(machine, &loaded, options, deadline).await?;
    if let Some(failure) = plan.failure() {
        bail!(Problems::one(failure));
    }
    // The programs are the same, and kubelet's state is kept.
    plan.disruptions.clear();
    let record = Adoption {
        phase: Phase::Adopting,
        follows: follow.exposed(),
        programs: worker.programs.iter().map(|it| it.program()).collect(),
        unit_files: worker.unit_files.clone(),
        policies: resources
            .kubelet_policies
            .context("the config has no kubelet")?,
        flag_files: worker.flag_files.clone(),
        runtime_state: worker.runtime_state.clone(),
    };
    Ok(Prepared {
        worker,
        record,
        plan,
    })
}

impl Prepared {
    pub fn config(&self) -> &str {
        &self.worker.config
    }

    /// Writes all that [`finish`] needs. The config comes last, so it shows that the rest is there.
    pub async fn begin(self, root: &Root, deadline: Deadline) -> Result<()> {
        let _lock = privileges::lock(root, deadline).await?;
        let is_first = saved::read::<Adoption>(root)?.is_none();
        ensure!(
            is_first,
            "another `adopt` has begun on this machine meanwhile"
        );
        saved::write(root, &self.record)?;
        self.worker.programs.iter().try_for_each(|it| it.save())?;
        // Without it kubelet would forget which CPUs and memory its running containers have.
        let Policies { dir, stamp } = &self.record.policies;
        let path = Path::new(dir).join(Policies::STAMP_FILE);
        fs::write(&path, format!("{stamp}\n").as_bytes(), Mode::PUBLIC)?;
        kubeadm_config::write(root, &self.worker.config)
    }
}

/// Applies the adopted config. A worker that is not healthy with it is handed back.
pub async fn finish(machine: &Machine, follow: &Follow, deadline: Deadline) -> Result<Report> {
    let root = &machine.root;
    let cause = match take_over(machine, follow, deadline).await {
        Ok(report) => {
            let _lock = privileges::lock(root, deadline).await?;
            let record = saved::read::<Adoption>(root)?.filter(|it| !it.phase.is_undo());
            let mut record = record.context("the adoption has been undone meanwhile")?;
            record.phase = Phase::Adopted;
            return saved::write(root, &record).map(|()| report);
        }
        Err(cause) => cause,
    };
    log::warn!("handing the worker back, since {cause:#}");
    // The time that is up may be the very cause.
    match undo(machine, Deadline::NEVER).await {
        Ok(_) => bail!("the worker was not adopted, and is kubeadm's as before: {cause:#}"),
        Err(also) => bail!("{cause:#}; handing the worker back has failed too: {also:#}"),
    }
}

/// What the other locations add is left to a rollout, since it may need a drain.
async fn take_over(machine: &Machine, follow: &Follow, deadline: Deadline) -> Result<Report> {
    let root = &machine.root;
    let own = vec![kubeadm_config::document(&root.text(KUBEADM_CONFIG.path)?)];
    let sources = sources::without_config(&machine.session, deadline);
    let loaded = loading::parse(machine, &follow.locations(root)?, &sources, own, vec![]).await?;
    let (options, check) = (Options::default(), VersionCheck::Checked);
    let report = apply::apply(machine, &EtcdBackup, &loaded, options, check, deadline).await?;
    if let Some(failure) = report.failure() {
        bail!("{failure}");
    }
    waiting::until(Goal::Healthy, machine, &loaded, deadline).await?;
    wait_until_steady().await?;
    Ok(report)
}

/// Fails if containerd or kubelet ends soon after its start.
async fn wait_until_steady() -> Result<()> {
    // The wait is short, and must not pass for a timeout of systemd's.
    let systemd = Systemd::connect(Deadline::NEVER).await?;
    for unit in SERVICES {
        let first = systemd.service(unit).await?;
        let age = first.as_ref().and_then(|it| it.started.elapsed().ok());
        tokio::time::sleep(STEADY.saturating_sub(age.unwrap_or_default())).await;
        let pids = [first, systemd.service(unit).await?].map(|it| Some(it?.pid));
        if pids[0].is_none() || pids[0] != pids[1] {
            bail!(
                "{unit} does not keep running{}",
                journal::last_log_lines(unit).await
            );
        }
    }
    Ok(())
}
