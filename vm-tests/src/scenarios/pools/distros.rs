//! Debian guests that pass for other distributions: one with real dnf, one with a read-only `/usr`.

use anyhow::{Result, ensure};
use serde_json::json;

use super::reboot;
use crate::agent::CONFIG_DIR;
use crate::files;
use crate::guest::Guest;
use crate::kubeadm::{ControlPlane, Trust};
use crate::lab::Lab;
use crate::payload::Containerd;
use crate::process::Outcome;
use crate::scenarios::stand_ins::{BEHIND_PROXY, expect_packages_by_proxy};

const DEAD: &str = "/etc/yum.repos.d/dead.repo";
const READ_ONLY_USR: &str = "[Unit]
DefaultDependencies=no
Before=sysinit.target
[Service]
Type=oneshot
ExecStart=/bin/mount --bind -o ro /usr /usr
[Install]
WantedBy=sysinit.target
";

pub fn run(lab: &Lab) -> Result<()> {
    with_dnf(lab)?;
    with_read_only_usr(lab)
}

fn pose_as(guest: &Guest, os_release: &str) -> Result<()> {
    guest.run("rm /etc/os-release /usr/bin/apt* /usr/bin/dpkg*; rm -r /var/lib/dpkg")?;
    guest.write("/etc/os-release", os_release)
}

fn with_dnf(lab: &Lab) -> Result<()> {
    let guest = &lab.boot("rocky")?;
    let version = |name| format!("rpm --query --queryformat '%{{VERSION}} ' {name}");

    lab.step("a guest gets dnf, a repository and a dead one", || {
        let tools = lab.payload.debian_tools(&["dnf", "rpm", "createrepo-c"])?;
        guest.upload(&tools.0, "/opt/tools")?;
        guest.run("cp -a --update=none /opt/tools/{usr,etc} /; ldconfig")?;
        pose_as(
            guest,
            "ID=rocky\nID_LIKE=\"rhel centos fedora\"\nVERSION_ID=9.5\n",
        )?;
        // Debian's rpm would keep its database in the home directory.
        guest.write("/etc/rpm/macros", "%_dbpath /var/lib/rpm\n")?;
        guest.write("/etc/dnf/vars/releasever", "9")?;
        guest.run("rpm --initdb")?;
        build(guest, "library", 1, "")?;
        build(guest, "tool", 1, "Requires: library")?;
        build(guest, "tool", 2, "Requires: library")?;
        publish(lab, guest)
    })?;

    let repository = |name| {
        let url = lab.mirror.url(&format!("/{name}"));
        format!("[{name}]\nbaseurl={url}\ngpgcheck=0\nskip_if_unavailable=False\n")
    };
    guest.write(DEAD, repository("dead"))?;
    let mut config =
        json!({"files": [{"path": "/etc/yum.repos.d/lab.repo", "content": repository("rpm")}]});
    let mut with = |packages| {
        config["packages"] = packages;
        config.clone()
    };

    lab.step(
        "dnf installs a pinned version with what it needs, and then another",
        || {
            guest.apply(&with(json!(["tool=2"])))?;
            guest.expect(&version("tool library"), "2 1")?;
            guest.apply(&with(json!(["tool=1"])))?;
            guest.expect(&version("tool"), "1")
        },
    )?;

    lab.step("with everything installed, no repository is asked", || {
        lab.mirror.take_requests();
        guest
            .apply(&with(json!(["tool=1", "library"])))?
            .expect_no_change()?;
        let requests = lab.mirror.take_requests();
        ensure!(requests.is_empty(), "it asked for {requests:?}");
        Ok(())
    })?;

    lab.step(
        "a stale index is refreshed, and an unknown package is named",
        || {
            build(guest, "newer", 1, "")?;
            publish(lab, guest)?;
            guest.apply(&with(json!(["newer"])))?;
            guest.run(&format!("rm {DEAD}"))?;
            guest
                .try_apply_for(&with(json!(["absent"])), 60)?
                .expect_error(&["No match", "absent"])
        },
    )?;

    lab.step("an rpm that hangs does not outlast the timeout", || {
        let rpm = "/usr/local/bin/rpm";
        guest.write(rpm, "#!/bin/sh\nexec sleep 60\n")?;
        guest.run(&format!("chmod +x {rpm}"))?;
        let outcome = guest.try_apply_for(&with(json!(["tool=1"])), 2)?;
        guest.run(&format!("rm {rpm}"))?;
        outcome.expect_error(&["package:tool", "timed out waiting for rpm"])
    })?;

    lab.step("an .rpm file is installed only by its right hash", || {
        build(guest, "loose", 3, "Requires: library")?;
        let path = "/loose.rpm";
        let url = lab
            .mirror
            .publish(path, bytes(guest, "/root/rpm/noarch/loose-3-1.noarch.rpm")?)?;
        let mut file = |sha256| with(json!([{"name": "loose", "urls": [url], "sha256": sha256}]));
        guest
            .try_apply(&file("0".repeat(64)))?
            .expect_error(&["package:loose"])?;
        guest.expect("rpm --query --all loose", "")?;
        let config = file(files::sha256(lab.mirror.published(path))?);
        guest.apply(&config)?;
        guest.expect(&version("loose"), "3")?;
        guest.apply(&config)?.expect_no_change()
    })?;

    lab.step(
        "automatic updates that the image has on end up off, also after a reboot",
        || {
            let units = "/usr/lib/systemd/system/dnf-automatic";
            guest.write(
                &format!("{units}.service"),
                "[Service]\nExecStart=/bin/true\n",
            )?;
            let timer = "[Timer]\nOnCalendar=daily\n[Install]\nWantedBy=timers.target\n";
            guest.write(&format!("{units}.timer"), timer)?;
            guest.run("systemctl enable --now dnf-automatic.timer")?;
            let state = "systemctl is-active dnf-automatic.timer || true";
            guest.expect(state, "active")?;
            guest.apply(&json!({"updates": {"automatic": false}}))?;
            guest.expect(state, "inactive")?;
            reboot(guest)?;
            guest.expect(state, "inactive")
        },
    )?;
    lab.step(
        "a new kernel needs a reboot until there has been one, and other packages none",
        || {
            guest.configure(&json!({"daemon": {"enabled": true}}))?;
            let plan = format!("nodeboot plan --cloud none --config {CONFIG_DIR}");
            let needs =
                format!("{plan} >/root/plan; grep -c 'needs the reboot' /root/plan || true");
            build(guest, "kernel-core", 1, "Provides: kernel")?;
            // rpm records whole seconds, and the boot may be less than one ago.
            guest.run("sleep 1; rpm --reinstall /root/rpm/noarch/library-*")?;
            guest.expect(&needs, "0")?;
            guest.run("rpm --install /root/rpm/noarch/kernel-core-*")?;
            guest.expect(&needs, "1")?;
            reboot(guest)?;
            guest.expect(&needs, "0")
        },
    )?;
    lab.step("dnf uses the proxy that only the config names", || {
        guest.write(DEAD, format!("[far]\nbaseurl={BEHIND_PROXY}\ngpgcheck=0\n"))?;
        expect_packages_by_proxy(guest)
    })?;
    guest.cut_power()
}

