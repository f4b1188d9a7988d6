//! What an adoption has found on the worker, and how far it has come.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::programs::{Original, Program};
use crate::model::tuning::Policies;
use crate::stored::{Stored, files};

/// It is written before anything else changes, and removed last.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Adoption {
    pub phase: Phase,
    /// The locations of `--follow`, with their pins.
    pub follows: Vec<String>,
    pub programs: Vec<Program>,
    /// The units and drop-ins without which the node could not be handed back.
    pub unit_files: Vec<String>,
    /// The environment files that give kubelet its flags.
    pub flag_files: Vec<String>,
    pub policies: Policies,
    /// containerd's `state`.
    pub runtime_state: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    Adopting,
    Adopted,
    Undoing,
    /// The programs are ready for the original units, and nodeboot's files may go.
    Restoring,
    /// Only nodeboot's state is left.
    Restored,
}

impl Phase {
    pub fn is_undo(self) -> bool {
        !matches!(self, Self::Adopting | Self::Adopted)
    }
}

impl Adoption {
    pub fn files(&self) -> impl Iterator<Item = &Original> + Clone {
        self.programs.iter().flat_map(|program| &program.files)
    }
}

impl Stored for Adoption {
    const FILE: files::File = files::ADOPTION;
}
