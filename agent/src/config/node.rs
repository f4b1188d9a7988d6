//! The `node` and `updates` sections: the node's name, addresses, labels, taints, swap and OS updates.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Findings, at};
use crate::types::{DnsName, checked_text, expect, made_of, one_per_family};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Node {
    /// By default the cloud's name for the machine, or its host name.
    pub name: Option<DnsName>,
    /// One per address family. By default those of the primary interface.
    pub addresses: Vec<IpAddr>,
    /// The pool that the node is counted in during a rollout.
    pub pool: Option<LabelValue>,
    /// Set when the node registers, and kept by a control plane that nodeboot runs.
    pub labels: BTreeMap<LabelKey, LabelValue>,
    /// Set and kept like the labels.
    pub taints: Vec<Taint>,
    /// Set when the node registers, for a controller to remove. They are never put back.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub startup_taints: Vec<Taint>,
    /// `off` on a Kubernetes node, except in a container; `keep` otherwise.
    pub swap: Option<Swap>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Swap {
    Off,
    Keep,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Updates {
    /// Whether the distribution updates packages by itself. Left alone by default.
    pub automatic: Option<bool>,
}

pub const CLOSED_LABEL: &str = "kubelet may not set labels in this namespace, and would not start; \
                                use `node.kubernetes.io/` or a domain of your own";

/// Whether every machine has this name until it gets one of its own.
pub fn is_placeholder_name(name: &str) -> bool {
    let host = name.split('.').next().unwrap_or_default();
    ["localhost", "localhost4", "localhost6", "ip6-localhost"].contains(&host)
}

impl Node {
    pub(super) fn check(&self, findings: &mut Findings) {
        if self.name.as_deref().is_some_and(is_placeholder_name) {
            let message = "any machine may have this name; give the node one of its own";
            findings.refuse_new(at!["node", "name"], message);
        }
        if let Err(message) = one_per_family(self.addresses.iter().copied()) {
            findings.add(at!["node", "addresses"], message);
        }
        for key in self.labels.keys().filter(|key| !key.is_open_to_kubelet()) {
            findings.add(at!["node", "labels", &**key], CLOSED_LABEL);
        }
        for (index, taint) in self.startup_taints.iter().enumerate() {
            let (key, _, effect) = taint_parts(taint);
            let mut kept = self.taints.iter().map(|other| taint_parts(other));
            if !is_startup_taint(key) && kept.any(|it| (it.0, it.2) == (key, effect)) {
                let message =
                    "is also in `node.taints`, which would put it back; remove one of them";
                findings.add(at!["node", "startupTaints", index], message);
            }
        }
    }
}

fn is_label_word(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    made_of(text, "-_.", 63) && text.starts_with(is_plain) && text.ends_with(is_plain)
}

fn is_label_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((domain, name)) => domain.parse::<DnsName>().is_ok() && is_label_word(name),
        None => is_label_word(text),
    }
}

fn is_label_value(text: &str) -> bool {
    text.is_empty() || is_label_word(text)
}

checked_text!(LabelKey, |text| expect(
    is_label_key(text),
    text,
    "a label's key, such as `example.com/pool`"
));

checked_text!(LabelValue, |text| expect(
    is_label_value(text),
    text,
    "a label's value: up to 63 letters, digits and `-_.`"
));

impl LabelKey {
    /// The rule of kubelet's `--node-labels` and of the NodeRestriction admission plugin.
    pub fn is_open_to_kubelet(&self) -> bool {
        const OPEN_KEYS: [&str; 10] = [
            "kubernetes.io/hostname",
            "kubernetes.io/arch",
            "kubernetes.io/os",
            "beta.kubernetes.io/arch",
            "beta.kubernetes.io/os",
            "beta.kubernetes.io/instance-type",
            "topology.kubernetes.io/region",
            "topology.kubernetes.io/zone",
            "failure-domain.beta.kubernetes.io/region",
            "failure-domain.beta.kubernetes.io/zone",
        ];
        let domain = self.split_once('/').map_or("", |(domain, _)| domain);
        let under = |parent: &str| domain == parent || domain.ends_with(&format!(".{parent}"));
        !(under("kubernetes.io") || under("k8s.io"))
            || under("kubelet.kubernetes.io")
            || under("node.kubernetes.io")
            || OPEN_KEYS.contains(&&**self)
    }
}

checked_text!(
    /// `key=value:Effect` or `key:Effect`, as for `kubectl taint`.
    Taint,
    |text| {
        let (key, value, effect) = taint_parts(text);
        let known = matches!(effect, "NoSchedule" | "PreferNoSchedule" | "NoExecute");
        expect(
            known && is_label_key(key) && is_label_value(value),
            text,
            "a taint: write `key=value:` and NoSchedule, PreferNoSchedule or NoExecute",
        )
    }
);

/// Whether Cilium, Karpenter or Cluster API removes the taint with this key once the node is set up.
/// It is a start-up taint wherever it is given, since putting it back would evict or block pods.
pub fn is_startup_taint(key: &str) -> bool {
    const KEYS: [&str; 3] = [
        "node.cilium.io/agent-not-ready",
        "karpenter.sh/unregistered",
        "node.cluster.x-k8s.io/uninitialized",
    ];
    KEYS.contains(&key)
}

fn taint_parts(text: &str) -> (&str, &str, &str) {
    let (label, effect) = text.split_once(':').unwrap_or_default();
    let (key, value) = label.split_once('=').unwrap_or((label, ""));
    (key, value, effect)
}

impl Taint {
    /// As the Kubernetes API writes it.
    pub fn to_json(&self) -> serde_json::Value {
        match taint_parts(self) {
            (key, "", effect) => serde_json::json!({"key": key, "effect": effect}),
            (key, value, effect) => {
                serde_json::json!({"key": key, "value": value, "effect": effect})
            }
        }
    }
}
