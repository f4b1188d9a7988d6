//! Looking without changing anything: at a node, running or dead, and at a fleet through its API.

pub mod bundle;
pub mod doctor;
pub mod fleet;
pub mod publication;
pub mod redact;
pub mod rollout_wait;
pub mod status;

use std::time::{Duration, SystemTime};

use anyhow::Result;
use caps::Capability;
use serde_json::{Value, json};

use crate::cluster::Services;
use crate::cluster::etcd::commands::{self, Overview};
use crate::config::saved::Loaded;
use crate::daemon::status::NodeStatus;
use crate::engine::LastRun;
use crate::host::systemd::{Activity, UnitState};
use crate::host::{capabilities, saved};
use crate::model::agent::DAEMON;
use crate::model::watched::Watched;
use crate::net::Deadline;
use crate::node::change::probing;
use crate::node::health::{HealthChecker, Problem};
use crate::node::history::{Generation, History};
use crate::node::plan::{self, Diff};
use crate::node::{Machine, boot, generations, loading, pause, readiness};
use crate::pki::Validity;
use crate::source::trust::Pinned;

/// The limit on each thing that is asked of another machine.
const TIMEOUT: Duration = Duration::from_secs(5);
const DIFF_TIMEOUT: Duration = Duration::from_secs(30);

/// All that can be learned from the node itself. What cannot be read becomes a warning.
pub struct Inspection {
    machine: Machine,
    /// From `--config`.
    given: Vec<Pinned>,
    history: History,
    /// The daemon's saved status, brought up to date.
    node_status: NodeStatus,
    last_run: Value,
    loaded: Option<Loaded>,
    diff: Option<Diff>,
    units: Vec<UnitState>,
    problems: Vec<Problem>,
    services: Option<Services>,
    /// What could not be looked at, and why.
    unreadable: Vec<String>,
}

impl Inspection {
    /// `given` is the config to go by if the node has kept none.
    pub async fn of(machine: Machine, given: Vec<Pinned>) -> Result<Self> {
        let root = machine.root.clone();
        if root.is_live() {
            capabilities::require(&[Capability::CAP_DAC_OVERRIDE], "to read the node's state")?;
        }
        anyhow::ensure!(
            root.follow("/")?.is_dir(),
            "there is no directory at --root"
        );
        let last_run: Option<LastRun> = saved::read_or_none(&root);
        let mut this = Self {
            node_status: NodeStatus::read(&root),
            last_run: last_run.unwrap_or_default().0,
            history: History::default(),
            loaded: None,
            diff: None,
            units: Vec::new(),
            problems: Vec::new(),
            services: None,
            unreadable: Vec::new(),
            machine,
            given,
        };
        this.history = this.noted(generations::history(&root)).unwrap_or_default();
        if this.history.current().is_some() || !this.given.is_empty() {
            let loaded = this.load().await;
            this.loaded = this.noted(loaded);
        }
        if let Some(loaded) = &this.loaded {
            let diff = plan::diff(&this.machine, loaded, Deadline::after(DIFF_TIMEOUT)).await;
            this.diff = this.noted(diff);
        }
        if root.is_live() {
            this.check_health().await;
        } else {
            // A tree has nothing to check, beyond what its daemon last found.
            this.node_status.problems.get_or_insert_default();
            this.node_status.cluster_problems.get_or_insert_default();
        }
        this.update_node_status();
        Ok(this)
    }

