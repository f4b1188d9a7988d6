//! Hashing bytes as they pass.

use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::Result;
use ring::digest::{Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

use crate::host::fs::At;
use crate::types::Digest;

pub(super) const BUFFER: usize = 256 * 1024;

/// Hashes what is read through it. ring is twice as fast as sha2 on CPUs without SHA extensions.
pub(super) struct Hashing<R> {
    inner: R,
    context: Context,
    expected: Digest,
}

impl<R: Read> Hashing<R> {
    /// Uses the algorithm of `expected`.
    pub fn new(inner: R, expected: &Digest) -> Self {
        let context = Context::new(match expected {
            Digest::Sha256(_) => &SHA256,
            Digest::Sha512(_) => &SHA512,
        });
        Self {
            inner,
            context,
            expected: *expected,
        }
    }

    /// Reads what is left, and returns the digest of everything.
    pub fn finish(mut self) -> io::Result<Digest> {
        let mut rest = BufReader::with_capacity(BUFFER, &mut self);
        io::copy(&mut rest, &mut io::sink())?;
        let mut found = self.expected;
        let bytes: &mut [u8] = match &mut found {
            Digest::Sha256(hash) => &mut hash.0,
            Digest::Sha512(hash) => &mut hash.0,
        };
        bytes.copy_from_slice(self.context.finish().as_ref());
        Ok(found)
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.context.update(&buffer[..count]);
        Ok(count)
    }
}

/// A file's digest, by the algorithm of `like`.
pub fn digest_of(path: &Path, like: &Digest) -> Result<Digest> {
    (std::fs::File::open(path).and_then(|file| Hashing::new(file, like).finish())).at("read", path)
}

pub fn has_digest(content: impl Read, digest: &Digest) -> io::Result<bool> {
    Ok(Hashing::new(content, digest).finish()? == *digest)
}

/// Tells whether an unpacked file has changed. It uses BLAKE3, which slows an install least.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(String);

impl Fingerprint {
    pub fn of_file(path: &Path) -> Result<Self> {
        let mut hasher = blake3::Hasher::new();
        (std::fs::File::open(path).and_then(|file| hasher.update_reader(file))).at("read", path)?;
        Ok(Self::from(&hasher))
    }

    pub fn of(bytes: &[u8]) -> Self {
        Self::from(&*blake3::Hasher::new().update(bytes))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&blake3::Hasher> for Fingerprint {
    fn from(hasher: &blake3::Hasher) -> Self {
        Self(hasher.finalize().to_string())
    }
}
