//! The rules between the operator's flags, and between them and the rest of the config.

use std::net::IpAddr;

use super::OwnFlags;
use crate::config::cluster::ProxyMode;
use crate::config::control_plane::ControlPlane;
use crate::config::{Findings, NodeConfig, at};
use crate::types::go_duration;

/// A program does not start without these, or nobody can reach it.
const REQUIRED: &str = "client-ca-file tls-cert-file tls-private-key-file kubeconfig etcd-servers
    etcd-cafile etcd-certfile etcd-keyfile service-account-issuer
    kubelet-client-certificate kubelet-client-key";

/// The rest of the cluster is set up for nodeboot's values of these. Others may work too.
const RELIED_ON: &str = "client-ca-file requestheader-client-ca-file kubeconfig master etcd-servers
    etcd-cafile etcd-certfile etcd-keyfile encryption-provider-config root-ca-file
    kubelet-certificate-authority kubelet-client-certificate kubelet-client-key
    proxy-client-cert-file proxy-client-key-file service-account-signing-key-file
    service-account-private-key-file cluster-signing-cert-file cluster-signing-key-file";

/// The rules that hold for each of the three programs.
pub fn common(flags: &OwnFlags, plane: &ControlPlane, findings: &mut Findings) {
    let program = flags.program.name();
    for name in REQUIRED.split_whitespace().filter(|it| flags.removes(it)) {
        let message = format!("{program} cannot work without this flag; leave it out of `flags`");
        flags.refuse(name, message, findings);
    }
    for name in RELIED_ON.split_whitespace().filter(|it| flags.has(it)) {
        let message = "takes the place of what nodeboot set up from the cluster's own keys, \
                       and nodeboot cannot check that the cluster works with it";
        findings.warn(flags.place(name), message);
    }
    together(flags, ["tls-cert-file", "tls-private-key-file"], findings);
    if flags.is_off("leader-elect") && plane.members.len() > 1 {
        let message =
            format!("every control-plane node's {program} would act at once; leave the flag out");
        flags.refuse("leader-elect", message, findings);
    }
    let timings = [
        ("leader-elect-lease-duration", 15.0),
        ("leader-elect-renew-deadline", 10.0),
        ("leader-elect-retry-period", 2.0),
    ];
    let [lease, renew, retry] = timings
        .map(|(name, default)| (flags.get(name).and_then(go_duration::seconds)).unwrap_or(default));
    if let Some((name, _)) = timings.iter().find(|(name, _)| flags.has(name))
        && !flags.is_off("leader-elect")
        && !(lease > renew && renew > 1.2 * retry && retry > 0.0)
    {
        let message = format!(
            "{program} needs `leader-elect-lease-duration` ({lease}s) above \
             `leader-elect-renew-deadline` ({renew}s), and that above 1.2 times \
             `leader-elect-retry-period` ({retry}s)"
        );
        flags.refuse(name, message, findings);
    }
}

fn together(flags: &OwnFlags, [one, other]: [&str; 2], findings: &mut Findings) {
    for (given, missing) in [(one, other), (other, one)] {
        if flags.has(given) && !flags.has(missing) {
            flags.refuse(given, format!("needs the flag `{missing}` too"), findings);
        }
    }
}

pub fn controller_manager(flags: &OwnFlags, findings: &mut Findings) {
    let name = "use-service-account-credentials";
    if flags.is_off(name) || flags.removes(name) {
        let message = "RBAC would then deny the controllers their work; leave the flag out";
        flags.refuse(name, message, findings);
    }
    let signers = [
        "kube-apiserver-client",
        "kubelet-client",
        "kubelet-serving",
        "legacy-unknown",
    ];
    for signer in signers {
        let [certificate, key] =
            ["cert", "key"].map(|part| format!("cluster-signing-{signer}-{part}-file"));
        together(flags, [&certificate, &key], findings);
        let general = ["cluster-signing-cert-file", "cluster-signing-key-file"];
        if flags.has(&certificate) && !general.iter().all(|name| flags.removes(name)) {
            let message = "excludes two of nodeboot's flags; write \
                           `cluster-signing-cert-file: []` and `cluster-signing-key-file: []`, \
                           and give each of the four signers its files";
            flags.refuse(&certificate, message, findings);
        }
    }
}

