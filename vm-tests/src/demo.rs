//! `cargo lab demo`: nodeboot's main job, from blank guests to a pod's output.

use anyhow::Result;

use crate::agent::config_file;
use crate::guest::container;
use crate::kubeadm::{ControlPlane, Trust};
use crate::lab::Lab;
use crate::payload::{Containerd, Image};

/// Fills the cache, so that the steps' times are their own.
fn prepare(lab: &Lab) -> Result<()> {
    container::base(&lab.payload.cache)?;
    ControlPlane::prepare(lab)?;
    lab.payload.versions(Containerd::V2)?;
    lab.payload.image(Image::Busybox).map(drop)
}

pub fn run(lab: &Lab) -> Result<()> {
    lab.step(
        "the lab has Debian, Kubernetes, containerd and its images",
        || prepare(lab),
    )?;
    let control = lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let kubectl = &control.kubectl;

    let worker = lab.step("a blank Debian guest boots", || lab.boot("worker"))?;
    let config = control.worker_config(lab, &worker, Containerd::V2, Trust::PinnedHash)?;
    lab.step(
        "nodeboot lock turns its versions into URLs and hashes",
        || worker.lock(&config),
    )?;
    let report = lab.step("nodeboot apply installs and starts the node", || {
        worker.apply(&config)
    })?;
    lab.step("the node is Ready", || kubectl.wait_until_ready(&worker))?;
    lab.step("a pod runs on it", || {
        kubectl.run_pod("hello", &worker, "echo Hello from a pod at $(hostname -i)")
    })?;
    lab.step("a second apply changes nothing", || {
        worker.apply(&config)?.expect_no_change()
    })?;

    println!(
        "\nFrom a config of {} lines, nodeboot made {} changes.",
        config_file(&config)?.lines().count(),
        report.changes.len()
    );
    println!("\n$ kubectl get nodes\n{}", kubectl.run("get nodes")?);
    println!("\n$ kubectl logs hello\n{}", kubectl.logs("hello")?);
    Ok(())
}
