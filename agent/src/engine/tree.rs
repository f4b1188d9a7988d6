//! Filling paths, in an order that survives a crash at any point:
//! save the originals, record the intent, stage, flush, rename, flush the directories.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::PoisonError;

use anyhow::{Result, bail};

use super::copies;
use super::kinds::immutable;
use super::ownership::{self, Found};
use super::reload::Unread;
use super::run::Run;
use super::state::{Detail, Event, Original, OwnedPath, Written};
use crate::assets::Fingerprint;
use crate::host::enablement::UNIT_DIRS;
use crate::host::fs::{self, Attributes};
use crate::model::resource::{Kind, ResourceId};
use crate::types::{AbsolutePath, Mode};

pub struct Placing<'a> {
    /// The resource that owns the path, and later releases it.
    pub owner: &'a ResourceId,
    pub path: &'a AbsolutePath,
    pub what: What<'a>,
}

#[derive(Clone, Copy)]
pub enum What<'a> {
    Bytes(&'a [u8], Attributes),
    /// A temporary file that has its mode and is flushed already.
    Staged(&'a Path),
    Symlink(&'a str),
    Directory(Attributes),
    /// The path is to be empty.
    Nothing,
    /// It is right as it is, and only gets this owner too.
    Shared,
}

impl What<'_> {
    /// `None` where an asset's own record says it.
    fn written(self) -> Option<Written> {
        match self {
            Self::Bytes(bytes, _) => Some(Written::File(Fingerprint::of(bytes))),
            Self::Symlink(target) => Some(Written::Link(target.into())),
            Self::Directory(attributes) => Some(Written::Directory(attributes.mode)),
            Self::Nothing => Some(Written::Nothing),
            Self::Staged(_) | Self::Shared => None,
        }
    }
}

/// Where `path` really is. Someone else's symlink to a directory serves as that directory.
pub fn real_path(run: &Run, path: &AbsolutePath, is_dir: bool) -> Result<PathBuf> {
    let id = || ResourceId::new(Kind::File, path);
    let is_our_link = || run.state.get().detail(&id()) == Some(&Detail::Link);
    match (is_dir && !is_our_link()).then(|| run.root.follow(path)) {
        Some(Ok(target)) if target.is_dir() => Ok(target),
        _ => run.root.locate(path),
    }
}

/// Whether a run made this directory, which begins private, and ended before it had its attributes.
pub fn is_half_made(run: &Run, path: &AbsolutePath, wanted: Attributes) -> Result<bool> {
    let is_ours = |owned: &OwnedPath| {
        // Two archives that give it different uids or gids would undo each other.
        let is_contested = owned.owners.len() > 1 && wanted.mode == Mode::PRIVATE_DIR;
        !matches!(owned.original, Original::Directory(_)) && !is_contested
    };
    if !run.state.get().paths.get(path).is_some_and(is_ours) {
        return Ok(false);
    }
    Ok(fs::inspect(&run.root.locate(path)?)?.is_some_and(|found| {
        // Below a setgid directory it has that bit too.
        let is_private = Attributes::of(&found).mode.bits() & 0o777 == Mode::PRIVATE_DIR.bits();
        found.is_dir() && is_private && !wanted.hold_for(&found)
    }))
}

/// Refuses a path that is blocked by something which nodeboot did not create.
pub fn check_fillable(run: &Run, path: &AbsolutePath, is_dir: bool) -> Result<()> {
    // A directory in `files` replaces a file, but the directory that an archive goes to does not.
    let is_archive = is_dir && run.resources.at(path).is_none();
    let is_ours = |path: &AbsolutePath| {
        let state = run.state.get();
        state.dirs.contains(path) || state.paths.contains_key(path)
    };
    let is_replaced = |path: &AbsolutePath| is_ours(path) || run.resources.at(path).is_some();
    let real = real_path(run, path, is_dir)?;
    let obstacle = match real.symlink_metadata() {
        Ok(found) if found.is_dir() && !is_dir && !is_ours(path) => dir_error(path),
        Ok(found) if found.is_file() && is_archive && !is_replaced(path) => not_dir_error(path),
        Ok(found) if is_special_file(&found) => special_file_error(path),
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            let exists = |above: &AbsolutePath| run.root.follow(above).is_ok_and(|p| p.exists());
            not_dir_error(&path.ancestors().find(exists).unwrap_or(path.clone()))
        }
        _ => return Ok(()),
    };
    // What is seen through a file or link of ours may be gone by the time that it matters.
    let is_real_dir = |above: &AbsolutePath| {
        let found = run.root.locate(above).and_then(|real| fs::inspect(&real));
        found.is_ok_and(|found| found.is_some_and(|found| found.is_dir()))
    };
    match (path.ancestors()).any(|above| is_replaced(&above) && !is_real_dir(&above)) {
        true => Ok(()),
        false => bail!(obstacle),
    }
}

fn is_special_file(found: &std::fs::Metadata) -> bool {
    !found.is_dir() && !found.is_file() && !found.is_symlink()
}

