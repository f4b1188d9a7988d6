//! A cluster's whole life from one file, with one command for each step.

pub mod faults;
mod laptop;
mod workload;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::daemon::upgrade::OLD;
use crate::cluster::{Overview, quick_start};
use crate::guest::Guest;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Image, KUBERNETES};
use crate::wait::{in_parallel, wait_for};
use laptop::{HOME, KUBECONFIG, Laptop};
use workload::Workload;

fn host(name: &str, machine: &Guest, role: &str) -> Value {
    json!({"name": name, "ssh": format!("admin@{}", machine.address()), "role": role})
}

fn hosts(file: &mut Value) -> &mut Vec<Value> {
    file["hosts"].as_array_mut().expect("it is a list")
}

fn motd(text: &str) -> Value {
    json!({"files": [{"path": "/etc/motd", "content": text}]})
}

/// A cluster on the first of these `versions` of Kubernetes, with the images of them all.
fn cluster_file(lab: &Lab, versions: &[&str], hosts: &[Value]) -> Result<Value> {
    let mut all = quick_start::sections(lab)?;
    let mut plane = json!({"controlPlane": all["controlPlane"].take()});
    let (mut of_all, mut of_plane) = (
        vec![Image::Pause, Image::Busybox, Image::CoreDns],
        Vec::new(),
    );
    for version in versions {
        lab.payload.kubernetes(version)?;
        of_all.push(Image::KubeProxy(version));
        of_plane.extend(Image::control_plane(version));
    }
    plane["versions"]["etcd"] = all["versions"]["etcd"].take();
    plane["images"] = json!(lab.payload.images(&of_plane)?);
    all["images"] = json!(lab.payload.images(&of_all)?);
    all["versions"]["kubernetes"] = json!(versions[0]);
    all["versions"]["mirrors"] = json!([lab.mirror.url("")]);
    all["containerd"] = json!({"pauseImage": Image::Pause.name()});
    all["daemon"] = json!({"pollInterval": "3s", "checkInterval": "2s", "healthyFor": "4s"});
    Ok(json!({
        "apiVersion": "nodeboot/v1", "kind": "Cluster", "hosts": hosts,
        "config": {"all": all, "controlPlane": plane},
    }))
}

