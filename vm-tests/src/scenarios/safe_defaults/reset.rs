//! `reset` takes only what is nodeboot's, ends what it begins, and costs etcd no quorum.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::add_worker;
use crate::cluster::Fleet;
use crate::guest::Guest;

/// Files of another tool and of the operator, in directories that nodeboot uses too.
const THEIRS: &str =
    "/etc/kubernetes/pki/{ca,sa}.key /var/lib/kubelet/pki/other.pem /var/lib/nodeboot/notes";
const BRIDGE_PLUGIN: &str = "/opt/cni/bin/bridge";

pub fn of_a_worker(fleet: &Fleet) -> Result<()> {
    let (lab, worker) = (fleet.lab, &fleet.lab.boot("used")?);
    let first = lab.step(
        "a worker with others' files runs a pod in its assigned range",
        || {
            worker.run(&format!(
                "for file in {THEIRS}; do mkdir -p ${{file%/*}}; echo theirs >$file; done"
            ))?;
            join_and_run_a_pod(fleet, worker, "first")
        },
    )?;
    lab.step(
        "its reset fails while a pod's network cannot be torn down",
        || {
            worker.run(&format!("mv {BRIDGE_PLUGIN} /root/bridge"))?;
            expect_failure(worker, "", "its pods cannot be removed")?;
            worker.run(&format!("mv /root/bridge {BRIDGE_PLUGIN}"))
        },
    )?;
    lab.step("the next one leaves no pod, Secret or credential, but the others' files", || {
        worker.run("nodeboot reset --yes")?;
        worker.expect("cat /proc/[0-9]*/comm | grep -E 'kubelet|pause|sleep' || true", "")?;
        worker.expect("grep /var/lib/kubelet/pods /proc/self/mounts || true", "")?;
        let left = "find /etc/kubernetes /var/lib/kubelet/pki /var/lib/nodeboot ! -type d ! -name serials.json";
        worker.expect(&format!("{left} | sort"), &worker.run(&format!("ls {THEIRS} | sort"))?)
    })?;
    lab.step("it joins again, and its pods get the new range", || {
        fleet.kubectl.run("delete pod first --force")?;
        fleet.kubectl.run("delete node used")?;
        let second = join_and_run_a_pod(fleet, worker, "second")?;
        ensure!(
            first != second,
            "the range is {first} again, which shows nothing"
        );
        worker.cut_power()
    })
}

/// Returns the range that the control plane gave the node.
fn join_and_run_a_pod(fleet: &Fleet, worker: &Guest, pod: &str) -> Result<String> {
    add_worker(
        fleet,
        worker,
        &json!({"network": {"bridge": {"podCidrs": []}}}),
    )?;
    let pod = fleet.kubectl.run_pod(pod, worker, "true")?;
    let node = fleet.kubectl.get(&format!("node/{}", worker.name()))?;
    let range = node["spec"]["podCIDR"]
        .as_str()
        .context("the node has no range")?;
    let address = pod["status"]["podIP"].as_str().unwrap_or_default();
    ensure!(
        range
            .strip_suffix("0/24")
            .is_some_and(|start| address.starts_with(start)),
        "the pod has {address}, outside {range}"
    );
    Ok(range.into())
}

/// It ends the cluster.
pub fn of_the_control_plane(fleet: &Fleet) -> Result<()> {
    let (lab, a) = (fleet.lab, &fleet.control_plane);
    let b = &lab.boot("b")?;
    let name_members = |names: &[&str]| {
        fleet.amend(a, &json!({"controlPlane": {"members": names}}))?;
        a.run("nodeboot apply")
    };
    lab.step("a second member becomes a voter", || {
        name_members(&["a", "b"])?;
        fleet.add_control_plane(
            b,
            json!({"controlPlane": {"member": "b", "members": ["a", "b"]}}),
        )?;
        let voters = "nodeboot etcd members | grep -cE '(leader|follower) +yes' | grep -x 2";
        b.wait_for("etcd has two healthy voters", 120, voters)
    })?;
    lab.step(
        "reset wants a choice about the data, and refuses on either voter",
        || {
            expect_failure(b, "", "--keep-data")?;
            expect_failure(b, "--wipe-data", "would lose its quorum")?;
            expect_failure(a, "--keep-data", "would lose its quorum")?;
            fleet.kubectl.run("create configmap still-writable")
        },
    )?;
    lab.step("once it is removed, --wipe-data leaves it no key and no data", || {
        name_members(&["a"])?;
        a.wait_for("b is removed", 60, "nodeboot etcd remove b")?;
        b.run("nodeboot reset --yes --wipe-data")?;
        let keys = "grep -rl 'PRIVATE KEY' /etc/{etcd,kubernetes,nodeboot} /var/lib/{kubelet,nodeboot} 2>/dev/null";
        b.expect(&format!("{keys} || true; ls -A /var/lib/etcd"), "")
    })?;
    lab.step("the last member is reset, and --keep-data leaves its data and keys", || {
        a.run("nodeboot reset --yes --keep-data")?;
        a.run("ls /var/lib/etcd/{seat.json,member/snap/db} /var/lib/etcd-snapshots/*.db /etc/nodeboot/secrets/ca.key")
            .map(drop)
    })
}

fn expect_failure(node: &Guest, flags: &str, words: &str) -> Result<()> {
    let outcome = node.try_run(&format!("nodeboot reset --yes {flags}"))?;
    ensure!(
        !outcome.succeeded() && outcome.stderr.contains(words),
        "{outcome:?}"
    );
    Ok(())
}
