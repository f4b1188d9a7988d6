//! The steps of `publish`, for a caller that changes several layers of a cluster's config at once.

use anyhow::Result;

use super::below::Below;
use super::previous::Previous;
use super::published::Published;
use super::{class, document};
use crate::clients::cluster_config::{Layers, Object};
use crate::clients::kubernetes::Kubernetes;
use crate::config::class::Class;
use crate::config::layer::Layer;
use crate::config::{Document, NodeConfig};
use crate::net::Deadline;
use crate::node::{Machine, layers};
use crate::setup::lock_file;
use crate::source::revision::Revision;
use crate::source::store::{Changed, Seen};
use crate::source::trust::signature::SigningKey;
use crate::types::Location;

pub use super::class::of as class_of;
pub use super::diff::of as diff;

fn published(layer: &Layer, seen: Seen, key: &SigningKey) -> Published {
    Published::new(seen, &Location::Path(layers::path(layer).into()), Some(key))
}

/// The text that `document` gets as `layer`, with any lock that the `stored` layers below it lack.
pub async fn locked(
    machine: &Machine,
    (layer, document): (&Layer, Document),
    (stored, key): (&Layers, &SigningKey),
    locking: &lock_file::Options,
    deadline: Deadline,
) -> Result<String> {
    let below = Below::of(layer, stored, key.public())?;
    let bytes = stored.get(layer).map(|text| text.clone().into());
    let published = published(
        layer,
        Seen {
            bytes,
            version: None,
        },
        key,
    );
    let draft = document::Draft::new(machine, &below, vec![document])?;
    draft
        .locked(machine, (&below, &published), locking, deadline)
        .await
}

/// Why a node with the config `current` would not take `next`.
pub fn refusals(current: &NodeConfig, next: &NodeConfig) -> Vec<String> {
    let (class, reasons) = class::of(Some(current), next);
    let refused = reasons.into_iter().filter(|_| class == Class::Refused);
    refused
        .chain(class::minor_downgrade(current, next))
        .collect()
}

/// Stores the signed `text`, and keeps the one that it `replaces` for `rollout undo`. Fails with
/// [`Changed`] if the cluster has a third one.
pub async fn replace(
    api: &Kubernetes,
    key: &SigningKey,
    layer: &Layer,
    replaces: Option<&str>,
    text: &str,
) -> Result<()> {
    let (config, previous) = (Object::config(layer), Object::previous(layer));
    let (kept, seen) = (previous.read(api).await?, config.read(api).await?);
    // The answer to an earlier attempt may have been lost.
    if seen.bytes.as_deref() == Some(text.as_bytes()) {
        return Ok(());
    }
    anyhow::ensure!(
        seen.bytes.as_deref() == replaces.map(str::as_bytes),
        Changed
    );
    let copies = Previous::read(&kept, Some(key)).unwrap_or_default();
    let next = Revision::of(text.as_bytes()).id;
    if let Some(copies) = copies.before_publishing(&published(layer, seen.clone(), key), next) {
        previous
            .replace(api, &kept, &copies.to_bytes(Some(key))?)
            .await?;
    }
    config.replace(api, &seen, text.as_bytes()).await
}