pub fn run(lab: &Lab) -> Result<()> {
    lab.route_no_pods();
    let laptop = &Laptop::boot(lab)?;
    let guests = lab.step(
        "the hosts have sshd and sudo, and one answers only its bastion",
        || {
            let guests = laptop.boot_hosts(&["a", "b", "c", "w1", "inner", "bastion"])?;
            let (inner, bastion) = (guests[4].address(), guests[5].address());
            guests[4].run(&format!(
                "iptables -A INPUT -p tcp --dport 22 ! -s {bastion} -j REJECT"
            ))?;
            let config = format!(
                "Host inner\n  HostName {inner}\n  User admin\n  ProxyJump admin@{bastion}\n"
            );
            laptop.guest.write(&format!("{HOME}/.ssh/config"), config)?;
            laptop.set_direct_access(false).map(|()| guests)
        },
    )?;
    let [a, b, c, w1, w2, bastion] = [0, 1, 2, 3, 4, 5].map(|index| &guests[index]);
    let inner = json!({"name": "w2", "ssh": "inner", "pool": "batch"});
    let first = [
        host("a", a, "control-plane"),
        host("w1", w1, "worker"),
        inner,
    ];
    let file = &mut cluster_file(lab, &[OLD, KUBERNETES], &first)?;
    file["config"]["pools"]["batch"] = motd("batch");

    let mut workload = create(lab, laptop, file, [a, w1, w2])?;
    refusals(lab, laptop, (w1, bastion))?;
    lab.step("`apply` grows the control plane to three", || {
        hosts(file).extend([host("b", b, "control-plane"), host("c", c, "control-plane")]);
        laptop.apply(file, &["join b", "join c"])?;
        Overview::with_voters(b, &["a", "b", "c"])?;
        workload.expect_untouched(&laptop.kubectl()?)
    })?;
    lab.step(
        "`apply` upgrades it and changes one host, straight through the API",
        || {
            laptop.set_direct_access(true)?;
            file["config"]["all"]["versions"]["kubernetes"] = json!(KUBERNETES);
            file["hosts"][1]["config"] = motd("one");
            laptop.apply(file, &["Class: disruptive", "publish cluster:worker/w1"])?;
            laptop.set_direct_access(false)?;
            let kubectl = laptop.kubectl()?;
            let versions = kubectl.run("get nodes --output=jsonpath={..kubeletVersion}")?;
            ensure!(
                versions == vec![format!("v{KUBERNETES}"); 5].join(" "),
                "{versions}"
            );
            w1.expect("cat /etc/motd", "one")?;
            w2.expect("cat /etc/motd", "batch")?;
            // A drain replaces them.
            workload = Workload::running(&kubectl)?;
            Ok(())
        },
    )?;
    lab.step("`remove` takes out the first machine, and nothing names it any more", || {
        laptop.expect("remove a", 0, &["a has been removed"])?;
        hosts(file).remove(0);
        laptop.save(file)?;
        laptop.expect_settled()?;
        a.run("test ! -e /etc/nodeboot/secrets/ca.key; test ! -e /var/lib/etcd/member; ! pgrep kubelet")?;
        a.cut_power()?;
        Overview::with_voters(b, &["b", "c"])?;
        let unnamed = format!("! grep -rwF {} /etc/hosts /etc/nodeboot /etc/nodeboot-balancer.json", a.address());
        in_parallel([b, c, w1, w2], |node| node.wait_for("it is forgotten", 120, &unnamed))?;
        let kubectl = laptop.kubectl()?;
        expect_nodes(&kubectl, "b c w1 w2")?;
        workload.expect_untouched(&kubectl)
    })?;
    access(lab, laptop, file)?;
    back_up(lab, laptop, b)?;

    lab.step("with every control-plane disk gone, `apply` refuses and `restore` brings it back elsewhere", || {
        [b, c].into_iter().try_for_each(Guest::blank_disk)?;
        let new = laptop.boot_hosts(&["x", "y"])?;
        hosts(file).truncate(2);
        hosts(file).extend([host("b", &new[0], "control-plane"), host("c", &new[1], "control-plane")]);
        laptop.save(file)?;
        laptop.expect("apply", 2, &["cluster restore"])?;
        laptop.shell("rm -r cluster.secrets; head -c -1 backup.age >cut.age")?;
        laptop.expect("apply", 2, &["cluster restore"])?;
        laptop.expect("restore --from cut.age", 2, &["cut short"])?;
        new[0].run("test ! -e /usr/local/bin/nodeboot")?;

        laptop.expect("restore --from backup.age", 0, &["reconnect w1", "join c"])?;
        laptop.expect_settled()?;
        laptop.expect("restore --from backup.age", 2, &["may have newer data"])?;
        Overview::with_voters(&new[0], &["b", "c"])?;
        workload.expect_untouched(&laptop.kubectl()?)
    })?;
    lab.step(
        "a host that is missing from the file is removed only after a confirmation",
        || {
            hosts(file).remove(0);
            laptop.save(file)?;
            laptop.expect("apply", 2, &["remove w1", "--yes"])?;
            let kubectl = laptop.kubectl()?;
            workload.expect_untouched(&kubectl)?;
            laptop.expect("apply --yes", 0, &[])?;
            laptop.expect_settled()?;
            w1.run("test ! -e /etc/nodeboot/cluster; ! pgrep kubelet")?;
            expect_nodes(&kubectl, "b c w2")?;
            Workload::running(&kubectl).map(drop)
        },
    )
}

fn expect_nodes(kubectl: &Kubectl, names: &str) -> Result<()> {
    let nodes = kubectl.run("get nodes --output=jsonpath={.items[*].metadata.name}")?;
    ensure!(nodes == names, "the Nodes are {nodes}");
    kubectl
        .run("wait nodes --all --for=condition=Ready --timeout=15s")
        .map(drop)
}

fn create(lab: &Lab, laptop: &Laptop, file: &Value, nodes: [&Guest; 3]) -> Result<Workload> {
    lab.step("`plan` shows the new cluster, and leaves no trace", || {
        laptop.save(file)?;
        laptop.expect(
            "plan --allow-http --check",
            3,
            &["start a new cluster on a", "join w1", "join w2"],
        )?;
        laptop.shell("test ! -e cluster.secrets")?;
        in_parallel(nodes, |node| {
            node.run("test ! -e /usr/local/bin/nodeboot; test ! -e /etc/nodeboot")
        })
        .map(drop)
    })?;
    lab.step(
        "`apply` is killed while a worker joins, and the next one finishes the cluster",
        || {
            let unit = laptop.start("apply --allow-http")?;
            nodes[1].wait_for("it has begun to join", 400, "test -e /etc/nodeboot/token")?;
            laptop.kill(&unit)?;
            nodes[1].wait_for(
                "its command has ended too",
                60,
                "! pgrep -f 'nodeboot remot[e]'",
            )?;
            laptop.apply(file, &["join w1"])?;
            expect_nodes(&laptop.kubectl()?, "a w1 w2")
        },
    )?;
    lab.step(
        "a workload runs, no token was in a command, and the keys are private",
        || {
            let token = nodes[1].read("/etc/nodeboot/token")?;
            let secret = token.trim().split('.').next_back().unwrap_or_default();
            let log = nodes[1].run("journalctl --no-pager")?
                + &laptop.guest.run("journalctl --no-pager")?;
            ensure!(
                log.contains("COMMAND=") && !log.contains(secret),
                "sudo has logged no command, or the token"
            );
            ensure!(
                laptop
                    .shell("find cluster.secrets -perm /077 ! -name .gitignore")?
                    .is_empty()
            );
            Workload::deploy(&laptop.kubectl()?)
        },
    )
}

