//! What the daemon knows of the node. It is saved for `status`, which may come when the daemon is dead.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::cluster::rollout::report::Report;
use crate::cluster::rotation::KeyReport;
use crate::config::daemon::Permission;
use crate::host::{Root, saved};
use crate::node::change::probes::{self, Failure};
use crate::node::change::state::Stage;
use crate::node::history::{History, Standing};
use crate::stored::{Stored, files};
use crate::types::Version;

/// The Node's condition that shows this status.
pub const CONDITION: &str = "NodebootHealthy";
const EVENTS_KEPT: usize = 30;
const LONGEST_MESSAGE: usize = 1500;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub generation: Option<u64>,
    pub standing: Option<Standing>,
    pub paused: bool,
    pub standby: bool,
    /// The cloud has said that it takes the machine back.
    pub interrupted: bool,
    /// What the last health check found. `None` before the first.
    pub problems: Option<Vec<String>>,
    /// Whether containerd, kubelet and the control plane's programs were among those that worked.
    #[serde(skip)]
    pub has_working_services: bool,
    /// Why the node is not a Ready member of its cluster. `None` before the first look.
    pub cluster_problems: Option<Vec<String>>,
    /// What differs from the config, and is not repaired.
    pub drift: Vec<String>,
    /// Why the last run failed.
    pub run_error: Option<String>,
    /// The same by resource. `None` before this process's first run.
    #[serde(skip)]
    pub run_failures: Option<Vec<Failure>>,
    /// Why the published config is not applied.
    pub config_error: Option<String>,
    /// Why the published config failed here, for as long as it stays published.
    pub failure: Option<String>,
    pub pending: Option<Pending>,
    pub change: ChangeStatus,
    /// What the change loop has for the coordinator. `None` before its first step.
    #[serde(skip)]
    pub report: Option<Report>,
    #[serde(skip)]
    pub keys: Option<KeyReport>,
    /// Why etcd does not work or is not backed up. No rollback or rollout goes by it.
    pub etcd_errors: Vec<String>,
    /// The newest, oldest first.
    pub events: Vec<Event>,
    /// How many there have ever been.
    pub counts: BTreeMap<Reason, u64>,
}

impl Stored for NodeStatus {
    const FILE: files::File = files::NODE_STATUS;
}

/// Where the node's state machine stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ChangeStatus {
    pub state: Stage,
    /// When it was entered, in Unix time.
    pub since: u64,
    /// The probes that keep the generation from being good.
    pub failing: Vec<String>,
    /// Those that fail too, but did so before the change.
    pub skipped: Vec<String>,
}

/// A change or a reboot that waits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pending {
    pub id: String,
    pub disruptions: Vec<String>,
    /// The version of Kubernetes that the node will have.
    pub kubernetes: Option<Version>,
    pub permission: Permission,
    pub waiting_for: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub number: u64,
    pub at: String,
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reason {
    CertificatesRenewed,
    ChangeWaiting,
    ConfigApplied,
    ConfigRefused,
    DriftFound,
    DriftRepaired,
    EnteredService,
    EtcdAlarm,
    EtcdKeysMissing,
    EtcdNoQuorum,
    GenerationGood,
    Interrupted,
    Rebooting,
    RolledBack,
    RunFailed,
    ServiceRestarted,
    SnapshotFailed,
    SnapshotStoreFull,
    SnapshotStoreShared,
}

impl Reason {
    /// The file's format has no names for the others, which a restarted daemon finds again.
    fn is_stored(self) -> bool {
        use Reason::*;
        !matches!(
            self,
            EtcdAlarm
                | EtcdKeysMissing
                | EtcdNoQuorum
                | SnapshotFailed
                | SnapshotStoreFull
                | SnapshotStoreShared
        )
    }

    pub fn is_warning(self) -> bool {
        use Reason::*;
        !matches!(
            self,
            CertificatesRenewed
                | ChangeWaiting
                | ConfigApplied
                | EnteredService
                | GenerationGood
                | Rebooting
        )
    }
}

/// The one thing most worth knowing about the node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    Blank,
    Interrupted,
    Paused,
    Failed,
    Applying,
    Standby,
    OnTrial,
    Degraded,
    RolledBack,
    Waiting,
    Ready,
}

impl NodeStatus {
    /// It only reports, so a damaged one counts as none.
    pub fn read(root: &Root) -> Self {
        saved::read_or_none(root).unwrap_or_default()
    }

    pub(super) fn save(&self, root: &Root) -> Result<()> {
        let mut stored = self.clone();
        stored.events.retain(|event| event.reason.is_stored());
        stored.counts.retain(|reason, _| reason.is_stored());
        saved::write(root, &stored)
    }

