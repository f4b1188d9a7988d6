//! Trusted CAs, time servers and logs, each where the distribution keeps it.

use serde_json::{Value, json};

use super::formats::{self, NOTICE};
use super::oneshot::{self, Oneshot, shell};
use super::resource::{Entry, ResourceId, Unit};
use super::unit_file::UnitFile;
use super::{Builder, packages, units};
use crate::config::os::Os;
use crate::config::{NodeConfig, at};
use crate::facts::{Facts, Family};
use crate::types::{Known, Secrets, UnitName};

const AUTHORITIES: &str = "/etc/nodeboot/authorities.pem";
const TRUST: &str = r#"install -D -m 644 "$1" "$2"; "$3""#;
const DISTRUST: &str = r#"rm -f "$1"; shift; "$@""#;

pub fn render(config: &NodeConfig, secrets: &Secrets, facts: &Facts, out: &mut Builder) {
    let os = &config.os;
    out.begin(at!["os"]);
    if !os.ca_certificates.is_empty() {
        authorities(os, secrets, facts, out);
    }
    if !os.time_servers.is_empty() {
        time(config, facts, out);
    }
    if let Some(size) = os.journal_mib {
        let limit = UnitFile::section("Journal").set("SystemMaxUse", &format!("{size}M"));
        let file = out.add(limit.at("/etc/systemd/journald.conf.d/90-nodeboot.conf"));
        let journald = UnitName::known("systemd-journald.service");
        out.add(Unit::restarted_by(journald, vec![file]));
    }
    if let Some(rotation) = os.log_rotation.as_ref().filter(|it| !it.files.is_empty()) {
        let paths: String = rotation.files.iter().map(|it| format!("{it} ")).collect();
        let (size, keep) = (rotation.file_mib, rotation.keep);
        // Copied and cut, since nobody tells the writer to open its file again.
        let rules = format!("size {size}M\n    rotate {keep}\n    copytruncate\n    missingok");
        let text = format!("{NOTICE}{paths}{{\n    {rules}\n}}\n");
        out.add(Entry::file("/etc/logrotate.d/nodeboot", text));
        let timer = Unit::started(UnitName::known("logrotate.timer"), Vec::new());
        out.add_after(timer, vec![packages::installed()]);
    }
}

/// Adds to a KubeletConfiguration.
pub fn extend_settings(os: &Os, settings: &mut Value) {
    if let Some(rotation) = &os.log_rotation {
        settings["containerLogMaxSize"] = json!(format!("{}Mi", rotation.file_mib));
        // kubelet counts the file that is being written.
        settings["containerLogMaxFiles"] = json!(u32::from(rotation.keep) + 1);
    }
}

/// The unit puts them in the store and takes them out, so that the store is rebuilt once they are dropped.
fn authorities(os: &Os, secrets: &Secrets, facts: &Facts, out: &mut Builder) {
    let place = || at!["os", "caCertificates"];
    let pem = out.checked(place(), formats::certificates(&os.ca_certificates, secrets));
    let Some((pem, family)) = pem.zip(out.checked(place(), facts.os.known_family())) else {
        return;
    };
    let (anchor, rebuild): (_, &[_]) = match family {
        Family::Debian => (
            "/usr/local/share/ca-certificates/nodeboot.crt",
            &["update-ca-certificates", "--fresh"],
        ),
        Family::RedHat => (
            "/etc/pki/ca-trust/source/anchors/nodeboot.crt",
            &["update-ca-trust"],
        ),
        Family::Flatcar => ("/etc/ssl/certs/nodeboot.pem", &["update-ca-certificates"]),
    };
    let file = out.add(Entry::file(AUTHORITIES, pem));
    let trust = shell(TRUST, &[AUTHORITIES, anchor, rebuild[0]]);
    let distrust = shell(DISTRUST, &[&[anchor], rebuild].concat());
    let commands = [("ExecStart", trust), ("ExecStop", distrust)];
    let unit = Oneshot::new("trust", "The node's extra CAs", &oneshot::SERVICES)
        // So that a shutdown does not stop it.
        .set("DefaultDependencies", "no")
        .set("After", "basic.target")
        .add(&commands, vec![file.clone()], Vec::new(), out);
    out.order(&unit, &packages::sources());
    out.order(&unit, &units::base());
    // Go reads the store once.
    out.add_input(&file, &ResourceId::unit("containerd.service"));
}

/// Whether time is kept by chrony, and not by systemd-timesyncd.
pub fn uses_chrony(config: &NodeConfig, facts: &Facts) -> bool {
    match facts.os.family() {
        Some(Family::RedHat) => true,
        Some(Family::Debian) => facts.chrony || packages::is_listed(config, "chrony"),
        Some(Family::Flatcar) | None => false,
    }
}

fn time(config: &NodeConfig, facts: &Facts, out: &mut Builder) {
    let os = &config.os;
    let Some(family) = out.checked(at!["os", "timeServers"], facts.os.known_family()) else {
        return;
    };
    let (unit, file) = if uses_chrony(config, facts) {
        let servers = os.time_servers.iter();
        let servers: String = servers.map(|it| format!("server {it} iburst\n")).collect();
        let rest = "driftfile /var/lib/chrony/drift\nmakestep 1 3\nrtcsync\n";
        let (unit, path) = match family {
            Family::Debian => ("chrony.service", "/etc/chrony/chrony.conf"),
            _ => ("chronyd.service", "/etc/chrony.conf"),
        };
        (unit, Entry::file(path, format!("{NOTICE}{servers}{rest}")))
    } else {
        // Each of these conflicts with timesyncd.
        for other in ["ntpsec", "ntp", "openntpd"] {
            if packages::is_listed(config, other) {
                let message = format!(
                    "is for chrony or systemd-timesyncd, and `packages` has {other}; drop that \
                     package, or put the servers in its own config under `files`"
                );
                out.findings.refuse_new(at!["os", "timeServers"], message);
            }
        }
        // The empty value drops the image's servers.
        let servers = (UnitFile::section("Time").set("NTP", "")).set_list("NTP", &os.time_servers);
        let path = "/etc/systemd/timesyncd.conf.d/90-nodeboot.conf";
        ("systemd-timesyncd.service", servers.at(path))
    };
    let file = out.add(file);
    let unit = Unit::started(UnitName::known(unit), vec![file]);
    out.add_after(unit, vec![packages::installed()]);
}
