//! The names and fingerprints of the keys in a control-plane node's secrets directory.

use crate::config::saved::Loaded;
use crate::pki::key_history::KeyName;
use crate::pki::key_set::{ClusterKeys, KeyId};

/// `None` on a worker, and when the keys were not read or are damaged, which rendering reports.
pub fn of(loaded: &Loaded) -> Option<ClusterKeys> {
    let keys = loaded.keys()?;
    let encryption = keys.encryption().ok()?;
    let mut all = encryption.ids();
    for name in KeyName::SIGNING {
        let current = KeyId::new(name.stem(), &keys.id(name).ok()?);
        all.in_use.insert(current.clone());
        all.held.insert(current);
        // Data needs no key that a rotation has replaced: it only shows whose data it is.
        let rotated = encryption.history.of(name).iter();
        (all.held).extend(rotated.map(|id| KeyId::new(name.stem(), id)));
    }
    Some(all)
}
