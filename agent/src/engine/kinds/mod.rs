//! For each kind of resource: how to see whether it differs, and how to make it right.

mod api_server_stop;
pub mod asset;
pub mod certificate;
pub mod entry;
pub mod hosts;
pub mod image;
pub mod immutable;
pub mod kernel;
pub mod package;
pub mod removal;
pub mod sysctl_restore;
mod tls_bootstrap;
pub mod unit;
pub mod unit_restore;

use super::report::{Action, Change};
use crate::model::resource::Resource;

/// What observing a resource found.
pub enum Verdict {
    Unchanged,
    Change(Change),
    /// It needs the running machine, and this is `--root`.
    Deferred,
    /// Left out by `--only`.
    Ignored,
    /// It could not even be observed.
    Broken(anyhow::Error),
}

impl Verdict {
    pub fn change(resource: &Resource, action: Action, detail: impl Into<String>) -> Self {
        Self::Change(Change::new(&resource.id, action, detail))
    }

    pub fn create(resource: &Resource, detail: impl Into<String>) -> Self {
        Self::change(resource, Action::Create, detail)
    }

    pub fn update(resource: &Resource, detail: impl Into<String>) -> Self {
        Self::change(resource, Action::Update, detail)
    }

    pub fn is_change(&self) -> bool {
        matches!(self, Self::Change(_))
    }
}
