//! Keeping the host's network managers from undoing what the CNI does to routes and interfaces.

use serde_json::json;

use super::oneshot::{Oneshot, shell};
use super::resource::{Component, Entry, ResourceId, Unit};
use super::unit_file::UnitFile;
use super::{Builder, formats, packages, units};
use crate::config::{NodeConfig, at};
use crate::facts::network::Ec2Helper;
use crate::facts::{Facts, Os};
use crate::types::{AbsolutePath, Known, Name, UnitName};

pub const NETWORKD: &str = "systemd-networkd.service";

/// Of the bridge, the overlay, kube-proxy, node-local DNS, Flannel, Calico, Cilium, kube-router and the VPC CNI.
const CNI_INTERFACES: &str = "cni0 vxlan.nodeboot kube-ipvs0 nodelocaldns flannel* cali* tunl* vxlan.calico \
    vxlan-v6.calico wireguard.cali wg-v6.cali cilium_* lxc* kube-bridge kube-dummy-if eni* \
    veth????????";

/// Before systemd 254, `try-reload-or-restart` fails for a unit that is masked.
const RELOAD_NETWORK_MANAGER: &str = "if systemctl --quiet is-active NetworkManager.service; \
    then systemctl reload NetworkManager.service; fi";

pub fn render(config: &NodeConfig, facts: &Facts, out: &mut Builder) {
    if !config.runs_kubelet() || !config.defaults.network {
        return;
    }
    out.begin_component(at!["network"], Component::Containerd);
    let path = "/etc/systemd/networkd.conf.d/90-nodeboot.conf";
    let mut inputs = Vec::from_iter(add_unless_given(path, keep_foreign_routes(), out));
    if config.network.aws_vpc.is_some() {
        refuse_ec2_helpers(config, facts, out);
        let primary = (facts.addresses.first()).and_then(|it| facts.network.find(*it));
        let primary = primary.and_then(|(_, name)| name.parse().ok());
        for (path, text) in eni_files(&facts.os, primary.as_ref()) {
            inputs.extend(add_unless_given(path, text, out));
        }
        if let Some((path, text)) = no_hotplug(&facts.os) {
            add_unless_given(path, text, out);
        }
    }
    // networkd reads its settings only when it starts. The bridge and the overlay add no route to its links.
    if !config.network.has_bridge() {
        let networkd = Unit::restarted_by(UnitName::known(NETWORKD), inputs);
        let networkd = out.add_after(networkd, vec![units::base()]);
        out.order(&networkd, &ResourceId::unit("kubelet.service"));
    }
    let lists = |name| packages::is_listed(config, name);
    if facts.network.has_network_manager || lists("network-manager") || lists("NetworkManager") {
        network_manager(out);
    }
}

/// An operator who has prepared the host through `files` keeps their own.
fn add_unless_given(path: &str, text: String, out: &mut Builder) -> Option<ResourceId> {
    (!is_given(path, out)).then(|| out.add(Entry::file(path, text)))
}

fn is_given(path: &str, out: &Builder) -> bool {
    out.resources.at(&AbsolutePath::known(path)).is_some()
}

/// For networkd, which otherwise deletes the CNI's routes and rules when it configures a link again.
pub fn keep_foreign_routes() -> String {
    UnitFile::section("Network")
        .set("ManageForeignRoutes", "no")
        .set("ManageForeignRoutingPolicyRules", "no")
        .text()
}

/// Whether networkd would run DHCP on the interfaces that the CNI attaches.
fn takes_secondary_enis(os: &Os) -> bool {
    matches!(&*os.id, "debian" | "" | "amzn")
}

/// networkd's files for a node whose pods use EC2's network interfaces.
pub fn eni_files(os: &Os, primary: Option<&Name>) -> Vec<(&'static str, String)> {
    let link = include_str!("../../../units/default.link");
    let mut files = vec![("/etc/systemd/network/99-default.link", link.into())];
    if let Some(primary) = primary.filter(|_| takes_secondary_enis(os)) {
        let others = UnitFile::section("Match")
            .set("Driver", "ena")
            // `Name=!` would match the primary too, by one of its alternative names.
            .set("Property", &format!("!INTERFACE={primary}"))
            .then("Link")
            .set("Unmanaged", "yes");
        let path = "/etc/systemd/network/75-eni-secondary.network";
        files.push((path, others.text()));
    }
    files
}

/// The file that keeps cloud-init from configuring the network anew for each attached interface.
pub fn no_hotplug(os: &Os) -> Option<(&'static str, String)> {
    let is_on = match &*os.id {
        "debian" | "" => true,
        "ubuntu" => os.major() >= Some(24),
        _ => false,
    };
    let text = formats::yaml(&json!({"updates": {"network": {"when": ["boot-new-instance"]}}}));
    let path = "/etc/cloud/cloud.cfg.d/99-disable-network-hotplug.cfg";
    is_on.then_some((path, text))
}

/// The helper that is enabled in the distribution's images.
pub fn usual_ec2_helper(os: &Os) -> Option<Ec2Helper> {
    match (&*os.id, os.major()) {
        ("amzn", Some(2023)) => Some(Ec2Helper::Ec2NetUtils),
        ("rhel", Some(9)) => Some(Ec2Helper::NmCloudSetup),
        _ => None,
    }
}

fn refuse_ec2_helpers(config: &NodeConfig, facts: &Facts, out: &mut Builder) {
    let usual = || Vec::from_iter(usual_ec2_helper(&facts.os));
    for helper in facts.network.ec2_helpers.clone().unwrap_or_else(usual) {
        let (is_turned_off, message) = match helper {
            Ec2Helper::Ec2NetUtils => (
                is_given(Ec2Helper::UDEV_OVERRIDE, out),
                "amazon-ec2-net-utils gives the pods' addresses to the host, so pods could not be \
                 reached; use an image without that package, such as Debian's or Ubuntu's",
            ),
            Ec2Helper::NmCloudSetup => (
                (Ec2Helper::NM_UNITS.iter()).all(|unit| turns_off(config, unit)),
                "nm-cloud-setup overrides the routing rules of the VPC CNI, so pods would have no \
                 network; run `systemctl mask nm-cloud-setup.service nm-cloud-setup.timer` in the \
                 image, or here and then reboot",
            ),
        };
        if !is_turned_off {
            out.findings.refuse_new(at!["network", "awsVpc"], message);
        }
    }
}

/// Whether the config's `units` keep `name` from running.
pub fn turns_off(config: &NodeConfig, name: &str) -> bool {
    let mut units = config.units.iter().filter(|unit| *unit.name == *name);
    units.any(|unit| unit.masked || unit.enabled == Some(false) && unit.running != Some(true))
}

fn network_manager(out: &mut Builder) {
    let devices = CNI_INTERFACES.split_whitespace();
    let devices = Vec::from_iter(devices.map(|name| format!("interface-name:{name}")));
    // A section of its own, since another file's `unmanaged-devices` would replace ours.
    let unmanaged = UnitFile::section("device-nodeboot-cni")
        .set("match-device", &devices.join(";"))
        .set("managed", "0");
    let file = out.add(unmanaged.at("/etc/NetworkManager/conf.d/90-nodeboot.conf"));
    let reload = [("ExecStart", shell(RELOAD_NETWORK_MANAGER, &[]))];
    let description = "Keep NetworkManager off the CNI's interfaces";
    Oneshot::new("network-manager", description, &["kubelet.service"])
        .set("After", "NetworkManager.service")
        .add(&reload, vec![file], vec![packages::installed()], out);
}
