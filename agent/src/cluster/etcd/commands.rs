//! What the `etcd` commands do, apart from restoring.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use tokio::io::AsyncWrite;

use super::member::{ClusterView, EtcdMember, Server};
use super::membership::{Entry, Reason, advise, keeps_quorum_without};
use crate::net::Deadline;
use crate::stored::snapshot_name::{Kind, Snapshot};

#[derive(Serialize)]
pub struct Overview {
    pub quorum: bool,
    pub epoch: Option<u64>,
    /// etcd's own ID of the cluster, in hex.
    pub cluster: Option<String>,
    pub members: Vec<MemberSummary>,
    /// What the members wait for, what is wrong, and what to do.
    pub notes: Vec<String>,
    /// Those of the notes that `doctor` fails for.
    #[serde(skip)]
    pub errors: BTreeSet<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberSummary {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// etcd's own ID of the member, in hex.
    pub id: Option<String>,
    pub role: Role,
    pub healthy: bool,
    /// `None` if its daemon did not answer.
    pub has_data: Option<bool>,
    pub revision: Option<i64>,
    pub database_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Leader,
    Follower,
    Learner,
    /// Not in etcd's member list.
    Outside,
    /// Without quorum there is no list to go by.
    Unknown,
}

pub async fn overview(member: &EtcdMember) -> Result<Overview> {
    let view = member.observe().await?;
    let seen = &view.seen;
    let list = view.quorum().map(|(list, _)| list);
    let listed = list.into_iter().flatten().map(|entry| &entry.member);
    let names: BTreeSet<_> = listed
        .chain(&seen.own.named)
        .chain(seen.reports().map(|report| &report.member))
        .collect();
    let addresses = member.discovery.addresses.borrow().clone();
    let summary = |name: &String| {
        let entry = list.into_iter().flatten().find(|it| it.member == *name);
        let joined_id = || (seen.reports_of(name)).find_map(|it| Some(it.joined_as()?.member));
        let id = entry.map(|entry| entry.id).or_else(joined_id);
        let server = id.and_then(|id| view.server(id));
        MemberSummary {
            name: name.clone(),
            addresses: addresses.get(name).cloned().unwrap_or_default(),
            id: id.map(|id| format!("{id:x}")),
            role: match entry {
                Some(entry) if entry.learner => Role::Learner,
                Some(_) if server.is_some_and(|server| server.probe.leads) => Role::Leader,
                Some(_) => Role::Follower,
                None if list.is_some() => Role::Outside,
                None => Role::Unknown,
            },
            healthy: server.is_some_and(|server| server.probe.list.is_some()),
            has_data: seen.reports_of(name).map(|report| report.has_data).max(),
            revision: server.map(|server| server.status.header.revision),
            database_bytes: server.map(|server| server.status.db_size),
        }
    };
    let mut notes =
        BTreeSet::from_iter(view.statuses.iter().flat_map(|status| status.notes.clone()));
    // A copy of a member's disk announces itself to nobody, and so is not asked.
    if let Some(fault) = &seen.own.fault {
        notes.insert(fault.clone());
    } else if (view.statuses.iter()).all(|it| it.instance != member.discovery.instance) {
        notes.insert("this node's daemon does not answer; see `systemctl status nodeboot`".into());
    }
    // A daemon reports only its first obstacle, which before a restore is another.
    notes.extend(seen.duplicate_name().map(|reason| reason.to_string()));
    // The daemons' note would only tell the operator to run this command.
    let had_none = notes.remove(&Reason::NoQuorum.to_string());
    if had_none || list.is_none() && seen.current_cluster().is_some() {
        notes.insert(match list {
            Some(_) => "a member reaches no quorum".into(),
            None => "etcd has no quorum, and nothing is changed without it".into(),
        });
    }
    let advice = advise(seen, &member.known_members()).map(|advice| advice.to_string());
    Ok(Overview {
        quorum: list.is_some(),
        epoch: view.epoch(),
        cluster: seen.current_cluster().map(|id| format!("{id:x}")),
        members: names.into_iter().map(summary).collect(),
        errors: (view.statuses.iter().flat_map(|status| &status.errors))
            .chain(&seen.own.fault)
            .cloned()
            .collect(),
        notes: notes.into_iter().chain(advice).collect(),
    })
}

/// Takes a snapshot from a member that is part of the quorum.
pub async fn snapshot(member: &EtcdMember) -> Result<Snapshot> {
    snapshot_of_kind(member, Kind::Manual).await
}

/// Writes one to `out`, and none to the store.
pub async fn send_snapshot(member: &EtcdMember, out: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
    let view = member.observe().await?;
    let (_, healthy) = view.quorum().context(Reason::NoQuorum)?;
    let limit = member.config.snapshots.timeout.0;
    newest(&healthy)?
        .client
        .with_timeout(limit)
        .snapshot(out)
        .await
}

/// Takes one that is kept apart from the scheduled ones.
pub async fn snapshot_before_change(member: &EtcdMember) -> Result<Snapshot> {
    snapshot_of_kind(member, Kind::BeforeChange).await
}

async fn snapshot_of_kind(member: &EtcdMember, kind: Kind) -> Result<Snapshot> {
    let view = member.observe().await?;
    let ((_, healthy), epoch) = (view.quorum().zip(view.epoch())).context(Reason::NoQuorum)?;
    let _lock = member.disk.lock().await?;
    let taken = member.snapshot(newest(&healthy)?, epoch, kind).await?;
    Ok(taken.snapshot)
}

fn newest<'a>(servers: &[&'a Server]) -> Result<&'a Server> {
    let newest = servers.iter().max_by_key(|it| it.status.header.revision);
    newest.copied().context(Reason::NoQuorum)
}

