//! Sysctls: a node's defaults and the operator's own, in an order in which none undoes another.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::config::NodeConfig;
use crate::config::kernel::{self, SysctlKey, SysctlValue};
use crate::config::profile::Profile;
use crate::facts::Facts;
use crate::model::formats::NOTICE;
use crate::model::resource::{Bound, Entry, Kind, Need, ResourceId, Retention, Spec, Sysctl};
use crate::model::{Builder, tuning};
use crate::types::{AbsolutePath, Known};

const IPV4_FORWARDING: &str = "net.ipv4.ip_forward";
/// Another name of the same setting.
const IPV4_ALL_FORWARDING: &str = "net.ipv4.conf.all.forwarding";
const IPV6_FORWARDING: &str = "net.ipv6.conf.all.forwarding";
/// The usual names of network cards, without the `eni` of the VPC CNI's pods.
const USUAL_UPLINKS: [&str; 3] = ["bond*", "en[!i]*", "eth*"];
const PATTERN_LETTERS: &AsciiSet = &CONTROLS.add(b'*').add(b'?').add(b'[').add(b']').add(b'!');

struct Setting {
    value: SysctlValue,
    need: Need,
    bound: Bound,
    /// `None` leaves it as for the rest of the section.
    retention: Option<Retention>,
}

impl Setting {
    fn exactly(value: &str, need: Need) -> Self {
        let (value, bound) = (SysctlValue::known(value), Bound::Exactly);
        Self {
            value,
            need,
            bound,
            retention: None,
        }
    }
}

/// By dotted key.
type Settings = BTreeMap<SysctlKey, Setting>;

pub fn render(
    config: &NodeConfig,
    profile: &Profile,
    facts: &Facts,
    modules: &ResourceId,
    out: &mut Builder,
) {
    let settings = settings(config, profile, facts);
    let id = |key: &SysctlKey| ResourceId::new(Kind::Sysctl, key);
    // Turning forwarding on drops the advertised routes of every interface that is not ready for it.
    let accepting = settings.keys().filter(|key| key.ends_with(".accept_ra"));
    let accepting = Vec::from_iter(accepting.map(id));
    if !accepting.is_empty() {
        let ready = out.add_after(Spec::Barrier("router-advertisements"), accepting);
        out.order(&ready, &id(&SysctlKey::known(IPV6_FORWARDING)));
    }

    let patterns = Vec::from_iter(settings.keys().filter(|key| key.is_pattern()).cloned());
    let earlier = |key: &SysctlKey| {
        let mut earlier = Vec::new();
        for cause in key.reset_by().iter().filter(|cause| !key.covers(cause)) {
            let setters = patterns.iter().filter(|pattern| pattern.covers(cause));
            let setters = setters.chain(settings.contains_key(cause).then_some(cause));
            earlier.extend(setters.map(id));
        }
        earlier
    };
    // At boot the files are applied in the order of their names.
    let mut by_file = BTreeMap::new();
    for (key, setting) in &settings {
        let earlier = earlier(key);
        let rank = if earlier.is_empty() { 90 } else { 91 };
        let name = utf8_percent_encode(key, PATTERN_LETTERS).to_string();
        let name = format!("{rank}-nodeboot-{}.conf", name.replace('/', "+"));
        by_file.insert(name, (key, setting, earlier));
    }
    for (name, (key, setting, earlier)) in by_file {
        let Setting {
            value,
            need,
            bound,
            retention,
        } = setting;
        let file = match profile.layout.sysctls {
            Some(file) => file.into(),
            None => {
                // With a dash, a missing key does not fail the boot.
                let dash = if *need == Need::Optional { "-" } else { "" };
                let text = format!("{NOTICE}{dash}{key} = {}\n", value.trim());
                (out.add(Entry::file(format!("/etc/sysctl.d/{name}"), text))).name
            }
        };
        let sysctl = Sysctl {
            key: key.clone(),
            value: value.clone(),
            bound: *bound,
            need: *need,
            file: AbsolutePath::known(file),
        };
        let id = out.add_after(sysctl, [vec![modules.clone()], earlier].concat());
        if let Some(retention) = retention {
            out.retain(&id, *retention);
        }
    }
}

/// The key that one of the files above is for.
pub fn sysctl_of_file(path: &str) -> Option<SysctlKey> {
    let (rank, name) = (path.strip_prefix("/etc/sysctl.d/")?).split_once("-nodeboot-")?;
    let name = name.strip_suffix(".conf")?.replace('+', "/");
    let key = percent_encoding::percent_decode_str(&name).decode_utf8();
    key.ok()?
        .parse()
        .ok()
        .filter(|_| matches!(rank, "90" | "91"))
}

