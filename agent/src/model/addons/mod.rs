//! The Kubernetes objects that the control plane's daemon keeps in the cluster, and the coordinator's.

pub mod coordinator;
mod core_dns;
mod joining;
mod kube_proxy;
mod overlay;
mod pod_ranges;

use std::time::SystemTime;

use serde_json::{Value, json};

pub(super) use core_dns::check_image as check_dns_image;
pub use core_dns::{SELECTOR as CORE_DNS_SELECTOR, image as core_dns_image};
pub use joining::{JOINERS, KUBELET_CLIENT, LISTED, TRUST_KEY, is_dropped_token, token_secret};
pub use kube_proxy::image as kube_proxy_image;

use crate::config::NodeConfig;
use crate::facts::Facts;
use crate::types::Secrets;

const SYSTEM: &str = "kube-system";
const RBAC: &str = "rbac.authorization.k8s.io";
const RBAC_VERSION: &str = "rbac.authorization.k8s.io/v1";

/// What is wanted in the cluster, and what was and no longer is.
#[derive(Default)]
pub struct Objects {
    pub wanted: Vec<Value>,
    /// Each is deleted if nodeboot created it.
    pub unwanted: Vec<Value>,
}

pub fn objects(
    config: &NodeConfig,
    secrets: &Secrets,
    facts: &Facts,
    authority: &str,
    now: SystemTime,
) -> Objects {
    let mut objects = Objects {
        wanted: joining::objects(config, secrets, authority, now),
        unwanted: vec![joining::approval_of_any_name()],
    };
    pod_ranges::add(&config.cluster, &mut objects);
    overlay::add(&config.network, &mut objects);
    kube_proxy::add(config, facts, &mut objects);
    core_dns::add(config, &mut objects);
    objects
}

pub fn admin_binding(group: &str) -> Value {
    binding("", "admins", "cluster-admin", Subject::Group(group))
}

/// The label by which nodeboot knows its own objects.
pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "nodeboot");

/// An object with `fields` at its top. An empty `namespace` is the cluster's scope.
fn object(api_version: &str, kind: &str, namespace: &str, name: &str, mut fields: Value) -> Value {
    fields["apiVersion"] = json!(api_version);
    fields["kind"] = json!(kind);
    fields["metadata"]["name"] = json!(name);
    fields["metadata"]["labels"][MANAGED_BY.0] = json!(MANAGED_BY.1);
    if !namespace.is_empty() {
        fields["metadata"]["namespace"] = json!(namespace);
    }
    fields
}

/// An object of the core API in kube-system.
fn core_object(kind: &str, name: &str, fields: Value) -> Value {
    object("v1", kind, SYSTEM, name, fields)
}

fn workload(kind: &str, name: &str, fields: Value) -> Value {
    object("apps/v1", kind, SYSTEM, name, fields)
}

fn role_kind(namespace: &str) -> &'static str {
    match namespace {
        "" => "ClusterRole",
        _ => "Role",
    }
}

/// A Role, or with an empty `namespace` a ClusterRole.
fn role(namespace: &str, name: &str, rules: Value) -> Value {
    let fields = json!({"rules": rules});
    object(RBAC_VERSION, role_kind(namespace), namespace, name, fields)
}

enum Subject<'a> {
    User(&'a str),
    Group(&'a str),
    SystemAccount(&'a str),
}

/// Grants a Role of `namespace`, or with an empty one a ClusterRole.
fn binding(namespace: &str, name: &str, role: &str, subject: Subject) -> Value {
    let subject = match subject {
        Subject::User(name) => json!({"apiGroup": RBAC, "kind": "User", "name": name}),
        Subject::Group(name) => json!({"apiGroup": RBAC, "kind": "Group", "name": name}),
        Subject::SystemAccount(name) => {
            json!({"kind": "ServiceAccount", "namespace": SYSTEM, "name": name})
        }
    };
    let kind = role_kind(namespace);
    let fields =
        json!({"roleRef": {"apiGroup": RBAC, "kind": kind, "name": role}, "subjects": [subject]});
    let (kind, name) = (format!("{kind}Binding"), format!("nodeboot:{name}"));
    object(RBAC_VERSION, &kind, namespace, &name, fields)
}
