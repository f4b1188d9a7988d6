//! CPU and topology policies, huge pages, graceful shutdown, and runc's protection.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::oneshot::{self, Oneshot, shell};
use super::resource::{Kind, ResourceId, Spec};
use super::unit_file::{self, UnitFile};
use super::{Builder, cloud, command_line, containerd};
use crate::config::tuning::{GracefulShutdown, Tuning};
use crate::config::versions::Program;
use crate::config::{NodeConfig, at};
use crate::facts::Facts;
use crate::types::Sha256;

const KUBELET: &str = "kubelet.service";
pub(super) const POLICIES: &str = "/etc/systemd/system/kubelet.service.d/nodeboot-policies.conf";

/// The kernel reports success even if it allocates fewer pages, so the count is read back.
const SET_PAGES: &str = r#"echo "$1" >"$2"; read -r got <"$2"; [ "$got" = "$1" ] || { echo "$2 is $got, not $1: reboot, or ask for fewer pages"; exit 1; }"#;
const FORGET_STALE_STATE: &str = r#"mkdir -p "$1"; cd "$1"; [ "$(cat nodeboot-policies 2>/dev/null)" = "$2" ] || { rm -f cpu_manager_state memory_manager_state; echo "$2" >nodeboot-policies; }"#;

pub fn render(config: &NodeConfig, facts: &Facts, out: &mut Builder) {
    let tuning = &config.tuning;
    out.begin(at!["tuning"]);
    huge_pages(tuning, facts, out);
    let default = cloud::default_shutdown(config, facts).filter(|_| config.defaults.kubelet);
    if let Some(shutdown) = tuning.graceful_shutdown.or(default) {
        // kubelet's own drop-in loses to that of unattended-upgrades, which allows 30 s.
        let seconds = shutdown.period.0.as_secs() + 1;
        let delay = UnitFile::section("Login").set("InhibitDelayMaxSec", &seconds.to_string());
        let logind = UnitFile::section("Unit")
            .set("Wants", "systemd-logind.service")
            .set("After", "systemd-logind.service");
        for file in [
            delay.at("/etc/systemd/logind.conf.d/zz-nodeboot.conf"),
            logind.named_dropin(KUBELET, "nodeboot-shutdown"),
        ] {
            let file = out.add(file);
            out.add_input(&file, &ResourceId::unit(KUBELET));
        }
    }
    if tuning.immutable_runc {
        let runc = containerd::runc(config).ok_or("needs an asset `runc` that installs one file");
        if let Some(path) = out.checked(at!["tuning", "immutableRunc"], runc) {
            let asset = ResourceId::new(Kind::Asset, Program::Runc.asset());
            out.add_after(Spec::Immutable(path.clone()), vec![asset]);
        }
    }
}

fn huge_pages(tuning: &Tuning, facts: &Facts, out: &mut Builder) {
    let sizes = tuning.huge_pages.iter();
    let mut pages: Vec<_> = sizes.map(|(size, n)| (size.kibibytes(), *n)).collect();
    if pages.is_empty() {
        return;
    }
    let wanted = (pages.iter()).map(|(size, count)| u128::from(*size) * u128::from(*count) * 1024);
    // Except on the running machine, the memory size in the facts is only a guess.
    if facts.running && wanted.sum::<u128>() >= facts.memory_bytes.into() {
        let message = "these would take all of the machine's memory";
        return out.problem(at!["tuning", "hugePages"], message);
    }
    // The largest first, while memory is least broken up.
    pages.sort_by(|a, b| b.cmp(a));
    let set = |(size, count): (u64, u32)| {
        let file = format!("/sys/kernel/mm/hugepages/hugepages-{size}kB/nr_hugepages");
        ("ExecStart", shell(SET_PAGES, &[&count.to_string(), &file]))
    };
    let commands: Vec<_> = pages.into_iter().map(set).collect();
    let unit = Oneshot::new("hugepages", "Huge pages", &oneshot::SERVICES);
    let unit = unit.add(&commands, Vec::new(), Vec::new(), out);
    // kubelet counts them when it starts.
    let file = ResourceId::new(Kind::File, unit_file::path(&unit.name));
    out.add_input(&file, &ResourceId::unit(KUBELET));
}

