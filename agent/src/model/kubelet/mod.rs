//! kubelet: its config, its flags and its unit.

mod authorization;
mod conflicts;
mod credential_providers;
mod empty_certificates;
mod identity;
mod reservations;
mod rules;

use serde_json::{Value, json};

pub(super) use credential_providers::render as render_credential_providers;
pub use identity::{node_addresses, node_name};

use super::command_line::{self, CommandLine};
use super::join::{self, Access};
use super::resource::{Check, Command, Component, Entry, Kind, ResourceId, Unit};
use super::{
    Builder, assets, cloud, containerd, discovery, disks, formats, kernel, oneshot, os, profile,
    proxy, tuning, units,
};
use crate::config::kubelet::{Choices, REMOVED_FLAGS};
use crate::config::node::Swap;
use crate::config::profile::{Layout, Profile, Settings};
use crate::config::versions::Program;
use crate::config::{NodeConfig, at};
use crate::facts::{CgroupDriver, Facts};
use crate::types::{DnsName, Known, Mode, STRONG_CIPHER_SUITES, UnitName};

pub const UNIT: &str = "kubelet.service";
pub const MANIFESTS: &str = "/etc/kubernetes/manifests";

/// What other subjects have prepared for kubelet.
pub struct Setup {
    pub access: Option<Access>,
    pub proxy: Option<proxy::Environment>,
    pub base: ResourceId,
    /// False for a config that the node saved, which newer checks must not refuse.
    pub is_new: bool,
}

pub fn render(
    config: &NodeConfig,
    profile: &Profile,
    facts: &Facts,
    setup: Setup,
    out: &mut Builder,
) {
    out.begin_component(at!["kubelet"], Component::Kubelet);
    let Some(binary) = assets::binary(config, Program::Kubelet, "kubelet", out) else {
        return;
    };
    let version = config.version(Program::Kubelet);
    let is_checked = profile.settings == Settings::Checked;
    let choices = match is_checked {
        true => Choices::of(&config.kubelet, version, &mut out.findings),
        false => Choices::verbatim(&config.kubelet),
    };
    check(config, facts, out);
    let access = setup.access.as_ref();
    let command = Command {
        program: binary.path,
        arguments: flags(config, profile, facts, &choices, access, out),
    };
    let mut settings = match config.defaults.kubelet {
        true => defaults(config, profile, facts, access, &command.arguments),
        false => json!({}),
    };
    extend_from_other_sections(config, facts, &mut settings);
    settings["apiVersion"] = json!("kubelet.config.k8s.io/v1beta1");
    settings["kind"] = json!("KubeletConfiguration");
    formats::overlay(&mut settings, &choices.config);
    if is_checked {
        let findings = &mut out.findings;
        let taints = identity::taints(config, &choices, findings);
        if !taints.is_empty() {
            settings["registerWithTaints"] = json!(taints);
        }
        let effective = choices.effective(settings.clone());
        conflicts::check_fields(config, profile, facts, &choices, &effective, findings);
        let rules = rules::Rules {
            settings: &effective,
            choices: &choices,
            series: version.map(|version| version.series()),
            facts,
            findings,
        };
        rules.check();
    }
    if setup.is_new && is_checked && config.control_plane.is_none() {
        let checked = authorization::check(&settings, &json!(choices.config), &command.arguments);
        out.checked(at!["kubelet"], checked);
    }

    let path = config_path(config, profile);
    let mut file = Entry::file(path, formats::yaml(&settings));
    if is_checked {
        file = file.with_mode(Mode::PRIVATE);
    }
    let file = out.add(file);
    let text = include_str!("../../../../units/kubelet.service");
    let mut inputs = vec![
        file.clone(),
        tuning::forget_stale_state(&settings, &command.arguments, facts, out),
        empty_certificates::repair(&command.arguments, out),
    ];
    inputs.extend(units::unless_given(&config.units, UNIT, text, out));
    inputs.extend(binary.asset);
    let flags_file = profile.layout.kubelet_flags;
    let mut service = profile::start(&command, flags_file, &mut inputs, out);
    let mut tls_bootstrap = None;
    if let Some(access) = setup.access {
        inputs.extend(access.inputs);
        if access.bootstrap_kubeconfig.is_some() && settings["rotateCertificates"] == true {
            // kubelet writes this file anew from the bootstrap one, so that a changed endpoint or
            // CA takes effect. Its certificate is kept elsewhere, so it does not enrol again.
            let forget = oneshot::command("/bin/rm", &["-f", join::KUBECONFIG]);
            service = service.command("ExecStartPre", &forget);
            tls_bootstrap = name_to_bootstrap(config, facts, &command.arguments);
        }
    }
    let mut after = Vec::new();
    if config.cluster.identity {
        let enrol;
        (enrol, after) = join::enrolment(facts, out);
        service = service.another_command("ExecStartPre", &enrol);
    }
    if let Some(proxy) = setup.proxy {
        service = proxy.attach(service, &mut inputs);
    }
    inputs.push(out.add(service.dropin(UNIT)));

    after.extend(out.ids(|resource| resource.id.kind == Kind::Image));
    let manifests = out.add(Entry::dir(MANIFESTS));
    after.extend([setup.base, containerd::unit(), manifests]);
    let unit = Unit {
        check: Some(dry_run(command, file, path)),
        tls_bootstrap,
        ..Unit::started(UnitName::known(UNIT), inputs)
    };
    out.add_after(unit, after);
}

