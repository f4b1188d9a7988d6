//! The Secrets in which a cluster holds the layers of its nodes' config.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::StatusCode;
use serde_json::json;

use super::kubernetes::{Kubernetes, SECRETS, Secret, unless};
use crate::config::layer::Layer;
use crate::source::store::{Changed, Seen};
use crate::types::{Sha256, ShortDigest};

/// A Secret holds 1 MiB, and that for `rollout undo` has two configs, escaped.
pub const SIZE_LIMIT: usize = 256 << 10;
pub const SELECTOR: [(&str, &str); 1] = [("fieldSelector", "type=nodeboot/config")];

/// The signed text of each layer.
pub type Layers = BTreeMap<Layer, String>;

/// One layer's Secret, or the one with its previous copies.
pub struct Object {
    layer: Layer,
    name: String,
    kind: &'static str,
}

impl Object {
    pub fn config(layer: &Layer) -> Self {
        let name = match layer {
            // Not every pool's name is one that an object may have.
            Layer::Pool(name) => format!("pool-{}", ShortDigest::from(Sha256::of(name.as_bytes()))),
            other => other.to_string().replace('/', "-"),
        };
        Self {
            layer: layer.clone(),
            name: format!("nodeboot-config-{name}"),
            kind: "nodeboot/config",
        }
    }

    pub fn previous(layer: &Layer) -> Self {
        let Self { layer, name, .. } = Self::config(layer);
        let name = name.replacen("nodeboot-config", "nodeboot-previous", 1);
        let kind = "nodeboot/previous-configs";
        Self { layer, name, kind }
    }

    fn path(&self) -> Vec<&str> {
        [&SECRETS[..], &[&self.name]].concat()
    }

    pub async fn read(&self, api: &Kubernetes) -> Result<Seen> {
        let secret = api.get::<Secret>(&self.path()).await?;
        Ok(secret.map_or_else(Seen::default, |secret| Seen {
            bytes: Some(secret.decoded("text").unwrap_or_default().into()),
            version: Some(secret.metadata.resource_version),
        }))
    }

    /// Fails with [`Changed`] unless the Secret is still as it was `seen`.
    pub async fn replace(&self, api: &Kubernetes, seen: &Seen, text: &[u8]) -> Result<()> {
        let layer = BASE64_STANDARD.encode(self.layer.to_string());
        let secret = json!({
            "metadata": {"name": self.name, "resourceVersion": seen.version},
            "type": self.kind,
            "data": {"layer": layer, "text": BASE64_STANDARD.encode(text)},
        });
        let written = match seen.version {
            Some(_) => api.replace(&self.path(), &secret).await,
            None => api.create(&SECRETS, &secret).await.map(drop),
        };
        ensure!(unless(&[StatusCode::CONFLICT], written)?.is_some(), Changed);
        Ok(())
    }
}

/// Every layer, not yet verified, and the list's resource version.
pub async fn list(api: &Kubernetes) -> Result<(Layers, String)> {
    let (secrets, version) = api.list::<Secret>(&SECRETS, &SELECTOR).await?;
    let layer = |secret: &Secret| {
        let layer = secret.decoded("layer")?.parse().ok()?;
        (Object::config(&layer).name == secret.metadata.name).then_some(())?;
        Some((layer, secret.decoded("text")?))
    };
    Ok((secrets.iter().filter_map(layer).collect(), version))
}
