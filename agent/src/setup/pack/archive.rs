//! A bundle's file: a tar archive of an index, and of files that are named by their hashes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::assets::{self, Cache};
use crate::config::{Document, Problems, SIZE_LIMIT};
use crate::host::Root;
use crate::stored::{Stored, Unreadable, files};
use crate::types::{Arch, Digest, Sha256};

/// The first entry.
#[derive(Serialize, Deserialize)]
struct Index {
    arches: Vec<Arch>,
    /// The locked config, and its hash.
    config: String,
    sha256: Sha256,
    downloads: BTreeSet<Digest>,
}

impl Stored for Index {
    const FILE: files::File = files::BUNDLE_INDEX;
}

fn entry_name(digest: &Digest) -> String {
    format!("{}/{}", digest.algorithm(), hex::encode(digest.bytes()))
}

/// Adds a file with no owner and no time, so that the same content gives the same archive.
pub fn append(
    archive: &mut tar::Builder<impl Write>,
    name: &str,
    size: u64,
    content: impl Read,
) -> Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o600);
    Ok(archive.append_data(&mut header, name, content)?)
}

pub fn write(
    out: impl Write,
    config: String,
    arches: Vec<Arch>,
    downloads: BTreeSet<Digest>,
    cache: &Cache,
) -> Result<()> {
    let sha256 = Sha256::of(config.as_bytes());
    let index = Index {
        arches,
        config,
        sha256,
        downloads,
    };
    let (mut archive, text) = (tar::Builder::new(out), index.to_stored());
    append(
        &mut archive,
        Index::FILE.path,
        text.len() as u64,
        text.as_bytes(),
    )?;
    for digest in &index.downloads {
        let file = cache.open(digest)?.context("a download has vanished")?;
        append(
            &mut archive,
            &entry_name(digest),
            file.metadata()?.len(),
            file,
        )?;
    }
    Ok(archive.finish()?)
}

/// A bundle of which every byte has been verified.
pub struct Bundle {
    path: PathBuf,
    pub config: Document,
}

impl Bundle {
    pub fn open(path: &Path, arch: Arch) -> Result<Self, Problems> {
        let name = path.display();
        let refusal = |cause: String| Problems::one(format!("--bundle {name}: {cause}"));
        let file = File::open(path).map_err(|cause| refusal(cause.to_string()))?;
        let verify =
            |digest: &Digest, content: &mut dyn Read| Ok(assets::has_digest(content, digest)?);
        let index = read(file, verify).map_err(|cause| match cause.downcast_ref() {
            None | Some(Unreadable::Damaged) => refusal(format!(
                "it is damaged, or is not from `nodeboot pack`: {cause:#}"
            )),
            Some(newer) => refusal(newer.to_string()),
        })?;
        if !index.arches.contains(&arch) {
            return Err(refusal(format!(
                "it is not for {arch}; make one with `--arch {arch}`"
            )));
        }
        let (name, bytes) = (format!("the config in {name}"), index.config.into());
        Ok(Self {
            path: path.into(),
            config: Document { name, bytes },
        })
    }

    /// Puts the downloads into the machine's cache.
    pub fn unpack(&self, root: &Root) -> Result<()> {
        let (cache, file) = (Cache::new(root.clone()), File::open(&self.path)?);
        let insert = |digest: &Digest, content: &mut dyn Read| cache.insert(digest, content);
        tokio::task::block_in_place(|| read(file, insert))
            .map(drop)
            .with_context(|| format!("cannot unpack {}", self.path.display()))
    }
}

/// Hands each download to `consume`, which says whether it has its digest.
fn read(
    file: File,
    mut consume: impl FnMut(&Digest, &mut dyn Read) -> Result<bool>,
) -> Result<Index> {
    let mut archive = tar::Archive::new(BufReader::with_capacity(1 << 20, file));
    let mut entries = archive.entries()?;
    // The library's own error quotes the bytes that it found.
    let mut next = || {
        entries
            .next()
            .context("it is cut short")?
            .ok()
            .context("an entry is malformed")
    };
    let mut text = Vec::new();
    next()?.take(2 * SIZE_LIMIT as u64).read_to_end(&mut text)?;
    let index = Index::from_stored(&text)?;
    ensure!(
        Sha256::of(index.config.as_bytes()) == index.sha256,
        "its config does not match its hash"
    );
    for digest in &index.downloads {
        let name = entry_name(digest);
        ensure!(
            consume(digest, &mut next()?)?,
            "{name} does not match its hash"
        );
    }
    Ok(index)
}

/// Whether the file begins as a bundle does, or is empty.
pub fn is_bundle(path: &Path) -> Result<bool> {
    let (name, mut start) = (Index::FILE.path.as_bytes(), Vec::new());
    File::open(path)?
        .take(name.len() as u64)
        .read_to_end(&mut start)?;
    Ok(name.starts_with(&start))
}