/// `None` unless it is certain what kubelet would ask for, where it would keep that, and when.
fn name_to_bootstrap(config: &NodeConfig, facts: &Facts, flags: &[String]) -> Option<String> {
    let is_usual = ["cert-dir", "bootstrap-kubeconfig", "rotate-certificates"]
        .iter()
        .all(|flag| config.kubelet.flag(flag).is_none());
    let name = command_line::flag_value(flags, "hostname-override")?;
    let name: DnsName = name.parse().ok()?;
    // The control plane holds a name for 30 s, and the Node must be there by then.
    let may_start_late = config.units.iter().any(|unit| {
        let mut texts = (unit.content.iter()).chain(unit.dropins.iter().map(|it| &it.content));
        *unit.name == *UNIT || texts.any(|text| text.contains(UNIT))
    });
    // The balancer learns its back ends from the daemon, after this run.
    let has_api = config.cluster.endpoint.is_some()
        || !discovery::control_plane_addresses(config, facts).is_empty();
    (is_usual && has_api && !may_start_late && !config.cluster.identity).then(|| name.to_string())
}

/// kubelet has no dry run. It validates its flags and its config, and then takes its lock file
/// before it touches anything. So it is given a lock file that cannot exist.
fn dry_run(command: Command, file: ResourceId, path: &str) -> Check {
    let flag = |name| command_line::flag_value(&command.arguments, name);
    let arguments: &[&str] = match flag("config") == Some(path) && flag("config-dir").is_none() {
        true => &[
            "--config=/dev/stdin",
            "--lock-file=/dev/null/trial",
            // It would make a certificate, and read a CA that may not be written yet.
            "--tls-cert-file=/dev/null",
            "--tls-private-key-file=/dev/null",
            "--client-ca-file=",
        ],
        // Its other files are not in place yet. It parses its flags before it prints its version.
        false => &["--version"],
    };
    Check {
        arguments: arguments.iter().map(ToString::to_string).collect(),
        command,
        input: Some(file),
        expected_error: Some("unable to acquire file lock"),
    }
}

/// The default is never on a disk that may come back blank.
fn config_path(config: &NodeConfig, profile: &Profile) -> &'static str {
    match profile.layout.kubelet_config {
        path @ Layout::KUBELET_CONFIG if disks::holds(config, path) => {
            "/etc/kubernetes/kubelet-config.yaml"
        }
        path => path,
    }
}

fn check(config: &NodeConfig, facts: &Facts, out: &mut Builder) {
    let series = config.version(Program::Kubelet).map(|it| it.series());
    for (flag, (major, minor)) in REMOVED_FLAGS {
        let is_gone = series.unwrap_or((1, 31)) >= (major, minor);
        if is_gone && config.kubelet.flag(flag).is_some() {
            let message =
                format!("kubelet lost this flag in {major}.{minor} and would not start; remove it");
            out.problem(at!["kubelet", "flags", flag], message);
        }
    }
    let follows_host = config.defaults.kubelet && config.kubelet.chosen()["resolvConf"].is_null();
    if facts.resolv_conf.is_none() && follows_host {
        let message = "/etc/resolv.conf has only loopback name servers, which pods cannot reach; \
                       name a file that has the real ones";
        out.problem(at!["kubelet", "config", "resolvConf"], message);
    }
}

/// The host's, unless the operator chose one. containerd must use the same.
pub fn cgroup_driver(config: &NodeConfig, facts: &Facts) -> CgroupDriver {
    serde_json::from_value(config.kubelet.chosen()["cgroupDriver"].take())
        .unwrap_or(facts.cgroup_driver)
}

