//! Named objects under one prefix of a bucket, or in a directory.

mod anonymous;
mod azblob;
mod dir;
mod gcs;
mod intent;
mod remote;
mod rest;
mod s3;
mod swift;
#[cfg(test)]
mod tests;
mod web;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::cloud::CloudClient;
use crate::net::retry::{Fault, retry};
use crate::net::{Body, Deadline, Part, http};
use crate::types::{Location, Object, Scheme};
pub use remote::{Changed, RemoteObject, Seen};
use rest::RestStore;

/// How much of a file is in memory, and is sent again after a failure.
const PART: u64 = 8 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Relative to the store.
    pub name: String,
    pub size: u64,
    pub modified: SystemTime,
}

/// The store is there, and the object is not.
#[derive(Debug, thiserror::Error)]
#[error("there is no such object")]
pub struct Missing;

#[derive(Debug, thiserror::Error)]
#[error("the store has no conditional write")]
struct NoConditionalWrite;

/// A write whose condition fails changes nothing, and is no error.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Overwrite<'a> {
    Allowed,
    Never,
    /// Only the object that has this ETag or generation.
    Version(&'a str),
}

impl<'a> Overwrite<'a> {
    /// The condition as HTTP's own header.
    fn header(self) -> Option<(&'static str, &'a str)> {
        match self {
            Self::Allowed => None,
            Self::Never => Some(("if-none-match", "*")),
            Self::Version(tag) => Some(("if-match", tag)),
        }
    }
}

struct Page {
    entries: Vec<Entry>,
    next: Option<String>,
}

type Attempt<'a, T> = BoxFuture<'a, Result<T, Fault>>;

/// One kind of store. Keys include the store's prefix. An absent object is a [`Missing`] error.
trait Backend: Send + Sync {
    fn open<'a>(&'a self, key: &'a str, part: Part<'a>, idle: Duration) -> Attempt<'a, Body>;

    fn put<'a>(&'a self, key: &'a str, bytes: Bytes, overwrite: Overwrite<'a>) -> Attempt<'a, ()>;

    /// Sends a file of more than one [`PART`] without holding all of it in memory. It retries.
    fn put_large<'a>(&'a self, key: &'a str, file: Parts) -> BoxFuture<'a, Result<()>>;

    fn list<'a>(&'a self, prefix: &'a str, from: Option<&'a str>) -> Attempt<'a, Page>;

    fn delete<'a>(&'a self, key: &'a str) -> Attempt<'a, ()>;
}

fn bucket(via: &CloudClient, object: &Object) -> Arc<dyn Backend> {
    let (via, object) = (via.clone(), object.clone());
    Arc::new(anonymous::OrAnonymous(match object.scheme {
        Scheme::S3 => Box::new(s3::Bucket { via, object }),
        Scheme::Gcs => Box::new(RestStore::new(via, gcs::Bucket(object.bucket))),
        Scheme::AzureBlob => Box::new(RestStore::new(via, azblob::Container(object))),
        Scheme::Swift => Box::new(RestStore::new(via, swift::Container(object.bucket))),
    }))
}

/// One attempt to read a single object.
pub(super) async fn open(
    via: &CloudClient,
    object: &Object,
    part: Part<'_>,
    idle: Duration,
) -> Result<Body, Fault> {
    if object.key.is_empty() {
        return Err(anyhow::anyhow!("it names a bucket, but no object in it").into());
    }
    bucket(via, object).open(&object.key, part, idle).await
}

/// A file, read one [`PART`] at a time.
struct Parts {
    file: tokio::fs::File,
    size: u64,
}

impl Parts {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let mut part = Vec::with_capacity(self.size.min(PART) as usize);
        (&mut self.file).take(PART).read_to_end(&mut part).await?;
        Ok((!part.is_empty()).then(|| part.into()))
    }
}

/// Every method retries until the deadline of its client. Every write is all or nothing.
#[derive(Clone)]
pub struct Store {
    /// For writes and bookkeeping. It allows plain HTTP, so that snapshots reach a store without TLS.
    backend: Arc<dyn Backend>,
    /// For reading what becomes the node's config or data.
    trusted: Arc<dyn Backend>,
    deadline: Deadline,
    root: Location,
    /// Empty, or ends with a slash.
    prefix: String,
}

impl Store {
    pub fn new(client: &CloudClient, root: &Location) -> Result<Self> {
        let backend = |via: &CloudClient| -> Result<Arc<dyn Backend>> {
            match root {
                Location::Path(path) => Ok(Arc::new(dir::Directory(path.clone()))),
                Location::Object(object) => Ok(bucket(via, object)),
                _ => bail!("{root} cannot be a store; use a directory or a bucket"),
            }
        };
        let prefix = match root {
            Location::Object(object) => object.key.trim_end_matches('/'),
            _ => "",
        };
        let slash = if prefix.is_empty() { "" } else { "/" };
        Ok(Self {
            backend: backend(&client.allowing_http())?,
            trusted: backend(client)?,
            deadline: client.http.deadline,
            root: root.clone(),
            prefix: format!("{prefix}{slash}"),
        })
    }

    /// A small object, or `None` if the store answers that there is none.
    pub async fn get(&self, name: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        self.read(&*self.backend, name, limit).await
    }

    /// Like [`Self::get`], for bytes that must not be forged.
    pub async fn get_trusted(&self, name: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        self.read(&*self.trusted, name, limit).await
    }

