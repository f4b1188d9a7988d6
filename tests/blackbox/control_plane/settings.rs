//! The operator's flags, policies and ranges: each is merged, followed, or refused by name.

use serde_json::{Value, json};
use x509_parser::prelude::*;

use super::{ControlPlane, yaml};

pub(super) const API: &str = "kube-apiserver";
pub(super) const MANAGER: &str = "kube-controller-manager";
pub(super) const SCHEDULER: &str = "kube-scheduler";
const VERSION: &str = "versions: {kubernetes: 1.34.3}\n";
const OIDC: &str = "oidc: {issuer: 'https://sso.example', clientId: demo}";

pub(super) fn applied(sections: &str) -> ControlPlane {
    let control = ControlPlane::new(&format!("{VERSION}{sections}"));
    control.apply().exits(0);
    control
}

pub(super) fn flags(component: &str, flags: &str) -> String {
    format!("controlPlane: {{{component}: {{flags: {{{flags}}}}}}}\n")
}

/// A flag that names a file of the config.
pub(super) fn with_file(component: &str, flag: &str, content: &str) -> String {
    let file = json!([{"path": "/etc/site/file", "content": format!("# A comment\n{content}")}]);
    let flags = flags(component, &format!("{flag}: /etc/site/file"));
    format!("{flags}files: {file}\n")
}

fn container(control: &ControlPlane, pod: &str) -> Value {
    control.pod(pod)["spec"]["containers"][0].take()
}

pub(super) fn values(control: &ControlPlane, pod: &str, flag: &str) -> Vec<String> {
    let command = &container(control, pod)["command"];
    let words = command.as_array().unwrap().iter().filter_map(Value::as_str);
    let prefix = format!("--{flag}=");
    (words.filter_map(|word| Some(word.strip_prefix(&prefix)?.to_owned()))).collect()
}

/// Whether `path` is mounted writable, if it is mounted.
fn mount(control: &ControlPlane, path: &str) -> Option<bool> {
    let mounts = &container(control, API)["volumeMounts"];
    let mut mounts = mounts.as_array().unwrap().iter();
    Some(mounts.find(|it| it["mountPath"] == path)?["readOnly"] == false)
}

fn variable(control: &ControlPlane, name: &str) -> Option<String> {
    let variables = &container(control, API)["env"];
    let found = variables.as_array()?.iter().find(|it| it["name"] == name)?;
    found["value"].as_str().map(String::from)
}

pub(super) fn assert_refused<const N: usize>(cases: [(String, &str); N]) {
    for (sections, message) in cases {
        let version = if sections.contains("versions:") {
            ""
        } else {
            VERSION
        };
        let control = ControlPlane::new(&format!("{version}{sections}"));
        control.apply().exits(2).says(message);
        assert!(!control.node.has("/etc/kubernetes"), "{sections}");
    }
}

#[test]
fn a_flag_that_the_version_cannot_read_is_refused() {
    let api = |given| flags("apiServer", given);
    let old = "versions: {kubernetes: 1.31.4}\n";
    assert_refused([
        (api("event-tll: 1h"), "did you mean `event-ttl`?"),
        (api("cloud-provider: external"), "removed in 1.33"),
        (api("requestheader-uid-headers: a") + old, "came in 1.32"),
        (api("event-ttl: 3600"), "a duration with its unit"),
        (api("max-requests-inflight: many"), "a whole number"),
        (api("event-ttl: [1h, 2h]"), "only the last value"),
        (api("feature-gates: SomeGate"), "NAME=true"),
        (api("feature-gates: AppArmor=true"), "removed in 1.33"),
        (api("service-node-port-range: '1:2'"), "a range of ports"),
        (
            api("enable-admission-plugins: AlwaysPullImage"),
            "did you mean `AlwaysPullImages`?",
        ),
        (flags("scheduler", "event-ttl: 1h"), "kube-scheduler 1.34.3"),
        (
            flags("controllerManager", "controllers: -x"),
            "controllers.x",
        ),
    ]);
}

