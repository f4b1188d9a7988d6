//! Members get new addresses: one over a power cut, one while it runs, and then all.

use anyhow::{Result, ensure};

use super::now;
use crate::cluster::{Cluster, ETCDCTL, MEMBERS, NAME, Overview, Writer};
use crate::guest::Guest;
use crate::lab::Lab;
use crate::wait::{in_parallel, wait_for};

pub fn run(lab: &Lab, cluster: &Cluster, writer: &Writer) -> Result<()> {
    let c = &cluster.plane.members[2];
    let before = Overview::with_voters(c, &MEMBERS)?;
    let delay = lab.step("one member comes back at a new address, and every node learns it", || {
        c.readdress()?;
        c.boot()?;
        let nodes = cluster.plane.members.iter().chain([&cluster.worker]);
        let known = in_parallel(nodes, |node| learns(node, c))?;
        let started = c.run("systemctl show nodeboot --timestamp=us --value -p ExecMainStartTimestamp | date -f - +%s.%N")?;
        Ok(known.into_iter().fold(0.0, f64::max) - started.parse::<f64>()?)
    })?;
    println!("           the last node knew {delay:.1} s after the member's sidecar started");
    ensure!(delay <= 5.0, "that took {delay:.1} s");
    lab.step("it is the member that it was", || {
        Overview::with_voters(c, &MEMBERS)?.expect_same_as(&before)?;
        cluster.wait_for_api_servers()
    })?;

    lab.step(
        "the leader moves while it runs, and its etcd takes writes again",
        || {
            let leader = (cluster.plane).member(Overview::with_voters(c, &MEMBERS)?.leader()?)?;
            let address = leader.move_while_running()?;
            leader.wait_for(
                "it has the address",
                30,
                &format!("ip address | grep -F ' {address}/'"),
            )?;
            // Connections from the old address would take two minutes to time out.
            leader.wait_for(
                "its etcd takes a write",
                60,
                &format!("{ETCDCTL} put moved yes"),
            )?;
            Overview::with_voters(leader, &MEMBERS)?.expect_same_as(&before)?;
            cluster.wait_for_api_servers()
        },
    )?;

    lab.step(
        "all three come back at new addresses, with only the seed's name updated",
        || {
            for member in &cluster.plane.members {
                member.readdress()?;
            }
            cluster.plane.update_seed()?;
            in_parallel(&cluster.plane.members, Guest::boot)?;
            Overview::with_voters(c, &MEMBERS)?.expect_same_as(&before)?;
            writer.wait_for_more()?;
            cluster.wait_for_api_servers()
        },
    )?;
    lab.step("a pod reaches the kubernetes Service again", || {
        let kubectl = cluster.kubectl()?;
        wait_for("the Service leads to the new addresses", 120, || {
            let listed = kubectl.run("get endpointslice/kubernetes --output=jsonpath={.endpoints[*].addresses[0]}")?;
            let is_listed = |member: &Guest| listed.split(' ').any(|address| address == member.address().to_string());
            ensure!(cluster.plane.members.iter().all(is_listed), "it leads to {listed}");
            Ok(())
        })?;
        // busybox cannot do this TLS, but the server's complaint about plain HTTP proves the path.
        let ask = r"until printf 'GET / HTTP/1.0\r\n\r\n' | nc -w 2 $KUBERNETES_SERVICE_HOST 443 | grep HTTPS; do sleep 1; done";
        kubectl.run_pod("caller", &cluster.worker, ask)?;
        let logs = kubectl.logs("caller")?;
        ensure!(logs.contains("HTTPS server"), "{logs}");
        Ok(())
    })
}

/// The time at which both the node's hosts file and its balancer have the member's address.
fn learns(node: &Guest, member: &Guest) -> Result<f64> {
    let (address, name) = (member.address(), member.name());
    let script = format!(
        "grep -q '^{address} etcd-{name}.internal.{NAME} ' /etc/hosts; grep -qF '{address}:6443' /etc/nodeboot-balancer.json"
    );
    node.wait_for(&format!("{} knows {address}", node.name()), 60, &script)?;
    Ok(now())
}
