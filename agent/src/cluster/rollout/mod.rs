//! The coordinator's side of a config change: which nodes may make it now. The node's side is in
//! `node/change`.

pub mod control;
pub(super) mod coordinator;
pub(super) mod decision;
pub mod drain;
pub mod halts;
mod labels_and_taints;
mod probing;
pub mod report;
#[cfg(test)]
mod simulation;
pub mod slot;
pub mod standalone;
mod steps;
pub mod summary;
