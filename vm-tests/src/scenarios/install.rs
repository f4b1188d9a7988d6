//! The life of a node that user data set up, in a container: bad mirrors, reboots and a copied disk.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::agent::{config_file, lock_file};
use crate::delivery::{BINARY_PATH, user_data, wait_until_applied};
use crate::files;
use crate::guest::Guest;
use crate::kubeadm::{ControlPlane, Trust};
use crate::lab::Lab;
use crate::payload::Containerd;
use crate::wait::wait_for;

/// A container has no DMI, so the unit that reads it is shown this.
const FIRMWARE: &str =
    "[Service]\nTemporaryFileSystem=/sys/class\nBindReadOnlyPaths=/root/dmi:/sys/class/dmi/id\n";
const CERTIFICATE: &str = "sha256sum </var/lib/kubelet/pki/kubelet-client-current.pem";
const MOTD: &str = "it's $(not) `run`";

pub fn run(lab: &Lab) -> Result<()> {
    let control = lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let guest = lab.boot("worker")?;
    guest.run("rm /usr/local/bin/nodeboot")?;
    guest.write(
        "/etc/systemd/system/nodeboot-identity.service.d/dmi.conf",
        FIRMWARE,
    )?;
    guest.write("/root/dmi/product_uuid", "first")?;
    let mut config = control.worker_config(lab, &guest, Containerd::V1, Trust::PinnedHash)?;
    config["files"] = serde_json::json!([{"path": "/etc/motd", "content": MOTD}]);

    lab.step("user data outlasts a false mirror and a late one", || {
        prepare_user_data(lab, &guest, &config)?;
        lab.mirror.withdraw(BINARY_PATH)?;
        guest.run("systemd-run --unit user-data --remain-after-exit sh /root/user-data")?;
        wait_for("the script has tried both mirrors", 60, || {
            ensure!(lab.mirror.requests().iter().any(|r| r.path == BINARY_PATH));
            Ok(())
        })?;
        guest.run("test ! -e /usr/local/bin/nodeboot; test ! -e /root/ran-unverified")?;
        lab.mirror
            .publish(BINARY_PATH, std::fs::read(&lab.binary)?)?;
        wait_until_applied(&guest)?;
        guest.expect("cat /etc/motd", MOTD)?;
        control.kubectl.wait_until_ready(&guest)
    })?;
    let certificate = guest.run(CERTIFICATE)?;

    lab.step("the units are valid, and only private files have the token", || {
        guest.expect("systemd-analyze verify --man=no nodeboot-{bootstrap,identity}.service 2>&1", "")?;
        guest.write("/dev/shm/token", config["cluster"]["token"].as_str().unwrap_or_default())?;
        let modes = "grep -rlFf /dev/shm/token /etc /tmp /var/lib/nodeboot | xargs stat -c %a | sort -u";
        guest.expect(modes, "600")?;
        guest.expect("journalctl | grep -cFf /dev/shm/token || true", "0")
    })?;

    lab.step(
        "with store and mirrors down it reboots to Ready, and does not join again",
        || {
            lab.mirror.take_down()?;
            guest.reboot()?;
            control.kubectl.wait_until_ready(&guest)?;
            wait_until_applied(&guest)?;
            // With neither a history nor a running daemon, the boot waits for the store.
            guest.run("systemctl disable --now nodeboot; rm -r /var/lib/nodeboot/generations")?;
            guest.reboot()?;
            control.kubectl.wait_until_ready(&guest)?;
            guest.run("systemctl is-active multi-user.target")?;
            guest.expect(
                "systemctl is-active nodeboot-bootstrap || true",
                "activating",
            )?;
            guest.expect(CERTIFICATE, &certificate)?;
            lab.mirror.bring_up()?;
            wait_until_applied(&guest)?;
            ensure!(
                guest.starts("kubelet.service")? == 1,
                "kubelet was restarted"
            );
            Ok(())
        },
    )?;

    lab.step(
        "on another machine, the disk does not pass for the node",
        || {
            guest.write("/root/dmi/product_uuid", "second")?;
            guest.reboot()?;
            guest.wait_for(
                "the boot has ended",
                120,
                "systemctl is-active multi-user.target",
            )?;
            guest.run("systemctl is-active nodeboot-identity; test ! -e /var/lib/kubelet/pki")?;
            let running = "systemctl is-active kubelet nodeboot-bootstrap || true";
            guest.expect(running, "inactive\ninactive")?;
            guest.expect("journalctl -qb _SYSTEMD_UNIT=kubelet.service", "")
        },
    )?;

    lab.step(
        "new user data makes it a new node, with no download",
        || {
            config["node"]["name"] = "copy".into();
            prepare_user_data(lab, &guest, &config)?;
            lab.mirror.take_requests();
            guest.run("sh /root/user-data")?;
            wait_until_applied(&guest)?;
            wait_for("the copy is Ready", 180, || {
                control
                    .kubectl
                    .run("wait --for=condition=Ready --timeout=5s node/copy")
            })?;
            ensure!(
                guest.run(CERTIFICATE)? != certificate,
                "it has the old certificate"
            );
            let requests = lab.mirror.take_requests();
            ensure!(
                requests.iter().all(|r| r.path == "/lock.yaml"),
                "it asked for {requests:?}"
            );
            Ok(())
        },
    )
}

/// The config is embedded, and its lock file is referenced.
fn prepare_user_data(lab: &Lab, guest: &Guest, config: &Value) -> Result<()> {
    let embedded = lab.scratch("config")?.join("node.yaml");
    files::write(&embedded, config_file(config)?)?;
    let lock = lab
        .mirror
        .publish("/lock.yaml", lock_file(lab.nodeboot(), config)?)?;
    let lock = format!(
        "{lock}#sha256={}",
        files::sha256(lab.mirror.published("/lock.yaml"))?
    );
    let false_mirror = lab
        .mirror
        .publish("/false", "#!/bin/sh\ntouch /root/ran-unverified\n")?;
    let embedded = embedded.to_string_lossy();
    let arguments = [
        "--format=shell",
        "--config",
        &embedded,
        "--config",
        &lock,
        "--binary-url",
        &false_mirror,
    ];
    guest.write("/root/user-data", user_data(lab, &arguments)?)
}
