//! What an adoption has found on the worker, and how far it has come.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::programs::Original;
use crate::model::tuning::Policies;
use crate::stored::{Stored, files};

/// It is written before anything else changes, and removed last.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Adoption {
    pub phase: Phase,
    /// The locations of `--follow`, with their pins.
    pub follows: Vec<String>,
    pub programs: Vec<Original>,
    /// The units and drop-ins without which the node could not be handed back.
    pub unit_files: Vec<String>,
    pub policies: Policies,
    /// containerd's `state`.
    pub runtime_state: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    Adopting,
    Adopted,
    /// The node's programs and kubelet's state are ready for the original units.
    Undoing,
}

impl Stored for Adoption {
    const FILE: files::File = files::ADOPTION;
}