#[test]
fn a_typo_is_refused_in_a_release_that_is_newer_than_nodeboot() {
    let newer = "versions: {kubernetes: 1.99.0}\n";
    let api = |given| flags("apiServer", given) + newer;
    assert_refused([
        (api("audit-log-maxag: 30"), "`audit-log-maxage`?"),
        (api("feature-gates: imagevolume=true"), "`ImageVolume`?"),
        (
            api("authorization-mode: 'Node,RBCA'"),
            "`RBCA` is not one of",
        ),
        (api("tls-cipher-suites: AES128"), "`AES128` is not one of"),
        (api("event-ttl: 5M"), "a duration with its unit"),
        (
            format!("kubelet: {{flags: {{node-label: a=b}}}}\n{newer}"),
            "`node-labels`?",
        ),
    ]);
}

#[test]
fn a_flag_with_one_meaning_is_converted_and_a_newer_one_passes() {
    let control = applied(&flags(
        "controllerManager",
        "cluster-signing-duration: 2d, profiling: on, tls-min-version: versiontls13",
    ));
    for (flag, value) in [
        ("cluster-signing-duration", "172800s"),
        ("profiling", "true"),
        ("tls-min-version", "VersionTLS13"),
    ] {
        assert_eq!(values(&control, MANAGER, flag), [value]);
    }
    let newer = "controlPlane: {scheduler: {image: 'r.example/s:v1.99.0', flags: {brand-new: 1}}}";
    let control = ControlPlane::new(&format!("{VERSION}{newer}"));
    control.apply().exits(0).says("does not know this setting");
    assert_eq!(values(&control, SCHEDULER, "brand-new"), ["1"]);
}

#[test]
fn the_operators_lists_add_to_nodeboots() {
    let control = applied(
        "controlPlane:
  admission: {eventRateLimit: {limits: [{type: server, qps: '50', burst: 100}]}}
  controllerManager: {flags: {controllers: -ttl}}
  apiServer:
    flags:
      enable-admission-plugins: AlwaysPullImages, NodeRestriction
      authorization-mode: RBAC
      service-account-key-file: /etc/kubernetes/pki/old.pub",
    );
    for (pod, flag, value) in [
        (
            API,
            "enable-admission-plugins",
            "AlwaysPullImages,NodeRestriction,EventRateLimit",
        ),
        (API, "authorization-mode", "RBAC,Node"),
        (
            MANAGER,
            "controllers",
            "-ttl,*,bootstrapsigner,tokencleaner",
        ),
    ] {
        assert_eq!(values(&control, pod, flag), [value]);
    }
    assert_eq!(values(&control, API, "service-account-key-file").len(), 2);
    let admission = yaml(
        &control
            .node
            .read("/etc/kubernetes/kube-apiserver/admission.yaml"),
    );
    assert_eq!(
        admission["plugins"][0]["configuration"]["limits"],
        json!([{"type": "Server", "qps": 50, "burst": 100}])
    );
}

#[test]
fn nodeboots_flag_gives_way_where_the_operators_excludes_it() {
    let authorizers = "authorizers: [{type: Node}, {type: RBAC}]";
    let control = applied(&with_file("apiServer", "authorization-config", authorizers));
    assert!(values(&control, API, "authorization-mode").is_empty());
    let control = applied(&flags(
        "apiServer",
        "disable-admission-plugins: NodeRestriction",
    ));
    assert!(values(&control, API, "enable-admission-plugins").is_empty());
}

