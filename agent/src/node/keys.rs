//! The rule that a control-plane node with etcd data keeps the keys which that data needs.

use anyhow::Result;

use super::generations;
use crate::config::Problems;
use crate::config::saved::Loaded;
use crate::host::Root;
use crate::host::etcd_disk::EtcdDisk;
use crate::host::etcd_keys::keys_needed_by;
use crate::model::cluster_keys;
use crate::pki::key_set::KeySet;

/// Refuses a config whose keys could not decrypt the data. No flag overrides it.
pub fn check(root: &Root, next: &Loaded) -> Result<(), Problems> {
    let Some(keys) = cluster_keys::of(next) else {
        return Ok(());
    };
    let current = generations::saved_config(root).ok();
    let needed = needed(root, current.as_ref(), next).map_err(|cause| {
        Problems::one(format!(
            "cannot tell which keys etcd's data needs: {cause:#}"
        ))
    })?;
    match keys.missing(&needed) {
        Some(missing) => Err(Problems::one(format!(
            "etcd's data {missing}. Copy the current secrets/ from another control-plane node or from \
             your backup, or run `nodeboot reset --wipe-data` to give this machine to another cluster"
        ))),
        None => Ok(()),
    }
}

/// Refuses a rollback past a phase of a rotation, which could trust a leaked key again.
pub(super) fn check_not_rotated(
    current: Option<&Loaded>,
    earlier: &Loaded,
) -> Result<(), Problems> {
    let step = |it: &Loaded| Some(it.keys()?.history().ok()?.step);
    match current.is_some_and(|it| it.trust != earlier.trust || step(it) != step(earlier)) {
        true => Err(Problems::one(
            "the cluster's keys have been rotated since the generation to return to; publish or apply the earlier config instead",
        )),
        false => Ok(()),
    }
}

/// Checks the keys, and notes beside etcd's data that it needs them from now on.
pub(super) fn accept(root: &Root, next: &Loaded) -> Result<()> {
    check(root, next)?;
    match cluster_keys::of(next).filter(|_| next.config.runs_etcd()) {
        Some(keys) => EtcdDisk::new(root, &next.config.etcd)?.record_keys(&keys.in_use),
        None => Ok(()),
    }
}

/// Data without a record of its keys (an external etcd's, or 0.1.0's) needs those of `current`.
fn needed(root: &Root, current: Option<&Loaded>, next: &Loaded) -> Result<KeySet> {
    let running = current.and_then(cluster_keys::of).unwrap_or_default();
    if !next.config.runs_etcd() {
        return Ok(running.in_use);
    }
    let disk = EtcdDisk::new(root, &next.config.etcd)?;
    match disk.contents() {
        Ok(contents) if !contents.has_data => return Ok(KeySet::new()),
        Ok(_) => {}
        // A volume that is not mounted yet holds the data of the current config.
        Err(_) => return Ok(running.in_use),
    }
    if let Some(recorded) = disk.recorded_keys()? {
        return Ok(recorded);
    }
    let named = keys_needed_by(&disk.database())?;
    // The current keys may be the wrong ones already, and must not lock the right ones out.
    Ok(match running.missing(&named) {
        Some(_) => named,
        None => &named | &running.in_use,
    })
}
