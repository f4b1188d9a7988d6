//! Packages: those in the config, and those that its other sections need.

use std::collections::BTreeSet;

use super::resource::{Kind, Package, ResourceId, Spec};
use super::{Builder, os, updates};
use crate::config::assets::{self, PackageName};
use crate::config::disks::{Disk, Filesystem};
use crate::config::{NodeConfig, at};
use crate::facts::{Facts, Family};
use crate::types::Known;

/// Where apt and dnf find their repositories and keys.
pub(super) const SOURCE_DIRS: [&str; 5] = [
    "/etc/apt",
    "/usr/share/keyrings",
    "/etc/dnf",
    "/etc/yum.repos.d",
    "/etc/pki/rpm-gpg",
];

/// What every package waits for.
pub fn sources() -> ResourceId {
    Spec::Barrier("package-sources").id()
}

/// Waits for every package.
pub fn installed() -> ResourceId {
    Spec::Barrier("packages").id()
}

/// Whether the config's `packages` have `name`, in any form.
pub fn is_listed(config: &NodeConfig, name: &str) -> bool {
    config.packages.iter().any(|package| match package {
        assets::Package::Short(listed) => listed.name() == name,
        assets::Package::Long(file) => *file.name == *name,
    })
}

pub fn render(config: &NodeConfig, facts: &Facts, out: &mut Builder) {
    if let Some(automatic) = config.updates.automatic {
        updates::render(automatic, facts, out);
    }
    updates::stop_own_reboots(config, facts, out);
    let is_source = |spec: &Spec| {
        (spec.location()).is_some_and(|path| SOURCE_DIRS.iter().any(|f| path.is_within(f)))
    };
    let settings = out.ids(|resource| is_source(&resource.spec));
    out.begin(at!["packages"]);
    let sources = out.add_after(Spec::Barrier("package-sources"), settings);

    let mut listed = BTreeSet::new();
    for (index, package) in config.packages.iter().enumerate() {
        out.begin(at!["packages", index]);
        let (name, file) = match package {
            assets::Package::Short(name) if !listed.insert(name) => continue,
            assets::Package::Short(name) => (Ok(name.clone()), None),
            assets::Package::Long(file) => (file.name.parse(), Some(file.download(facts.arch))),
        };
        let package = name.and_then(|name| file.transpose().map(|file| Package { name, file }));
        if let Some(package) = out.checked(at!["packages", index], package) {
            out.add_after(package, vec![sources.clone()]);
        }
    }
    if !config.packages.is_empty()
        && out.checked(at!["packages"], facts.os.known_family()) == Some(Family::Flatcar)
    {
        let message = "Flatcar has no package manager; use `assets`";
        out.problem(at!["packages"], message);
    }
    for name in implied(config, facts) {
        let (name, file) = (PackageName::known(name), None);
        let package = Spec::from(Package { name, file });
        if !out.resources.has(&package.id()) {
            out.add_after(package, vec![sources.clone()]);
        }
    }

    // A package may create the user that owns a file.
    let packages = out.ids(|resource| resource.id.kind == Kind::Package);
    let first = [packages, vec![sources]].concat();
    let installed = out.add_after(Spec::Barrier("packages"), first);
    let owned = out.ids(|resource| match &resource.spec {
        Spec::Entry(entry) => {
            let mut accounts = entry.owner.iter().chain(&entry.group);
            let is_below = |dir: &&str| std::path::Path::new(dir).starts_with(&entry.path);
            let holds_settings = SOURCE_DIRS.iter().any(is_below);
            accounts.any(|name| &**name != "root" && name.parse::<u32>().is_err())
                && !is_source(&resource.spec)
                && !holds_settings
        }
        _ => false,
    });
    for id in owned {
        if let Some(file) = out.get_mut(&id) {
            file.after.push(installed.clone());
        }
    }
}

/// The packages that other sections need.
pub fn implied(config: &NodeConfig, facts: &Facts) -> Vec<&'static str> {
    let (iptables, updater) = match facts.os.family() {
        Some(Family::Debian) => ("iptables", "unattended-upgrades"),
        Some(Family::RedHat) => ("iptables-nft", "dnf-automatic"),
        Some(Family::Flatcar) | None => return Vec::new(),
    };
    let clock = match os::uses_chrony(config, facts) {
        true => "chrony",
        false => "systemd-timesyncd",
    };
    let rotation = config.os.log_rotation.as_ref();
    let formats = |kind| config.disks.iter().any(|disk| disk.filesystem == kind);
    let filters = config.runs_kubelet() && config.defaults.network;
    let table = [
        // The bridge and portmap plugins run it.
        (iptables, config.network.has_bridge()),
        // An add-on's portmap plugin, and the guard of the metadata service, also take nft.
        (iptables, filters && facts.lacks_packet_filter),
        (updater, config.updates.automatic == Some(true)),
        (clock, !config.os.time_servers.is_empty()),
        ("logrotate", rotation.is_some_and(|it| !it.files.is_empty())),
        ("sudo", config.users.iter().any(|user| user.sudo)),
        ("mdadm", config.disks.iter().any(Disk::may_be_array)),
        ("e2fsprogs", formats(Filesystem::Ext4)),
        ("xfsprogs", formats(Filesystem::Xfs)),
    ];
    let wanted = table.into_iter().filter(|(_, is_wanted)| *is_wanted);
    wanted.map(|(name, _)| name).collect()
}
