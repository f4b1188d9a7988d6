//! Requests to a metadata service: never proxied, never redirected, and quick to give up.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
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
    /// What the service wants to see, to know that the request was not relayed.
    pub header: Option<(&'static str, &'static str)>,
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

    pub fn may_be_asked(&self, session: &Session) -> Result<bool> {
        Ok(!self.candidates(session)?.is_empty())
    }

    /// What is at `path`, or `None` if the instance has no such thing.
    pub async fn bytes(
        &self,
        session: &Session,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<Option<Vec<u8>>, Fault> {
        let ask = |base: Url| async move {
            let url = http::with_query(http::under(&base, path), query);
            let mut request = session.metadata.request(Method::GET, url)?;
            if let Some((name, value)) = self.header {
                request = request.header(name, value);
            }
            optional(request).await
        };
        first_answer(self.cloud, self.candidates(session)?, ask).await
    }

    pub async fn text(&self, session: &Session, path: &str) -> Result<Option<String>, Fault> {
        let text = self.bytes(session, path, &[]).await?.as_deref().map(text);
        Ok(text.filter(|text| !text.is_empty()))
    }

    pub async fn json<T: DeserializeOwned>(
        &self,
        session: &Session,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<T, Fault> {
        Ok(json(
            &required(self.bytes(session, path, query).await?, path)?,
            path,
        )?)
    }
}

/// For the clouds whose own tools have no variable for it.
pub const OUR_VARIABLE: &str = "NODEBOOT_METADATA_ENDPOINT";

/// Asks on all address families at once, since an instance may have only one.
pub async fn first_answer<T, F>(
    cloud: Cloud,
    candidates: Vec<Url>,
    ask: impl Fn(Url) -> F,
) -> Result<T, Fault>
where
    F: Future<Output = Result<T, Fault>>,
{
    if candidates.is_empty() {
        return Err(anyhow::anyhow!("this needs an instance on {cloud}; see `--cloud`").into());
    }
    let attempts: Vec<_> = candidates
        .into_iter()
        .map(|url| Box::pin(ask(url)))
        .collect();
    Ok(futures_util::future::select_ok(attempts).await?.0)
}

pub fn from_base64(text: &[u8], what: &str) -> Result<Vec<u8>> {
    let digits: Vec<_> = text
        .iter()
        .copied()
        .filter(|byte| !byte.is_ascii_whitespace())
        .collect();
    BASE64_STANDARD
        .decode(digits)
        .ok()
        .with_context(|| format!("{what} is not valid base64"))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_address_family_that_drops_packets_does_not_hold_up_the_other() {
        let urls = ["http://dropped.test", "http://answers.test"].map(|url| url.parse().unwrap());
        let ask = async |url: Url| match url.host_str() {
            Some("answers.test") => Ok("an answer"),
            _ => std::future::pending().await,
        };
        let answer = tokio::time::timeout(IDLE, first_answer(Cloud::Aws, urls.into(), ask));
        assert_eq!(answer.await.unwrap().unwrap(), "an answer");
    }
}
