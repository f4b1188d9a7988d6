//! Packages, and the distribution's own updates.

use std::collections::BTreeSet;

use super::resource::{Entry, Kind, Package, Spec, Unit};
use super::{Builder, formats, units};
use crate::config::assets::{self, PackageName};
use crate::config::values::{Known, UnitName};
use crate::config::{NodeConfig, at};
use crate::facts::Facts;

pub(super) const APT_FOLDERS: [&str; 2] = ["/etc/apt", "/usr/share/keyrings"];

pub fn render(config: &NodeConfig, facts: &Facts, out: &mut Builder) {
    if let Some(automatic) = config.updates.automatic {
        out.render(at!["updates"]);
        automatic_updates(automatic, out);
    }
    let is_apt_setting = |spec: &Spec| {
        (spec.location()).is_some_and(|path| APT_FOLDERS.iter().any(|f| path.is_within(f)))
    };
    let settings = out.ids(|resource| is_apt_setting(&resource.spec));
    out.render(at!["packages"]);
    let sources = out.add_after(Spec::Milestone("package-sources"), settings);

    let mut listed = BTreeSet::new();
    for (index, package) in config.packages.iter().enumerate() {
        out.render(at!["packages", index]);
        let (name, file) = match package {
            assets::Package::Short(name) if !listed.insert(name) => continue,
            assets::Package::Short(name) => (Ok(name.clone()), None),
            assets::Package::Long(file) => (file.name.parse(), Some(file.download(facts.arch))),
        };
        let package = name.and_then(|name| {
            Ok(Package {
                name,
                file: file.transpose()?,
            })
        });
        if let Some(package) = out.checked(at!["packages", index], package) {
            out.add_after(package, vec![sources.clone()]);
        }
    }
    if !facts.os.is_debian_family() {
        if !config.packages.is_empty() || config.updates.automatic.is_some() {
            let id = &facts.os.id;
            let message =
                format!("nodeboot manages packages and updates with apt only, and this is `{id}`");
            out.problem(at!["packages"], message);
        }
        return;
    }

    // The bridge and portmap plugins run iptables.
    let implied = [
        ("iptables", config.network.bridge.is_some()),
        (
            "unattended-upgrades",
            config.updates.automatic == Some(true),
        ),
    ];
    for (name, _) in implied.into_iter().filter(|(_, wanted)| *wanted) {
        let (name, file) = (PackageName::known(name), None);
        let package = Spec::from(Package { name, file });
        if out.resources.position(&package.id()).is_none() {
            out.add_after(package, vec![sources.clone()]);
        }
    }

    // A package may create the user that owns a file.
    let packages = out.ids(|resource| resource.id.kind == Kind::Package);
    let installed = out.add_after(Spec::Milestone("packages"), packages);
    let owned = out.ids(|resource| match &resource.spec {
        Spec::Entry(entry) => {
            let mut accounts = entry.owner.iter().chain(&entry.group);
            let holds_settings = APT_FOLDERS
                .iter()
                .any(|f| std::path::Path::new(f).starts_with(&entry.path));
            accounts.any(|name| &**name != "root" && name.parse::<u32>().is_err())
                && !is_apt_setting(&resource.spec)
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

fn automatic_updates(automatic: bool, out: &mut Builder) {
    let days = u8::from(automatic);
    let keys = ["Enable", "Update-Package-Lists", "Unattended-Upgrade"];
    let lines = keys.map(|key| format!("APT::Periodic::{key} \"{days}\";\n"));
    let text = format!("{}{}", formats::NOTICE, lines.concat());
    // The name sorts after the image's own settings.
    out.add(Entry::file("/etc/apt/apt.conf.d/zz-nodeboot-updates", text));
    for timer in ["apt-daily.timer", "apt-daily-upgrade.timer"].map(UnitName::known) {
        // A mask, since a package's upgrade may enable a unit again.
        let mask = (!automatic).then(|| out.add(units::mask(&timer)));
        out.add(Unit {
            enabled: automatic.then_some(true),
            running: Some(automatic),
            ..Unit::started(timer, Vec::from_iter(mask))
        });
    }
}
