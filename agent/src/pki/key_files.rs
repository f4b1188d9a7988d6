//! The files of a cluster's secrets directory, as one value.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::encryption::EncryptionKeys;
use super::key_history::{KeyHistory, KeyName};
use super::{Authority, Issued, PrivateKey, Validity, pem, pin};
use crate::stored::files::ENCRYPTION_KEYS;
use crate::types::{Sha256, ShortDigest};

/// Each file's text by its name. A public file lists all that is trusted, the signing key first.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Keys(pub BTreeMap<String, String>);

pub(super) fn public_file(name: KeyName) -> String {
    match name {
        KeyName::ServiceAccount => format!("{}.pub", name.stem()),
        _ => format!("{}.crt", name.stem()),
    }
}

pub(super) fn private_file(name: KeyName) -> String {
    format!("{}.key", name.stem())
}

/// How [`KeyHistory`] names one block of a public file: a CA by its pin, and a key by its PEM.
pub(super) fn block_id(block: &str) -> String {
    pin::of_pem(block).unwrap_or_else(|_| block.into())
}

impl Keys {
    fn text(&self, file: &str) -> &str {
        self.0.get(file).map_or("", String::as_str)
    }

    /// The certificates or public keys that are trusted, as PEM.
    pub fn trusted(&self, name: KeyName) -> &str {
        self.text(&public_file(name))
    }

    pub(super) fn private(&self, name: KeyName) -> &str {
        self.text(&private_file(name))
    }

    pub fn authority(&self, name: KeyName) -> Issued {
        Issued {
            certificate: self.trusted(name).into(),
            key: self.private(name).into(),
        }
    }

    pub fn signer(&self, name: KeyName) -> Result<Authority> {
        Authority::load(self.trusted(name), self.private(name)).with_context(|| name.to_string())
    }

    /// The signing key as [`KeyHistory`] names it. A CA goes by its public key, so that its
    /// certificate can be issued again.
    pub fn id(&self, name: KeyName) -> Result<String> {
        match name {
            KeyName::ServiceAccount => Ok(PrivateKey::from_pem(self.private(name))
                .context(name)?
                .public_pem()),
            _ => pin::of_pem(&self.signer(name)?.certificate_pem()),
        }
    }

    /// The keys that a rotation has yet to stop trusting, one way or the other.
    pub fn half_rotated(&self) -> BTreeSet<KeyName> {
        let history = self.history().unwrap_or_default();
        let trusts_two = |name: &KeyName| {
            let trusted = pem::split(self.trusted(*name)).into_iter();
            let ids = trusted.map(|block| block_id(&block));
            ids.filter(|id| history.of(*name).contains(id)).count() > 1
        };
        KeyName::SIGNING.into_iter().filter(trusts_two).collect()
    }

    /// Of each CA that signs.
    pub fn validities(&self) -> Vec<(KeyName, Validity)> {
        let validity = |name| {
            Some((
                name,
                Validity::of(&self.signer(name).ok()?.certificate_pem())?,
            ))
        };
        KeyName::AUTHORITIES
            .into_iter()
            .filter_map(validity)
            .collect()
    }

    pub fn encryption(&self) -> Result<EncryptionKeys> {
        EncryptionKeys::parse(self.text(ENCRYPTION_KEYS.path).as_bytes())
    }

    pub(super) fn set_encryption(&mut self, keys: &EncryptionKeys) {
        self.0.insert(ENCRYPTION_KEYS.path.into(), keys.to_json());
    }

    pub fn history(&self) -> Result<KeyHistory> {
        Ok(self.encryption()?.history)
    }

    pub(super) fn edit_history(&mut self, edit: impl FnOnce(&mut KeyHistory)) -> Result<()> {
        let mut keys = self.encryption()?;
        edit(&mut keys.history);
        self.set_encryption(&keys);
        Ok(())
    }

    pub fn digest(&self) -> ShortDigest {
        Sha256::of(serde_json::json!(self).to_string().as_bytes()).into()
    }
}
