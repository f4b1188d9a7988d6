//! Control-plane nodes renew etcd's certificates, while they run and after they were off.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::cluster::{ControlPlane, MEMBERS, Overview};
use crate::guest::Guest;
use crate::lab::Lab;
use crate::wait::{in_parallel, wait_for};

const PEER: &str = "/etc/etcd/pki/peer.crt";

pub fn run(lab: &Lab) -> Result<()> {
    let short = json!({"controlPlane": {"certificateLifetime": "40s"}});
    let plane = ControlPlane::without_kubernetes(lab, &MEMBERS, short)?;
    let (first, last) = (&plane.nodes[0], &plane.nodes[2]);
    let before = Overview::with_voters(first, &MEMBERS)?;
    let starts = || in_parallel(&plane.nodes[..2], |node| node.starts("etcd.service"));
    let started = starts()?;

    lab.step("one node is off until every certificate has expired, and quorum holds", || {
        in_parallel(&plane.nodes, |node| {
            first.write(&format!("/root/old/{}.crt", node.name()), node.read(PEER)?)
        })?;
        last.cut_power()?;
        // Taking the power from the leader costs an election.
        wait_for("the two others have quorum", 60, || expect_quorum(first))?;
        let mut lapses = Vec::new();
        wait_for("the old certificates have expired", 120, || {
            lapses.extend(expect_quorum(first).err());
            first.run("for old in /root/old/*; do if openssl x509 -checkend 0 -in $old; then exit 1; fi; done")
        })?;
        ensure!(lapses.is_empty(), "{lapses:?}");
        Ok(())
    })?;
    lab.step(
        "it returns with new ones, and the others' etcd never restarted",
        || {
            last.boot()?;
            Overview::with_voters(first, &MEMBERS)?.expect_same_as(&before)?;
            in_parallel(&plane.nodes, |node| {
                node.run(&format!("openssl x509 -checkend 0 -in {PEER}"))
            })?;
            ensure!(starts()? == started, "etcd was restarted");
            Ok(())
        },
    )
}

fn expect_quorum(node: &Guest) -> Result<()> {
    let overview = Overview::of(node)?;
    ensure!(overview.quorum, "{overview:?}");
    Ok(())
}
