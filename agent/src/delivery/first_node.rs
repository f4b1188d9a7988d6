//! Making a blank machine the first control-plane node, with keys and layers that were made elsewhere.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::cluster_readiness;
use super::first_run::{self, NodeFiles, Progress};
use super::up;
use crate::clients::daemon::joining::Texts;
use crate::cluster::Services;
use crate::cluster::etcd::restore::{self, Origin};
use crate::config::Problems;
use crate::config::components::Moment;
use crate::config::control_plane::{SECRETS_DIR, SIGNING_KEY};
use crate::config::layer::Layer;
use crate::host::etcd_disk::EtcdDisk;
use crate::net::Deadline;
use crate::node::{Machine, layers};
use crate::setup::keys::{Directory, KeyFiles};
use crate::setup::new_cluster::written;
use crate::setup::publish::named;
use crate::source::trust::signature::SigningKey;
use crate::types::{DnsName, Location};

/// All that a cluster is, but for etcd's data.
#[derive(Serialize, Deserialize)]
pub struct ClusterFiles {
    pub keys: KeyFiles,
    pub layers: Texts,
}

#[derive(Clone, Copy)]
pub enum Data<'a> {
    /// The cluster is new.
    Empty,
    Snapshot(&'a Path),
}

/// `flags` are for the node's own later runs. A run that was interrupted is finished.
pub async fn start(
    machine: &Machine,
    (name, cluster): (&DnsName, ClusterFiles),
    data: Data<'_>,
    flags: Vec<String>,
    deadline: Deadline,
) -> Result<()> {
    let (root, progress) = (&machine.root, Progress::of(&machine.root)?);
    let key = SigningKey::from_pem(
        cluster
            .keys
            .get(SIGNING_KEY)
            .context("no signing key was sent")?,
    )?;
    let (mut all, wanted) = (
        cluster.layers.into_layers(),
        Layer::of_control_plane(Some(name)),
    );
    let by_path = |(name, text)| (format!("{SECRETS_DIR}/{name}"), text);
    let mut files = NodeFiles {
        own: json!({"node": {"name": name}, "controlPlane": {"member": first_run::member_name(name)?}}),
        signer: key.public(),
        layers: all
            .clone()
            .into_iter()
            .filter(|(layer, _)| wanted.contains(layer))
            .collect(),
        private: BTreeMap::from_iter(cluster.keys.into_iter().map(by_path)),
    };
    if let Data::Empty = data {
        files.own["etcd"]["bootstrapUntil"] =
            json!(Moment(SystemTime::now() + up::BOOTSTRAP_PERMIT));
    }
    let (config, _) = written(
        files
            .layers
            .values()
            .map(|text| named("the config", text))
            .collect(),
    )?;
    let has_data = EtcdDisk::new(root, &config.etcd)?.contents()?.has_data;
    let ca = format!("{SECRETS_DIR}/ca.crt");
    let is_free = match &progress {
        Progress::Blank => !has_data && !Directory(root.follow(SECRETS_DIR)?).has_keys()?,
        Progress::Begun(_) => files.private.get(&ca) == Some(&root.text(&ca)?),
        Progress::Done(..) => false,
    };
    if !is_free {
        bail!(Problems::one(
            "this machine has the keys or the data of a cluster already; `nodeboot reset --wipe-data` deletes what nodeboot left there"
        ));
    }

    files.check(machine, deadline).await?;
    files.write(root, &progress, deadline).await?;
    all.retain(|layer, _| !Layer::OF_CONTROL_PLANE.contains(layer));
    (all.iter()).try_for_each(|(layer, text)| layers::keep_for_workers(root, layer, text))?;
    let (loaded, _) = first_run::apply(machine, files.signer, flags, deadline).await?;
    if matches!(data, Data::Snapshot(_)) && has_data {
        log::warn!(
            "an earlier run has restored etcd here, and that data is kept; to use another backup, first run `nodeboot reset --wipe-data` here"
        );
    } else if let Data::Snapshot(path) = data {
        let services = Services::load(machine)?;
        let (member, origin) = (
            services.etcd_member()?,
            Origin::Elsewhere(Location::Path(path.into())),
        );
        log::info!("restoring etcd's data");
        restore::restore(machine, member, origin, &Default::default(), deadline).await?;
    }
    cluster_readiness::wait(machine, &loaded, deadline).await?;
    first_run::mark_finished(root)
}
