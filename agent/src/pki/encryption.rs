//! The keys that encrypt Secrets in etcd.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::key_history::KeyHistory;
use super::key_set::{ClusterKeys, KeyId};
use crate::stored::{Stored, files};

const KEY_BYTES: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub struct EncryptionKeys {
    /// The first encrypts, and all decrypt. None is ever dropped, since snapshots need them.
    keys: Vec<Key>,
    rotation: RotationState,
    /// Of the other keys. It is here since a snapshot needs both, and every copy of the keys has this file.
    #[serde(default, skip_serializing_if = "KeyHistory::is_empty")]
    pub history: KeyHistory,
}

impl Stored for EncryptionKeys {
    const FILE: files::File = files::ENCRYPTION_KEYS;
}

#[derive(Clone, Serialize, Deserialize)]
struct Key {
    name: String,
    secret: String,
}

/// Every API server must be able to read with a key before any writes with it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RotationState {
    Idle,
    /// The last key is new, and only decrypts.
    Added,
    /// Only 0.1.0 writes this. The new key encrypts.
    Promoted,
}

impl Key {
    fn generate(number: usize) -> Result<Self> {
        // The random part keeps names unique if two copies of the directory are rotated separately.
        let name = format!("key{number}-{}", hex::encode(super::random::<3>()?));
        let secret = BASE64_STANDARD.encode(super::random::<KEY_BYTES>()?);
        Ok(Self { name, secret })
    }
}

impl EncryptionKeys {
    pub fn generate() -> Result<Self> {
        Ok(Self {
            keys: vec![Key::generate(1)?],
            rotation: RotationState::Idle,
            history: KeyHistory::default(),
        })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let keys = Self::from_stored(bytes).context("cannot use the file of encryption keys")?;
        let decode = |key: &Key| BASE64_STANDARD.decode(&key.secret);
        let is_sound = |key: &Key| decode(key).is_ok_and(|bytes| bytes.len() == KEY_BYTES);
        ensure!(
            !keys.keys.is_empty() && keys.keys.iter().all(is_sound),
            "expected encryption keys of {KEY_BYTES} bytes, in base64"
        );
        Ok(keys)
    }

    pub fn to_json(&self) -> String {
        self.to_stored()
    }

    /// The keys' names in order.
    pub fn names(&self) -> String {
        Vec::from_iter(self.keys.iter().map(|key| key.name.as_str())).join(",")
    }

    pub fn ids(&self) -> ClusterKeys {
        let ids = (self.keys.iter()).map(|key| KeyId::new(&key.name, &key.secret));
        let unused = usize::from(self.rotation == RotationState::Added && self.keys.len() > 1);
        ClusterKeys {
            held: ids.clone().collect(),
            in_use: ids.take(self.keys.len() - unused).collect(),
        }
    }

    /// These keys, and a new one that only decrypts.
    pub(super) fn with_new_key(mut self) -> Result<Self> {
        self.keys.push(Key::generate(self.keys.len() + 1)?);
        self.rotation = RotationState::Added;
        Ok(self)
    }

    /// Has the key from [`Self::with_new_key`] encrypt.
    pub(super) fn promoted(mut self) -> Self {
        self.keys.rotate_right(1);
        self.rotation = RotationState::Idle;
        self
    }

    /// The API server's EncryptionConfiguration. Unlike AES-GCM, secretbox has no write limit per key.
    pub fn configuration(&self) -> Value {
        json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{
                "resources": ["secrets"],
                "providers": [{"secretbox": {"keys": self.keys}}, {"identity": {}}],
            }],
        })
    }
}
