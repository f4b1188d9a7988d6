//! `controlPlane.audit` and `controlPlane.admission`, and the fields that they pass through.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::flag_table::DESCRIBED;
use crate::config::shape::Shape::{self, Any, Bool, Checked, Integer, List, Object, OneOf, Text};
use crate::config::shape::{Consumer, Field, OnUnknown, field};
use crate::config::{Findings, at};
use crate::types::{DnsName, Fragment, Version, expect};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Audit {
    /// Whether the API server writes an audit log.
    pub enabled: bool,
    /// The fields of an audit Policy, such as `rules`, in place of nodeboot's.
    pub policy: Fragment,
    #[serde(rename = "fileMiB")]
    pub file_mib: u32,
    /// How many full files are kept: 10, or 5 with a policy of your own and no `hardening`.
    pub keep: Option<u32>,
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            enabled: true,
            policy: Fragment::new(),
            file_mib: 100,
            keep: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Admission {
    /// The fields of a PodSecurityConfiguration. kube-system is exempt unless they say otherwise.
    pub pod_security: Fragment,
    /// The fields of EventRateLimit's Configuration, such as `limits`. They turn the plugin on.
    pub event_rate_limit: Fragment,
}

pub const AUDIT_VERSION: &str = "audit.k8s.io/v1";
const TEXTS: Shape = List(&Text);
const STAGES: Shape = List(&OneOf(&[
    "RequestReceived",
    "ResponseStarted",
    "ResponseComplete",
    "Panic",
]));
const POLICY: &[Field] = &[
    field("apiVersion", OneOf(&[AUDIT_VERSION])),
    field("kind", OneOf(&["Policy"])),
    field("metadata", Any),
    field("omitStages", STAGES),
    field("omitManagedFields", Bool),
    field("rules", List(&Object(RULE))),
];
const RULE: &[Field] = &[
    field(
        "level",
        OneOf(&["None", "Metadata", "Request", "RequestResponse"]),
    ),
    field("users", TEXTS),
    field("userGroups", TEXTS),
    field("verbs", TEXTS),
    field("namespaces", TEXTS),
    field("resources", List(&Object(RESOURCES))),
    field("nonResourceURLs", List(&Checked(url_pattern))),
    field("omitStages", STAGES),
    field("omitManagedFields", Bool),
];
const RESOURCES: &[Field] = &[
    field("group", Checked(api_group)),
    field("resources", TEXTS),
    field("resourceNames", TEXTS),
];

const LEVEL: Shape = OneOf(&["privileged", "baseline", "restricted"]);
const POD_SECURITY: &[Field] = &[
    field(
        "apiVersion",
        OneOf(&[
            "pod-security.admission.config.k8s.io/v1",
            "pod-security.admission.config.k8s.io/v1beta1",
            "pod-security.admission.config.k8s.io/v1alpha1",
        ]),
    ),
    field("kind", OneOf(&["PodSecurityConfiguration"])),
    field(
        "defaults",
        Object(&[
            field("enforce", LEVEL),
            field("audit", LEVEL),
            field("warn", LEVEL),
            field("enforce-version", Checked(policy_version)),
            field("audit-version", Checked(policy_version)),
            field("warn-version", Checked(policy_version)),
        ]),
    ),
    field(
        "exemptions",
        Object(&[
            field("usernames", TEXTS),
            field("runtimeClasses", List(&Checked(dns_name))),
            field("namespaces", List(&Checked(dns_name))),
        ]),
    ),
];

const EVENT_RATE_LIMIT: &[Field] = &[
    field(
        "apiVersion",
        OneOf(&["eventratelimit.admission.k8s.io/v1alpha1"]),
    ),
    field("kind", OneOf(&["Configuration"])),
    field("limits", List(&Object(LIMIT))),
];
const LIMIT: &[Field] = &[
    field(
        "type",
        OneOf(&["Server", "Namespace", "User", "SourceAndObject"]),
    ),
    field("qps", Integer),
    field("burst", Integer),
    field("cacheSize", Integer),
];

fn url_pattern(text: &str) -> Result<(), String> {
    let stem = text.strip_suffix('*').unwrap_or(text);
    let holds = text == "*" || stem.starts_with('/') && !stem.contains('*');
    expect(holds, text, "a path from `/`, with `*` only at its end")
}

fn api_group(text: &str) -> Result<(), String> {
    let holds = text.is_empty() || dns_name(text).is_ok();
    let what = "an API group without a version, such as `apps`";
    expect(holds, text, what)
}

fn dns_name(text: &str) -> Result<(), String> {
    text.parse::<DnsName>().map(drop)
}

fn policy_version(text: &str) -> Result<(), String> {
    let minor = text.strip_prefix("v1.").map(str::parse::<u32>);
    let holds = matches!(text, "" | "latest") || matches!(minor, Some(Ok(_)));
    expect(holds, text, "`latest` or a version such as `v1.34`")
}

fn api_server(version: Option<&Version>, on_unknown: OnUnknown) -> Consumer<'_> {
    Consumer {
        name: "kube-apiserver",
        version,
        described: DESCRIBED,
        on_unknown,
    }
}

