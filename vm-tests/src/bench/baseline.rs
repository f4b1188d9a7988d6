//! What an operator would run without nodeboot: a shell script, and then kubeadm.

use anyhow::Result;
use serde_json::json;

use super::table;
use crate::agent::{LockedAsset, lock_file};
use crate::guest::Guest;
use crate::kubeadm;
use crate::lab::Lab;
use crate::payload::{Containerd, Image};

pub const INSTALL: &str = include_str!("../../guest-files/install.sh");
/// Installs the programs, starts containerd and loads the images.
pub const PREPARE: &str = "sh /root/prepare.sh";

/// The assets as [`INSTALL`] reads them.
pub fn list(assets: &[LockedAsset]) -> String {
    let line = |asset: &LockedAsset| format!("{} {} {}\n", asset.name, asset.url, asset.sha256);
    assets.iter().map(line).collect()
}

/// A worker's assets, kubeadm and `images`.
pub fn node_list(lab: &Lab, images: &[Image]) -> Result<String> {
    let versions = json!({"versions": lab.payload.versions(Containerd::V2)?});
    let mut text = list(&LockedAsset::parse_all(&lock_file(
        lab.nodeboot(),
        &versions,
    )?)?);
    let (url, sha256) = lab.kubernetes_download("kubeadm")?;
    text += &format!("kubeadm {url} {sha256}\n");
    for (index, image) in images.iter().enumerate() {
        let archive = lab.payload.image(*image)?;
        text += &format!("{index}.image {} {}\n", archive.url, archive.sha256);
    }
    Ok(text)
}

/// Gives a blank guest what [`PREPARE`] needs, as its user data would.
pub fn deliver(guest: &Guest, list: &str) -> Result<()> {
    guest.write("/root/assets", list)?;
    guest.write("/root/install.sh", INSTALL)?;
    let prepare = include_str!("../../guest-files/kubeadm/prepare.sh");
    guest.write("/root/prepare.sh", prepare)?;
    kubeadm::write_node_files(guest)
}

/// Waits until nothing is left of the guests' boot, or of writes, to slow a timed run.
pub fn settle(lab: &Lab, guests: &[Guest]) -> Result<()> {
    for guest in guests {
        guest.try_run("systemctl is-system-running --wait")?;
    }
    table::settle_disk(&lab.scratch("bench")?)
}
