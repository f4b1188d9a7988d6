//! The objects that run `nodeboot coordinator` in a cluster whose control plane is not nodeboot's.

use serde_json::{Value, json};

use super::{SYSTEM, Subject, binding, core_object, object, role, workload};
use crate::config::rollout::Rollout;
use crate::config::yaml;
use crate::model::control_plane::ROLE;
use crate::types::Sha256;

/// Of its Deployment, its Lease and all that goes with them.
pub const NAME: &str = "nodeboot-coordinator";
/// As `packaging/image` names it.
pub const IMAGE: &str = concat!("localhost/nodeboot-coordinator:", env!("CARGO_PKG_VERSION"));
/// For its test Pods. Whoever can create a Pod in kube-system can use any service account there.
pub const PROBE_NAMESPACE: &str = "nodeboot-probes";
/// The ConfigMap with the pause and the halts.
pub const CONTROL: &str = "nodeboot-rollout";
/// The Lease on which nodeboot's own control-plane nodes elect their leader.
pub const CONTROL_PLANE_LEASE: &str = "nodeboot";
/// The variable that names the Node of the coordinator's pod.
pub const NODE_VARIABLE: &str = "NODE_NAME";
const POLICY_DIR: &str = "/policy";
const POLICY_FILE: &str = "rollout.yaml";
const USER: u32 = 65532;

/// In the order in which they can be applied.
pub fn objects(image: &str, policy: Option<&Rollout>) -> Vec<Value> {
    let mut objects = vec![
        probe_namespace(),
        core_object("ServiceAccount", NAME, json!({})),
        // RBAC cannot limit `create` to one name. Being empty, these overwrite nothing when applied again.
        core_object("ConfigMap", CONTROL, json!({})),
        object("coordination.k8s.io/v1", "Lease", SYSTEM, NAME, json!({})),
    ];
    for (namespace, rules) in rules() {
        let mut binding = binding(namespace, NAME, NAME, Subject::SystemAccount(NAME));
        binding["metadata"]["name"] = json!(NAME);
        objects.extend([role(namespace, NAME, rules), binding]);
    }
    let policy = policy.map(|policy| yaml::to_string(&json!(policy)));
    if let Some(text) = &policy {
        let data = json!({"data": {POLICY_FILE: text}});
        objects.push(core_object("ConfigMap", NAME, data));
    }
    objects.push(deployment(image, policy.as_deref()));
    objects
}

pub fn probe_namespace() -> Value {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let fields = json!({"metadata": {"labels": labels}});
    object("v1", "Namespace", "", PROBE_NAMESPACE, fields)
}

/// By namespace.
fn rules() -> [(&'static str, Value); 3] {
    let any = |resource: &str, verbs: &[&str]| json!({"apiGroups": [""], "resources": [resource], "verbs": verbs});
    let one = |group: &str, resource: &str, name: &str, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "resourceNames": [name], "verbs": verbs});
    let lease = |name, verbs| one("coordination.k8s.io", "leases", name, verbs);
    let cluster = vec![
        any("nodes", &["list", "patch"]),
        any("pods", &["list"]),
        any("pods/eviction", &["create"]),
        one("", "namespaces", PROBE_NAMESPACE, &["get"]),
        json!({"nonResourceURLs": ["/version"], "verbs": ["get"]}),
    ];
    let system = vec![
        one("", "configmaps", CONTROL, &["get", "patch"]),
        lease(NAME, &["get", "update"]),
        lease(CONTROL_PLANE_LEASE, &["get"]),
    ];
    let probes = vec![
        any("pods", &["get", "create", "delete", "deletecollection"]),
        any("events", &["list"]),
    ];
    [
        ("", cluster.into()),
        (SYSTEM, system.into()),
        (PROBE_NAMESPACE, probes.into()),
    ]
}

fn deployment(image: &str, policy: Option<&str>) -> Value {
    let labels = json!({"app.kubernetes.io/name": NAME});
    let mut container = json!({
        "name": "coordinator",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "args": ["coordinator"],
        "env": [{"name": NODE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": USER,
            "runAsGroup": USER,
            "readOnlyRootFilesystem": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    // Only preferred, since a hosted control plane has no Nodes.
    let preference = json!({"matchExpressions": [{"key": ROLE, "operator": "Exists"}]});
    let mut pod = json!({
        "metadata": {"labels": labels},
        "spec": {
            "serviceAccountName": NAME,
            "priorityClassName": "system-cluster-critical",
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "affinity": {"nodeAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": preference}],
            }},
            "tolerations": [{"key": ROLE, "operator": "Exists", "effect": "NoSchedule"}],
        },
    });
    if let Some(text) = policy {
        let file = format!("{POLICY_DIR}/{POLICY_FILE}");
        container["args"] = json!(["coordinator", "--cloud=none", "--config", file]);
        container["volumeMounts"] =
            json!([{"name": "policy", "mountPath": POLICY_DIR, "readOnly": true}]);
        pod["spec"]["volumes"] = json!([{"name": "policy", "configMap": {"name": NAME}}]);
        // The policy is read once, so another one must replace the pod.
        pod["metadata"]["annotations"] = json!({"nodeboot/policy": Sha256::of(text.as_bytes())});
    }
    pod["spec"]["containers"] = json!([container]);
    let spec = json!({"selector": {"matchLabels": labels}, "template": pod});
    workload("Deployment", NAME, json!({"spec": spec}))
}
