//! Keeping the node's copies of the cluster's config up to date.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::json;

use crate::clients::daemon::DaemonClient;
use crate::clients::daemon::joining::{CONFIG, ConfigRequest, Texts, Verdict};
use crate::cluster::Services;
use crate::cluster::discovery::{self, Discovery};
use crate::config::layer::Layer;
use crate::host::Root;
use crate::model::join::CLIENT_CERTIFICATE;
use crate::net::http;
use crate::node::{layers, name};
use crate::pki::token::BootstrapToken;
use crate::types::Sha256;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Asks the control-plane nodes, one after another. It does nothing on a node that follows no layers.
pub async fn refresh(root: &Root, services: &Services) -> Result<()> {
    let Some(signer) = layers::signer(&services.loaded) else {
        return Ok(());
    };
    let config = &services.loaded.config;
    let name = name::current(root, config);
    let wanted = Layer::of_node(config, name.as_ref());
    let present = layers::read(root, signer, &wanted)?;
    let known = Vec::from_iter(present.values().map(|text| Sha256::of(text.as_bytes())));
    let mut failure = None;
    for (http, token) in credentials(root, services)? {
        let client = DaemonClient {
            http,
            timeout: TIMEOUT,
        };
        let (pool, name, known) = (config.node.pool.clone(), name.clone(), known.clone());
        let request = json!(ConfigRequest {
            token,
            pool,
            name,
            known
        });
        for to in daemons(&services.discovery) {
            let cause = match client
                .json::<Verdict<Texts>>(to, CONFIG, Some(&request))
                .await
            {
                Ok(Verdict::Granted(texts)) => {
                    return layers::update(root, signer, &wanted, &texts.into_layers());
                }
                Ok(Verdict::BadToken(cause) | Verdict::Refused(cause)) => anyhow!(cause),
                Err(cause) => cause,
            };
            failure.get_or_insert(cause);
        }
    }
    let failure = failure.unwrap_or_else(|| anyhow!("no control-plane node is known"));
    Err(failure).context("cannot read the config that the cluster holds")
}

/// Clients with a certificate, or with a token to send, in the order in which to try them.
fn credentials(root: &Root, services: &Services) -> Result<Vec<(reqwest::Client, Option<String>)>> {
    let Services {
        loaded,
        discovery,
        authority,
        ..
    } = services;
    let own = discovery.client()?.http;
    if discovery.member.is_some() {
        return Ok(vec![(own, None)]);
    }
    let kubelets = root.text(CLIENT_CERTIFICATE)?;
    let kubelets = discovery::client_config(&discovery.names, authority, Some(&kubelets)).ok();
    let kubelets = kubelets.map(|tls| http::direct(tls).build()).transpose()?;
    let token = (loaded.config.cluster.token.iter()).find_map(|it| loaded.secrets.get(it));
    let token = token.and_then(|bytes| BootstrapToken::from_bytes(bytes).ok());
    let with_token = token.map(|token| (own, Some(token.expose())));
    Ok(kubelets
        .map(|http| (http, None))
        .into_iter()
        .chain(with_token)
        .collect())
}

/// In a random order, so that one that is cut off holds no node back, but those heard from first.
fn daemons(discovery: &Discovery) -> Vec<SocketAddr> {
    let (mut all, live) = (Vec::from_iter(discovery.daemons()), discovery.live());
    fastrand::shuffle(&mut all);
    all.sort_by_key(|to| {
        !live
            .iter()
            .any(|record| record.addresses.contains(&to.ip()))
    });
    all
}
