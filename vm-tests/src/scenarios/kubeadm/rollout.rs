//! The coordinator runs as a Deployment in a kubeadm cluster, and leads the adopted workers through
//! an upgrade and past a harmful config.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::facts::Facts;
use super::history::History;
use super::worker::{UNDO, expect_kubelet};
use super::{kubelet_upgrade, packaged, short_timers};
use crate::agent::config_file;
use crate::delivery::checkout;
use crate::files;
use crate::guest::Guest;
use crate::kubeadm::ControlPlane;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Containerd, Image, KUBERNETES};
use crate::process::{Run, isolated};
use crate::scenarios::daemon::upgrade::{MIN_AVAILABLE, OLD, REPLICAS, deploy, serves};
use crate::wait::{in_parallel, wait_for};

const PUBLISHED: &str = "/workers.yaml";
const NODES: &str = "/api/v1/nodes";
const PODS: &str = "/api/v1/namespaces/default/pods";
const COORDINATOR: &str = "--namespace=kube-system deployment/nodeboot-coordinator";

/// The operator's laptop.
struct Operator<'a> {
    lab: &'a Lab,
    /// Holds the kubeconfig, the signing key and the draft.
    dir: PathBuf,
    /// The signed config that the workers follow.
    location: String,
}

pub fn run(lab: &Lab) -> Result<()> {
    let control = &lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let kubectl = &control.kubectl;
    let workers = lab.step(
        "kubeadm joins three workers of 1.33, with containerd 1.7 and 2.x",
        || {
            let kinds = [
                ("w1", Containerd::V1),
                ("w2", Containerd::V2),
                ("w3", Containerd::V1),
            ];
            in_parallel(kinds, |(name, containerd)| {
                let guest = packaged::install(lab, name, OLD, containerd)?;
                packaged::join(lab, control, &guest).map(|()| guest)
            })
        },
    )?;
    let (adopted, bystander) = (&workers[..2], &workers[2]);
    lab.step("kube-proxy runs, for pods to reach the API", || {
        add_kube_proxy(lab, control)
    })?;
    kubectl.run_pod("bystander", bystander, "true")?;
    let (files, containers) = (
        Facts::of_files(bystander)?,
        Facts::of_containers(bystander)?,
    );

    let operator = &Operator::new(lab, control)?;
    lab.step(
        "the coordinator runs from its manifest and its image",
        || operator.deploy_coordinator(kubectl),
    )?;
    lab.step(
        "two workers are adopted, and follow a signed config",
        || {
            let first = json!({"daemon": short_timers()});
            operator.publish(&first)?.run()?;
            let line = format!("nodeboot adopt --follow '{}'", operator.location);
            in_parallel(adopted, |worker| worker.type_in(&line))?;
            // What it changes comes afterwards, as a rollout.
            in_parallel(adopted, |worker| worker.wait_for_generation_after(1))?;
            operator.wait_until_current(adopted, OLD)
        },
    )?;
    lab.step(
        "a Deployment with a PodDisruptionBudget runs on those two",
        || {
            // One of them gets two pods, so its drain has to wait for the budget.
            kubectl.run("cordon w3")?;
            deploy(kubectl)?;
            kubectl.run("uncordon w3")
        },
    )?;

    let all_along = History::record(lab, kubectl, NODES)?;
    let mut upgraded = kubelet_upgrade(lab)?;
    upgraded["daemon"] = short_timers();
    lab.step(
        "one `publish` takes them to 1.34, one at a time and within the budget",
        || {
            let (nodes, pods) = (
                History::record(lab, kubectl, NODES)?,
                History::record(lab, kubectl, PODS)?,
            );
            operator.publish(&upgraded)?.arg("--wait").run()?;
            operator.wait_until_current(adopted, KUBERNETES)?;
            expect_drains_in_turn(&nodes.states()?)?;
            expect_budget_kept(&pods.states()?)
        },
    )?;
    lab.step(
        "a harmful config stops at its canary, which recovers",
        || stops_at_canary(operator, kubectl, adopted, upgraded.clone()),
    )?;
    lab.step("`rollout undo` ends the halt", || {
        operator.on_published("rollout undo --wait").run()?;
        operator.wait_until_current(adopted, KUBERNETES)
    })?;
    lab.step(
        "the other two nodes were left alone, and the API refused the coordinator nothing",
        || {
            let states = all_along.states()?;
            for node in [bystander, &control.guest] {
                expect_left_alone(&states, node)?;
            }
            containers.expect_among(&Facts::of_containers(bystander)?)?;
            files.expect_same(&Facts::of_files(bystander)?)?;
            let log = kubectl.run(&format!("logs {COORDINATOR}"))?;
            ensure!(
                log.contains("w1") && !log.to_lowercase().contains("forbidden"),
                "{log}"
            );
            Ok(())
        },
    )?;
    lab.step("an adopted worker is healthy again after a reboot", || {
        adopted[0].reboot()?;
        kubectl.wait_until_ready(&adopted[0])?;
        adopted[0].wait_for_phase("ready")
    })?;
    lab.step(
        "after `adopt --undo` the workers stay on 1.34, and `kubeadm upgrade node` works",
        || in_parallel(adopted, |worker| returns_to_kubeadm(lab, kubectl, worker)).map(drop),
    )
}