fn list(value: Option<&Value>) -> &[Value] {
    value.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

impl Audit {
    pub(super) fn conform(&self, version: Option<&Version>, findings: &mut Findings) -> Self {
        let mut policy = self.policy.clone();
        // The versions that were removed had the same fields.
        if let Some(Value::String(given)) = policy.get_mut("apiVersion")
            && ["audit.k8s.io/v1alpha1", "audit.k8s.io/v1beta1"].contains(&given.as_str())
        {
            *given = AUDIT_VERSION.into();
        }
        let place = at!["controlPlane", "audit", "policy"];
        let consumer = api_server(version, OnUnknown::Ignores);
        let policy = consumer.conform(&policy, POLICY, &place, findings);
        let rules = policy.get("rules");
        if rules.is_some_and(|it| it.is_null() || it.as_array().is_some_and(Vec::is_empty)) {
            findings.refuse_new([place.clone(), at!["rules"]].concat(), "needs a rule");
        }
        let has = |value: &Value, key: &str| !list(value.get(key)).is_empty();
        for (index, rule) in list(rules).iter().enumerate() {
            let names_nothing = |it: &Value| has(it, "resourceNames") && !has(it, "resources");
            let message = if rule["level"].is_null() {
                "needs a `level`, such as `Metadata`"
            } else if has(rule, "nonResourceURLs")
                && (has(rule, "resources") || has(rule, "namespaces"))
            {
                "cannot have `nonResourceURLs` with `resources` or `namespaces`; write two rules"
            } else if list(rule.get("resources")).iter().any(names_nothing) {
                "has `resourceNames` without `resources` beside them"
            } else {
                continue;
            };
            findings.refuse_new([place.clone(), at!["rules", index]].concat(), message);
        }
        Self { policy, ..*self }
    }
}

impl Admission {
    pub(super) fn conform(&self, version: Option<&Version>, findings: &mut Findings) -> Self {
        let place = at!["controlPlane", "admission", "podSecurity"];
        let consumer = api_server(version, OnUnknown::Exits);
        let pod_security = consumer.conform(&self.pod_security, POD_SECURITY, &place, findings);
        let exemptions = pod_security.get("exemptions").and_then(Value::as_object);
        for (key, names) in exemptions.into_iter().flatten() {
            let names = list(Some(names));
            let distinct = std::collections::HashSet::<&Value>::from_iter(names);
            if distinct.len() < names.len() {
                let place = [place.clone(), at!["exemptions", key.as_str()]].concat();
                findings.refuse_new(place, "kube-apiserver refuses a name that is here twice");
            }
        }

        let place = at!["controlPlane", "admission", "eventRateLimit"];
        let consumer = api_server(version, OnUnknown::Ignores);
        let event_rate_limit =
            consumer.conform(&self.event_rate_limit, EVENT_RATE_LIMIT, &place, findings);
        let limits = list(event_rate_limit.get("limits"));
        if limits.is_empty() && !event_rate_limit.is_empty() {
            let message = "needs `limits`, such as `[{type: Server, qps: 50, burst: 100}]`";
            findings.refuse_new(place.clone(), message);
        }
        for (index, limit) in limits.iter().enumerate() {
            let is_positive = |key: &str| limit[key].as_i64().is_some_and(|it| it > 0);
            if limit["type"].is_null() || !is_positive("qps") || !is_positive("burst") {
                let place = [place.clone(), at!["limits", index]].concat();
                findings.refuse_new(place, "needs a `type`, and `qps` and `burst` above 0");
            }
        }
        Self {
            pod_security,
            event_rate_limit,
        }
    }
}
