//! `nodeboot up`: a blank machine becomes a cluster of one node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::json;

use super::first_run::{self, NodeFiles, Progress};
use super::{cluster_readiness, join};
use crate::clients::cluster_config::{self, Layers};
use crate::clients::daemon::joining::Role;
use crate::cluster::joining::tokens;
use crate::config::components::Moment;
use crate::config::control_plane::{ControlPlane, SECRET_FILES, SECRETS_DIR, SIGNING_KEY};
use crate::config::layer::Layer;
use crate::config::saved::Loaded;
use crate::config::{Document, NodeConfig, Problems, yaml};
use crate::host::etcd_disk::EtcdDisk;
use crate::host::{Root, fs};
use crate::model::{control_plane, kubelet};
use crate::net::Deadline;
use crate::node::{Machine, layers};
use crate::setup::access::{ADMIN_LIFETIME, AdminAccess};
use crate::setup::keys::{ClusterCa, Directory};
use crate::setup::new_cluster::{self, Draft, with_header, written};
use crate::setup::pack::Bundle;
use crate::setup::signing;
use crate::source::revision;
use crate::source::trust::signature::SigningKey;
use crate::stored::files::{ADMIN_KUBECONFIG, OWN_CONFIG};
use crate::types::{Arch, Mode};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// Short, since a backup that still has it could bootstrap an empty cluster.
pub(super) const BOOTSTRAP_PERMIT: Duration = Duration::from_secs(3600);
const TOKEN_DESCRIPTION: &str = "From nodeboot up";

#[derive(clap::Args)]
pub struct Args {
    /// Take the config and every download from this file, which `nodeboot pack` made
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    #[command(flatten)]
    cluster: new_cluster::Options,
}

/// This is also the command's JSON.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cluster {
    /// How many resources this run changed.
    pub changes: usize,
    pub kubeconfig: &'static str,
    /// `None` once the first token has expired.
    pub join_command: Option<String>,
    pub token_expires: Option<Moment>,
    pub secrets: &'static str,
    pub snapshots: Option<String>,
}

/// `flags` are for the node's own later runs.
pub async fn up(
    machine: &Machine,
    mut given: Vec<Document>,
    args: &Args,
    flags: Vec<String>,
    deadline: Deadline,
) -> Result<Cluster> {
    let root = &machine.root;
    let progress = Progress::of(root)?;
    if let Progress::Begun(own) | Progress::Done(own, _) = &progress
        && own.etcd.bootstrap_until.is_none()
    {
        bail!(Problems::one(
            "this machine has joined a cluster, or begun to; `nodeboot reset` undoes that"
        ));
    }
    let bundle = args
        .bundle
        .as_ref()
        .map(|path| Bundle::open(path, Arch::OWN))
        .transpose()?;
    given.splice(..0, bundle.as_ref().map(|it| it.config.clone()));
    if let Progress::Done(_, loaded) = &progress {
        check_unchanged(
            root,
            loaded,
            [given, Vec::from_iter(args.cluster.document())].concat(),
        )?;
        return finish(machine, loaded, 0, deadline).await;
    }

    log::info!("checking this machine and the config");
    let files = node_files(machine, &progress, given, &args.cluster, deadline).await?;
    files.check(machine, deadline).await?;
    files.write(root, &progress, deadline).await?;
    if let Some(bundle) = bundle {
        log::info!("unpacking the bundle");
        bundle.unpack(root)?;
    }
    let (loaded, report) = first_run::apply(machine, files.signer, flags, deadline).await?;
    finish(machine, &loaded, report.changes.len(), deadline).await
}

/// A cluster that runs is changed through a rollout.
fn check_unchanged(root: &Root, loaded: &Loaded, given: Vec<Document>) -> Result<()> {
    let mut first = Vec::new();
    for path in [Layer::Base, Layer::BaseControlPlane]
        .iter()
        .map(layers::path)
        .chain([OWN_CONFIG.path.into()])
    {
        first.extend(
            root.read(&path)?
                .map(|bytes| Document { name: path, bytes }),
        );
    }
    let (before, _) = written(first.clone())?;
    let (after, _) = written([first, given].concat())?;
    if before != after && after != loaded.config {
        bail!(Problems::one(
            "the cluster exists already, with other settings; change them with `nodeboot publish --config FILE`"
        ));
    }
    Ok(())
}

