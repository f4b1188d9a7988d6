//! Packages, by name or as verified files.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Verdict;
use crate::assets::Request;
use crate::engine::report::Action;
use crate::engine::run::Run;
use crate::engine::state::Detail;
use crate::host::apt;
use crate::host::fs::{self, At};
use crate::host::packages::{Database, Manager, Target};
use crate::model::resource::{Kind, Package, Resource};

fn is_installed(run: &Run, resource: &Resource, package: &Package, database: &Database) -> bool {
    let name = package.name.name();
    match (&package.file, run.state.get().detail(&resource.id)) {
        (None, _) => database.has(name, package.name.version()),
        (Some(file), Some(Detail::Package { digest, version })) => {
            *digest == file.digest && database.has(name, Some(version))
        }
        (Some(_), _) => false,
    }
}

pub fn observe(
    run: &Run,
    resource: &Resource,
    package: &Package,
    database: &Database,
) -> Result<Verdict> {
    if is_installed(run, resource, package, database) {
        let is_first = || {
            let first = run.resources.iter().find(|it| it.id.kind == Kind::Package);
            first.is_some_and(|first| first.id == resource.id)
        };
        let repairs =
            database.is_interrupted() && run.root.is_live() && is_first() && !apt::is_busy();
        return Ok(match repairs {
            true => Verdict::update(resource, "finish an interrupted dpkg run"),
            false => Verdict::Unchanged,
        });
    }
    if !run.root.is_live() {
        return super::image::prefetch(run, resource, package.file.as_ref());
    }
    let action = match database.version(package.name.name()) {
        Some(_) => Action::Update,
        None => Action::Create,
    };
    let detail = package.file.as_ref().map(|file| file.digest.to_string());
    let detail = detail.or(package.name.version().map(String::from));
    let detail = detail.unwrap_or_default();
    Ok(Verdict::change(resource, action, detail))
}

/// The verified package file, if it has one.
pub async fn fetch(run: &Run, package: &Package) -> Result<Option<PathBuf>> {
    let Some(download) = &package.file else {
        return Ok(None);
    };
    let name = package.name.name();
    Ok(Some(run.fetcher.cached(Request { name, download }).await?))
}

/// Installs packages in one transaction, since they may depend on each other.
pub async fn apply(run: &Run, packages: &[(&Resource, &Package, Option<PathBuf>)]) -> Result<()> {
    if !run.root.is_live() {
        return Ok(());
    }
    let _guard = run.package_lock.lock().await;
    let manager = Manager::new(run.sources.cloud.http.proxies()?, run.deadline)?;
    let database = Database::read(&run.root, run.deadline).await?;
    let missing: Vec<_> = (packages.iter())
        .filter(|(resource, package, _)| !is_installed(run, resource, package, &database))
        .collect();
    if missing.is_empty() {
        // Somebody else's broken package is no reason to hold up the node.
        if let Err(cause) = manager.finish_interrupted().await {
            run.warn(format!("dpkg is still half configured: {cause:#}"));
        }
        return Ok(());
    }

    let dir = fs::temporary_dir(&run.fetcher.cache().dir()?)?;
    let mut targets = Vec::new();
    let mut records = Vec::new();
    for (resource, package, cached) in &missing {
        let (Some(cached), Some(file)) = (cached, &package.file) else {
            targets.push(Target::Named(package.name.clone()));
            continue;
        };
        let (name, version) = manager.identify(cached).await?;
        ensure!(
            name == *package.name,
            "the file for {} holds the package {name}",
            package.name
        );
        // The package manager tells a file from a name by its extension.
        let copy = dir.path().join(format!("{name}.{}", manager.file_ending()));
        tokio::fs::copy(cached, &copy).await.at("write", &copy)?;
        targets.push(Target::File(copy));
        let digest = file.digest;
        records.extend(run.record(resource, Detail::Package { digest, version }));
    }
    manager.install(&targets).await?;
    run.state.commit(records)?;

    let database = Database::read(&run.root, run.deadline).await?;
    for (resource, package, _) in missing {
        ensure!(
            is_installed(run, resource, package, &database),
            "the install succeeded, but {} is not installed; is it held, or the name of no real package?",
            package.name
        );
    }
    Ok(())
}
