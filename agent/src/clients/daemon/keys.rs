//! What the holder of a cluster's keys and a control-plane node's daemon say about a key rotation.
//!
//! New keys travel only here. In etcd they would reach every snapshot, which the old keys open.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::pki::key_files::Keys;
use crate::pki::rotation::Rotation;
use crate::types::Source;

/// `GET`, or `POST` of a [`Rotation`], which the daemon keeps if it is newer than its own. Both are
/// answered by a [`KeyState`].
pub const KEYS: &str = "/v1/keys";
/// `GET` for anybody: the signed statement of what to trust, or null. `cluster-info` has it too.
pub const TRUST: &str = "/v1/trust";
/// The name in the client's certificate, from etcd's CA. No certificate on any disk has it, so a
/// client of etcd cannot ask.
pub const KEY_HOLDER: &str = "nodeboot key holder";

#[derive(Clone, Serialize, Deserialize)]
pub struct KeyState {
    pub member: String,
    pub members: BTreeSet<String>,
    /// `controlPlane.secrets`.
    pub source: Source,
    /// Those of the node's current generation.
    pub running: Keys,
    pub rotation: Option<Rotation>,
}