async fn node_files(
    machine: &Machine,
    progress: &Progress,
    given: Vec<Document>,
    options: &new_cluster::Options,
    deadline: Deadline,
) -> Result<NodeFiles> {
    let root = &machine.root;
    let (config, _) = written(given.clone())?;
    check_given(&config)?;
    let has_data = EtcdDisk::new(root, &config.etcd)?.contents()?.has_data;
    let (key, private) = keys(root, progress, &config, has_data)?;
    let present = layers::read(root, key.public(), &Layer::OF_CONTROL_PLANE)?;
    let is_complete = [Layer::Base, Layer::BaseControlPlane, Layer::Members]
        .iter()
        .all(|it| present.contains_key(it));
    let permit = json!(Moment(SystemTime::now() + BOOTSTRAP_PERMIT));
    let earlier_permit = match progress {
        Progress::Begun(own) => own
            .etcd
            .bootstrap_until
            .filter(|it| it.0 > SystemTime::now()),
        _ => None,
    };
    let permit = earlier_permit.map_or(permit, |it| json!(it));

    // Without new settings, a run that was interrupted goes on with those that it had.
    if is_complete && given.is_empty() && options.document().is_none() {
        let bytes = root.read(OWN_CONFIG.path)?.unwrap_or_default();
        let (_, mut own) = written(vec![Document {
            name: OWN_CONFIG.path.into(),
            bytes,
        }])?;
        own["etcd"]["bootstrapUntil"] = permit;
        return Ok(NodeFiles {
            own,
            signer: key.public(),
            layers: present,
            private,
        });
    }

    let (facts, name) = first_run::identify(machine, &config, deadline).await?;
    let addresses = kubelet::node_addresses(&config, &facts);
    let Some(address) = addresses.first() else {
        bail!(Problems::one(
            "this machine has no address; give it one, or set `node.addresses`"
        ));
    };
    let mut draft = Draft::new(machine, given, options, &addresses)?;
    lock(machine, &mut draft, options, deadline).await?;
    let (bases, mut own) = draft.split()?;
    if own["controlPlane"]["member"].is_null() {
        own["controlPlane"]["member"] = json!(first_run::member_name(&name)?);
    }
    if !config.discovery.has_seeds() {
        own["discovery"]["seeds"] = json!([address]);
    }
    own["etcd"]["bootstrapUntil"] = permit;
    let mut texts = BTreeMap::from(bases);
    // Once etcd has run, other nodes may have joined.
    if !has_data || !present.contains_key(&Layer::Members) {
        let members = json!({"controlPlane": {"members": [own["controlPlane"]["member"]]}});
        texts.insert(Layer::Members, yaml::to_string(&with_header(&members)));
    }
    let layers = signed(texts, present, &key)?;
    Ok(NodeFiles {
        own,
        signer: key.public(),
        layers,
        private,
    })
}

fn check_given(config: &NodeConfig) -> Result<(), Problems> {
    let (plane, cluster) = (
        config.control_plane.clone().unwrap_or_default(),
        &config.cluster,
    );
    let rules = [
        ("controlPlane.members", !plane.members.is_empty()),
        (
            "controlPlane.secrets",
            plane.secrets != ControlPlane::default().secrets,
        ),
        ("etcd.bootstrapUntil", config.etcd.bootstrap_until.is_some()),
        ("etcd.volume", config.etcd.volume.is_some()),
        ("cluster.token", cluster.token.is_some()),
        ("cluster.identity", cluster.identity),
        ("cluster.ca", cluster.ca != Default::default()),
        (
            "network.bridge.podCidrs",
            config.network.bridge_ranges().next().is_some(),
        ),
    ];
    let refusal = |(key, _)| {
        Problems::one(format!(
            "`up` takes no `{key}`; leave it out, or make the cluster with `nodeboot init`"
        ))
    };
    rules
        .into_iter()
        .find(|(_, is_set)| *is_set)
        .map(refusal)
        .map_or(Ok(()), Err)
}

