//! A config with everything that it refers to, as the node keeps it for the daemon.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::profile::Profile;
use super::{Document, Findings, NodeConfig, Origins, Problems, read, sparse};
use crate::pki::key_files::Keys;
use crate::pki::trust::Trust;
use crate::source::revision::Revision;
use crate::stored::{Stored, Unreadable, files};
use crate::types::{Reference, SecretName, Secrets, ShortDigest};

pub const PATH: &str = files::CONFIG.path;

/// Which config locations a run was given. A run prunes only what the same ones installed.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scope(pub Vec<String>);

impl Scope {
    /// Standard input, pipes and variables may hold an unrelated config each time.
    pub fn is_anonymous(&self) -> bool {
        self.0.iter().any(|location| location == "-")
    }
}

/// All that is needed to render the node, except for facts.
#[derive(Clone, Default)]
pub struct Loaded {
    pub config: NodeConfig,
    pub profile: Profile,
    pub secrets: Secrets,
    /// What a key rotation has made of the cluster's CA.
    pub trust: Option<Trust>,
    pub scope: Scope,
    pub origins: Origins,
    pub pending_records: Vec<PendingRecord>,
    pub feed: Feed,
    /// Of the documents that it was read from. They are not saved.
    pub revisions: Vec<Revision>,
    /// What a front end keeps for the run. Only `compat` can look inside.
    pub front_end: Option<Arc<dyn Any + Send + Sync>>,
}

/// What the daemon needs to load the config's next version as this one was loaded.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Feed {
    /// With their pins and credentials. None if one of them cannot be read again.
    pub locations: Vec<String>,
    /// The text of `--facts`.
    pub facts: Option<String>,
}

impl Feed {
    pub fn facts_file(&self) -> Option<Document> {
        self.facts.clone().map(|text| Document {
            name: "the saved --facts".into(),
            bytes: text.into(),
        })
    }
}

/// Something that the node must remember once it accepts the config.
#[derive(Clone)]
pub enum PendingRecord {
    Signed { series: String, serial: u64 },
    SingleUse { name: SecretName, bytes: Vec<u8> },
}

#[derive(Serialize, Deserialize)]
struct Saved {
    scope: Scope,
    config: serde_json::Value,
    /// Whether `config` holds only what was set. 0.1.0 spelled out every default.
    #[serde(default)]
    sparse: bool,
    /// In base64.
    secrets: BTreeMap<Reference, String>,
    #[serde(default)]
    feed: Feed,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trust: Option<Trust>,
}

impl Stored for Saved {
    const FILE: files::File = files::CONFIG;
}

impl Saved {
    fn open(mut self, path: &str) -> Result<Loaded, Problems> {
        if !self.sparse {
            sparse::drop_release_defaults(&mut self.config);
        }
        let document = Document {
            name: path.into(),
            bytes: self.config.to_string().into_bytes(),
        };
        let (config, mut origins) = read(vec![document], |config: &NodeConfig, findings| {
            *findings = Findings::new(true);
            config.check(findings);
        })?;
        origins.is_saved = true;
        let decode = |(source, value)| Some((source, BASE64_STANDARD.decode(value).ok()?));
        let secrets = self.secrets.into_iter().map(decode).collect::<Option<_>>();
        Ok(Loaded {
            config,
            secrets: Secrets(secrets.ok_or_else(|| damaged(path))?),
            scope: self.scope,
            origins,
            feed: self.feed,
            trust: self.trust,
            ..Loaded::default()
        })
    }
}

fn damaged(path: &str) -> Problems {
    Problems::one(format!("{path} is damaged; run `nodeboot apply` again"))
}

impl Loaded {
    /// The merged and checked `documents`, with the default profile.
    pub fn parse(documents: Vec<Document>) -> Result<Self, Problems> {
        let (config, origins) = NodeConfig::parse(documents)?;
        Ok(Self {
            config,
            origins,
            ..Self::default()
        })
    }

    pub fn documents(&self) -> Vec<ShortDigest> {
        self.revisions.iter().map(|revision| revision.id).collect()
    }

    /// `None` on a worker, and until they are read.
    pub fn keys(&self) -> Option<Keys> {
        self.config.control_plane.as_ref()?.keys(&self.secrets)
    }

    /// Tells the phases of key rotations apart, as far as they concern this node.
    pub fn keys_digest(&self) -> Option<ShortDigest> {
        (self.keys().as_ref().map(Keys::digest)).or(self.trust.as_ref().map(Trust::digest))
    }

    /// The secrets that are not behind a reference.
    pub fn inline_secrets(&self) -> impl Iterator<Item = &str> {
        (self.config.inline_secrets()).chain(self.profile.secrets.iter().map(String::as_str))
    }

    pub fn to_saved(&self) -> String {
        self.saved().to_stored()
    }

    /// With references left unread. `None` if secrets are written in the config itself.
    pub fn to_saved_without_secrets(&self) -> Option<String> {
        // A profile is not saved, and the config must not be applied without it.
        let config = serde_json::json!(self.config);
        let has_none = self.profile == Profile::default()
            && self.config.inline_secrets().next().is_none()
            && crate::sensitive::in_config(&config).is_empty();
        let saved = || Saved {
            secrets: BTreeMap::new(),
            feed: Feed::default(),
            ..self.saved()
        };
        has_none.then(|| saved().to_stored())
    }

    fn saved(&self) -> Saved {
        let encode =
            |(source, value): (&Reference, _)| (source.clone(), BASE64_STANDARD.encode(value));
        Saved {
            scope: self.scope.clone(),
            config: sparse::of(&self.config, &self.origins),
            sparse: true,
            secrets: self.secrets.0.iter().map(encode).collect(),
            feed: self.feed.clone(),
            trust: self.trust.clone(),
        }
    }

    pub fn from_saved(bytes: &[u8], path: &str) -> Result<Self, Problems> {
        let saved = Saved::from_stored(bytes).map_err(|cause| match cause {
            Unreadable::Damaged => damaged(path),
            newer => Problems::one(format!("cannot use {path}: {newer}")),
        })?;
        saved.open(path)
    }

    /// Whether `bytes` are no saved config at all, as opposed to a newer nodeboot's.
    pub fn is_damaged(bytes: &[u8]) -> bool {
        matches!(Saved::from_stored(bytes), Err(Unreadable::Damaged))
    }

    /// Whether both give the same node, however they are spelled.
    pub fn is_same(&self, other: &Self) -> bool {
        (&self.config, &self.secrets, &self.scope) == (&other.config, &other.secrets, &other.scope)
            && (&self.profile, &self.trust) == (&other.profile, &other.trust)
            && (self.feed == other.feed || !self.config.has_daemon())
    }

    /// Whether `bytes` may be this config as it was saved. Where they cannot tell a choice from
    /// a default, either will do.
    pub fn may_be_saved_as(&self, bytes: &[u8]) -> bool {
        Saved::from_stored(bytes).is_ok_and(|theirs| {
            let ours = Saved {
                sparse: theirs.sparse,
                ..self.saved()
            };
            matches!((ours.open(""), theirs.open("")), (Ok(ours), Ok(theirs)) if ours.is_same(&theirs))
        })
    }
}
