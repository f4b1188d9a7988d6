//! kubectl, run from the lab's own place in the network, as a cluster's operator would.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::files;
use crate::guest::Guest;
use crate::lab::Lab;
use crate::payload::{Image, KUBERNETES};
use crate::process::{Run, isolated, quote};
use crate::wait::wait_for;

pub struct Kubectl {
    script: PathBuf,
}

impl Kubectl {
    /// From now on `cargo lab kubectl` uses this kubeconfig too.
    pub fn new(lab: &Lab, kubeconfig: &str) -> Result<Self> {
        let home = lab.scratch(&format!("kubectl-{:08x}", fastrand::u32(..)))?;
        files::write(home.join(".kube/config"), kubeconfig)?;
        let word = |path: &Path| quote(&path.to_string_lossy());
        let kubectl = word(&lab.payload.kubernetes(KUBERNETES)?.join("kubectl"));
        let script = home.join("kubectl");
        let text = format!(
            "#!/bin/sh\nexec env -i HOME={} PATH=\"$PATH\" TERM=\"$TERM\" {kubectl} \"$@\"\n",
            word(&home)
        );
        // Written by another process: a fork of ours that held it open would make it "busy" to run.
        isolated("install")
            .arg("/dev/stdin")
            .arg(&script)
            .feed(text.as_bytes())?
            .success("install")?;
        isolated("ln")
            .arg("-sf")
            .arg(&script)
            .arg(lab.run.kubectl())
            .run()?;
        Ok(Self { script })
    }

    /// Fails until a new cluster has bound its administrators' group.
    pub fn with_rights(self) -> Result<Self> {
        self.run("get --raw /api/v1/namespaces/default")
            .map(|_| self)
    }

    pub fn command(&self) -> Command {
        let mut command = isolated(&self.script);
        command.arg("--request-timeout=20s");
        command
    }

    /// Runs kubectl with `arguments`, which are split at spaces.
    pub fn run(&self, arguments: &str) -> Result<String> {
        self.command().args(arguments.split(' ')).run()
    }

    /// An object, such as `node/w1`.
    pub fn get(&self, object: &str) -> Result<Value> {
        Ok(serde_json::from_str(
            &self.run(&format!("get --output=json {object}"))?,
        )?)
    }

    pub fn apply(&self, object: &Value) -> Result<()> {
        let outcome = self
            .command()
            .args(["apply", "--validate=false", "--filename=-"])
            .feed(object.to_string().as_bytes())?;
        outcome.success("kubectl apply").map(drop)
    }

    /// Waits until the guest's node is Ready, by a report from its present boot.
    pub fn wait_until_ready(&self, guest: &Guest) -> Result<()> {
        self.wait_until_ready_as(guest.name(), guest)
    }

    /// For a node that is not named after its guest.
    pub fn wait_until_ready_as(&self, name: &str, guest: &Guest) -> Result<()> {
        let boot = guest.boot_id()?;
        wait_for(&format!("the node {name} is Ready"), 300, || {
            let status = &self.get(&format!("node/{name}"))?["status"];
            ensure!(
                status["nodeInfo"]["bootID"] == boot,
                "its last report is from before it booted"
            );
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            let ready = conditions
                .find(|condition| condition["type"] == "Ready")
                .context("it has no condition yet")?;
            ensure!(ready["status"] == "True", "{}", ready["message"]);
            Ok(())
        })
    }

    /// Has the scheduler put a pod on `node` that runs `script` in busybox and then idles.
    /// Returns the pod once it runs.
    pub fn run_pod(&self, name: &str, node: &Guest, script: &str) -> Result<Value> {
        let script = format!("trap 'exit 0' TERM; {script}; while :; do sleep 86400 & wait; done");
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": {"app": name}},
            "spec": {
                "nodeSelector": {"kubernetes.io/hostname": node.name()},
                "containers": [{"name": name, "image": Image::Busybox.name(), "command": ["sh", "-c", script]}],
            },
        });
        // A new cluster refuses pods until it has made the default service account.
        wait_for(&format!("the pod {name} is accepted"), 120, || {
            self.apply(&pod)
        })?;
        wait_for(&format!("the pod {name} runs"), 300, || {
            let pod = self.get(&format!("pod/{name}"))?;
            ensure!(
                pod["status"]["containerStatuses"][0]["ready"] == true,
                "{}",
                pod["status"]
            );
            Ok(pod)
        })
    }

    /// Waits until `kubectl logs` shows something for the pod, and returns it.
    pub fn logs(&self, pod: &str) -> Result<String> {
        wait_for(&format!("kubectl shows the logs of {pod}"), 60, || {
            let logs = self.run(&format!("logs {pod}"))?;
            ensure!(!logs.is_empty(), "they are empty");
            Ok(logs)
        })
    }
}
