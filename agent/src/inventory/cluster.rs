//! A running cluster, as the operator's machine finds it and talks to it.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use reqwest::StatusCode;
use url::Url;

use super::api::Api;
use super::definition;
use super::host_states::HostStates;
use super::keys::{self, ClusterKeys};
use super::plan::{ClusterState, NodeEntry};
use super::records::{self, Record};
use super::remote::{Arrival, Remote, Request};
use super::waiting::{STEP_TIMEOUT, until};
use crate::clients::cluster_config::{self, Layers};
use crate::clients::kubernetes::{NODES, Node, node_path, unless};
use crate::cluster::controllers::node_names;
use crate::cluster::rollout::summary::NodeSummary;
use crate::config::cluster_file::{ClusterFile, Host};
use crate::config::layer::Layer;
use crate::config::{NodeConfig, Problems};
use crate::delivery::first_node::ClusterFiles;
use crate::host::saved;
use crate::inspect::fleet::{Fleet, FleetNode};
use crate::inspect::publication::{End, Follower, Goal};
use crate::inspect::rollout_wait;
use crate::model::discovery::API_PORT;
use crate::net::Deadline;
use crate::node::layers;
use crate::setup::access::AdminAccess;
use crate::setup::keys::Directory;
use crate::setup::publish::several_layers;
use crate::source::revision::Revision;
use crate::source::store::Changed;
use crate::types::DnsName;

const API: &str = "the cluster's API";

pub struct Cluster {
    pub keys: ClusterKeys,
    pub api: Api,
}

pub enum Found<'a> {
    Running(Box<Cluster>),
    /// No cluster has run. The keys are new, unless the `first` host has begun with them.
    Nothing {
        first: &'a Host,
        keys: Box<ClusterKeys>,
    },
}

/// The keys and the layers that a control-plane host has.
pub async fn files_of(host: &Host, remote: &Remote) -> Result<(ClusterKeys, Layers)> {
    let files = async {
        let files: ClusterFiles = remote.ask(&host.ssh, &Request::Files, None).await?;
        anyhow::Ok((ClusterKeys::new(&files.keys)?, files.layers.into_layers()))
    };
    files
        .await
        .with_context(|| format!("cannot get the cluster's keys from {}", host.name))
}

/// Never takes a cluster that is lost or out of reach for one that is yet to be made.
pub async fn find<'a>(
    file: &'a ClusterFile,
    seen: &HostStates,
    dir: &Directory,
    remote: &Remote,
) -> Result<Found<'a>> {
    let serving = file.hosts.iter().find(|host| seen.serves(host));
    let at = |arrival| {
        file.control_plane()
            .find(|host| seen.node(host).is_some_and(|it| it.arrival == arrival))
    };
    let keys = match (ClusterKeys::read(dir)?, serving, at(Arrival::Bootstrapping)) {
        (_, None, Some(first)) => {
            let (keys, _) = files_of(first, remote).await?;
            keys.check_copy(dir)?;
            return Ok(Found::Nothing {
                first,
                keys: keys.into(),
            });
        }
        (Some(kept), Some(host), _)
            if seen
                .node(host)
                .is_some_and(|it| it.has_keys(&kept.pins, kept.step)) =>
        {
            kept
        }
        (_, Some(host), _) => files_of(host, remote).await?.0,
        (Some(kept), None, None) => kept,
        // A worker may be all that shows a cluster whose control plane is lost.
        (None, None, None) if !seen.unreachable.is_empty() => {
            bail!(
                "cannot tell whether the cluster exists:{}",
                seen.describe_unreachable()
            )
        }
        (None, None, None) => {
            let first = file
                .control_plane()
                .next()
                .context("no host is of the control plane")?;
            return Ok(Found::Nothing {
                first,
                keys: ClusterKeys::generate(dir)?.into(),
            });
        }
    };
    keys.check_copy(dir)?;
    match Cluster::connect(keys, (file, seen), dir, None, remote).await {
        Ok(cluster) => Ok(Found::Running(cluster.into())),
        Err(cause) if !seen.unreachable.is_empty() => {
            Err(anyhow!("{cause:#}{}", seen.describe_unreachable()))
        }
        Err(_) if serving.is_none() => bail!(Problems::one(format!(
            "{} has the keys of a cluster, and no control-plane host of the file is a working node of it. \
             Check their `ssh`. If their disks are lost, `nodeboot cluster restore` brings it back. To make a new, empty cluster, move that directory away",
            dir.0.display()
        ))),
        Err(cause) => Err(anyhow!(
            "{cause:#}; `nodeboot doctor` on a control-plane host says why"
        )),
    }
}

