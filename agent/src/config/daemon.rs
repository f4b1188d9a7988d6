//! The `daemon` section: config polling, drift repair, health checks and reboots.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rollout::Window;
use super::{Findings, NodeConfig, at};
use crate::types::{AbsolutePath, HttpUrl, Name, Span};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Daemon {
    /// By default, every node with kubelet runs the daemon.
    pub enabled: Option<bool>,
    /// How often the config's locations are polled for a new config.
    pub poll_interval: Span,
    pub drift: DriftPolicy,
    /// How often the whole node is compared with its config.
    pub drift_interval: Span,
    /// How often the health of the node's services is checked.
    pub check_interval: Span,
    /// How long a new generation has to become healthy before the node rolls back to the last good one.
    pub health_deadline: Span,
    /// How long a new generation must stay healthy to count as good.
    pub healthy_for: Span,
    /// The operator's own probes. A change that makes one fail is rolled back.
    pub checks: Vec<Check>,
    /// The time over which nodes spread a change that waits for no slot.
    pub spread: Span,
    /// How many generations are kept, with their downloads.
    pub generations: u16,
    /// Whether the cluster has a `nodeboot coordinator`, to which the node reports and whose slots it
    /// waits for. A control plane that nodeboot runs coordinates whatever this says.
    pub coordinated: bool,
    /// What a disruptive change waits for. `slot` where there is a coordinator, else `operator`.
    pub disruptive: Option<Permission>,
    /// Whether a reboot that an OS update asks for is treated as a disruptive change.
    pub reboot: bool,
    /// When such a reboot may happen. Without this or the coordinator's `window`, it never does.
    pub reboot_window: Option<Window>,
    /// Where `/healthz`, `/readyz` and `/metrics` are served.
    pub listen: SocketAddr,
}

/// Give one of `command` and `url`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub name: Name,
    /// A program's absolute path, and its arguments. It passes if it exits with 0.
    pub command: Option<Vec<String>>,
    /// It passes if a GET is answered with a status from 200 to 299. No proxy is used, and the
    /// server's certificate is not verified.
    pub url: Option<HttpUrl>,
    /// 10s by default.
    pub timeout: Option<Span>,
}

impl Check {
    pub fn timeout(&self) -> Span {
        self.timeout.unwrap_or(Span::seconds(10))
    }

    /// The key that is wrong, if it is one key, and why.
    fn mistake(&self) -> Option<(Option<&'static str>, &'static str)> {
        match (&self.command, &self.url) {
            (Some(words), None) => {
                let is_path = |word: &String| word.parse::<AbsolutePath>().is_ok();
                let message = "must begin with a program's absolute path; for a shell's syntax, \
                               write `[/bin/sh, -c, SCRIPT]`";
                (!words.first().is_some_and(is_path)).then_some((Some("command"), message))
            }
            (None, Some(HttpUrl(url))) => {
                let message = "may hold no user or password, since the server is not verified";
                (!url.username().is_empty() || url.password().is_some())
                    .then_some((Some("url"), message))
            }
            _ => Some((None, "give one of `command` and `url`")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DriftPolicy {
    Repair,
    Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Permission {
    /// The coordinator drains the node and then grants it a rollout slot.
    Slot,
    /// The change is applied like a staged one, with no drain.
    Immediate,
    /// The change waits until an operator runs `nodeboot apply`.
    Operator,
}

impl Default for Daemon {
    fn default() -> Self {
        Self {
            enabled: None,
            poll_interval: Span::seconds(60),
            drift: DriftPolicy::Repair,
            drift_interval: Span::seconds(300),
            check_interval: Span::seconds(10),
            health_deadline: Span::seconds(300),
            healthy_for: Span::seconds(30),
            checks: Vec::new(),
            spread: Span::seconds(300),
            generations: 5,
            coordinated: false,
            disruptive: None,
            reboot: true,
            reboot_window: None,
            listen: ([127, 0, 0, 1], 6446).into(),
        }
    }
}

impl Daemon {
    pub(super) fn check(&self, config: &NodeConfig, findings: &mut Findings) {
        for (index, check) in self.checks.iter().enumerate() {
            if let Some((key, message)) = check.mistake() {
                let mut path = at!["daemon", "checks", index];
                path.extend(key.map(Into::into));
                findings.add(path, message);
            }
            if check.timeout >= Some(self.health_deadline) {
                let message = "must be shorter than `healthDeadline`, or it would delay a rollback";
                findings.add(at!["daemon", "checks", index, "timeout"], message);
            }
        }
        let mut refuse = |key: &str, is_wrong: bool, message: &str| {
            if is_wrong {
                findings.add(at!["daemon", key], message);
            }
        };
        refuse(
            "enabled",
            self.enabled == Some(false) && config.uses_discovery(),
            "a node with `controlPlane` or `discovery` cannot do without the daemon",
        );
        refuse(
            "healthyFor",
            self.healthy_for >= self.health_deadline,
            "must be shorter than `healthDeadline`, or every change would be rolled back",
        );
        refuse(
            "generations",
            self.generations < 2,
            "must be at least 2, so that there is one to return to",
        );
        refuse(
            "disruptive",
            self.disruptive == Some(Permission::Slot)
                && !self.coordinated
                && !config.uses_discovery(),
            "only a control plane that nodeboot runs grants slots, or `nodeboot coordinator` with \
             `daemon.coordinated: true`; use `immediate` or `operator`",
        );
    }
}
