//! Bytes from a location, with one retry policy and one HTTP client.

mod body;
mod deadline;
pub mod http;
mod location;
pub mod resolver;
pub mod retry;
pub mod secret_store;
pub mod store;
pub mod tls;
pub mod trust;
mod user_data;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};

pub use body::{Body, TooLarge};
pub use deadline::Deadline;
pub use location::Location;

use crate::cloud::Session;
use http::Http;
use retry::Fault;

/// Opens locations. Clones share their connections.
#[derive(Clone)]
pub struct Sources {
    pub http: Http,
    pub deadline: Deadline,
    pub session: Arc<Session>,
}

impl Sources {
    /// Takes the machine to be on no cloud. The agent's own sources know better.
    pub fn new(http: Http, deadline: Deadline) -> Self {
        let session = Arc::new(Session::from_environment(None, ""));
        Self {
            http,
            deadline,
            session,
        }
    }

    /// One attempt to read `location` from `offset` on, giving up after `idle` of silence.
    /// A server may ignore the offset: [`Body::start`] says where the bytes really begin.
    pub async fn open(
        &self,
        location: &Location,
        offset: u64,
        idle: Duration,
    ) -> Result<Body, Fault> {
        match location {
            Location::Stdin => Body::stdin(),
            Location::Path(path) => Body::file(path).await,
            Location::Env(name) => std::env::var_os(name)
                .map(|value| Body::bytes(value.into_encoded_bytes()))
                .ok_or_else(|| Fault::permanent(anyhow!("the variable is not set"))),
            Location::Http(url) => {
                let request = self.http.client()?.get(url.clone());
                Body::download(request, offset, idle).await
            }
            Location::Object(object) => object.open(self, offset, idle).await,
            Location::Secret(name) => name.read(self).await.map(Body::bytes),
            Location::UserData => user_data::read(&self.session).await.map(Body::bytes),
        }
    }

    /// All of a small object, retried. More than `limit` bytes is a [`TooLarge`] error.
    pub async fn read(&self, location: &Location, limit: usize) -> Result<Vec<u8>> {
        let what = format!("reading {location}");
        retry::retry(&what, self.deadline, || async {
            let body = self.open(location, 0, http::IDLE).await?;
            body.collect(limit).await
        })
        .await
        .with_context(|| format!("cannot read {location}"))
    }
}

/// A time in the form of RFC 3339, which most APIs use.
pub(crate) fn timestamp(text: &str) -> Result<SystemTime> {
    let parsed = time::OffsetDateTime::parse(text, &time::format_description::well_known::Rfc3339);
    Ok(parsed.context("the server sent an invalid time")?.into())
}
