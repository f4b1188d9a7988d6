//! `cluster plan` and `cluster apply`.
//!
//! `apply` looks, plans and acts until nothing is left. So an interrupted run is only one more state
//! to start from.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::json;

use super::binary::Binaries;
use super::cluster::{self, Cluster, Found};
use super::composition::{self, ConfigChange, Locker};
use super::definition::Definition;
use super::keys::ClusterKeys;
use super::plan::{self, Action, ClusterState, Step};
use super::progress;
use super::records::Record;
use super::remote::{Remote, Request};
use super::removal::{self, Absence};
use super::survey::Survey;
use super::waiting::{BRIEFLY, all_side_by_side, until};
use crate::clients::cluster_config::Layers;
use crate::clients::daemon::joining::{Role, Texts};
use crate::cluster::joining::tokens;
use crate::config::Problems;
use crate::config::cluster_file::{Host, HostRole};
use crate::config::control_plane::MemberName;
use crate::config::discovery::HostPort;
use crate::config::layer::Layer;
use crate::delivery::first_node::ClusterFiles;
use crate::setup::keys::Directory;

/// Installing, bootstrapping, joining, removing and joining again each take one.
const MOST_ROUNDS: usize = 8;
/// For checking a config while no host has a nodeboot that can tell its address.
const UNKNOWN_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

/// The operator's side: the file, and the means to act on it.
pub struct Workstation {
    pub definition: Definition,
    pub secrets: Directory,
    pub remote: Remote,
}

/// This is also the JSON of `cluster plan`.
#[derive(Clone, Serialize)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// `None` for a new cluster, and if the config stays as it is.
    pub config: Option<ConfigChange>,
    /// Each host with the cause.
    pub unreachable: std::collections::BTreeMap<String, String>,
    /// The Nodes that no cluster file has brought in.
    pub unmanaged: Vec<String>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.config.is_none()
    }
}

/// One look at the hosts and the cluster, and what follows from it.
pub struct Round<'a> {
    pub plan: Plan,
    survey: Survey,
    found: Found<'a>,
    state: ClusterState,
    stored: Layers,
    next: Layers,
}

/// Changes nothing.
pub async fn look<'a>(
    station: &'a Workstation,
    binaries: &Binaries,
    locker: &Locker,
) -> Result<Round<'a>> {
    let Workstation {
        definition,
        secrets,
        remote,
    } = station;
    let file = &definition.file;
    let survey = Survey::take(&file.hosts, remote).await?;
    let found = cluster::find(file, &survey, secrets, remote).await?;
    let (state, steps) = match &found {
        Found::Running(cluster) => {
            plan::check_hosts(file, &survey, Some(&cluster.keys.pin))?;
            let state = cluster.state().await?;
            let steps = plan::for_cluster(file, &survey, &state);
            (state, steps)
        }
        Found::Nothing { first, keys } => {
            let has_begun = survey.node(first).is_some();
            plan::check_hosts(file, &survey, has_begun.then_some(&keys.pin))?;
            (
                ClusterState::default(),
                plan::for_new_cluster(file, &survey, first),
            )
        }
    };
    for step in steps.iter().filter(|it| it.action.is_arrival()) {
        binaries.for_host(&step.host, &survey.probes[&step.host])?;
    }
    let (mut stored, mut config) = (Layers::new(), None);
    let next = match &found {
        Found::Running(cluster) => {
            stored = cluster.layers().await?;
            let machines = (&plan::seeds(file, &survey, &state), &survey.arches()[..]);
            let next = composition::compose(
                definition,
                (&stored, &cluster.keys.signing),
                machines,
                locker,
            )
            .await?;
            config = Some(composition::compare(definition, &stored, &next)?)
                .filter(|it| !it.layers.is_empty());
            next
        }
        Found::Nothing { first, keys } => {
            let mut base = Layers::new();
            for (layer, body) in
                definition.base_layers(survey.address(first).unwrap_or(UNKNOWN_ADDRESS))?
            {
                composition::put(&mut base, layer, &body, &keys.signing)?;
            }
            first_layers(definition, (&base, keys), (first, &survey), locker).await?
        }
    };
    let is_managed =
        |name: &str| file.host(name).is_some() || state.records.keys().any(|it| **it == *name);
    let plan = Plan {
        unmanaged: state
            .nodes
            .keys()
            .filter(|name| !is_managed(name))
            .cloned()
            .collect(),
        unreachable: survey
            .unreachable
            .iter()
            .map(|(name, cause)| (name.to_string(), cause.clone()))
            .collect(),
        steps,
        config,
    };
    Ok(Round {
        plan,
        survey,
        found,
        state,
        stored,
        next,
    })
}