fn build(guest: &Guest, name: &str, version: u32, more: &str) -> Result<()> {
    let head = format!("Name: {name}\nVersion: {version}\nRelease: 1\nBuildArch: noarch\n{more}");
    let spec = format!("{head}\nSummary: empty\nLicense: none\n%description\n%files\n");
    guest.write("/root/package.spec", spec)?;
    (guest.run("rpmbuild -bb --nodeps --define '_rpmdir /root/rpm' /root/package.spec")).map(drop)
}

fn bytes(guest: &Guest, path: &str) -> Result<Vec<u8>> {
    let output = guest.command(&format!("cat {path}"))?.output()?;
    let bytes = output.stdout.clone();
    Outcome::from(output).success("cat").map(|_| bytes)
}

/// Serves what has been built as a repository.
fn publish(lab: &Lab, guest: &Guest) -> Result<()> {
    for path in guest
        .run("cd /root; createrepo_c rpm >&2; find rpm -type f")?
        .lines()
    {
        lab.mirror
            .publish(&format!("/{path}"), bytes(guest, &format!("/root/{path}"))?)?;
    }
    Ok(())
}

fn with_read_only_usr(lab: &Lab) -> Result<()> {
    let guest = &lab.boot("flatcar")?;
    lab.step(
        "a guest loses its package manager, and its /usr turns read-only",
        || {
            pose_as(guest, "ID=flatcar\nID_LIKE=coreos\n")?;
            // Like Flatcar's own, of another release. It must not be the one that runs.
            guest.run("ln -s false /usr/bin/containerd-shim-runc-v2")?;
            guest.write("/etc/systemd/system/read-only-usr.service", READ_ONLY_USR)?;
            guest.run("systemctl enable --now read-only-usr")?;
            guest.expect("test -w /usr/local/bin || echo read-only", "read-only")
        },
    )?;

    let control = lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let mut config = control.worker_config(lab, guest, Containerd::V2, Trust::PinnedHash)?;
    config["updates"] = json!({"automatic": false});
    config["os"] = json!({"journalMiB": 64});
    config["users"] = json!([{"name": "ops", "uid": 2000}]);

    lab.step("with the usual lock it turns Ready, and runs a pod", || {
        guest.lock(&config)?;
        guest.apply(&config)?;
        control.kubectl.wait_until_ready(guest)?;
        control.kubectl.run_pod("hello", guest, "echo hello")?;
        guest.expect("id -u ops; ls /opt/bin/kubelet", "2000\n/opt/bin/kubelet")?;
        guest
            .run("journalctl --sync; journalctl | grep 'max 64'")
            .map(drop)
    })?;

    lab.step("it is Ready again after a reboot with no mirror", || {
        lab.mirror.take_down()?;
        reboot(guest)?;
        guest.expect("test -w /usr/local/bin || echo read-only", "read-only")?;
        control.kubectl.wait_until_ready(guest)?;
        guest.apply(&config)?.expect_no_change()
    })
}
