//! Finding the files that would be hidden if a disk were mounted over a directory.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::fs;
use super::temporary_containerd::holds_only_baked_images;

/// How far below a mount point etcd's data is looked for.
const ETCD_DEPTH: usize = 4;

/// The relative path of a file or link below `dir` that is not ours. Empty directories are ignored.
pub fn first_foreign_file(dir: &Path, is_ours: &dyn Fn(&Path) -> bool) -> Result<Option<PathBuf>> {
    if holds_only_baked_images(dir) {
        return Ok(None);
    }
    for name in fs::list(dir)? {
        let path = dir.join(&name);
        if path.is_dir() && !path.is_symlink() {
            if let Some(below) = first_foreign_file(&path, is_ours)? {
                return Ok(Some(Path::new(&name).join(below)));
            }
        } else if !is_ours(&path) {
            return Ok(Some(name.into()));
        }
    }
    Ok(None)
}

/// The directories below `dir` that have an etcd member's log, relative to it.
pub fn etcd_data(dir: &Path) -> Result<Vec<PathBuf>> {
    let (mut found, mut level) = (Vec::new(), vec![PathBuf::new()]);
    for _ in 0..=ETCD_DEPTH {
        for relative in std::mem::take(&mut level) {
            let real = dir.join(&relative);
            if has_etcd_log(&real)? {
                found.push(relative);
                continue;
            }
            let is_dir = |name: &String| real.join(name).is_dir() && !real.join(name).is_symlink();
            let dirs = fs::list(&real)?.into_iter().filter(is_dir);
            level.extend(dirs.map(|name| relative.join(name)));
        }
    }
    Ok(found)
}

pub fn has_etcd_log(data: &Path) -> Result<bool> {
    let names = fs::list(&data.join("member/wal"))?;
    Ok(names.iter().any(|name| name.ends_with(".wal")))
}

/// Whether another filesystem begins at `dir`.
pub fn is_mount_point(dir: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
    device(dir).is_some_and(|own| Some(own) != device(fs::parent(dir)))
}

pub fn would_hide(dir: &Path, hidden: &Path) -> String {
    let (hidden, dir) = (dir.join(hidden), dir.display());
    format!(
        "the disk would hide {}; stop what uses {dir} and move its files away, or give the disk another `path`",
        hidden.display()
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Mode;

    #[test]
    fn etcds_data_is_found_at_and_below_a_mount_point() {
        let tree = tempfile::tempdir().unwrap();
        for path in [
            "a/member/wal/0.wal",
            "b/c/member/wal/0.wal",
            "d/member/wal/x",
        ] {
            fs::write(&tree.path().join(path), b"", Mode::PRIVATE).unwrap();
        }
        assert_eq!(etcd_data(tree.path()).unwrap(), ["a", "b/c"].map(Path::new));
        assert_eq!(etcd_data(&tree.path().join("a")).unwrap(), [Path::new("")]);
    }
}
