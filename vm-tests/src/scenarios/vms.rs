//! What the VM tier adds to containers is real.

use anyhow::Result;

use crate::files;
use crate::guest::vm::{VmOptions, Volume};
use crate::lab::Lab;

pub fn run(lab: &Lab) -> Result<()> {
    let volume = Volume {
        file: lab.scratch("volumes")?.join("data"),
        serial: "vol0123".into(),
    };
    files::create(&volume.file)?.set_len(64 << 20)?;
    let user_data = b"#!/bin/sh\necho hello >/root/from-user-data\n".to_vec();
    let vm = lab.vm(
        "vm",
        VmOptions {
            user_data: Some(user_data),
            volumes: vec![volume],
            ..VmOptions::default()
        },
    )?;

    lab.step("a VM boots, and cloud-init runs its user data", || {
        vm.boot()?;
        vm.wait_for(
            "cloud-init has finished",
            400,
            "test -e /var/lib/cloud/instance/boot-finished",
        )?;
        vm.expect("cat /root/from-user-data; hostname", "hello\nvm")
    })?;

    lab.step(
        "it has cgroup v2 only, and the volume as an NVMe disk",
        || {
            vm.expect(
                "stat -fc %T /sys/fs/cgroup; lsblk -dno SERIAL /dev/nvme0n1",
                "cgroup2fs\nvol0123",
            )
        },
    )?;

    lab.step(
        "a power cut keeps a synced file and loses an unsynced one, at a new address",
        || {
            vm.run("echo kept >/root/synced; sync; echo lost >/root/unsynced")?;
            vm.readdress()?;
            vm.boot()?;
            vm.run("test -s /root/synced; test ! -s /root/unsynced")
                .map(drop)
        },
    )
}
