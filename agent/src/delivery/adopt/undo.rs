//! `adopt --undo`: handing a worker back to kubeadm. Each step can be repeated after a crash.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::programs::{self, Original, SHIM};
use super::record::{Adoption, Phase};
use crate::clients::kubeconfig::Access;
use crate::clients::kubernetes::Kubernetes;
use crate::cluster::rollout::report::REPORT;
use crate::compat::kubeadm::{FLAGS_FILE, without_removed_flags};
use crate::config::saved::Loaded;
use crate::config::versions::Program;
use crate::config::{NodeConfig, Problems};
use crate::daemon::node_reporter;
use crate::delivery::preflight;
use crate::engine::report::Report;
use crate::facts::Facts;
use crate::host::fs::{self, Attributes};
use crate::host::systemd::{Job, Systemd};
use crate::host::{Root, node_identity, reset_cleanup, saved};
use crate::model::tuning::Policies;
use crate::model::{Resources, containerd, kubelet};
use crate::net::Deadline;
use crate::node::{self, Machine, generations, privileges, reset};
use crate::stored::files::{ADOPTION, KUBEADM_CONFIG};
use crate::types::Arch;

/// `None` if the worker is not adopted.
pub async fn undo(machine: &Machine, deadline: Deadline) -> Result<Option<Report>> {
    let root = &machine.root;
    preflight::require_root_and_systemd(root)?;
    let Some(mut record) = saved::read::<Adoption>(root)? else {
        return Ok(None);
    };
    if record.phase == Phase::Adopted {
        check(root, &record)?;
    }
    // First, since the daemon may hold the lock, and would start kubelet again.
    node_identity::disable_units_if(root, |unit| unit.starts_with("nodeboot"), deadline).await?;
    let lock = privileges::lock(root, deadline).await?;
    let systemd = Systemd::connect(deadline).await?;
    let current = generations::current_config(root).map(|it| it.config);
    let (current, mut warnings) = (current.unwrap_or_default(), Vec::new());
    if record.phase != Phase::Undoing {
        // From here on no container starts. Those that run go on.
        systemd.run(Job::Stop, kubelet::UNIT).await?;
        let handed_over = async {
            if record.phase == Phase::Adopted {
                warnings = keep_versions(root, &record.programs, &current, deadline).await?;
            }
            redirect_shims(root, &record)?;
            forget_changed_policies(&record.policies)
        };
        if let Err(cause) = handed_over.await {
            systemd.run(Job::Start, kubelet::UNIT).await?;
            return Err(cause);
        }
        record.phase = Phase::Undoing;
        saved::write(root, &record)?;
    }
    let kept = upgraded_in_place(&record.programs, &current)?;
    let mut report = reset::remove_resources(machine, kept, &lock, deadline).await?;
    for unit in [containerd::UNIT, kubelet::UNIT] {
        let started = systemd.run(Job::Start, unit).await;
        report.failure().map_or(started.map(drop), |_| Ok(()))?;
    }
    if let Some(failure) = report.failure() {
        bail!("{failure}; remove the cause, and run `nodeboot adopt --undo` again");
    }
    // It must not keep a worker that is cut off from being handed back.
    if let Err(cause) = clear_node(root, &current).await {
        warnings.push(format!(
            "the Node still counts as nodeboot's: {cause:#}; run `kubectl annotate node NAME {REPORT}-`"
        ));
    }
    fs::remove(&Path::new(&record.policies.dir).join(Policies::STAMP_FILE))?;
    reset_cleanup::remove_config(root, KUBEADM_CONFIG.path)?;
    let last = PathBuf::from(ADOPTION.path);
    warnings.extend(reset_cleanup::remove_state(
        root,
        std::slice::from_ref(&last),
    )?);
    fs::remove(&last)?;
    fs::remove_if_empty(fs::parent(&last));
    warnings.iter().for_each(|warning| log::warn!("{warning}"));
    report.warnings.extend(warnings);
    Ok(Some(report))
}

