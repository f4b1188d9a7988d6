//! A Deployment and its Secret, which must outlast all that is done to their cluster.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::kubectl::Kubectl;
use crate::payload::Image;
use crate::wait::wait_for;

const REPLICAS: usize = 2;
const SECRET: &str = "the same as ever";

/// The IDs of its containers.
#[derive(Debug, PartialEq)]
pub struct Workload(BTreeSet<String>);

impl Workload {
    pub fn deploy(kubectl: &Kubectl) -> Result<Self> {
        let labels = json!({"app": "web"});
        let container = json!({
            "name": "web", "image": Image::Busybox.name(),
            "command": ["sh", "-c", "trap 'exit 0' TERM; while :; do sleep 86400 & wait; done"],
            "volumeMounts": [{"name": "secret", "mountPath": "/secret"}],
        });
        let pod = json!({"containers": [container], "volumes": [{"name": "secret", "secret": {"secretName": "web"}}]});
        let objects = [
            ("v1", "Secret", json!({"stringData": {"text": SECRET}})),
            (
                "policy/v1",
                "PodDisruptionBudget",
                json!({"spec": {"minAvailable": 1, "selector": {"matchLabels": labels}}}),
            ),
            (
                "apps/v1",
                "Deployment",
                json!({"spec": {
                    "replicas": REPLICAS, "selector": {"matchLabels": labels},
                    "template": {"metadata": {"labels": labels}, "spec": pod},
                }}),
            ),
        ];
        for (version, kind, mut object) in objects {
            (object["apiVersion"], object["kind"]) = (json!(version), json!(kind));
            object["metadata"] = json!({"name": "web"});
            kubectl.apply(&object)?;
        }
        Self::running(kubectl)
    }

    /// Waits until all its pods run, and both they and the API have the Secret.
    pub fn running(kubectl: &Kubectl) -> Result<Self> {
        wait_for("the workload runs", 180, || {
            let (pods, mut containers) = (kubectl.get("pods --selector=app=web")?, BTreeSet::new());
            for pod in pods["items"].as_array().into_iter().flatten() {
                let name = pod["metadata"]["name"].as_str().unwrap_or_default();
                ensure!(kubectl.run(&format!("exec {name} -- cat /secret/text"))? == SECRET);
                // A container runs before kubelet has reported it.
                let id = pod["status"]["containerStatuses"][0]["containerID"].as_str();
                containers.insert(id.context("its status names no container")?.to_owned());
            }
            let stored =
                kubectl.run("get secret/web --output=go-template={{.data.text|base64decode}}")?;
            ensure!(
                containers.len() == REPLICAS && stored == SECRET,
                "{containers:?}, {stored}"
            );
            Ok(Self(containers))
        })
    }

    pub fn expect_untouched(&self, kubectl: &Kubectl) -> Result<()> {
        let now = Self::running(kubectl)?;
        ensure!(now == *self, "{self:?} has become {now:?}");
        Ok(())
    }
}