fn dir_error(path: &AbsolutePath) -> String {
    format!("{path} is a directory; move it away, or choose another path")
}

fn not_dir_error(path: &AbsolutePath) -> String {
    format!("{path} is not a directory; move it away, or choose another path")
}

fn special_file_error(path: &AbsolutePath) -> String {
    format!("{path} is a device, a socket or a pipe; choose another path")
}

pub fn concerns_systemd<'a>(run: &Run, mut paths: impl Iterator<Item = &'a AbsolutePath>) -> bool {
    run.root.is_live() && paths.any(|path| UNIT_DIRS.iter().any(|f| path.is_within(f)))
}

/// Carries out `placings`, parents first. `events` become durable before anything changes.
pub fn place(run: &Run, placings: &[Placing], mut events: Vec<Event>) -> Result<()> {
    let _guard = run.tree_lock.lock().unwrap_or_else(PoisonError::into_inner);
    let reals =
        (placings.iter()).map(|p| real_path(run, p.path, matches!(p.what, What::Directory(_))));
    let reals = reals.collect::<Result<Vec<_>>>()?;
    check_independent(placings, &reals)?;
    for (placing, real) in placings.iter().zip(&reals) {
        let is_leaf = !matches!(placing.what, What::Directory(_) | What::Shared);
        if is_leaf {
            immutable::lift(run, placing.path.as_str())?;
        }
        if is_leaf && fs::inspect(real)?.is_some_and(|found| found.is_dir()) {
            remove_spare_dirs(run, placing.path)?;
        }
    }
    let reloads = concerns_systemd(run, placings.iter().map(|placing| placing.path));
    events.extend(reloads.then_some(Event::ReloadPending(true)));
    record_intent(run, placings, &reals, &mut events)?;
    run.state.commit(events)?;
    let outcome = carry_out(placings, &reals);
    for placing in placings {
        match placing.what {
            _ if !concerns_systemd(run, [placing.path].into_iter()) => {}
            What::Nothing => *run.unread() = Unread::everything(),
            _ => run.unread().note(placing.path),
        }
    }
    outcome
}

/// The real paths were worked out beforehand, so a symlink among them could redirect another.
fn check_independent(placings: &[Placing], reals: &[PathBuf]) -> Result<()> {
    let links: HashMap<_, _> = (placings.iter().zip(reals))
        .filter(|(placing, _)| matches!(placing.what, What::Symlink(_)))
        .map(|(placing, real)| (real.as_path(), placing.path))
        .collect();
    for (placing, real) in placings.iter().zip(reals).filter(|_| !links.is_empty()) {
        if let Some(link) = real.ancestors().skip(1).find_map(|above| links.get(above)) {
            let path = placing.path;
            bail!("{path} would be written through the new symlink {link}");
        }
    }
    Ok(())
}

/// Saves what is about to be replaced, and adds the events that let a later run undo or finish.
fn record_intent(
    run: &Run,
    placings: &[Placing],
    reals: &[PathBuf],
    events: &mut Vec<Event>,
) -> Result<()> {
    let mut parents = HashSet::new();
    let mut backup_dirs = BTreeSet::new();
    for (Placing { owner, path, what }, real) in placings.iter().zip(reals) {
        if let Some(parent) = path.parent().filter(|it| parents.insert(it.clone())) {
            for dir in path.ancestors() {
                if fs::inspect(&run.root.locate(&dir)?)?.is_some() {
                    break;
                }
                events.push(Event::Directory(dir, true));
            }
            events.push(Event::Scratch(parent));
        }
        let existing = fs::inspect(real)?;
        let (owned, made_it) = {
            let state = run.state.get();
            (state.paths.get(*path).cloned(), state.dirs.contains(*path))
        };
        let is_dir = existing.as_ref().is_some_and(|found| found.is_dir());
        let is_ours = made_it || owned.iter().any(|it| it.original == Original::Nothing);
        if is_dir
            && !matches!(what, What::Directory(_) | What::Shared)
            && !(is_ours && fs::list(real)?.is_empty())
        {
            bail!(dir_error(path));
        }
        if existing.as_ref().is_some_and(is_special_file) {
            bail!(special_file_error(path));
        }
        let (original, replaced) = match (&owned, existing) {
            (Some(owned), _) if matches!(what, What::Shared) => {
                (owned.original, owned.written.clone())
            }
            (Some(owned), _) => {
                let own = prepare_to_replace(run, path, real, owned, &mut backup_dirs)?;
                (owned.original, Vec::from_iter(own))
            }
            (None, None) => (Original::Nothing, Vec::new()),
            (None, Some(_)) if is_dir && made_it => (Original::Nothing, Vec::new()),
            (None, Some(found)) if is_dir => {
                (Original::Directory(Attributes::of(&found)), Vec::new())
            }
            (None, Some(_)) => {
                copies::save_original(&run.root, path, real, &mut backup_dirs)?;
                (Original::Saved, Vec::new())
            }
        };
        // While the original is still in its place, the backup is a link to it and shares its edits.
        let is_in_place = original == Original::Saved
            && ownership::are_alike(real, &copies::original(&run.root, path)?)?;
        let original_content = match is_in_place {
            true => copies::original_content(&run.root, path),
            false => owned.as_ref().and_then(|it| it.original_content.clone()),
        };
        let mut next = OwnedPath {
            owners: (owned.iter().flat_map(|owned| &owned.owners))
                .chain([*owner])
                .cloned()
                .collect(),
            original,
            original_content,
            written: what.written().into_iter().chain(replaced).collect(),
            mode: owned.as_ref().and_then(|owned| owned.mode),
        };
        next.written.dedup();
        if owned.as_ref() != Some(&next) {
            events.push(Event::Path((*path).clone(), Some(next)));
        }
    }
    fs::flush_dirs(backup_dirs)
}

