//! Downloaded files and archives.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use super::Verdict;
use crate::assets::{self, Fingerprint, Item, Request, Shape, Staged};
use crate::engine::ownership;
use crate::engine::path_handover::Handover;
use crate::engine::releasing;
use crate::engine::report::Action;
use crate::engine::run::Run;
use crate::engine::state::{AssetEntry, Detail, Event, Installed, Stamp};
use crate::engine::tree::{self, Placing, What};
use crate::host::fs::{self, At, Attributes};
use crate::model::resource::{Asset, ModeRule, Placement, Resource, ResourceId, Spec, Tolerance};
use crate::types::{AbsolutePath, Digest, Mode};

fn installed(asset: &Asset, entries: BTreeMap<AbsolutePath, AssetEntry>) -> Installed {
    Installed {
        digest: asset.download.digest,
        placement: Fingerprint::of(serde_json::json!(asset.placement).to_string().as_bytes()),
        entries,
    }
}

fn recorded(run: &Run, id: &ResourceId) -> Option<Installed> {
    match run.state.get().detail(id) {
        Some(Detail::Asset(installed)) => Some(installed.clone()),
        _ => None,
    }
}

fn is_current(record: &Installed, asset: &Asset) -> bool {
    let wanted = installed(asset, BTreeMap::new());
    (record.digest, &record.placement) == (wanted.digest, &wanted.placement)
}

/// An archive does not write a path that another resource sets by name.
fn is_overridden(run: &Run, id: &ResourceId, path: &AbsolutePath) -> bool {
    run.resources.at(path).is_some_and(|other| other.id != *id)
}

/// The paths that it fills, as far as they are known, and whether each is a directory.
pub fn paths(run: &Run, id: &ResourceId, asset: &Asset) -> Vec<(AbsolutePath, bool)> {
    match recorded(run, id).filter(|record| is_current(record, asset)) {
        None => Vec::new(),
        Some(record) => (record.entries.into_iter())
            .filter(|(path, _)| !is_overridden(run, id, path))
            .map(|(path, entry)| (path, matches!(entry.shape, Shape::Directory(_))))
            .collect(),
    }
}

pub fn observe(run: &Run, resource: &Resource, asset: &Asset) -> Result<Verdict> {
    let verdict = compare(run, resource, asset)?;
    if verdict.is_change() {
        let is_archive = matches!(asset.placement, Placement::Archive(_));
        tree::check_fillable(run, asset.placement.path(), is_archive)?;
    }
    Ok(verdict)
}

fn compare(run: &Run, resource: &Resource, asset: &Asset) -> Result<Verdict> {
    let target = asset.placement.path();
    let earlier = recorded(run, &resource.id);
    let action = earlier.as_ref().map_or(Action::Create, |_| Action::Update);
    let detail = format!("{} to {target}", asset.download.digest);
    let install = Verdict::change(resource, action, detail);
    let (mut record, is_guess) = match (earlier, &asset.placement) {
        (Some(record), _) if is_current(&record, asset) => (record, false),
        // The file may be there already, as in an image that was baked by other means.
        (None, Placement::File(path, mode)) => {
            let shape = Shape::File(file_mode(run, asset, *mode)?.into(), None);
            let entries = [(path.clone(), AssetEntry::new(shape))];
            (installed(asset, entries.into()), true)
        }
        _ => return Ok(install),
    };
    for (path, entry) in &mut record.entries {
        if !is_overridden(run, &resource.id, path)
            && !may_stay(run, resource, path, entry)?
            && !verify(run, path, entry, &record.digest)?
        {
            return Ok(match is_guess {
                true => install,
                false => Verdict::change(resource, action, format!("{path} is missing or altered")),
            });
        }
    }
    run.state.note(run.record(resource, Detail::Asset(record)));
    note_mode(run, asset);
    Ok(Verdict::Unchanged)
}

/// Whether the asset lets other programs replace `entry`, and a usable file is at `path`.
fn may_stay(
    run: &Run,
    resource: &Resource,
    path: &AbsolutePath,
    entry: &AssetEntry,
) -> Result<bool> {
    // Without a stamp it was never installed, and what is there may be the version before.
    let (Tolerance::ReplacedFiles, Shape::File(attributes, _), Some(_)) =
        (resource.tolerance, &entry.shape, entry.stamp)
    else {
        return Ok(false);
    };
    let is_program = |mode: Mode| mode.bits() & 0o100 != 0;
    Ok(fs::inspect(&run.root.locate(path)?)?.is_some_and(|found| {
        let runs = is_program(Attributes::of(&found).mode);
        found.is_file() && found.len() > 0 && (runs || !is_program(attributes.mode))
    }))
}

