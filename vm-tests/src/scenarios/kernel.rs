//! What only a kernel of the guest's own can show: modules, global sysctls, swap and cgroup v2.

use anyhow::Result;
use serde_json::json;

use crate::guest::vm::VmOptions;
use crate::kubeadm::{ControlPlane, Trust};
use crate::lab::Lab;
use crate::payload::Containerd;

pub fn run(lab: &Lab) -> Result<()> {
    let vm = lab.vm("vm", VmOptions::default())?;
    // The first key exists only once its module is loaded, and ext4 is built in.
    let kernel = json!({
        "modules": ["sch_htb", "nf_conntrack", "ext4"],
        "sysctls": {"net.netfilter.nf_conntrack_max": 123456, "vm.swappiness": 7},
    });
    let settings = "grep -c ^sch_htb /proc/modules; sysctl --values net.netfilter.nf_conntrack_max vm.swappiness";
    let swaps = "swapon --noheadings --show=NAME";

    lab.step("a VM boots, with swap and without the modules", || {
        vm.boot()?;
        vm.run("fallocate -l 32M /swap; chmod 600 /swap; mkswap /swap; echo '/swap none swap sw' >>/etc/fstab")?;
        vm.run("systemctl daemon-reload; systemctl start swap.swap")?;
        vm.expect(swaps, "/swap")?;
        vm.run("test ! -e /proc/sys/net/netfilter/nf_conntrack_max; test ! -e /sys/module/sch_htb")?;
        vm.expect("modinfo --field filename ext4", "(builtin)")
    })?;

    lab.step("a missing module is named", || {
        vm.try_apply(&json!({"modules": ["no_such_module"]}))?
            .expect_error(&["no_such_module"])
    })?;

    lab.step(
        "modules load before the sysctls that need them, and a built-in one passes",
        || {
            vm.apply(&kernel)?;
            vm.expect(settings, "1\n123456\n7")?;
            vm.apply(&kernel)?.expect_no_change()
        },
    )?;

    let control = lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let mut config = control.worker_config(lab, &vm, Containerd::V2, Trust::PinnedHash)?;
    config["modules"] = kernel["modules"].clone();
    config["sysctls"] = kernel["sysctls"].clone();

    lab.step(
        "as a worker on cgroup v2 it has no swap, and runs a pod",
        || {
            vm.expect("stat -fc %T /sys/fs/cgroup", "cgroup2fs")?;
            vm.lock(&config)?;
            vm.apply(&config)?;
            vm.expect(swaps, "")?;
            control.kubectl.wait_until_ready(&vm)?;
            control.kubectl.run_pod("hello", &vm, "echo hello")?;
            control.kubectl.logs("hello").map(drop)
        },
    )?;

    lab.step("all of it holds after a reboot, without nodeboot", || {
        vm.reboot()?;
        control.kubectl.wait_until_ready(&vm)?;
        vm.expect(settings, "1\n123456\n7")?;
        vm.expect("sysctl --values net.bridge.bridge-nf-call-iptables", "1")?;
        vm.expect(swaps, "")?;
        vm.apply(&config)?.expect_no_change()
    })
}
