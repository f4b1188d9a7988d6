//! A config with everything that it refers to, as the node keeps it for the daemon.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::values::{Secrets, Source};
use super::{Document, NodeConfig, Origins, Problems};
use crate::source::secret_store::SecretName;
use crate::stored::{self, Unreadable};

pub const PATH: &str = "/var/lib/nodeboot/config.json";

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
    pub secrets: Secrets,
    pub scope: Scope,
    pub origins: Origins,
    pub receipts: Vec<Receipt>,
    pub feed: Feed,
}

/// What the daemon needs to load the config's next version as this one was loaded.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Feed {
    /// With their pins and credentials. None if one of them cannot be read again.
    pub locations: Vec<String>,
    /// The text of `--facts`.
    pub facts: Option<String>,
}

/// Something that the node must remember once it accepts the config.
#[derive(Clone)]
pub enum Receipt {
    Signed { series: String, serial: u64 },
    SingleUse { name: SecretName, bytes: Vec<u8> },
}

#[derive(Serialize, Deserialize)]
struct Saved {
    scope: Scope,
    config: serde_json::Value,
    /// In base64.
    secrets: BTreeMap<Source, String>,
    #[serde(default)]
    feed: Feed,
}

fn has_credential_in_url(value: &serde_json::Value) -> bool {
    let is_signed = |url: url::Url| {
        url.scheme().starts_with("http") && url.query().is_some() || url.password().is_some()
    };
    match value {
        serde_json::Value::String(text) => text.parse().is_ok_and(is_signed),
        serde_json::Value::Array(items) => items.iter().any(has_credential_in_url),
        serde_json::Value::Object(fields) => fields.values().any(has_credential_in_url),
        _ => false,
    }
}

impl Loaded {
    pub fn to_saved(&self) -> String {
        self.saved_with(&self.secrets, self.feed.clone())
    }

    /// With references left unread. `None` if secrets are written in the config itself.
    pub fn to_saved_without_secrets(&self) -> Option<String> {
        // A translation is not saved whole, and must not be applied in part.
        let has_none = self.config.foreign.is_none()
            && self.config.inline_secrets().next().is_none()
            && !has_credential_in_url(&serde_json::json!(self.config));
        has_none.then(|| self.saved_with(&Secrets::default(), Feed::default()))
    }

    fn saved_with(&self, secrets: &Secrets, feed: Feed) -> String {
        let encode =
            |(source, value): (&Source, _)| (source.clone(), BASE64_STANDARD.encode(value));
        stored::encode(&Saved {
            scope: self.scope.clone(),
            config: serde_json::json!(self.config),
            secrets: secrets.0.iter().map(encode).collect(),
            feed,
        })
    }

    pub fn from_saved(bytes: &[u8], path: &str) -> Result<Self, Problems> {
        let damaged = || Problems::one(format!("{path} is damaged; run `nodeboot apply` again"));
        let saved: Saved = stored::decode(bytes).map_err(|cause| match cause {
            Unreadable::Damaged => damaged(),
            newer => Problems::one(format!("cannot use {path}: {newer}")),
        })?;
        let (config, origins) = NodeConfig::parse(vec![Document {
            name: path.into(),
            bytes: saved.config.to_string().into_bytes(),
        }])?;
        let decode = |(source, value)| Some((source, BASE64_STANDARD.decode(value).ok()?));
        let secrets = saved.secrets.into_iter().map(decode).collect::<Option<_>>();
        Ok(Self {
            config,
            secrets: Secrets(secrets.ok_or_else(damaged)?),
            scope: saved.scope,
            origins,
            receipts: Vec::new(),
            feed: saved.feed,
        })
    }
}
