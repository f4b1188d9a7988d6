//! Giving paths up again, and putting back what was there before nodeboot.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::PoisonError;

use anyhow::Result;

use super::copies::{self, Fault};
use super::kinds::immutable;
use super::ownership::{self, Found};
use super::reload::Unread;
use super::run::Run;
use super::state::{Event, Original, OwnedPath};
use super::tree::{concerns_systemd, keep_doubtful, real_path, remove_spare_dirs};
use crate::host::fs;
use crate::model::resource::ResourceId;
use crate::stored::files::ORIGINALS;
use crate::types::{AbsolutePath, Mode};

/// Takes each owner off its path. A path with no owner left returns to how it was before nodeboot.
/// `events` become durable before anything changes.
pub fn release(
    run: &Run,
    mut paths: Vec<(&ResourceId, &AbsolutePath)>,
    mut events: Vec<Event>,
) -> Result<()> {
    if paths.is_empty() {
        return run.state.commit(events);
    }
    let _guard = run.tree_lock.lock().unwrap_or_else(PoisonError::into_inner);
    let reloads = concerns_systemd(run, paths.iter().map(|(_, path)| *path));
    events.extend(reloads.then_some(Event::ReloadPending(true)));
    let parents: BTreeSet<_> = paths.iter().filter_map(|(_, path)| path.parent()).collect();
    events.extend(parents.into_iter().map(Event::Scratch));
    run.state.commit(events)?;

    // Deepest first, so that directories are empty when their turn comes.
    paths.sort_by(|a, b| b.1.cmp(a.1));
    let mut touched = BTreeSet::new();
    let mut released = Vec::new();
    let outcome = paths.chunk_by(|a, b| a.1 == b.1).try_for_each(|group| {
        let path = group[0].1;
        let Some(before) = run.state.get().paths.get(path).cloned() else {
            return Ok(());
        };
        let mut owned = before.clone();
        (owned.owners).retain(|owner| group.iter().all(|(id, _)| *id != owner));
        if owned.owners.is_empty() {
            immutable::lift(run, path.as_str())?;
            restore(run, path, &before, &mut touched, &mut released)?;
        }
        let owned = Some(owned).filter(|owned| !owned.owners.is_empty());
        released.push(Event::Path(path.clone(), owned));
        anyhow::Ok(())
    });
    if reloads {
        *run.unread() = Unread::everything();
    }
    fs::flush_dirs(touched)?;
    run.state.commit(released)?;
    outcome
}

/// What is at an owned path, and where that is.
pub fn look_at(run: &Run, path: &AbsolutePath, owned: &OwnedPath) -> Result<(Found, PathBuf)> {
    let was_dir = matches!(owned.original, Original::Directory(_));
    let real = real_path(run, path, was_dir)?;
    Ok((ownership::identify(run, path, &real, owned)?, real))
}

pub fn left_in_place(path: &AbsolutePath) -> String {
    format!("{path} is not as nodeboot wrote it, so it is left in place")
}

/// Undoes what nodeboot did at `path`, and nothing else: it may well be on a read-only mount.
fn restore(
    run: &Run,
    path: &AbsolutePath,
    owned: &OwnedPath,
    touched: &mut BTreeSet<PathBuf>,
    events: &mut Vec<Event>,
) -> Result<()> {
    let (found, real) = look_at(run, path, owned)?;
    let is_dir = fs::inspect(&real)?.is_some_and(|found| found.is_dir());
    match (found, owned.original) {
        (Found::Original, Original::Saved) => {
            let backup = copies::original(&run.root, path)?;
            touched.insert(fs::parent(&backup).to_owned());
            fs::remove(&backup)
        }
        (Found::Nothing, Original::Saved) => put_back(run, path, &real, owned, touched),
        (Found::Nothing | Found::Original, _) => Ok(()),
        (Found::Ours(_), Original::Directory(attributes)) if is_dir => {
            fs::finalize([(real.as_path(), attributes)].into_iter())
        }
        (_, Original::Directory(_)) if is_dir => Ok(()),
        // A directory goes only once it is empty, whoever has changed it.
        (_, Original::Nothing) if is_dir => {
            events.push(Event::Directory(path.clone(), true));
            Ok(())
        }
        (_, Original::Saved) if is_dir => {
            remove_spare_dirs(run, path)?;
            if fs::remove_if_empty(&real) {
                return put_back(run, path, &real, owned, touched);
            }
            events.push(Event::Directory(path.clone(), true));
            keep_original(run, path, "a directory with files in it is in the way")
        }
        (Found::Foreign, _) => {
            run.warn(left_in_place(path));
            keep_original(run, path, "another file is in its place")
        }
        (found @ (Found::Ours(_) | Found::Doubtful), original) => {
            if found == Found::Doubtful {
                keep_doubtful(run, path, &real)?;
            }
            if original == Original::Saved {
                return put_back(run, path, &real, owned, touched);
            }
            touched.insert(fs::parent(&real).to_owned());
            fs::remove(&real)
        }
    }
}

fn put_back(
    run: &Run,
    path: &AbsolutePath,
    real: &Path,
    owned: &OwnedPath,
    touched: &mut BTreeSet<PathBuf>,
) -> Result<()> {
    let backup = copies::original(&run.root, path)?;
    touched.insert(fs::parent(real).to_owned());
    let Some(fault) = copies::fault(&run.root, path, owned)? else {
        if owned.original_content.is_none() {
            run.warn(format!(
                "the original of {path} is put back unchecked, since nodeboot 0.1.0 recorded no digest of it"
            ));
        }
        fs::create_dir(fs::parent(real), Mode::EXECUTABLE)?;
        return fs::rename(&backup, real);
    };
    // A run that was killed may have put it back already.
    let present = fs::inspect(real)?.and_then(|found| ownership::written_at(real, &found));
    if matches!(fault, Fault::Missing) && present.is_some() && present == owned.original_content {
        return Ok(());
    }
    run.warn(lost_original(path, real, fault));
    // One that cannot even be copied stays where it is.
    if let Fault::Damaged = fault
        && let Ok(copy) = copies::keep(&run.root, path, &backup)
    {
        run.warn(format!("the damaged backup of {path} is kept as {copy}"));
        touched.insert(fs::parent(&backup).to_owned());
        fs::remove(&backup)?;
    }
    // A dropped user's keys must go, but a system may not work without a file that a config replaced.
    match ownership::is_generated(real) {
        true => fs::remove(real),
        false => Ok(()),
    }
}

/// Says what becomes of `path`, which is at `real`, when its original cannot be put back.
pub fn lost_original(path: &AbsolutePath, real: &Path, fault: Fault) -> String {
    let fault = match fault {
        Fault::Missing => "missing",
        Fault::Damaged => "damaged",
    };
    let left = match real.symlink_metadata().is_ok() && !ownership::is_generated(real) {
        true => "what the config put there stays",
        false => "nothing is left there",
    };
    format!(
        "the original of {path} is not put back, since its backup in {} is {fault}; {left}, so \
         restore it from its package or from a backup of your own",
        ORIGINALS.path
    )
}

/// Moves an original that cannot be put back, if there is one, to the kept copies.
fn keep_original(run: &Run, path: &AbsolutePath, obstacle: &str) -> Result<()> {
    let backup = copies::original(&run.root, path)?;
    if fs::inspect(&backup)?.is_none() {
        return Ok(());
    }
    let copy = copies::keep(&run.root, path, &backup)?;
    run.warn(format!(
        "the original of {path} cannot be put back ({obstacle}); it is kept as {copy}"
    ));
    fs::remove(&backup)
}
