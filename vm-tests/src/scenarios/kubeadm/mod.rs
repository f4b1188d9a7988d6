//! nodeboot on the workers of a cluster that kubeadm made, with the real kubeadm as the judge.

pub mod adopt;
pub mod adopt_faults;
pub mod capi;
mod facts;
mod history;
pub mod join;
mod join_cases;
mod packaged;
pub mod rollout;
mod worker;

use anyhow::Result;
use serde_json::{Value, json};

use crate::agent::{config_file, lock_file};
use crate::kubeadm::{ControlPlane, Trust};
use crate::lab::Lab;
use crate::payload::Containerd;

const DEFAULT_CONFIG_DIR: &str = "/etc/nodeboot/config.d";
const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
/// What `adopt` and `kubeadm join` write.
const WRITTEN_CONFIG: &str = "/etc/nodeboot/config.d/00-kubeadm.yaml";

/// The section `daemon`, with timers that a scenario can wait for.
fn short_timers() -> Value {
    json!({"pollInterval": "3s", "driftInterval": "10s", "checkInterval": "2s", "healthyFor": "4s", "spread": "1s"})
}

/// A config that gives an adopted worker the lab's newest kubelet, and keeps its other programs.
fn kubelet_upgrade(lab: &Lab) -> Result<Value> {
    let mut versions = lab.payload.versions(Containerd::V1)?;
    for kept in ["containerd", "runc", "cni"] {
        versions[kept] = json!("none");
    }
    Ok(json!({"versions": versions}))
}

/// The files of an image's `config.d`, by path. They name the programs, and nothing of the cluster.
fn image_config(
    lab: &Lab,
    control: &ControlPlane,
    pod_cidr: &str,
) -> Result<[(String, String); 2]> {
    let mut sections = control.pool_config(lab, pod_cidr, Containerd::V1, Trust::PinnedHash)?;
    if let Some(sections) = sections.as_object_mut() {
        sections.retain(|name, _| !["cluster", "kubelet"].contains(&name.as_str()));
    }
    sections["daemon"] = short_timers();
    let lock = lock_file(lab.nodeboot(), &json!({"versions": sections["versions"]}))?;
    Ok([
        (
            format!("{DEFAULT_CONFIG_DIR}/10-image.yaml"),
            config_file(&sections)?,
        ),
        (format!("{DEFAULT_CONFIG_DIR}/20-lock.yaml"), lock),
    ])
}
