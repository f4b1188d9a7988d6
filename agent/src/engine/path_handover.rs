//! Paths that pass from one resource to another, as when an asset is renamed or a file becomes a
//! directory. Pruning comes last, so it must not take what a successor relies on, and it is too late
//! for what stands in a successor's way.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::Result;

use super::releasing;
use super::run::Run;
use super::state::{Event, OwnedPath};
use crate::model::resource::{Placement, ResourceId, Spec};
use crate::types::AbsolutePath;

/// The paths that their owners give up in this run.
#[derive(Default)]
pub struct Handover {
    owners: BTreeMap<AbsolutePath, Vec<ResourceId>>,
    /// The files and symlinks among them, by where they really are.
    leaves: HashMap<PathBuf, AbsolutePath>,
}

impl Handover {
    /// Those of the `dropped` resources, and of the assets that move.
    pub fn new(run: &Run, dropped: &[ResourceId]) -> Self {
        let mut handover = Self::default();
        for id in dropped {
            for path in run.owned_by(id) {
                handover.add(run, id, path);
            }
        }
        for resource in run.resources.iter() {
            let Spec::Asset(asset) = &resource.spec else {
                continue;
            };
            let is_left = |path: &&AbsolutePath| match &asset.placement {
                Placement::File(target, _) => *path != target,
                Placement::Archive(extract) => **path == extract.to || !path.is_within(&extract.to),
            };
            for path in run.owned_by(&resource.id).iter().filter(is_left) {
                handover.add(run, &resource.id, path);
            }
        }
        handover
    }

    fn add(&mut self, run: &Run, id: &ResourceId, path: &AbsolutePath) {
        (self.owners.entry(path.clone()).or_default()).push(id.clone());
        if let Ok(real) = run.root.locate(path)
            && real.symlink_metadata().is_ok_and(|found| !found.is_dir())
        {
            self.leaves.insert(real, path.clone());
        }
    }

    /// The file or symlink that sits where `path` needs a directory, or that is `path` by another name.
    pub fn obstacle(&self, run: &Run, path: &AbsolutePath, is_dir: bool) -> Option<&AbsolutePath> {
        if self.leaves.is_empty() {
            return None;
        }
        let leaf_at = |path: &AbsolutePath| self.leaves.get(&run.root.locate(path).ok()?);
        let above = path.ancestors().filter(|p| self.owners.contains_key(p));
        (above.filter_map(|above| leaf_at(&above)).last())
            .or_else(|| leaf_at(path).filter(|leaf| is_dir || *leaf != path))
    }

    /// What must go before the `wanted` paths are filled. Each says whether it is to be a directory.
    pub fn in_the_way<'a>(
        &self,
        run: &Run,
        wanted: impl Iterator<Item = (&'a AbsolutePath, bool)>,
    ) -> Vec<&AbsolutePath> {
        let mut found = Vec::new();
        for (path, is_dir) in wanted {
            match self.obstacle(run, path, is_dir) {
                Some(leaf) => found.extend(self.below(leaf).chain([leaf])),
                None if !is_dir => found.extend(self.below(path)),
                None => {}
            }
        }
        found.sort();
        found.dedup();
        found
    }

    fn below<'a>(&'a self, top: &AbsolutePath) -> impl Iterator<Item = &'a AbsolutePath> + use<'a> {
        let (prefix, later) = (format!("{top}/"), self.owners.range(top..));
        let same_start = top.to_string();
        (later.map(|(path, _)| path))
            .take_while(move |path| path.as_str().starts_with(&same_start))
            .filter(move |path| path.as_str().starts_with(&prefix))
    }

    /// Frees `paths` ahead of the pruning.
    pub fn free(&self, run: &Run, paths: &[&AbsolutePath]) -> Result<()> {
        let paths: Vec<_> = (paths.iter())
            .flat_map(|path| self.owners[*path].iter().map(move |id| (id, *path)))
            .collect();
        let restarts = Vec::from_iter(paths.iter().flat_map(|(id, _)| run.pending_restarts(id)));
        releasing::release(run, paths, restarts)
    }
}

/// Makes `id` an owner of `path`, which is right as it is, if nodeboot made it for another resource.
pub fn inherit(run: &Run, id: &ResourceId, path: &AbsolutePath) {
    let state = run.state.get();
    let mut owned = match state.paths.get(path) {
        Some(owned) if owned.owners.contains(id) => return,
        Some(owned) => owned.clone(),
        None if state.dirs.contains(path) => OwnedPath::default(),
        None => return,
    };
    drop(state);
    owned.owners.insert(id.clone());
    run.state.note([Event::Path(path.clone(), Some(owned))]);
}
