//! How often hooks run, in which order, and what their failure does.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{lone_node, reboot, verify_units};
use crate::guest::Guest;
use crate::lab::Lab;
use crate::payload::{Containerd, Image};

/// Whatever systemd or a shell could take for its own.
const AWKWARD: &str = r#"$HOME %h "a" 'b' \c; `d`"#;

pub fn run(lab: &Lab) -> Result<()> {
    let guest = &lab.boot("node")?;
    let mut config = lone_node(lab, guest, Containerd::V2)?;
    config["files"] = json!([{"path": "/etc/watched", "content": "1"}]);
    config["hooks"] = hooks();
    let runs = |counts: &str| {
        let count = "for name in boot instance change container raw late; do grep -cx $name /root/runs; done | xargs";
        guest.expect(count, counts)
    };

    lab.step(
        "each hook runs once, in its place, with its text intact",
        || {
            let report = guest.apply(&config)?;
            report.expect_warning(&["nodeboot-hook-spare.service", "spare broke"])?;
            runs("1 1 1 1 1 1")?;
            guest.expect("cat /root/text", &[AWKWARD; 3].join("\n"))?;
            verify_units(guest)
        },
    )?;

    lab.step(
        "neither a second apply nor a restart of kubelet runs any",
        || {
            guest.apply(&config)?.expect_no_change()?;
            guest.run("systemctl restart kubelet")?;
            runs("1 1 1 1 1 1")
        },
    )?;

    lab.step(
        "a watched file's change runs its hook alone, and spares kubelet",
        || {
            let starts = guest.starts("kubelet.service")?;
            config["files"][0]["content"] = "2".into();
            guest.apply(&config)?;
            ensure!(
                guest.starts("kubelet.service")? == starts,
                "kubelet was restarted"
            );
            runs("1 1 2 1 1 1")
        },
    )?;

    lab.step(
        "over two more boots with no mirror, only those per boot run",
        || {
            lab.mirror.take_down()?;
            for _ in 0..2 {
                reboot(guest)?;
                guest.run("systemctl is-active kubelet")?;
                guest.apply(&config)?.expect_no_change()?;
            }
            runs("3 1 2 3 3 3")
        },
    )?;

    lab.step("on another machine the hook per instance runs again", || {
        guest.run("tr -d - </proc/sys/kernel/random/uuid >/root/id; umount -q /etc/machine-id || true; cat /root/id >/etc/machine-id")?;
        reboot(guest)?;
        runs("4 2 2 4 4 4")
    })?;

    for (how, words) in [("exit 1", "exit-code"), ("sleep 600", "timeout")] {
        lab.step(
            &format!("a required hook that ends in {words} blocks kubelet, and is named"),
            || {
                guest.write("/root/gate", how)?;
                reboot(guest)?;
                expect_no_kubelet(guest)?;
                guest.expect("systemctl show --value -p Result nodeboot-hook-gate", words)?;
                guest
                    .try_apply(&config)?
                    .expect_error(&["nodeboot-hook-gate.service"])?;
                guest.run("nodeboot status --cloud none | grep '^Failed: .*nodeboot-hook-gate'")?;
                expect_no_kubelet(guest)
            },
        )?;
    }

    lab.step("dropping that hook frees kubelet", || {
        config["hooks"].as_array_mut().unwrap().pop();
        guest.apply(&config)?;
        guest.run("systemctl is-active kubelet")?;
        guest.apply(&config)?.expect_no_change()
    })
}

/// Each fails unless it runs where it should.
fn hooks() -> Value {
    let down = |unit| format!("test $(systemctl is-active {unit}) != active");
    let container =
        r#"printf '%s\n' "$TEXT" >>/rootfs/root/text; echo container >>/rootfs/root/runs"#;
    let boot = format!(
        r#"{}; printf '%s\n' "$0" "$TEXT" >>/root/text; echo boot >>/root/runs"#,
        down("containerd")
    );
    json!([
        {
            "name": "boot",
            "before": "containerd",
            "command": ["/bin/sh", "-ec", boot, AWKWARD],
            "environment": {"TEXT": AWKWARD},
        },
        {
            "name": "instance",
            "per": "instance",
            "before": ["packages", "boot"],
            "script": format!("#!/bin/bash -e\n{}\n[[ 1 ]] && echo instance >>/root/runs", down("containerd")),
        },
        {"name": "change", "per": "change", "watch": ["/etc/watched"], "script": "echo change >>/root/runs"},
        {
            "name": "container",
            "container": {"image": Image::Busybox.name(), "command": ["sh", "-ec", container]},
            "environment": {"TEXT": AWKWARD},
        },
        {
            "name": "raw",
            "after": "container",
            "unit": "[Service]\nType=oneshot\nExecStart=/bin/sh -c 'echo raw >>/root/runs'",
        },
        {"name": "late", "after": "kubelet", "script": "systemctl is-active kubelet; echo late >>/root/runs"},
        {"name": "spare", "optional": true, "script": "echo spare broke; exit 1"},
        {"name": "gate", "timeout": "5s", "script": "touch /root/gate; . /root/gate"},
    ])
}

fn expect_no_kubelet(guest: &Guest) -> Result<()> {
    let started = "systemctl show --value -p ExecMainStartTimestampMonotonic kubelet";
    guest.expect(started, "0")
}