#[test]
fn a_flag_that_would_break_the_cluster_or_cancel_a_key_is_refused() {
    let api = |given| flags("apiServer", given);
    let beside = |key: &str, flag: &str| {
        format!("controlPlane: {{{key}, apiServer: {{flags: {{{flag}: /etc/kubernetes/pki/a}}}}}}")
    };
    let manager = |given| flags("controllerManager", given);
    assert_refused([
        (api("anonymous-auth: false"), "probes are anonymous"),
        (api("bind-address: 10.0.0.1"), "at 127.0.0.1"),
        (api("secure-port: 8443"), "port 6443"),
        (api("authorization-mode: []"), "do anything"),
        (api("authorization-mode: Webhook"), "webhook-config-file"),
        (api("etcd-servers: []"), "cannot work without"),
        (api("oidc-groups-claim: a"), "needs an issuer"),
        (
            beside("audit: {enabled: false}", "audit-log-path"),
            "without a policy",
        ),
        (
            beside("audit: {enabled: false}", "audit-policy-file"),
            "is false",
        ),
        (api("enable-admission-plugins: EventRateLimit"), "limits"),
        (api("service-cluster-ip-range: 10.9.0.0/16"), "serviceCidrs"),
        (manager("secure-port: 10259"), "kube-scheduler listens"),
        (manager("leader-elect-renew-deadline: 20s"), "(15s)"),
        (beside(OIDC, "authentication-config"), "under `jwt`"),
        (
            beside(
                "audit: {policy: {rules: [{level: None}]}}",
                "audit-policy-file",
            ),
            "would cancel",
        ),
        (
            beside(
                "admission: {podSecurity: {defaults: {warn: baseline}}}",
                "admission-control-config-file",
            ),
            "would cancel",
        ),
        (
            with_file(
                "apiServer",
                "authorization-config",
                "authorizers: [{type: RBAC}]",
            ),
            "type: Node",
        ),
        (
            with_file(
                "apiServer",
                "authentication-config",
                "anonymous: {enabled: false}",
            ),
            "probes are anonymous",
        ),
        (
            with_file("scheduler", "config", "profiles: []"),
            "clientConnection",
        ),
    ]);
}

#[test]
fn probes_follow_the_operators_address_port_and_open_paths() {
    let control = applied(
        "controlPlane:
  controllerManager: {flags: {bind-address: 10.0.0.1, secure-port: 11257}}
  scheduler: {flags: {secure-port: 0}}",
    );
    let probe = &container(&control, MANAGER)["livenessProbe"]["httpGet"];
    assert_eq!(
        json!([probe["host"], probe["port"]]),
        json!(["10.0.0.1", 11257])
    );
    assert!(container(&control, SCHEDULER)["livenessProbe"].is_null());

    let only_readyz = "anonymous: {enabled: true, conditions: [{path: /readyz}]}";
    let control = applied(&with_file(
        "apiServer",
        "authentication-config",
        only_readyz,
    ));
    assert_eq!(
        container(&control, API)["livenessProbe"]["httpGet"]["path"],
        "/readyz?exclude=etcd&exclude=etcd-readiness"
    );
}

#[test]
fn a_path_in_a_flag_is_mounted_or_refused() {
    let control = applied(
        "controlPlane:
  audit: {policy: {rules: [{level: Metadata}]}}
  apiServer:
    mounts: [{path: /var/log/kubernetes/audit}, {path: /var/log}]
    flags: {audit-log-path: /var/log/api/audit.log, audit-webhook-config-file: /etc/site/hook}
files:
  - {path: /etc/site/hook, content: 'clusters: [{cluster: {certificate-authority: /etc/ca}}]'}
  - {path: /etc/ca, content: a}",
    );
    for (path, writable) in [
        ("/var/log/kubernetes/audit", true),
        ("/var/log/api", true),
        ("/etc/site/hook", false),
        ("/etc/ca", false),
    ] {
        assert_eq!(mount(&control, path), Some(writable), "{path}");
    }
    assert_refused([
        (
            flags("apiServer", "token-auth-file: /etc/site/tokens"),
            "mounts: [{path: /etc/site}]",
        ),
        (flags("scheduler", "config: a.yaml"), "relative path"),
        (
            "controlPlane: {scheduler: {mounts: [{path: /usr}]}}".into(),
            "would hide",
        ),
    ]);
}

