//! Opening the host's firewall for what the node's role needs.

mod rules;
mod syntax;

use super::formats::NOTICE;
use super::oneshot::{self, Oneshot, command};
use super::resource::{Component, Entry, ResourceId, Unit};
use super::unit_file::{self, UnitFile};
use super::{Builder, agent, interfaces, packages};
use crate::config::{NodeConfig, at};
use crate::facts::Facts;
use crate::facts::network::Firewall;
use crate::types::{Known, UnitName};

const UNIT: &str = "nodeboot-firewall.service";
const DIR: &str = "/etc/nodeboot/firewall";
const SCRIPT: &str = "/etc/nodeboot/firewall/firewall.sh";

/// Those that are on once the config is applied.
fn firewalls(config: &NodeConfig, facts: &Facts) -> Vec<Firewall> {
    let is_on = |firewall: &Firewall| {
        let unit = format!("{}.service", firewall.name());
        // Unlike ufw, firewalld is on as soon as it is installed.
        let arrives = *firewall == Firewall::Firewalld
            && (packages::is_listed(config, firewall.name())
                || (config.units.iter()).any(|it| *it.name == *unit && it.enabled == Some(true)));
        (arrives || facts.network.firewalls.contains(firewall))
            && !interfaces::turns_off(config, &unit)
    };
    Firewall::ALL.into_iter().filter(is_on).collect()
}

pub fn render(config: &NodeConfig, facts: &Facts, out: &mut Builder) {
    // Version 0.1.0 accepts the mask too, so a pool can opt out before it is upgraded.
    let is_declined =
        config.network.firewall.manage == Some(false) || interfaces::turns_off(config, UNIT);
    let firewalls = firewalls(config, facts);
    if firewalls.is_empty() || is_declined || !config.runs_kubelet() {
        return;
    }
    let names = Vec::from_iter(firewalls.iter().map(|firewall| firewall.name()));
    let subject = format!("the host's firewall is on ({})", names.join(", "));
    if !config.defaults.network && config.network.firewall.manage.is_none() {
        let message = format!(
            "{subject}, and nodeboot opens no port on this node; turn it off in the image, or \
             let in 10250/tcp, the control plane's and the CNI's ports, and pods' traffic"
        );
        return out.findings.warn(at![], message);
    }
    let Some(rules) = rules::decide(config, facts, &subject, &mut out.findings) else {
        return;
    };

    out.begin_component(at!["network", "firewall"], Component::Kubelet);
    let script = include_str!("../../../../units/firewall.sh");
    let script = out.add(Entry::file(SCRIPT, script));
    let step = |name| command("/bin/sh", &[&[SCRIPT, name], &names[..]].concat());
    // A unit of its own, so that a change of the rules does not close the other ports meanwhile.
    let description = "Remove the node's firewall rules when stopped";
    let stop = [("ExecStop", step("remove"))];
    let cleanup = Oneshot::new("firewall-cleanup", description, &[])
        // The rules are permanent, so a shutdown must not stop it.
        .set("DefaultDependencies", "no")
        .set("After", "basic.target")
        .add(&stop, Vec::new(), vec![script.clone()], out);

    let after = [&*cleanup.name, "firewalld.service", "ufw.service"];
    let file = UnitFile::section("Unit")
        .set("Description", "Open the host's firewall for the node")
        .set("Requires", &cleanup.name)
        .set_list("After", after)
        .then("Service")
        .another_command("ExecStartPre", &step("load"))
        .another_command("ExecStart", &step("keep"))
        .set("Restart", "always")
        .set("RestartSec", "5")
        .set("TimeoutStartSec", "300")
        .wanted_at_boot();
    let mut inputs = vec![script, out.add(file.at(unit_file::path(UNIT).as_str()))];
    for firewall in firewalls {
        let path = format!("{DIR}/{}.rules", firewall.name());
        let text = format!("{NOTICE}{}", syntax::lines(firewall, &rules));
        inputs.push(out.add(Entry::file(path, text)));
    }
    let unit = Unit::started(UnitName::known(UNIT), inputs);
    let unit = out.add_after(unit, vec![cleanup, packages::installed()]);
    for later in oneshot::SERVICES.map(ResourceId::unit) {
        out.order(&unit, &later);
    }
    out.order(&unit, &agent::daemon());
}
