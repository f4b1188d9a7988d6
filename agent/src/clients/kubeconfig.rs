//! Reading a kubeconfig on the node, with the files that it names.

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use url::Url;

use super::kubernetes::text;
use crate::config::yaml;
use crate::host::Root;

/// Certificates and keys are PEM.
pub struct Access {
    pub server: Url,
    pub authority: String,
    pub credential: Credential,
}

pub enum Credential {
    Certificate { certificate: String, key: String },
    Token(String),
}

impl Access {
    /// The first cluster and user, as kubelet's files have only one of each.
    pub fn read(root: &Root, path: &str) -> Result<Self> {
        let bytes = root
            .read(path)?
            .with_context(|| format!("there is no {path}"))?;
        let documents = yaml::documents(bytes).map_err(|_| anyhow!("{path} is not YAML"))?;
        let (_, file) = documents
            .first()
            .with_context(|| format!("{path} is empty"))?;
        let (cluster, user) = (&file["clusters"][0]["cluster"], &file["users"][0]["user"]);
        let material = |entry: &Value, key: &str| -> Result<String> {
            let bytes = match entry[key].as_str() {
                Some(named) => root
                    .read(named)?
                    .with_context(|| format!("there is no {named}"))?,
                None => BASE64_STANDARD
                    .decode(text(&entry[format!("{key}-data")]))
                    .unwrap_or_default(),
            };
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        Ok(Self {
            server: (text(&cluster["server"]).parse())
                .with_context(|| format!("{path} names no server"))?,
            authority: material(cluster, "certificate-authority")?,
            credential: match user["token"].as_str() {
                Some(token) => Credential::Token(token.into()),
                None => Credential::Certificate {
                    certificate: material(user, "client-certificate")?,
                    key: material(user, "client-key")?,
                },
            },
        })
    }
}
