//! Bytes from a location, with one retry policy and one HTTP client.

mod body;
mod conditional;
mod deadline;
pub mod http;
mod location;
pub mod resolver;
pub mod retry;
pub mod secret_store;
pub mod store;
pub mod tls;
pub mod trust;
pub mod user_data;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};

pub use body::{Body, TooLarge};
pub use conditional::{Memory, Part};
pub use deadline::Deadline;
pub use location::Location;

use crate::cloud::Session;
use conditional::NotModified;
use http::Http;
use retry::Fault;

/// Opens locations. Clones share their connections.
#[derive(Clone)]
pub struct Sources {
    pub http: Http,
    pub deadline: Deadline,
    pub session: Arc<Session>,
    /// With one, [`Self::read`] makes conditional requests.
    pub memory: Option<Memory>,
}

impl Sources {
    /// Takes the machine to be on no cloud. The agent's own sources know better.
    pub fn new(http: Http, deadline: Deadline) -> Self {
        let session = Arc::new(Session::from_environment(None, ""));
        Self {
            http,
            deadline,
            session,
            memory: None,
        }
    }

    /// One attempt to read `location`, giving up after `idle` of silence.
    /// A server may ignore an offset: [`Body::start`] says where the bytes really begin.
    pub async fn open(
        &self,
        location: &Location,
        part: Part<'_>,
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
                Body::download(request, part, idle).await
            }
            Location::Object(object) => object.open(self, part, idle).await,
            Location::Secret(name) => name.read(self).await.map(Body::bytes),
            Location::UserData => user_data::read(&self.session).await.map(Body::bytes),
        }
    }

    /// All of a small object, retried. More than `limit` bytes is a [`TooLarge`] error.
    pub async fn read(&self, location: &Location, limit: usize) -> Result<Vec<u8>> {
        let what = format!("reading {location}");
        let memory = self.memory.clone().unwrap_or_default();
        let known = memory.copies().get(location).cloned();
        let part = (known.as_ref()).map_or(Part::WHOLE, |(validator, _)| Part::Unless(validator));
        let read = retry::retry(&what, self.deadline, || async {
            let mut body = self.open(location, part, http::IDLE).await?;
            Ok((body.validator.take(), body.collect(limit).await?))
        });
        match (read.await, known) {
            (Err(cause), Some((_, bytes))) if cause.is::<NotModified>() => Ok(bytes),
            (Err(cause), _) => Err(cause.context(format!("cannot read {location}"))),
            (Ok((validator, bytes)), _) => {
                match validator.filter(|_| self.memory.is_some()) {
                    Some(new) => memory
                        .copies()
                        .insert(location.clone(), (new, bytes.clone())),
                    None => memory.copies().remove(location),
                };
                Ok(bytes)
            }
        }
    }
}

/// A time in the form of RFC 3339, which most APIs use.
pub(crate) fn timestamp(text: &str) -> Result<SystemTime> {
    let parsed = time::OffsetDateTime::parse(text, &time::format_description::well_known::Rfc3339);
    Ok(parsed.context("the server sent an invalid time")?.into())
}
