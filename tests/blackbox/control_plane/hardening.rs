//! The defaults that the CIS benchmark asks for, and `hardening: cis`.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::settings::{API, MANAGER, SCHEDULER, applied, assert_refused, flags, values, with_file};
use super::{ControlPlane, yaml};

const ETCD_SETTINGS: &str = "/etc/etcd/etcd.conf";
const ETCD_COMMAND: &str = "/etc/systemd/system/etcd.service.d/00-nodeboot.conf";
const KUBELET: &str = "/var/lib/kubelet/config.yaml";
const CIS: &str = "hardening: cis\n";

/// A node whose etcd has its member state, and so its settings.
fn with_etcd(sections: &str) -> ControlPlane {
    let control = applied(sections);
    let state = r#"{"format":1,"member":"a","lineage":{"epoch":1,"id":"x"},"stage":{"seated":{"cluster":1,"member":2}},"joined":[]}"#;
    control.node.put("/var/lib/etcd/seat.json", state);
    control.node.put("/var/lib/etcd/member/wal/0.wal", "data");
    control.apply().exits(0);
    control
}

fn of_api_server(control: &ControlPlane, file: &str) -> Value {
    yaml(&(control.node).read(&format!("/etc/kubernetes/kube-apiserver/{file}")))
}

/// The log's size, its copies, their age and whether they are compressed.
fn rotation(control: &ControlPlane) -> [String; 4] {
    ["maxsize", "maxbackup", "maxage", "compress"]
        .map(|name| values(control, API, &format!("audit-log-{name}")).concat())
}

#[test]
fn the_files_that_an_audit_looks_at_are_private_and_in_use() {
    let control = with_etcd("");
    for path in [
        ETCD_SETTINGS,
        KUBELET,
        "/etc/kubernetes/controller-manager.conf",
        "/etc/kubernetes/kubelet.conf",
        "/etc/kubernetes/scheduler.conf",
    ] {
        let found = control.node.path(path).metadata().unwrap();
        assert_eq!(found.permissions().mode() & 0o777, 0o600, "{path}");
    }
    for (pod, file) in [(MANAGER, "controller-manager"), (SCHEDULER, "scheduler")] {
        let path = format!("/etc/kubernetes/{file}.conf");
        assert_eq!(values(&control, pod, "kubeconfig"), [&*path]);
        let volumes = control.pod(pod)["spec"]["volumes"].to_string();
        assert!(volumes.contains(&path), "{volumes}");
    }
    let command = control.node.read(ETCD_COMMAND);
    assert!(command.contains(&format!("EnvironmentFile={ETCD_SETTINGS}\n")));
    assert!(command.contains("--data-dir=/var/lib/etcd ") && !command.contains("config-file"));
}

#[test]
fn a_schedulers_config_may_name_the_kubeconfig_of_the_first_release() {
    let old = "/etc/kubernetes/kube-scheduler/kubeconfig";
    let config = format!("clientConnection: {{kubeconfig: {old}}}");
    let node = applied(&with_file("scheduler", "config", &config)).node;
    assert_eq!(node.read(old), node.read("/etc/kubernetes/scheduler.conf"));
}

#[test]
fn etcd_gets_the_settings_of_its_config_file_as_variables() {
    let control = with_etcd(
        "etcd: {config: {election-timeout: 2.5s, grpc-keepalive-timeout: 3s, pre-vote: false, \
         log-outputs: [stderr, /var/log/etcd.log], socket-options: {reuse-port: true}, \
         experimental-snapshot-catch-up-entries: 7}}",
    );
    let settings = control.node.read(ETCD_SETTINGS);
    for line in [
        r#"ETCD_NAME="a""#,
        r#"ETCD_ELECTION_TIMEOUT="2500""#,
        r#"ETCD_GRPC_KEEPALIVE_TIMEOUT="3000000000ns""#,
        r#"ETCD_PRE_VOTE="false""#,
        r#"ETCD_LOG_OUTPUTS="stderr,/var/log/etcd.log""#,
        r#"ETCD_SOCKET_REUSE_PORT="true""#,
        r#"ETCD_EXPERIMENTAL_SNAPSHOT_CATCHUP_ENTRIES="7""#,
    ] {
        assert!(settings.lines().any(|it| it == line), "{line}: {settings}");
    }
    assert!(
        control
            .node
            .read(ETCD_COMMAND)
            .contains("/var/log/etcd.log")
    );
    assert_refused(["auto-tls: true", "config-file: /etc/a"].map(|setting| {
        let sections = format!("etcd: {{config: {{{setting}}}}}");
        (sections, "no key of etcd's config file")
    }));
}

