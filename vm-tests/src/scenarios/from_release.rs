//! A cluster that the last release made upgrades to this build, and a node whose upgrade fails
//! returns to the release.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::agent::{config_file, lock_file};
use crate::cluster::NAME;
use crate::delivery::wait_until_applied;
use crate::files;
use crate::guest::Guest;
use crate::host::binary;
use crate::kubeadm::tolerate_a_full_host;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Containerd, Image, KUBERNETES, REGISTRY};
use crate::process::{Run, isolated};
use crate::wait::{in_parallel, wait_for};

const INSTALLED: &str = "/usr/local/bin/nodeboot";
/// While it is there, no daemon starts but the release's.
const ONLY_THE_RELEASE: &str = "/run/systemd/system/nodeboot.service.d/only-the-release.conf";

pub fn run(lab: &Lab) -> Result<()> {
    let release = binary::cached_release(&lab.payload.cache)?;
    let operator = Operator::new(lab, &release)?;
    let (control_plane, worker) = (&operator.control_plane, &operator.worker);
    let kubectl = lab.step(
        "the release makes a control-plane node and a worker",
        || operator.install(),
    )?;
    let pods = lab.step("the cluster has a Secret, and a pod on each node", || {
        fill(&kubectl)?;
        pods(&kubectl)
    })?;

    let url = lab
        .mirror
        .publish("/nodeboot", std::fs::read(&lab.binary)?)?;
    let upgrade = json!({"assets": [{
        "name": "nodeboot", "urls": [url], "sha256": files::sha256(&lab.binary)?,
        "install": {"path": INSTALLED, "mode": "0755"},
    }]});
    // It cannot be verified before the scenario has broken it, and is rolled back soon after.
    let with_short_deadline = |max_pods: u32| {
        let mut sections = upgrade.clone();
        sections["daemon"] = json!({"healthyFor": "25s", "healthDeadline": "30s"});
        sections["kubelet"] = json!({"config": {"maxPods": max_pods}});
        sections
    };
    let mut broken = with_short_deadline(50);
    broken["kubelet"]["config"]["cgroupRoot"] = json!("/nonsense");

    lab.step(
        "the control-plane node's upgrade fails, and the release's etcd opens the data of etcd's user",
        || {
            operator.publish(control_plane, &broken)?;
            wait_for_etcd(control_plane, "etcd")?;
            expect_back(&operator, control_plane, 2, "kubelet.service")?;
            wait_for_etcd(control_plane, "root")
        },
    )?;
    lab.step(
        "the control-plane node upgrades by a published config",
        || {
            operator.publish(control_plane, &upgrade)?;
            expect_upgraded(lab, control_plane, 3)?;
            wait_for_etcd(control_plane, "etcd")
        },
    )?;
    lab.step(
        "the worker's upgrade breaks kubelet, and the new daemon puts the release back",
        || {
            operator.publish(worker, &broken)?;
            wait_until_running(worker, &lab.binary)?;
            expect_back(&operator, worker, 2, "kubelet.service")
        },
    )?;
    lab.step(
        "its next upgrade's daemon fails, and the release's guard undoes that",
        || {
            operator.publish(worker, &with_short_deadline(60))?;
            wait_until_running(worker, &lab.binary)?;
            let is_saved = "grep '\"sparse\"' /var/lib/nodeboot/config.json";
            worker.wait_for("the new daemon has saved its state", 60, is_saved)?;
            let compare = format!("/usr/bin/cmp {INSTALLED} /root/release");
            worker.write(
                ONLY_THE_RELEASE,
                format!("[Service]\nExecStartPre={compare}\n"),
            )?;
            worker.run("systemctl daemon-reload; systemctl restart --no-block nodeboot")?;
            expect_back(&operator, worker, 3, "nodeboot.service was still failing")?;
            worker.run(&format!("rm {ONLY_THE_RELEASE}; systemctl daemon-reload"))
        },
    )?;
    lab.step("a good upgrade then reaches the worker", || {
        operator.publish(worker, &upgrade)?;
        expect_upgraded(lab, worker, 4)
    })?;
    lab.step(
        "a config that was rejected before the upgrade stays rejected",
        || {
            operator.publish(worker, &broken)?;
            let status = worker.wait_for_phase("rolledBack")?;
            let reason = status["reason"].to_string();
            ensure!(
                status["generation"] == 4 && reason.contains("generation 2 was"),
                "{status}"
            );
            operator.publish(worker, &upgrade)?;
            worker.wait_for_phase("ready")
        },
    )?;
    lab.step(
        "a path that the release followed is not read while others can write it",
        || {
            worker.run("chmod o+w /etc/nodeboot/own")?;
            worker.write(
                "/etc/nodeboot/own/x.yaml",
                "files: [{path: /planted, content: x}]",
            )?;
            let says_so = "nodeboot status | grep 'can write /etc/nodeboot/own'";
            worker.wait_for("status says so", 60, says_so)?;
            worker
                .run("test ! -e /planted; rm /etc/nodeboot/own/x.yaml; chmod o-w /etc/nodeboot/own")
        },
    )?;
    lab.step(
        "the pods have run throughout, and the Secret is there",
        || {
            in_parallel([control_plane, worker], |node| {
                kubectl.wait_until_ready(node)
            })?;
            let now = self::pods(&kubectl)?;
            ensure!(now == pods, "the containers {pods} became {now}");
            let secret = kubectl.get("secret/before")?;
            ensure!(secret["data"]["word"] == "a2VwdA==", "{secret}");
            control_plane
                .run("nodeboot --cloud none etcd snapshot")
                .map(drop)
        },
    )
}

