//! Requests to a metadata service: never proxied, never redirected, and quick to give up.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;
use url::Url;

use super::{Cloud, Session};
use crate::source::retry::Fault;
use crate::source::{Body, http, tls};

/// The service is on the instance's own host.
const IDLE: Duration = Duration::from_secs(5);
const LARGEST_ANSWER: usize = 4 << 20;

#[derive(Default)]
pub struct Client(OnceLock<reqwest::Client>);

impl Client {
    pub fn request(&self, method: Method, url: Url) -> Result<RequestBuilder> {
        if let Some(client) = self.0.get() {
            return Ok(client.request(method, url));
        }
        let client = http::direct(tls::public(&[])?)
            .redirect(reqwest::redirect::Policy::none())
            .build()?;
        Ok(self.0.get_or_init(|| client).request(method, url))
    }
}

/// Where a cloud's metadata service is.
pub struct Address {
    pub cloud: Cloud,
    /// The variable that overrides the defaults.
    pub variable: &'static str,
    /// One per address family that the service has.
    pub defaults: &'static [&'static str],
}

impl Address {
    /// The URLs that may be asked: none on a machine that is not known to be on this cloud.
    pub fn candidates(&self, session: &Session) -> Result<Vec<Url>> {
        match session.endpoint(self.variable)? {
            Some(url) => Ok(vec![url]),
            None if session.home == Some(self.cloud) => {
                self.defaults.iter().map(|url| Ok(url.parse()?)).collect()
            }
            None => Ok(Vec::new()),
        }
    }
}

/// The body of a success, or `None` for a 404.
pub async fn optional(request: RequestBuilder) -> Result<Option<Vec<u8>>, Fault> {
    let response = http::send(request, IDLE).await?;
    match response.status() {
        StatusCode::NOT_FOUND => Ok(None),
        // Azure's answer while its service is being updated.
        StatusCode::GONE => Err(Fault::transient(http::Refused(StatusCode::GONE))),
        _ => {
            let body = Body::response(http::success(response)?, IDLE)?;
            body.collect(LARGEST_ANSWER).await.map(Some)
        }
    }
}

/// For something that the service will have, if not yet so early in a boot.
pub fn required<T>(answer: Option<T>, what: &str) -> Result<T, Fault> {
    answer
        .with_context(|| format!("the metadata service has no {what}"))
        .map_err(Fault::transient)
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim().to_owned()
}

/// serde's own message may quote the input, which may be a credential.
pub fn json<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        anyhow::anyhow!("{what} is not in the expected form (line {line}, column {column})")
    })
}