/// Refuses, before anything stops, what would leave the worker broken.
fn check(root: &Root, record: &Adoption) -> Result<()> {
    if let Some(path) = (record.unit_files.iter()).find(|it| !Path::new(it).exists()) {
        bail!(Problems::one(format!(
            "{path} is gone, and the worker would not start without it; install its package again"
        )));
    }
    let moved = record.programs.iter().filter(|it| it.installed != it.path);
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

fn is_upgraded(program: &Original) -> Result<bool> {
    Ok(program.installed.exists() && programs::sha256_of(&program.installed)? != program.sha256)
}

/// Leaves the programs that run where the original units look for them, if nodeboot has changed
/// them: running pods may not survive an older kubelet or containerd. Returns warnings.
async fn keep_versions(
    root: &Root,
    originals: &[Original],
    current: &NodeConfig,
    deadline: Deadline,
) -> Result<Vec<String>> {
    let mut replaced = Vec::new();
    for program in originals.iter().filter(|it| it.installed != it.path) {
        let Original {
            path, installed, ..
        } = program;
        let version = async |path| programs::version_of(path, deadline).await.ok();
        let is_wanted = match path.exists() {
            true if !is_upgraded(program)? => false,
            // The operator may have brought the package up to date already.
            true if programs::sha256_of(path)? != program.sha256 => {
                version(path).await != version(installed).await
            }
            _ => installed.exists(),
        };
        if is_wanted {
            fs::copy(installed, path)?;
            fs::flush_dir(fs::parent(path))?;
            replaced.push(path.display().to_string());
        }
    }
    if let (Some(version), Some(found)) = (
        current.version(Program::Kubelet),
        fs::inspect(FLAGS_FILE.as_ref())?,
    ) {
        let text = root.text(FLAGS_FILE)?;
        let usable = without_removed_flags(&text, version);
        if usable != text {
            fs::write(
                FLAGS_FILE.as_ref(),
                usable.as_bytes(),
                Attributes::of(&found).mode,
            )?;
        }
    }
    Ok(Vec::from_iter((!replaced.is_empty()).then(|| {
        format!(
            "the worker keeps the versions that it ran, in {}; upgrade the packages to match",
            replaced.join(", ")
        )
    })))
}

/// The assets that have replaced an original at its own path, and so must stay.
fn upgraded_in_place(originals: &[Original], current: &NodeConfig) -> Result<Resources> {
    let mut kept = Loaded::default();
    for program in originals.iter().filter(|it| it.installed == it.path) {
        let name = program.installed.file_name().unwrap_or_default();
        let asset = current.assets.iter().find(|asset| name == &*asset.name);
        if is_upgraded(program)? {
            kept.config.assets.extend(asset.cloned());
        }
    }
    let facts = Facts {
        arch: Arch::OWN,
        ..Facts::example()
    };
    Ok(node::render(&kept, &facts)?)
}

/// The files of this name that containerd keeps for its running containers.
fn bundle_files(root: &Root, record: &Adoption, name: &str) -> Result<Vec<String>> {
    let state = glob::Pattern::escape(&record.runtime_state.to_string_lossy());
    root.glob([&*format!("{state}/io.containerd.*/*/*/{name}")])
}

/// containerd notes which shim started a container. When it next starts, it drops every container
/// whose shim is no longer at that path.
fn redirect_shims(root: &Root, record: &Adoption) -> Result<()> {
    let mut programs = record.programs.iter();
    let Some(shim) = programs.find(|it| it.installed.ends_with(SHIM)) else {
        return Ok(());
    };
    for file in bundle_files(root, record, "shim-binary-path")? {
        if shim.installed == Path::new(&root.text(&file)?) {
            let original = shim.path.as_os_str().as_encoded_bytes();
            fs::write(file.as_ref(), original, crate::types::Mode::PRIVATE)?;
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
