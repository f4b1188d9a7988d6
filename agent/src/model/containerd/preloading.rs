//! The images that can go into containerd's store before containerd has its config.

use serde_json::Value;

use super::settings::{self, DEFAULT_SNAPSHOTTER};
use super::{ctr, root, socket};
use crate::config::disks::Disk;
use crate::config::profile::{Profile, Runtime};
use crate::config::versions::Program;
use crate::config::{Findings, NodeConfig};
use crate::facts::Facts;
use crate::model::resource::{Image, ImageStore};
use crate::model::{Builder, assets};
use crate::types::AbsolutePath;

pub struct Preloading {
    /// containerd itself.
    pub program: AbsolutePath,
    pub store: ImageStore,
    pub images: Vec<Image>,
}

impl Preloading {
    /// `None` if there is no image archive. An error says why a node would not find them loaded.
    pub fn of(
        config: &NodeConfig,
        profile: &Profile,
        facts: &Facts,
    ) -> Result<Option<Self>, String> {
        let archived = (config.images.iter())
            .filter_map(|image| Some((image, image.archive(facts.arch).ok()??)));
        let archived = Vec::from_iter(archived);
        if archived.is_empty() {
            return Ok(None);
        }
        let unused = &mut Builder::default();
        let (binary, version) =
            assets::binary(config, Program::Containerd, "bin/containerd", unused)
                .zip(config.version(Program::Containerd))
                .filter(|_| profile.runtime != Runtime::Preinstalled)
                .ok_or("this config does not set up containerd")?;
        let unused = &mut Findings::default();
        let settings = settings::build(config, profile, facts, version, Value::Null, unused)?;
        let store = ImageStore {
            ctr: ctr(&binary),
            socket: socket(config, profile),
            snapshotter: settings.snapshotter,
            root: root(config),
        };
        if store.snapshotter != DEFAULT_SNAPSHOTTER {
            return Err(format!("the snapshotter is not {DEFAULT_SNAPSHOTTER}"));
        }
        if settings.has_overlayfs_settings || settings.has_own_imports {
            return Err("containerd's config has settings for overlayfs, or imports".into());
        }
        let mut dirs = config.disks.iter().flat_map(Disk::dirs);
        if dirs.any(|dir| dir.is_within(&store.root) || store.root.is_within(&dir)) {
            return Err(format!("{} is on one of the node's `disks`", store.root));
        }
        let images = archived.into_iter().map(|(image, archive)| Image {
            name: image.stored_name(),
            archive: Some(archive),
            is_alias: false,
            // A node pins it if its own config says so.
            pinned: false,
            store: store.clone(),
        });
        Ok(Some(Self {
            images: images.collect(),
            program: binary.path,
            store,
        }))
    }
}
