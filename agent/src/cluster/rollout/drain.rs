//! Moving pods off a node.

use anyhow::Result;
use reqwest::StatusCode;
use serde_json::json;

use crate::clients::kubernetes::{self, Kubernetes, unless};

const DEFAULT_GRACE_SECONDS: u64 = 30;

pub struct Pod {
    pub uid: String,
    namespace: String,
    name: String,
    has_controller: bool,
    pub is_ending: bool,
    has_ended: bool,
    pub grace_seconds: u64,
}

impl Pod {
    /// `None` for a pod that has ended by itself, or that belongs to the node and would only come
    /// back. A deleted pod counts until it is gone, since kubelet has yet to release its volumes.
    fn of(pod: kubernetes::Pod) -> Option<Self> {
        let (metadata, grace) = (pod.metadata, pod.spec.termination_grace_period_seconds);
        let owners = &metadata.owner_references;
        let is_ending = metadata.deletion_timestamp.is_some();
        let has_ended = matches!(&*pod.status.phase, "Succeeded" | "Failed");
        let stays = owners.iter().any(|owner| owner.kind == "DaemonSet")
            || metadata.annotation("kubernetes.io/config.mirror").is_some()
            || has_ended && !is_ending;
        (!stays).then_some(Self {
            has_controller: owners.iter().any(|owner| owner.controller),
            is_ending,
            has_ended,
            grace_seconds: (grace.and_then(|it| it.try_into().ok()))
                .unwrap_or(DEFAULT_GRACE_SECONDS),
            uid: metadata.uid,
            namespace: metadata.namespace,
            name: metadata.name,
        })
    }

    pub fn path(&self) -> [&str; 6] {
        let (namespace, name) = (&self.namespace, &self.name);
        ["api", "v1", "namespaces", namespace, "pods", name]
    }
}

/// The pods that must leave `node`.
pub async fn pods_on(api: &Kubernetes, node: &str) -> Result<Vec<Pod>> {
    let (selector, mut pods) = (format!("spec.nodeName={node}"), Vec::new());
    let selector = [("fieldSelector", selector.as_str())];
    let keep = |pod| pods.extend(Pod::of(pod));
    api.visit(&["api", "v1", "pods"], &selector, keep).await?;
    Ok(pods)
}

/// Names the pods that no controller would create again, if there are any.
pub fn irreplaceable(pods: &[Pod]) -> Option<String> {
    let mut bare = (pods.iter()).filter(|pod| !pod.has_controller && !pod.is_ending);
    let (namespace, name) = bare.next().map(|pod| (&pod.namespace, &pod.name))?;
    let more = match bare.count() {
        0 => String::new(),
        count => format!(" (and {count} more)"),
    };
    Some(format!(
        "no controller owns the pod {namespace}/{name}{more}, so it would be gone for good; \
         let it finish, or run `kubectl delete pod --namespace {namespace} {name}`"
    ))
}

/// Asks for each pod's eviction. Says what is still in the way, if anything.
pub async fn evict(api: &Kubernetes, mut pods: Vec<Pod>) -> Option<String> {
    // A drain has no deadline, and a finalizer may keep such a pod for ever.
    pods.retain(|pod| !pod.has_ended);
    // The wait may be long, so the other pods stay too.
    if let Some(obstacle) = irreplaceable(&pods) {
        return Some(obstacle);
    }
    let mut obstacle = pods
        .first()
        .map(|pod| format!("the pod {}/{} is ending", pod.namespace, pod.name));
    for pod in pods.iter().filter(|pod| !pod.is_ending) {
        let (namespace, name) = (&pod.namespace, &pod.name);
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": namespace, "name": name},
            // A StatefulSet gives the replacement the same name.
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let path = [&pod.path()[..], &["eviction"]].concat();
        if let Err(cause) = unless(&[StatusCode::NOT_FOUND], api.create(&path, &eviction).await) {
            obstacle = Some(format!(
                "the pod {namespace}/{name} cannot be evicted yet: {cause:#}"
            ));
        }
    }
    obstacle
}

#[test]
fn only_a_running_pod_that_no_controller_owns_holds_the_drain() {
    let holds = |mut metadata: serde_json::Value, phase: &str| {
        (metadata["namespace"], metadata["name"]) = (json!("ns"), json!("p"));
        let pod = json!({"metadata": metadata, "status": {"phase": phase}});
        let pod = Pod::of(serde_json::from_value(pod).unwrap());
        irreplaceable(&Vec::from_iter(pod))
    };
    let owned =
        |controller| json!({"ownerReferences": [{"kind": "Job", "controller": controller}]});
    assert!(holds(json!({}), "Running").unwrap().contains("pod ns/p,"));
    assert!(holds(owned(false), "Running").is_some());
    assert_eq!(holds(owned(true), "Running"), None);
    assert_eq!(holds(json!({}), "Succeeded"), None);
    assert_eq!(holds(json!({"deletionTimestamp": "now"}), "Running"), None);
    let mirror = json!({"annotations": {"kubernetes.io/config.mirror": "x"}});
    assert_eq!(holds(mirror, "Running"), None);
}

#[test]
fn a_deleted_pod_that_has_ended_is_still_on_the_node() {
    let is_there = |metadata: serde_json::Value| {
        let pod = json!({"metadata": metadata, "status": {"phase": "Succeeded"}});
        Pod::of(serde_json::from_value(pod).unwrap()).is_some()
    };
    assert!(is_there(json!({"deletionTimestamp": "now"})));
    assert!(!is_there(json!({})));
}
