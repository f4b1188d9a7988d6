//! The API server's audit log.

use serde_json::{Value, json};

use super::ControlPlaneNode;
use super::static_pod::StaticPod;
use crate::config::components::AUDIT_VERSION;
use crate::model::resource::Entry;
use crate::model::{Builder, formats};
use crate::types::Mode;

const DIR: &str = "/var/log/kubernetes/audit";
const POLICY_FLAG: &str = "audit-policy-file";

pub(super) fn add(node: &ControlPlaneNode, pod: &mut StaticPod, out: &mut Builder) {
    let settings = &node.settings.audit;
    let is_ours = settings.policy.is_empty();
    let is_left_to_flags = pod.own.has(POLICY_FLAG) || pod.own.removes(POLICY_FLAG);
    if !settings.enabled || is_ours && is_left_to_flags {
        return;
    }
    let mut policy = if is_ours {
        metadata(node.plane.member())
    } else {
        json!({})
    };
    (policy["apiVersion"], policy["kind"]) = (AUDIT_VERSION.into(), "Policy".into());
    formats::overlay(&mut policy, &settings.policy);
    let path = pod.file("audit-policy.yaml", formats::yaml(&policy), out);
    let dir = Entry::dir(DIR).with_mode(Mode::PRIVATE_DIR);
    pod.needs.push(out.add(dir));
    pod.mount(DIR, true);

    // Those who have a policy of their own rely on how long its files stay, and on their names.
    let as_benchmark = is_ours || node.config.is_hardened();
    let keep = settings.keep.unwrap_or(if as_benchmark { 10 } else { 5 });
    pod.flags
        .set(POLICY_FLAG, path)
        .set("audit-log-path", format!("{DIR}/audit.log"))
        .set("audit-log-maxsize", settings.file_mib)
        .set("audit-log-maxbackup", keep)
        .set_list("audit-log-maxage", as_benchmark.then_some(30))
        .set_list("audit-log-compress", is_ours.then_some(true));
}

/// Who did what and when, without the bodies, and without what an idle cluster does all day.
/// The first rule that matches counts.
fn metadata(member: &str) -> Value {
    let daemon = format!("nodeboot:{member}");
    let components = [
        daemon.as_str(),
        "system:apiserver",
        "system:kube-controller-manager",
        "system:kube-scheduler",
    ];
    let groups = ["system:nodes", "system:serviceaccounts:kube-system"];
    let reads = ["get", "list", "watch"];
    let leases = json!([{"group": "coordination.k8s.io", "resources": ["leases"]}]);
    json!({
        "omitStages": ["RequestReceived"],
        "rules": [
            {"level": "Metadata", "resources": [{"group": "", "resources": ["secrets"]}]},
            {"level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*", "/version", "/api*", "/openapi/*"]},
            {"level": "None", "verbs": ["get", "update"], "resources": leases},
            {"level": "None", "verbs": ["create", "update", "patch"], "resources": [
                {"group": "", "resources": ["events"]},
                {"group": "events.k8s.io", "resources": ["events"]},
            ]},
            {"level": "None", "verbs": reads, "users": components},
            {"level": "None", "verbs": reads, "userGroups": groups},
            {"level": "Metadata"},
        ],
    })
}