impl Cluster {
    /// It avoids the API server of a host that is `leaving`.
    pub async fn connect(
        keys: ClusterKeys,
        (file, seen): (&ClusterFile, &HostStates),
        dir: &Directory,
        leaving: Option<&DnsName>,
        remote: &Remote,
    ) -> Result<Self> {
        let hosts = Vec::from_iter(
            file.hosts
                .iter()
                .filter(|it| seen.serves(it) && Some(&it.name) != leaving),
        );
        let url = |address| format!("https://{}", SocketAddr::new(address, API_PORT));
        let mut servers = Vec::from_iter(hosts.iter().filter_map(|it| seen.address(it)).map(url));
        // Without SSH, a change of the config can still be published.
        if hosts.is_empty() {
            servers.extend(AdminAccess::of_file(&keys::kubeconfig(dir)).map(|(it, _)| it.server));
        }
        let servers = Vec::from_iter(servers.iter().filter_map(|it| Url::parse(it).ok()));
        let destinations = Vec::from_iter(hosts.iter().map(|it| it.ssh.clone()));
        let api = Api::connect(&keys.ca, &servers, &destinations, remote).await?;
        let cluster = Self { keys, api };
        cluster.layers().await.map(|_| cluster)
    }

    /// A layer that the key has not signed is an error until a daemon has put the right one back.
    pub async fn layers(&self) -> Result<Layers> {
        until(API, STEP_TIMEOUT, async || {
            let (layers, _) = cluster_config::list(&self.api).await?;
            let has_all = [Layer::Base, Layer::BaseControlPlane, Layer::Members]
                .iter()
                .all(|it| layers.contains_key(it));
            anyhow::ensure!(has_all, "the cluster holds no config");
            for (layer, text) in &layers {
                layers::verify(self.keys.signing.public(), layer, text)?;
            }
            Ok(layers)
        })
        .await
    }

    /// What control-plane nodes have in common.
    pub async fn config(&self) -> Result<NodeConfig> {
        Ok(definition::merged(
            &self.layers().await?,
            &Layer::OF_CONTROL_PLANE,
        )?)
    }

    pub async fn state(&self) -> Result<ClusterState> {
        let members = self
            .config()
            .await?
            .control_plane
            .unwrap_or_default()
            .members;
        until(API, STEP_TIMEOUT, async || {
            let (records, members) = (records::read(&self.api).await?, members.clone());
            let mut state = ClusterState {
                records,
                members,
                ..ClusterState::default()
            };
            let add = |node: Node| _ = state.nodes.insert(node.metadata.name.clone(), entry(&node));
            self.api.visit(&NODES, &[], add).await?;
            Ok(state)
        })
        .await
    }

    pub async fn record(&self, changes: &[(&DnsName, Option<Record>)]) -> Result<()> {
        until(API, STEP_TIMEOUT, async || {
            records::write(&self.api, changes).await
        })
        .await
    }

    /// Writes those of `next` that differ from `stored`.
    pub async fn publish(&self, stored: &Layers, next: &Layers) -> Result<()> {
        for (layer, text) in next
            .iter()
            .filter(|(layer, text)| stored.get(layer) != Some(text))
        {
            let (key, old) = (&self.keys.signing, stored.get(layer).map(String::as_str));
            let replace = async || several_layers::replace(&self.api, key, layer, old, text).await;
            until(API, STEP_TIMEOUT, replace).await.map_err(|cause| {
                match cause.is::<Changed>() {
                    true => anyhow!(
                        "somebody else has changed cluster:{layer} meanwhile; run this again"
                    ),
                    false => cause,
                }
            })?;
            log::info!("published cluster:{layer}");
        }
        Ok(())
    }

