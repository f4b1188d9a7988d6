//! Where the files go that nodeboot replaces, and that are not its own.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::ownership;
use super::run::Run;
use super::state::{Event, Original, OwnedPath, Written};
use crate::assets::Fingerprint;
use crate::host::Root;
use crate::host::fs::{self, At};
use crate::stored::files::{KEPT, ORIGINALS};
use crate::types::{AbsolutePath, Mode};

/// Where what was at `path` before nodeboot waits to be put back.
pub fn original(root: &Root, path: &AbsolutePath) -> Result<PathBuf> {
    let name = Fingerprint::of(path.as_str().as_bytes());
    root.locate(format!("{}/{}", ORIGINALS.path, name.as_str()))
}

/// Deletes what was at `path` before nodeboot, so that what is there now takes its place for good.
pub fn discard_original(root: &Root, path: &AbsolutePath) -> Result<()> {
    fs::remove(&original(root, path)?)
}

/// Makes `real` the original of `path`. The caller flushes the directories in `touched`.
pub fn save_original(
    root: &Root,
    path: &AbsolutePath,
    real: &Path,
    touched: &mut BTreeSet<PathBuf>,
) -> Result<()> {
    let backup = original(root, path)?;
    // A state that was moved aside has left one, which may be the only copy.
    if fs::inspect(&backup)?.is_some() && !ownership::are_alike(real, &backup)? {
        let copy = keep(root, path, &backup)?;
        log::warn!("an earlier original of {path} is kept as {copy}");
    }
    fs::create_dir(fs::parent(&backup), Mode::PRIVATE_DIR)?;
    fs::back_up(real, &backup)?;
    touched.insert(fs::parent(&backup).to_owned());
    Ok(())
}

/// What the saved original of `path` holds now. `None` if it is missing or cannot be read.
pub fn original_content(root: &Root, path: &AbsolutePath) -> Option<Written> {
    let backup = original(root, path).ok()?;
    ownership::written_at(&backup, &fs::inspect(&backup).ok()??)
}

/// Why a saved original cannot be put back.
#[derive(Clone, Copy)]
pub enum Fault {
    Missing,
    Damaged,
}

pub fn fault(root: &Root, path: &AbsolutePath, owned: &OwnedPath) -> Result<Option<Fault>> {
    if owned.original != Original::Saved {
        return Ok(None);
    }
    let backup = original(root, path)?;
    let Some(found) = fs::inspect(&backup)? else {
        return Ok(Some(Fault::Missing));
    };
    let is_sound = match &owned.original_content {
        Some(content) => ownership::written_at(&backup, &found).as_ref() == Some(content),
        None => found.is_file() || found.is_symlink(),
    };
    Ok((!is_sound).then_some(Fault::Damaged))
}

/// Records what the originals that 0.1.0 saved hold, so that damage from now on shows.
pub fn note_unchecked(run: &Run) {
    let unchecked = Vec::from_iter(
        (run.state.get().paths.iter())
            .filter(|(_, it)| it.original == Original::Saved && it.original_content.is_none())
            .map(|(path, owned)| (path.clone(), owned.clone())),
    );
    for (path, mut owned) in unchecked {
        owned.original_content = original_content(&run.root, &path);
        if owned.original_content.is_some() {
            run.state.note([Event::Path(path, Some(owned))]);
        }
    }
}

/// Copies `real`, a file or symlink that was found at `path`, to where nodeboot never deletes it.
/// The same content gets the same name, so repeating this takes no more room.
pub fn keep(root: &Root, path: &AbsolutePath, real: &Path) -> Result<String> {
    let content = match real.is_symlink() {
        true => Fingerprint::of((real.read_link().at("read", real)?.as_os_str()).as_bytes()),
        false => Fingerprint::of_file(real)?,
    };
    let version = Fingerprint::of(format!("{path} {}", content.as_str()).as_bytes());
    let name = format!("{}/{:.16}{path}", KEPT.path, version.as_str());
    let copy = root.locate(&name)?;
    if !ownership::are_alike(real, &copy)? {
        fs::create_dir(&root.follow(KEPT.path)?, Mode::PRIVATE_DIR)?;
        fs::create_dir(fs::parent(&copy), Mode::PRIVATE_DIR)?;
        fs::back_up(real, &copy)?;
    }
    fs::flush_dirs([fs::parent(&copy).to_owned()].into())?;
    Ok(name)
}
