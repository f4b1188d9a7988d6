//! `cluster backup` and `cluster restore`.

use std::collections::BTreeSet;
use std::io::Seek;
use std::net::IpAddr;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::task::block_in_place;

pub use super::backup_file::Backup;
use super::backup_file::{self, Encryption};
use super::binary::Binaries;
use super::cluster::{self, Cluster};
use super::composition::{self, Locking};
use super::host_states::HostStates;
use super::keys::ClusterKeys;
use super::observation::{self, Workstation};
use super::remote::{Arrival, Request};
use super::waiting::{STEP_TIMEOUT, until};
use super::{arrival, definition, plan, progress};
use crate::clients::cluster_config::Layers;
use crate::clients::daemon::joining::Texts;
use crate::config::Problems;
use crate::config::cluster_file::{Host, HostRole};
use crate::config::components::Moment;
use crate::config::layer::Layer;
use crate::delivery::first_node::ClusterFiles;
use crate::host::fs;
use crate::setup::signing;
use crate::source::revision;

pub use backup_file::check_destination;

/// Takes it from the first control-plane host that can give one. Returns that host.
pub async fn back_up<'a>(
    station: &'a Workstation,
    out: &Path,
    encryption: &Encryption,
) -> Result<&'a Host> {
    let Workstation {
        definition,
        secrets,
        remote,
    } = station;
    let seen = HostStates::ask(definition.file.control_plane(), remote).await?;
    let mut failures = seen.describe_unreachable();
    for host in definition.file.control_plane().filter(|it| seen.serves(it)) {
        let (snapshot, taken) = (
            tempfile::tempfile_in(fs::parent(out))?,
            Moment(SystemTime::now()),
        );
        let fetch = async |_: &_| {
            remote
                .snapshot(&host.ssh, &mut tokio::fs::File::from(snapshot.try_clone()?))
                .await?;
            // After the snapshot, so that they include any key that it needs.
            cluster::files_of(host, remote).await
        };
        match progress::show(&host.name, "taking a snapshot", fetch).await {
            Ok((keys, layers)) => {
                keys.check_copy(secrets)?;
                let backup = Backup {
                    taken,
                    cluster_file: definition.text.clone(),
                    keys: keys.files,
                    layers,
                    snapshot,
                };
                block_in_place(|| backup.write(out, encryption))
                    .with_context(|| format!("cannot write {}", out.display()))?;
                failures
                    .lines()
                    .skip(1)
                    .for_each(|failure| log::warn!("{failure}"));
                return Ok(host);
            }
            Err(cause) => failures += &format!("\n{cause:#}"),
        }
    }
    Err(anyhow!(
        "no control-plane host is a working node, so nothing is backed up{failures}"
    ))
}