/// The signing key, and the files that the secrets directory still lacks.
fn keys(
    root: &Root,
    progress: &Progress,
    config: &NodeConfig,
    has_data: bool,
) -> Result<(SigningKey, BTreeMap<String, String>)> {
    let dir = Directory(root.follow(SECRETS_DIR)?);
    let path = dir.0.join(SIGNING_KEY);
    // That key is written last, so a killed run has left the others, and nothing has used them.
    if matches!(progress, Progress::Begun(_)) && !has_data && !path.exists() {
        (SECRET_FILES.iter()).try_for_each(|name| fs::remove(&dir.0.join(name)))?;
    }
    let mut missing = dir.complete(None, SystemTime::now())?;
    if matches!(progress, Progress::Blank) && dir.has_keys()? || has_data && !missing.is_empty() {
        bail!(Problems::one(format!(
            "{SECRETS_DIR} or {} belongs to another cluster; `nodeboot reset --wipe-data` deletes \
             what nodeboot left there",
            config.etcd.data_dir
        )));
    }
    if !path.exists() {
        missing.push((SIGNING_KEY.into(), SigningKey::generate()?));
    }
    let key = match missing.iter().find(|(name, _)| name == SIGNING_KEY) {
        Some((_, text)) => SigningKey::from_pem(text)?,
        None => signing::key(&path)?,
    };
    let by_path = |(name, text)| (format!("{SECRETS_DIR}/{name}"), text);
    Ok((key, missing.into_iter().map(by_path).collect()))
}

/// For every architecture that the mirror has, since any machine may join later.
async fn lock(
    machine: &Machine,
    draft: &mut Draft,
    options: &new_cluster::Options,
    deadline: Deadline,
) -> Result<()> {
    let locking = &options.locking;
    let (all, least) = (locking.arches(&Arch::ALL), locking.arches(&[Arch::OWN]));
    let mut wider = draft.clone();
    draft.lock(machine, locking, &least, deadline).await?;
    if all != least {
        match wider.lock(machine, locking, &all, deadline).await {
            Ok(()) => *draft = wider,
            Err(cause) => log::info!("only {} machines can join: {cause}", Arch::OWN),
        }
    }
    Ok(())
}

/// `present`, with each of `texts` that differs from it.
fn signed(texts: BTreeMap<Layer, String>, mut present: Layers, key: &SigningKey) -> Result<Layers> {
    for (layer, text) in texts {
        if text.len() > cluster_config::SIZE_LIMIT {
            bail!(Problems::one(
                "the config is over the limit of 256 KiB; give large files as `assets`"
            ));
        }
        let old = present.get(&layer);
        if old.map(|it| revision::body(it)) != Some(&text) {
            let signed = signing::layer(key, &layer, &text, old.map(String::as_str))?;
            present.insert(layer, signed);
        }
    }
    Ok(present)
}

/// Waits until the cluster works, and gives the operator the means to use it.
async fn finish(
    machine: &Machine,
    loaded: &Loaded,
    changes: usize,
    deadline: Deadline,
) -> Result<Cluster> {
    let root = &machine.root;
    let (ca, address) = (ClusterCa::of_node(root)?, join::own_address(machine)?);
    cluster_readiness::wait(machine, loaded, deadline).await?;
    let api = ca.connect(&control_plane::local_url())?;
    let is_ours = |it: &tokens::Token| {
        it.description == TOKEN_DESCRIPTION && !it.has_expired(SystemTime::now())
    };
    let earlier = tokens::list(&api).await?.into_iter().find(is_ours);
    let token = match earlier.and_then(|it| it.whole().zip(it.expires)) {
        Some((token, expires)) => Some(ca.pinned(token, expires)?),
        None if first_run::is_unfinished(root)? => Some(
            ca.create_token(&api, Role::Worker, DAY, TOKEN_DESCRIPTION)
                .await?,
        ),
        None => None,
    };
    let kubeconfig = root.follow(ADMIN_KUBECONFIG.path)?;
    let written = kubeconfig.metadata().and_then(|it| it.modified());
    if !written.is_ok_and(|at| at + ADMIN_LIFETIME > SystemTime::now()) {
        let text = AdminAccess::of(&loaded.config, &address.host).kubeconfig(&ca)?;
        fs::write(&kubeconfig, text.as_bytes(), Mode::PRIVATE)?;
    }
    first_run::mark_finished(root)?;
    let config = &loaded.config;
    Ok(Cluster {
        changes,
        kubeconfig: ADMIN_KUBECONFIG.path,
        join_command: token
            .as_ref()
            .map(|it| join::command_line(&address, Role::Worker, it)),
        token_expires: token.map(|it| Moment(it.expires)),
        secrets: SECRETS_DIR,
        snapshots: config
            .runs_etcd()
            .then(|| config.etcd.snapshots.store.0.to_string()),
    })
}