    pub(super) fn record(&mut self, reason: Reason, message: String) {
        *self.counts.entry(reason).or_default() += 1;
        self.events.push(Event {
            number: self.events.last().map_or(0, |last| last.number) + 1,
            at: saved::now(),
            reason,
            message,
        });
        self.events
            .drain(..self.events.len().saturating_sub(EVENTS_KEPT));
    }

    /// Adds what commands may have changed without the daemon.
    pub fn catch_up(&mut self, history: &History, paused: bool) {
        let generation = history.current().map(|current| current.number);
        self.standing = history.current().map(|current| current.standing.clone());
        (self.generation, self.paused) = (generation, paused);
    }

    /// Whether the node matches its generation, its services answer, and its cluster has it as Ready.
    pub fn is_healthy(&self) -> bool {
        let is_clear = |problems: &Option<Vec<_>>| problems.as_ref().is_some_and(Vec::is_empty);
        is_clear(&self.problems) && is_clear(&self.cluster_problems) && self.run_error.is_none()
    }

    /// The node's own come first, since they may cause the others.
    pub fn all_problems(&self) -> Vec<String> {
        let all = [&self.problems, &self.cluster_problems];
        all.into_iter().flatten().flatten().cloned().collect()
    }

    /// The phase, and why.
    pub fn phase(&self) -> (Phase, String) {
        let generation = format!("generation {}", self.generation.unwrap_or_default());
        let problems = self.all_problems().join("; ");
        let failing = match self.change.failing.is_empty() {
            true => problems.clone(),
            false => self.change.failing.join("; "),
        };
        let (phase, why) = match self {
            Self {
                interrupted: true, ..
            } => (
                Phase::Interrupted,
                "the cloud is taking the machine back".into(),
            ),
            Self { paused: true, .. } => (
                Phase::Paused,
                "the daemon changes nothing until `nodeboot resume`".into(),
            ),
            Self {
                run_error: Some(error),
                ..
            } => (Phase::Failed, error.clone()),
            Self {
                generation: None, ..
            } => (Phase::Blank, "nothing has been applied".into()),
            Self {
                standing: Some(Standing::Applying),
                ..
            } => (
                Phase::Applying,
                format!("{generation} is not fully applied yet"),
            ),
            Self { standby: true, .. } => (Phase::Standby, "the instance is in a warm pool".into()),
            Self {
                standing: Some(Standing::Verifying),
                ..
            } => match (&self.failure, failing.as_str()) {
                (Some(failure), _) => (Phase::OnTrial, failure.clone()),
                (_, "") => (Phase::OnTrial, format!("{generation} is being verified")),
                _ => (
                    Phase::OnTrial,
                    format!("{generation} is not healthy: {failing}"),
                ),
            },
            _ if !problems.is_empty() || !self.etcd_errors.is_empty() => {
                let mut all = self.problems.clone().unwrap_or_default();
                all.extend(
                    self.etcd_errors
                        .iter()
                        .chain(self.cluster_problems.iter().flatten())
                        .cloned(),
                );
                (Phase::Degraded, all.join("; "))
            }
            Self {
                failure: Some(failure),
                ..
            } => (Phase::RolledBack, failure.clone()),
            Self {
                pending: Some(pending),
                ..
            } => (Phase::Waiting, pending.to_string()),
            Self { problems: None, .. }
            | Self {
                cluster_problems: None,
                ..
            } => (Phase::Degraded, "the node has not been checked yet".into()),
            _ => (Phase::Ready, format!("{generation} is current")),
        };
        (phase, why)
    }
}

/// One line, since kubectl shows it in a table, and no secret, since many may read it.
pub(super) fn brief(message: &str) -> String {
    probes::shorten(&crate::logging::redact(message), LONGEST_MESSAGE)
}

impl std::fmt::Display for Pending {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.disruptions.join(", ").as_str() {
            "" => write!(out, "a change")?,
            disruptions => write!(out, "a change that {disruptions}")?,
        }
        match self.waiting_for.as_str() {
            "" => write!(out, " is about to begin"),
            what => write!(out, " waits for {what}"),
        }
    }
}

#[test]
fn the_saved_node_status_has_only_reasons_that_the_last_release_reads() {
    let tree = tempfile::tempdir().unwrap();
    let (root, mut node_status) = (Root::offline(tree.path()).unwrap(), NodeStatus::default());
    for reason in [Reason::SnapshotFailed, Reason::RolledBack] {
        node_status.record(reason, String::new());
    }
    node_status.save(&root).unwrap();
    let mut node_status = NodeStatus::read(&root);
    node_status.record(Reason::RunFailed, String::new());
    let events = node_status
        .events
        .iter()
        .map(|event| (event.number, event.reason));
    assert!(events.eq([(2, Reason::RolledBack), (3, Reason::RunFailed)]));
    assert!(!node_status.counts.contains_key(&Reason::SnapshotFailed));
}
