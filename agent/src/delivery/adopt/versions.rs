//! A worker that is handed back keeps the versions that it runs, since its pods may survive no other.

use std::path::Path;

use anyhow::Result;

use super::programs::{Program, sha256_of, version_of};
use crate::compat::kubeadm::without_removed_flags;
use crate::config::NodeConfig;
use crate::config::assets::Asset;
use crate::config::saved::Loaded;
use crate::facts::Facts;
use crate::host::Root;
use crate::host::fs::{self, Attributes};
use crate::model::Resources;
use crate::net::Deadline;
use crate::node;
use crate::types::{Arch, Version};

/// The asset that has taken the place of the adopted copy, if one has.
fn upgrade<'a>(program: &Program, current: &'a NodeConfig) -> Option<&'a Asset> {
    current.asset(&program.asset).filter(|it| !it.is_local())
}

/// Puts the programs that run where the original units look for them, if those places have other
/// versions. Returns the paths that it has replaced.
pub async fn copy_back(
    programs: &[Program],
    current: &NodeConfig,
    deadline: Deadline,
) -> Result<Vec<String>> {
    let mut replaced = Vec::new();
    let version = async |path: &Path| version_of(path, deadline).await.ok();
    for program in programs {
        let Some(main) = program.files.first() else {
            continue;
        };
        let is_moved = main.path != main.installed;
        let is_same = is_moved && version(&main.path).await == version(&main.installed).await;
        // The main file goes last, since a later run goes by its version.
        for file in program
            .files
            .iter()
            .rev()
            .filter(|it| it.installed.exists())
        {
            let running = sha256_of(&file.installed)?;
            // Before the first run there may be another's file in nodeboot's place.
            let is_ours = running == file.sha256 || upgrade(program, current).is_some();
            let is_usable = file.path.exists() && (is_same || sha256_of(&file.path)? == running);
            if is_ours && !is_usable {
                fs::copy(&file.installed, &file.path)?;
                fs::flush_dir(fs::parent(&file.path))?;
                replaced.push(file.path.display().to_string());
            }
        }
    }
    Ok(replaced)
}

/// The assets that have replaced an original at its own path, and so must stay.
pub fn upgraded_in_place(programs: &[Program], current: &NodeConfig) -> Result<Resources> {
    let is_in_place = |it: &&Program| it.files.iter().any(|file| file.installed == file.path);
    let upgrades = (programs.iter().filter(is_in_place)).filter_map(|it| upgrade(it, current));
    let mut kept = Loaded::default();
    kept.config.assets = upgrades.cloned().collect();
    let facts = Facts {
        arch: Arch::OWN,
        ..Facts::example()
    };
    Ok(node::render(&kept, &facts)?)
}

/// Takes the flags that this kubelet has lost out of the files that give it its flags.
pub fn remove_lost_flags(root: &Root, files: &[String], kubelet: &Version) -> Result<()> {
    for file in files {
        let (text, real) = (root.text(file)?, root.follow(file)?);
        let usable = without_removed_flags(&text, kubelet);
        if let Some(found) = fs::inspect(&real)?.filter(|_| usable != text) {
            fs::write(&real, usable.as_bytes(), Attributes::of(&found).mode)?;
        }
    }
    Ok(())
}
