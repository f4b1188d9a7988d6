//! Taking a host out of its cluster. Each step can be repeated, and the record of the host goes last.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::apply::Workstation;
use super::cluster::{self, Cluster, Found};
use super::plan::ClusterState;
use super::records::Record;
use super::remote::{Remote, Request, Usage, Voter};
use super::survey::Survey;
use super::waiting::{BRIEFLY, until};
use super::{composition, definition, progress};
use crate::clients::kubernetes::{Kubernetes, node_path};
use crate::cluster::rollout::drain;
use crate::config::Problems;
use crate::config::cluster_file::{Destination, HostRole};
use crate::config::control_plane::MemberName;
use crate::config::layer::Layer;
use crate::inspect::fleet::{Fleet, Position};
use crate::setup::signing;
use crate::source::revision;
use crate::types::DnsName;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// The other members each take the new list of members first.
const ETCD_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// What it means if a host's machine does not answer.
#[derive(Clone, Copy, PartialEq)]
pub enum Absence {
    Unexplained,
    /// The operator has said that it is gone for good.
    Lost,
}

/// `cluster remove`. Says whether every node has the config that results.
pub async fn remove(
    station: &Workstation,
    name: &DnsName,
    absence: Absence,
    confirm: impl FnOnce() -> Result<()>,
) -> Result<bool> {
    let Workstation {
        definition,
        secrets,
        remote,
    } = station;
    let file = &definition.file;
    // The machine of a lost host may have been made anew, with another host key.
    let asked = file
        .control_plane()
        .filter(|it| it.name != *name || absence != Absence::Lost);
    let survey = Survey::take(asked, remote).await?;
    let Found::Running(cluster) = cluster::find(file, &survey, secrets, remote).await? else {
        bail!(Problems::one("the cluster does not exist"));
    };
    record_of(station, &cluster.state().await?, name)?;
    if file.host(name).is_none() {
        confirm()?;
    }
    let cluster = remove_one(station, *cluster, &survey, name, absence).await?;
    cluster.roll_out(None).await
}

pub(super) async fn remove_all(
    station: &Workstation,
    mut cluster: Cluster,
    survey: &Survey,
    names: &[&DnsName],
    absence: Absence,
) -> Result<()> {
    for name in names {
        cluster = remove_one(station, cluster, survey, name, absence).await?;
    }
    Ok(())
}

fn record_of(
    station: &Workstation,
    state: &ClusterState,
    name: &DnsName,
) -> Result<Record, Problems> {
    let listed = (station.definition.file.host(name)).map(|host| {
        let is_member = state.is_member(name) && host.is_control_plane();
        let role = match state
            .nodes
            .get(&**name)
            .map_or(is_member, |it| it.is_control_plane)
        {
            true => HostRole::ControlPlane,
            false => HostRole::Worker,
        };
        Record {
            ssh: host.ssh.clone(),
            role,
            leaving: false,
        }
    });
    (state.records.get(name).cloned().or(listed)).ok_or_else(|| {
        Problems::one(format!(
            "neither the cluster file nor the cluster has a host {name}"
        ))
    })
}

/// Returns the cluster, reached without that host.
async fn remove_one(
    station: &Workstation,
    mut cluster: Cluster,
    survey: &Survey,
    name: &DnsName,
    absence: Absence,
) -> Result<Cluster> {
    let Workstation {
        definition,
        secrets,
        remote,
    } = station;
    let (file, state) = (&definition.file, cluster.state().await?);
    let record = record_of(station, &state, name)?;
    let mut etcd = None;
    if record.role == HostRole::ControlPlane {
        let staying = file
            .control_plane()
            .find(|it| it.name != *name && survey.serves(it) && state.is_alive(&it.name));
        let staying = staying.ok_or_else(|| Problems::one(format!(
            "{name} cannot be removed while no other control-plane host of the file runs and answers; add one first"
        )))?;
        cluster =
            Cluster::connect(cluster.keys, (file, survey), secrets, Some(name), remote).await?;
        etcd = cluster.config().await?.runs_etcd().then_some(&staying.ssh);
    }
    let member = MemberName::of_node(name)
        .ok()
        .filter(|_| record.role == HostRole::ControlPlane);
    progress::show(name, "removing", async |progress| {
        if let Some((through, member)) = etcd.zip(member.as_ref()) {
            let voters: Vec<Voter> = remote.ask(through, &Request::Voters, None).await?;
            check_quorum(&voters, member)?;
        }
        let is_there = is_still_the_node(&cluster, name, &record.ssh, absence, remote).await?;
        if is_there && !record.leaving && state.is_alive(name) {
            drain_node(&cluster.api, name).await?;
        }
        if member.is_some() && !record.leaving && cluster.state().await?.lacks_a_member() {
            check_settled(&cluster.api, name).await?;
        }
        cluster
            .record(&[(
                name,
                Some(Record {
                    leaving: true,
                    ..record.clone()
                }),
            )])
            .await?;
        if let Some(member) = &member {
            drop_member(&cluster, member).await?;
            cluster.roll_out(Some(name)).await?;
            if let Some(through) = etcd {
                let request = Request::RemoveMember(member.to_string());
                until("etcd", ETCD_TIMEOUT, async || {
                    remote.ask::<()>(through, &request, None).await
                })
                .await?;
            }
            cluster.refresh_kubeconfig(secrets).await?;
        }
        if is_there {
            remote
                .ask::<()>(&record.ssh, &Request::Reset(record.role), Some(progress))
                .await?;
        }
        if let Some(address) = state
            .nodes
            .get(&**name)
            .and_then(|it| it.address)
            .filter(|_| member.is_some())
        {
            drop_seed(&cluster, &address.to_string()).await?;
        }
        cluster.delete_node(name).await?;
        cluster.record(&[(name, None)]).await
    })
    .await?;
    Ok(cluster)
}