    async fn read(&self, from: &dyn Backend, name: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        let key = self.key(name)?;
        let read = self.retried("reading", name, || async {
            let body = from.open(&key, Part::WHOLE, http::IDLE).await?;
            body.collect(limit).await
        });
        unless_missing(read.await)
    }

    /// Streams an object into a file that only its owner can read, and gives its size.
    pub async fn get_file(&self, name: &str, path: &Path) -> Result<u64> {
        let key = self.key(name)?;
        let unwritable = || format!("cannot write {}", path.display());
        self.retried("downloading", name, || async {
            let mut body = self.trusted.open(&key, Part::WHOLE, http::IDLE).await?;
            let mut options = tokio::fs::File::options();
            options.write(true).create(true).truncate(true).mode(0o600);
            let mut file = options.open(path).await.with_context(unwritable)?;
            let mut size = 0;
            while let Some(chunk) = body.chunk().await? {
                file.write_all(&chunk).await.with_context(unwritable)?;
                size += chunk.len() as u64;
            }
            file.flush().await.with_context(unwritable)?;
            file.sync_all().await.with_context(unwritable)?;
            Ok(size)
        })
        .await
    }

    pub async fn put(&self, name: &str, bytes: impl Into<Bytes>) -> Result<()> {
        self.write(name, bytes.into(), Overwrite::Allowed).await
    }

    /// Like [`Self::put`], for bytes that must not travel in the clear.
    pub async fn put_secret(&self, name: &str, bytes: impl Into<Bytes>) -> Result<()> {
        let (key, bytes) = (self.key(name)?, bytes.into());
        let ask = || self.trusted.put(&key, bytes.clone(), Overwrite::Allowed);
        self.retried("writing", name, ask).await
    }

    /// Writes a small object unless it exists, and gives what it holds afterwards. The caller won
    /// if those are its own bytes, which stays true when a reply is lost or the call is repeated.
    pub async fn put_if_absent(&self, name: &str, bytes: impl Into<Bytes>) -> Result<Vec<u8>> {
        // Reading first also protects an object on a store that ignores the condition.
        if let Some(held) = self.get(name, PART as usize).await? {
            return Ok(held);
        }
        let bytes: Bytes = bytes.into();
        match self.write(name, bytes.clone(), Overwrite::Never).await {
            Err(cause) if cause.is::<NoConditionalWrite>() => {
                let root = &self.root;
                log::info!("{root} has no conditional write; writing an intent for {name} first");
                intent::write_once(self, name, bytes).await?;
            }
            outcome => outcome?,
        }
        let held = self.get(name, PART as usize).await?;
        held.with_context(|| format!("{name} vanished from {} after it was written", self.root))
    }

    pub async fn put_file(&self, name: &str, path: &Path) -> Result<()> {
        let unreadable = || format!("cannot read {}", path.display());
        let file = tokio::fs::File::open(path).await.with_context(unreadable)?;
        let size = file.metadata().await.with_context(unreadable)?.len();
        let mut parts = Parts { file, size };
        if size <= PART {
            let whole = parts.next().await.with_context(unreadable)?;
            return self.put(name, whole.unwrap_or_default()).await;
        }
        let key = self.key(name)?;
        let sent = self.backend.put_large(&key, parts).await;
        sent.with_context(|| format!("failed writing {name} in {}", self.root))
    }

    /// Every object whose name starts with `prefix`, in order of name.
    pub async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        Object::check_key(prefix).map_err(anyhow::Error::msg)?;
        let start = format!("{}{prefix}", self.prefix);
        let (mut entries, mut from) = (Vec::new(), None);
        loop {
            let ask = || self.backend.list(&start, from.as_deref());
            let page = self.retried("listing", &format!("{prefix}*"), ask).await?;
            entries.extend(page.entries.into_iter().filter_map(|entry| {
                let name = entry.name.strip_prefix(&self.prefix)?.to_owned();
                // Consoles make an empty object to stand for a directory.
                (!entry.name.ends_with('/')).then_some(Entry { name, ..entry })
            }));
            let Some(next) = page.next.filter(|next| !next.is_empty()) else {
                entries.sort_by(|a, b| a.name.cmp(&b.name));
                return Ok(entries);
            };
            ensure!(from.as_ref() != Some(&next), "{} repeats a page", self.root);
            from = Some(next);
        }
    }

    /// Succeeds also if there is no such object.
    pub async fn delete(&self, name: &str) -> Result<()> {
        let key = self.key(name)?;
        let ask = || self.backend.delete(&key);
        unless_missing(self.retried("deleting", name, ask).await).map(drop)
    }

    async fn write(&self, name: &str, bytes: Bytes, overwrite: Overwrite<'_>) -> Result<()> {
        let key = self.key(name)?;
        let ask = || self.backend.put(&key, bytes.clone(), overwrite);
        self.retried("writing", name, ask).await
    }

    fn key(&self, name: &str) -> Result<String> {
        ensure!(!name.is_empty(), "an object's name cannot be empty");
        Object::check_key(name).map_err(anyhow::Error::msg)?;
        Ok(format!("{}{name}", self.prefix))
    }

    async fn retried<T, F>(&self, doing: &str, name: &str, attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let what = format!("{doing} {name} in {}", self.root);
        let outcome = retry(&what, self.deadline, attempt).await;
        outcome.with_context(|| format!("failed {what}"))
    }
}

fn unless_missing<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.is::<Missing>() => Ok(None),
        other => other.map(Some),
    }
}
