//! What earlier runs have installed, for those who need to know without a run.

use std::collections::BTreeSet;

use anyhow::Result;

use super::ledger::Ledger;
use super::state::{Detail, Record};
use crate::config::saved::Scope;
use crate::config::values::Digest;
use crate::host::Root;
use crate::model::resource::{Component, Retention};

/// The downloads that something on the node was installed from.
pub fn installed_downloads(root: &Root) -> Result<Vec<Digest>> {
    let digest = |record: &Record| match &record.detail {
        Detail::Asset(installed) => Some(installed.digest),
        Detail::Package { digest, .. } | Detail::Image { digest, .. } => Some(*digest),
        _ => None,
    };
    Ok(Ledger::open(root)?
        .state()
        .resources
        .values()
        .filter_map(digest)
        .collect())
}

/// The sets of config locations that have installed something.
pub fn scopes(root: &Root) -> Result<BTreeSet<Scope>> {
    let scopes = |record: &Record| record.scopes.clone();
    Ok(Ledger::open(root)?
        .state()
        .resources
        .values()
        .flat_map(scopes)
        .collect())
}

/// Whether nodeboot has set up kubelet.
pub fn has_kubelet(root: &Root) -> Result<bool> {
    let is_kubelet = |record: &Record| record.retention == Retention::Vital(Component::Kubelet);
    Ok(Ledger::open(root)?
        .state()
        .resources
        .values()
        .any(is_kubelet))
}
