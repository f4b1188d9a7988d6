//! What `reset` removes besides the resources of the config: credentials, state and the cache.
//!
//! These directories may also hold other programs' files, so none is emptied completely.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Root, fs, saved};
use crate::config::control_plane::SERVICE_ACCOUNT_KEY;
use crate::model::join::KUBECONFIG;
use crate::stored::Stored;
use crate::stored::files::{self, CACHE_DIR, KEPT, ORIGINALS, OnReset, STATE_DIR};
use crate::types::Sha256;

const KUBELET_PKI: &str = "/var/lib/kubelet/pki";
/// Where the control plane's pods have the cluster's keys, relative to the root.
const KEY_DIRS: [&str; 2] = [
    "etc/kubernetes/kube-apiserver",
    "etc/kubernetes/kube-controller-manager",
];

/// kubelet's credentials, by the hash of each.
#[derive(Default, Serialize, Deserialize)]
struct Credentials {
    files: BTreeMap<String, Sha256>,
}

impl Stored for Credentials {
    const FILE: files::File = files::EARLIER_CREDENTIALS;
}

/// The files that kubelet writes for itself.
fn credentials(root: &Root) -> Result<Credentials> {
    let mut names = root.list(KUBELET_PKI)?;
    names.retain(|name| name.starts_with("kubelet"));
    let paths = names.iter().map(|name| format!("{KUBELET_PKI}/{name}"));
    let mut files = BTreeMap::new();
    for path in paths.chain([KUBECONFIG.into()]) {
        if fs::inspect(&root.locate(&path)?)?.is_some() && !root.follow(&path)?.is_dir() {
            let hash = Sha256::of(&root.read(&path)?.unwrap_or_default());
            files.insert(path, hash);
        }
    }
    Ok(Credentials { files })
}

/// Records the credentials of another tool's kubelet, before nodeboot sets up its own.
pub fn record_earlier_credentials(root: &Root) -> Result<()> {
    let (found, record) = (credentials(root)?, root.follow(Credentials::FILE.path)?);
    match found.files.is_empty() || record.exists() {
        true => Ok(()),
        false => saved::write(root, &found),
    }
}

/// Removes the credentials that nodeboot's kubelet made.
pub fn remove_credentials(root: &Root) -> Result<()> {
    let earlier: Credentials = saved::read(root)?.unwrap_or_default();
    for (path, hash) in credentials(root)?.files {
        match earlier.files.get(&path) == Some(&hash) {
            true => log::info!("{path} was there before nodeboot, and stays"),
            false => fs::remove_tree(&root.locate(&path)?)?,
        }
    }
    fs::remove_if_empty(&root.locate(KUBELET_PKI)?);
    Ok(())
}

/// Removes a config that nodeboot wrote, and the two directories above it if they are empty then.
pub fn remove_config(root: &Root, path: &str) -> Result<()> {
    let real = root.locate(path)?;
    fs::sweep(fs::parent(&real))?;
    fs::remove(&real)?;
    fs::flush_dir(fs::parent(&real))?;
    for dir in real.ancestors().skip(1).take(2) {
        fs::remove_if_empty(dir);
    }
    Ok(())
}

/// Removes the backups of the control plane's own key files, and no other backup.
pub fn remove_kept_keys(root: &Root) -> Result<()> {
    let kept = root.follow(KEPT.path)?;
    for version in fs::list(&kept)? {
        for dir in KEY_DIRS.map(|dir| kept.join(&version).join(dir)) {
            // A kept symlink may lead to anybody's files.
            let mut way = dir.ancestors().take_while(|path| *path != kept);
            if !dir.is_dir() || way.any(|path| path.is_symlink()) {
                continue;
            }
            for name in fs::list(&dir)?.iter().filter(|name| is_key(name)) {
                let copy = dir.join(name);
                fs::remove(&copy)?;
                log::info!("deleted {}", copy.display());
            }
            for above in dir.ancestors().take_while(|path| *path != kept) {
                fs::remove_if_empty(above);
            }
        }
    }
    Ok(())
}

fn is_key(name: &str) -> bool {
    ["ca.key", "encryption.yaml", SERVICE_ACCOUNT_KEY].contains(&name)
        || name.starts_with("own-") && name.ends_with(".key")
}

/// Removes the state, and the cache too, since assets may be private. The real paths in `spared`
/// stay. Returns warnings about what else is left.
pub fn remove_state(root: &Root, spared: &[PathBuf]) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    fs::sweep(&root.follow(ORIGINALS.path)?)?;
    for dir in [ORIGINALS.path, KEPT.path] {
        if !fs::remove_if_empty(&root.follow(dir)?) {
            warnings.push(format!(
                "{dir} stays, since it has files that nodeboot replaced and did not put back"
            ));
        }
    }
    for dir in [CACHE_DIR, STATE_DIR] {
        let real = root.follow(dir)?;
        fs::sweep(&real)?;
        for name in fs::list(&real)? {
            let (path, entry) = (format!("{dir}/{name}"), real.join(&name));
            if files::find(&path).is_some_and(|file| file.on_reset == OnReset::Keep) {
                continue;
            } else if is_ours(&path) {
                remove_all_but(entry, spared)?;
            } else if !spared.iter().any(|kept| kept.starts_with(&entry)) {
                warnings.push(format!("{path} stays, since nodeboot did not make it"));
            }
        }
        fs::remove_if_empty(&real);
    }
    Ok(warnings)
}

fn is_ours(path: &str) -> bool {
    // On a cloned disk, the former node's state has been renamed with this suffix.
    let path = path.split_once(".former-").map_or(path, |(own, _)| own);
    // A later release may have stored JSON files that this one does not know.
    files::find(path).is_some_and(|file| file.on_reset == OnReset::Delete)
        || path.starts_with(STATE_DIR) && path.ends_with(".json")
}

fn remove_all_but(path: PathBuf, spared: &[PathBuf]) -> Result<()> {
    if !spared.iter().any(|kept| kept.starts_with(&path)) {
        return fs::remove_tree(&path);
    }
    if !spared.contains(&path) {
        for name in fs::list(&path)? {
            remove_all_but(path.join(name), spared)?;
        }
    }
    Ok(())
}
