//! `nodeboot cluster` on a cluster where things go wrong.

use anyhow::Result;
use serde_json::json;

use super::laptop::Laptop;
use super::{cluster_file, expect_nodes, host, hosts};
use crate::cluster::Overview;
use crate::lab::Lab;
use crate::payload::KUBERNETES;

pub fn run(lab: &Lab) -> Result<()> {
    lab.route_no_pods();
    let laptop = &Laptop::boot(lab)?;
    let guests = laptop.boot_hosts(&["a", "b", "c", "w", "spare"])?;
    let [a, b, c, w, spare] = [0, 1, 2, 3, 4].map(|index| &guests[index]);
    let plane = |name, machine| host(name, machine, "control-plane");
    let first = [
        plane("a", a),
        plane("b", b),
        plane("c", c),
        host("w", w, "worker"),
    ];
    let file = &mut cluster_file(lab, &[KUBERNETES], &first)?;
    file["config"]["controlPlane"]["etcd"] = json!({"replaceAfter": "3s"});
    lab.step(
        "one `apply` makes a cluster with three control-plane nodes",
        || {
            laptop.apply(file, &[])?;
            Overview::with_voters(a, &["a", "b", "c"])
        },
    )?;

    lab.step(
        "no restore starts beside a control plane that still runs",
        || {
            laptop.expect("backup --out backup.age", 0, &[])?;
            let mut other = file.clone();
            other["hosts"] = json!([plane("n", spare)]);
            laptop.save(&other)?;
            laptop.expect("restore --from backup.age", 1, &["still runs at"])?;
            spare.run("test ! -e /etc/nodeboot")
        },
    )?;
    lab.step(
        "a harmful config halts, `plan` says so, and the corrected file goes through",
        || {
            let failing = json!({"name": "fail", "command": ["/bin/false"]});
            file["config"]["workers"] =
                json!({"hooks": [failing], "daemon": {"healthDeadline": "40s"}});
            laptop.save(file)?;
            laptop.expect("apply", 1, &["halted by w"])?;
            laptop.expect("plan --check", 3, &["wait for w"])?;
            let halts = "curl -s localhost:6446/metrics | grep -x 'nodeboot_rollout_halts 1'";
            crate::wait::wait_for("the coordinator exports the halt", 60, || {
                a.run(halts)
                    .or_else(|_| b.run(halts))
                    .or_else(|_| c.run(halts))
            })?;
            file["config"]["workers"] = json!(null);
            laptop.apply(file, &[])
        },
    )?;
    lab.step(
        "a control-plane node that has lost its disk takes its place again",
        || {
            b.blank_disk()?;
            b.boot()?;
            laptop.prepare_host(b)?;
            laptop.trust(b)?;
            laptop.apply(file, &["join b again"])?;
            Overview::with_voters(b, &["a", "b", "c"])
        },
    )?;
    lab.step(
        "a worker moves to another machine, also if its removal is killed",
        || {
            hosts(file)[3] = host("w", spare, "worker");
            laptop.save(file)?;
            let unit = laptop.start("apply --yes")?;
            w.wait_for("its reset has begun", 300, "! systemctl is-active nodeboot")?;
            laptop.kill(&unit)?;
            laptop.apply(file, &["finish removing w"])?;
            w.run("test ! -e /etc/nodeboot/cluster; ! pgrep kubelet")?;
            spare.run("pgrep kubelet")?;
            expect_nodes(&laptop.kubectl()?, "a b c w")
        },
    )?;
    lab.step(
        "with a machine lost, no other may leave, and `remove --lost` takes it out",
        || {
            a.cut_power()?;
            laptop.expect("remove b", 2, &["would lose its quorum"])?;
            hosts(file).remove(0);
            laptop.save(file)?;
            laptop.expect("remove a --yes", 1, &["--lost"])?;
            laptop.expect("remove a --yes --lost", 0, &[])?;
            laptop.expect_settled()?;
            Overview::with_voters(b, &["b", "c"])?;
            expect_nodes(&laptop.kubectl()?, "b c w")
        },
    )
}
