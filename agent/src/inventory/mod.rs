//! `nodeboot cluster`: a cluster's whole life from one file.
//!
//! SSH brings a machine in and takes it out. Everything else goes through the cluster's API.

mod api;
pub mod apply;
mod arrival;
pub mod backup;
mod backup_file;
mod binary;
mod cluster;
mod composition;
pub mod definition;
pub mod host_side;
mod host_states;
pub mod keys;
pub mod observation;
pub mod plan;
mod progress;
mod records;
pub mod remote;
pub mod removal;
mod removal_layers;
mod ssh;
mod waiting;

pub use backup_file::{Decryption, Encryption};
pub use binary::Binaries;
pub use composition::Locking;
