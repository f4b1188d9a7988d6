//! A running worker that kubeadm made is adopted and handed back, and its pods notice nothing.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::facts::Facts;
use super::worker::{ADOPT, UNDO, Worker, expect_refusal};
use super::{KUBELET_CONFIG, packaged};
use crate::agent::CONFIG_DIR;
use crate::guest::Guest;
use crate::kubeadm::{ControlPlane, Trust};
use crate::lab::Lab;
use crate::payload::{Containerd, Image, KUBERNETES};
use crate::registry::{PASSWORD, Registry, USER};
use crate::wait::{in_parallel, wait_for};

/// No field stands for these two, so /configz does not show them.
const PLAIN_FLAGS: [&str; 2] = [
    "--node-labels=lab.test/rack=7",
    "--housekeeping-interval=15s",
];
/// As a flag, the map replaces the one in kubelet's config file.
const FIELD_FLAGS: &str =
    "--max-pods=42 --eviction-hard=memory.available<50Mi,nodefs.available<90Mi";
/// Below the host's own limit, which a container cannot exceed whatever its units say.
const LIMITS: &str = "[Service]\nLimitNOFILE=12345\n";
/// The tracer's steps after which nodeboot is killed.
const AMID_COPIES: &str = "rename to /usr/local/bin/kubelet #1";
const AMID_RESTARTS: &str = "ask systemd for RestartUnit #1";
const AMID_REMOVALS: &str = "remove /usr/local/bin/kubelet #1";

pub fn run(lab: &Lab) -> Result<()> {
    let control = &lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let worker = &mut lab.step(
        "kubeadm joins a worker with extra flags and a registry mirror",
        || start_worker(lab, control),
    )?;
    let (guest, kubectl) = (&worker.guest.clone(), &control.kubectl);

    lab.step(
        "`adopt --print` prints its config, and changes no file",
        || {
            let printed: Value = serde_yaml::from_str(&guest.type_in("nodeboot adopt --print")?)?;
            ensure!(
                printed["kind"] == "NodeConfig" && printed["versions"]["kubernetes"] == KUBERNETES,
                "{printed:#}"
            );
            worker.files.expect_same(&Facts::of_files(guest)?)
        },
    )?;
    lab.step(
        "a control-plane node is refused, and so is `apply` before `adopt`",
        || {
            expect_refusal(&control.guest, ADOPT, "control-plane")?;
            guest.lock(&control.worker_config(lab, guest, Containerd::V1, Trust::PinnedHash)?)?;
            expect_refusal(
                guest,
                &format!("nodeboot apply --config {CONFIG_DIR}"),
                "adopt",
            )
        },
    )?;
    lab.step(
        "an edit that is not in effect, an unknown setting and an unknown flag are refused",
        || refuses_what_it_cannot_keep(worker),
    )?;

    lab.step(
        "`adopt` keeps the node's identity, settings and containers",
        || {
            worker.adopt()?;
            for flag in PLAIN_FLAGS {
                guest.run(&format!(
                    "pgrep --list-full --exact kubelet | grep -wF -e {flag}"
                ))?;
            }
            worker.expect_undisturbed()
        },
    )?;
    lab.step("an image still comes through the mirror", || {
        run_mirrored_pod(worker)?;
        worker.expect_same_containers()
    })?;
    lab.step("a second `adopt` changes nothing", || {
        let starts = || {
            in_parallel(["containerd", "kubelet", "nodeboot"], |it| {
                guest.starts(&format!("{it}.service"))
            })
        };
        // The daemon writes its state by itself.
        let files = || Facts::of_files(guest).map(|it| it.without(&["/var/lib/nodeboot"]));
        let (files_before, starts_before) = (files()?, starts()?);
        guest.type_in(ADOPT)?;
        ensure!(starts()? == starts_before, "it has restarted a service");
        files_before.expect_same(&files()?)
    })?;
    lab.step(
        "a package that replaces /usr/bin/kubelet has no effect",
        || {
            guest.run("mv /usr/bin/kubelet /root; cp /usr/bin/false /usr/bin/kubelet")?;
            worker.restart("kubelet")?;
            guest.run("mv /root/kubelet /usr/bin")
        },
    )?;
    lab.step(
        "after `adopt --undo`, every file is as it was, and so is the node",
        || worker.undo(),
    )?;

    lab.step("a killed `adopt` is finished by the next", || {
        worker.kill(ADOPT, AMID_COPIES)?;
        worker.adopt()?;
        worker.expect_undisturbed()
    })?;
    lab.step("a killed `adopt --undo` is finished by the next", || {
        worker.kill(UNDO, AMID_REMOVALS)?;
        worker.undo()
    })?;
    lab.step("a killed `adopt` is undone by `adopt --undo`", || {
        worker.kill(ADOPT, AMID_RESTARTS)?;
        worker.undo()
    })?;
    lab.step(
        "a pod from the first adoption can be entered and deleted",
        || {
            ensure!(kubectl.run("exec mirrored -- hostname")? == "mirrored");
            kubectl.run("delete pod mirrored --timeout=120s").map(drop)
        },
    )
}

