//! One run of the engine, on a config that is rendered with the machine's facts.

use std::time::Duration;

use anyhow::Result;

use super::drift::Wanted;
use super::{Machine, cluster_dns, disks, facts, name, privileges, render, sources, volume};
use crate::assets::{Cache, Fetcher};
use crate::compat::kubeadm;
use crate::config::NodeConfig;
use crate::config::assets::Download;
use crate::config::saved::{Loaded, Scope};
use crate::engine::report::Report;
use crate::engine::{Engine, Options};
use crate::host::Root;
use crate::host::lock::RunLock;
use crate::model::Resources;
use crate::model::resource::{ResourceId, Spec};
use crate::net::Deadline;
use crate::source::Sources;

const MIRROR_IDLE: Duration = Duration::from_secs(10);

/// A rendered config, ready to be planned or applied.
pub(super) struct Run {
    pub engine: Engine,
    pub wanted: Wanted,
    dns: Option<cluster_dns::Answer>,
}

impl Run {
    pub async fn prepare(
        machine: &Machine,
        loaded: &Loaded,
        options: Options,
        deadline: Deadline,
    ) -> Result<Self> {
        let root = &machine.root;
        let loaded = &*volume::named_by_volume(machine, loaded, deadline).await?;
        let facts = facts::gather(machine, loaded, deadline).await?;
        let mut resources = render(loaded, &facts)?;
        disks::check(root, loaded)?;
        if !loaded.origins.is_saved() {
            kubeadm::refuse_override(root, &resources)?;
        }
        name::refuse_placeholder(root, &loaded.config, &facts)?;
        let mut dns = None;
        if let Some(endpoint) = loaded.config.source_of_dns() {
            dns = cluster_dns::find(root, loaded, endpoint, deadline).await?;
            match &dns {
                Some(answer) => resources = render(&answer.added_to(loaded), &facts)?,
                None => cluster_dns::warn_of_guess(&loaded.config, &mut resources.warnings),
            }
        }
        let sources = sources::for_config(&machine.session, loaded, deadline)?;
        Ok(Self {
            dns,
            wanted: Wanted::of(&resources, facts),
            engine: Engine {
                mirror_idle: mirror_idle(&loaded.config),
                options,
                ..engine(root, resources, loaded.scope.clone(), sources)
            },
        })
    }

    /// Logs and returns the warnings about the config.
    pub fn log_warnings(&self, loaded: &Loaded) -> Vec<String> {
        logged(loaded.origins.warnings(&self.engine.resources.warnings))
    }

    /// Whether it covers every resource, which it does not under `--only`.
    pub fn is_full(&self) -> bool {
        self.engine.options.only.is_empty()
    }

    pub fn downloads(&self) -> impl Iterator<Item = (&ResourceId, &Download)> {
        self.engine.resources.iter().filter_map(|resource| {
            let download = match &resource.spec {
                Spec::Asset(asset) => &asset.download,
                Spec::Image(image) => image.archive.as_ref()?,
                Spec::Package(package) => package.file.as_ref()?,
                _ => return None,
            };
            Some((&resource.id, download))
        })
    }

    /// Applies it, and saves the result for finding drift. Only for the current generation.
    pub async fn execute(self, lock: &RunLock) -> Result<Report> {
        let (root, is_full) = (self.engine.root.clone(), self.is_full());
        self.dns.iter().try_for_each(|answer| answer.save(&root))?;
        let report = self.engine.apply(lock).await?;
        // On a full disk, the report says more than this failure would.
        if let Err(cause) = self.wanted.save(&root, &report, is_full) {
            log::warn!("{cause:#}");
        }
        Ok(report)
    }
}

/// Applies resources that are not a node's whole config, such as those of `install` and `bake`.
pub async fn provide(
    root: &Root,
    resources: Resources,
    scope: Scope,
    sources: Sources,
) -> Result<Report> {
    let lock = privileges::lock(root, sources.deadline()).await?;
    engine(root, resources, scope, sources).apply(&lock).await
}

/// An engine with the default options.
pub(super) fn engine(root: &Root, resources: Resources, scope: Scope, sources: Sources) -> Engine {
    Engine {
        root: root.clone(),
        resources,
        scope,
        sources,
        mirror_idle: MIRROR_IDLE,
        options: Options::default(),
    }
}

/// Fills the node's download cache outside a run.
pub fn fetcher(root: &Root, config: &NodeConfig, sources: Sources) -> Fetcher {
    Fetcher::new(sources, Cache::new(root.clone()), mirror_idle(config))
}

fn mirror_idle(config: &NodeConfig) -> Duration {
    config
        .downloads
        .idle_timeout
        .map_or(MIRROR_IDLE, |idle| idle.0)
}

/// Logs warnings that also go into a report.
pub fn logged(warnings: Vec<String>) -> Vec<String> {
    warnings.iter().for_each(|warning| log::warn!("{warning}"));
    warnings
}