fn add_kube_proxy(lab: &Lab, control: &ControlPlane) -> Result<()> {
    let image = lab.payload.image(Image::KubeProxy(KUBERNETES))?.path;
    in_parallel(lab.guests(), |guest| guest.import_image(&image))?;
    packaged::add_pod_network(lab, &control.guest)?;
    // The limit that it would set is the host's.
    let proxy = json!({"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "conntrack": {"maxPerCore": 0}});
    let config = control.guest.read("/root/kubeadm.yaml")?;
    control
        .guest
        .write("/root/proxy.yaml", format!("{config}---\n{proxy}\n"))?;
    control
        .guest
        .run("kubeadm init phase addon kube-proxy --config /root/proxy.yaml")?;
    wait_until_rolled_out(
        &control.kubectl,
        "--namespace=kube-system daemonset/kube-proxy",
    )
}

fn wait_until_rolled_out(kubectl: &Kubectl, workload: &str) -> Result<()> {
    wait_for(&format!("{workload} runs"), 180, || {
        let said = kubectl.run(&format!("rollout status --watch=false {workload}"))?;
        ensure!(said.contains("successfully rolled out"), "{said}");
        Ok(())
    })
}

impl<'a> Operator<'a> {
    fn new(lab: &'a Lab, control: &ControlPlane) -> Result<Self> {
        let dir = lab.scratch("operator")?;
        files::write(
            dir.join("kubeconfig"),
            control.guest.read("/etc/kubernetes/admin.conf")?,
        )?;
        let mut sign = lab.nodeboot();
        let pin = sign
            .args(["sign", "--new-key", "--key"])
            .arg(dir.join("key"))
            .run()?;
        files::make_dir(lab.mirror.published(""))?;
        let location = lab.mirror.url(PUBLISHED) + &pin;
        Ok(Self { lab, dir, location })
    }

    fn deploy_coordinator(&self, kubectl: &Kubectl) -> Result<()> {
        let (image, manifest) = (self.dir.join("image.tar"), self.dir.join("manifest.yaml"));
        let mut build = isolated(checkout("packaging/image"));
        build.arg(&self.lab.binary).arg("amd64").arg(&image).run()?;
        in_parallel(self.lab.guests(), |guest| guest.import_image(&image))?;
        let mut print = self.lab.nodeboot();
        print.args(["coordinator", "--print-manifest", "--cloud", "none"]);
        files::write(&manifest, print.run()?)?;
        kubectl
            .command()
            .args(["apply", "--filename"])
            .arg(manifest)
            .run()?;
        wait_until_rolled_out(kubectl, COORDINATOR)
    }

    /// `arguments` are split at spaces.
    fn nodeboot(&self, arguments: &str) -> Command {
        let mut command = self.lab.nodeboot();
        command.current_dir(&self.dir).args(arguments.split(' '));
        command.args([
            "--cloud",
            "none",
            "--timeout",
            "400s",
            "--kubeconfig",
            "kubeconfig",
        ]);
        command
    }

    fn on_published(&self, arguments: &str) -> Command {
        let mut command = self.nodeboot(arguments);
        command
            .args(["--key", "key", "--to"])
            .arg(self.lab.mirror.published(PUBLISHED));
        command
    }

    fn publish(&self, sections: &Value) -> Result<Command> {
        files::write(self.dir.join("draft.yaml"), config_file(sections)?)?;
        Ok(self.on_published("publish --allow-http --arch amd64 --config draft.yaml"))
    }

    fn ask(&self, command: &str) -> Result<Value> {
        Ok(serde_json::from_str(
            &self.nodeboot(&format!("{command} --json")).run()?,
        )?)
    }

    fn wait_until_current(&self, workers: &[Guest], version: &str) -> Result<()> {
        wait_for(
            &format!("the workers are current, with {version}"),
            180,
            || {
                let table = self.nodeboot("nodes").run()?;
                for worker in workers {
                    let words = [worker.name(), version, "ready", "current"];
                    let is_its_row = |row: &str| words.iter().all(|word| row.contains(word));
                    ensure!(table.lines().any(is_its_row), "{table}");
                }
                ensure!(
                    !table.contains("skipped"),
                    "a probe protects nobody: {table}"
                );
                let status = self.ask("rollout status")?;
                ensure!(status["state"] == "idle", "{status:#}");
                Ok(())
            },
        )
    }
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// Each adopted worker was cordoned once, alone, and got its new kubelet only meanwhile.
fn expect_drains_in_turn(nodes: &[Value]) -> Result<()> {
    let (mut cordoned, mut order) = (None, Vec::new());
    for node in nodes {
        let is_cordoned = node["spec"]["unschedulable"] == true;
        match cordoned {
            Some(other) if other == name(node) => cordoned = cordoned.filter(|_| is_cordoned),
            Some(other) => ensure!(
                !is_cordoned,
                "{other} and {} were cordoned at once",
                name(node)
            ),
            None if is_cordoned => {
                let version = &node["status"]["nodeInfo"]["kubeletVersion"];
                ensure!(
                    *version == format!("v{OLD}"),
                    "{} had {version} before its drain",
                    name(node)
                );
                order.push(name(node));
                cordoned = Some(name(node));
            }
            None => {}
        }
    }
    order.sort_unstable();
    ensure!(order == ["w1", "w2"], "{order:?} were cordoned");
    Ok(())
}

fn expect_budget_kept(pods: &[Value]) -> Result<()> {
    let pods = Vec::from_iter(
        pods.iter()
            .filter(|it| it["metadata"]["labels"]["app"] == "web"),
    );
    let (first, later) = pods
        .split_at_checked(REPLICAS)
        .context("too few pods were seen")?;
    let mut serving = BTreeMap::from_iter(first.iter().map(|pod| (name(pod), serves(pod))));
    for pod in later {
        serving.insert(name(pod), serves(pod));
        let count = serving.values().filter(|it| **it).count();
        ensure!(
            count >= MIN_AVAILABLE,
            "only {count} pods served: {serving:?}"
        );
    }
    ensure!(
        first.iter().all(|pod| !serving[name(pod)]),
        "not every pod was moved: {serving:?}"
    );
    Ok(())
}

fn stops_at_canary(
    operator: &Operator,
    kubectl: &Kubectl,
    workers: &[Guest],
    mut config: Value,
) -> Result<()> {
    let before = in_parallel(workers, Guest::last_generation)?;
    config["kubelet"] = json!({"config": {"cgroupRoot": "/nonsense"}});
    config["daemon"]["healthDeadline"] = json!("20s");
    let outcome = operator.publish(&config)?.arg("--wait").outcome()?;
    let after = in_parallel(workers, Guest::last_generation)?;
    let changed = Vec::from_iter((0..workers.len()).filter(|it| before[*it] != after[*it]));
    let [canary] = changed[..] else {
        bail!("{} workers have applied it: {outcome:?}", changed.len());
    };
    let canary = &workers[canary];
    let halt = format!("the rollout is halted by {}", canary.name());
    ensure!(
        outcome.code == Some(1)
            && outcome.stderr.contains(&halt)
            && outcome.stderr.contains("kubelet.service"),
        "{outcome:?}"
    );
    let status = operator.ask("rollout status")?;
    ensure!(
        status["state"] == "halted" && status["halts"][0]["node"] == canary.name(),
        "{status:#}"
    );
    canary.expect("grep -c nonsense /var/lib/kubelet/config.yaml || true", "0")?;
    kubectl.run_pod("recovered", canary, "true").map(drop)
}

fn expect_left_alone(states: &[Value], node: &Guest) -> Result<()> {
    let mut states = states.iter().filter(|it| name(it) == node.name());
    let marks = |it: &Value| {
        json!([
            it["spec"],
            it["metadata"]["labels"],
            it["metadata"]["annotations"]
        ])
    };
    let first = marks(states.next().context("the Node was never seen")?);
    ensure!(!first.to_string().contains("nodeboot"), "{first:#}");
    match states.map(marks).find(|it| *it != first) {
        Some(later) => bail!("{} went from {first:#} to {later:#}", node.name()),
        None => Ok(()),
    }
}

fn returns_to_kubeadm(lab: &Lab, kubectl: &Kubectl, worker: &Guest) -> Result<()> {
    worker.type_in(UNDO)?;
    expect_kubelet(worker, "/usr/bin/kubelet", KUBERNETES)?;
    let kubeadm = lab.payload.kubernetes(KUBERNETES)?.join("kubeadm");
    worker.upload(&kubeadm, "/usr/bin/kubeadm")?;
    // The checks read the host's kernel.
    worker.run("kubeadm upgrade node --skip-phases preflight; systemctl restart kubelet")?;
    kubectl.run_pod(&format!("back-{}", worker.name()), worker, "true")?;
    expect_kubelet(worker, "/usr/bin/kubelet", KUBERNETES)
}
