//! Undoing a node.

use std::cmp::Reverse;

use anyhow::{Context, Result, bail};

use super::cluster_data::ClusterData;
use super::drift::Applied;
use super::{Machine, generations, layers, privileges, render, run, sources};
use crate::clients::cri::{PodSandbox, Runtime};
use crate::config::control_plane::ControlPlane;
use crate::config::etcd::Etcd;
use crate::config::saved::{Loaded, Scope};
use crate::config::{NodeConfig, Problems};
use crate::engine::report::Report;
use crate::engine::{Engine, Inventory, Pruning};
use crate::facts::Facts;
use crate::host::etcd_disk::EtcdDisk;
use crate::host::lock::RunLock;
use crate::host::planned_files::PlannedFiles;
use crate::host::systemd::{self, Activity, Job, Systemd};
use crate::host::{Root, accounts, kernel, node_identity, pods, reset_cleanup, saved};
use crate::model::{Resources, containerd, etcd};
use crate::net::Deadline;
use crate::stored::files::{ADOPTION, KUBEADM_CONFIG, STATE_DIR};

/// What becomes of a control-plane node's etcd data, local snapshots and keys.
#[derive(Clone, Copy, PartialEq)]
pub enum Data {
    Keep,
    Wipe,
}

/// What a reset does when a pod cannot be removed.
#[derive(Clone, Copy)]
pub enum StuckPods {
    Fail,
    Abandon,
}

/// The operator's choice, which a control-plane node requires.
pub fn choose_data(root: &Root, choice: Option<Data>) -> Result<Data> {
    privileges::require(root)?;
    if root.read(ADOPTION.path)?.is_some() {
        let message = "nothing was reset: this worker is adopted; run `nodeboot adopt --undo`, \
                       and then `kubeadm reset` if it is to leave its cluster";
        bail!(Problems::one(message));
    }
    let control_plane = control_plane_config(root);
    match (choice, cluster_data(root, control_plane.as_ref())?) {
        (None, Some(data)) => bail!(Problems::one(format!(
            "nothing was reset: this control-plane node has {}, which may be the last copy; \
             run `nodeboot reset --keep-data` to leave that, or `nodeboot reset --wipe-data` to delete it",
            data.describe()
        ))),
        _ => Ok(choice.unwrap_or(Data::Keep)),
    }
}

/// Removes the pods, all that configs installed, the node's credentials and nodeboot's state.
/// The state goes last, so that a reset that failed can be repeated.
pub async fn reset(
    machine: &Machine,
    choice: Data,
    stuck: StuckPods,
    deadline: Deadline,
) -> Result<Report> {
    let root = &machine.root;
    if !root.follow(STATE_DIR)?.exists() {
        log::info!("nodeboot has set up nothing here, so nothing is deleted");
        return Ok(Report::default());
    }
    // First, since the daemon may hold the lock, and kubelet would start the pods again.
    let installed = Inventory::read(root)?;
    let is_ours = |unit: &str| unit.starts_with("nodeboot") || installed.supplies(unit);
    node_identity::disable_units_if(root, is_ours, deadline).await?;
    let lock = privileges::lock(root, deadline).await?;

    let current = generations::current_config(root).ok();
    let control_plane = control_plane_config(root);
    let data = match cluster_data(root, control_plane.as_ref())? {
        Some(data) => saved::write(root, &data).map(|()| Some(data))?,
        None => saved::read(root)?,
    };
    // A control-plane node that became a worker still has the files of its earlier config.
    let is_control_plane = current
        .as_ref()
        .is_some_and(|it| it.config.control_plane.is_some());
    let former = control_plane.as_ref().filter(|_| !is_control_plane);
    for loaded in former.into_iter().chain(&current) {
        // The release that wrote the files may have kept no record of their content.
        let recognise = |resources| {
            engine(machine, resources, loaded.scope.clone(), deadline).recognise_files(&lock)
        };
        let recognised =
            last_resources(root, loaded).and_then(|all| all.into_iter().try_for_each(recognise));
        if let Err(cause) = recognised {
            log::warn!("the config cannot tell which files are nodeboot's: {cause:#}");
        }
    }
    let mut report = Report::default();
    if Inventory::read(root)?.supplies("kubelet.service") {
        if root.is_live() && systemd::is_running() {
            let config = current.map(|loaded| loaded.config).unwrap_or_default();
            report.warnings = remove_pods(&config, stuck, deadline).await?;
        }
        pods::remove_network(root).await?;
        reset_cleanup::remove_credentials(root)?;
    }
    report.absorb(remove_resources(machine, Resources::default(), &lock, deadline).await?);
    if !report.errors.is_empty() {
        return Ok(report);
    }

    let (mut warnings, mut kept) = (Vec::new(), Vec::new());
    if root.read(KUBEADM_CONFIG.path)?.is_some() {
        reset_cleanup::remove_config(root, KUBEADM_CONFIG.path)?;
    }
    // A control-plane node's data is of use only with its config.
    if data.is_none() || choice == Data::Wipe {
        layers::remove_all(root)?;
    }
    match (data, choice) {
        (None, _) => {}
        (Some(data), Data::Wipe) => warnings = data.wipe(root)?,
        (Some(data), Data::Keep) => {
            log::info!("kept {}", data.describe());
            if let Some(loaded) = &control_plane
                && let Some(plane) = &loaded.config.control_plane
                && let Some(dir) = data.rescue_keys(root, plane, &loaded.secrets)?
            {
                log::info!("kept the keys that the node last used in {dir}");
            }
            kept = data.paths(root)?;
        }
    }
    if choice == Data::Wipe {
        reset_cleanup::remove_kept_keys(root)?;
    }
    warnings.extend(reset_cleanup::remove_state(root, &kept)?);
    report.warnings.extend(run::logged(warnings));
    Ok(report)
}

