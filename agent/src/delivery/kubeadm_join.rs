//! `nodeboot kubeadm join`: a machine becomes a worker of kubeadm's control plane.

use anyhow::{Result, bail};

use super::kubeadm_config::{self, Follow};
use super::preflight;
use crate::cluster::etcd::before_change::EtcdBackup;
use crate::compat::kubeadm::join_config::JoinConfiguration;
use crate::compat::kubeadm::{self, discovery, join, patches};
use crate::config::saved::Loaded;
use crate::config::versions::Program;
use crate::config::{Problems, skew, yaml};
use crate::engine::Options;
use crate::engine::report::Report;
use crate::host::{self, Root, kubelet_credential};
use crate::model::{self, containerd};
use crate::net::Deadline;
use crate::node::change::waiting::{self, Goal};
use crate::node::{Machine, VersionCheck, apply, generations, loading, plan, privileges, sources};
use crate::pki::pin;
use crate::stored::files::{ADOPTION, KUBEADM_CONFIG};
use crate::types::Version;

const HEADER: &str =
    "# `kubeadm join`, as nodeboot serves it, wrote this. Later files override it.\n";
const NO_VERSION: &str = "no config says which Kubernetes to install; put a NodeConfig with \
                          `versions`, and what `nodeboot lock` prints for it, in /etc/nodeboot/config.d";

/// Under `dryRun`, the plan.
pub async fn join(
    machine: &Machine,
    config: &JoinConfiguration,
    follow: &Follow,
    deadline: Deadline,
) -> Result<Report> {
    let root = &machine.root;
    config.check()?;
    if root.is_live() && !config.dry_run {
        preflight::require_root_and_systemd(root)?;
    }
    if has_joined(root, config)? {
        log::info!("this machine has joined already, so its config stays as it is");
        let history = generations::history(root)?;
        let is_applied = history.current().is_some() && !history.is_applying();
        return match generations::current_config(root) {
            _ if config.dry_run => Ok(Report::default()),
            Ok(current) if is_applied => wait(machine, config, &current, deadline)
                .await
                .map(|()| Report::default()),
            _ => apply_and_wait(machine, config, follow, deadline).await,
        };
    }
    let (text, server) = translate(machine, config, deadline).await?;
    let loaded = kubeadm_config::merged(machine, &text, follow, deadline).await?;
    check(&loaded, &server)?;
    if config.dry_run {
        let options = Options {
            diffs: true,
            ..Options::default()
        };
        return plan::plan(machine, &loaded, options, deadline).await;
    }
    if let Some(failure) = plan::diff(machine, &loaded, deadline)
        .await?
        .report
        .failure()
    {
        bail!(Problems::one(failure));
    }
    let lock = privileges::lock(root, deadline).await?;
    kubeadm_config::write(root, &text)?;
    drop(lock);
    apply_and_wait(machine, config, follow, deadline).await
}

async fn apply_and_wait(
    machine: &Machine,
    config: &JoinConfiguration,
    follow: &Follow,
    deadline: Deadline,
) -> Result<Report> {
    let mut loaded = loading::load(machine, &follow.locations(&machine.root)?, deadline).await?;
    loading::resolve(machine, &mut loaded, deadline).await?;
    let (options, check) = (Options::default(), VersionCheck::Checked);
    let report = apply::apply(machine, &EtcdBackup, &loaded, options, check, deadline).await?;
    if report.failure().is_none() {
        wait(machine, config, &loaded, deadline).await?;
    }
    Ok(report)
}

/// Whether an earlier run has got kubelet its certificate. Refuses any other node.
fn has_joined(root: &Root, config: &JoinConfiguration) -> Result<bool> {
    let has_certificate = kubelet_credential::node_name(root).is_some();
    if root.read(KUBEADM_CONFIG.path)?.is_none() || root.read(ADOPTION.path)?.is_some() {
        kubeadm_config::refuse_own_node(root)?;
        if has_certificate || root.read(model::join::KUBECONFIG)?.is_some() {
            bail!(Problems::one(
                "this machine's kubelet has joined a cluster already; `nodeboot adopt` takes over \
                 such a worker, and the real `kubeadm reset` makes it blank"
            ));
        }
    }
    let trusted = pin::all(&root.text(model::join::CA)?);
    let given = config.discovery.bootstrap_token.as_ref();
    let hashes = given.map_or(&[][..], |it| &it.ca_cert_hashes);
    let is_other = !hashes.is_empty() && !hashes.iter().any(|it| trusted.contains(&it.to_string()));
    if has_certificate && is_other {
        let message = "this machine is a node of another cluster; `nodeboot reset` undoes that";
        bail!(Problems::one(message));
    }
    Ok(has_certificate)
}

/// The node's config, and the API server's version.
async fn translate(
    machine: &Machine,
    config: &JoinConfiguration,
    deadline: Deadline,
) -> Result<(String, Version)> {
    let root = &machine.root;
    let mut facts = host::facts::gather(root)?;
    if let Some(overrides) = &machine.overrides {
        facts = facts.overridden_by(overrides)?;
    }
    let local = join::Machine {
        hostname: facts.hostname,
        resolv_conf: facts.resolv_conf,
        variables: root.text("/etc/default/kubelet")?
            + "\n"
            + &root.text("/etc/sysconfig/kubelet")?,
        dropin: kubeadm::dropin(root),
    };
    let name = join::node_name(config, &local).map_err(Problems::one)?;
    let patches = match config.patches.directory.as_str() {
        "" => Vec::new(),
        dir => patches::read(root, &std::path::absolute(dir)?.to_string_lossy())?,
    };
    let deadline = deadline.or_after(config.timeout("discovery"));
    let sources = sources::without_config(&machine.session, deadline);
    let cluster = discovery::find(config, root, &sources, deadline).await?;
    let settings = cluster.settings(&name, deadline).await?;
    if settings.is_name_taken {
        bail!(Problems::one(format!(
            "the cluster has a Ready Node named {name} already; give this machine another name, or if it was that node, delete the Node"
        )));
    }
    let node = join::translate(config, &cluster, &settings, &patches, &local);
    let text = HEADER.to_owned() + &yaml::to_string(&node.map_err(Problems::one)?);
    Ok((text, settings.version))
}

fn check(loaded: &Loaded, server: &Version) -> Result<(), Problems> {
    let version = loaded.config.version(Program::Kubelet);
    let version = version.ok_or_else(|| Problems::one(NO_VERSION))?;
    skew::kubelet(version, server).map_err(Problems::one)?;
    match containerd::other_runtime(&loaded.config, &loaded.profile) {
        Some(other) => Err(Problems::one(format!(
            "nodeboot sets up only containerd, and the CRI socket is {other}"
        ))),
        None => Ok(()),
    }
}

/// Like kubeadm, it does not wait for Ready: the pod network may be installed only afterwards.
async fn wait(
    machine: &Machine,
    config: &JoinConfiguration,
    loaded: &Loaded,
    deadline: Deadline,
) -> Result<()> {
    if !machine.root.is_live() {
        return Ok(());
    }
    let deadline = deadline.or_after(config.timeout("tlsBootstrap"));
    waiting::until(Goal::Registered, machine, loaded, deadline).await
}
