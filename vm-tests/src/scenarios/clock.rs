//! A member whose clock starts a day ahead, with real systemd-timesyncd.

use std::net::UdpSocket;
use std::time::SystemTime;

use anyhow::Result;
use serde_json::json;

use crate::agent::{APPLY, Report};
use crate::guest::vm::VmOptions;
use crate::lab::Lab;
use crate::network::LAB;
use crate::payload::Containerd;

const SERVING: &str = "/etc/kubernetes/kube-apiserver/serving.crt";
const SECONDS_FROM_1900_TO_1970: u64 = 2_208_988_800;

pub fn run(lab: &Lab) -> Result<()> {
    let timesyncd = lab.payload.debian_tools(&["systemd-timesyncd"])?;
    let mut config = json!({
        "versions": lab.payload.versions(Containerd::V1)?,
        "cluster": {"name": "clock.lab.test"},
        "controlPlane": {"member": "a", "members": ["a"], "secrets": "/root/cluster/secrets"},
    });
    config["versions"]["etcd"] = json!(lab.payload.runtime(Containerd::V1)?.etcd);

    let vm = lab.vm("member", VmOptions::default())?;
    lab.step("a member's clock is a day ahead, and its time server is down", || {
        vm.boot()?;
        vm.run("nodeboot init --cloud none --name clock.lab.test --control-plane a --out /root/cluster")?;
        vm.lock(&config)?;
        for path in [
            "usr/lib/systemd/systemd-timesyncd",
            "usr/lib/systemd/system/systemd-timesyncd.service",
            "usr/lib/sysusers.d/systemd-timesync.conf",
            "usr/share/dbus-1/system.d/org.freedesktop.timesync1.conf",
        ] {
            vm.upload(&timesyncd.0.join(path), &format!("/{path}"))?;
        }
        vm.write("/etc/systemd/timesyncd.conf", format!("[Time]\nNTP={}\n", LAB.v4()))?;
        vm.run("systemd-sysusers; systemctl daemon-reload; systemctl reload dbus")?;
        vm.run("date --set tomorrow; systemctl start systemd-timesyncd")
    })?;

    // nodeboot gives the time service a minute.
    let apply = || Report::parse(vm.try_run(&format!("{APPLY} --only certificate --timeout 4m"))?);
    lab.step(
        "it issues no certificate, and says what it waits for",
        || {
            apply()?.expect_error(&["clock", "systemd-timesyncd"])?;
            vm.run("nodeboot status --cloud none | grep '^Failed: .*before the clock is set'")?;
            vm.expect("find /etc -name 'serving.*' -o -name 'peer.*'", "")
        },
    )?;
    lab.step(
        "once the clock is set, it issues certificates that are valid now",
        || {
            serve_time()?;
            vm.run("systemctl restart systemd-timesyncd")?;
            apply()?.done()?;
            // The lab's own clock judges, in case the guest's is still ahead.
            let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
            vm.run(&format!(
                "openssl verify -attime {now} -CAfile /root/cluster/secrets/ca.crt {SERVING}"
            ))?;
            apply()?.done()?.expect_no_change()
        },
    )
}

/// An SNTP server, as in RFC 4330.
fn serve_time() -> Result<()> {
    let socket = UdpSocket::bind((LAB.v4(), 123))?;
    std::thread::spawn(move || -> Result<()> {
        loop {
            let (mut request, mut reply) = ([0; 48], [0; 48]);
            let (_, client) = socket.recv_from(&mut request)?;
            let now = SystemTime::UNIX_EPOCH.elapsed()?;
            let fraction = (u64::from(now.subsec_nanos()) << 32) / 1_000_000_000;
            let now = ((now.as_secs() + SECONDS_FROM_1900_TO_1970) << 32 | fraction).to_be_bytes();
            // Version 4, a server, of stratum 1.
            reply[..2].copy_from_slice(&[0x24, 1]);
            reply[16..].copy_from_slice(&[&now, &request[40..], &now, &now].concat());
            socket.send_to(&reply, client)?;
        }
    });
    Ok(())
}