fn defaults(
    config: &NodeConfig,
    profile: &Profile,
    facts: &Facts,
    access: Option<&Access>,
    flags: &[String],
) -> Value {
    let mut settings = json!({
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": access.is_some()},
        },
        "authorization": {"mode": authorization::default_mode(flags)},
        "readOnlyPort": 0,
        "tlsCipherSuites": STRONG_CIPHER_SUITES,
        "cgroupDriver": cgroup_driver(config, facts),
        "containerRuntimeEndpoint": format!("unix://{}", containerd::socket(config, profile)),
        "staticPodPath": MANIFESTS,
        "resolvConf": facts.resolv_conf,
        "failSwapOn": kernel::swap(config, facts) == Swap::Off,
        "serializeImagePulls": false,
        "kubeReserved": reservations::reserved(facts),
        "evictionHard": reservations::eviction_thresholds(facts),
    });
    if let Some(access) = access {
        settings["authentication"]["x509"] = json!({"clientCAFile": join::CA});
        settings["clusterDNS"] = json!(config.cluster.dns());
        settings["clusterDomain"] = json!(config.cluster.domain());
        settings["rotateCertificates"] = json!(access.bootstrap_kubeconfig.is_some());
    }
    if facts.cgroup_version == 1 {
        // From 1.35 on, kubelet refuses such a host unless it is told otherwise.
        settings["failCgroupV1"] = json!(false);
    }
    if discovery::is_nodeboot_cluster(config, facts) {
        // The control plane approves it, and its API servers accept no other.
        settings["serverTLSBootstrap"] = json!(true);
    }
    cloud::extend_settings(config, facts, &mut settings);
    if facts.os.has_read_only_usr() {
        settings["volumePluginDir"] = json!("/var/lib/kubelet/volumeplugins");
    }
    settings
}

/// Adds what the operator has asked for outside the `kubelet` section.
fn extend_from_other_sections(config: &NodeConfig, facts: &Facts, settings: &mut Value) {
    let cluster = &config.cluster;
    if !cluster.dns.is_empty() {
        settings["clusterDNS"] = json!(cluster.dns);
    }
    if let Some(domain) = &cluster.domain {
        settings["clusterDomain"] = json!(domain);
    }
    if let Some(swap) = config.node.swap {
        settings["failSwapOn"] = json!(swap == Swap::Off);
    }
    if config.is_hardened() {
        settings["seccompDefault"] = json!(true);
        settings["podPidsLimit"] = json!(4096);
    }
    let capacity = facts.cloud.as_ref().and_then(|it| it.pod_capacity);
    if let Some((vpc, capacity)) = config.network.aws_vpc.zip(capacity) {
        settings["maxPods"] = json!(cloud::max_pods(vpc, capacity));
    }
    os::extend_settings(&config.os, settings);
    tuning::extend_settings(&config.tuning, settings);
}

fn flags(
    config: &NodeConfig,
    profile: &Profile,
    facts: &Facts,
    choices: &Choices,
    access: Option<&Access>,
    out: &mut Builder,
) -> Vec<String> {
    let mut flags = CommandLine::default();
    flags.set("config", config_path(config, profile));
    credential_providers::extend_flags(config, profile, &mut flags);
    if let Some(access) = access {
        flags.set("kubeconfig", join::KUBECONFIG);
        flags.set_list("bootstrap-kubeconfig", access.bootstrap_kubeconfig);
    }
    if config.cluster.external_cloud_provider {
        flags.set("cloud-provider", "external");
    }

    if profile.settings == Settings::AsGiven {
        return flags.with(&choices.flags);
    }
    let findings = &mut out.findings;
    conflicts::check_flags(config, &flags.words(), findings);
    if let Err(why) = identity::check_address_flag(config, facts) {
        findings.refuse_new(at!["kubelet", "flags", "node-ip"], why);
    }
    let name = identity::checked_name(config, facts, findings);
    let labels = identity::labels(config, facts, name.as_ref(), findings).into_iter();
    let labels = labels.map(|(key, value)| format!("{key}={value}"));
    let addresses = match config.defaults.kubelet {
        true => node_addresses(config, facts),
        false => config.node.addresses.clone(),
    };
    flags
        .set_list("hostname-override", name.as_ref())
        .set_list("node-ip", addresses)
        .set_list("node-labels", labels);
    let mut given = choices.flags.clone();
    // The flags that were just set include the operator's values of these.
    given.retain(|flag, _| match &**flag {
        "node-labels" => false,
        "hostname-override" => name.is_none() || config.kubelet.flag(flag) == Some(""),
        _ => true,
    });
    flags.with(&given)
}
