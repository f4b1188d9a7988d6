//! A control-plane node whose time service has not set the clock yet.
//!
//! A container cannot set its clock, so a system call filter fakes the kernel's clock status.

use anyhow::Result;
use serde_json::json;

use crate::agent::{APPLY, Report};
use crate::lab::Lab;
use crate::payload::Containerd;

/// What `adjtimex` returns: a failure, or a success that reports no clock error.
const UNSET: &str = "EPERM";
const SET: &str = "0";

pub fn run(lab: &Lab) -> Result<()> {
    let guest = lab.boot("member")?;
    let mut config = json!({
        "versions": lab.payload.versions(Containerd::V1)?,
        "cluster": {"name": "clock.lab.test"},
        "controlPlane": {"member": "a", "members": ["a"], "secrets": "/root/cluster/secrets"},
    });
    config["versions"]["etcd"] = json!(lab.payload.runtime(Containerd::V1)?.etcd);
    guest.run(
        "nodeboot init --cloud none --name clock.lab.test --control-plane a --out /root/cluster",
    )?;
    guest.lock(&config)?;
    // `--only` leaves out the unit that would create the owner of two of them.
    guest.run("systemd-sysusers --inline 'u etcd'")?;
    guest.run("systemd-run --quiet --unit chronyd sleep infinity")?;

    let apply = |clock: &str| {
        let filter = format!("SystemCallFilter=~adjtimex:{clock} clock_adjtime:{clock}");
        let run = format!("{APPLY} --only certificate --timeout 20s");
        Report::parse(guest.try_run(&format!(
            "systemd-run --quiet --pipe --wait -p '{filter}' {run}"
        ))?)
    };
    let issued = "find /etc -name serving.crt -o -name peer.crt | wc --lines";
    lab.step("it issues no certificate, and status blames the clock", || {
        apply(UNSET)?.expect_error(&["clock", "chronyd"])?;
        guest.run("nodeboot status --cloud none >/root/status; grep '^Failed: .*before the clock is set' /root/status")?;
        guest.expect(issued, "0")
    })?;
    lab.step("once the clock is set, it issues them", || {
        apply(SET)?.done()?;
        guest.expect(issued, "2")
    })?;
    lab.step("with no time service there is nothing to wait for", || {
        guest.run("systemctl stop chronyd; rm -r /etc/kubernetes /etc/etcd")?;
        apply(UNSET)?.done()?;
        guest.expect(issued, "2")
    })
}
