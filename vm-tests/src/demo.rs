//! `cargo lab demo`: the README's commands on three blank guests.

use anyhow::Result;
use serde_json::json;

use crate::agent::config_file;
use crate::cluster::quick_start::{self, expect_reach, in_pod, serve};
use crate::guest::{Guest, container};
use crate::lab::Lab;
use crate::wait::in_parallel;

/// `config` is the text of a config for all nodes, which wins over the lab's.
pub fn run(lab: &Lab, config: Option<&str>) -> Result<()> {
    let sections = lab.step(
        "the lab has Debian, Kubernetes, etcd, containerd and its images",
        || {
            container::base(&lab.payload.cache)?;
            quick_start::sections(lab)
        },
    )?;
    lab.route_no_pods();
    let guests = lab.step("three blank guests boot", || {
        in_parallel(["a", "w1", "w2"], |name| lab.boot(name))
    })?;
    let (first, workers) = (&guests[0], &guests[1..]);

    let mut up = quick_start::up_command(lab, first, &sections)?;
    if let Some(config) = config {
        first.write("/root/own.yaml", config)?;
        up += " --config /root/own.yaml";
    }
    let printed = lab.step("the first becomes a cluster", || show(first, &up))?;
    let line = quick_start::join_line(&printed)?;
    lab.step("the others join it", || {
        in_parallel(workers, |worker| show(worker, &line))
    })?;
    let kubectl = quick_start::kubectl(lab, first)?;
    println!("\n$ kubectl get nodes\n{}\n", kubectl.run("get nodes")?);

    lab.step(
        "a pod reaches a Service on another node by its name",
        || {
            in_parallel(workers, |worker| serve(&kubectl, worker))?;
            expect_reach(&kubectl, &workers[0], &workers[1])?;
            let request = "wget -qO - http://web-w2.default.svc.cluster.local";
            println!(
                "\nweb-w1$ {request}\n{}\n",
                in_pod(&kubectl, &workers[0], request)?
            );
            Ok(())
        },
    )?;
    lab.step("a change is published to all nodes", || {
        let change = json!({"files": [{"path": "/etc/motd", "content": "Managed by nodeboot\n"}]});
        first.write("/root/motd.yaml", config_file(&change)?)?;
        show(first, "nodeboot publish --config /root/motd.yaml")?;
        show(first, "nodeboot nodes").map(drop)
    })
}

fn show(guest: &Guest, line: &str) -> Result<String> {
    let output = guest.type_in(line)?;
    println!("\n{}$ {line}\n{output}\n", guest.name());
    Ok(output)
}
