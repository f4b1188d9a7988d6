//! What needs a capability, done by nodeboot's own units and not from a shell.

use anyhow::Result;
use serde_json::{Value, json};

use super::disks::install_mdadm;
use crate::agent::{APPLY, Report};
use crate::files;
use crate::guest::Guest;
use crate::guest::vm::{VmOptions, Volume};
use crate::lab::Lab;

/// What packages' scripts commonly do. The last line shows whose capabilities it had.
const SCRIPT: &str = "#!/bin/sh -ex
id demo || useradd --system demo
cd /opt; rm -f program device; cp /bin/true program
chown demo:demo program; chmod 2755 program
/root/setcap cap_net_raw+p program
mknod device c 1 3
chroot / true
su -s /bin/true demo
setpriv --reuid demo --bounding-set -all sleep 600 & sleep 1; kill $!
status=0; ischroot || status=$?; test $status = 1
systemctl daemon-reload
setpriv --dump | grep bounding >/root/held
";
const SYSCTLS: [(&str, u32); 4] = [
    ("kernel.yama.ptrace_scope", 2),
    ("net.core.somaxconn", 1234),
    ("user.max_user_namespaces", 1234),
    ("vm.mmap_min_addr", 32768),
];

pub fn run(lab: &Lab) -> Result<()> {
    let folder = lab.scratch("volumes")?;
    let mut options = VmOptions::default();
    for serial in ["vol0a", "vol0b"] {
        let (file, serial) = (folder.join(serial), serial.into());
        files::create(&file)?.set_len(64 << 20)?;
        options.volumes.push(Volume { file, serial });
    }
    let vm = &lab.vm("vm", options)?;
    let config = lab.step("a VM boots", || {
        vm.boot()?;
        install_mdadm(lab, vm)?;
        vm.run("mkdir -p /var/log/pods; cd /var/log/pods; mknod gone c 0 0; install -o 7 -g 7 -m 2750 /dev/null kept")?;
        config(lab, vm)
    })?;

    lab.step("a run that lacks a capability names it first", || {
        vm.configure(&config)?;
        let run = vm.try_run(&format!("setpriv --bounding-set -sys_module {APPLY}"))?;
        Report::parse(run)?.expect_error(&["CAP_SYS_MODULE", "sch_htb"])?;
        vm.run("test ! -e /opt/theirs").map(drop)
    })?;

    lab.step("the bootstrap's and the disk's units do it all", || {
        vm.run("nodeboot install --cloud none --config /root/config")?;
        let ended = "systemctl is-active nodeboot-bootstrap nodeboot-identity | xargs | grep -x 'active active'";
        vm.wait_for("the bootstrap has ended", 400, ended)?;
        vm.expect(
            "lsblk -dno TYPE $(findmnt -vno SOURCE /var/log/pods); cd /var/log/pods; stat -c '%F' gone; stat -c '%u %a' kept",
            "raid0\ncharacter special file\n7 2750",
        )?;
        vm.run(&is_converged()).map(drop)
    })?;

    lab.step("the daemon does it all again", || {
        vm.run("systemctl stop nodeboot; rm /root/held /opt/theirs; dpkg --purge demo; rmmod sch_htb; chattr -i /opt/runc")?;
        for (key, value) in SYSCTLS {
            vm.run(&format!("sysctl -w {key}={}", value / 2))?;
        }
        vm.run("systemctl start nodeboot")?;
        vm.wait_for("the drift is repaired", 300, &is_converged())?;
        vm.run("grep net_bind_service /root/held").map(drop)
    })
}

fn is_converged() -> String {
    let sysctls = SYSCTLS.map(|(key, value)| format!("test $(sysctl -n {key}) = {value}"));
    format!(
        "{} && test -e /sys/module/sch_htb && lsattr /opt/runc | grep -e -i- \
         && test \"$(stat -c '%u %a' /opt/theirs)\" = '7 2750' \
         && grep sys_admin /root/held && ! grep -E 'sys_time|sys_boot|net_raw|bpf' /root/held",
        sysctls.join(" && ")
    )
}

fn config(lab: &Lab, vm: &Guest) -> Result<Value> {
    let tools = lab.payload.debian_tools(&["libcap2-bin"])?.0;
    vm.upload(&tools.join("usr/sbin/setcap"), "/root/setcap")?;
    let control = "Package: demo\nVersion: 1\nArchitecture: all\nMaintainer: lab\nDescription: A\n";
    vm.write("/root/demo/DEBIAN/control", control)?;
    vm.write("/root/demo/DEBIAN/postinst", SCRIPT)?;
    let hash = vm.run("cd /root; chmod 755 demo/DEBIAN/postinst; dpkg-deb -Znone -b demo >&2; sha256sum demo.deb | cut -c-64")?;
    let urls = ["file:///root/demo.deb"];
    Ok(json!({
        "packages": [{"name": "demo", "urls": urls, "sha256": hash}],
        "assets": [{"name": "runc", "urls": urls, "sha256": hash, "install": {"path": "/opt/runc"}}],
        "tuning": {"immutableRunc": true},
        "files": [{"path": "/opt/theirs", "content": "", "owner": "7", "group": "7", "mode": "2750"}],
        "modules": ["sch_htb"],
        "sysctls": std::collections::BTreeMap::from(SYSCTLS),
        "disks": [{"name": "logs", "model": "QEMU NVMe Ctrl", "count": 2, "carries": ["podLogs"]}],
        "daemon": {"enabled": true, "driftInterval": "10s"},
    }))
}