pub fn api_server(
    flags: &OwnFlags,
    config: &NodeConfig,
    plane: &ControlPlane,
    findings: &mut Findings,
) {
    let mut refuse = |holds: bool, name: &str, message: &str| {
        if holds {
            flags.refuse(name, message, findings);
        }
    };
    refuse(
        (flags.parsed::<IpAddr>("bind-address")).is_some_and(|ip| !ip.is_unspecified()),
        "bind-address",
        "the node's own programs reach the API server at 127.0.0.1, and other nodes at this \
         node's address; leave the flag out, and limit who reaches the port with a firewall",
    );
    refuse(
        flags.has("tls-cert-file"),
        "tls-cert-file",
        "nodes trust only the certificate that nodeboot issues; serve yours beside it with \
         `controlPlane.apiCertificates`",
    );
    refuse(
        flags.is_off("anonymous-auth"),
        "anonymous-auth",
        "kubelet's probes are anonymous, so it would keep restarting the API server. From \
         Kubernetes 1.32, give the flag `authentication-config` a file with \
         `anonymous: {enabled: true, conditions: [{path: /livez}, {path: /readyz}]}` instead",
    );
    let is_off = |name| flags.is_off(name) || flags.removes(name);
    refuse(
        is_off("enable-bootstrap-token-auth") && !plane.tokens.is_empty(),
        "enable-bootstrap-token-auth",
        "no worker could join with `controlPlane.tokens`; leave the flag out",
    );
    refuse(
        is_off("allow-privileged") && config.cluster.kube_proxy.mode != Some(ProxyMode::Off),
        "allow-privileged",
        "kube-proxy is privileged; leave the flag out, and use `admission.podSecurity`",
    );
    refuse(
        (flags.parsed::<f64>("goaway-chance")).is_some_and(|it| !(0.0..=0.02).contains(&it)),
        "goaway-chance",
        "must be from 0 to 0.02",
    );
    let lifetime = flags.get("service-account-max-token-expiration");
    refuse(
        (lifetime.and_then(go_duration::seconds)).is_some_and(|it| it != 0.0 && it < 3600.0),
        "service-account-max-token-expiration",
        "must be at least `1h`",
    );
    refuse(
        flags.has("service-account-signing-endpoint")
            && !flags.removes("service-account-signing-key-file"),
        "service-account-signing-endpoint",
        "excludes two of nodeboot's flags; write `service-account-signing-key-file: []` and \
         `service-account-key-file: []`",
    );
    for name in [
        "service-account-signing-key-file",
        "service-account-key-file",
    ] {
        refuse(
            flags.removes(name) && !flags.has("service-account-signing-endpoint"),
            name,
            "kube-apiserver does not start without this flag; leave it out of `flags`",
        );
    }
    authentication(flags, plane, findings);
    authorization(flags, findings);
    admission(flags, plane, findings);
    audit(flags, plane, findings);
}

fn authentication(flags: &OwnFlags, plane: &ControlPlane, findings: &mut Findings) {
    let oidc_flag = flags.starting_with("oidc-");
    if flags.has("authentication-config") && (plane.oidc.is_some() || oidc_flag.is_some()) {
        let message = "kube-apiserver does not start with this and `controlPlane.oidc` or any \
                       `oidc-` flag; describe the issuer under `jwt` in the file";
        flags.refuse("authentication-config", message, findings);
    }
    let has_issuer = flags.has("oidc-issuer-url") && flags.has("oidc-client-id");
    if let Some(name) = oidc_flag.filter(|_| plane.oidc.is_none() && !has_issuer) {
        let message = "needs an issuer; write `controlPlane.oidc: {issuer: URL, clientId: ID}`";
        flags.refuse(name, message, findings);
    }
    if (flags.get("oidc-issuer-url")).is_some_and(|url| !url.starts_with("https://")) {
        flags.refuse("oidc-issuer-url", "expected an https:// URL", findings);
    }
    let Some(oidc) = &plane.oidc else { return };
    let keys = [
        ("oidc-issuer-url", Some(&*oidc.issuer)),
        ("oidc-client-id", Some(&*oidc.client_id)),
        ("oidc-username-claim", oidc.username_claim.as_deref()),
        ("oidc-username-prefix", oidc.username_prefix.as_deref()),
        ("oidc-groups-claim", oidc.groups_claim.as_deref()),
        ("oidc-groups-prefix", oidc.groups_prefix.as_deref()),
        ("oidc-ca-file", oidc.ca.as_ref().map(|_| "")),
    ];
    for (name, value) in keys {
        if (flags.has(name) || flags.removes(name)) && value.is_some() && flags.get(name) != value {
            let message = "`controlPlane.oidc` sets this too; give one of the two";
            flags.refuse(name, message, findings);
        }
    }
}