/// The layers of a cluster whose only member is `first`.
pub(super) async fn first_layers(
    definition: &Definition,
    (stored, keys): (&Layers, &ClusterKeys),
    (first, survey): (&Host, &Survey),
    locker: &Locker,
) -> Result<Layers> {
    let mut stored = stored.clone();
    let member = MemberName::of_node(&first.name).map_err(Problems::one)?;
    composition::edit(
        &mut stored,
        Layer::Members,
        &json!({"controlPlane": {"members": [member]}}),
        &keys.signing,
    )?;
    let mut seeds = plan::seeds(&definition.file, survey, &ClusterState::default());
    if seeds.is_empty() {
        seeds.insert(UNKNOWN_ADDRESS);
    }
    composition::compose(
        definition,
        (&stored, &keys.signing),
        (&seeds, &survey.arches()),
        locker,
    )
    .await
}

/// Gives each of `hosts` the binary for its machine, unless it has it. Says whether any lacked it.
pub(super) async fn install(
    hosts: &[&Host],
    survey: &Survey,
    binaries: &Binaries,
    remote: &Remote,
) -> Result<bool> {
    let mut jobs = Vec::new();
    for host in hosts {
        let probe = &survey.probes[&host.name];
        let binary = binaries.for_host(&host.name, probe)?;
        if probe.binary != Some(binary.sha256) {
            let install = async move |_: &_| remote.install(&host.ssh, binary).await;
            jobs.push(progress::show(&host.name, "installing nodeboot", install));
        } else if survey.address(host).is_none() {
            bail!(
                "{}: its nodeboot finds no address; give it one, or set `node.addresses` in its `config`",
                host.name
            );
        }
    }
    let any = !jobs.is_empty();
    all_side_by_side(jobs).await.map(|()| any)
}

/// How a run of `apply` has left the cluster.
pub struct Outcome {
    /// Whether every node has the config.
    pub is_rolled_out: bool,
    /// The last look, which found nothing to do.
    pub last: Plan,
}

/// Carries out `round`, and goes on until the cluster matches the file. It removes only the hosts
/// that `round` shows, since only those have been confirmed.
pub async fn apply<'a>(
    station: &'a Workstation,
    mut round: Round<'a>,
    binaries: &Binaries,
    locker: &Locker,
) -> Result<Outcome> {
    let confirmed = BTreeSet::from_iter(round.plan.steps.clone());
    for _ in 0..MOST_ROUNDS {
        let is_surprise =
            |step: &&Step| step.action.needs_confirmation() && !confirmed.contains(step);
        if let Some(Step { host, .. }) = round.plan.steps.iter().find(is_surprise) {
            bail!("{host} would now be removed, which was not planned; run this again");
        }
        if let Found::Running(cluster) = &round.found {
            cluster.keys.save(&station.secrets)?;
            record_hosts(station, cluster, &round).await?;
            cluster.refresh_kubeconfig(&station.secrets).await?;
            if round.plan.is_empty() {
                let is_rolled_out = cluster.roll_out(None).await?;
                return Ok(Outcome {
                    is_rolled_out,
                    last: round.plan,
                });
            }
        }
        let arriving = hosts(station, &round.plan, Action::is_arrival);
        if !install(&arriving, &round.survey, binaries, &station.remote).await? {
            act(station, round).await?;
        }
        round = look(station, binaries, locker).await?;
    }
    bail!("the cluster does not come to match the file; `nodeboot cluster plan` shows what is left")
}

fn hosts<'a>(
    station: &'a Workstation,
    plan: &Plan,
    is_wanted: impl Fn(Action) -> bool,
) -> Vec<&'a Host> {
    let steps = plan.steps.iter().filter(|step| is_wanted(step.action));
    Vec::from_iter(steps.filter_map(|step| station.definition.file.host(&step.host)))
}

/// Before a host joins, so that it is found even if its join fails and the file then drops it.
async fn record_hosts(station: &Workstation, cluster: &Cluster, round: &Round<'_>) -> Result<()> {
    let leaving = hosts(station, &round.plan, |it| {
        matches!(it, Action::Move | Action::FinishRemoval)
    });
    let mut changes = Vec::new();
    for host in &station.definition.file.hosts {
        let record = Record {
            ssh: host.ssh.clone(),
            role: host.role,
            leaving: false,
        };
        // A blank machine at a wrong destination must not cost a running node its record.
        let is_its_machine = round.survey.node(host).is_some()
            || round.survey.probes.contains_key(&host.name) && !round.state.is_alive(&host.name);
        let is_leaving = leaving.iter().any(|it| it.name == host.name);
        if is_its_machine && !is_leaving && round.state.records.get(&host.name) != Some(&record) {
            changes.push((&host.name, Some(record)));
        }
    }
    match changes.is_empty() {
        true => Ok(()),
        false => cluster.record(&changes).await,
    }
}

