//! Keeping pods from the cloud's metadata service, which has the node's identity and its user data.

use std::net::IpAddr;

use super::oneshot::{self, command};
use super::resource::{Component, Entry, Readiness, Unit};
use super::unit_file::{self, UnitFile};
use super::{Builder, packages};
use crate::config::{NodeConfig, at};
use crate::types::{Known, UnitName};

const UNIT: &str = "nodeboot-metadata-guard.service";
const SCRIPT: &str = "/etc/nodeboot/metadata-guard.sh";

/// Of every cloud, since a node may run on one that it was not told of.
const ADDRESSES: [&str; 12] = [
    "169.254.169.254",    // Nearly all
    "168.63.129.16",      // Azure's WireServer
    "100.100.100.200",    // Alibaba
    "169.254.0.23",       // Tencent
    "169.254.42.42",      // Scaleway
    "fd00:42::42",        // Scaleway
    "fd00:ec2::254",      // AWS
    "fd20:ce::254",       // Google
    "fe80::a9fe:a9fe",    // OpenStack
    "fd00:a9fe:a9fe::1",  // Akamai
    "fd00:c1::a9fe:a9fe", // Oracle
    "fd00:100::100:200",  // Alibaba
];

fn is_wanted(config: &NodeConfig) -> bool {
    // Version 0.1.0 accepts the mask too, so a pool can opt out before it is upgraded.
    let is_masked = (config.units.iter()).any(|unit| unit.masked && *unit.name == *UNIT);
    let is_declined = config.network.allow_pod_metadata_access || is_masked;
    config.runs_kubelet() && !is_declined
}

/// Those that are not the cluster's own: a few lie in ranges that people give to pods.
fn addresses(config: &NodeConfig) -> Vec<&'static str> {
    let on_bridge = config.network.bridge_ranges();
    let pods = Vec::from_iter(config.cluster.pod_cidrs.iter().chain(on_bridge));
    let is_a_pods = |address: IpAddr| pods.iter().any(|range| range.0.contains(&address));
    (ADDRESSES.into_iter())
        .filter(|address| !address.parse().is_ok_and(is_a_pods))
        .collect()
}

pub fn render(config: &NodeConfig, out: &mut Builder) {
    if !config.defaults.network || !is_wanted(config) {
        return;
    }
    out.begin_component(at!["network"], Component::Kubelet);
    let addresses = addresses(config);
    let step = |name| command("/bin/sh", &[&[SCRIPT, name], &addresses[..]].concat());
    let file = UnitFile::section("Unit")
        .set("Description", "Keep pods from the metadata service")
        // Pods outlive kubelet, so a shutdown must not stop it.
        .set("DefaultDependencies", "no")
        // These empty the tables when they start.
        .set(
            "After",
            "sysinit.target nftables.service iptables.service ip6tables.service \
             netfilter-persistent.service firewalld.service",
        )
        .then("Service")
        .another_command("ExecStartPre", &step("load"))
        .another_command("ExecStart", &step("keep"))
        .another_command("ExecStop", &command("/bin/sh", &[SCRIPT, "remove"]))
        .set("Restart", "always")
        .set("RestartSec", "5")
        // iptables-legacy uses a raw socket.
        .set("CapabilityBoundingSet", "CAP_NET_ADMIN CAP_NET_RAW")
        .wanted_at_boot();
    let script = include_str!("../../../units/metadata-guard.sh");
    let inputs = vec![
        out.add(Entry::file(SCRIPT, script)),
        out.add(file.at(unit_file::path(UNIT).as_str())),
    ];
    let unit = Unit {
        readiness: Readiness::AfterStartPre,
        ..Unit::started(UnitName::known(UNIT), inputs)
    };
    let unit = out.add_after(unit, vec![packages::installed()]);
    // A kubelet that runs today must not come to need a unit that cannot start.
    let dropin = oneshot::require(UNIT, "kubelet.service", out);
    out.order(&unit, &dropin);
}
