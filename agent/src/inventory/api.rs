//! Reaching the cluster's API: directly if that works, and otherwise through SSH.
//!
//! The client connects to a local port, and each connection goes on to the first control-plane node
//! that accepts it. TLS runs from end to end.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::future::join_all;
use tokio::io::{AsyncRead, AsyncWrite, copy};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use url::Url;

use super::remote::Remote;
use crate::clients::kubernetes::{Kubernetes, VersionInfo};
use crate::config::cluster_file::Destination;
use crate::setup::keys::ClusterCa;

const DIRECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
enum Route {
    Direct(Url),
    Ssh(Destination),
}

pub struct Api {
    client: Kubernetes,
    listener: JoinHandle<()>,
}

impl std::ops::Deref for Api {
    type Target = Kubernetes;

    fn deref(&self) -> &Kubernetes {
        &self.client
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

impl Api {
    /// Of the `servers`, only those are used that prove to be this cluster's: a private address
    /// may be another machine's where the operator is.
    pub async fn connect(
        ca: &ClusterCa,
        servers: &[Url],
        hosts: &[Destination],
        remote: &Remote,
    ) -> Result<Self> {
        let answers = async |server: &Url| {
            let api = ca.connect(server.as_str()).ok()?;
            timeout(DIRECT_TIMEOUT, api.get::<VersionInfo>(&["version"]))
                .await
                .ok()?
                .ok()?;
            Some(Route::Direct(server.clone()))
        };
        let direct = join_all(servers.iter().map(answers))
            .await
            .into_iter()
            .flatten();
        let routes = [
            Vec::from_iter(direct),
            hosts.iter().cloned().map(Route::Ssh).collect(),
        ];
        anyhow::ensure!(
            routes.iter().any(|it| !it.is_empty()),
            "no API server answers"
        );
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await;
        let socket = socket.context("cannot listen on the loopback address")?;
        let client = ca.connect_for_long(&format!("https://{}", socket.local_addr()?))?;
        let shared = Arc::new((routes, remote.clone()));
        let listener = tokio::spawn(async move {
            // Each new connection begins at the next route, so a sick server costs only one attempt.
            for first in 0.. {
                let (Ok((client, _)), shared) = (socket.accept().await, shared.clone()) else {
                    continue;
                };
                tokio::spawn(async move { forward(client, &shared.0, first, &shared.1).await });
            }
        });
        Ok(Self { client, listener })
    }
}

async fn forward(mut client: TcpStream, routes: &[Vec<Route>], first: usize, remote: &Remote) {
    for route in routes
        .iter()
        .flat_map(|kind| kind.iter().cycle().skip(first).take(kind.len()))
    {
        let forwarded = match route {
            Route::Direct(server) => match connect(server).await {
                Ok(mut server) => return relay(client.split(), server.split()).await,
                Err(cause) => cause,
            },
            Route::Ssh(to) => match remote.connect_to_api(to).await {
                Ok(mut ssh) => {
                    return relay(client.split(), (&mut ssh.output, &mut ssh.input)).await;
                }
                Err(cause) => cause,
            },
        };
        log::debug!("passing over an API server: {forwarded:#}");
    }
}

async fn connect(server: &Url) -> Result<TcpStream> {
    let host = server
        .host_str()
        .unwrap_or_default()
        .trim_matches(['[', ']']);
    let connecting = TcpStream::connect((host, server.port_or_known_default().unwrap_or_default()));
    Ok(timeout(DIRECT_TIMEOUT, connecting)
        .await
        .map_err(|_| anyhow!("{server} is silent"))??)
}

/// Copies both ways, until either side ends.
pub(super) async fn relay(
    mut one: (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    mut other: (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
) {
    tokio::select! {
        _ = copy(&mut one.0, &mut other.1) => {}
        _ = copy(&mut other.0, &mut one.1) => {}
    }
}