/// Uses the release's commands and what they write, so it shares nothing with a `Fleet`. Each node
/// follows a signed config of its own.
struct Operator<'a> {
    lab: &'a Lab,
    release: &'a Path,
    control_plane: Guest,
    worker: Guest,
    /// What `init` wrote, and the signing key.
    dir: PathBuf,
    pin: String,
    locked: Value,
}

impl<'a> Operator<'a> {
    fn new(lab: &'a Lab, release: &'a Path) -> Result<Self> {
        let (control_plane, worker, dir) =
            (lab.boot("a")?, lab.boot("w1")?, lab.scratch("cluster")?);
        let nodes_flag = format!("--control-plane=a={}", control_plane.address());
        let init = ["init", "--cloud=none", "--name", NAME, &nodes_flag, "--out"];
        isolated(release).args(init).arg(&dir).run()?;
        let new_key = ["sign", "--new-key", "--key"];
        let pin = isolated(release).args(new_key).arg(dir.join("key")).run()?;
        let mut versions = lab.payload.versions(Containerd::V1)?;
        versions["etcd"] = json!(lab.payload.runtime(Containerd::V1)?.etcd);
        let lock = lock_file(lab.nodeboot(), &json!({"versions": versions}))?;
        let assets = serde_yaml::from_str::<Value>(&lock)?["assets"].take();
        Ok(Self {
            locked: json!({"versions": versions, "assets": assets}),
            lab,
            release,
            control_plane,
            worker,
            dir,
            pin,
        })
    }

    fn install(&self) -> Result<Kubectl> {
        let (lab, nodes) = (self.lab, [&self.control_plane, &self.worker]);
        let kubectl = Kubectl::new(lab, &files::read(self.dir.join("admin.kubeconfig"))?)?;
        (self.control_plane).upload(&self.dir.join("secrets"), "/etc/nodeboot/secrets")?;
        let common = [Image::Pause, Image::Busybox];
        let of_control_plane = json!({
            "images": lab.payload.images(&[&common[..], &Image::control_plane(KUBERNETES)].concat())?,
            "controlPlane": {"coreDns": {"enabled": false}},
        });
        let of_worker = json!({"images": lab.payload.images(&common)?});
        let configs = [("a.yaml", of_control_plane), ("worker.yaml", of_worker)];
        in_parallel(nodes.into_iter().zip(configs), |(node, (file, mut own))| {
            node.run(&format!("rm {INSTALLED}"))?;
            node.upload(self.release, "/root/release")?;
            node.upload(&self.dir.join(file), "/etc/nodeboot/own/init.yaml")?;
            own["cluster"] = json!({"imageRepository": REGISTRY, "kubeProxy": {"mode": "off"}});
            own["containerd"] = json!({"pauseImage": Image::Pause.name()});
            own["kubelet"] = json!({"config": tolerate_a_full_host()});
            own["network"] = json!({"bridge": {"podCidrs": [node.pod_cidr()]}});
            own["daemon"] =
                json!({"pollInterval": "2s", "checkInterval": "2s", "healthyFor": "6s"});
            node.write("/etc/nodeboot/own/node.yaml", config_file(&own)?)?;
            self.publish(node, &json!({}))?;
            let published = lab.mirror.url(&published(node)) + &self.pin;
            node.run(&format!(
                "/root/release install --cloud none --config /etc/nodeboot/own --config '{published}'"
            ))?;
            wait_until_applied(node)?;
            kubectl.wait_until_ready(node)?;
            node.wait_for_phase("ready")?;
            wait_until_running(node, self.release)
        })?;
        Ok(kubectl)
    }