fn start_worker<'a>(lab: &Lab, control: &'a ControlPlane) -> Result<Worker<'a>> {
    let guest = packaged::install(lab, "w1", KUBERNETES, Containerd::V1)?;
    packaged::set_extra_flags(&guest, &format!("{} {FIELD_FLAGS}", PLAIN_FLAGS.join(" ")))?;
    guest.write(
        "/etc/systemd/system/containerd.service.d/limits.conf",
        LIMITS,
    )?;
    add_mirror(lab, &guest)?;
    packaged::join(lab, control, &guest)?;
    let worker = Worker::observe(guest, &control.kubectl)?;
    worker
        .settings
        .expect_line("configz.kubeletconfig.maxPods=42")?;
    Ok(worker)
}

/// No `registry.test` exists, so its images can come only through the mirror.
fn add_mirror(lab: &Lab, guest: &Guest) -> Result<()> {
    const DIR: &str = "/etc/containerd/certs.d/registry.test";
    let registry = Registry::start(lab, guest)?;
    registry.add(&lab.payload.image(Image::Busybox)?.path, "pod:1")?;
    let (host, account) = (
        registry.host,
        BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}")),
    );
    guest.write(&format!("{DIR}/ca.crt"), registry.ca)?;
    guest.write(
        &format!("{DIR}/hosts.toml"),
        format!(
            "[host.'https://{host}']\nca = 'ca.crt'\nheader.Authorization = 'Basic {account}'\n"
        ),
    )
}

fn run_mirrored_pod(Worker { guest, kubectl, .. }: &Worker) -> Result<()> {
    let place = json!({"spec": {"nodeName": guest.name()}});
    kubectl.run(&format!(
        "run mirrored --image=registry.test/pod:1 --overrides={place}"
    ))?;
    wait_for("the pod runs", 120, || {
        let status = &kubectl.get("pod/mirrored")?["status"];
        ensure!(status["phase"] == "Running", "{status}");
        Ok(())
    })
}

fn refuses_what_it_cannot_keep(worker: &Worker) -> Result<()> {
    let guest = &worker.guest;
    guest.run(&format!(
        "cp {KUBELET_CONFIG} /root; echo 'podPidsLimit: 500' >>{KUBELET_CONFIG}"
    ))?;
    expect_refusal(guest, ADOPT, KUBELET_CONFIG)?;
    // kubelet only warns of it.
    guest.run(&format!("echo 'podsPerRack: 3' >>{KUBELET_CONFIG}"))?;
    worker.restart("kubelet")?;
    expect_refusal(guest, ADOPT, "podsPerRack")?;
    guest.run(&format!("cp /root/config.yaml {KUBELET_CONFIG}"))?;
    worker.restart("kubelet")?;

    let dropin = "/etc/systemd/system/containerd.service.d/state.conf";
    let start = "ExecStart=/usr/bin/containerd --state=/run/containerd";
    guest.write(dropin, format!("[Service]\nExecStart=\n{start}\n"))?;
    worker.restart("containerd")?;
    expect_refusal(guest, ADOPT, "--state")?;
    guest.run(&format!("rm {dropin}"))?;
    worker.restart("containerd")
}
