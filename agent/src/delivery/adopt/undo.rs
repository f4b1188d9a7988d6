//! `adopt --undo`: handing a worker back to kubeadm. Each step can be repeated after a crash.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::programs::SHIM;
use super::record::{Adoption, Phase};
use super::{SERVICES, versions, wait_until_steady};
use crate::clients::kubeconfig::Access;
use crate::clients::kubernetes::Kubernetes;
use crate::cluster::rollout::report::REPORT;
use crate::config::versions::Program;
use crate::config::{NodeConfig, Problems};
use crate::daemon::node_reporter;
use crate::delivery::preflight;
use crate::engine::{self, report::Report};
use crate::host::lock::RunLock;
use crate::host::systemd::{Job, Systemd};
use crate::host::{Root, fs, node_identity, reset_cleanup, saved};
use crate::model::kubelet;
use crate::model::tuning::Policies;
use crate::net::Deadline;
use crate::node::{Machine, generations, privileges, reset, run};
use crate::stored::files::{ADOPTION, KUBEADM_CONFIG};
use crate::types::Mode;

/// `None` if the worker is not adopted.
pub async fn undo(machine: &Machine, deadline: Deadline) -> Result<Option<Report>> {
    let root = &machine.root;
    preflight::require_root_and_systemd(root)?;
    let Some(mut record) = saved::read::<Adoption>(root)? else {
        return Ok(None);
    };
    check(root, &record)?;
    if !record.phase.is_undo() {
        record.phase = Phase::Undoing;
        saved::write(root, &record)?;
    }
    // First, since the daemon may hold the lock, and would start kubelet again.
    node_identity::disable_units_if(root, |unit| unit.starts_with("nodeboot"), deadline).await?;
    let lock = privileges::lock(root, deadline).await?;
    let systemd = Systemd::connect(deadline).await?;
    let mut report = Report::default();
    if record.phase != Phase::Restored {
        // From here on no container starts. Those that run go on.
        systemd.run(Job::Stop, kubelet::UNIT).await?;
        let restored = restore(machine, &mut record, &lock, deadline).await;
        // With whichever units they have by now. A failure shows in the end.
        for unit in SERVICES {
            _ = systemd.run(Job::Start, unit).await;
        }
        report = restored.context("remove the cause, and run `nodeboot adopt --undo` again")?;
        record.phase = Phase::Restored;
        saved::write(root, &record)?;
    }
    fs::remove(&Path::new(&record.policies.dir).join(Policies::STAMP_FILE))?;
    reset_cleanup::remove_config(root, KUBEADM_CONFIG.path)?;
    let last = PathBuf::from(ADOPTION.path);
    let left = reset_cleanup::remove_state(root, std::slice::from_ref(&last))?;
    report.warnings.extend(run::logged(left));
    fs::remove(&last)?;
    fs::remove_if_empty(fs::parent(&last));
    (wait_until_steady().await)
        .context("the worker has its own files again, but does not run on them")?;
    Ok(Some(report))
}

/// Puts the original files back. kubelet is stopped.
async fn restore(
    machine: &Machine,
    record: &mut Adoption,
    lock: &RunLock,
    deadline: Deadline,
) -> Result<Report> {
    let root = &machine.root;
    let current = generations::current_config(root).map(|it| it.config);
    let (current, mut warnings) = (current.unwrap_or_default(), Vec::new());
    if record.phase == Phase::Undoing {
        let paths = (versions::copy_back(&record.programs, &current, deadline).await?).join(", ");
        warnings.extend((!paths.is_empty()).then(|| {
            format!("the worker keeps the versions that it ran, in {paths}; install the packages of those versions")
        }));
        if let Some(version) = current.version(Program::Kubelet) {
            versions::remove_lost_flags(root, &record.flag_files, version)?;
        }
        record.phase = Phase::Restoring;
        saved::write(root, record)?;
    }
    // At every run, since the worker may have gone on after one that was cut short.
    redirect_shims(root, record)?;
    forget_changed_policies(&record.policies)?;
    let kept = versions::upgraded_in_place(&record.programs, &current)?;
    let mut report = reset::remove_resources(machine, kept, lock, deadline).await?;
    if let Some(failure) = report.failure() {
        bail!("{failure}");
    }
    // Only a program that was upgraded in its place still has one.
    for file in record.files().filter(|it| it.installed == it.path) {
        let path = file
            .path
            .to_string_lossy()
            .parse()
            .map_err(anyhow::Error::msg)?;
        engine::discard_original(root, &path)?;
    }
    // A worker that is cut off must still be handed back.
    warnings.extend(clear_node(root, &current).await.err().map(|cause| {
        format!("the Node still counts as nodeboot's: {cause:#}; run `kubectl annotate node NAME {REPORT}-`")
    }));
    report.warnings.extend(run::logged(warnings));
    Ok(report)
}

/// Refuses, before anything stops, what would leave the worker broken.
fn check(root: &Root, record: &Adoption) -> Result<()> {
    if let Some(path) = (record.unit_files.iter()).find(|it| !Path::new(it).exists()) {
        bail!(Problems::one(format!(
            "{path} is gone, and the worker would not start without it; install its package again"
        )));
    }
    let moved = record.files().filter(|it| it.installed != it.path);
    for file in bundle_files(root, record, "runtime")? {
        let named = PathBuf::from(root.text(file)?);
        if moved.clone().any(|it| it.installed == named) {
            let named = named.display();
            bail!(Problems::one(format!(
                "running containers need {named}, which would go; drain the node, and end its other pods"
            )));
        }
    }
    Ok(())
}

async fn clear_node(root: &Root, current: &NodeConfig) -> Result<()> {
    let (Some(path), Some(name)) = (current.kubelet.flag("kubeconfig"), &current.node.name) else {
        return Ok(());
    };
    node_reporter::clear_node(&Kubernetes::new(&Access::read(root, path)?)?, name).await
}

/// The files of this name that containerd keeps for its running containers.
fn bundle_files(root: &Root, record: &Adoption, name: &str) -> Result<Vec<String>> {
    let state = glob::Pattern::escape(&record.runtime_state.to_string_lossy());
    root.glob([&*format!("{state}/io.containerd.*/*/*/{name}")])
}

/// containerd notes which shim started a container. When it next starts, it drops every container
/// whose shim is no longer at that path.
fn redirect_shims(root: &Root, record: &Adoption) -> Result<()> {
    let Some(shim) = record.files().find(|it| it.installed.ends_with(SHIM)) else {
        return Ok(());
    };
    for file in bundle_files(root, record, "shim-binary-path")? {
        if shim.installed == Path::new(&root.text(&file)?) {
            let original = shim.path.as_os_str().as_encoded_bytes();
            fs::write(file.as_ref(), original, Mode::PRIVATE)?;
        }
    }
    Ok(())
}

/// kubelet does not start on the state of other policies than its config has.
fn forget_changed_policies(Policies { dir, stamp }: &Policies) -> Result<()> {
    let dir = Path::new(dir);
    let last = fs::read(&dir.join(Policies::STAMP_FILE))?;
    if last.is_some_and(|last| last.trim_ascii() != stamp.as_bytes()) {
        for file in Policies::STATE_FILES {
            fs::remove(&dir.join(file))?;
        }
    }
    Ok(())
}
