//! The nodes' part in a key rotation: learning of each phase, and saying that they have it.

pub mod following;
pub mod retired;
mod service;

use serde::{Deserialize, Serialize};

use crate::types::ShortDigest;

pub use service::KeyService;

/// Which keys a node runs with. It is part of its report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyReport {
    /// `None` on a worker that knows of no rotation.
    pub digest: Option<ShortDigest>,
    /// What it has yet to replace.
    pub stale: Option<String>,
    /// On a control-plane node.
    pub daemon: Option<Listener>,
}

/// What a client needs to reach a daemon, besides its address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listener {
    pub cluster: String,
    pub port: u16,
}