fn note_mode(run: &Run, asset: &Asset) {
    if let Placement::File(path, mode) = &asset.placement {
        let is_chosen = asset.mode_rule == ModeRule::Exactly;
        ownership::note_mode(run, path, is_chosen.then_some(*mode));
    }
}

/// A single file's `mode`, as far as its rule allows for the file that is there now.
fn file_mode(run: &Run, asset: &Asset, mode: Mode) -> Result<Mode> {
    let path = asset.placement.path();
    match fs::inspect(&run.root.locate(path)?)?.filter(|found| found.is_file()) {
        Some(found) => ownership::allowed_mode(run, path, &found, asset.mode_rule, mode),
        None => Ok(mode),
    }
}

/// Whether `path` is as `entry` says. A file is hashed only if its stamp is new.
fn verify(run: &Run, path: &AbsolutePath, entry: &mut AssetEntry, digest: &Digest) -> Result<bool> {
    let real = tree::real_path(run, path, matches!(entry.shape, Shape::Directory(_)))?;
    let Some(found) = fs::inspect(&real)? else {
        return Ok(false);
    };
    Ok(match &entry.shape {
        Shape::Directory(attributes) => {
            found.is_dir() && !tree::is_half_made(run, path, *attributes)?
        }
        Shape::Symlink(target) => {
            found.is_symlink() && real.read_link().at("read", &real)? == Path::new(target)
        }
        Shape::File(attributes, _) if !found.is_file() || !attributes.hold_for(&found) => false,
        Shape::File(..) if entry.stamp == Some(Stamp::of(&found)) => true,
        Shape::File(_, fingerprint) => {
            log::debug!("hashing {path}");
            entry.stamp = Some(Stamp::of(&found));
            match fingerprint {
                Some(fingerprint) => Fingerprint::of_file(&real)? == *fingerprint,
                None => assets::digest_of(&real, digest)? == *digest,
            }
        }
    })
}

/// The nearest directory that exists at or above the asset's, so that a failure leaves no new one.
fn staging_dir(run: &Run, asset: &Asset) -> Result<AbsolutePath> {
    let path = asset.placement.path();
    let own = matches!(asset.placement, Placement::Archive(_)).then(|| path.clone());
    let mut dirs = own.into_iter().chain(path.ancestors());
    let nearest = dirs.find(|dir| run.root.follow(dir).is_ok_and(|real| real.is_dir()));
    nearest.context("the root directory is gone")
}

/// Downloads, verifies and stages it. Nothing has its final name yet.
pub async fn fetch(run: &Run, asset: &Asset) -> Result<Staged> {
    let near = tokio::task::block_in_place(|| {
        let dir = staging_dir(run, asset)?;
        if !run.state.get().scratch.contains(&dir) {
            run.state.commit([Event::Scratch(dir.clone())])?;
        }
        run.root.follow(dir)
    })?;
    let request = Request {
        name: &asset.name,
        download: &asset.download,
    };
    match &asset.placement {
        Placement::File(path, mode) => {
            let mode = file_mode(run, asset, *mode)?;
            run.fetcher.file(request, path, mode, &near).await
        }
        Placement::Archive(extract) => run.fetcher.archive(request, extract, &near).await,
    }
}