#[test]
fn strong_ciphers_give_way_to_the_operators_choice() {
    let control = with_etcd("");
    let mut lists = Vec::from(
        [API, MANAGER, SCHEDULER].map(|pod| values(&control, pod, "tls-cipher-suites").concat()),
    );
    lists.push(yaml(&control.node.read(KUBELET))["tlsCipherSuites"].to_string());
    lists.push(control.node.read(ETCD_SETTINGS));
    for list in lists {
        assert!(list.contains("_GCM_") && !list.contains("_CBC_"), "{list}");
    }

    let weak = "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA";
    let control = applied(&flags("apiServer", &format!("tls-cipher-suites: {weak}")));
    assert_eq!(values(&control, API, "tls-cipher-suites"), [weak]);
    let old = flags("apiServer", "tls-min-version: VersionTLS11");
    let control = with_etcd(&format!(
        "{old}etcd: {{config: {{tls-min-version: TLS1.3}}}}"
    ));
    assert!(values(&control, API, "tls-cipher-suites").is_empty());
    assert!(!control.node.read(ETCD_SETTINGS).contains("CIPHER"));
}

#[test]
fn the_default_audit_log_has_no_bodies_and_is_bounded() {
    let control = applied("");
    assert_eq!(rotation(&control), ["100", "10", "30", "true"]);
    let policy = of_api_server(&control, "audit-policy.yaml");
    let rules = policy["rules"].as_array().unwrap();
    assert!((rules.iter()).all(|it| it["level"] == "None" || it["level"] == "Metadata"));
    assert_eq!(rules.last(), Some(&json!({"level": "Metadata"})));
    let control = applied("controlPlane: {audit: {fileMiB: 20, keep: 2}}");
    assert_eq!(rotation(&control), ["20", "2", "30", "true"]);
}

#[test]
fn the_log_of_an_operators_policy_expires_only_with_the_profile() {
    let own = "controlPlane: {audit: {policy: {rules: [{level: Request}]}}}";
    assert_eq!(rotation(&applied(own)), ["100", "5", "", ""]);
    let control = applied(&format!("{CIS}{own}"));
    assert_eq!(rotation(&control), ["100", "10", "30", ""]);
}

#[test]
fn the_audit_log_can_be_turned_off() {
    let control = applied("controlPlane: {audit: {enabled: false}}");
    assert!(!control.pod(API).to_string().contains("audit"));
    let both = "controlPlane: {audit: {enabled: false, policy: {rules: [{level: Metadata}]}}}";
    assert_refused([(both.into(), "give one of the two")]);
}

#[test]
fn only_the_profile_restricts_workloads() {
    let seen = |control: &ControlPlane| {
        let kubelet = yaml(&control.node.read(KUBELET));
        json!([
            values(control, API, "enable-admission-plugins"),
            values(control, API, "service-account-extend-token-expiration"),
            values(control, MANAGER, "terminated-pod-gc-threshold"),
            kubelet["seccompDefault"],
            kubelet["podPidsLimit"],
        ])
    };
    for sections in ["", "hardening: none"] {
        let control = applied(sections);
        assert_eq!(
            seen(&control),
            json!([["NodeRestriction"], [], [], null, null])
        );
        assert!(values(&control, API, "admission-control-config-file").is_empty());
    }
    let control = applied(CIS);
    let plugins = "NodeRestriction,DenyServiceExternalIPs,EventRateLimit";
    assert_eq!(
        seen(&control),
        json!([[plugins], ["false"], ["1000"], true, 4096])
    );
    let pods = &of_api_server(&control, "admission.yaml")["plugins"][0]["configuration"];
    assert_eq!(pods["defaults"], json!({"enforce": "baseline"}));
    assert_eq!(pods["exemptions"], json!({"namespaces": ["kube-system"]}));
    assert_refused([("hardening: stig".into(), "`cis`")]);
}

#[test]
fn the_operators_settings_win_over_the_profile() {
    let control = applied(&format!(
        "{CIS}kubelet: {{config: {{seccompDefault: false}}}}
controlPlane:
  admission: {{podSecurity: {{defaults: {{enforce: restricted}}}}}}
  apiServer: {{flags: {{disable-admission-plugins: 'DenyServiceExternalIPs,EventRateLimit'}}}}"
    ));
    assert_eq!(yaml(&control.node.read(KUBELET))["seccompDefault"], false);
    assert_eq!(
        values(&control, API, "enable-admission-plugins"),
        ["NodeRestriction"]
    );
    let plugins = &of_api_server(&control, "admission.yaml")["plugins"];
    assert_eq!(
        plugins[0]["configuration"]["defaults"]["enforce"],
        "restricted"
    );
    assert!(plugins[1].is_null());

    // EventRateLimit would not start without its part of the file.
    let own = with_file("apiServer", "admission-control-config-file", "plugins: []");
    let control = applied(&format!("{CIS}{own}"));
    let plugins = values(&control, API, "enable-admission-plugins");
    assert_eq!(plugins, ["NodeRestriction,DenyServiceExternalIPs"]);
}