/// Undoes all that any config has installed, apart from what is `kept`.
pub async fn remove_resources(
    machine: &Machine,
    kept: Resources,
    lock: &RunLock,
    deadline: Deadline,
) -> Result<Report> {
    let remover = engine(machine, kept, Scope::default(), deadline);
    remover.apply(lock).await
}

fn engine(machine: &Machine, resources: Resources, scope: Scope, deadline: Deadline) -> Engine {
    let sources = sources::without_config(&machine.session, deadline);
    let mut engine = run::engine(&machine.root, resources, scope, sources);
    engine.options.pruning = Pruning::Reset;
    engine
}

/// The newest config that made this a control-plane node.
fn control_plane_config(root: &Root) -> Option<Loaded> {
    let history = generations::history(root).unwrap_or_default();
    let mut generations = Vec::from_iter(&history.generations);
    generations.sort_by_key(|generation| Reverse(generation.number));
    let earlier = generations
        .into_iter()
        .map(|it| generations::config_of(root, it));
    let newest = [
        generations::current_config(root),
        generations::saved_config(root),
    ];
    let mut configs = newest.into_iter().chain(earlier).flatten();
    configs.find(|loaded| loaded.config.control_plane.is_some())
}

/// `None` on a worker.
fn cluster_data(root: &Root, control_plane: Option<&Loaded>) -> Result<Option<ClusterData>> {
    if let Some(Loaded { config, .. }) = control_plane
        && let Some(plane) = &config.control_plane
    {
        return Ok(Some(ClusterData::of(plane, &config.etcd)));
    }
    // Its config is damaged, long gone or not applied yet, so only the usual places are known.
    let usual = || ClusterData::of(&ControlPlane::default(), &Etcd::default());
    let was_control_plane = Inventory::read(root)?.has_file(etcd::CA)
        || layers::own_config(root)
            .is_ok_and(|own| own.is_some_and(|it| it.control_plane.is_some()));
    Ok(was_control_plane.then(usual))
}

/// Renders the config with the facts of the last run, so that no cloud has to answer.
fn last_resources(root: &Root, loaded: &Loaded) -> Result<Vec<Resources>> {
    let Some(facts) = Applied::read(root).facts() else {
        return Ok(Vec::new());
    };
    let files = PlannedFiles::new(root, loaded);
    let facts = Facts {
        running: root.is_live(),
        logins: accounts::logins(&files, &loaded.config.users)?,
        kernel: kernel::facts(&files)?,
        member_state: EtcdDisk::new(root, &loaded.config.etcd)?.runnable_member_state(),
        ..facts
    };
    let former = etcd::former_certificates(loaded, &facts);
    Ok([render(loaded, &facts)?]
        .into_iter()
        .chain(former)
        .collect())
}

/// Ends the pods and unmounts their volumes, Secrets among them. Returns warnings.
async fn remove_pods(
    config: &NodeConfig,
    stuck: StuckPods,
    deadline: Deadline,
) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    let mut give_up = |cause: anyhow::Error| match stuck {
        StuckPods::Fail => Err(cause.context(
            "the node's services are stopped, but its pods cannot be removed; fix the cause \
             and run `nodeboot reset` again, or add --force and reboot afterwards",
        )),
        StuckPods::Abandon => {
            let warning = format!("pods may run until the next boot: {cause:#}");
            log::warn!("{warning}");
            warnings.push(warning);
            Ok(())
        }
    };
    let runtime = Runtime::new(&containerd::socket(config, &Default::default()));
    match sandboxes(&runtime, deadline).await {
        Ok(sandboxes) => {
            for sandbox in sandboxes {
                runtime.remove(&sandbox).await.or_else(&mut give_up)?;
            }
        }
        Err(cause) if pods::are_mounted()? => give_up(cause)?,
        Err(cause) => log::info!("no pod runs, and containerd cannot be asked: {cause:#}"),
    }
    pods::unmount_volumes(deadline).await?;
    Ok(warnings)
}

/// Newest first, since the others may need the network's own pods to be torn down.
async fn sandboxes(runtime: &Runtime, deadline: Deadline) -> Result<Vec<PodSandbox>> {
    let systemd = Systemd::connect(deadline).await?;
    if systemd.status("containerd.service").await?.activity != Activity::Active {
        systemd.run(Job::Start, "containerd.service").await?;
    }
    let mut sandboxes = runtime.sandboxes().await.context("cannot list the pods")?;
    sandboxes.sort_by_key(|sandbox| Reverse(sandbox.created_at));
    Ok(sandboxes)
}