pub fn apply(
    run: &Run,
    resource: &Resource,
    asset: &Asset,
    staged: &Staged,
    handover: &Handover,
) -> Result<()> {
    // One at a time, so that each sees the paths of those before it.
    static LOCK: Mutex<()> = Mutex::new(());
    let _guard = LOCK.lock().unwrap_or_else(PoisonError::into_inner);

    let id = &resource.id;
    let entry = |item: &Item| (item.path.clone(), AssetEntry::new(item.shape.clone()));
    let mut record = installed(asset, staged.items.iter().map(entry).collect());
    let mut staying = HashSet::new();
    let earlier = recorded(run, id).filter(|earlier| is_current(earlier, asset));
    for (path, entry) in earlier.into_iter().flat_map(|earlier| earlier.entries) {
        if may_stay(run, resource, &path, &entry)? {
            staying.insert(path.clone());
            record.entries.insert(path, entry);
        }
    }
    // What the old version had goes first, where the new one has nothing or needs a directory.
    let is_stale = |path: &&AbsolutePath| match record.entries.get(*path) {
        Some(new) if matches!(new.shape, Shape::Directory(_)) => {
            (run.root.locate(path)).is_ok_and(|real| real.is_symlink() || real.is_file())
        }
        other => other.is_none(),
    };
    let stale: HashSet<_> = run.owned_by(id).iter().filter(is_stale).collect();
    let items: Vec<_> = (staged.items.iter())
        .filter(|item| !is_overridden(run, id, &item.path) && !staying.contains(&item.path))
        .collect();
    let wanted = (items.iter()).map(|item| (&item.path, matches!(item.shape, Shape::Directory(_))));
    let in_the_way = handover.in_the_way(run, wanted);
    if let Placement::Archive(extract) = &asset.placement {
        let going = stale.iter().chain(&in_the_way).copied().collect();
        check_contained(run, &extract.to, &items, &going)?;
    }
    let shared = shared_paths(run, id, &items)?;
    handover.free(run, &in_the_way)?;
    if !stale.is_empty() {
        let paths = stale.iter().map(|path| (id, *path)).collect();
        releasing::release(run, paths, run.pending_restarts(id))?;
    }

    let mut placings = Vec::new();
    for item in items {
        let (path, shape) = (&item.path, &item.shape);
        let what = match shape {
            // Directories that exist, such as /usr/local/bin, keep their owner and mode.
            Shape::Directory(attributes)
                if tree::real_path(run, path, true)?.is_dir()
                    && !tree::is_half_made(run, path, *attributes)? =>
            {
                let state = run.state.get();
                if !state.paths.contains_key(path) && !state.dirs.contains(path) {
                    continue;
                }
                What::Shared
            }
            Shape::Directory(attributes) => What::Directory(*attributes),
            // Replacing another archive's identical file would only invalidate that one's stamp.
            _ if shared.contains(path)
                && fs::inspect(&run.root.locate(path)?)?.is_some()
                && verify(
                    run,
                    path,
                    &mut AssetEntry::new(shape.clone()),
                    &record.digest,
                )? =>
            {
                What::Shared
            }
            Shape::Symlink(target) => What::Symlink(target),
            Shape::File(..) => What::Staged(item.content.as_deref().context("nothing staged")?),
        };
        let owner = id;
        placings.push(Placing { owner, path, what });
    }
    let mut events = run.pending_restarts(id);
    events.extend(run.record(resource, Detail::Asset(record.clone())));
    tree::place(run, &placings, events)?;

    for Placing { path, what, .. } in &placings {
        if let (What::Staged(_), Some(entry)) = (what, record.entries.get_mut(*path)) {
            let found = fs::inspect(&run.root.locate(path)?)?;
            entry.stamp = found.as_ref().map(Stamp::of);
        }
    }
    run.state.note(run.record(resource, Detail::Asset(record)));
    note_mode(run, asset);
    Ok(())
}

/// Refuses entries that a symlink already on the disk would carry out of `destination`.
fn check_contained(
    run: &Run,
    destination: &AbsolutePath,
    items: &[&Item],
    stale: &HashSet<&AbsolutePath>,
) -> Result<()> {
    let inside = run.root.follow(destination)?;
    let parents: HashSet<_> = items.iter().filter_map(|item| item.path.parent()).collect();
    for parent in parents {
        // Below a link that is about to go, only the way to that link counts.
        let chain = std::iter::once(parent.clone()).chain(parent.ancestors());
        let is_link = |path: &AbsolutePath| run.root.locate(path).is_ok_and(|p| p.is_symlink());
        let going = (chain.filter(|path| stale.contains(path) && is_link(path))).last();
        let lasting = going.and_then(|path| path.parent()).unwrap_or(parent);
        ensure!(
            !lasting.is_within(destination) || run.root.follow(&lasting)?.starts_with(&inside),
            "a symlink at or above {lasting} would carry entries outside {destination}; remove it, or extract elsewhere"
        );
    }
    Ok(())
}

/// The paths that another archive of this config has too. That is fine only with the same content.
fn shared_paths<'a>(
    run: &Run,
    id: &ResourceId,
    items: &[&'a Item],
) -> Result<HashSet<&'a AbsolutePath>> {
    let state = run.state.get();
    let mut shared = HashSet::new();
    let is_dir = |item: &Item| matches!(item.shape, Shape::Directory(_));
    for item in items.iter().filter(|item| !is_dir(item)) {
        let owned = state.paths.get(&item.path);
        let owners = owned.into_iter().flat_map(|it| &it.owners);
        for other in owners.filter(|other| *other != id) {
            if let Some(Spec::Asset(asset)) = run.resources.find(other).map(|it| &it.spec)
                && let Some(Detail::Asset(record)) = state.detail(other)
                && let Some(theirs) = record.entries.get(&item.path)
                && is_current(record, asset)
            {
                if theirs.shape != item.shape {
                    bail!(
                        "{other} has a different {}; leave it out of one of them with `include`",
                        item.path
                    );
                }
                shared.insert(&item.path);
            }
        }
    }
    Ok(shared)
}
