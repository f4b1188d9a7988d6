//! What a node has besides the resources of its config, for `reset` to take away.

use std::io::ErrorKind;

use anyhow::Result;

use super::command::{self, command};
use super::fs::{self, At};
use super::{CACHE_FOLDER, Root, STATE_FOLDER};
use crate::source::Deadline;

const POD_VOLUMES: &str = "/var/lib/kubelet/pods/";
/// The folders with certificates that were issued on the node, which no run prunes.
const ISSUED: [&str; 5] = [
    "/etc/kubernetes/pki",
    "/etc/kubernetes/kube-apiserver",
    "/etc/kubernetes/kube-controller-manager",
    "/etc/kubernetes/kube-scheduler",
    "/var/lib/kubelet/pki",
];
const KUBELET_CONFIG: &str = "/etc/kubernetes/kubelet.conf";
/// Forgetting these would let an older signed config in.
const KEPT_STATE: [&str; 1] = ["serials.json"];

fn remove(root: &Root, path: &str) -> Result<()> {
    let real = root.locate(path)?;
    match fs::inspect(&real)? {
        Some(found) if found.is_dir() => match std::fs::remove_dir_all(&real) {
            // A mount point is emptied, and stays.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(()),
            outcome => outcome.at("remove", &real),
        },
        _ => fs::remove(&real),
    }
}

pub fn remove_credentials(root: &Root) -> Result<()> {
    (ISSUED.into_iter().chain([KUBELET_CONFIG])).try_for_each(|path| remove(root, path))
}

/// The cache too, since assets may be private.
pub fn remove_state(root: &Root) -> Result<()> {
    for folder in [CACHE_FOLDER, STATE_FOLDER] {
        for name in root.list(folder)? {
            if !KEPT_STATE.contains(&name.as_str()) {
                remove(root, &format!("{folder}/{name}"))?;
            }
        }
        fs::remove_if_empty(&root.follow(folder)?);
    }
    Ok(())
}

/// Only unmounts: what is in a volume may be another machine's.
pub async fn unmount_pod_volumes(deadline: Deadline) -> Result<()> {
    let table = Root::live().text("/proc/self/mounts")?;
    let points = table.lines().rev().filter_map(|row| row.split(' ').nth(1));
    for point in points.filter(|point| point.starts_with(POD_VOLUMES)) {
        command::run(command("umount").args(["--lazy", "--", point]), deadline).await?;
    }
    Ok(())
}
