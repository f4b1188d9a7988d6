//! Undoing a node.

use anyhow::{Context, Result};

use super::{Agent, MIRROR_IDLE};
use crate::clients::cri::Runtime;
use crate::engine::report::Report;
use crate::engine::{self, Engine, Options, Pruning};
use crate::host::systemd::{self, Activity, Job, Systemd};
use crate::host::{identity, leftovers};
use crate::model::{Resources, containerd};
use crate::source::Deadline;
use crate::source::http::Http;

impl Agent {
    /// Removes the pods, all that configs installed, the node's credentials and nodeboot's state.
    /// It can be repeated.
    pub async fn reset(&self, deadline: Deadline) -> Result<Report> {
        self.require_privileges()?;
        let scopes = engine::scopes(&self.root)?;
        if scopes.is_empty() && self.history()?.current().is_none() {
            return Ok(Report::default());
        }
        // First, since the daemon may hold the lock, and kubelet would start the pods again.
        identity::retire_units(&self.root, deadline).await?;
        let lock = self.lock(deadline).await?;
        let mut whole = Report::default();
        let ran_kubelet = engine::has_kubelet(&self.root)?;
        if ran_kubelet && self.root.is_live() && systemd::is_running() {
            let removed = self.remove_pods(deadline).await;
            let warning = removed.context("pods may run until the next boot").err();
            whole
                .warnings
                .extend(warning.map(|cause| format!("{cause:#}")));
        }
        if ran_kubelet {
            leftovers::remove_credentials(&self.root)?;
        }
        for scope in scopes {
            let engine = Engine {
                root: self.root.clone(),
                resources: Resources::default(),
                scope,
                sources: self.sources_through(Http::from_environment(), deadline),
                mirror_idle: MIRROR_IDLE,
                options: Options {
                    pruning: Pruning::Confirmed,
                    ..Options::default()
                },
            };
            whole.absorb(engine.apply(&lock).await?);
        }
        if whole.errors.is_empty() {
            leftovers::remove_state(&self.root)?;
        }
        Ok(whole)
    }

    async fn remove_pods(&self, deadline: Deadline) -> Result<()> {
        let config = self
            .in_force()
            .map(|loaded| loaded.config)
            .unwrap_or_default();
        let systemd = Systemd::connect(deadline).await?;
        if systemd.status("containerd.service").await?.activity != Activity::Active {
            systemd.run(Job::Start, "containerd.service").await?;
        }
        let runtime = Runtime::new(&containerd::socket(&config));
        for sandbox in runtime.sandboxes().await? {
            runtime.remove(&sandbox).await?;
        }
        leftovers::unmount_pod_volumes(deadline).await
    }
}
