//! Pods under other runtime handlers, with both generations of containerd.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::guest::Guest;
use crate::kubeadm::{ControlPlane, Trust};
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Containerd, Image};
use crate::wait::{in_parallel, wait_for};

/// There is no GPU here. These stand in for NVIDIA's programs, and note how they were called.
const NVIDIA_RUNTIME: &str = "#!/bin/sh\necho \"$@\" >>/run/nvidia-runtime\nexec runc \"$@\"\n";
const NVIDIA_CTK: &str = "#!/bin/sh\necho \"$@\" >/run/nvidia-ctk\n";

pub fn run(lab: &Lab) -> Result<()> {
    let control = lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let kubectl = &control.kubectl;
    kubectl.apply(&json!({
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "nvidia"},
        "handler": "nvidia",
    }))?;

    let guests = lab.step("two nodes with gVisor's and NVIDIA's config turn Ready", || {
        let kinds = [("v1", Containerd::V1), ("v2", Containerd::V2)];
        in_parallel(kinds, |(name, containerd)| {
            let guest = lab.boot(name)?;
            let mut config = control.worker_config(lab, &guest, containerd, Trust::PinnedHash)?;
            config["runtimes"] = json!({"gvisor": {}, "nvidia": {"cdi": true, "timeSlices": 4}});
            config["files"] = json!([
                {"path": "/usr/bin/nvidia-container-runtime", "content": NVIDIA_RUNTIME, "mode": "0755"},
                {"path": "/usr/bin/nvidia-ctk", "content": NVIDIA_CTK, "mode": "0755"},
            ]);
            guest.lock(&config)?;
            guest.apply(&config)?;
            kubectl.wait_until_ready(&guest)?;
            guest.apply(&config)?.expect_no_change()?;
            Ok(guest)
        })
    })?;
    let each = |what: &str, work: &(dyn Fn(&Guest) -> Result<()> + Sync)| {
        let work = |guest: &Guest| work(guest).with_context(|| guest.name().to_owned());
        lab.step(what, || in_parallel(&guests, work)).map(drop)
    };

    each(
        "both containerds know every key of it, and start a pod through `nvidia`",
        &|guest| {
            let dump = guest.run("containerd config dump 2>&1")?;
            for words in [
                "/usr/bin/nvidia-container-runtime",
                "enable_cdi = true",
                "io.containerd.runsc.v1",
            ] {
                ensure!(dump.contains(words), "the dump lacks {words}:\n{dump}");
            }
            guest.expect(
                "journalctl -u containerd | grep -i 'unknown key' || true",
                "",
            )?;
            guest.run(
                "grep '^cdi generate' /run/nvidia-ctk; ! grep -sw create /run/nvidia-runtime",
            )?;
            logs_under(kubectl, guest, "nvidia", "echo hello")?;
            guest
                .run("grep -e '--systemd-cgroup create' /run/nvidia-runtime")
                .map(drop)
        },
    )
}

/// What `script` prints in a pod of the RuntimeClass `class`.
fn logs_under(kubectl: &Kubectl, node: &Guest, class: &str, script: &str) -> Result<String> {
    let name = format!("{class}-{}", node.name());
    let command = ["sh", "-c", &format!("{script}; sleep 86400")];
    let pod: Value = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "nodeName": node.name(),
            "runtimeClassName": class,
            "containers": [{"name": "main", "image": Image::Busybox.name(), "command": command}],
        },
    });
    wait_for("the pod is accepted", 120, || kubectl.apply(&pod))?;
    kubectl.logs(&name)
}
