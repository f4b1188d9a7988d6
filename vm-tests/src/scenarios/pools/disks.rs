//! RAID 0 over two NVMe disks under containerd and kubelet, and a volume that has data.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{lone_node, reboot, run_static_pod, settle, verify_units, wait_for_static_pod};
use crate::files;
use crate::guest::Guest;
use crate::guest::vm::{VmOptions, Volume};
use crate::lab::Lab;
use crate::payload::{Containerd, Image};
use crate::scenarios::stand_ins;

const DISK_BYTES: u64 = 512 << 20;
const ON_ARRAY: &str = "for dir in /var/lib/containerd /var/lib/kubelet /var/log/pods; do
    lsblk -dno TYPE $(findmnt -vno SOURCE $dir); done | xargs";

pub fn run(lab: &Lab) -> Result<()> {
    let dir = lab.scratch("volumes")?;
    let volumes = ["vol0a", "vol0b"].map(|serial| Volume {
        file: dir.join(serial),
        serial: serial.into(),
    });
    let blank = |volume: &Volume| anyhow::Ok(files::create(&volume.file)?.set_len(DISK_BYTES)?);
    volumes.iter().try_for_each(blank)?;
    let options = VmOptions {
        volumes: volumes.to_vec(),
        // With two, QEMU 7.2 can fail an assertion while the firmware maps the disks at a reboot.
        has_one_processor: true,
        ..VmOptions::default()
    };
    let vm = &lab.vm("vm", options)?;
    let array = json!({"name": "scratch", "model": "QEMU NVMe Ctrl", "count": 2, "carries": ["containerd", "kubelet", "podLogs"]});
    let disk_of = |serial| format!("$(lsblk -dnpo NAME,SERIAL | grep {serial} | cut -d' ' -f1)");
    let (a, b) = (disk_of("vol0a"), disk_of("vol0b"));

    lab.step("a VM boots with two NVMe disks, one of which has data", || {
        vm.boot()?;
        install_mdadm(lab, vm)?;
        vm.run(&format!("mkdir /root/data; echo precious >/root/data/file; mkfs.ext4 -qd /root/data {b}; sync")).map(drop)
    })?;

    lab.step("no array is made, and neither disk is written", || {
        let hashes = || {
            anyhow::Ok([
                files::sha256(&volumes[0].file)?,
                files::sha256(&volumes[1].file)?,
            ])
        };
        let before = hashes()?;
        vm.try_apply(&json!({"disks": [array]}))?
            .expect_error(&["nodeboot-disk-scratch", "holds data"])?;
        vm.run("sync")?;
        ensure!(hashes()? == before, "a disk has changed");
        Ok(())
    })?;

    lab.step(
        "by their IDs, that disk is mounted with its data and the other is formatted",
        || {
            let data = json!({"name": "data", "volume": "vol-0b", "options": ["noatime"]});
            let blank =
                json!({"name": "blank", "device": "/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_vol0a"});
            let absent = json!({"name": "absent", "local": true, "optional": true});
            let file = json!({"path": "/mnt/data/ours", "content": "ours\n"});
            vm.apply(&json!({"disks": [data, blank, absent], "files": [file]}))?;
            vm.expect(
                "cat /mnt/data/{file,ours}; findmnt -no OPTIONS /mnt/data",
                "precious\nours\nrw,noatime",
            )?;
            vm.expect(
                "ls /mnt; findmnt -no FSTYPE /mnt/blank",
                "blank\ndata\next4",
            )?;
            // As the manual says to give a disk up.
            vm.apply(&json!({"files": []}))?;
            vm.run(&format!(
            "systemctl disable --now nodeboot-disk-{{data,blank}}; umount /mnt/*; wipefs -a {a} {b}"
        ))
        .map(drop)
        },
    )?;

    let mut config = lone_node(lab, vm, Containerd::V2)?;
    config["disks"] = json!([array]);
    lab.step("once both are blank, an array carries containerd and kubelet", || {
        vm.run("mkdir -p /var/lib/containerd; echo baked >/var/lib/containerd/baked")?;
        vm.apply(&config)?;
        vm.expect(ON_ARRAY, "raid0 raid0 raid0")?;
        run_static_pod(vm, "hello", &Image::Busybox.name())?;
        vm.run("test -s /mnt/scratch/containerd/baked; ls /mnt/scratch/containerd/*.overlayfs/snapshots/*/fs")?;
        vm.run("cp /var/lib/kubelet/pki/kubelet.key /root/key; echo kept >/var/lib/containerd/mark")?;
        verify_units(vm)
    })?;

    lab.mirror.take_down()?;
    lab.step(
        "a reboot keeps its data, without nodeboot's help or a mirror",
        || {
            reboot(vm)?;
            vm.expect(ON_ARRAY, "raid0 raid0 raid0")?;
            vm.expect("cat /var/lib/containerd/mark", "kept")?;
            wait_for_static_pod(vm, "hello")?;
            vm.apply(&config)?.expect_no_change()
        },
    )?;

    lab.step(
        "disks that come back blank are rebuilt before containerd starts",
        || {
            vm.shut_down()?;
            volumes.iter().try_for_each(blank)?;
            vm.boot()?;
            settle(vm)?;
            vm.expect(ON_ARRAY, "raid0 raid0 raid0")?;
            vm.run("test ! -e /var/lib/containerd/mark; systemctl is-active containerd kubelet")?;
            // Nothing of containerd's reached the root disk, and kubelet's key never left it.
            vm.expect(
                "mount --bind / /media; ls /media/var/lib/containerd; umount /media",
                "baked",
            )?;
            vm.run("cmp /var/lib/kubelet/pki/kubelet.key /root/key")?;
            vm.apply(&config)?;
            wait_for_static_pod(vm, "hello")
        },
    )?;

    lab.step(
        "with one disk blank, the other is left alone and containerd does not start",
        || {
            vm.shut_down()?;
            blank(&volumes[0])?;
            let before = files::sha256(&volumes[1].file)?;
            vm.boot()?;
            settle(vm)?;
            vm.run("journalctl -b -u nodeboot-disk-scratch | grep 'not whole'; sync")?;
            vm.expect(
                "systemctl is-active containerd kubelet | xargs || true",
                "inactive inactive",
            )?;
            ensure!(
                files::sha256(&volumes[1].file)? == before,
                "the disk has changed"
            );
            Ok(())
        },
    )
}

/// The guest reaches no repository, so it gets Debian's program and udev rules in a package of ours.
pub(super) fn install_mdadm(lab: &Lab, vm: &Guest) -> Result<()> {
    let paths = [
        "usr/sbin/mdadm",
        "usr/lib/udev/rules.d/63-md-raid-arrays.rules",
        "usr/lib/udev/rules.d/64-md-raid-assembly.rules",
    ];
    stand_ins::install_repacked(lab, vm, "mdadm", &paths)?;
    vm.run("udevadm control --reload").map(drop)
}
