//! Preparing a published config that differs from the current one, and finding what it waits for.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::config::class::Class;
use crate::config::daemon::Permission;
use crate::config::saved::Loaded;
use crate::config::versions::Program;
use crate::config::{NodeConfig, skew};
use crate::daemon::drift_repair::RUN_TIMEOUT;
use crate::host::Root;
use crate::model::watched::Watched;
use crate::net::Deadline;
use crate::node::change::class;
use crate::node::change::gate::{self, Gate, Role};
use crate::node::change::identity::Change;
use crate::node::change::state::Target;
use crate::node::version_rules::{self, Direction};
use crate::node::{Machine, abandonment, api_access, facts, generations, keys, plan};
use crate::types::ShortDigest;

/// Over which the control-plane nodes restart an etcd that refuses writes anyway.
const QUOTA_SPREAD: Duration = Duration::from_secs(30);

/// What a config would do to this node.
#[derive(Clone)]
pub struct Effects {
    class: Class,
    disruptions: Vec<String>,
    runs_own_units: bool,
    /// The Node's name, if it has one.
    node: String,
}

pub struct Candidate {
    pub current: Loaded,
    pub next: Loaded,
    /// The documents that `current` came from.
    pub before: Vec<ShortDigest>,
    /// `next` only raises the quota of an etcd that is over it.
    pub is_quota_repair: bool,
}

/// Refuses what only an operator may do, and fills the cache.
pub async fn prepare(
    machine: &Machine,
    current: &Loaded,
    is_in_cluster: bool,
    next: &Loaded,
) -> Result<Effects> {
    // A file that was cut short may well be valid.
    let parts = |it: &NodeConfig| {
        [
            it.runs_containerd(),
            it.runs_kubelet(),
            it.control_plane.is_some(),
            it.has_daemon(),
        ]
    };
    if (parts(&current.config).into_iter().zip(parts(&next.config))).any(|(now, then)| now && !then)
    {
        bail!(
            "the published one drops containerd, kubelet, the control plane or the daemon, which takes `nodeboot apply --prune`"
        );
    }
    let deadline = Deadline::after(RUN_TIMEOUT);
    keys::check(&machine.root, next)?;
    abandonment::check(
        &machine.root,
        next,
        &facts::gather(machine, next, deadline).await?,
    )?;
    version_rules::check_step(machine, next, Direction::Apply, deadline).await?;
    let diff = plan::diff(machine, next, deadline).await?;
    if let Some(error) = diff.report.errors.first() {
        bail!("{error}");
    }
    // The probes of the cluster would not fail, but no longer run.
    if is_in_cluster && !diff.watched.joins_cluster() {
        bail!("the published one takes the node out of its cluster, which takes `nodeboot apply`");
    }
    plan::prefetch(machine, next, &diff).await?;
    Ok(Effects {
        class: class::of(current, next, &diff.report),
        runs_own_units: class::runs_own_units(&next.config, &diff.report),
        disruptions: diff.report.disruptions,
        node: (diff.watched.kubelet.and_then(|it| it.node))
            .unwrap_or_else(crate::host::kernel::boot_id),
    })
}

impl Candidate {
    /// No slot can be written to an etcd that is over its quota. So a higher quota goes first and
    /// alone, and the rest of the config follows in a rollout.
    pub fn with_only_the_quota(self) -> Self {
        let mut next = self.current.clone();
        next.config.etcd.quota_mib = self.next.config.etcd.quota_mib;
        Self {
            next: if next.is_same(&self.next) {
                self.next
            } else {
                next
            },
            is_quota_repair: true,
            ..self
        }
    }

    fn is_only_of_keys(&self) -> bool {
        self.next.config == self.current.config
            && self.next.keys_digest() != self.current.keys_digest()
    }

    /// `watched` is that of the current config.
    pub async fn target(
        &self,
        root: &Root,
        effects: Effects,
        role: Role,
        watched: Option<&Watched>,
    ) -> Target {
        let config = &self.next.config;
        let mut new = self
            .next
            .revisions
            .iter()
            .filter(|it| !self.before.contains(&it.id));
        let is_emergency = new.any(|revision| revision.is_emergency);
        let delay = |spread| gate::delay(&self.current.config, &effects.node, spread);
        let mut permission = config.permission(role == Role::Coordinated);
        // New keys restart the control plane, and need no pod to leave the node.
        if permission == Permission::Slot && self.is_only_of_keys() {
            permission = Permission::Immediate;
        }
        let mut gate = gate::of(
            effects.class,
            role,
            permission,
            is_emergency,
            delay(config.daemon.spread.0),
        );
        if self.is_quota_repair {
            gate = Gate::Delay(delay(QUOTA_SPREAD));
        }
        if let (Gate::Delay(_), Some(watched)) = (&gate, watched) {
            let obstacle = match self.skew(root, watched).await {
                Ok(skew) => skew,
                Err(cause) => (!is_emergency).then(|| format!("{cause:#}")),
            };
            gate = obstacle.map_or(gate, |it| {
                Gate::Held(format!("the version skew check: {it}"))
            });
        }
        Target {
            change: Change::between(&self.current, &self.before, &self.next),
            config: generations::digest(&self.next),
            gate,
            disruptions: effects.disruptions,
            kubernetes: config.version(Program::Kubelet).cloned(),
            runs_own_units: effects.runs_own_units,
        }
    }

    /// Why a worker that asks no coordinator may not have its new kubelet, if it may not.
    async fn skew(&self, root: &Root, watched: &Watched) -> Result<Option<String>> {
        let old = self.current.config.version(Program::Kubelet);
        let new = self.next.config.version(Program::Kubelet);
        let new = new.filter(|new| old.is_none_or(|old| old.series() != new.series()));
        let Some(new) = new.filter(|_| watched.joins_cluster() && !watched.is_control_plane) else {
            return Ok(None);
        };
        let (api, _) = api_access::connect(root, watched)?;
        Ok(skew::kubelet(new, &api.version().await?).err())
    }
}
