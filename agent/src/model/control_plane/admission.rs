//! The API server's admission plugins, and their settings.

use serde_json::json;

use super::ControlPlaneNode;
use super::static_pod::StaticPod;
use crate::model::{Builder, formats};

const ENABLE: &str = "enable-admission-plugins";
const DISABLE: &str = "disable-admission-plugins";
const FILE: &str = "admission-control-config-file";

pub(super) fn add(node: &ControlPlaneNode, pod: &mut StaticPod, out: &mut Builder) {
    let (settings, own) = (&node.settings.admission, &pod.own);
    let is_hardened = node.config.is_hardened();
    // The profile gives way to the operator's flags.
    let hardens =
        |plugin| is_hardened && !own.has(FILE) && !own.removes(FILE) && !own.lists(DISABLE, plugin);
    let mut enabled = vec!["NodeRestriction"];
    enabled.extend(is_hardened.then_some("DenyServiceExternalIPs"));
    let mut plugins = Vec::new();
    if !settings.pod_security.is_empty() || hardens("PodSecurity") {
        let mut configuration = json!({
            "apiVersion": "pod-security.admission.config.k8s.io/v1",
            "kind": "PodSecurityConfiguration",
            "exemptions": {"namespaces": ["kube-system"]},
        });
        if is_hardened {
            configuration["defaults"] = json!({"enforce": "baseline"});
        }
        formats::overlay(&mut configuration, &settings.pod_security);
        plugins.push(json!({"name": "PodSecurity", "configuration": configuration}));
    }
    if !settings.event_rate_limit.is_empty() || hardens("EventRateLimit") {
        let mut configuration = json!({
            "apiVersion": "eventratelimit.admission.k8s.io/v1alpha1",
            "kind": "Configuration",
            "limits": [{"type": "Namespace", "qps": 50, "burst": 100}],
        });
        formats::overlay(&mut configuration, &settings.event_rate_limit);
        plugins.push(json!({"name": "EventRateLimit", "configuration": configuration}));
        enabled.push("EventRateLimit");
    }
    // The API server does not start with a plugin in both lists.
    enabled.retain(|plugin| !own.lists(DISABLE, plugin));
    pod.merge(ENABLE, &enabled);
    if !plugins.is_empty() {
        let config = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": plugins});
        let path = pod.file("admission.yaml", formats::yaml(&config), out);
        pod.flags.set(FILE, path);
    }
}
