//! Every key of a cluster is replaced while clients write.

mod credentials;
mod laptop;
pub mod late;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::ha::failover::LONGEST_GAP;
use crate::cluster::quick_start::{self, KUBECONFIG, expect_reach, serve};
use crate::cluster::{MEMBERS, Overview, Writer};
use crate::guest::Guest;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::wait::{in_parallel, wait_for};
use credentials::OldCredentials;
use laptop::Laptop;

const KEYS: &str = "cd /etc/nodeboot/secrets; cat ca.* etcd-ca.* front-proxy-ca.* sa.* | sha256sum";

/// Makes a cluster of `first`, and returns the line that joins a worker.
fn up(lab: &Lab, first: &Guest) -> Result<String> {
    let mut sections = quick_start::sections(lab)?;
    sections["daemon"] = json!({"pollInterval": "3s", "checkInterval": "2s", "healthyFor": "4s"});
    quick_start::join_line(&first.type_in(&quick_start::up_command(lab, first, &sections)?)?)
}

fn status(node: &Guest) -> Result<Value> {
    wait_for("`ca status` answers", 120, || {
        Ok(serde_json::from_str(
            &node.type_in("nodeboot ca status --json")?,
        )?)
    })
}

fn wait_until_behind(node: &Guest, names: &[&str]) -> Result<Value> {
    wait_for(&format!("only {names:?} are behind"), 600, || {
        let status = status(node)?;
        let behind = status["behind"].as_array().into_iter().flatten();
        ensure!(behind.map(|it| &it["node"]).eq(names), "{status}");
        Ok(status)
    })
}