/// Brings the cluster back on one control-plane host. `apply` then does the rest.
pub async fn restore(
    station: &Workstation,
    mut backup: Backup,
    binaries: &Binaries,
    locking: &Locking,
) -> Result<()> {
    let Workstation {
        definition,
        secrets,
        remote,
    } = station;
    let file = &definition.file;
    // The workers would refuse a control plane that has keys from before a rotation.
    let keys = ClusterKeys::new(&backup.keys)?.or_newer_in(secrets)?;
    let mut seen = HostStates::ask(&file.hosts, remote).await?;
    plan::check_hosts(file, &seen, Some(&keys.pins))?;
    let hosts = Vec::from_iter(file.control_plane());
    let first = first_host(&hosts, &seen)?;
    let mut layers =
        observation::first_layers(definition, (&backup.layers, &keys), (first, &seen), locking)
            .await?;
    composition::compare(definition, &backup.layers, &layers)?;
    if arrival::install(&hosts, &seen, binaries, remote).await? {
        seen = HostStates::ask(&file.hosts, remote).await?;
        ensure!(
            seen.address(first).is_some(),
            "{} tells no address{}",
            first.name,
            seen.describe_unreachable()
        );
        layers =
            observation::first_layers(definition, (&backup.layers, &keys), (first, &seen), locking)
                .await?;
    }
    // A worker may have taken a layer after the backup, and never takes an older one.
    for (layer, text) in &mut layers {
        *text = signing::layer(&keys.signing, layer, revision::body(text), Some(text))?;
    }

    keys.save(secrets)?;
    backup.snapshot.rewind()?;
    let request = Request::Start {
        name: first.name.clone(),
        cluster: ClusterFiles {
            keys: keys.files.clone(),
            layers: Texts::of(layers.clone()),
        },
        snapshot: Some(backup.snapshot.metadata()?.len()),
        former: former_addresses(&backup.layers, &seen)?,
    };
    let snapshot = tokio::fs::File::from(backup.snapshot);
    let start = async |progress: &_| {
        remote
            .upload(&first.ssh, &request, snapshot, progress)
            .await
    };
    progress::show(&first.name, "restoring the cluster", start).await?;

    let seen = HostStates::ask([first], remote).await?;
    let cluster = Cluster::connect(keys, (file, &seen), secrets, None, remote).await?;
    until("the restored cluster", STEP_TIMEOUT, async || {
        let stored = cluster.layers().await?;
        let is_stored = |(layer, text): (&Layer, &String)| stored.get(layer) == Some(text);
        ensure!(
            layers.iter().all(is_stored),
            "it still has the snapshot's config"
        );
        Ok(())
    })
    .await?;
    forget_control_plane(&cluster, first).await
}

/// Where the control plane was at the backup, and where the workers last knew it.
fn former_addresses(layers: &Layers, seen: &HostStates) -> Result<Vec<IpAddr>> {
    let seeds = definition::merged(layers, &[Layer::Base])?.discovery.seeds;
    let known = seen
        .probes
        .values()
        .filter_map(|it| it.node())
        .flat_map(|it| it.control_plane.clone());
    let all = BTreeSet::from_iter(
        seeds
            .iter()
            .filter_map(|it| it.host.parse().ok())
            .chain(known),
    );
    Ok(all.into_iter().collect())
}

/// The host to restore on. Any control-plane host that has, or may have, data stands in the way.
fn first_host<'a>(hosts: &[&'a Host], seen: &HostStates) -> Result<&'a Host> {
    if hosts
        .iter()
        .any(|it| seen.unreachable.contains_key(&it.name))
    {
        bail!(
            "every control-plane host must answer, since one may have newer data than the backup:{}",
            seen.describe_unreachable()
        );
    }
    let used = Vec::from_iter(
        hosts
            .iter()
            .filter_map(|it| Some((*it, seen.node(it)?.arrival))),
    );
    match used[..] {
        [] => Ok(hosts[0]),
        [(host, Arrival::Begun)] => Ok(host),
        [(host, _), ..] => bail!(Problems::one(format!(
            "{} is a node of this cluster, and may have newer data than the backup. If the cluster works, or a restore was \
             interrupted, run `nodeboot cluster apply`. If etcd has no quorum, `nodeboot etcd members` there says how to \
             restore from its data. To discard that data, run `nodeboot reset --yes --wipe-data --force` on each control-plane host",
            host.name
        ))),
    }
}

/// The snapshot shows the lost machines as Ready, and as hosts that would have to be removed.
async fn forget_control_plane(cluster: &Cluster, first: &Host) -> Result<()> {
    let state = cluster.state().await?;
    for (name, _) in state
        .nodes
        .iter()
        .filter(|(name, node)| node.is_control_plane && **name != *first.name)
    {
        cluster.delete_node(name).await?;
    }
    let lost = state
        .records
        .iter()
        .filter(|(_, it)| it.role == HostRole::ControlPlane);
    cluster
        .record(&Vec::from_iter(lost.map(|(name, _)| (name, None))))
        .await
}