    fn noted<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome
            .map_err(|cause| self.unreadable.push(format!("{cause:#}")))
            .ok()
    }

    async fn load(&self) -> Result<Loaded> {
        let deadline = Deadline::after(TIMEOUT);
        let mut loaded = match generations::current_config(&self.machine.root) {
            Err(_) if !self.given.is_empty() => {
                loading::load(&self.machine, &self.given, deadline).await?
            }
            current_config => current_config?,
        };
        loading::resolve(&self.machine, &mut loaded, deadline).await?;
        Ok(loaded)
    }

    async fn check_health(&mut self) {
        if self
            .loaded
            .as_ref()
            .is_some_and(|loaded| loaded.config.uses_discovery())
        {
            self.services = Services::load(&self.machine).ok();
        }
        let Some(diff) = &self.diff else { return };
        let mut checker = HealthChecker::default();
        let etcd_member = self
            .services
            .as_ref()
            .and_then(|it| it.etcd_member.as_deref());
        self.units = checker.states(&diff.watched).await.unwrap_or_default();
        let in_cluster = probing::in_cluster(&self.machine.root, &diff.watched);
        let (problems, in_cluster) =
            tokio::join!(checker.problems(&diff.watched, etcd_member), in_cluster);
        self.problems = problems;
        self.node_status.cluster_problems =
            Some(in_cluster.into_iter().map(|it| it.message).collect());
        let lacks = readiness::problems(&self.machine.root, &diff.watched).await;
        let problems = self.problems.iter().map(ToString::to_string);
        self.node_status.problems = Some(
            problems
                .chain(lacks.into_iter().map(|(_, it)| it))
                .collect(),
        );
    }

    fn watched(&self) -> Option<&Watched> {
        Some(&self.diff.as_ref()?.watched)
    }

    /// Those that exist, with `None` for one that cannot be read.
    fn certificates(&self) -> Vec<(String, Option<Validity>)> {
        let paths = self.watched().into_iter().flat_map(|it| &it.certificates);
        let read = paths.filter_map(|path| {
            let bytes = self.machine.root.read(path).ok()??;
            let validity = Validity::of(&String::from_utf8_lossy(&bytes));
            Some((path.to_string(), validity))
        });
        read.collect()
    }

    async fn etcd(&self) -> Option<Overview> {
        let services = self.services.as_ref()?;
        let etcd_member = services.etcd_member.as_ref()?;
        let ask = async {
            _ = services.discovery.round(&mut None).await;
            commands::overview(etcd_member).await
        };
        Deadline::after(3 * TIMEOUT).bound("", ask).await.ok()?.ok()
    }

    /// Why the clock cannot be right, going by the node's own files.
    fn clock_problem(&self, now: SystemTime) -> Option<String> {
        let shown = saved::time(now);
        let mut certificates = self.certificates().into_iter();
        let early =
            certificates.find(|(_, validity)| validity.as_ref().is_some_and(|v| v.start > now));
        let evidence = match early {
            Some((path, _)) => format!("{path} is not valid yet"),
            None if shown.as_str() < "2025" => "that is before nodeboot was written".into(),
            None => return None,
        };
        Some(format!(
            "the clock is wrong: it says {shown}, and {evidence}"
        ))
    }

    fn update_node_status(&mut self) {
        let is_paused = pause::current(&self.machine.root).is_some();
        // The daemon has yet to see what a command has done.
        if self.history.current().map(|it| it.number) != self.node_status.generation {
            self.node_status.failure = self
                .history
                .generations
                .last()
                .and_then(Generation::failure);
            self.node_status.change = Default::default();
        }
        self.node_status.catch_up(&self.history, is_paused);
        if let Some(diff) = &self.diff {
            self.node_status.drift = diff.causes.drift.iter().map(ToString::to_string).collect();
        }
        self.node_status.standby |= self.machine.instance.saved().is_some_and(|it| it.standby);
        let current = self.history.current();
        let is_unfinished = current.is_none_or(Generation::is_applying);
        let is_daemon = |unit: &UnitState| unit.name == DAEMON && unit.activity == Activity::Active;
        if self.units.iter().any(is_daemon) && !is_unfinished {
            return;
        }
        let is_ours = current.is_none_or(|it| json!(it.scope) == self.last_run["config"]);
        let errors = self.last_run["report"]["errors"]
            .as_array()
            .filter(|_| is_ours);
        let errors = errors.into_iter().flatten().map(|error| {
            let message = error["message"].as_str().unwrap_or_default();
            match error["resource"].as_str() {
                Some(resource) => format!("{resource}: {message}"),
                None => message.into(),
            }
        });
        let errors = Vec::from_iter(errors);
        let at_boot = boot::last_failure(&self.machine.root).filter(|_| is_unfinished);
        let found = at_boot.or((!errors.is_empty()).then(|| errors.join("; ")));
        self.node_status.run_error = found.or(self.node_status.run_error.take());
    }
}
