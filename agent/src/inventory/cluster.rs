//! A running cluster, as the operator's machine finds it and talks to it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::StatusCode;
use url::Url;

use super::api::Api;
use super::definition;
use super::keys::{self, ClusterKeys};
use super::plan::{ClusterState, NodeEntry};
use super::records::{self, Record};
use super::remote::{Remote, Request, Stage};
use super::survey::Survey;
use super::waiting::{BRIEFLY, until};
use crate::clients::cluster_config::{self, Layers};
use crate::clients::kubernetes::{NODES, Node, node_path, unless};
use crate::cluster::controllers::node_names;
use crate::config::cluster_file::{ClusterFile, Host};
use crate::config::layer::Layer;
use crate::config::{NodeConfig, Problems};
use crate::delivery::first_node::ClusterFiles;
use crate::inspect::publication::{End, Follower, Goal};
use crate::inspect::rollout_wait;
use crate::model::discovery::API_PORT;
use crate::net::Deadline;
use crate::node::layers;
use crate::setup::access::Audience;
use crate::setup::keys::Directory;
use crate::setup::publish::together;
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
    survey: &Survey,
    dir: &Directory,
    remote: &Remote,
) -> Result<Found<'a>> {
    let serving = file.hosts.iter().find(|host| survey.serves(host));
    let at = |stage| {
        file.control_plane()
            .find(|host| survey.node(host).is_some_and(|it| it.stage == stage))
    };
    let keys = match (ClusterKeys::read(dir)?, serving, at(Stage::Bootstrapping)) {
        (_, None, Some(first)) => {
            let (keys, _) = files_of(first, remote).await?;
            keys.check_copy(dir)?;
            return Ok(Found::Nothing {
                first,
                keys: keys.into(),
            });
        }
        (Some(kept), Some(host), _)
            if survey.node(host).and_then(|it| it.ca.as_ref()) == Some(&kept.pin) =>
        {
            kept
        }
        (_, Some(host), _) => files_of(host, remote).await?.0,
        (Some(kept), None, None) => kept,
        (None, None, None)
            if file
                .control_plane()
                .any(|it| survey.unreachable.contains_key(&it.name)) =>
        {
            bail!(
                "cannot tell whether the cluster exists:{}",
                survey.describe_unreachable()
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
    match Cluster::connect(keys, (file, survey), dir, None, remote).await {
        Ok(cluster) => Ok(Found::Running(cluster.into())),
        Err(cause) if !survey.unreachable.is_empty() => {
            Err(anyhow!("{cause:#}{}", survey.describe_unreachable()))
        }
        Err(_) if serving.is_none() => bail!(Problems::one(format!(
            "{} has the keys of a cluster, and no control-plane host is a working node of it. \
             `nodeboot cluster restore` brings it back. To make a new, empty cluster, move that directory away",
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
        (file, survey): (&ClusterFile, &Survey),
        dir: &Directory,
        leaving: Option<&DnsName>,
        remote: &Remote,
    ) -> Result<Self> {
        let hosts = Vec::from_iter(
            file.hosts
                .iter()
                .filter(|it| survey.serves(it) && Some(&it.name) != leaving),
        );
        let url = |address| format!("https://{}", SocketAddr::new(address, API_PORT));
        let mut servers = Vec::from_iter(hosts.iter().filter_map(|it| survey.address(it)).map(url));
        // Without SSH, a change of the config can still be published.
        if hosts.is_empty() {
            servers.extend(Audience::of_file(&keys::kubeconfig(dir)).map(|(it, _)| it.server));
        }
        let servers = Vec::from_iter(servers.iter().filter_map(|it| Url::parse(it).ok()));
        let destinations = Vec::from_iter(hosts.iter().map(|it| it.ssh.clone()));
        let api = Api::connect(&keys.ca, &servers, &destinations, remote).await?;
        let cluster = Self { keys, api };
        cluster.layers().await.map(|_| cluster)
    }

    /// A layer that the key has not signed is an error until a daemon has put the right one back.
    pub async fn layers(&self) -> Result<Layers> {
        until(API, BRIEFLY, async || {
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
        until(API, BRIEFLY, async || {
            let (records, members) = (records::read(&self.api).await?, members.clone());
            let mut state = ClusterState {
                records,
                members,
                ..ClusterState::default()
            };
            let add =
                |node: Node| drop(state.nodes.insert(node.metadata.name.clone(), entry(&node)));
            self.api.visit(&NODES, &[], add).await?;
            Ok(state)
        })
        .await
    }

    pub async fn record(&self, changes: &[(&DnsName, Option<Record>)]) -> Result<()> {
        until(API, BRIEFLY, async || {
            records::write(&self.api, changes).await
        })
        .await
    }

    /// Writes those of `next` that differ from `stored`, in one go, so that nodes see one change.
    pub async fn publish(&self, stored: &Layers, next: &Layers) -> Result<()> {
        for (layer, text) in next
            .iter()
            .filter(|(layer, text)| stored.get(layer) != Some(text))
        {
            let (key, old) = (&self.keys.signing, stored.get(layer).map(String::as_str));
            let replace = async || together::replace(&self.api, key, layer, old, text).await;
            until(API, BRIEFLY, replace)
                .await
                .map_err(|cause| match cause.is::<Changed>() {
                    true => anyhow!(
                        "somebody else has changed cluster:{layer} meanwhile; run this again"
                    ),
                    false => cause,
                })?;
            log::info!("published cluster:{layer}");
        }
        Ok(())
    }

    /// Waits until the nodes have the config. Says whether all of them do, and fails if it is halted.
    pub async fn roll_out(&self, leaving: Option<&DnsName>) -> Result<bool> {
        let revision = |(layer, text): (Layer, String)| (layer, Revision::of(text.as_bytes()).id);
        let goal = Goal::Cluster {
            revisions: self.layers().await?.into_iter().map(revision).collect(),
            leaving: leaving.map(ToString::to_string),
        };
        let deadline = match self.state().await?.lacks_a_member() {
            true => Deadline::after(BRIEFLY),
            false => Deadline::NEVER,
        };
        match rollout_wait::follow(&self.api, Follower::new(goal), deadline).await {
            End::Done => Ok(true),
            End::Pending => Ok(false),
            End::Failed(cause) => bail!("{cause}; correct the cluster file, and apply it again"),
        }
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
                anyhow::ensure!(!is_alive, "a machine with that name still runs");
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
        until(API, BRIEFLY, delete).await.map(drop)
    }

    /// Keeps the operator's kubeconfig pointed at a control-plane node that runs.
    pub async fn refresh_kubeconfig(&self, dir: &Directory) -> Result<()> {
        let (config, state) = (self.config().await?, self.state().await?);
        let alive = state.control_plane().filter(|(_, node)| node.is_alive);
        let audience = |address: IpAddr| Audience::of(&config, &address.to_string());
        let audiences = Vec::from_iter(alive.filter_map(|(_, node)| node.address.map(audience)));
        self.keys.refresh_kubeconfig(dir, &audiences)
    }
}

fn entry(node: &Node) -> NodeEntry {
    let mut internal = node
        .status
        .addresses
        .iter()
        .filter(|it| it.r#type == "InternalIP");
    NodeEntry {
        is_control_plane: node.is_control_plane(),
        is_alive: node_names::check_silent(node).is_err(),
        address: internal.find_map(|it| it.address.parse().ok()),
    }
}
