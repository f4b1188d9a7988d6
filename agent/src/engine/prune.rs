//! Deciding what goes because the config no longer has it. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::Options;
use super::state::{Detail, Original, Record, State};
use crate::config::saved::Scope;
use crate::model::resource::{Component, Kind, ResourceId, Retention};
use crate::model::{Resources, etcd, unit_file};
use crate::types::Digest;

/// How much a run may remove.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Pruning {
    /// Without `--prune`.
    #[default]
    Cautious,
    /// With `--prune`.
    Confirmed,
    /// All goes, whichever config set it, and the node's credentials with it.
    Reset,
}

/// The generation that a rollback is leaving.
#[derive(Clone, Debug)]
pub struct Rejected {
    pub downloads: BTreeSet<Digest>,
}

#[derive(Debug, Default)]
pub struct Dropped {
    pub removed: Vec<ResourceId>,
    /// These stay on the node, but this scope no longer wants them.
    pub released: Vec<ResourceId>,
    pub warnings: Vec<String>,
}

pub fn decide(state: &State, wanted: &Resources, scope: &Scope, options: &Options) -> Dropped {
    let pruning = options.pruning;
    let mut dropped = Dropped::default();
    let is_cautious = pruning == Pruning::Cautious;
    let is_reset = pruning == Pruning::Reset;
    if scope.is_anonymous() && is_cautious {
        return dropped;
    }
    let gone: BTreeMap<&ResourceId, &Record> = (state.resources.iter())
        .filter(|(id, record)| (is_reset || record.scopes.contains(scope)) && !wanted.has(id))
        .collect();
    let is_taken_back = |id, component| {
        let rejected = options.rejected.as_ref();
        rejected.is_some_and(|it| is_rejected_binary(state, wanted, it, id, component))
    };
    let vital = |(id, record): (&_, &&Record)| match record.retention {
        Retention::Vital(of) if is_cautious && !is_taken_back(*id, of) => Some(of),
        _ => None,
    };
    let spared: BTreeSet<Component> = gone.iter().filter_map(vital).collect();
    dropped.warnings.extend(spared.iter().map(|component| {
        let name = component.name();
        format!(
            "the config no longer has {name}, which is left in place; pass --prune to remove it"
        )
    }));

    for (id, record) in gone {
        let other = record.scopes.iter().find(|other| *other != scope);
        match (record.retention, other) {
            (Retention::Vital(of) | Retention::PartOf(of), _) if spared.contains(&of) => {}
            _ if is_reset && (is_credential(id, record) || id.name == etcd::DATA_ACCESS) => {
                dropped.removed.push(id.clone())
            }
            (Retention::Kept, _) => dropped.released.push(id.clone()),
            _ if matches!(record.detail, Detail::Package { .. }) => {
                dropped.released.push(id.clone())
            }
            (_, Some(other)) if is_cautious => {
                let other = other.0.join(", ");
                log::info!("{id} is left in place, since a run of {other} also set it");
                dropped.released.push(id.clone());
            }
            // That config's next run would bring back a file, but pods may depend on a value now.
            (_, Some(other)) if id.kind == Kind::Sysctl && !is_reset => {
                let other = other.0.join(", ");
                (dropped.warnings).push(format!(
                    "{id} keeps its value, since a run of {other} also set it"
                ));
                dropped.released.push(id.clone());
            }
            _ => dropped.removed.push(id.clone()),
        }
    }
    dropped
}

/// Whether the asset `id` is a binary that the rejected generation brought, and the component has
/// another once it is gone.
fn is_rejected_binary(
    state: &State,
    wanted: &Resources,
    rejected: &Rejected,
    id: &ResourceId,
    component: Component,
) -> bool {
    let dropin = wanted.at(&unit_file::dropin_path(&component.unit()));
    let text = dropin.and_then(|it| it.bytes()).unwrap_or_default();
    let Some(program) = unit_file::program(&[String::from_utf8_lossy(text).into()]) else {
        return false;
    };
    let goes_with_it = (state.paths.get(&program))
        .is_some_and(|path| path.owners.contains(id) && path.original == Original::Nothing);
    let has_successor = (wanted.iter())
        .any(|it| it.id.kind == Kind::Asset && it.retention == Retention::Vital(component));
    matches!(state.detail(id), Some(Detail::Asset(it)) if rejected.downloads.contains(&it.digest))
        && (has_successor || !goes_with_it)
}

/// Whether a resource that outlives its config ties the node to its cluster, so `reset` removes it.
fn is_credential(id: &ResourceId, record: &Record) -> bool {
    let is_certificate = || [".crt", ".pem"].iter().any(|end| id.name.ends_with(end));
    record.detail == Detail::Sensitive || id.kind == Kind::File && is_certificate()
}
