//! kubeadm's workers: one that runs already, and one that is to join.
//!
//! Each is translated once, into an ordinary `NodeConfig` that the node keeps. A `FrontEnd` would
//! read its input again at every run, and a join token expires.

pub mod discovery;
pub mod join;
pub mod join_config;
mod kubelet;
pub mod patches;
pub mod running;

pub use kubelet::without_removed_flags;

use crate::config::Problems;
use crate::host::Root;
use crate::host::running_service::{self, UnitText};
use crate::model::kubelet::UNIT;
use crate::model::{Resources, unit_file};

/// The drop-in from kubeadm's package, which has kubelet's command line.
const DROPIN: &str = "10-kubeadm.conf";

/// kubeadm's drop-in, if the machine has one that sets the command.
pub fn dropin(root: &Root) -> Option<UnitText> {
    let path = running_service::dropins(root, UNIT).remove(DROPIN)?;
    (UnitText::read(root, path).ok()).filter(|it| unit_file::sets_command(&it.text))
}

/// Refuses a config whose kubelet would never run, since that drop-in has the last word.
pub fn refuse_override(root: &Root, resources: &Resources) -> Result<(), Problems> {
    let starts_kubelet = resources.at(&unit_file::dropin_path(UNIT)).is_some();
    let is_hidden = (resources.at(&unit_file::path(&format!("{UNIT}.d/{DROPIN}")))).is_some();
    match dropin(root).filter(|_| starts_kubelet && !is_hidden) {
        Some(UnitText { path, .. }) => Err(Problems::one(format!(
            "{path} would override kubelet's command; `nodeboot adopt` takes over a worker that \
             kubeadm made, and on any other machine remove that file"
        ))),
        None => Ok(()),
    }
}