fn refusals(lab: &Lab, laptop: &Laptop, (worker, bastion): (&Guest, &Guest)) -> Result<()> {
    lab.step(
        "a changed host key is refused, even where ssh's config would accept it",
        || {
            worker.run("rm /etc/ssh/ssh_host_*; ssh-keygen -A; systemctl restart ssh")?;
            laptop.expect("apply", 2, &["w1: ssh refuses the host key"])?;
            laptop.shell("(echo StrictHostKeyChecking no; cat .ssh/config) >careless")?;
            laptop.expect(
                "apply --ssh-config careless",
                2,
                &["w1: ssh refuses the host key"],
            )?;
            laptop.trust(worker)
        },
    )?;
    lab.step(
        "an unreachable host is named and stays, and the last control-plane node cannot leave",
        || {
            bastion.run("systemctl stop ssh")?;
            laptop.expect("apply --yes", 1, &["w2 was left as it is"])?;
            laptop.expect("remove w2", 1, &["--lost"])?;
            bastion.run("systemctl start ssh")?;
            laptop.expect("remove w2 --lost", 2, &["it is not lost"])?;
            laptop.shell("sed 's/name: w1/name: w9/' cluster.yaml >renamed.yaml")?;
            let renamed = "remove w9 --config renamed.yaml --secrets cluster.secrets";
            laptop.expect(renamed, 2, &["has no node w9"])?;
            laptop.expect("remove a", 2, &["no other control-plane host"])?;
            expect_nodes(&laptop.kubectl()?, "a w1 w2")
        },
    )?;
    lab.step(
        "the keys' directory comes back from a control-plane node",
        || {
            laptop.shell("mv cluster.secrets lost")?;
            laptop.expect_settled()?;
            laptop
                .shell("diff -r -x admin.kubeconfig lost cluster.secrets")
                .map(drop)
        },
    )
}

fn access(lab: &Lab, laptop: &Laptop, file: &mut Value) -> Result<()> {
    lab.step("a colleague gets only a group's rights, and another adminGroup revokes the administrators'", || {
        let issue = |flags: &str| Kubectl::new(lab, &laptop.shell(&format!("nodeboot kubeconfig --secrets cluster.secrets {flags}"))?);
        let may = |kubectl: &Kubectl, what: &str| kubectl.run(&format!("auth can-i {what}")).is_ok();
        let (admin, alice, last_resort) = (issue("")?, issue("--user alice --group dev")?, issue("--group system:masters")?);
        ensure!(!may(&alice, "list pods"));
        admin.run("create clusterrolebinding dev --clusterrole=view --group=dev")?;
        ensure!(may(&alice, "list pods") && !may(&alice, "get secrets") && may(&admin, "get secrets"));

        file["config"]["controlPlane"]["controlPlane"]["adminGroup"] = json!("admins-2");
        laptop.apply(file, &[])?;
        wait_for("only the new group has rights", 60, || {
            let renewed = Kubectl::new(lab, &laptop.guest.read(KUBECONFIG)?)?;
            ensure!(may(&renewed, "get secrets") && may(&last_resort, "get secrets"));
            ensure!(admin.run("get secrets").is_err_and(|it| it.to_string().contains("Forbidden")));
            Ok(())
        })
    })
}

fn back_up(lab: &Lab, laptop: &Laptop, member: &Guest) -> Result<()> {
    lab.step("`backup` writes a file that age and tar open, and `etcd snapshots` lists the store", || {
        let recipient = laptop.shell("age-keygen -o key; age-keygen -y key")?;
        laptop.expect(&format!("backup --out keyed.age --recipient {recipient}"), 0, &[])?;
        laptop.shell("mkdir opened; age -d -i key keyed.age | tar -xC opened; cmp cluster.yaml opened/cluster.yaml")?;
        laptop.shell("diff -r -x admin.kubeconfig -x .gitignore cluster.secrets opened/secrets")?;
        laptop.expect("backup --out cluster.yaml", 2, &["is no backup"])?;
        laptop.expect("backup --out backup.age", 0, &[])?;
        member.run("diff <(nodeboot etcd snapshots | awk 'NR > 1 { print $1 }' | sort) <(ls /var/lib/etcd-snapshots | grep '[.]db$')").map(drop)
    })
}
