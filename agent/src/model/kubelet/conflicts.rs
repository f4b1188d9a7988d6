//! kubelet's settings that would undo something that the rest of the node relies on.

use serde_json::Value;

use super::MANIFESTS;
use crate::config::kubelet::Choices;
use crate::config::profile::Profile;
use crate::config::{Findings, NodeConfig, at};
use crate::facts::Facts;
use crate::model::command_line::flag_value;
use crate::model::{balancer, containerd, discovery, disks};

const ROOT: &str = "/var/lib/kubelet";
const POD_LOGS: &str = "/var/log/pods";

/// `ours` is the command line without the operator's flags.
pub fn check_flags(config: &NodeConfig, ours: &[String], findings: &mut Findings) {
    let own = |name| flag_value(ours, name);
    let mut require = |name: &str, needed: Option<&str>, why: &str| {
        if let (Some(given), Some(needed)) = (config.kubelet.flag(name), needed)
            && given.trim_end_matches('/') != needed
        {
            let message = format!("must stay {needed}; remove the flag: {why}");
            findings.refuse_new(at!["kubelet", "flags", name], message);
        }
    };
    let why = "put the settings under `kubelet.config`";
    require("config", own("config"), why);
    let why = "`cluster` needs it there";
    require("kubeconfig", own("kubeconfig"), why);
    require("bootstrap-kubeconfig", own("bootstrap-kubeconfig"), why);
    let certificates = own("kubeconfig").and(Some("/var/lib/kubelet/pki"));
    require("cert-dir", certificates, why);
    let why = "`cluster.externalCloudProvider` asks for that";
    require("cloud-provider", own("cloud-provider"), why);
    let why = "`kubelet.credentialProviders` needs it there";
    for name in [
        "image-credential-provider-config",
        "image-credential-provider-bin-dir",
    ] {
        require(name, own(name), why);
    }
    let why = "`disks` mounts kubelet's disk there";
    require("root-dir", disks::holds(config, ROOT).then_some(ROOT), why);
}

pub fn check_fields(
    config: &NodeConfig,
    profile: &Profile,
    facts: &Facts,
    choices: &Choices,
    effective: &Value,
    findings: &mut Findings,
) {
    let text = |field: &str| effective[field].as_str();
    let is_control_plane = config.control_plane.is_some();
    let domain = config.cluster.domain();
    for (field, needed, why) in [
        (
            "staticPodPath",
            is_control_plane.then_some(MANIFESTS),
            "the control plane's pods are there",
        ),
        (
            "podLogsDir",
            disks::holds(config, POD_LOGS).then_some(POD_LOGS),
            "`disks` mounts the logs' disk there",
        ),
        (
            "clusterDomain",
            (is_control_plane || config.cluster.domain.is_some()).then_some(domain),
            "the cluster's domain is set as `cluster.domain`",
        ),
    ] {
        if let (Some(given), Some(needed)) = (text(field), needed)
            && given.trim_end_matches(['/', '.']) != needed
        {
            let message = format!("must stay {needed}, since {why}");
            findings.refuse_new(choices.place(&[field]), message);
        }
    }
    let has_certificate = effective["serverTLSBootstrap"] == true
        || text("tlsCertFile").is_some_and(|it| !it.is_empty());
    if discovery::is_nodeboot_cluster(config, facts) && !has_certificate {
        findings.refuse_new(
            choices.place(&["serverTLSBootstrap"]),
            "this cluster's API servers do not trust a self-signed kubelet, so `kubectl logs` would \
             fail; remove this, or give a `tlsCertFile` from the cluster's CA",
        );
    }
    if containerd::other_runtime(config, profile).is_some() {
        let socket = containerd::socket(config, profile);
        let message =
            format!("is not the containerd that nodeboot sets up and watches, at {socket}");
        findings.warn(choices.place(&["containerRuntimeEndpoint"]), message);
    }
    let dns = &config.cluster.dns;
    if !is_control_plane && !dns.is_empty() && effective["clusterDNS"] != serde_json::json!(dns) {
        let message = "overrides `cluster.dns`; give only one of them";
        findings.warn(choices.place(&["clusterDNS"]), message);
    }
    check_ports(config, facts, choices, effective, findings);
}

fn check_ports(
    config: &NodeConfig,
    facts: &Facts,
    choices: &Choices,
    effective: &Value,
    findings: &mut Findings,
) {
    let mut taken: Vec<(u64, &str)> = Vec::new();
    if discovery::is_nodeboot_cluster(config, facts) {
        taken.push((balancer::PORT.into(), "nodeboot's balancer"));
    }
    if config.control_plane.is_some() {
        taken.push((discovery::API_PORT.into(), "the API server"));
    }
    for (field, default) in [("port", 10250), ("healthzPort", 10248), ("readOnlyPort", 0)] {
        let port = effective[field].as_u64().unwrap_or(default);
        if let Some((_, user)) = taken.iter().find(|(other, _)| *other == port && port != 0) {
            let message = format!("`{field}` and {user} cannot both have the port {port}");
            findings.refuse_new(choices.place(&[field, user]), message);
        }
        taken.push((port, field));
    }
}
