//! Preparing a machine image: everything that a node downloads, and nothing that identifies one.

use std::time::Instant;

use anyhow::{Result, bail};

use super::secrets::Embedding;
use super::{bake_images, image_secrets};
use crate::assets::Fetcher;
use crate::config::saved::{Loaded, Scope};
use crate::engine::NotInArchive;
use crate::engine::report::{Change, Report, Status};
use crate::facts::Facts;
use crate::host::{self, Root, node_identity, systemd};
use crate::model::resource::{Package, Spec};
use crate::model::{Resources, delivery};
use crate::net::Deadline;
use crate::node::{Machine, loading, privileges, run};

#[derive(Clone, Copy, PartialEq)]
pub enum Finish {
    Seal,
    LeaveUnsealed,
}

pub async fn bake(
    machine: &Machine,
    loaded: &Loaded,
    finish: Finish,
    embedding: Embedding,
    deadline: Deadline,
) -> Result<Report> {
    let root = &machine.root;
    let facts = facts(machine)?;
    let resources = render(loaded, &facts)?;
    if let Some(path) = node_identity::find_node_file(root)? {
        bail!("{path} shows that this machine has been a node; bake an image from a fresh one");
    }
    image_secrets::refuse(root, loaded, embedding)?;
    let missing = missing_packages(root, &resources)?;
    if !root.is_live() && !missing.is_empty() {
        bail!(
            "the tree lacks the packages {}, and bake cannot install them under --root; \
             install them first, as `bake --list-packages` names them",
            missing.join(", ")
        );
    }

    // The node's own secrets are never read, so the builder needs no access to them.
    let sources = loading::download_sources(machine, loaded, deadline).await?;
    let scope = Scope(vec!["nodeboot bake".into()]);
    let started = Instant::now();
    let mut report = run::provide(root, resources, scope, sources.clone()).await?;
    if report.status == Status::Done {
        let _lock = privileges::lock(root, deadline).await?;
        let fetcher = run::fetcher(root, &loaded.config, sources);
        let cached = bake_images::cache(&fetcher, &loaded.config, facts.arch).await?;
        report.changes.extend(cached);
        // The tree of a chroot or a container may be copied in a way that loses overlayfs's markers.
        if root.is_live() && systemd::is_running() {
            match load_images(&fetcher, loaded, &facts, deadline).await {
                Ok(changes) => report.changes.extend(changes),
                // Every node would fail on it.
                Err(cause) if cause.is::<NotInArchive>() => return Err(cause),
                Err(cause) => report.warnings.extend(run::logged(vec![format!(
                    "each node will load the images that it lacks at its first boot: {cause:#}"
                )])),
            }
        }
        if finish == Finish::Seal {
            node_identity::seal(root)?;
        }
        report.millis = started.elapsed().as_millis() as u64;
    }
    Ok(report)
}

/// The repositories' packages that the config needs, as apt-get takes them.
pub fn packages(machine: &Machine, loaded: &Loaded) -> Result<Vec<String>> {
    let resources = render(loaded, &facts(machine)?)?;
    Ok(repository_packages(&resources)
        .map(|p| p.name.to_string())
        .collect())
}

/// Without the cloud's, which are all about one instance.
fn facts(machine: &Machine) -> Result<Facts> {
    let mut facts = host::facts::gather(&machine.root)?;
    facts.agent = host::facts::agent_binary(&machine.root)?;
    Ok(match &machine.overrides {
        Some(overrides) => facts.overridden_by(overrides)?,
        None => facts,
    })
}

fn render(loaded: &Loaded, facts: &Facts) -> Result<Resources> {
    Ok(delivery::baked(loaded, facts).map_err(|findings| loaded.origins.locate(findings))?)
}

fn repository_packages(resources: &Resources) -> impl Iterator<Item = &Package> {
    resources.iter().filter_map(|found| match &found.spec {
        Spec::Package(package) if package.file.is_none() => Some(package),
        _ => None,
    })
}

fn missing_packages(root: &Root, resources: &Resources) -> Result<Vec<String>> {
    let database = host::dpkg::Database::read(root)?;
    let names = repository_packages(resources).map(|package| &package.name);
    let missing = names.filter(|name| !database.has(name.name(), name.version()));
    Ok(missing.map(ToString::to_string).collect())
}

async fn load_images(
    fetcher: &Fetcher,
    loaded: &Loaded,
    facts: &Facts,
    deadline: Deadline,
) -> Result<Vec<Change>> {
    match delivery::baked_images(loaded, facts).map_err(anyhow::Error::msg)? {
        Some(preloading) => bake_images::load(fetcher, preloading, deadline).await,
        None => Ok(Vec::new()),
    }
}