/// Does the first of the plan's steps after which the hosts must be looked at again.
async fn act(station: &Workstation, round: Round<'_>) -> Result<()> {
    let Round {
        plan,
        survey,
        found,
        state,
        stored,
        next,
    } = round;
    let remote = &station.remote;
    let cluster = match found {
        Found::Running(cluster) => *cluster,
        Found::Nothing { first, keys } => {
            let cluster = ClusterFiles {
                keys: keys.files.clone(),
                layers: Texts::of(next),
            };
            let request = Request::Start {
                name: first.name.clone(),
                cluster,
                snapshot: None,
            };
            let start =
                async |progress: &_| remote.ask::<()>(&first.ssh, &request, Some(progress)).await;
            return progress::show(&first.name, "starting the cluster", start).await;
        }
    };
    let named = |actions: &[Action]| {
        Vec::from_iter(
            plan.steps
                .iter()
                .filter(|it| actions.contains(&it.action))
                .map(|it| &it.host),
        )
    };
    let unfinished = named(&[Action::FinishRemoval]);
    if !unfinished.is_empty() {
        return removal::remove_all(station, cluster, &survey, &unfinished, Absence::Unexplained)
            .await;
    }
    let seed = contact(station, &survey, &state).context("no control-plane node has an address")?;
    let reconnect = async |host: &Host| {
        let send = async |progress: &_| {
            remote
                .ask::<()>(&host.ssh, &Request::Reconnect(seed), Some(progress))
                .await
        };
        progress::show(&host.name, "reconnecting", send).await?;
        let registered = async || {
            cluster
                .api
                .node(&host.name)
                .await?
                .context("it has no Node")
        };
        until(&format!("{} to register", host.name), BRIEFLY, registered)
            .await
            .map(drop)
    };
    all_side_by_side(
        hosts(station, &plan, |it| it == Action::Reconnect)
            .into_iter()
            .map(reconnect),
    )
    .await?;
    cluster.publish(&stored, &next).await?;

    let (replacing, joining) = (
        hosts(station, &plan, |it| it == Action::Replace),
        hosts(station, &plan, |it| it == Action::Join),
    );
    let replace = async |host: &Host| {
        if survey.node(host).is_none() {
            cluster.confirm_silence(&host.name).await?;
            cluster.delete_node(&host.name).await?;
        }
        // No rollout passes a missing control-plane node. A worker joins with the others.
        match host.role {
            HostRole::ControlPlane => join(&cluster, host, seed, remote).await,
            HostRole::Worker => Ok(()),
        }
    };
    all_side_by_side(replacing.iter().copied().map(replace)).await?;
    // New nodes get only a config that the running ones have not rejected.
    cluster.roll_out(None).await?;
    let workers = replacing.into_iter().filter(|it| !it.is_control_plane());
    let arriving = Vec::from_iter(joining.into_iter().chain(workers));
    if !arriving.is_empty() {
        return all_side_by_side(
            arriving
                .into_iter()
                .map(|host| join(&cluster, host, seed, remote)),
        )
        .await;
    }
    removal::remove_all(
        station,
        cluster,
        &survey,
        &named(&[Action::Remove, Action::Move]),
        Absence::Unexplained,
    )
    .await
}

/// A control-plane node through which others can join, by preference one that runs and stays.
fn contact(station: &Workstation, survey: &Survey, state: &ClusterState) -> Option<IpAddr> {
    let serving = station
        .definition
        .file
        .control_plane()
        .filter(|it| survey.serves(it) && state.is_alive(&it.name));
    let others = state.control_plane().filter(|(_, node)| node.is_alive);
    (serving.filter_map(|host| survey.address(host)))
        .chain(others.filter_map(|(_, node)| node.address))
        .next()
}

async fn join(cluster: &Cluster, host: &Host, through: IpAddr, remote: &Remote) -> Result<()> {
    let (role, api) = (
        if host.is_control_plane() {
            Role::ControlPlane
        } else {
            Role::Worker
        },
        &cluster.api,
    );
    progress::show(&host.name, "joining", async |progress| {
        let port = cluster.config().await?.discovery.port;
        let description = format!("From nodeboot cluster apply, for {}", host.name);
        let create = async || {
            cluster
                .keys
                .ca
                .create_token(api, role, TOKEN_LIFETIME, &description)
                .await
        };
        let token = until("a token", BRIEFLY, create).await?;
        let request = Request::Join {
            name: host.name.clone(),
            role: host.role,
            pool: host.pool().cloned(),
            address: HostPort {
                host: through.to_string(),
                port: Some(port),
            },
            token: token.expose(),
        };
        let joined = remote.ask(&host.ssh, &request, Some(progress)).await;
        // It would expire anyway.
        _ = tokens::delete(api, role, &token.token.id).await;
        joined
    })
    .await
}
