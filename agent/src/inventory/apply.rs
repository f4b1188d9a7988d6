//! `cluster apply`: observing, deciding and acting until nothing is left. So an interrupted run is
//! only one more state to start from.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, bail};

use super::arrival;
use super::binary::Binaries;
use super::cluster::{Cluster, Found};
use super::composition::Locking;
use super::host_states::HostStates;
use super::observation::{self, Observation, Plan, Workstation};
use super::plan::{self, Action, ClusterState, Next, Step};
use super::records::Record;
use super::removal::{self, Absence};
use super::waiting::all_side_by_side;
use crate::config::cluster_file::{ClusterFile, Host};

/// How often the same thing may be done in a row before it counts as having no effect.
const MOST_REPEATS: usize = 3;

/// Carries out what `first` has found, and removes only the hosts that it shows, since only those
/// have been confirmed. Returns what is left to do.
pub async fn apply<'a>(
    station: &'a Workstation,
    first: Observation<'a>,
    binaries: &Binaries,
    locking: &Locking,
) -> Result<Plan> {
    let (file, remote) = (&station.definition.file, &station.remote);
    let (confirmed, mut now, mut done) = (
        BTreeSet::from_iter(first.plan.steps.clone()),
        first,
        Vec::new(),
    );
    loop {
        let Observation {
            mut plan,
            seen,
            found,
            state,
            stored,
            wanted,
        } = now;
        let is_surprise =
            |step: &&Step| step.action.needs_confirmation() && !confirmed.contains(step);
        if let Some(Step { host, .. }) = plan.steps.iter().find(is_surprise) {
            bail!("{host} would now be removed, which was not planned; run this again");
        }
        let next = plan::next(&plan.steps, &state, plan.config.is_some());
        if done.iter().rev().take_while(|it| **it == next).count() >= MOST_REPEATS {
            bail!(
                "the cluster does not come to match the file; `nodeboot cluster plan` shows what is left"
            );
        }
        done.push(next.clone());

        let arriving = plan.steps.iter().filter(|it| it.action.is_arrival());
        // A new binary tells its host's address, which the config needs.
        if !arrival::install(&hosts(file, arriving), &seen, binaries, remote).await? {
            match found {
                Found::Nothing { first, keys } => {
                    arrival::bootstrap(first, &keys, wanted, remote).await?
                }
                Found::Running(cluster) => {
                    cluster.keys.save(&station.secrets)?;
                    cluster.refresh_kubeconfig(&station.secrets).await?;
                    record_hosts(file, &cluster, &seen, &state).await?;
                    match next {
                        Next::Publish => cluster.publish(&stored, &wanted).await?,
                        Next::Now(steps) => act(station, *cluster, &steps, (&seen, &state)).await?,
                        Next::AfterRollout(steps) => {
                            cluster.roll_out().await?;
                            // New nodes must not get ahead of the control plane.
                            if steps.is_empty()
                                || cluster
                                    .behind()
                                    .await?
                                    .iter()
                                    .any(|it| it.is_control_plane())
                            {
                                plan.behind = observation::hosts_behind(file, &cluster).await?;
                                return Ok(plan);
                            }
                            act(station, *cluster, &steps, (&seen, &state)).await?;
                        }
                    }
                }
            }
        }
        now = observation::observe(station, binaries, locking).await?;
    }
}

fn hosts<'a, 'b>(
    file: &'a ClusterFile,
    steps: impl IntoIterator<Item = &'b Step>,
) -> Vec<&'a Host> {
    Vec::from_iter(steps.into_iter().filter_map(|step| file.host(&step.host)))
}

/// Before a host joins, so that it is found even if its join fails and the file then drops it.
async fn record_hosts(
    file: &ClusterFile,
    cluster: &Cluster,
    seen: &HostStates,
    state: &ClusterState,
) -> Result<()> {
    let mut changes = Vec::new();
    for host in file
        .hosts
        .iter()
        .filter(|it| seen.probes.contains_key(&it.name))
    {
        let record = Record {
            ssh: host.ssh.clone(),
            role: host.role,
            leaving: false,
        };
        // A blank machine at another destination must not make the cluster forget the old one.
        let is_due = match state.records.get(&host.name) {
            Some(old) => !old.leaving && *old != record && seen.node(host).is_some(),
            None => seen.node(host).is_some() || !state.is_alive(&host.name),
        };
        changes.extend(is_due.then_some((&host.name, Some(record))));
    }
    match changes.is_empty() {
        true => Ok(()),
        false => cluster.record(&changes).await,
    }
}

/// `steps` have one action.
async fn act(
    station: &Workstation,
    mut cluster: Cluster,
    steps: &[Step],
    (seen, state): (&HostStates, &ClusterState),
) -> Result<()> {
    let (file, remote, action) = (&station.definition.file, &station.remote, steps[0].action);
    if matches!(
        action,
        Action::Remove | Action::Move | Action::FinishRemoval
    ) {
        let absence = if action == Action::Move {
            Absence::Expected
        } else {
            Absence::Unexplained
        };
        for step in steps {
            cluster = removal::remove_one(station, cluster, seen, &step.host, absence).await?;
        }
        return Ok(());
    }
    let (hosts, cluster) = (hosts(file, steps), &cluster);
    let through = contact(file, seen, state).context("no control-plane node runs")?;
    // It would be a member that no rollout gets past.
    if hosts
        .iter()
        .any(|it| it.is_control_plane() && action == Action::Join && !state.is_member(&it.name))
    {
        cluster.wait_for_members().await?;
    }
    let arrive = async |host: &Host| match action {
        Action::Reconnect => arrival::reconnect(cluster, host, through, remote).await,
        Action::Replace => {
            cluster.confirm_silence(&host.name).await?;
            cluster.delete_node(&host.name).await?;
            // A worker joins later, like a new one.
            match host.is_control_plane() {
                true => arrival::join(cluster, host, through, remote).await,
                false => Ok(()),
            }
        }
        _ => arrival::join(cluster, host, through, remote).await,
    };
    all_side_by_side(hosts.into_iter().map(arrive)).await
}

/// A control-plane node through which others can join, by preference one that runs and stays.
fn contact(file: &ClusterFile, seen: &HostStates, state: &ClusterState) -> Option<IpAddr> {
    let serving = file
        .control_plane()
        .filter(|it| seen.serves(it) && state.is_alive(&it.name));
    let others = state.control_plane().filter(|(_, node)| node.is_alive);
    (serving.filter_map(|host| seen.address(host)))
        .chain(others.filter_map(|(_, node)| node.address))
        .next()
}