pub fn run(lab: &Lab) -> Result<()> {
    lab.route_no_pods();
    let guests = in_parallel(["a", "b", "c", "w1", "w2", "w3"], |name| lab.boot(name))?;
    let [a, b, c, w1, w2, w3] = [0, 1, 2, 3, 4, 5].map(|index| &guests[index]);
    let line = lab.step(
        "three control-plane nodes and two workers form a cluster",
        || {
            let line = up(lab, a)?;
            in_parallel([w1, w2], |worker| worker.type_in(&line))?;
            for node in [b, c] {
                node.type_in(&quick_start::new_join_line(a, "--control-plane")?)?;
            }
            Overview::with_voters(a, &MEMBERS)?;
            wait_for("every node has the list of members", 600, || {
                let nodes = a.type_in("nodeboot nodes")?;
                let has_members = |node: &Guest| node.run("nodeboot plan --check --cloud none");
                ensure!(nodes.matches(" current").count() == 5, "{nodes}");
                [a, b, c]
                    .into_iter()
                    .try_for_each(|node| has_members(node).map(drop))
            })?;
            Ok(line)
        },
    )?;
    let kubectl = quick_start::kubectl(lab, a)?;
    let (old, snapshot) = lab.step(
        "the credentials to be retired work, and a snapshot is taken",
        || {
            in_parallel([b, w1], |node| serve(&kubectl, node))?;
            kubectl.run("create secret generic kept --from-literal=word=swordfish")?;
            let old = OldCredentials::collect(&kubectl, a, w1, &line)?;
            old.expect_accepted()?;
            Ok((old, a.type_in("nodeboot etcd snapshot")?))
        },
    )?;
    let writers = [
        Writer::on(w1.clone(), &a.read(KUBECONFIG)?, 2)?,
        Writer::in_pod(lab, &kubectl, w1)?,
    ];
    let pods = containers(&kubectl)?;
    let (one, other) = (Laptop::copy(lab, "one", a)?, Laptop::copy(lab, "other", b)?);
    let keys_before = a.run(KEYS)?;

    lab.step(
        "killed in `trust`, and resumed elsewhere, it waits for a worker that is off",
        || {
            one.start("ca rotate")?.kill_at("phase trust")?;
            w2.cut_power()?;
            let resumed = other.start("ca rotate")?;
            wait_until_behind(c, &["w2"])?;
            let began = Instant::now();
            while began.elapsed() < Duration::from_secs(15) {
                let status = wait_until_behind(c, &["w2"])?;
                ensure!(status["phase"] == "trust", "{status}");
                std::thread::sleep(Duration::from_secs(3));
            }
            c.expect_exit("nodeboot secrets rotate --undo", 2, "is under way")?;
            w2.boot()?;
            resumed.kill_at("phase sign")
        },
    )?;
    lab.step(
        "killed in `sign`, it goes on from keys that are a phase behind",
        || {
            one.start("ca rotate")?.kill_at("phase reissue")?;
            // It keeps its CA, as a client may that nobody has told.
            writers[0].take_certificate(&a.read(KUBECONFIG)?)
        },
    )?;
    lab.step(
        "killed in `reissue`, it goes on to `distrust`, which cannot be undone",
        || {
            other.start("ca rotate")?.kill_at("phase distrust")?;
            wait_for("the undo is refused", 120, || {
                c.expect_exit("nodeboot ca rotate --undo", 2, "can no longer be undone")
            })
        },
    )?;
    lab.step(
        "killed in `distrust`, it is finished on a control-plane node",
        || {
            c.rotate("nodeboot ca rotate --cloud none")?;
            let status = wait_until_behind(c, &[])?;
            ensure!(status["phase"].is_null(), "{status}");
            Ok(())
        },
    )?;
    let kubectl = quick_start::kubectl(lab, a)?;
    let keys = a.run(KEYS)?;
    lab.step("every old certificate and token is refused", || {
        ensure!(
            keys != keys_before,
            "the secrets directory has the old keys"
        );
        [b, c]
            .into_iter()
            .try_for_each(|node| node.expect(KEYS, &keys))?;
        old.expect_refused(&kubectl, [a, b, c])?;
        w3.expect_refusal(&line, &["revoked"])
    })?;
    lab.step("one command moves every Secret to a new key", || {
        other.run("secrets rotate").map(drop)
    })?;
    lab.step("a second rotation is undone halfway", || {
        other.run("ca rotate --until sign")?;
        ensure!(a.run(KEYS)? != keys, "it has not begun");
        other.run("ca rotate --undo")?;
        [a, b, c]
            .into_iter()
            .try_for_each(|node| node.expect(KEYS, &keys))?;
        other.expect_keys_of(a)
    })?;
    let gaps = lab.step("no write is lost, and no pod was restarted", || {
        let now = containers(&kubectl)?;
        ensure!(now == pods, "{pods}\nbecame\n{now}");
        in_parallel(&writers, |writer| writer.finish(&kubectl))
    })?;
    println!(
        "           the longest times without a write were {:.1} s outside and {:.1} s in the pod",
        gaps[0], gaps[1]
    );

    lab.step("a new worker joins", || {
        w3.type_in(&quick_start::new_join_line(b, "")?)?;
        serve(&kubectl, w3)?;
        expect_reach(&kubectl, w3, w1).map(drop)
    })?;
    lab.step("the snapshot from before the rotations restores", || {
        w3.cut_power()?;
        a.type_in(&format!("nodeboot etcd restore --force --from {snapshot}"))?;
        Overview::with_voters(a, &MEMBERS)?;
        let secret = wait_for("the restored cluster answers", 180, || {
            ensure!(
                !kubectl.run("get nodes")?.contains("w3"),
                "it has the later data"
            );
            kubectl.get("secret/kept")
        })?;
        ensure!(
            secret["data"]["word"] == BASE64_STANDARD.encode("swordfish"),
            "{secret}"
        );
        in_parallel([w1, w2], |node| kubectl.wait_until_ready(node))?;
        wait_for("the extension servers' CAs are the new ones", 300, || {
            old.expect_unlisted(&kubectl)
        })?;
        expect_reach(&kubectl, w1, b).map(drop)
    })?;
    ensure!(
        gaps.iter().all(|gap| *gap <= LONGEST_GAP),
        "a client was without the API for {gaps:?} s"
    );
    Ok(())
}

/// The workload's pods, each with its container.
fn containers(kubectl: &Kubectl) -> Result<String> {
    let columns =
        "NAME:.metadata.name,UID:.metadata.uid,ID:.status.containerStatuses[0].containerID";
    kubectl.run(&format!("get pods --output=custom-columns={columns}"))
}
