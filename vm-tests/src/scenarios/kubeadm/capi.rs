//! A machine with no Kubernetes in it joins from the bootstrap data that Cluster API would give it.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{DEFAULT_CONFIG_DIR, image_config, short_timers};
use crate::agent::config_file;
use crate::delivery::BINARY_PATH;
use crate::guest::Guest;
use crate::guest::vm::{System, VmOptions};
use crate::kubeadm::{ControlPlane, TOKEN};
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::wait::wait_for;

const JOIN_CONFIG: &str = "/run/kubeadm/kubeadm-join-config.yaml";
const SUCCESS: &str = "/run/cluster-api/bootstrap-success.complete";
const STARTUP_TAINT: &str = "node.cluster.x-k8s.io/uninitialized";

pub fn run(lab: &Lab) -> Result<()> {
    let control = lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let kubectl = &control.kubectl;
    let options = VmOptions {
        user_data: Some(bootstrap_data(lab, &control)?.into()),
        system: System::Stock,
        ..VmOptions::default()
    };
    let vm = &lab.vm("machine", options)?;

    lab.step("a stock VM boots", || vm.boot())?;
    lab.step(
        "its `kubeadm join` succeeds, and the success file is written",
        || {
            vm.outcome_of("cloud-final.service", 600)?;
            let result = format!("cat {SUCCESS} || tail -n 40 /var/log/cloud-init-output.log");
            vm.expect(&result, "success")
        },
    )?;
    lab.step(
        "the Node is Ready, with its label from cloud-init and the start-up taint",
        || {
            kubectl.wait_until_ready(vm)?;
            let node = kubectl.get("node/machine")?;
            ensure!(
                node["metadata"]["labels"]["lab.test/source"] == "nocloud",
                "{}",
                node["metadata"]
            );
            ensure!(taints(&node).contains(&STARTUP_TAINT), "{}", node["spec"]);
            Ok(())
        },
    )?;
    lab.step("once the taint is removed, the node runs a pod", || {
        kubectl.run(&format!("taint node machine {STARTUP_TAINT}-"))?;
        kubectl.run_pod("first", vm, "true")
    })?;
    lab.step("the taint stays away after a restart of kubelet", || {
        vm.run("systemctl restart kubelet")?;
        kubectl.run_pod("second", vm, "true")?;
        expect_no_startup_taint(&kubectl.get("node/machine")?)
    })?;
    lab.step(
        "and after an apply that changes a setting of kubelet",
        || applies_a_setting(kubectl, vm),
    )
}

/// As Cluster API's kubeadm provider renders it. The user's files and first commands do what a
/// machine image would have done.
fn bootstrap_data(lab: &Lab, control: &ControlPlane) -> Result<String> {
    let join = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "JoinConfiguration",
        "discovery": {"bootstrapToken": {
            "apiServerEndpoint": control.endpoint(),
            "caCertHashes": [format!("sha256:{}", control.ca_sha256)],
            "token": TOKEN,
        }},
        "nodeRegistration": {
            "criSocket": "unix:///var/run/containerd/containerd.sock",
            "imagePullPolicy": "IfNotPresent",
            "kubeletExtraArgs": [{"name": "node-labels", "value": "lab.test/source={{ v1.platform }}"}],
            "name": "{{ ds.meta_data.local_hostname }}",
            "taints": [{"key": STARTUP_TAINT, "effect": "NoSchedule"}],
        },
    });
    let mut files = image_config(lab, control, "10.244.200.0/24")?.to_vec();
    files.push((
        JOIN_CONFIG.into(),
        format!("---\n{}", serde_yaml::to_string(&join)?),
    ));
    files.push((
        "/run/cluster-api/placeholder".into(),
        "This file creates its directory.".into(),
    ));
    let files = Vec::from_iter(files.into_iter().map(|(path, content)| {
        json!({"path": path, "owner": "root:root", "permissions": "0640", "content": content})
    }));
    let url = lab
        .mirror
        .publish(BINARY_PATH, std::fs::read(&lab.binary)?)?;
    let commands = [
        format!("curl -fsS -o /usr/local/bin/nodeboot {url} && chmod +x /usr/local/bin/nodeboot"),
        "ln -s nodeboot /usr/local/bin/kubeadm".into(),
        "export NODEBOOT_CLOUD=none".into(),
        format!("kubeadm join --config {JOIN_CONFIG} --v 2 && echo success > {SUCCESS}"),
    ];
    let body = serde_yaml::to_string(&json!({"write_files": files, "runcmd": commands}))?;
    Ok(format!("## template: jinja\n#cloud-config\n\n{body}"))
}

/// The new capacity shows that kubelet has reported since.
fn applies_a_setting(kubectl: &Kubectl, vm: &Guest) -> Result<()> {
    let config = json!({"kubelet": {"config": {"maxPods": 42}}, "daemon": short_timers()});
    vm.write(
        &format!("{DEFAULT_CONFIG_DIR}/30-later.yaml"),
        config_file(&config)?,
    )?;
    vm.type_in("nodeboot apply")?;
    vm.wait_for_generation_after(1)?;
    let node = wait_for("the Node has its new capacity", 240, || {
        let node = kubectl.get("node/machine")?;
        ensure!(
            node["status"]["capacity"]["pods"] == "42",
            "{}",
            node["status"]
        );
        Ok(node)
    })?;
    expect_no_startup_taint(&node)
}

fn expect_no_startup_taint(node: &Value) -> Result<()> {
    ensure!(
        !taints(node).contains(&STARTUP_TAINT),
        "it is back: {}",
        node["spec"]
    );
    Ok(())
}

fn taints(node: &Value) -> Vec<&str> {
    let all = node["spec"]["taints"].as_array().into_iter().flatten();
    all.filter_map(|it| it["key"].as_str()).collect()
}
