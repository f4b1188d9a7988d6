//! The units and files that make a disk one particular node or machine, for clones, images and resets.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Root;
use super::enablement::{ADMIN_DIR, existing_links};
use super::fs::{self, At};
use super::systemd::{Job, Systemd};
use crate::net::Deadline;
use crate::stored::files::{self, OnBake, OnClone, STATE_DIR};
use crate::types::{Known, Mode, UnitName};

/// The units that use the node's credentials.
const UNITS: [&str; 4] = [
    "nodeboot-bootstrap.service",
    "nodeboot.service",
    "kubelet.service",
    "etcd.service",
];
const CREDENTIALS: [&str; 3] = ["/etc/etcd/pki", "/etc/kubernetes", "/var/lib/kubelet/pki"];
const ASIDE: &str = ".former-";

/// Besides stored files, any of these shows that the machine has been a node.
const NODE_FILES: [&str; 6] = [
    "/etc/etcd/pki*/*",
    "/etc/kubernetes/*.conf",
    "/etc/kubernetes/pki/*",
    "/etc/kubernetes.former-*",
    "/var/lib/etcd/member",
    "/var/lib/kubelet/pki/*",
];
/// What the system makes anew for each machine, and what building an image leaves behind.
const MACHINE_FILES: [&str; 18] = [
    "/etc/netplan/50-cloud-init.yaml",
    "/etc/ssh/ssh_host_*",
    "/etc/systemd/network/10-cloud-init-*",
    "/home/*/.bash_history",
    "/home/*/.ssh/authorized_keys",
    "/root/.bash_history",
    "/root/.ssh/authorized_keys",
    "/var/lib/cloud/data/*",
    "/var/lib/cloud/instance",
    "/var/lib/cloud/instances/*",
    "/var/lib/cloud/sem/*",
    "/var/lib/containerd/io.containerd.grpc.v1.introspection/uuid",
    "/var/lib/dbus/machine-id",
    "/var/lib/dhcp/*.leases",
    "/var/lib/systemd/credential.secret",
    "/var/lib/systemd/random-seed",
    "/var/log/cloud-init*.log",
    "/var/log/journal/*",
];
/// Emptied, not removed: with no machine-id at all, systemd would enable units by its presets.
const MACHINE_NAMES: [&str; 2] = ["/etc/hostname", "/etc/machine-id"];

/// Disables the node's services, and stops them or cancels their start.
pub async fn disable_units(root: &Root, deadline: Deadline) -> Result<()> {
    disable_units_if(root, |_| true, deadline).await
}

/// Like [`disable_units`], where another tool may have set some of them up.
pub async fn disable_units_if(
    root: &Root,
    is_ours: impl Fn(&str) -> bool,
    deadline: Deadline,
) -> Result<()> {
    let mut ours = Vec::new();
    for unit in UNITS.into_iter().filter(|unit| is_ours(unit)) {
        if root.read(format!("{ADMIN_DIR}/{unit}"))?.is_some() {
            ours.push(unit);
        }
    }
    for unit in &ours {
        for link in existing_links(root, &UnitName::known(unit))? {
            let link = root.locate(link)?;
            fs::remove(&link)?;
            fs::flush_dir(fs::parent(&link))?;
        }
    }
    if root.is_live() {
        let systemd = Systemd::connect(deadline).await?;
        for unit in ours {
            systemd.run(Job::Stop, unit).await?;
        }
    }
    Ok(())
}

/// Renames the node's credentials and state, and returns the suffix. Nothing is deleted, since the
/// disk may be the original in new hardware.
pub fn set_aside(root: &Root) -> Result<String> {
    let suffix = format!("{ASIDE}{:08x}", fastrand::u32(..));
    let names = root.list(STATE_DIR)?;
    let state = (names.iter().filter(|name| !name.contains(ASIDE)))
        .map(|name| format!("{STATE_DIR}/{name}"))
        .filter(|path| files::find(path).is_none_or(|file| file.on_clone == OnClone::SetAside));
    let mut dirs = BTreeSet::new();
    for path in state.chain(CREDENTIALS.map(String::from)) {
        let real = root.locate(&path)?;
        if fs::inspect(&real)?.is_some() {
            let aside = root.locate(path + &suffix)?;
            std::fs::rename(&real, aside).at("rename", &real)?;
            dirs.insert(fs::parent(&real).to_owned());
        }
    }
    fs::flush_dirs(dirs)?;
    Ok(suffix)
}

/// A path that shows that the machine has been a node.
pub fn find_node_file(root: &Root) -> Result<Option<String>> {
    let patterns = NODE_FILES.into_iter().chain(files::on_bake(OnBake::Refuse));
    Ok(root.glob(patterns)?.into_iter().next())
}

/// Removes what each machine that boots from this disk must have its own of.
pub fn seal(root: &Root) -> Result<()> {
    let mut dirs = BTreeSet::new();
    let own = files::on_bake(OnBake::Delete).filter(|path| fs::parent(path.as_ref()) == STATE_DIR);
    for path in root.glob(MACHINE_FILES.into_iter().chain(own))? {
        let real = root.locate(path)?;
        match fs::inspect(&real)? {
            // It leads to /etc/machine-id.
            Some(found) if found.is_symlink() && real.ends_with("dbus/machine-id") => {}
            Some(found) if found.is_dir() => std::fs::remove_dir_all(&real).at("remove", &real)?,
            _ => fs::remove(&real)?,
        }
        dirs.insert(fs::parent(&real).to_owned());
    }
    fs::flush_dirs(dirs)?;
    for path in MACHINE_NAMES {
        if root.read(path)? != Some(Vec::new()) {
            fs::write(&root.follow(path)?, b"", Mode::PUBLIC)?;
        }
    }
    Ok(())
}
