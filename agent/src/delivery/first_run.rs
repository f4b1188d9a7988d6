//! What `up` and `join` share: checking, writing and applying a node's first config.
//!
//! A marker and the node's own config are written first. So a machine that has both is one that
//! these commands have begun on, and the next run finishes the job.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::Value;

use super::install::{self, Start};
use super::preflight;
use crate::clients::cluster_config::Layers;
use crate::cluster::etcd::before_change::EtcdBackup;
use crate::config::control_plane::MemberName;
use crate::config::saved::Loaded;
use crate::config::{Document, NodeConfig, Problems, yaml};
use crate::engine::report::{Report, Status};
use crate::facts::Facts;
use crate::host::{Root, fs};
use crate::model::kubelet;
use crate::net::Deadline;
use crate::node::change::waiting::{self, Goal};
use crate::node::plan::{self, Diff};
use crate::node::{Machine, VersionCheck, apply, facts, generations, layers, loading, privileges};
use crate::setup::new_cluster::with_header;
use crate::setup::publish::named;
use crate::source::trust::Pinned;
use crate::source::trust::signature::PublicKey;
use crate::stored::files::{FIRST_RUN, OWN_CONFIG};
use crate::types::{DnsName, Location, Mode};

/// Images may come over a slow line.
pub const READY_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// How far `up` or `join` has come on this machine.
pub enum Progress {
    Blank,
    /// With the node's own config. No generation has been good, so the config may still be replaced.
    Begun(Box<NodeConfig>),
    /// With the node's own config, and the whole one. From here on the daemon makes the changes.
    Done(Box<NodeConfig>, Box<Loaded>),
}

impl Progress {
    pub fn of(root: &Root) -> Result<Self> {
        preflight::require_root_and_systemd(root)?;
        let history = generations::history(root)?;
        let current = generations::current_config(root).ok();
        let current = current.filter(|it| it.config.has_daemon() || it.config.runs_kubelet());
        if current
            .as_ref()
            .is_some_and(|it| layers::signer(it).is_none())
        {
            bail!(Problems::one(
                "this machine is a node already, with a config of its own; `nodeboot reset` undoes that"
            ));
        }
        let Some(own) = layers::own_config(root)?.map(Box::new) else {
            let done = |it: Loaded| Self::Done(Box::new(it.config.clone()), Box::new(it));
            return Ok(current.map_or(Self::Blank, done));
        };
        let is_unfinished = is_unfinished(root)? && !history.has_good();
        Ok(match current {
            Some(current) if !is_unfinished => Self::Done(own, Box::new(current)),
            // It must not bootstrap an empty cluster with the keys of one that has run.
            None if !is_unfinished && own.control_plane.is_some() => bail!(Problems::one(
                "/etc/nodeboot belongs to a cluster that has run; `nodeboot apply` makes this machine \
                 its control-plane node again, and `nodeboot etcd restore` brings back lost data"
            )),
            _ => Self::Begun(own),
        })
    }
}

/// The machine's facts, and the name that it has as a node with this `config`.
pub async fn identify(
    machine: &Machine,
    config: &NodeConfig,
    deadline: Deadline,
) -> Result<(Facts, DnsName)> {
    let mut loaded = Loaded::default();
    (loaded.config.node, loaded.config.kubelet) = (config.node.clone(), config.kubelet.clone());
    loaded.config.cluster.name = "cluster.test".parse().ok();
    let facts = facts::gather(machine, &loaded, deadline).await?;
    let name = kubelet::node_name(&loaded.config, &facts).map_err(Problems::one)?;
    let name = name
        .ok_or_else(|| Problems::one("this machine has no host name; set one, or `node.name`"))?;
    Ok((facts, name))
}

pub fn member_name(node: &DnsName) -> Result<MemberName, Problems> {
    MemberName::of_node(node)
        .map_err(|cause| Problems::one(format!("{cause}; set `controlPlane.member`")))
}

/// All that makes the machine a node.
pub struct NodeFiles {
    pub own: Value,
    pub signer: PublicKey,
    pub layers: Layers,
    /// The cluster's keys or the join token, by path.
    pub private: BTreeMap<String, String>,
}

fn own_dir() -> &'static Path {
    fs::parent(OWN_CONFIG.path.as_ref())
}

/// The documents that the config directory would have with `own` at `own_path`.
pub fn config_dir_with(root: &Root, own_path: &str, own: Document) -> Result<Vec<Document>> {
    let mut documents = Vec::new();
    for name in root.list(own_dir())? {
        let path = own_dir().join(&name).display().to_string();
        if loading::is_config_name(&name) && path != own_path {
            let bytes = root.read(&path)?.unwrap_or_default();
            documents.push(Document { name: path, bytes });
        }
    }
    let place = documents.partition_point(|it| *it.name < *own_path);
    documents.insert(place, own);
    Ok(documents)
}