fn check_quorum(voters: &[Voter], leaving: &str) -> Result<(), Problems> {
    let (healthy, down): (Vec<_>, Vec<_>) = voters
        .iter()
        .filter(|it| it.name != leaving)
        .partition(|it| it.healthy);
    let names = Vec::from_iter(down.iter().map(|it| &*it.name)).join(", ");
    match healthy.len() > down.len() {
        true => Ok(()),
        false => Err(Problems::one(format!(
            "etcd would lose its quorum without {leaving}, since only {} of the {} other members are healthy; first bring back or remove: {names}",
            healthy.len(),
            healthy.len() + down.len()
        ))),
    }
}

/// Whether the machine at `ssh` must be reset. If not, no other machine runs as this node either.
async fn is_still_the_node(
    cluster: &Cluster,
    name: &DnsName,
    ssh: &Destination,
    absence: Absence,
    remote: &Remote,
) -> Result<bool> {
    match remote.probe(ssh).await.map(|probe| probe.state.usage) {
        Ok(Usage::Node(node))
            if node.name.as_ref() == Some(name)
                && node.ca.as_ref().is_none_or(|it| *it == cluster.keys.pin) =>
        {
            return Ok(true);
        }
        Ok(Usage::Unusable(cause)) if absence != Absence::Lost => bail!(
            "{cause}; or leave the machine as it is, with `nodeboot cluster remove {name} --lost`"
        ),
        Err(cause) if absence != Absence::Lost => {
            bail!(
                "{cause:#}. If the machine is gone for good, run `nodeboot cluster remove {name} --lost`"
            )
        }
        _ => {}
    }
    cluster.confirm_silence(name).await.map(|()| false)
}

/// A node that cannot be drained is left as it was, but for the pods that have gone.
async fn drain_node(api: &Kubernetes, name: &str) -> Result<()> {
    let pods = until("the node's pods", BRIEFLY, async || {
        drain::pods_on(api, name).await
    })
    .await?;
    if let Some(obstacle) = drain::irreplaceable(&pods) {
        bail!(Problems::one(format!(
            "{name} cannot be drained: {obstacle}"
        )));
    }
    let was_cordoned = api
        .node(name)
        .await?
        .context("its Node is gone")?
        .spec
        .unschedulable;
    let cordon = async |on: bool| {
        api.merge(&node_path(name), &json!({"spec": {"unschedulable": on}}))
            .await
    };
    let drained = until(&format!("{name} to drain"), DRAIN_TIMEOUT, async || {
        cordon(true).await?;
        let obstacle = drain::evict(api, drain::pods_on(api, name).await?).await;
        obstacle.map_or(Ok(()), |it| bail!("{it}"))
    })
    .await;
    if drained.is_err() && !was_cordoned {
        cordon(false).await?;
    }
    drained
}

/// While a member is down the new list is an emergency, and would take any waiting change with it.
async fn check_settled(api: &Kubernetes, leaving: &str) -> Result<()> {
    let fleet = Fleet::read(api).await?;
    let waiting = (fleet.nodes.iter())
        .find(|it| it.is_control_plane() && it.name != leaving && it.change == Position::Waiting);
    ensure!(
        waiting.is_none(),
        Problems::one(
            "a config change waits for a control-plane node that is down, and this removal would let it \
                       pass untried; first take that change out of the cluster file, and apply the file"
        )
    );
    Ok(())
}

async fn drop_member(cluster: &Cluster, member: &MemberName) -> Result<()> {
    let (stored, state, key) = (
        cluster.layers().await?,
        cluster.state().await?,
        &cluster.keys.signing,
    );
    if !state.members.contains(member) {
        return Ok(());
    }
    let members = Vec::from_iter(state.members.iter().filter(|it| *it != member));
    let old = &stored[&Layer::Members];
    let mut body = definition::edited(
        &Layer::Members,
        old,
        &json!({"controlPlane": {"members": members}}),
    )?;
    if state.lacks_a_member() {
        body = revision::as_emergency(&body);
    }
    let next = [(
        Layer::Members,
        signing::layer(key, &Layer::Members, &body, Some(old))?,
    )];
    cluster.publish(&stored, &next.into()).await
}

async fn drop_seed(cluster: &Cluster, address: &str) -> Result<()> {
    let stored = cluster.layers().await?;
    let (mut next, mut seeds) = (
        stored.clone(),
        definition::merged(&stored, &[Layer::Base])?.discovery.seeds,
    );
    seeds.retain(|seed| seed.host != address);
    if !seeds.is_empty() {
        composition::edit(
            &mut next,
            Layer::Base,
            &json!({"discovery": {"seeds": seeds}}),
            &cluster.keys.signing,
        )?;
    }
    cluster.publish(&stored, &next).await
}

#[test]
fn a_member_leaves_only_if_a_majority_of_the_others_is_healthy() {
    // The first of a, b, c and so on leaves. A capital letter is a member that is down.
    let may_leave = |letters: &str| {
        let voter = |it: char| Voter {
            name: it.to_lowercase().to_string(),
            healthy: it.is_lowercase(),
        };
        check_quorum(&Vec::from_iter(letters.chars().map(voter)), "a").is_ok()
    };
    for letters in ["ab", "abc", "Abc", "abcD", "bc"] {
        assert!(may_leave(letters), "{letters}");
    }
    for letters in ["a", "abC", "abcDE"] {
        assert!(!may_leave(letters), "{letters}");
    }
}