fn authorization(flags: &OwnFlags, findings: &mut Findings) {
    let mode = "authorization-mode";
    if flags.has("authorization-config") {
        let conflict = flags.starting_with("authorization-webhook-");
        if let Some(name) = conflict.or(flags.has(mode).then_some(mode)) {
            let message = "kube-apiserver does not start with this and `authorization-config`; \
                           list every authorizer in that file";
            flags.refuse(name, message, findings);
        }
        return;
    }
    if flags.removes(mode) {
        let message = "every client could then do anything; leave the flag out";
        flags.refuse(mode, message, findings);
    }
    if flags.lists(mode, "AlwaysAllow") {
        let message = "AlwaysAllow turns anonymous requests off, so kubelet's probes would fail";
        flags.refuse(mode, message, findings);
    }
    for (authorizer, file) in [
        ("Webhook", "authorization-webhook-config-file"),
        ("ABAC", "authorization-policy-file"),
    ] {
        match (flags.lists(mode, authorizer), flags.has(file)) {
            (true, false) => {
                let message = format!("{authorizer} needs the flag `{file}`");
                flags.refuse(mode, message, findings);
            }
            (false, true) => {
                let message = format!("needs the flag `{mode}: Node,RBAC,{authorizer}`");
                flags.refuse(file, message, findings);
            }
            _ => {}
        }
    }
}

fn admission(flags: &OwnFlags, plane: &ControlPlane, findings: &mut Findings) {
    let (enable, disable) = ("enable-admission-plugins", "disable-admission-plugins");
    let file = "admission-control-config-file";
    let limits_events = !plane.admission.event_rate_limit.is_empty();
    if flags.has("admission-control") && (!flags.removes(enable) || flags.has(disable)) {
        let message = format!("excludes nodeboot's `{enable}`; list your plugins in that flag");
        flags.refuse("admission-control", message, findings);
    }
    for plugin in flags.items(disable) {
        if flags.lists(enable, plugin) {
            flags.refuse(disable, format!("`{enable}` has {plugin} too"), findings);
        }
    }
    if flags.lists(disable, "NodeRestriction") {
        let message = "without NodeRestriction, any node can change other Nodes and their \
                       rollout slots";
        findings.warn(flags.place(disable), message);
    }
    let secures_pods = !plane.admission.pod_security.is_empty();
    for (plugin, key, is_set) in [
        ("PodSecurity", "podSecurity", secures_pods),
        ("EventRateLimit", "eventRateLimit", limits_events),
    ] {
        let conflict = match is_set {
            true if flags.has(file) || flags.removes(file) => file,
            true if flags.lists(disable, plugin) => disable,
            true if flags.removes(enable) && plugin == "EventRateLimit" => enable,
            _ => continue,
        };
        let message = format!("would cancel `controlPlane.admission.{key}`; give one of the two");
        flags.refuse(conflict, message, findings);
    }
    if flags.lists(enable, "EventRateLimit") && !flags.has(file) && !limits_events {
        let message = "EventRateLimit needs `controlPlane.admission.eventRateLimit.limits`";
        flags.refuse(enable, message, findings);
    }
    if flags.lists(enable, "ImagePolicyWebhook") && !flags.has(file) {
        let message = format!("ImagePolicyWebhook needs the flag `{file}`");
        flags.refuse(enable, message, findings);
    }
}

fn audit(flags: &OwnFlags, plane: &ControlPlane, findings: &mut Findings) {
    let file = "audit-policy-file";
    let mut outputs = ["audit-log-path", "audit-webhook-config-file"].into_iter();
    let output = outputs.find(|name| flags.has(name));
    if !plane.audit.enabled && !plane.audit.policy.is_empty() {
        let message = "would cancel `controlPlane.audit.policy`; give one of the two";
        findings.add(at!["controlPlane", "audit", "enabled"], message);
    }
    match (!plane.audit.policy.is_empty(), flags.has(file), output) {
        (true, true, _) => {
            let message = "would cancel `controlPlane.audit.policy`; give one of the two";
            flags.refuse(file, message, findings);
        }
        (false, true, _) if !plane.audit.enabled => {
            let message = "`controlPlane.audit.enabled` is false; give one of the two";
            flags.refuse(file, message, findings);
        }
        (false, true, None) => {
            let message = "nothing is logged without the flag `audit-log-path` or \
                           `audit-webhook-config-file`";
            flags.refuse(file, message, findings);
        }
        (false, false, Some(output)) if !plane.audit.enabled || flags.removes(file) => {
            let message = "nothing is logged without a policy, and nodeboot's is turned off";
            flags.refuse(output, message, findings);
        }
        _ => {}
    }
}