/// Removes a member after a snapshot. Returns `false` if there is no such member.
pub async fn remove(member: &EtcdMember, name: &str, deadline: Deadline) -> Result<bool> {
    let view = member.observe().await?;
    let (list, healthy) = view.quorum().context(Reason::NoQuorum)?;
    let Some(entry) = list.iter().find(|entry| entry.member == name) else {
        return Ok(false);
    };
    check_removable(&view, list, entry)?;
    let mut others = view.seen.reports().filter(|report| report.member != name);
    if (healthy.iter()).any(|server| server.probe.identity.member == entry.id)
        && let Some(report) = others.find(|report| report.named.contains(name))
    {
        bail!(
            "{name} is healthy and would join again; first take it out of controlPlane.members on {}",
            report.member
        );
    }
    snapshot_before_change(member)
        .await
        .context("a member is removed only after a snapshot")?;

    // By ID, so that a retry cannot hit a successor of the same name.
    loop {
        let error = match remove_once(member, entry.id).await {
            Ok(()) => return Ok(true),
            Err(error) => error,
        };
        log::info!("trying again: {error:#}");
        let delay = tokio::time::sleep(Duration::from_secs(1));
        if deadline.bound("", delay).await.is_err() {
            return Err(error.context(format!("cannot remove {name}")));
        }
    }
}

async fn remove_once(member: &EtcdMember, id: u64) -> Result<()> {
    let view = member.observe().await?;
    let (list, healthy) = view.quorum().context(Reason::NoQuorum)?;
    let Some(entry) = list.iter().find(|entry| entry.id == id) else {
        return Ok(());
    };
    check_removable(&view, list, entry)?;
    let mut staying = healthy;
    staying.retain(|server| server.probe.identity.member != id);
    let successor = newest(&staying)?;
    if let Some(leader) = view.server(id).filter(|server| server.probe.leads) {
        // Otherwise writes would stall for an election.
        let target = successor.probe.identity.member;
        leader.client.move_leader(target).await?;
    }
    successor.client.remove(id).await
}

fn check_removable(view: &ClusterView, list: &[Entry], entry: &Entry) -> Result<()> {
    let cluster = view.seen.current_cluster().context(Reason::NoQuorum)?;
    ensure!(
        keeps_quorum_without(&view.seen, cluster, list, entry),
        Reason::QuorumAtRisk(entry.member.clone())
    );
    Ok(())
}