fn settings(config: &NodeConfig, profile: &Profile, facts: &Facts) -> Settings {
    let own = Settings::from_iter(config.sysctls.iter().map(|(key, sysctl)| {
        let setting = match sysctl {
            kernel::Sysctl::Long(long) if long.optional => {
                Setting::exactly(&long.value, Need::Optional)
            }
            kernel::Sysctl::Long(long) => Setting::exactly(&long.value, Need::Required),
            kernel::Sysctl::Short(value) => Setting::exactly(value, Need::Required),
        };
        (key.dotted(), setting)
    }));
    let turns_off = |key: &str| value_for(&own, &SysctlKey::known(key)) == Some("0");

    let mut ours = match config.runs_kubelet() && config.defaults.kernel {
        true => for_kubernetes(config, facts),
        false => Settings::new(),
    };
    for (key, value) in tuning::sysctls(&config.tuning) {
        let setting = Setting::exactly(&value, Need::Required);
        ours.insert(SysctlKey::known(key), setting);
    }
    let forwarding = SysctlKey::known(IPV6_FORWARDING);
    let forwards = value_for(&own, &forwarding).or(value_for(&ours, &forwarding)) == Some("1");
    if forwards
        && !turns_off("net.ipv6.conf.all.accept_ra")
        && !turns_off("net.ipv6.conf.default.accept_ra")
    {
        ours.extend(keep_advertised_routes(facts));
    }
    if turns_off(IPV4_ALL_FORWARDING) {
        ours.remove(&SysctlKey::known(IPV4_FORWARDING));
    }
    // A key of ours would win over the operator's pattern.
    ours.retain(|key, _| value_for(&own, key).is_none());
    for (key, value) in &profile.optional_sysctls {
        ours.insert(key.clone(), Setting::exactly(value, Need::Optional));
    }
    ours.extend(own);
    ours
}

fn value_for<'a>(settings: &'a Settings, key: &SysctlKey) -> Option<&'a str> {
    let by_pattern = || settings.iter().rfind(|(pattern, _)| pattern.covers(key));
    let setting = settings.get(key).or_else(|| Some(by_pattern()?.1))?;
    Some(setting.value.trim())
}

fn for_kubernetes(config: &NodeConfig, facts: &Facts) -> Settings {
    let bridge = config.network.bridge_ranges();
    let cluster = &config.cluster;
    let mut ranges = bridge
        .chain(&cluster.pod_cidrs)
        .chain(&cluster.service_cidrs);
    let ipv6 = ranges.any(|range| range.0.addr().is_ipv6());
    let switches = [
        (IPV4_FORWARDING, Need::Required, true),
        (IPV6_FORWARDING, Need::Required, ipv6),
        ("net.bridge.bridge-nf-call-iptables", Need::Optional, true),
        ("net.bridge.bridge-nf-call-ip6tables", Need::Optional, true),
    ];
    let mut settings: Settings = (switches.into_iter())
        .filter(|(.., wanted)| *wanted)
        .map(|(key, need, _)| (SysctlKey::known(key), Setting::exactly("1", need)))
        .collect();
    if !facts.container {
        settings.extend(inotify_limits(facts));
        if config.kubelet.chosen()["protectKernelDefaults"] == true {
            settings.extend(expected_by_kubelet());
        }
    }
    settings
}

/// With `protectKernelDefaults`, kubelet exits where it would otherwise have set one of these.
fn expected_by_kubelet() -> [(SysctlKey, Setting); 6] {
    [
        ("kernel.keys.root_maxbytes", "25000000"),
        ("kernel.keys.root_maxkeys", "1000000"),
        ("kernel.panic", "10"),
        ("kernel.panic_on_oops", "1"),
        ("vm.overcommit_memory", "1"),
        ("vm.panic_on_oom", "0"),
    ]
    .map(|(key, value)| {
        let setting = Setting {
            // kubelet wants them without that key too, and sets them only when it starts.
            retention: Some(Retention::Kept),
            ..Setting::exactly(value, Need::Required)
        };
        (SysctlKey::known(key), setting)
    })
}

/// The kernel's own limits run out at a few dozen pods. Higher ones than these are kept.
fn inotify_limits(facts: &Facts) -> [(SysctlKey, Setting); 2] {
    // The kernel's default grows with the memory, up to the higher of these.
    let watches = match facts.memory_bytes > 32 << 30 {
        true => 1_048_576,
        false => 524_288,
    };
    [("max_user_instances", 8192), ("max_user_watches", watches)].map(|(name, least)| {
        let key = SysctlKey::known(&format!("fs.inotify.{name}"));
        let theirs = facts.kernel.boot_numbers.get(&key).copied();
        let value = theirs.unwrap_or_default().max(least).to_string();
        let setting = Setting {
            bound: Bound::AtLeast,
            ..Setting::exactly(&value, Need::Optional)
        };
        (key, setting)
    })
}

/// An interface that forwards ignores router advertisements, unless its `accept_ra` is 2. Pods'
/// interfaces never get that, since a pod could then pose as the node's router.
fn keep_advertised_routes(facts: &Facts) -> impl Iterator<Item = (SysctlKey, Setting)> {
    let uplinks = facts.kernel.advertised_uplinks.clone();
    let uplinks = uplinks.unwrap_or_else(|| USUAL_UPLINKS.map(String::from).into());
    uplinks.into_iter().filter_map(|uplink| {
        let key: SysctlKey = format!("net/ipv6/conf/{uplink}/accept_ra").parse().ok()?;
        let setting = Setting {
            // An uplink is not seen while its route is missing, and needs this to get the route back.
            retention: Some(Retention::Kept),
            ..Setting::exactly("2", Need::Optional)
        };
        Some((key.dotted(), setting))
    })
}

#[test]
fn a_files_name_gives_its_key() {
    let key = |name: &str| sysctl_of_file(&format!("/etc/sysctl.d/{name}.conf"));
    let pattern = key("91-nodeboot-net.ipv4.conf.eth%2A+7.rp_filter").unwrap();
    assert_eq!(&*pattern, "net.ipv4.conf.eth*/7.rp_filter");
    assert_eq!(key("50-nodeboot-a.b"), None);
}
