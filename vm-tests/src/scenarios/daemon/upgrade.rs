//! One config change rolls a new Kubernetes and etcd through a cluster that is in use.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::cluster::fleet::{Fleet, Layout, SLOT};
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Containerd, Image, KUBERNETES};
use crate::process::Run;
use crate::wait::{in_parallel, wait_for};

pub const OLD: &str = "1.33.4";
pub const REPLICAS: usize = 3;
pub const MIN_AVAILABLE: usize = 2;

pub fn run(lab: &Lab) -> Result<()> {
    lab.payload.kubernetes(OLD)?;
    let both = [Image::control_plane(OLD), Image::control_plane(KUBERNETES)].concat();
    let layout = Layout {
        workers: 2,
        shared: json!({"versions": {"kubernetes": OLD}}),
        control_plane: json!({
            "images": lab.payload.images(&both)?,
            "controlPlane": {"rollout": {"window": {"start": "00:00", "length": "24h"}}},
        }),
        ..Layout::default()
    };
    let fleet = Fleet::start(lab, layout)?;
    let (control_plane, worker) = (&fleet.control_plane, &fleet.workers[0]);
    lab.step("a Deployment with a PodDisruptionBudget runs", || {
        deploy(&fleet.kubectl)
    })?;
    lab.step("a node cannot grant itself a slot", || {
        let mut label = lab.payload.kubernetes(KUBERNETES).and_then(|bin| worker.upload(&bin.join("kubectl"), "/root/kubectl"))
            .and_then(|()| worker.command(&format!("/root/kubectl --kubeconfig /etc/kubernetes/kubelet.conf label node w1 {SLOT}=granted.x")))?;
        let refusal = label.run().err().context("the API server let it")?;
        ensure!(format!("{refusal:#}").contains("not allowed to modify labels"), "{refusal:#}");
        Ok(())
    })?;

    let etcd = lab.payload.runtime(Containerd::V2)?.etcd;
    lab.step(
        "with the control-plane node paused, plan calls the change disruptive, and the workers wait",
        || {
            control_plane.run("nodeboot pause")?;
            fleet.publish(&json!({"versions": {"kubernetes": KUBERNETES, "etcd": etcd}}))?;
            let plan = control_plane.run("nodeboot plan --cloud none")?;
            for words in [
                "replaces the binary of kubelet",
                "replaces the binary of etcd",
                "restarts kube-apiserver",
            ] {
                ensure!(plan.contains(&format!("disruptive: it {words}")), "{plan}");
            }
            fleet.expect_described(
                worker,
                &["NodebootHealthy", "Waiting", "newer than the API server"],
            )
        },
    )?;
    lab.step(
        "the control plane goes first, then one worker at a time, within the PodDisruptionBudget",
        || {
            let snapshots = || {
                control_plane
                    .run("journalctl --unit nodeboot | grep -c 'took the snapshot' || true")
            };
            ensure!(snapshots()? == "0");
            control_plane.run("nodeboot resume")?;
            watch_rollout(&fleet)?;
            ensure!(snapshots()? == "1", "etcd was upgraded without a snapshot");
            control_plane.run(&format!("etcd --version | grep -F {etcd}"))?;
            let about: Value = serde_json::from_str(&fleet.kubectl.run("get --raw /version")?)?;
            ensure!(
                about["minor"]
                    .as_str()
                    .is_some_and(|minor| minor.starts_with("34")),
                "{about}"
            );
            in_parallel(fleet.nodes(), |node| node.wait_for_phase("ready"))
        },
    )?;
    lab.step(
        "the old config is refused by the control-plane node, as a downgrade",
        || {
            in_parallel(&fleet.workers, |worker| worker.run("nodeboot pause"))?;
            fleet.publish(&json!({}))?;
            fleet.expect_described(control_plane, &["ConfigRefused", "not downgraded"])?;
            fleet.publish(&json!({"versions": {"kubernetes": KUBERNETES, "etcd": etcd}}))?;
            in_parallel(&fleet.workers, |worker| worker.run("nodeboot resume"))
        },
    )?;
    lab.step(
        "an update's reboot waits for a drain, and the node is uncordoned after it",
        || {
            worker.run("touch /run/reboot-required")?;
            wait_for("the worker has gone down", 240, || {
                ensure!(!worker.is_on() || worker.run("true").is_err(), "it is up");
                Ok(())
            })?;
            let pods = fleet.kubectl.run("get pods --output=wide")?;
            ensure!(!pods.contains(" w1 "), "it was not drained: {pods}");
            worker.cut_power()?;
            worker.boot()?;
            wait_for("it is uncordoned and has released its slot", 180, || {
                let node = fleet.kubectl.get("node/w1")?;
                ensure!(
                    node["spec"]["unschedulable"].is_null()
                        && node["metadata"]["labels"][SLOT].is_null()
                );
                Ok(())
            })
        },
    )
}