/// Keeps what is at an owned path, unless it is nodeboot's own: then it returns the record of that.
fn prepare_to_replace(
    run: &Run,
    path: &AbsolutePath,
    real: &Path,
    owned: &OwnedPath,
    touched: &mut BTreeSet<PathBuf>,
) -> Result<Option<Written>> {
    match ownership::identify(run, path, real, owned)? {
        Found::Ours(written) => return Ok(written),
        Found::Nothing => {}
        _ if fs::inspect(real)?.is_some_and(|found| found.is_dir()) => {}
        Found::Original if fs::inspect(&copies::original(&run.root, path)?)?.is_some() => {}
        Found::Original => copies::save_original(&run.root, path, real, touched)?,
        Found::Doubtful => keep_doubtful(run, path, real)?,
        Found::Foreign => {
            let copy = copies::keep(&run.root, path, real)?;
            run.warn(format!(
                "{path} was not as nodeboot wrote it; what was there is kept as {copy}"
            ));
        }
    }
    Ok(None)
}

pub fn keep_doubtful(run: &Run, path: &AbsolutePath, real: &Path) -> Result<()> {
    let copy = copies::keep(&run.root, path, real)?;
    log::info!("{path} may not be as nodeboot wrote it, so a copy is kept as {copy}");
    Ok(())
}

/// Removes the directories at or below `top` that nodeboot made, and that are now empty and unwanted.
/// Unless they are in the way this waits for the run's end, since a download may be staged in one.
pub fn remove_spare_dirs(run: &Run, top: &AbsolutePath) -> Result<()> {
    let spare: Vec<_> = {
        let state = run.state.get();
        let is_unwanted =
            |dir: &AbsolutePath| !state.paths.contains_key(dir) && run.resources.at(dir).is_none();
        (state.dirs.range(top..))
            .take_while(|dir| dir.as_str().starts_with(top.as_str()))
            .filter(|dir| dir.is_within(top) && is_unwanted(dir))
            .cloned()
            .collect()
    };
    let (mut touched, mut events) = (BTreeSet::new(), Vec::new());
    for dir in spare.into_iter().rev() {
        let real = run.root.locate(&dir)?;
        if fs::inspect(&real)?.is_some() {
            if !fs::remove_if_empty(&real) {
                continue;
            }
            touched.insert(fs::parent(&real).to_owned());
        }
        events.push(Event::Directory(dir, false));
    }
    fs::flush_dirs(touched)?;
    run.state.commit(events)
}

fn carry_out(placings: &[Placing], reals: &[PathBuf]) -> Result<()> {
    let mut touched = BTreeSet::new();
    let mut to_seal = Vec::new();
    let mut temporaries = Vec::new();
    let mut renames = Vec::new();
    for (placing, real) in placings.iter().zip(reals) {
        let parent = fs::parent(real);
        if touched.insert(parent.to_owned()) {
            let missing: Vec<_> = parent.ancestors().take_while(|p| !p.is_dir()).collect();
            for dir in missing.into_iter().rev() {
                fs::make_dir(dir, Mode::EXECUTABLE)?;
                touched.insert(fs::parent(dir).to_owned());
            }
        }
        let staged = match placing.what {
            What::Bytes(bytes, attributes) => {
                let staged = fs::stage(real, bytes)?;
                to_seal.push((staged.to_path_buf(), attributes));
                staged
            }
            What::Symlink(target) => fs::stage_symlink(real, Path::new(target))?,
            What::Staged(staged) => {
                renames.push((staged.to_owned(), real));
                continue;
            }
            What::Directory(attributes) => {
                if !fs::inspect(real)?.is_some_and(|found| found.is_dir()) {
                    fs::remove(real)?;
                    fs::make_dir(real, Mode::PRIVATE_DIR)?;
                }
                to_seal.push((real.clone(), attributes));
                continue;
            }
            What::Nothing => {
                fs::remove(real)?;
                continue;
            }
            What::Shared => continue,
        };
        renames.push((staged.to_path_buf(), real));
        temporaries.push(staged);
    }
    fs::finalize(to_seal.iter().map(|(path, wanted)| (&**path, *wanted)))?;
    for (staged, real) in renames {
        // An empty directory of ours may be in the way. For anything else this does nothing.
        fs::remove_if_empty(real);
        fs::rename(&staged, real)?;
    }
    fs::flush_dirs(touched)
}
