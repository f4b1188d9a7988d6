//! Taking a host out of its cluster. Each step can be repeated, and the record of the host goes last.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::cluster::{self, Cluster, Found};
use super::host_states::HostStates;
use super::observation::Workstation;
use super::plan::ClusterState;
use super::records::Record;
use super::remote::{Remote, Request, Usage, Voter};
use super::removal_layers::{check_no_other_change, drop_member, forget_in_config};
use super::waiting::{STEP_TIMEOUT, until};
use super::{observation, progress};
use crate::clients::kubernetes::{Kubernetes, node_path};
use crate::cluster::rollout::drain;
use crate::config::Problems;
use crate::config::cluster_file::{Destination, HostRole};
use crate::config::control_plane::MemberName;
use crate::types::DnsName;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// The other members each take the new list of members first.
const ETCD_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// What it means if a host's machine does not answer.
#[derive(Clone, Copy, PartialEq)]
pub enum Absence {
    Unexplained,
    /// The operator has given its node another machine, so it may be gone.
    Expected,
    /// The operator has said that it is gone for good.
    Lost,
}

/// `cluster remove`. Returns the hosts that lack the config which results.
pub async fn remove(
    station: &Workstation,
    name: &DnsName,
    absence: Absence,
    confirm: impl FnOnce() -> Result<()>,
) -> Result<Vec<String>> {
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
    let seen = HostStates::ask(asked, remote).await?;
    let Found::Running(cluster) = cluster::find(file, &seen, secrets, remote).await? else {
        bail!(Problems::one("the cluster does not exist"));
    };
    let Record { role, ssh, .. } = record_of(station, &cluster.state().await?, name)?;
    if file.host(name).is_none_or(|host| host.ssh != ssh) {
        log::info!("the cluster knows {name} as {ssh}");
        confirm()?;
    }
    let cluster = remove_one(station, *cluster, &seen, name, absence).await?;
    if role == HostRole::Worker {
        return Ok(Vec::new());
    }
    cluster.roll_out().await.with_context(|| {
        format!("{name} has been removed, but the others have not all forgotten it")
    })?;
    observation::hosts_behind(file, &cluster).await
}

fn record_of(
    station: &Workstation,
    state: &ClusterState,
    name: &DnsName,
) -> Result<Record, Problems> {
    let listed = (station.definition.file.host(name)).map(|host| {
        let is_member = state.is_member(name);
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
pub(super) async fn remove_one(
    station: &Workstation,
    mut cluster: Cluster,
    seen: &HostStates,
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
    // Another host may have taken its member over, under a name with another domain.
    let has_passed_on = |member: &MemberName| {
        file.control_plane().any(|it| {
            it.name != *name
                && seen
                    .node(it)
                    .is_some_and(|node| node.member.as_ref() == Some(member))
        })
    };
    let member = MemberName::of_node(name)
        .ok()
        .filter(|it| record.role == HostRole::ControlPlane && !has_passed_on(it));
    let mut etcd = None;
    if member.is_some() {
        let staying = file
            .control_plane()
            .find(|it| it.name != *name && seen.serves(it) && state.is_alive(&it.name));
        let staying = staying.ok_or_else(|| Problems::one(format!(
            "{name} cannot be removed while no other control-plane host of the file runs and answers; add one first"
        )))?;
        cluster = Cluster::connect(cluster.keys, (file, seen), secrets, Some(name), remote).await?;
        etcd = cluster.config().await?.runs_etcd().then_some(&staying.ssh);
    }
    progress::show(name, "removing", async |progress| {
        if let Some((through, member)) = etcd.zip(member.as_ref()) {
            let voters: Vec<Voter> = remote.ask(through, &Request::Voters, None).await?;
            check_quorum(&voters, member)?;
        }
        if member.is_some() && !record.leaving {
            check_no_other_change(&cluster, name).await?;
        }
        let is_there = is_still_the_node(&cluster, name, &record.ssh, absence, remote).await?;
        let is_known = state.nodes.contains_key(&**name) || state.records.contains_key(name) || state.is_member(name);
        ensure!(
            is_there || is_known,
            Problems::one(format!("the cluster has no node {name}, and {} is not that node; `nodeboot cluster plan` says what it is", record.ssh))
        );
        let set_leaving = async |leaving| {
            cluster
                .record(&[(
                    name,
                    Some(Record {
                        leaving,
                        ..record.clone()
                    }),
                )])
                .await
        };
        set_leaving(true).await?;
        if is_there
            && state.is_alive(name)
            && let Err(cause) = drain_node(&cluster.api, name, record.leaving).await
        {
            let has_left_etcd = member.is_some() && !state.is_member(name);
            return set_leaving(has_left_etcd).await.and(Err(cause));
        }
        if let Some(member) = &member {
            let dropped = async || drop_member(&cluster, name, member).await;
            until("the other control-plane nodes", ETCD_TIMEOUT, dropped).await?;
            if let Some(through) = etcd {
                let request = Request::RemoveMember(member.to_string());
                until("etcd", STEP_TIMEOUT, async || {
                    remote.ask::<()>(through, &request, None).await
                })
                .await?;
            }
            cluster.refresh_kubeconfig(secrets).await?;
        }
        if is_there {
            let request = Request::Reset {
                name: name.clone(),
                pins: cluster.keys.pins.clone(),
            };
            remote
                .ask::<()>(&record.ssh, &request, Some(progress))
                .await?;
        }
        let address = state.nodes.get(&**name).and_then(|it| it.address);
        forget_in_config(&cluster, name, address.filter(|_| member.is_some())).await?;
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
        Ok(Usage::Node(node)) if node.is(name, &cluster.keys.pins) => {
            ensure!(
                absence != Absence::Lost,
                Problems::one(format!(
                    "{name} answers at {ssh}, so it is not lost; to remove it all the same, leave out --lost"
                ))
            );
            node.check_member(name).map_err(Problems::one)?;
            return Ok(true);
        }
        Ok(Usage::Unusable(cause)) if absence == Absence::Unexplained => bail!(
            "{cause}; or leave the machine as it is, with `nodeboot cluster remove {name} --lost`"
        ),
        Err(cause) if absence == Absence::Unexplained => {
            bail!(
                "{cause:#}. If the machine is gone for good, run `nodeboot cluster remove {name} --lost`"
            )
        }
        _ => {}
    }
    cluster.confirm_silence(name).await.map(|()| false)
}

/// A node that cannot be drained is left as it was, but for the pods that have gone.
/// `is_resumed` says that a cordon is that of an earlier run.
async fn drain_node(api: &Kubernetes, name: &str, is_resumed: bool) -> Result<()> {
    let pods = until("the node's pods", STEP_TIMEOUT, async || {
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
    if drained.is_err() && (is_resumed || !was_cordoned) {
        cordon(false).await?;
    }
    drained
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
