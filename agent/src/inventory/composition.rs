//! The signed layers that a cluster is to have, from those that it has and its cluster file.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::{Value, json};

use super::definition::{self, Definition};
use crate::assets::lock;
use crate::clients::cluster_config::{Layers, SIZE_LIMIT};
use crate::config::class::Class;
use crate::config::cluster_file::Host;
use crate::config::layer::Layer;
use crate::config::versions::Program;
use crate::config::{NodeConfig, Problems};
use crate::net::Deadline;
use crate::node::Machine;
use crate::setup::publish::several_layers;
use crate::setup::{lock_file, signing};
use crate::source::revision;
use crate::source::trust::signature::SigningKey;
use crate::types::Arch;

/// What turns versions into hashes, on the operator's machine.
pub struct Locking {
    pub machine: Machine,
    pub allow_http: bool,
}

/// This is also a part of the JSON of `cluster plan`.
#[derive(Clone, Serialize)]
pub struct ConfigChange {
    pub layers: Vec<LayerChange>,
    /// The worst of any host, as far as its two configs show.
    pub class: Class,
    pub reasons: Vec<String>,
}

#[derive(Clone, Serialize)]
pub struct LayerChange {
    pub layer: String,
    /// `None` if the cluster's text is no config.
    pub diff: Option<String>,
}

/// Sets a layer's `body`, and signs it if it is new.
pub fn put(layers: &mut Layers, layer: Layer, body: &str, key: &SigningKey) -> Result<()> {
    let present = layers.get(&layer).map(String::as_str);
    if body.len() > SIZE_LIMIT {
        bail!(Problems::one(format!(
            "the config for `{layer}` is over the limit of 256 KiB; give large files as `assets`"
        )));
    }
    if present.map(revision::body) != Some(body) {
        let signed = signing::layer(key, &layer, body, present)?;
        layers.insert(layer, signed);
    }
    Ok(())
}

/// Lays `changes` over a layer.
pub fn edit(layers: &mut Layers, layer: Layer, changes: &Value, key: &SigningKey) -> Result<()> {
    let body = definition::edited(
        &layer,
        layers.get(&layer).map_or("{}", String::as_str),
        changes,
    )?;
    put(layers, layer, &body, key)
}

/// `stored`, with the file's layers and these `seeds`. Every host's config is checked.
pub async fn compose(
    definition: &Definition,
    (stored, key): (&Layers, &SigningKey),
    (seeds, arches): (&BTreeSet<IpAddr>, &[Arch]),
    locking: &Locking,
) -> Result<Layers> {
    let mut next = stored.clone();
    edit(
        &mut next,
        Layer::Base,
        &json!({"discovery": {"seeds": seeds}}),
        key,
    )?;
    let mut wanted = definition.layers.clone();
    // What the file no longer has is emptied. Other nodes' layers are left alone.
    let is_the_files = |layer: &Layer| {
        !matches!(
            layer,
            Layer::Base | Layer::BaseControlPlane | Layer::Members
        )
    };
    for layer in definition.file.hosts.iter().flat_map(Host::layers) {
        if is_the_files(&layer) && stored.contains_key(&layer) {
            wanted
                .entry(layer)
                .or_insert_with_key(|it| definition::layer_text(it, &json!({})));
        }
    }
    // A node that is not in the file may need an architecture that the lock has.
    let locked = definition::merged(stored, &[Layer::Base, Layer::All]).map(|it| lock::arches(&it));
    let options = lock_file::Options::new(
        [arches, &locked.unwrap_or_default()].concat(),
        locking.allow_http,
    );
    for (layer, text) in wanted {
        let document = (&layer, definition::document(&layer, &text));
        let body = several_layers::locked(
            &locking.machine,
            document,
            (&next, key),
            &options,
            Deadline::NEVER,
        )
        .await;
        let body = body.map_err(|cause| {
            cause
                .downcast()
                .map_or_else(|other| other, |it| definition.locate(it).into())
        })?;
        put(&mut next, layer, &body, key)?;
    }
    definition.check(&next)?;
    Ok(next)
}

/// How `next` differs from `stored`. It refuses what a running host would refuse.
pub fn compare(
    definition: &Definition,
    stored: &Layers,
    next: &Layers,
) -> Result<ConfigChange, Problems> {
    let (mut worst, mut refusals) = ((Class::None, Vec::new()), BTreeSet::new());
    for host in definition.distinct_hosts(next) {
        let Ok(before) = definition::whole_config(stored, host) else {
            continue;
        };
        let (before, after) = (before.config, definition::whole_config(next, host)?.config);
        let given = definition::merged(&definition.layers, &host.layers())?;
        refusals.extend(several_layers::refusals(&before, &after));
        refusals.extend(unmeant_downgrades(&before, &after, &given));
        worst = std::cmp::max_by_key(
            several_layers::class_of(Some(&before), &after),
            worst,
            |it| it.0,
        );
    }
    if !refusals.is_empty() {
        let causes = Vec::from_iter(refusals).join("; ");
        return Err(Problems::one(format!(
            "a running cluster cannot take this config: {causes}"
        )));
    }
    let changed = next
        .iter()
        .filter(|(layer, text)| stored.get(layer) != Some(text));
    let layers = Vec::from_iter(changed.map(|(layer, text)| LayerChange {
        layer: layer.to_string(),
        diff: several_layers::diff(
            stored.get(layer).map_or("", |it| revision::body(it)),
            revision::body(text),
        ),
    }));
    Ok(ConfigChange {
        layers,
        class: worst.0,
        reasons: worst.1,
    })
}

/// What would go back to the cluster's first version, only because the file has stopped naming one.
fn unmeant_downgrades(before: &NodeConfig, after: &NodeConfig, given: &NodeConfig) -> Vec<String> {
    let falls = |program: Program| {
        let (from, to, key) = (
            before.version(program)?,
            after.version(program)?,
            program.key(),
        );
        (given.version(program).is_none() && to < from).then(|| {
            format!("it sets no `versions.{key}`, so nodes would go back from {from} to {to}")
        })
    };
    Program::ALL.into_iter().filter_map(falls).collect()
}
