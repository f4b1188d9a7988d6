//! Workers that come to a cluster after its CA has been replaced.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{status, up, wait_until_behind};
use crate::cluster::CONTAINERD;
use crate::cluster::quick_start::{self, serve};
use crate::guest::Guest;
use crate::lab::Lab;
use crate::wait::{in_parallel, wait_for};

pub fn run(lab: &Lab) -> Result<()> {
    let guests = in_parallel(["a", "off", "pinned"], |name| lab.boot(name))?;
    let [a, off, pinned] = [0, 1, 2].map(|index| &guests[index]);
    let old_pin = lab.step("a worker joins, and goes off", || {
        off.type_in(&up(lab, a)?)?;
        off.wait_for_phase("ready")?;
        off.cut_power()?;
        Ok(status(a)?["authorities"][0]["sha256"].clone())
    })?;
    lab.step("a rotation begins only when that worker is named", || {
        a.expect_exit("nodeboot ca rotate --undo", 2, "no rotation is under way")?;
        a.expect_exit("nodeboot ca rotate --skip a", 2, "cannot be left behind")?;
        wait_for("the worker is unreachable", 180, || {
            ensure!(
                a.type_in("nodeboot nodes")?.contains("unreachable"),
                "it is not"
            );
            Ok(())
        })?;
        a.expect_exit("nodeboot ca rotate cluster", 2, "--skip off")?;
        let etcd_ca = a.read("/etc/nodeboot/secrets/etcd-ca.crt")?;
        a.rotate("nodeboot ca rotate cluster --skip off --cloud none")?;
        ensure!(
            a.read("/etc/nodeboot/secrets/etcd-ca.crt")? == etcd_ca,
            "etcd's CA was replaced too"
        );
        wait_until_behind(a, &["off"]).map(drop)
    })?;
    lab.step("`rollback` does not trust the old CA again", || {
        a.expect_exit("nodeboot rollback", 2, "have been rotated")
    })?;
    let (kubectl, new_ca) = (
        quick_start::kubectl(lab, a)?,
        a.read("/etc/kubernetes/pki/ca.crt")?,
    );
    let has_new_ca = |node: &Guest| {
        wait_for(
            &format!("{} trusts only the new CA", node.name()),
            180,
            || {
                ensure!(
                    node.read("/etc/kubernetes/pki/ca.crt")? == new_ca,
                    "it has another"
                );
                Ok(())
            },
        )
    };
    lab.step(
        "the worker returns, learns the new CA, and says what to run",
        || {
            off.boot()?;
            has_new_ca(off)?;
            wait_for("doctor names the command", 120, || {
                let said = off.try_type_in("nodeboot doctor")?.stdout;
                ensure!(
                    said.contains("`nodeboot token create --print-join-command`"),
                    "{said}"
                );
                Ok(())
            })?;
            off.type_in(&quick_start::new_join_line(a, "")?)?;
            kubectl.wait_until_ready(off)?;
            serve(&kubectl, off)?;
            wait_for("its kubelet serves the API server", 120, || {
                quick_start::in_pod(&kubectl, off, "true")
            })?;
            wait_until_behind(a, &[]).map(drop)
        },
    )?;
    lab.step(
        "a worker with only an endpoint and the old pin joins, and moves to the new CA",
        || {
            let mut config = quick_start::sections(lab)?;
            let sections = config.as_object_mut().context("no sections")?;
            sections.remove("controlPlane");
            config["versions"] = lab.payload.versions(CONTAINERD)?;
            config["cluster"] = json!({
                "endpoint": format!("https://{}:6443", a.address()),
                "ca": {"sha256": old_pin},
                "token": a.type_in("nodeboot token create")?,
                "imageRepository": config["cluster"]["imageRepository"],
            });
            config["network"] = json!({"bridge": {"podCidrs": [pinned.pod_cidr()]}});
            config["daemon"] =
                json!({"pollInterval": "3s", "checkInterval": "2s", "healthyFor": "4s"});
            pinned.lock(&json!({"versions": config["versions"]}))?;
            pinned.apply(&config)?;
            kubectl.wait_until_ready(pinned)?;
            has_new_ca(pinned)?;
            wait_until_behind(a, &[])?;
            pinned.apply(&config)?.expect_no_change()?;
            let said = pinned.try_type_in("nodeboot doctor")?.stdout;
            ensure!(said.contains("names a CA that has been replaced"), "{said}");
            Ok(())
        },
    )
}
