//! The settings that need a kernel and a login of the guest's own.

use anyhow::Result;
use serde_json::json;

use super::{lone_node, reboot, verify_units};
use crate::files;
use crate::guest::Guest;
use crate::guest::vm::VmOptions;
use crate::lab::Lab;
use crate::payload::Containerd;

const RUNC: &str = "/usr/local/sbin/runc";
const KERNEL: &str =
    "sysctl -n vm.nr_hugepages net.netfilter.nf_conntrack_max net.ipv4.ip_local_reserved_ports";
/// The lab's sshd runs without PAM, unlike any distribution's, so this one is started for the purpose.
const LOG_IN: &str = "ssh -i /root/key -o BatchMode=yes -o StrictHostKeyChecking=no \
    -o 'ProxyCommand=/usr/sbin/sshd -i -o UsePAM=yes' ops@self";

pub fn run(lab: &Lab) -> Result<()> {
    let vm = &lab.vm("vm", VmOptions::default())?;
    lab.step("a VM boots", || vm.boot())?;

    lab.step("a new user logs in by key and has sudo, until the config drops it", || {
        vm.run("ssh-keygen -qt ed25519 -N '' -f /root/key")?;
        vm.apply(&json!({
            "users": [{"name": "ops", "groups": ["oncall"], "sudo": true, "sshKeys": [{"from": "/root/key.pub"}]}],
            "files": [{"path": "/home/ops/note", "content": "", "owner": "ops", "group": "oncall"}],
        }))?;
        let script = "'stat -c %U:%G . note; id -Gn; sudo whoami'";
        vm.expect(&format!("{LOG_IN} {script}"), "ops:ops\nops:oncall\nops oncall\nroot")?;
        vm.apply(&json!({"files": []}))?;
        vm.expect(&format!("{LOG_IN} true || echo refused"), "refused")
    })?;

    let mut config = lone_node(lab, vm, Containerd::V2)?;
    config["tuning"] = json!({
        "topologyManager": {"policy": "best-effort"},
        "hugePages": {"2Mi": 16},
        "gracefulShutdown": {"period": "45s"},
        "conntrackMax": 123456,
        "reservedPorts": ["30000-32767", 29999, 9100],
        "immutableRunc": true,
    });
    let is_tuned = || {
        vm.expect(KERNEL, "16\n123456\n9100,29999-32767")?;
        vm.wait_for(
            "kubelet delays a shutdown",
            120,
            "systemd-inhibit --list | grep kubelet",
        )?;
        vm.expect(
            &format!("(: >>{RUNC}) 2>/dev/null || echo refused"),
            "refused",
        )
    };

    lab.step(
        "kubelet starts on a tuned kernel, and root cannot write runc",
        || {
            vm.apply(&config)?;
            is_tuned()?;
            expect_policy(vm, "none")?;
            vm.apply(&config)?.expect_no_change()?;
            verify_units(vm)
        },
    )?;

    lab.step(
        "kubelet survives a change of CPU policy, and runc is upgraded",
        || {
            config["tuning"]["cpuManager"] = json!({"policy": "static", "reservedCpus": "0"});
            let newer = lab.payload.runtime(Containerd::V1)?;
            config["versions"]["runc"] = newer.runc.into();
            vm.lock(&config)?;
            vm.apply(&config)?;
            expect_policy(vm, "static")?;
            vm.expect(
                &format!("sha256sum <{RUNC} | cut -c-64"),
                &files::sha256(newer.bin.join("runc"))?,
            )?;
            is_tuned()
        },
    )?;

    lab.step("all of it holds after a reboot", || {
        reboot(vm)?;
        is_tuned()?;
        vm.apply(&config)?.expect_no_change()
    })?;

    lab.step(
        "without the section, the policy and the flag are gone",
        || {
            config["tuning"] = json!({});
            vm.apply(&config)?;
            expect_policy(vm, "none")?;
            vm.run(&format!(": >>{RUNC}")).map(drop)
        },
    )
}

/// A kubelet that meets another policy's state exits, and leaves that state as it is.
fn expect_policy(vm: &Guest, policy: &str) -> Result<()> {
    let check = format!(r#"grep '"policyName":"{policy}"' /var/lib/kubelet/cpu_manager_state"#);
    (vm.wait_for(&format!("kubelet has the policy {policy}"), 120, &check)).map(drop)
}