    async fn follower(&self) -> Result<Follower> {
        let revision = |(layer, text): (Layer, String)| (layer, Revision::of(text.as_bytes()).id);
        let revisions = self.layers().await?.into_iter().map(revision);
        Ok(Follower::new(Goal::Cluster(revisions.collect())))
    }

    /// The nodes that do not run on the published config now.
    pub async fn behind(&self) -> Result<Vec<FleetNode>> {
        let fleet = until(API, STEP_TIMEOUT, async || Fleet::read(&self.api).await).await?;
        let tally = self.follower().await?.observe(&fleet, Duration::ZERO);
        Ok(tally.left.into_iter().chain(tally.dead).cloned().collect())
    }

    /// Waits for as long as nodes go on taking the config, and fails if it is halted.
    pub async fn roll_out(&self) -> Result<()> {
        let follow = rollout_wait::follow(&self.api, self.follower().await?, Deadline::NEVER);
        let blocked = async {
            while self.wait_for_members().await.is_ok() {
                tokio::time::sleep(Duration::from_secs(30)).await;
            }
        };
        tokio::select! {
            end = follow => if let End::Failed(cause) = end {
                bail!("{cause}; correct the cluster file, and apply it again")
            },
            () = blocked => log::warn!("the rollout waits for a control-plane node that is down; see `nodeboot nodes`"),
        }
        Ok(())
    }

    /// Fails if a member stays down for longer than it takes to restart.
    pub async fn wait_for_members(&self) -> Result<()> {
        let began = Instant::now();
        while let Some(member) = self.state().await?.members_down().first() {
            anyhow::ensure!(
                began.elapsed() < 2 * STEP_TIMEOUT,
                "the control-plane node {member} is down; bring it back, or take it out with `nodeboot cluster remove`"
            );
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        Ok(())
    }

    /// Waits until a Node whose machine is said to be gone has stopped reporting.
    pub async fn confirm_silence(&self, name: &DnsName) -> Result<()> {
        const LIMIT: Duration = Duration::from_secs(120);
        until(
            &format!("the Node {name} to stop reporting"),
            LIMIT,
            async || {
                let is_alive = self
                    .api
                    .node(name)
                    .await?
                    .is_some_and(|node| entry(&node).is_alive);
                anyhow::ensure!(!is_alive, "its kubelet has reported lately");
                Ok(())
            },
        )
        .await
    }

    pub async fn delete_node(&self, name: &str) -> Result<()> {
        let delete = async || {
            unless(
                &[StatusCode::NOT_FOUND],
                self.api.delete(&node_path(name)).await,
            )
        };
        until(API, STEP_TIMEOUT, delete).await.map(drop)
    }

    /// Keeps the operator's kubeconfig pointed at a control-plane node that runs.
    pub async fn refresh_kubeconfig(&self, dir: &Directory) -> Result<()> {
        let (config, state) = (self.config().await?, self.state().await?);
        let alive = state.control_plane().filter(|(_, node)| node.is_alive);
        let admin_access = |address: IpAddr| AdminAccess::of(&config, &address.to_string());
        let choices = Vec::from_iter(alive.filter_map(|(_, node)| node.address.map(admin_access)));
        self.keys.refresh_kubeconfig(dir, &choices)
    }
}

fn entry(node: &Node) -> NodeEntry {
    NodeEntry {
        is_control_plane: node.is_control_plane(),
        works: NodeSummary::of(node, saved::unix_time()).is_some_and(|it| it.works()),
        is_alive: node_names::check_silent(node).is_err(),
        address: node.internal_ips().find_map(|it| it.parse().ok()),
    }
}
