//! What nodes merge before a config that their cluster holds: its lower layers. No I/O.
//!
//! There is nothing below a config that is published anywhere else.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::document::named;
use super::partial;
use crate::clients::cluster_config::Layers;
use crate::config::layer::Layer;
use crate::config::versions::Program;
use crate::config::{self, Document, NodeConfig, Problems, sparse};
use crate::node::{Machine, layers};
use crate::source::trust::signature::PublicKey;

const NAME: &str = "the cluster's lower layers";

#[derive(Default)]
pub struct Below {
    layer: Option<Layer>,
    /// With only what is set.
    written: Value,
    pub config: NodeConfig,
    /// For each kind of node that has this layer: its name, and its layers before and after this one.
    stacks: Vec<(String, Vec<Document>, Vec<Document>)>,
}

impl Below {
    pub fn of(layer: &Layer, stored: &Layers, signer: PublicKey) -> Result<Self> {
        let base = stored.get(&Layer::Base).ok_or_else(|| {
            Problems::one(
                "this cluster holds no config, since `nodeboot up` did not make it; give --to",
            )
        })?;
        if layers::verify(signer, &Layer::Base, base).is_err() {
            anyhow::bail!(Problems::one(
                "this key did not sign the cluster's config; check --key and --kubeconfig"
            ));
        }
        // Every node's own config has seeds, and the rules for a change depend on that.
        let own = json!({"discovery": {"seeds": ["seed.cluster.test"]}});
        let own = named(NAME, &own.to_string());
        let document = |it: &Layer| Some(named(&format!("cluster:{it}"), stored.get(it)?));
        let mut documents = vec![own.clone()];
        let is_merged = |it: &&Layer| stored.contains_key(it) && **it != Layer::Members;
        for lower in layer.below().iter().filter(is_merged) {
            layers::verify(signer, lower, &stored[lower])
                .context("publish that layer again first")?;
            documents.extend(document(lower));
        }
        let mut kinds = vec![
            ("control-plane nodes".into(), Layer::OF_CONTROL_PLANE.into()),
            ("workers".into(), Layer::of_worker(None, None)),
        ];
        for other in stored
            .keys()
            .chain((!stored.contains_key(layer)).then_some(layer))
        {
            kinds.extend(match other {
                Layer::Pool(pool) => Some((
                    format!("the pool {pool}"),
                    Layer::of_worker(Some(pool), None),
                )),
                Layer::ControlPlaneNode(name) => {
                    Some((name.to_string(), Layer::of_control_plane(Some(name))))
                }
                // Its pool is not known here, so it is checked only when its own layer changes.
                Layer::Worker(name) if other == layer => {
                    Some((name.to_string(), Layer::of_worker(None, Some(name))))
                }
                _ => None,
            });
        }
        let stack = |(kind, all): (String, Vec<Layer>)| {
            let (before, after) = all.split_at(all.iter().position(|it| it == layer)?);
            // The placeholder for a node's own name is not among the members.
            let after = after[1..].iter().filter(|it| **it != Layer::Members);
            let before = before.iter().filter(|it| **it != Layer::Members);
            let before = [own.clone()].into_iter().chain(before.filter_map(document));
            Some((kind, before.collect(), after.filter_map(document).collect()))
        };
        let (config, origins) = config::read::<NodeConfig>(documents, |_, _| ())?;
        Ok(Self {
            layer: Some(layer.clone()),
            written: sparse::of(&config, &origins),
            config,
            stacks: kinds.into_iter().filter_map(stack).collect(),
        })
    }

    /// `document`, after what is below it.
    pub fn under(&self, document: Document) -> Vec<Document> {
        let below = self
            .layer
            .as_ref()
            .map(|_| named(NAME, &self.written.to_string()));
        below.into_iter().chain([document]).collect()
    }

    /// For a config that may name other versions, and is then locked anew.
    pub fn without_lock(&self) -> Vec<Document> {
        let mut written = self.written.clone();
        let is_locked = |asset: &Value| {
            asset["version"].is_string()
                && Program::ALL.iter().any(|it| asset["name"] == it.asset())
        };
        if let Some(assets) = written.get_mut("assets").and_then(Value::as_array_mut) {
            assets.retain(|asset| !is_locked(asset));
        }
        Vec::from_iter(
            self.layer
                .as_ref()
                .map(|_| named(NAME, &written.to_string())),
        )
    }

    /// What nodes get with `text` on top.
    pub fn merged(&self, text: &str) -> Result<NodeConfig, Problems> {
        Ok(config::read(self.under(named("the joined config", text)), |_, _| ())?.0)
    }

    /// The same for each kind of node, with its higher layers too. Empty outside a cluster.
    pub fn by_kind(&self, text: &str) -> impl Iterator<Item = (&str, Vec<Document>)> {
        let own = named("the new config", text);
        (self.stacks.iter()).map(move |(kind, before, after)| {
            (
                kind.as_str(),
                [&before[..], std::slice::from_ref(&own), &after[..]].concat(),
            )
        })
    }

    /// Returns the warnings. Every layer is partial, so that is worth none.
    pub fn check(
        &self,
        machine: &Machine,
        documents: &[Document],
    ) -> Result<Vec<String>, Problems> {
        let mut warnings = partial::check(machine, documents)?;
        if self.layer.is_some() {
            warnings.retain(|it| !it.starts_with(partial::IS_PARTIAL) && !it.starts_with(NAME));
        }
        Ok(warnings)
    }

    /// Refuses what the nodes of this layer must not have in common.
    pub fn check_sections(&self, own: &NodeConfig) -> Result<(), Problems> {
        let Some(layer) = &self.layer else {
            return Ok(());
        };
        let (node, plane) = (&own.node, own.control_plane.as_ref());
        let cause = if layer.reaches_workers()
            && (plane.is_some()
                || own.etcd != Default::default()
                || own.discovery.writes_outside_dns())
        {
            "workers follow this layer too; publish `controlPlane`, `etcd` and outside DNS with --to cluster:control-plane"
        } else if node.name.is_some()
            || node.pool.is_some()
            || !node.addresses.is_empty() && !layer.is_of_one_node()
            || plane.is_some_and(|it| it.member.is_some())
        {
            "`node.name`, `node.addresses`, `node.pool` and `controlPlane.member` belong in a node's own \
             config, in /etc/nodeboot/config.d"
        } else if *layer != Layer::Members && plane.is_some_and(|it| !it.members.is_empty()) {
            "`controlPlane.members` has a layer of its own; publish it with --to cluster:members"
        } else {
            return Ok(());
        };
        Err(Problems::one(format!("cluster:{layer}: {cause}")))
    }

    /// What would go back to the older version of a lower layer, only because `own` leaves it out.
    pub fn downgrades(&self, current: &NodeConfig, own: &NodeConfig) -> Vec<String> {
        let falls = |program: Program| {
            let (from, to) = (current.version(program)?, self.config.version(program)?);
            (own.version(program).is_none() && to < from).then(|| {
                let key = program.key();
                format!("the config no longer sets `versions.{key}`, so nodes would go back from {from} to {to}")
            })
        };
        Program::ALL.into_iter().filter_map(falls).collect()
    }
}
