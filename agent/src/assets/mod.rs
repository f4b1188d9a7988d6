//! Downloads: hashed and unpacked in one streaming pass, and kept in a content-addressed cache.

mod archive;
mod cache;
mod compression;
mod hashing;
pub mod lock;
mod pax;
mod ranges;
mod staging;
mod transfer;
mod transfer_reader;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::sync::{OwnedMutexGuard, Semaphore};
use tokio::task::block_in_place;

#[cfg(any(test, fuzzing))]
pub use archive::unpack_unverified;
pub use cache::Cache;
pub use compression::decompress;
pub use hashing::{Fingerprint, digest_of, has_digest};
pub use staging::{Item, Shape, Staged};

use crate::config::assets::{Download, Extract};
use crate::host::fs::{self, At};
use crate::net::http::Encoding;
use crate::source::Sources;
use crate::types::{AbsolutePath, Digest, Mode};
use archive::{Trust, Unpacked, Unpacker};
use hashing::Hashing;
use transfer::{CacheCopy, Stop, Transfer};
use transfer_reader::TransferReader;

const CONCURRENT_DOWNLOADS: usize = 8;
/// The most that one download may hold, packed or unpacked.
const BYTE_LIMIT: u64 = 16 << 30;

pub struct Fetcher {
    sources: Sources,
    cache: Cache,
    idle: Duration,
    downloads: Semaphore,
    /// Assets with the same hash are fetched one after another, so all but the first read the cache.
    locks: Mutex<HashMap<Digest, Arc<tokio::sync::Mutex<()>>>>,
}

/// One download, and its name for messages.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub name: &'a str,
    pub download: &'a Download,
}

impl Fetcher {
    pub fn new(sources: Sources, cache: Cache, idle: Duration) -> Self {
        Self {
            // Every download has a hash.
            sources: sources.allowing_http(),
            cache,
            idle,
            downloads: Semaphore::new(CONCURRENT_DOWNLOADS),
            locks: Mutex::default(),
        }
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// The path of a verified copy in the cache.
    pub async fn cached(&self, request: Request<'_>) -> Result<PathBuf> {
        self.fetch(request, |_| Ok(())).await?;
        self.cache.entry(&request.download.digest)
    }

    /// Stages one file in a private directory below `near`, on its destination's filesystem.
    pub async fn file(
        &self,
        request: Request<'_>,
        path: &AbsolutePath,
        mode: Mode,
        near: &Path,
    ) -> Result<Staged> {
        let stage = |content: &mut dyn Read| Staged::single(near, path, mode, content);
        let staged = self.fetch(request, stage).await?;
        block_in_place(|| staged.finalized())
    }

    /// Stages an archive's entries in a private directory below `near`.
    pub async fn archive(
        &self,
        request: Request<'_>,
        extract: &Extract,
        near: &Path,
    ) -> Result<Staged> {
        let mut trust = Trust::unverified(request.download.size);
        let mut begun = None;
        loop {
            let unpack = |content: &mut dyn Read| {
                let unpacker = (begun.take()).map_or_else(|| Unpacker::new(extract, near), Ok);
                archive::unpack(content, unpacker?, trust)
            };
            match self.fetch(request, unpack).await? {
                Unpacked::Staged(staged) => return block_in_place(|| staged.finalized()),
                Unpacked::NeedsVerification(part) => (begun, trust) = (Some(part), Trust::Verified),
            }
        }
    }

    /// Streams the content through `consume`, from the cache or else from the mirrors, and returns
    /// its result only if the hash matches.
    async fn fetch<T>(
        &self,
        request: Request<'_>,
        mut consume: impl FnMut(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let _exclusive = self.lock(request.download.digest).await;
        let _permit = self.downloads.acquire().await?;
        block_in_place(|| match self.read_cache(request, &mut consume)? {
            Some(value) => Ok(value),
            None => self.read_mirrors(request, &mut consume),
        })
    }

    async fn lock(&self, digest: Digest) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.locks.lock().unwrap_or_else(PoisonError::into_inner);
            locks.entry(digest).or_default().clone()
        };
        lock.lock_owned().await
    }

    fn read_cache<T>(
        &self,
        Request { name, download }: Request,
        consume: &mut impl FnMut(&mut dyn Read) -> Result<T>,
    ) -> Result<Option<T>> {
        let path = self.cache.entry(&download.digest)?;
        let Some(file) = fs::open(&path)? else {
            return Ok(None);
        };
        let mut content = Hashing::new(file, &download.digest);
        let outcome = consume(&mut content);
        if content.finish().is_ok_and(|found| found == download.digest) {
            return outcome.map(Some);
        }
        // The cache is never flushed, so a power cut can leave an entry truncated.
        log::warn!("{name}: the cached copy is damaged; downloading it again");
        fs::remove(&path).map(|()| None)
    }

    /// Caches the decoded form of the file `sent`, if it is that form which has the digest.
    fn decode(&self, sent: &Path, encoding: Encoding, digest: &Digest) -> Result<bool> {
        let open = || -> io::Result<_> {
            let decoder = encoding.decoder(BufReader::new(File::open(sent)?))?;
            Ok(decoder.take(BYTE_LIMIT))
        };
        // It is hashed before it is written, so that no mirror can fill the disk.
        let found = open().and_then(|plain| Hashing::new(plain, digest).finish());
        if found.ok() != Some(*digest) {
            return Ok(false);
        }
        let (entry, (mut file, path)) = (self.cache.entry(digest)?, self.cache.begin(digest)?);
        (open().and_then(|mut plain| io::copy(&mut plain, &mut file)))
            .and_then(|_| std::fs::rename(&path, &entry))
            .at("write", &entry)?;
        Ok(true)
    }

    fn read_mirrors<T>(
        &self,
        request @ Request { name, download }: Request,
        consume: &mut impl FnMut(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let entry = self.cache.entry(&download.digest)?;
        let mut transfer = Transfer::new(name, download, &self.sources, self.idle);
        loop {
            let (file, copy_path) = self.cache.begin(&download.digest)?;
            let (file, name) = (Arc::new(file), entry.clone());
            let mut stream = TransferReader::new(&mut transfer, CacheCopy { file, name });
            let mut content = Hashing::new(&mut stream, &download.digest);
            // An error from `consume` counts only once the bytes are known to be the right ones.
            let outcome = consume(&mut content);
            match (content.finish(), stream.stop.take()) {
                (_, Some(Stop::GiveUp(cause))) => return Err(cause),
                (_, Some(Stop::StartOver)) => transfer.start_over(),
                (Err(cause), None) => bail!(cause),
                (Ok(found), None) if found != download.digest => {
                    drop(outcome);
                    match transfer.encoding() {
                        Some(encoding)
                            if self.decode(&copy_path, encoding, &download.digest)? =>
                        {
                            let decoded = self.read_cache(request, consume)?;
                            return decoded.context("the decoded copy has vanished from the cache");
                        }
                        _ => transfer.mismatch(&found),
                    }
                }
                (Ok(_), None) => {
                    std::fs::rename(&copy_path, &entry).at("write", &entry)?;
                    return outcome;
                }
            }
        }
    }
}
