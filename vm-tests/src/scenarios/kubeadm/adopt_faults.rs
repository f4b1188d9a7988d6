//! Adoptions that are harder than the usual one, each on a worker of its own.

use anyhow::{Result, ensure};
use serde_json::json;

use super::facts::Facts;
use super::worker::{ADOPT, UNDO, Worker, expect_kubelet, expect_refusal};
use super::{DEFAULT_CONFIG_DIR, KUBELET_CONFIG, kubelet_upgrade, packaged};
use crate::agent::{config_file, lock_file};
use crate::guest::Guest;
use crate::kubeadm::ControlPlane;
use crate::lab::Lab;
use crate::payload::{Containerd, Image, KUBERNETES};
use crate::scenarios::daemon::upgrade::OLD;
use crate::wait::wait_for;

/// Moves the packages' files to where a machine that was set up from archives has them.
const AS_FROM_ARCHIVES: &str = "mv /usr/bin/{containerd*,ctr,kubeadm,kubelet} /usr/local/bin; mv /usr/bin/runc /usr/local/sbin
    mv /usr/lib/systemd/system/{containerd,kubelet}.service* /etc/systemd/system; cd /etc/systemd/system
    sed -i s,/usr/bin,/usr/local/bin, {containerd,kubelet}.service kubelet.service.d/*";

pub fn run(lab: &Lab) -> Result<()> {
    let control = &lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let join = |guest: Guest| {
        packaged::join(lab, control, &guest)?;
        Worker::observe(guest, &control.kubectl)
    };
    let plain = &mut lab.step("kubeadm joins a worker", || {
        join(packaged::install(lab, "plain", KUBERNETES, Containerd::V2)?)
    })?;
    lab.step("a unit that would stop with containerd is refused", || {
        plain
            .guest
            .run("systemd-run --unit dependent -p Requires=containerd.service sleep infinity")?;
        expect_refusal(&plain.guest, ADOPT, "dependent.service")?;
        plain.guest.run("systemctl stop dependent")
    })?;
    lab.step(
        "an adoption after which kubelet cannot start hands the worker back",
        || fails(plain),
    )?;
    lab.step(
        "an undo that is killed and meets a reboot is finished, and ends no container",
        || undoes_over_a_reboot(plain),
    )?;
    lab.step(
        "programs that are in /usr/local already are upgraded there, and stay after the undo",
        || {
            let guest = packaged::install(lab, "local", OLD, Containerd::V1)?;
            guest.run(AS_FROM_ARCHIVES)?;
            upgrades_in_place(lab, &mut join(guest)?)
        },
    )?;
    lab.step(
        "a pod keeps its own CPU through an adoption and its undo",
        || {
            let guest = packaged::install(lab, "pinned", KUBERNETES, Containerd::V1)?;
            packaged::set_extra_flags(&guest, "--cpu-manager-policy=static --reserved-cpus=0")?;
            keeps_cpus(&mut join(guest)?)
        },
    )
}

fn fails(worker: &mut Worker) -> Result<()> {
    let guest = &worker.guest.clone();
    // Under /run it is none of the files that are compared.
    let dropin = "/run/systemd/system/kubelet.service.d/picky.conf";
    guest.write(
        dropin,
        "[Service]\nExecStartPre=/usr/bin/test ! -e /usr/local/bin/kubelet\n",
    )?;
    worker.restart("kubelet")?;
    guest.expect_exit(
        &format!("{ADOPT} --timeout 60s"),
        1,
        "is kubeadm's as before",
    )?;
    worker.expect_handed_back()?;
    guest.run(&format!("rm {dropin}"))?;
    worker.restart("kubelet")
}

/// After the reboot, the containers are started by programs that the undo is about to remove.
fn undoes_over_a_reboot(worker: &mut Worker) -> Result<()> {
    worker.adopt()?;
    worker.kill(UNDO, &format!("rename to {KUBELET_CONFIG} #1"))?;
    worker.guest.reboot()?;
    worker.kubectl.run_pod("rebooted", &worker.guest, "true")?;
    worker
        .guest
        .run("pgrep --full ^/usr/local/bin/containerd-shim")?;
    worker.containers = Facts::of_containers(&worker.guest)?;
    worker.undo()
}

fn keeps_cpus(worker: &mut Worker) -> Result<()> {
    let (guest, kubectl) = (&worker.guest.clone(), worker.kubectl);
    let limits = json!({"cpu": 1, "memory": "32Mi"});
    let container =
        json!({"name": "greedy", "image": Image::Busybox.name(), "resources": {"limits": limits}});
    kubectl.apply(&json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "greedy"},
        "spec": {"nodeName": guest.name(), "containers": [container]},
    }))?;
    wait_for("the pod runs", 120, || kubectl.run("exec greedy -- true"))?;
    worker.containers = Facts::of_containers(guest)?;
    // With its time, since a kubelet that had lost the file could choose the same CPU again.
    let state = "cd /var/lib/kubelet; cat cpu_manager_state; stat --format %y cpu_manager_state";
    let before = guest.run(state)?;
    ensure!(
        before.contains("greedy"),
        "the pod has no CPU of its own: {before}"
    );
    worker.adopt()?;
    worker.expect_undisturbed()?;
    guest.expect(state, &before)?;
    worker.undo()?;
    guest.expect(state, &before)
}

fn upgrades_in_place(lab: &Lab, worker: &mut Worker) -> Result<()> {
    worker.adopt()?;
    worker.undo()?;
    worker.adopt()?;
    let (guest, upgrade) = (&worker.guest, kubelet_upgrade(lab)?);
    guest.write("/root/upgrade/50-upgrade.yaml", config_file(&upgrade)?)?;
    guest.write(
        "/root/upgrade/60-lock.yaml",
        lock_file(lab.nodeboot(), &upgrade)?,
    )?;
    guest.run(&format!("mv /root/upgrade/* {DEFAULT_CONFIG_DIR}"))?;
    guest.type_in("nodeboot apply")?;
    guest.type_in(UNDO)?;
    expect_kubelet(guest, "/usr/local/bin/kubelet", KUBERNETES)?;
    let files = Facts::of_files(guest)?;
    let others = |facts: &Facts| facts.without(&["/usr/local/bin/kubelet", "/etc/nodeboot"]);
    others(&worker.files).expect_same(&others(&files))?;
    worker.expect_same_containers()
}
