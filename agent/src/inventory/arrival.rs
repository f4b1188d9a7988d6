//! Bringing a host in: nodeboot, and then a new cluster, a join or a way back to its cluster.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::binary::Binaries;
use super::cluster::Cluster;
use super::host_states::HostStates;
use super::keys::ClusterKeys;
use super::progress;
use super::remote::{Remote, Request};
use super::waiting::{STEP_TIMEOUT, all_side_by_side, until};
use crate::clients::cluster_config::Layers;
use crate::clients::daemon::joining::{Role, Texts};
use crate::cluster::joining::tokens;
use crate::config::cluster_file::Host;
use crate::config::discovery::HostPort;
use crate::delivery::first_node::ClusterFiles;

const TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

/// Gives each of `hosts` the binary for its machine, unless it has it. Says whether any lacked it.
pub async fn install(
    hosts: &[&Host],
    seen: &HostStates,
    binaries: &Binaries,
    remote: &Remote,
) -> Result<bool> {
    let mut jobs = Vec::new();
    for host in hosts {
        let probe = &seen.probes[&host.name];
        let binary = binaries.for_host(&host.name, probe)?;
        if probe.binary != Some(binary.sha256) {
            let install = async move |_: &_| remote.install(&host.ssh, binary).await;
            jobs.push(progress::show(&host.name, "installing nodeboot", install));
        } else if seen.address(host).is_none() {
            bail!(
                "{}: its nodeboot finds no address; give it one, or set `node.addresses` in its `config`",
                host.name
            );
        }
    }
    let any = !jobs.is_empty();
    all_side_by_side(jobs).await.map(|()| any)
}

pub async fn bootstrap(
    host: &Host,
    keys: &ClusterKeys,
    layers: Layers,
    remote: &Remote,
) -> Result<()> {
    let request = Request::Start {
        name: host.name.clone(),
        cluster: ClusterFiles {
            keys: keys.files.clone(),
            layers: Texts::of(layers),
        },
        snapshot: None,
        former: Vec::new(),
    };
    let start = async |progress: &_| remote.ask(&host.ssh, &request, Some(progress)).await;
    progress::show(&host.name, "starting the cluster", start).await
}

pub async fn reconnect(
    cluster: &Cluster,
    host: &Host,
    through: IpAddr,
    remote: &Remote,
) -> Result<()> {
    progress::show(&host.name, "reconnecting", async |progress| {
        remote
            .ask::<()>(&host.ssh, &Request::Reconnect(through), Some(progress))
            .await?;
        let registered = async || {
            cluster
                .api
                .node(&host.name)
                .await?
                .context("it has no Node")
        };
        until(
            &format!("{} to register", host.name),
            STEP_TIMEOUT,
            registered,
        )
        .await
        .map(drop)
    })
    .await
}

pub async fn join(cluster: &Cluster, host: &Host, through: IpAddr, remote: &Remote) -> Result<()> {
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
        let token = until("a token", STEP_TIMEOUT, create).await?;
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
