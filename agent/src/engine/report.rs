//! What a run found and did. This is also the JSON that `plan` and `apply` print.

use std::fmt;

use serde::Serialize;

use crate::model::resource::ResourceId;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub status: Status,
    /// What differed from the config.
    pub changes: Vec<Change>,
    /// What needs a running machine, and so was left out under `--root`.
    pub deferred: Vec<ResourceId>,
    /// What makes the changes disruptive, such as "restarts etcd".
    pub disruptions: Vec<String>,
    pub warnings: Vec<String>,
    pub errors: Vec<Failure>,
    pub millis: u64,
}

impl Report {
    /// Adds a later run of the same command.
    pub fn absorb(&mut self, later: Self) {
        if self.status != Status::Failed && later.status != Status::Done {
            self.status = later.status;
        }
        self.changes.extend(later.changes);
        self.deferred = later.deferred;
        self.disruptions.extend(later.disruptions);
        self.warnings.extend(later.warnings);
        self.errors.extend(later.errors);
        self.millis += later.millis;
    }

    /// All its errors, if it has any.
    pub fn failure(&self) -> Option<String> {
        let errors = Vec::from_iter(self.errors.iter().map(ToString::to_string));
        (!errors.is_empty()).then(|| errors.join("; "))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// The node is as the config says.
    #[default]
    Done,
    /// There are changes to make, or jobs that systemd has yet to run.
    Pending,
    Failed,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    pub resource: ResourceId,
    pub action: Action,
    pub detail: String,
    /// A unified diff. Only `plan` makes one, and never of sensitive content.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
    pub outcome: Outcome,
    /// When the work on it began, counted from the start of the run.
    pub start_millis: u64,
    pub millis: u64,
}

impl Change {
    pub fn new(resource: &ResourceId, action: Action, detail: impl Into<String>) -> Self {
        Self {
            resource: resource.clone(),
            action,
            detail: detail.into(),
            diff: None,
            outcome: Outcome::Planned,
            start_millis: 0,
            millis: 0,
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.action, self.resource)?;
        match self.detail.as_str() {
            "" => Ok(()),
            detail => write!(out, " ({detail})"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Remove,
    /// Put back what was there before nodeboot.
    Restore,
    /// Only fill the cache.
    Download,
    Enable,
    Disable,
    Start,
    Restart,
    Stop,
}

impl fmt::Display for Action {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Planned,
    Done,
    /// Handed to systemd, which cannot do it until nodeboot has ended.
    Queued,
    Failed,
    /// Not tried, because something that it needs failed.
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Failure {
    pub resource: Option<ResourceId>,
    pub message: String,
}

impl Failure {
    pub fn new(resource: Option<&ResourceId>, cause: &anyhow::Error) -> Self {
        Self {
            resource: resource.cloned(),
            message: format!("{cause:#}"),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.resource {
            Some(resource) => write!(out, "{resource}: {}", self.message),
            None => out.write_str(&self.message),
        }
    }
}