    /// Publishes the locked versions, with `changes` as a second document.
    fn publish(&self, node: &Guest, changes: &Value) -> Result<()> {
        let file = self.dir.join(format!("for-{}.yaml", node.name()));
        let documents = [config_file(&self.locked)?, serde_yaml::to_string(changes)?];
        files::write(&file, documents.join("---\n"))?;
        let mut sign = isolated(self.release);
        sign.args(["sign", "--key"]).arg(self.dir.join("key"));
        sign.arg(&file).run()?;
        (self
            .lab
            .mirror
            .publish(&published(node), files::read(&file)?))
        .map(drop)
    }
}

fn published(node: &Guest) -> String {
    format!("/{}.yaml", node.name())
}

/// A DaemonSet, since a drain would move any other pod.
fn fill(kubectl: &Kubectl) -> Result<()> {
    kubectl.run("create secret generic before --from-literal=word=kept")?;
    let labels = json!({"app": "stays"});
    let container =
        json!({"name": "stays", "image": Image::Busybox.name(), "command": ["sleep", "86400"]});
    let pod = json!({"containers": [container], "tolerations": [{"operator": "Exists"}]});
    kubectl.apply(&json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "stays"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    }))
}

/// The IDs of the DaemonSet's containers, once both run.
fn pods(kubectl: &Kubectl) -> Result<Value> {
    wait_for("a pod runs on each node", 180, || {
        let pods = kubectl.get("pods")?;
        let states = pods["items"].as_array().context("no list")?.iter();
        let states = states.map(|pod| &pod["status"]["containerStatuses"][0]);
        let running = states.filter(|state| state["ready"] == true);
        let ids = Vec::from_iter(running.map(|state| state["containerID"].clone()));
        ensure!(ids.len() == 2, "only {ids:?} run");
        Ok(json!(ids))
    })
}

fn wait_until_running(node: &Guest, binary: &Path) -> Result<()> {
    // The two builds differ in size, which is much cheaper to poll than a hash.
    let size = files::open(binary)?.metadata()?.len();
    let daemon = "/proc/$(systemctl show nodeboot --value -p MainPID)/exe";
    let script = format!("test $(stat -Lc %s {daemon}) = {size}");
    (node.wait_for(&format!("the daemon is {}", binary.display()), 180, &script)).map(drop)
}

fn wait_for_etcd(node: &Guest, user: &str) -> Result<()> {
    let script =
        format!("test $(ps -C etcd -o user=) = {user}; nodeboot --cloud none etcd members");
    (node.wait_for(&format!("etcd serves as {user}"), 180, &script)).map(drop)
}

fn expect_upgraded(lab: &Lab, node: &Guest, generation: u64) -> Result<()> {
    wait_until_running(node, &lab.binary)?;
    node.wait_for_generation_after(generation - 1)?;
    let status = status_after_polls(lab, node)?;
    ensure!(
        status["generation"] == generation && status["configError"].is_null(),
        "the same config is refused, or is a new generation: {status}"
    );
    Ok(())
}

/// The node has left `rejected` for the release's generation, and does not try it again.
fn expect_back(operator: &Operator, node: &Guest, rejected: usize, cause: &str) -> Result<()> {
    let lab = operator.lab;
    wait_until_running(node, operator.release)?;
    // The release renders the node in its own way, and restarts its daemon once more for that.
    let is_rendered = "test ! -e /etc/systemd/system/nodeboot-metadata-guard.service";
    node.wait_for(
        "the release has pruned what it does not know",
        60,
        is_rendered,
    )?;
    status_after_polls(lab, node)?;
    node.wait_for_phase("rolledBack")?;
    let status = status_after_polls(lab, node)?;
    ensure!(
        status["generation"] == 1
            && status["generations"].as_array().map(Vec::len) == Some(rejected)
            && status["reason"].to_string().contains(cause)
            && status["problems"] == json!([]),
        "{status}"
    );
    let unreadable = "journalctl --unit nodeboot | grep -E 'is damaged|newer nodeboot' || true";
    node.expect(unreadable, "")
}

fn status_after_polls(lab: &Lab, node: &Guest) -> Result<Value> {
    lab.mirror.take_requests();
    wait_for("the node has polled twice", 90, || {
        let requests = lab.mirror.requests();
        ensure!(
            requests
                .iter()
                .filter(|it| it.path == published(node))
                .count()
                >= 2
        );
        Ok(())
    })?;
    node.status()
}
