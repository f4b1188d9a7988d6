//! etcd's data outlives its machine. moto tracks the attachments, and QEMU provides the disks.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::cluster::ETCDCTL;
use crate::emulators::aws::{ZONE, element};
use crate::emulators::aws_cluster::{AwsCluster, CONTROL_PLANE_ROLE, tagged};
use crate::files;
use crate::guest::Guest;
use crate::guest::vm::{VmOptions, Volume};
use crate::lab::Lab;

fn create_volume(lab: &Lab, cluster: &AwsCluster, owner: &str) -> Result<(String, Volume)> {
    let tags = tagged("volume", &[("etcd-of", owner), ("nodeboot-member", "a")]);
    let created = cluster.aws.query(
        "ec2",
        "CreateVolume",
        &format!("Size=1&AvailabilityZone={ZONE}&{tags}"),
    )?;
    let id = element(&created, "volumeId")?;
    let volume = Volume {
        file: lab.scratch("volumes")?.join(&id),
        serial: id.replace('-', ""),
    };
    files::create(&volume.file)?.set_len(1 << 30)?;
    Ok((id, volume))
}

fn expect_the_key(vm: &Guest) -> Result<()> {
    let value = vm.wait_for(
        "etcd answers",
        300,
        &format!("{ETCDCTL} get key --print-value-only"),
    )?;
    ensure!(value == "kept", "the key holds {value:?}");
    Ok(())
}

pub fn run(lab: &Lab) -> Result<()> {
    let cluster = AwsCluster::init(lab)?;
    let (id, ours) = create_volume(lab, &cluster, "lab")?;
    let (_, foreign) = create_volume(lab, &cluster, "another")?;
    let mut config = cluster.config("a", &[])?;
    config["controlPlane"]["member"] = json!(null);
    config["etcd"]["volume"] = json!({"tags": {"etcd-of": "lab"}});
    config["etcd"]["timeout"] = json!("10s");
    // Emulation is slow, and etcd needs neither of these.
    config["kubelet"] = json!({"binary": "/usr/bin/true"});
    config["containerd"] = json!({"binary": "/usr/bin/true"});
    config["versions"]["cni"] = json!("none");
    config["network"] = json!({});
    config["units"] = json!(
        ["kubelet.service", "containerd.service"]
            .map(|name| json!({"name": name, "enabled": false}))
    );
    cluster.publish("member", &config)?;

    let launch = |name: &str, volumes: [&Volume; 2]| {
        let options = VmOptions {
            volumes: volumes.map(Volume::clone).into(),
            ..VmOptions::default()
        };
        let vm = lab.vm(name, options)?;
        vm.boot()?;
        let instance = cluster.launch(&vm, CONTROL_PLANE_ROLE)?;
        anyhow::Ok((vm, instance))
    };
    let expect_attached_to = |instance: &str| {
        let described = cluster
            .aws
            .query("ec2", "DescribeVolumes", &format!("VolumeId.1={id}"))?;
        ensure!(
            element(&described, "instanceId")? == instance,
            "{described}"
        );
        Ok(())
    };
    let device = format!("$(readlink -e /dev/disk/by-id/nvme-*_{})", ours.serial);

    let (first, instance) = lab.step("a control-plane node boots", || {
        launch("first", [&ours, &foreign])
    })?;
    lab.step(
        "it claims its volume, and does not format it while it holds data",
        || {
            first.run(&format!("udevadm settle; mkswap {device}"))?;
            let refusal =
                first.try_run("nodeboot apply --cloud aws --config s3://configs/member")?;
            ensure!(
                refusal.code == Some(1) && refusal.stderr.contains("it holds data"),
                "{refusal:?}"
            );
            first.expect(
                &format!("blkid --probe --output value --match-tag TYPE {device}"),
                "swap",
            )?;
            expect_attached_to(&instance)
        },
    )?;
    lab.step(
        "once the volume is blank, it formats it and bootstraps etcd there",
        || {
            first.run(&format!("wipefs --all {device}"))?;
            AwsCluster::apply(&first, "member", "9m")?.done()?;
            first.wait_for("etcd takes a key", 300, &format!("{ETCDCTL} put key kept"))
        },
    )?;

    let (second, instance) = lab.step(
        "it is destroyed, and a new VM boots with the disks in another order",
        || {
            first.cut_power()?;
            cluster.aws.query(
                "ec2",
                "TerminateInstances",
                &format!("InstanceId.1={instance}"),
            )?;
            launch("second", [&foreign, &ours])
        },
    )?;
    lab.step(
        "that waits for the volume, which attaches late, and has the data",
        || {
            second.run(&format!(
                "udevadm settle; echo 1 >/sys/block/$(basename {device})/device/device/remove"
            ))?;
            let apply = "nodeboot apply --cloud aws --config s3://configs/member";
            second.run(&format!(
                "systemd-run --quiet --unit apply --remain-after-exit {apply}"
            ))?;
            let waiting = format!(
                "journalctl --unit apply | grep 'waiting for the disk {}'",
                ours.serial
            );
            second.wait_for("it says what it waits for", 120, &waiting)?;
            second.run("echo 1 >/sys/bus/pci/rescan")?;
            second.outcome_of("apply", 540)?.success("apply")?;
            expect_attached_to(&instance)?;
            expect_the_key(&second)?;
            AwsCluster::apply(&second, "member", "5m")?
                .done()?
                .expect_no_change()
        },
    )?;

    lab.step(
        "a reboot needs no cloud, and the other cluster's volume is still blank",
        || {
            second.run(
                "sed --in-place --regexp-extended 's/:[0-9]+$/:9/' /etc/nodeboot/environment",
            )?;
            second.reboot()?;
            expect_the_key(&second)?;
            second.expect(
                &format!(
                    "lsblk --nodeps --noheadings --raw --output SERIAL,FSTYPE | grep {} | xargs",
                    foreign.serial
                ),
                &foreign.serial,
            )
        },
    )
}