#[test]
fn a_path_in_a_flags_file_is_mounted_or_refused() {
    let control = applied(
        "controlPlane: {apiServer: {flags: {admission-control-config-file: /etc/site/all}}}
files:
  - {path: /etc/site/all, content: 'plugins: [{name: EventRateLimit, path: events.yaml}]'}
  - {path: /etc/site/events.yaml, content: 'limits: []'}",
    );
    assert_eq!(mount(&control, "/etc/site/events.yaml"), Some(false));

    let file = |flag: &str, content: &str| with_file("apiServer", flag, content);
    let kms = |socket: &str| {
        let content = format!("resources: [{{providers: [{{kms: {{endpoint: '{socket}'}}}}]}}]");
        file("encryption-provider-config", &content)
    };
    applied(&kms("unix:///@kms"));
    applied(&kms("unix:///etc/kubernetes/pki/kms.sock"));
    assert_refused([
        (kms("unix:///run/kms.sock"), "`endpoint` in /etc/site/file"),
        (
            file(
                "audit-webhook-config-file",
                "users: [{user: {client-key: a.key}}]",
            ),
            "`client-key` in /etc/site/file",
        ),
        (
            flags(
                "apiServer",
                "kubelet-certificate-authority: /etc/site/ca.crt",
            ),
            "mounts: [{path: /etc/site}]",
        ),
    ]);
}

#[test]
fn policies_are_checked_and_an_old_audit_version_is_converted() {
    let audit = |policy: &str| format!("controlPlane: {{audit: {{policy: {{{policy}}}}}}}");
    let admission = |fields: &str| format!("controlPlane: {{admission: {{{fields}}}}}");
    let control = applied(&audit(
        "apiVersion: audit.k8s.io/v1beta1, rules: [{level: metadata}]",
    ));
    assert_eq!(
        yaml(
            &control
                .node
                .read("/etc/kubernetes/kube-apiserver/audit-policy.yaml")
        ),
        json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "Metadata"}]})
    );
    assert_refused([
        (audit("rules: []"), "needs a rule"),
        (audit("rules: [{verbs: [get]}]"), "needs a `level`"),
        (
            audit("rules: [{level: None, namespace: a}]"),
            "`namespaces`?",
        ),
        (
            audit("rules: [{level: None, resources: [{group: apps/v1}]}]"),
            "without a version",
        ),
        (
            admission("podSecurity: {enforce: baseline}"),
            "no such setting",
        ),
        (
            admission("podSecurity: {defaults: {enforce: strict}}"),
            "`restricted`",
        ),
        (
            admission("eventRateLimit: {limits: [{type: User}]}"),
            "above 0",
        ),
        (
            "controlPlane: {oidc: {issuer: 'https://a', clientId: a, ca: /etc/a.pem}}".into(),
            "{from: PATH}",
        ),
    ]);
}

#[test]
fn etcds_settings_are_checked() {
    let etcd = |settings: &str| format!("etcd: {{config: {{{settings}}}}}");
    applied(&etcd("auto-compaction-retention: 8"));
    applied(&etcd("auto-compaction-retention: 7d"));
    assert_refused([
        (etcd("auto-compaction-retention: 0.5"), "hours or revisions"),
        (etcd("cipher-suites: [AES128]"), "not `AES128`"),
        (etcd("election_timeout: 2500"), "`election-timeout`?"),
        (etcd("heartbeat-interval: 500"), "five times"),
        (etcd("snapshot-count: lots"), "a whole number"),
        (
            etcd("listen-metrics-urls: 'http://0.0.0.0:2379'"),
            "other than 2379",
        ),
        (
            etcd("listen-metrics-urls: 'http://a.example:2381'"),
            "an address",
        ),
    ]);
}

