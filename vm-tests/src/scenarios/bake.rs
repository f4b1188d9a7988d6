//! `bake` on a running machine, as under Packer.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::agent::config_file;
use crate::delivery::{checkout, locked_config, user_data, wait_until_applied};
use crate::guest::Guest;
use crate::kubeadm::{ControlPlane, Trust};
use crate::lab::Lab;
use crate::payload::{Containerd, Image};

pub fn run(lab: &Lab) -> Result<()> {
    let control = lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let guest = lab.boot("builder")?;
    let config = control.worker_config(lab, &guest, Containerd::V2, Trust::PinnedHash)?;
    let config = locked_config(lab, "config", &config)?;
    let builders_id = guest.read("/etc/machine-id")?;

    lab.step("an image that its archive lacks fails the bake", || {
        let mut wrong = lab.payload.images(&[Image::Busybox])?;
        wrong[0]["name"] = json!("lab.test/busybox:2");
        guest.upload(&config, "/run/wrong")?;
        guest.write(
            "/run/wrong/zz.yaml",
            config_file(&json!({"images": wrong}))?,
        )?;
        let ran = guest.try_run("nodeboot bake --yes --cloud none --config /run/wrong")?;
        let is_named = ran.stderr.contains("busybox:2: its archive has no image");
        ensure!(ran.code == Some(1) && is_named, "{ran:?}");
        guest.run("test -s /etc/machine-id; rm -r /var/lib/containerd/*")
    })?;
    lab.step(
        "bake installs the programs and images, and seals the machine",
        || {
            guest.upload(&config, "/run/config")?;
            guest.write("/root/.ssh/authorized_keys", "the builder's")?;
            guest.upload(&checkout("images/bake"), "/root/bake")?;
            // A container has no cloud-init to wait for.
            guest.run("ln -s true /usr/bin/cloud-init; /root/bake nodeboot /run/config")?;
            guest.run("kubelet --version; test ! -e /etc/kubernetes; ! pgrep containerd")?;
            expect_that_a_disk_may_hide_the_images(&guest)?;
            // The first boot has no archive to load an image from.
            for image in [Image::Pause, Image::Busybox] {
                let hash = lab.payload.image(image)?.sha256;
                guest.run(&format!("echo damaged >/var/cache/nodeboot/sha256/{hash}"))?;
            }
            guest.expect("cat /etc/machine-id; ls /root/.ssh", "")
        },
    )?;
    lab.step(
        "it boots with a new ID, and turns Ready with no download",
        || {
            // On an instance, cloud-init gives the name.
            guest.write("/etc/hostname", guest.name())?;
            guest.reboot()?;
            ensure!(
                guest.read("/etc/machine-id")? != builders_id,
                "it has the builder's ID"
            );
            let script = user_data(
                lab,
                &["--format=shell", "--config", &config.to_string_lossy()],
            )?;
            guest.write("/root/user-data", script)?;
            lab.mirror.take_requests();
            guest.run("sh /root/user-data")?;
            wait_until_applied(&guest)?;
            control.kubectl.wait_until_ready(&guest)?;
            let requests = lab.mirror.take_requests();
            ensure!(requests.is_empty(), "it asked for {requests:?}");
            Ok(())
        },
    )?;
    lab.step("a pod runs from the images that bake loaded", || {
        control.kubectl.run_pod("baked", &guest, "echo hello")?;
        let pinned = "ctr -n k8s.io images list -q 'labels.\"io.cri-containerd.pinned\"==pinned'";
        let pinned = guest.run(pinned)?;
        ensure!(pinned.contains(&Image::Pause.name()), "pinned are {pinned}");
        Ok(())
    })
}

fn expect_that_a_disk_may_hide_the_images(guest: &Guest) -> Result<()> {
    let disk = json!({"name": "a", "device": "/dev/sdz", "path": "/var/lib/containerd"});
    guest.write("/run/disk.yaml", config_file(&json!({"disks": [disk]}))?)?;
    // In a copy, since the guest's own directory is a mount point.
    let plan = "mkdir -p /run/tree/{etc,var/lib}; cp -L /etc/os-release /run/tree/etc
        cp -a /var/lib/containerd /run/tree/var/lib
        nodeboot plan --cloud none --root /run/tree --config /run/disk.yaml";
    guest.run(plan).map(drop)
}
