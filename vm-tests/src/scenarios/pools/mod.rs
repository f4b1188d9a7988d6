//! What node pools are set up with. Most of it needs a kubelet but no cluster.

pub mod capabilities;
pub mod disks;
pub mod distros;
pub mod hooks;
pub mod registry;
pub mod runtimes;
pub mod tuning;

use anyhow::Result;
use serde_json::{Value, json};

use crate::guest::Guest;
use crate::kubeadm::tolerate_a_full_host;
use crate::lab::Lab;
use crate::payload::{Containerd, Image};

/// Locks, and returns, the config of a node that runs static pods only.
fn lone_node(lab: &Lab, guest: &Guest, containerd: Containerd) -> Result<Value> {
    let config = json!({
        "versions": lab.payload.versions(containerd)?,
        "network": {"bridge": {"podCidrs": [guest.pod_cidr()]}},
        "containerd": {"pauseImage": Image::Pause.name()},
        "images": lab.payload.images(&[Image::Pause, Image::Busybox])?,
        "kubelet": {"config": tolerate_a_full_host()},
        // So that what happens at boot is the units' doing.
        "daemon": {"enabled": false},
    });
    guest.lock(&config)?;
    Ok(config)
}

/// Starts a static pod that adds a line to the node's `/run/pods/NAME`, and waits for that.
fn run_static_pod(guest: &Guest, name: &str, image: &str) -> Result<()> {
    let script = format!("trap 'exit 0' TERM; echo ran >>/out/{name}; sleep 86400 & wait");
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "containers": [{
                "name": name,
                "image": image,
                "command": ["sh", "-c", script],
                "volumeMounts": [{"name": "out", "mountPath": "/out"}],
            }],
            "volumes": [{"name": "out", "hostPath": {"path": "/run/pods", "type": "DirectoryOrCreate"}}],
        },
    });
    let manifest = format!("/etc/kubernetes/manifests/{name}.json");
    guest.write(&manifest, pod.to_string())?;
    wait_for_static_pod(guest, name)
}

fn wait_for_static_pod(guest: &Guest, name: &str) -> Result<()> {
    let has_run = format!("test -s /run/pods/{name}");
    (guest.wait_for(&format!("the pod {name} runs"), 150, &has_run)).map(drop)
}

/// Waits until the boot has started all that it will, whether or not that worked.
fn settle(guest: &Guest) -> Result<()> {
    let is_idle = "test -z \"$(systemctl list-jobs --no-legend | grep '^ *[0-9]')\"";
    (guest.wait_for("systemd has no job left", 300, is_idle)).map(drop)
}

fn reboot(guest: &Guest) -> Result<()> {
    guest.reboot()?;
    settle(guest)
}

/// Fails if systemd finds a fault, such as a cycle, in the units that nodeboot wrote.
fn verify_units(guest: &Guest) -> Result<()> {
    let verify = "cd /etc/systemd/system; systemd-analyze verify --man=no multi-user.target nodeboot-*.service 2>&1";
    guest.expect(verify, "")
}