#[test]
fn ranges_follow_the_rules_of_those_who_divide_them() {
    let dual = "serviceCidrs: [10.96.0.0/12, 'fd00:96::/108']";
    let pods = |v6: &str| format!("cluster: {{{dual}, podCidrs: [10.244.0.0/16, '{v6}']}}\n");
    assert_refused([
        (
            "cluster: {podCidrs: [10.244.0.0/25]}".into(),
            "node-cidr-mask-size-ipv4: 27",
        ),
        (pods("fd00:244::/112"), "a /112 to a /128"),
        (pods("fd00:244::/40"), "a /40 to a /56"),
        (
            pods("fd00:244::/56") + &flags("controllerManager", "node-cidr-mask-size: 25"),
            "in its place",
        ),
        (
            "versions: {kubernetes: 1.33.4}\ncluster: {serviceCidrs: [172.0.0.0/8]}".into(),
            "at most a /12",
        ),
        ("cluster: {dns: [10.96.0.1]}".into(), "`kubernetes` Service"),
        (
            "node: {addresses: [10.100.0.5]}".into(),
            "this node's address",
        ),
        ("node: {addresses: ['2001:db8::1']}".into(), "serviceCidrs"),
        (
            "network: {bridge: {podCidrs: [10.97.0.0/24]}}".into(),
            "overlaps",
        ),
    ]);
    let mask = flags("controllerManager", "node-cidr-mask-size: 27");
    applied(&format!("cluster: {{podCidrs: [10.244.0.0/25]}}\n{mask}"));
    applied("cluster: {serviceCidrs: [172.0.0.0/8]}");
}

#[test]
fn the_api_server_advertises_an_address_of_the_first_service_range() {
    let control = applied(
        "cluster:
  serviceCidrs: ['fd00:96::/108', 10.96.0.0/12]
  podCidrs: ['fd00:244::/56', 10.244.0.0/16]
node: {addresses: [192.0.2.11, '2001:db8::11']}",
    );
    assert_eq!(values(&control, API, "advertise-address"), ["2001:db8::11"]);
}

#[test]
fn the_certificate_has_a_wildcard_and_the_endpoints_name_however_it_is_written() {
    let control = applied(
        "cluster: {endpoint: 'https://Kube_API.example.com.:6443'}
controlPlane: {apiNames: ['*.api.example.com']}",
    );
    let text = control
        .node
        .read("/etc/kubernetes/kube-apiserver/serving.crt");
    let (_, pem) = parse_x509_pem(text.as_bytes()).unwrap();
    let certificate = pem.parse_x509().unwrap();
    let names = certificate.subject_alternative_name().unwrap().unwrap();
    for name in ["*.api.example.com", "kube_api.example.com"] {
        let wanted = GeneralName::DNSName(name);
        assert!(names.value.general_names.contains(&wanted), "{name}");
    }
}

#[test]
fn the_api_server_gets_the_machines_cas_and_a_proxy_without_credentials() {
    let control = ControlPlane::new(
        "proxy: {http: 'http://127.0.0.1:9'}
os: {caCertificates: [{from: /etc/nodeboot/secrets/etcd-ca.crt}]}",
    );
    control
        .node
        .put("/etc/os-release", "ID=debian\nVERSION_ID=13\n");
    control.apply().exits(0);
    let dir = "/etc/kubernetes/kube-apiserver/authorities";
    assert!(variable(&control, "SSL_CERT_DIR").unwrap().ends_with(dir));
    let extra = control.node.read(&format!("{dir}/extra.crt"));
    assert!(extra.contains("BEGIN CERTIFICATE"));
    assert!(
        variable(&control, "HTTPS_PROXY")
            .unwrap()
            .contains("127.0.0.1:9")
    );
    assert!(
        variable(&control, "NO_PROXY")
            .unwrap()
            .ends_with("0.0.0.0/0,::/0")
    );

    let control = ControlPlane::new("proxy: {http: 'http://me:hunter2@127.0.0.1:9'}");
    control.apply().exits(0).says("gets no proxy");
    assert!(!control.pod(API).to_string().contains("hunter2"));
}

#[test]
fn a_mirror_is_told_where_coredns_is_looked_for() {
    let control = ControlPlane::new("cluster: {imageRepository: r.example/k8s}");
    let ran = control.apply().exits(0);
    ran.says("r.example/k8s/coredns/coredns:")
        .says("r.example/k8s/coredns:");
}
