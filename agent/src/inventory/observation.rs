//! `cluster plan`: one look at the hosts and the cluster, and what follows from it.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::binary::Binaries;
use super::cluster::{self, Cluster, Found};
use super::composition::{self, ConfigChange, Locking};
use super::definition::Definition;
use super::host_states::HostStates;
use super::keys::ClusterKeys;
use super::plan::{self, ClusterState, Step};
use super::remote::Remote;
use crate::clients::cluster_config::Layers;
use crate::config::Problems;
use crate::config::cluster_file::{ClusterFile, Destination, Host};
use crate::config::control_plane::MemberName;
use crate::config::layer::Layer;
use crate::setup::keys::Directory;
use crate::types::DnsName;

/// For checking a config while no host has a nodeboot that can tell its address.
const UNKNOWN_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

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
    /// The hosts that do not run on the config that is published now.
    pub behind: Vec<String>,
    /// Each host with the cause.
    pub unreachable: BTreeMap<String, String>,
    /// The Nodes that no cluster file has brought in.
    pub unmanaged: Vec<String>,
    /// For each host that has a step: where the cluster knows it, and then where the file has it.
    pub destinations: BTreeMap<DnsName, Vec<Destination>>,
}

impl Plan {
    pub fn is_done(&self) -> bool {
        self.steps.is_empty() && self.config.is_none() && self.behind.is_empty()
    }
}

pub struct Observation<'a> {
    pub plan: Plan,
    pub(super) seen: HostStates,
    pub(super) found: Found<'a>,
    pub(super) state: ClusterState,
    /// The cluster's layers as they are, and as they are to be.
    pub(super) stored: Layers,
    pub(super) wanted: Layers,
}

/// Changes nothing.
pub async fn observe<'a>(
    station: &'a Workstation,
    binaries: &Binaries,
    locking: &Locking,
) -> Result<Observation<'a>> {
    let Workstation {
        definition,
        secrets,
        remote,
    } = station;
    let file = &definition.file;
    let seen = HostStates::ask(&file.hosts, remote).await?;
    let found = cluster::find(file, &seen, secrets, remote).await?;
    let (state, steps) = match &found {
        Found::Running(cluster) => {
            plan::check_hosts(file, &seen, Some(&cluster.keys.pins))?;
            let state = cluster.state().await?;
            let steps = plan::for_cluster(file, &seen, &state);
            plan::check_steps(file, &seen, &state, &steps)?;
            (state, steps)
        }
        Found::Nothing { first, keys } => {
            let has_begun = seen.node(first).is_some();
            plan::check_hosts(file, &seen, has_begun.then_some(&keys.pins))?;
            (
                ClusterState::default(),
                plan::for_new_cluster(file, &seen, first),
            )
        }
    };
    for step in steps.iter().filter(|it| it.action.is_arrival()) {
        binaries.for_host(&step.host, &seen.probes[&step.host])?;
    }
    let (mut stored, mut config, mut behind) = (Layers::new(), None, Vec::new());
    let wanted = match &found {
        Found::Running(cluster) => {
            stored = cluster.layers().await?;
            behind = hosts_behind(file, cluster).await?;
            let machines = (&plan::seeds(file, &seen, &state), &seen.arches()[..]);
            let wanted = composition::compose(
                definition,
                (&stored, &cluster.keys.signing),
                machines,
                locking,
            )
            .await?;
            config = Some(composition::compare(definition, &stored, &wanted)?)
                .filter(|it| !it.layers.is_empty());
            wanted
        }
        Found::Nothing { first, keys } => {
            let mut base = Layers::new();
            for (layer, body) in
                definition.base_layers(seen.address(first).unwrap_or(UNKNOWN_ADDRESS))?
            {
                composition::put(&mut base, layer, &body, &keys.signing)?;
            }
            first_layers(definition, (&base, keys), (first, &seen), locking).await?
        }
    };
    let is_managed =
        |name: &str| file.host(name).is_some() || state.records.keys().any(|it| **it == *name);
    let destinations = |Step { host, .. }: &Step| {
        let (recorded, listed) = (
            state.records.get(host).map(|it| &it.ssh),
            file.host(host).map(|it| &it.ssh),
        );
        let mut all = Vec::from_iter(recorded.into_iter().chain(listed).cloned());
        all.dedup();
        (host.clone(), all)
    };
    let plan = Plan {
        destinations: steps.iter().map(destinations).collect(),
        unmanaged: state
            .nodes
            .keys()
            .filter(|name| !is_managed(name))
            .cloned()
            .collect(),
        unreachable: seen
            .unreachable
            .iter()
            .map(|(name, cause)| (name.to_string(), cause.clone()))
            .collect(),
        steps,
        config,
        behind,
    };
    Ok(Observation {
        plan,
        seen,
        found,
        state,
        stored,
        wanted,
    })
}

/// The layers of a cluster whose only member is `first`.
pub(super) async fn first_layers(
    definition: &Definition,
    (stored, keys): (&Layers, &ClusterKeys),
    (first, seen): (&Host, &HostStates),
    locking: &Locking,
) -> Result<Layers> {
    let mut stored = stored.clone();
    let member = MemberName::of_node(&first.name).map_err(Problems::one)?;
    composition::edit(
        &mut stored,
        Layer::Members,
        &json!({"controlPlane": {"members": [member]}}),
        &keys.signing,
    )?;
    let mut seeds = plan::seeds(&definition.file, seen, &ClusterState::default());
    if seeds.is_empty() {
        seeds.insert(UNKNOWN_ADDRESS);
    }
    composition::compose(
        definition,
        (&stored, &keys.signing),
        (&seeds, &seen.arches()),
        locking,
    )
    .await
}

pub(super) async fn hosts_behind(file: &ClusterFile, cluster: &Cluster) -> Result<Vec<String>> {
    let names = cluster.behind().await?.into_iter().map(|node| node.name);
    Ok(names.filter(|name| file.host(name).is_some()).collect())
}
