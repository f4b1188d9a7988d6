//! Downloads by hash. Entries are verified whenever they are read, so they need no flush.

use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempPath;

use crate::config::values::{Digest, Mode};
use crate::host::{CACHE_FOLDER, Root, fs};

pub struct Cache {
    root: Root,
}

impl Cache {
    pub fn new(root: Root) -> Self {
        Self { root }
    }

    pub(super) fn entry(&self, digest: &Digest) -> Result<PathBuf> {
        let (algorithm, hash) = (digest.algorithm(), hex::encode(digest.bytes()));
        (self.root).follow(format!("{CACHE_FOLDER}/{algorithm}/{hash}"))
    }

    pub fn has(&self, digest: &Digest) -> Result<bool> {
        Ok(self.entry(digest)?.is_file())
    }

    /// The folder for work in progress. It is private, since assets may be.
    pub fn folder(&self) -> Result<PathBuf> {
        let folder = self.root.follow(CACHE_FOLDER)?;
        fs::create_folder(&folder, Mode::PRIVATE_FOLDER)?;
        Ok(folder)
    }

    /// A temporary file that can be renamed to this digest's entry.
    pub(super) fn begin(&self, digest: &Digest) -> Result<(File, TempPath)> {
        let folder = self.folder()?;
        fs::make_folder(fs::parent(&self.entry(digest)?), Mode::EXECUTABLE)?;
        fs::temporary_file(&folder)
    }

    pub fn sweep(&self) -> Result<()> {
        fs::sweep(&self.root.follow(CACHE_FOLDER)?)
    }
}