pub fn deploy(kubectl: &Kubectl) -> Result<()> {
    let selector = json!({"matchLabels": {"app": "web"}});
    // It takes its time to be ready, so that evicting too fast would show.
    let script =
        "trap 'exit 0' TERM; sleep 3; echo -n >/ready; while :; do sleep 86400 & wait; done";
    let container = json!({
        "name": "web", "image": Image::Busybox.name(), "command": ["sh", "-c", script],
        "readinessProbe": {"exec": {"command": ["cat", "/ready"]}, "periodSeconds": 3, "timeoutSeconds": 30},
    });
    let spread = json!({"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": selector});
    let pod = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [container], "topologySpreadConstraints": [spread]}});
    kubectl.apply(&json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"},
        "spec": {"replicas": REPLICAS, "selector": selector, "template": pod},
    }))?;
    kubectl.apply(&json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"},
        "spec": {"minAvailable": MIN_AVAILABLE, "selector": selector},
    }))?;
    wait_for("all its pods are ready", 180, || {
        let ready = &kubectl.get("deployment/web")?["status"]["readyReplicas"];
        ensure!(*ready == REPLICAS, "{ready} are");
        Ok(())
    })
}

/// Whether the pod counts for its PodDisruptionBudget.
pub fn serves(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_null()
        && pod["status"]["containerStatuses"][0]["ready"] == true
}

/// Looks at the cluster until every node has the new version, and fails at any breach.
fn watch_rollout(fleet: &Fleet) -> Result<()> {
    let (mut drain_order, mut pods_seen) = (Vec::<String>::new(), BTreeSet::new());
    for _ in 0..900 {
        std::thread::sleep(Duration::from_secs(1));
        // The only API server is away for a while.
        let Ok(list) = fleet.kubectl.get("nodes,pods") else {
            continue;
        };
        let items = list["items"].as_array().context("no list")?;
        let (nodes, pods): (Vec<_>, Vec<_>) = items.iter().partition(|item| item["kind"] == "Node");
        let name = |item: &Value| {
            item["metadata"]["name"]
                .as_str()
                .unwrap_or_default()
                .to_owned()
        };
        pods_seen.extend(pods.iter().map(|pod| name(pod)));
        let serving = pods.iter().filter(|pod| serves(pod)).count();
        ensure!(
            serving >= MIN_AVAILABLE,
            "only {serving} pods serve: {}",
            fleet.kubectl.run("get pods --output=wide")?
        );

        let out = Vec::from_iter(
            nodes
                .iter()
                .filter(|node| node["spec"]["unschedulable"] == true)
                .map(|node| name(node)),
        );
        ensure!(out.len() <= 1, "{out:?} are cordoned at once");
        let is_new = |node: &&Value| {
            node["status"]["nodeInfo"]["kubeletVersion"] == format!("v{KUBERNETES}")
        };
        let is_done = out.is_empty() && nodes.iter().all(is_new);
        drain_order.extend(out);
        drain_order.dedup();
        if is_done {
            ensure!(
                drain_order == ["a", "w1", "w2"],
                "the nodes were drained in the order {drain_order:?}"
            );
            ensure!(
                pods_seen.len() >= 2 * REPLICAS,
                "not every pod was moved: {pods_seen:?}"
            );
            return Ok(());
        }
    }
    anyhow::bail!("the rollout has not ended; the nodes were drained in the order {drain_order:?}")
}
