//! A client of a control-plane node's daemon: JSON over HTTPS. Unknown fields are ignored.

pub mod hints;
pub mod joining;
pub mod keys;
pub mod seeds;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::cloud::CloudClient;
use crate::config::discovery::Discovery;
use crate::net::{http, tls};

/// `GET` for anybody. A control-plane node may `POST` its own records, and gets the same answer.
pub const MEMBER_LIST: &str = "/v1/roster";
/// `GET` for anybody: the cluster's CA as PEM, to be checked against a pin.
pub const AUTHORITY: &str = "/v1/ca";
/// `GET` for control-plane nodes: the state of this node's etcd member.
pub const STATUS: &str = "/v1/etcd";
/// `POST` for anybody: a worker's proof of identity, for its certificate.
pub const ENROLMENT: &str = "/v1/enrol";
/// `POST` for anybody: a control-plane node's signed record, as proof that the cluster has run.
pub const BOOTSTRAPPED: &str = "/v1/bootstrapped";

pub const MESSAGE_LIMIT: usize = 512 << 10;

pub struct DaemonClient {
    pub http: reqwest::Client,
    pub timeout: Duration,
}

impl DaemonClient {
    pub async fn json<T>(&self, to: SocketAddr, path: &str, body: Option<&Value>) -> Result<T>
    where
        T: DeserializeOwned,
    {
        serde_json::from_slice(&self.send(to, path, body).await?).with_context(|| {
            format!("the control-plane node's daemon at {to} sent a malformed answer")
        })
    }

    /// A request with a body is a `POST`, and one without is a `GET`.
    pub async fn send(&self, to: SocketAddr, path: &str, body: Option<&Value>) -> Result<Vec<u8>> {
        let limit = match path {
            joining::JOIN | joining::CONFIG => joining::ANSWER_LIMIT,
            _ => MESSAGE_LIMIT,
        };
        let url = format!("https://{to}{path}");
        let request = match body {
            Some(body) => self.http.post(url).json(body),
            None => self.http.get(url),
        };
        let read = async {
            let response = request.timeout(self.timeout).send().await;
            let mut response = response.map_err(reqwest::Error::without_url)?;
            let status = response.status();
            ensure!(status.is_success(), http::ErrorStatus(status));
            let mut body = Vec::new();
            while let Some(chunk) = response.chunk().await? {
                body.extend(chunk);
                ensure!(body.len() <= limit, "its answer is too large");
            }
            Ok(body)
        };
        read.await
            .with_context(|| format!("cannot ask the control-plane node's daemon at {to}"))
    }
}

/// The cluster's CA from any control-plane node, for a worker that has only a pin of it. Nothing
/// that is offered is trusted until `check` has returned it.
pub async fn fetch_authority(
    settings: &Discovery,
    cloud: &CloudClient,
    check: impl Fn(&str) -> Result<String>,
) -> Result<String> {
    let http = http::direct(tls::unauthenticated())
        .redirect(reqwest::redirect::Policy::none())
        .build()?;
    let timeout = settings.timeout.0;
    let client = DaemonClient { http, timeout };
    let ask = async |to| {
        let offered = String::from_utf8(client.send(to, AUTHORITY, None).await?)?;
        check(&offered)
            .with_context(|| format!("the control-plane node's daemon at {to} has another CA"))
    };
    let mut outcomes = seeds::ask_all(settings, &BTreeSet::new(), &ask).await;
    if !outcomes.iter().any(Result::is_ok) {
        let hinted = hints::find(settings, cloud).await?.into_iter();
        outcomes.extend(join_all(hinted.map(|ip| ask((ip, settings.port).into()))).await);
    }
    let first_success = outcomes.into_iter().reduce(Result::or);
    first_success.context("`discovery` leads to no address")?
}
