//! Kernel modules, sysctls and swap: set now, and again at every boot.
//!
//! Each module and key has a file of its own, so that two configs never overwrite one another's.

mod netfilter;
mod sysctls;

use std::collections::BTreeMap;

pub use sysctls::sysctl_of_file;

use super::formats::NOTICE;
use super::resource::{Component, Entry, Kind, Module, Need, Spec};
use super::{Builder, discovery, units};
use crate::config::cluster::ProxyMode;
use crate::config::node::Swap;
use crate::config::profile::Profile;
use crate::config::{NodeConfig, at};
use crate::facts::Facts;
use crate::types::{Known, Name, UnitName};

pub fn render(config: &NodeConfig, profile: &Profile, facts: &Facts, out: &mut Builder) {
    let begin = |section: &str, out: &mut Builder| match config.runs_kubelet() {
        true => out.begin_component(at![section], Component::Kubelet),
        false => out.begin(at![section]),
    };

    begin("modules", out);
    let mut wanted = match config.defaults.kernel {
        true => default_modules(config, facts),
        false => BTreeMap::new(),
    };
    wanted.extend((profile.optional_modules.iter()).map(|name| (name.clone(), Need::Optional)));
    wanted.extend((config.modules.iter()).map(|name| (name.clone(), Need::Required)));
    let mut package = None;
    if config.runs_kubelet() && netfilter::is_separate(facts) {
        package = netfilter::add_package(facts, out);
        for name in netfilter::MODULES {
            wanted.entry(Name::known(name)).or_insert(Need::Optional);
        }
    }
    // A package may bring a module, and a file its options.
    let packages = out.ids(|resource| resource.id.kind == Kind::Package);
    let options = out.ids_within("/etc/modprobe.d");
    for (name, need) in wanted {
        // An optional module that was missing earlier in this boot would not be tried again.
        let need = match package.is_some() && facts.running {
            true => Need::Required,
            false => need,
        };
        let path = format!("/etc/modules-load.d/nodeboot-{name}.conf");
        out.add(Entry::file(path, format!("{NOTICE}{name}\n")));
        let packages = packages.iter().filter(|_| need == Need::Required);
        let after = packages.chain(&options).cloned().collect();
        out.add_after(Module { name, need }, after);
    }

    begin("sysctls", out);
    let modules = out.ids(|resource| resource.id.kind == Kind::Module);
    let loaded = out.add_after(Spec::Barrier("modules"), modules);
    sysctls::render(config, profile, facts, &loaded, out);

    if swap(config, facts) == Swap::Off {
        begin("node", out);
        // Every swap in fstab or from a generator is started by this target.
        out.add(units::mask(&UnitName::known("swap.target")));
        out.add(Spec::SwapOff);
    }
}

pub fn swap(config: &NodeConfig, facts: &Facts) -> Swap {
    // A container sees its host's swap.
    let default = match config.runs_kubelet() && config.defaults.kernel && !facts.container {
        true => Swap::Off,
        false => Swap::Keep,
    };
    config.node.swap.unwrap_or(default)
}

fn default_modules(config: &NodeConfig, facts: &Facts) -> BTreeMap<Name, Need> {
    let defaults = [
        ("overlay", config.runs_containerd()),
        ("br_netfilter", config.runs_kubelet()),
        ("vxlan", config.network.overlay().is_some()),
        ("nf_conntrack", config.tuning.conntrack_max.is_some()),
    ];
    let defaults = (defaults.into_iter()).filter_map(|(name, wanted)| wanted.then_some(name));
    // kube-proxy's pod cannot see the node's modules. The kernel loads the rest of netfilter itself.
    let default = discovery::is_nodeboot_cluster(config, facts).then_some(ProxyMode::Iptables);
    let proxy = config.cluster.kube_proxy.mode.or(default);
    let for_proxy: &[&str] = match proxy {
        Some(ProxyMode::Iptables) => &["nf_conntrack"],
        Some(ProxyMode::Nftables) => &["nf_conntrack", "nf_tables"],
        Some(ProxyMode::Ipvs) => &[
            "nf_conntrack",
            "ip_set",
            "ip_vs",
            "ip_vs_rr",
            "ip_vs_wrr",
            "ip_vs_sh",
        ],
        Some(ProxyMode::Off) | None => &[],
    };
    (defaults.chain(for_proxy.iter().copied()))
        .map(|name| (Name::known(name), Need::Optional))
        .collect()
}