/// The sysctls that the section stands for.
pub fn sysctls(tuning: &Tuning) -> Vec<(&'static str, String)> {
    let conntrack = tuning.conntrack_max.map(|max| max.to_string());
    let ports = Some(port_list(tuning)).filter(|list| !list.is_empty());
    let conntrack = conntrack.map(|max| ("net.netfilter.nf_conntrack_max", max));
    let ports = ports.map(|list| ("net.ipv4.ip_local_reserved_ports", list));
    conntrack.into_iter().chain(ports).collect()
}

/// Sorted and merged, as the kernel reads it back.
fn port_list(tuning: &Tuning) -> String {
    let ports = tuning.reserved_ports.iter().flat_map(|range| range.ports());
    let ports = Vec::from_iter(ports.collect::<BTreeSet<_>>());
    let runs = ports.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// Adds to a KubeletConfiguration.
pub fn extend_settings(tuning: &Tuning, settings: &mut Value) {
    if let Some(manager) = &tuning.cpu_manager {
        settings["cpuManagerPolicy"] = json!(manager.policy);
        if !manager.options.is_empty() {
            settings["cpuManagerPolicyOptions"] = json!(manager.options);
        }
        if let Some(cpus) = &manager.reserved_cpus {
            settings["reservedSystemCPUs"] = json!(cpus);
        }
    }
    if let Some(manager) = tuning.topology_manager {
        settings["topologyManagerPolicy"] = json!(manager.policy);
        settings["topologyManagerScope"] = json!(manager.scope);
    }
    if let Some(shutdown) = tuning.graceful_shutdown {
        set_shutdown(shutdown, settings);
    }
}

pub fn set_shutdown(shutdown: GracefulShutdown, settings: &mut Value) {
    let seconds = |span: Duration| json!(format!("{}s", span.as_secs()));
    let critical = (shutdown.critical_pods).map_or(shutdown.period.0 / 3, |span| span.0);
    settings["shutdownGracePeriod"] = seconds(shutdown.period.0);
    settings["shutdownGracePeriodCriticalPods"] = seconds(critical);
}

/// Identifies the policies of kubelet's CPU and memory managers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Policies {
    /// kubelet's directory.
    pub dir: String,
    pub stamp: String,
}

impl Policies {
    /// The files in `dir` that [`FORGET_STALE_STATE`] names.
    pub const STAMP_FILE: &str = "nodeboot-policies";
    pub const STATE_FILES: [&str; 2] = ["cpu_manager_state", "memory_manager_state"];
}

/// A drop-in for kubelet, which refuses to start on the state of another policy or of other CPUs.
/// Every node has it, since going back to no policy is such a change too.
pub fn forget_stale_state(
    settings: &Value,
    flags: &[String],
    facts: &Facts,
    out: &mut Builder,
) -> ResourceId {
    let flag = |name: &str| command_line::flag_value(flags, name);
    let either = |name, key: &str| flag(name).map_or(settings[key].clone(), Value::from);
    let mut policies = Vec::new();
    if either("cpu-manager-policy", "cpuManagerPolicy") == "static" {
        policies.push(json!([
            facts.cpus,
            either("cpu-manager-policy-options", "cpuManagerPolicyOptions"),
            either("reserved-cpus", "reservedSystemCPUs"),
            [flag("kube-reserved"), flag("system-reserved")],
            settings["kubeReserved"]["cpu"],
            settings["systemReserved"]["cpu"],
        ]));
    }
    if either("memory-manager-policy", "memoryManagerPolicy") == "Static" {
        let reserved = either("reserved-memory", "reservedMemory");
        policies.push(json!([facts.memory_bytes >> 30, reserved]));
    }
    let stamp = match policies.is_empty() {
        true => "none".into(),
        false => Sha256::of(json!(policies).to_string().as_bytes()).to_string(),
    };
    let dir = flag("root-dir").unwrap_or("/var/lib/kubelet");
    let forget = shell(FORGET_STALE_STATE, &[dir, &stamp]);
    let dir = dir.into();
    out.resources.kubelet_policies = Some(Policies { dir, stamp });
    let file = UnitFile::section("Service").another_command("ExecStartPre", &forget);
    out.add(file.at(POLICIES))
}

/// Whether kubelet keeps its state when one such drop-in replaces another. Each ends with kubelet's
/// directory and the stamp of its policies, however the script before them is worded.
pub fn have_same_policies(one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(|text| text.lines().rev().take(2));
    one.eq(other)
}
