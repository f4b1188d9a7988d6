//! nodeboot in nodeup's place, on guests that get what a kOps instance gets.

pub mod control_plane;
pub mod worker;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::agent::{LockedAsset, lock_file};
use crate::emulators::Variables;
use crate::files;
use crate::guest::Guest;
use crate::lab::Lab;
use crate::payload::{Containerd, Image, KUBERNETES};
use crate::process::quote;
use crate::wait::wait_for;

const CLUSTER: &str = "kops.lab.test";
const UNIT: &str = "kops-configuration.service";
pub const BOOT_CONFIG: &str = "/opt/kops/conf/kube_env.yaml";

/// Gives a blank guest logrotate, since it has no repository to get that from.
fn prepare(lab: &Lab, guest: &Guest) -> Result<()> {
    let paths = [
        "usr/sbin/logrotate",
        "usr/lib/x86_64-linux-gnu/libpopt.so.0",
        "etc/logrotate.conf",
    ];
    super::stand_ins::install_repacked(lab, guest, "logrotate", &paths)?;
    guest.run("mkdir /var/lib/logrotate")?;
    // Debian builds containerd to look there, and upstream in /opt/cni/bin.
    guest.run("ln -s /opt/cni/bin /usr/lib/cni").map(drop)
}

/// What the node configs of all roles have. `images` are started through `/go-runner`.
fn node_config(lab: &Lab, containerd: Containerd, images: &[Image]) -> Result<Value> {
    let versions = lab.payload.versions(containerd)?;
    let locked =
        LockedAsset::parse_all(&lock_file(lab.nodeboot(), &json!({"versions": versions}))?)?;
    let mut assets = Vec::from_iter(locked.iter().map(|it| format!("{}@{}", it.sha256, it.url)));
    let (url, kubectl) = lab.kubernetes_download("kubectl")?;
    assets.push(format!("{kubectl}@{url}"));

    let plain = [Image::Pause, Image::Busybox].map(|it| lab.payload.image(it));
    let archives = plain
        .into_iter()
        .chain(images.iter().map(|it| lab.payload.image_with_runner(*it)));
    let archives = archives.map(|it| it.map(|it| json!({"sources": [it.url], "hash": it.sha256})));
    Ok(json!({
        "Assets": {"amd64": assets},
        "images": {"amd64": archives.collect::<Result<Value>>()?},
        "ClusterName": CLUSTER,
        "KubernetesVersion": KUBERNETES,
        "InstallCNIAssets": true,
        "UsesKubenet": true,
        "NTPUnmanaged": true,
        "UpdatePolicy": "external",
        "usesNoneDNS": true,
        "Networking": {"nonMasqueradeCIDR": "10.0.0.0/8", "serviceClusterIPRange": "10.96.0.0/12"},
        "containerdConfig": {"version": versions["containerd"], "logLevel": "info", "sandboxImage": Image::Pause.name()},
        "KubeletConfig": {
            "anonymousAuth": false,
            "cgroupDriver": "systemd",
            "clusterDNS": "10.96.0.10",
            "clusterDomain": "cluster.local",
            "kubeconfigPath": "/var/lib/kubelet/kubeconfig",
            "podManifestPath": "/etc/kubernetes/manifests",
            // A container has its host's swap, and its disk.
            "failSwapOn": false,
            "evictionHard": "nodefs.available<100Mi,imagefs.available<100Mi",
            "imageGCHighThresholdPercent": 100,
        },
    }))
}

/// Runs user data of kOps's shape, which returns without waiting for the node.
fn launch(lab: &Lab, guest: &Guest, boot_config: &Value, exported: Variables) -> Result<()> {
    let path = "/kops/linux/amd64/nodeup";
    files::link(&lab.binary, lab.mirror.published(path))?;
    let own = [
        ("KUBE_ENV", serde_yaml::to_string(boot_config)?),
        ("NODEUP_URL", lab.mirror.url(path)),
        ("NODEUP_HASH", files::sha256(&lab.binary)?),
    ];
    let lines = exported
        .iter()
        .chain(&own)
        .map(|(name, value)| format!("export {name}={}\n", quote(value)));
    let script = include_str!("../../../guest-files/kops-user-data.sh");
    guest.write(
        "/root/user-data",
        script.replace("# VARIABLES\n", &lines.collect::<String>()),
    )?;
    guest
        .run("rm /usr/local/bin/nodeboot; bash /root/user-data")
        .map(drop)
}

/// Waits until the unit's run of this boot has succeeded, and gives what it changed.
fn changes_of_this_boot(guest: &Guest) -> Result<Vec<Value>> {
    let show = format!("systemctl show {UNIT} --value -p");
    let log = format!("journalctl -b -o cat -u {UNIT}");
    let ended = format!(
        "{log} | grep '^running again' || test $({show} ExecMainExitTimestampMonotonic) != 0"
    );
    guest.wait_for("nodeup's first run has ended", 240, &ended)?;
    let state = guest.run(&format!("{show} ExecMainCode; {show} ExecMainStatus"))?;
    // 1 is the code of a process that has exited.
    ensure!(state == "1\n0", "it failed:\n{}", guest.run(&log)?);
    let record: Value = serde_json::from_str(&guest.read("/var/lib/nodeboot/last-run.json")?)?;
    record["report"]["changes"]
        .as_array()
        .cloned()
        .context("it left no report")
}

fn expect_quiet_reboot(lab: &Lab, guest: &Guest) -> Result<()> {
    lab.mirror.take_requests();
    guest.run("rm /var/lib/nodeboot/last-run.json")?;
    guest.reboot()?;
    let (changes, requests) = (changes_of_this_boot(guest)?, lab.mirror.take_requests());
    ensure!(changes.is_empty(), "it changed {changes:#?}");
    ensure!(requests.is_empty(), "it asked the mirror for {requests:?}");
    ensure!(
        guest.starts("kubelet.service")? == 1,
        "kubelet was started again"
    );
    Ok(())
}

/// Has `plan`, `status` and `doctor` look at a healthy node, in the unit's environment.
fn expect_no_problems(guest: &Guest, cloud: &str) -> Result<()> {
    let nodeboot = |arguments: &str| {
        guest.try_run(&format!(
            "ln -sf /opt/kops/bin/nodeup /root/nodeboot; set -a; . /etc/environment; /root/nodeboot --cloud {cloud} {arguments}"
        ))
    };
    nodeboot(&format!("plan --check --config {BOOT_CONFIG}"))?.success("plan")?;
    let status = nodeboot("status")?.success("status")?;
    ensure!(
        status.contains("/srv/kubernetes/kubelet-server.crt"),
        "{status}"
    );
    wait_for("doctor finds no error", 40, || {
        let findings: Value = serde_json::from_str(&nodeboot("doctor --json")?.stdout)?;
        let findings = findings["findings"].as_array().context("no findings")?;
        // The disk is the host's.
        let is_error = |it: &Value| it["severity"] == "error" && it["check"] != "disk";
        ensure!(!findings.iter().any(is_error), "{findings:#?}");
        Ok(())
    })
}