impl NodeFiles {
    fn own_text(&self) -> String {
        yaml::to_string(&with_header(&self.own))
    }

    /// Refuses a config or a machine that would not work, and changes nothing.
    pub async fn check(&self, machine: &Machine, deadline: Deadline) -> Result<Diff> {
        let root = &machine.root;
        let layers = self
            .layers
            .iter()
            .map(|(layer, text)| named(&format!("cluster:{layer}"), text));
        let own = named(OWN_CONFIG.path, &self.own_text());
        let local = config_dir_with(root, OWN_CONFIG.path, own)?;
        let mut loaded = Loaded::parse(layers.chain(local).collect())?;
        for reference in loaded.config.references() {
            if let Some(text) = self.private.get(&reference.0.to_string()) {
                loaded.secrets.0.insert(reference, text.clone().into());
            }
        }
        loading::resolve(machine, &mut loaded, deadline).await?;
        let diff = plan::diff(machine, &loaded, deadline).await?;
        if let Some(failure) = diff.report.failure() {
            bail!(Problems::one(failure));
        }
        // Later the ports and the files are this node's own.
        if !generations::current_config(root).is_ok_and(|it| it.config.has_daemon()) {
            let facts = facts::gather(machine, &loaded, deadline).await?;
            preflight::check(&loaded.config, &facts, &diff.watched)?;
        }
        Ok(diff)
    }

    /// `progress` is what this run found, since another may have begun meanwhile.
    pub async fn write(&self, root: &Root, progress: &Progress, deadline: Deadline) -> Result<()> {
        let _lock = privileges::lock(root, deadline).await?;
        if matches!(progress, Progress::Blank) && root.read(OWN_CONFIG.path)?.is_some() {
            bail!("another `up` or `join` has begun on this machine meanwhile");
        }
        let first = [
            (FIRST_RUN.path.to_owned(), String::new()),
            (OWN_CONFIG.path.to_owned(), self.own_text()),
        ];
        for (path, text) in first.into_iter().chain(self.private.clone()) {
            if root.read(&path)?.as_deref() != Some(text.as_bytes()) {
                let path = root.follow(&path)?;
                fs::create_dir(fs::parent(&path), Mode::PRIVATE_DIR)?;
                fs::write(&path, text.as_bytes(), Mode::PRIVATE)?;
            }
        }
        layers::update(
            root,
            self.signer,
            &Vec::from_iter(self.layers.keys().cloned()),
            &self.layers,
        )
    }
}

/// Installs the boot units and applies the files. `flags` are for the node's own later runs.
pub async fn apply(
    machine: &Machine,
    signer: PublicKey,
    flags: Vec<String>,
    deadline: Deadline,
) -> Result<(Loaded, Report)> {
    let own = Pinned {
        location: Location::Path(own_dir().into()),
        pin: None,
    };
    let locations = [layers::location(signer), own];
    install::claim_disk(&machine.root, deadline).await?;
    let mut report =
        install::install(machine, &locations, flags, Start::NextBoot, deadline).await?;
    let mut loaded = loading::load(machine, &locations, deadline).await?;
    loading::resolve(machine, &mut loaded, deadline).await?;
    if report.status != Status::Failed {
        let (options, check) = (Default::default(), VersionCheck::Checked);
        report.absorb(apply::apply(machine, &EtcdBackup, &loaded, options, check, deadline).await?);
    }
    match report.failure() {
        Some(failure) => bail!("{failure}; remove the cause, and run this command again"),
        None => Ok((loaded, report)),
    }
}

pub fn is_unfinished(root: &Root) -> Result<bool> {
    Ok(root.read(FIRST_RUN.path)?.is_some())
}

/// From now on another run changes nothing.
pub fn mark_finished(root: &Root) -> Result<()> {
    fs::remove(&root.follow(FIRST_RUN.path)?)
}

pub async fn wait_until_ready(
    machine: &Machine,
    loaded: &Loaded,
    deadline: Deadline,
) -> Result<()> {
    let waited = waiting::until(
        Goal::Healthy,
        machine,
        loaded,
        deadline.or_after(READY_TIMEOUT),
    )
    .await;
    waited.map_err(|cause| {
        anyhow::anyhow!("{cause:#}; `nodeboot doctor` says more, and the node goes on trying")
    })
}
