//! `init`, and a control-plane node as it is rendered from what `init` wrote.

mod hardening;
mod settings;

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use x509_parser::prelude::*;

use crate::support::{Node, Ran, Server, sha256};

const FACTS: &str = "{hostname: m1, addresses: [10.0.0.1]}";

fn init(node: &Node, flags: &str) -> Ran {
    node.run(&format!("init --name demo.test --out cluster {flags}"))
}

fn files_in(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = std::fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    (paths
        .filter(|path| path.is_file())
        .map(|path| (path.clone(), std::fs::read(path).unwrap())))
    .collect()
}

fn yaml(text: &str) -> Value {
    serde_yaml::from_str(text).unwrap()
}

fn written(node: &Node, name: &str) -> String {
    std::fs::read_to_string(node.beside("cluster").join(name)).unwrap()
}

/// The control-plane node `a`, with stand-ins for its programs.
pub struct ControlPlane {
    pub node: Node,
    _mirror: Server,
}

impl ControlPlane {
    pub fn new(sections: &str) -> Self {
        let (node, mirror) = (Node::new(), Server::http());
        init(&node, "--control-plane a=10.0.0.1").exits(0);
        std::fs::create_dir_all(node.path("/etc/nodeboot")).unwrap();
        std::fs::rename(
            node.beside("cluster/secrets"),
            node.path("/etc/nodeboot/secrets"),
        )
        .unwrap();
        let (url, hash) = (mirror.serve("/program", "program"), sha256("program"));
        let asset = |name: &str, version: &str| {
            format!(
                "- {{name: {name}, {version} urls: [{url}], sha256: {hash}, install: {{path: /usr/local/bin/{name}, mode: 0755}}}}\n"
            )
        };
        let assets = [
            asset("kubelet", ""),
            asset("etcd", ""),
            asset("containerd", "version: 2.1.7,"),
            asset("nodeboot", ""),
        ];
        node.configure(&format!("assets:\n{}{sections}", assets.concat()));
        node.save("facts.yaml", FACTS);
        Self {
            node,
            _mirror: mirror,
        }
    }

    pub fn apply(&self) -> Ran {
        self.node
            .run("apply --json --facts facts.yaml --config cluster/a.yaml --config node.yaml")
    }

    fn pod(&self, name: &str) -> Value {
        yaml(
            &self
                .node
                .read(&format!("/etc/kubernetes/manifests/{name}.yaml")),
        )
    }

    fn has_flag(&self, pod: &str, flag: &str) -> bool {
        let command = &self.pod(pod)["spec"]["containers"][0]["command"];
        command.as_array().unwrap().contains(&flag.into())
    }
}

#[test]
fn keys_that_lost_their_mode_on_the_way_are_closed_again() {
    let control = ControlPlane::new("");
    let dir = control.node.path("/etc/nodeboot/secrets");
    let set = |path: &Path, mode| std::fs::set_permissions(path, PermissionsExt::from_mode(mode));
    set(&dir, 0o755).unwrap();
    let mut keys = Vec::from_iter(files_in(&dir).into_keys());
    keys.iter().for_each(|path| set(path, 0o644).unwrap());
    control.apply().exits(0);
    keys.retain(|path| {
        path.extension()
            .is_some_and(|it| it == "key" || it == "json")
    });
    let modes = keys
        .iter()
        .map(|path| path.metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(Vec::from_iter(modes), [0o600; 5]);
}

#[test]
fn init_writes_valid_configs_and_private_keys() {
    let node = Node::new();
    init(&node, "--control-plane a=10.0.0.1,b=b.example,c")
        .exits(0)
        .never_says("PRIVATE");
    for name in ["a", "b", "c", "worker"] {
        node.run(&format!("validate --config cluster/{name}.yaml"))
            .exits(0);
        assert!(!written(&node, &format!("{name}.yaml")).contains("BEGIN"));
    }
    let secrets = node.beside("cluster/secrets");
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&secrets), 0o700);
    assert_eq!(
        Vec::from_iter(files_in(&secrets).keys().map(|path| mode(path))),
        [0o600; 10]
    );
    let worker = yaml(&written(&node, "worker.yaml"));
    assert_eq!(worker["discovery"]["seeds"], yaml("[10.0.0.1, b.example]"));
    assert!(worker["controlPlane"].is_null());
}

#[test]
fn init_makes_no_token_for_workers_that_join_by_identity() {
    let node = Node::new();
    for bad in ["aws:1234:node", "aws:123456789012", "azure:a:b"] {
        init(&node, &format!("--control-plane a --worker-identity {bad}")).exits(2);
    }
    let identities = "--worker-identity aws:123456789012:node --worker-identity gce:p:n@p.test";
    init(&node, &format!("--control-plane a {identities}")).exits(0);
    assert_eq!(
        yaml(&written(&node, "a.yaml"))["controlPlane"]["identities"],
        yaml(
            "{aws: [{account: '123456789012', role: node}], gce: [{project: p, serviceAccount: n@p.test}]}"
        )
    );
    for name in ["a.yaml", "worker.yaml"] {
        node.run(&format!("validate --config cluster/{name}"))
            .exits(0);
        assert!(!written(&node, name).contains("token"));
    }
}

#[test]
fn a_control_plane_node_without_a_version_of_etcd_is_told_to_set_one() {
    let config = "versions: {kubernetes: 1.34.3}\ncluster: {name: demo.test}\ncontrolPlane: {member: a, members: [a]}";
    let ran = Node::new().configure(config).run("validate");
    ran.exits(2).says("set `versions.etcd`");
}

#[test]
fn init_never_overwrites_keys() {
    let node = Node::new();
    init(&node, "--control-plane a").exits(0);
    let keys = files_in(&node.beside("cluster/secrets"));
    let pin = yaml(&written(&node, "worker.yaml"))["cluster"]["ca"].clone();
    init(&node, "--control-plane a")
        .exits(2)
        .says("a.yaml exists");
    lose_configs(&node);
    init(&node, "--control-plane a").exits(0);
    let mut now = files_in(&node.beside("cluster/secrets"));
    // The new token has a file of its own.
    assert_eq!(now.len(), keys.len() + 1);
    now.retain(|path, _| keys.contains_key(path));
    assert_eq!(now, keys);
    assert_eq!(yaml(&written(&node, "worker.yaml"))["cluster"]["ca"], pin);
}

/// Leaves only `secrets/`, as on a laptop that got them from a backup.
fn lose_configs(node: &Node) {
    for path in files_in(&node.beside("cluster")).keys() {
        std::fs::remove_file(path).unwrap();
    }
}

#[test]
fn init_permits_a_bootstrap_only_for_new_keys_and_never_remakes_a_lost_one() {
    let node = Node::new();
    let bootstrap_until = || yaml(&written(&node, "a.yaml"))["etcd"]["bootstrapUntil"].clone();
    init(&node, "--control-plane a --bootstrap-ttl 1h").exits(0);
    let until = humantime::parse_rfc3339(bootstrap_until().as_str().unwrap()).unwrap();
    let left = until.duration_since(std::time::SystemTime::now()).unwrap();
    assert!((3000..=3600).contains(&left.as_secs()), "{left:?}");

    lose_configs(&node);
    (init(&node, "--control-plane a").exits(0)).says("bootstrap none");
    assert!(bootstrap_until().is_null());

    lose_configs(&node);
    let lost = node.beside("cluster/secrets/encryption-keys.json");
    std::fs::remove_file(&lost).unwrap();
    (init(&node, "--control-plane a").exits(2)).says("lacks encryption-keys.json");
    assert!(!lost.exists() && files_in(&node.beside("cluster")).is_empty());
    init(&node, "--control-plane a --new-cluster").exits(0);
    assert!(lost.exists() && bootstrap_until().is_string());
}

#[test]
fn init_keeps_every_secret_out_of_the_configs_and_has_git_ignore_the_rest() {
    let node = Node::new();
    std::fs::create_dir(node.beside("cluster")).unwrap();
    node.save("cluster/.gitignore", "*.log");
    init(&node, "--control-plane a").exits(0);
    assert_eq!(
        written(&node, ".gitignore"),
        "*.log\nsecrets/\ntoken\nadmin.kubeconfig\n"
    );
    let token = written(&node, "token");
    let matching = files_in(&node.beside("cluster")).into_iter();
    let matching = matching.filter(|(_, bytes)| {
        let text = String::from_utf8_lossy(bytes);
        text.contains(token.trim()) || text.contains("client-key-data")
    });
    assert_eq!(
        Vec::from_iter(matching.map(|(path, _)| path)),
        ["cluster/admin.kubeconfig", "cluster/token"].map(|name| node.beside(name))
    );
    assert_eq!(
        written(&node, &format!("secrets/token-{}", &token[..6])),
        token
    );
}

#[test]
fn init_says_where_snapshots_go() {
    (init(&Node::new(), "--control-plane a").exits(0)).says("are lost with its disk");
    let node = Node::new();
    let ran = init(&node, "--control-plane a --snapshots s3://key:hunter22@b/p");
    ran.exits(2).never_says("hunter22");
    let ran = init(&node, "--control-plane a --snapshots s3://backups/demo");
    ran.exits(0).says("snapshots go to s3://backups/demo");
    let etcd = &yaml(&written(&node, "a.yaml"))["etcd"];
    assert_eq!(etcd["snapshots"]["store"], "s3://backups/demo");
}

#[test]
fn init_with_bad_flags_writes_nothing() {
    let node = Node::new();
    node.save("not-pem", "text");
    for flags in [
        "--control-plane a,a,b",
        "--control-plane a,b",
        "--control-plane a=10.0.0.1,b=10.0.0.1,c",
        "--control-plane a --snapshots /var/lib/etcd/member/backups",
        "--control-plane a,b,c,d",
        "--control-plane a --snapshots relative",
        "--control-plane a --snapshots https://backups.example/etcd",
        "--control-plane ../a",
        "--control-plane worker",
        "--control-plane a=10.0.0.256",
        "--control-plane a --kubernetes 1.20.0",
        "--control-plane a --pod-cidr 10.96.0.0/16",
        "--control-plane a --pod-cidr 10.244.0.0/25",
        "--control-plane a --ca-cert not-pem --ca-key not-pem",
    ] {
        init(&node, flags).exits(2);
        assert!(!node.beside("cluster").exists(), "{flags}");
    }
}

#[test]
fn kubeconfig_holds_a_short_lived_administrator() {
    let node = Node::new();
    init(&node, "--control-plane a").exits(0);
    let printed = node
        .run("kubeconfig --secrets cluster/secrets --ttl 1h --user oncall --json")
        .exits(0)
        .json();
    let user = &yaml(printed["kubeconfig"].as_str().unwrap())["users"][0]["user"];
    let pem = BASE64_STANDARD
        .decode(user["client-certificate-data"].as_str().unwrap())
        .unwrap();
    let (_, pem) = parse_x509_pem(&pem).unwrap();
    let certificate = pem.parse_x509().unwrap();
    assert_eq!(
        certificate.subject().to_string(),
        "O=nodeboot:admins, CN=oncall"
    );
    let validity = certificate.validity();
    // It starts five minutes early, for slow clocks.
    assert_eq!(
        validity.not_after.timestamp() - validity.not_before.timestamp(),
        3900
    );
}

#[test]
fn a_control_plane_node_is_rendered_once_and_each_pod_sees_only_its_own_keys() {
    let control = ControlPlane::new("");
    control.apply().exits(0).never_says("PRIVATE");
    assert_eq!(control.apply().exits(0).changes(), [""; 0]);
    assert!(control.has_flag("kube-apiserver", "--advertise-address=10.0.0.1"));
    assert!(
        control
            .node
            .read("/etc/kubernetes/kube-apiserver/encryption.yaml")
            .contains("secretbox")
    );
    let matching: Vec<_> = control
        .node
        .tree()
        .into_keys()
        .filter(|path| path.ends_with("/ca.key"))
        .collect();
    assert!(
        matching
            .iter()
            .all(|path| path.contains("secrets/") || path.contains("kube-controller-manager/")),
        "{matching:?}"
    );
    assert_eq!(matching.len(), 2);
}

#[test]
fn a_new_address_reissues_certificates_and_restarts_only_the_api_server() {
    let control = ControlPlane::new("");
    control.apply().exits(0);
    control
        .node
        .save("facts.yaml", FACTS.replace("10.0.0.1", "10.0.0.9"));
    let changes = control.apply().exits(0).changes().join("\n");
    assert!(
        changes.contains("kube-apiserver/serving.crt")
            && changes.contains("manifests/kube-apiserver.yaml"),
        "{changes}"
    );
    assert!(
        !changes.contains("scheduler") && !changes.contains("controller-manager"),
        "{changes}"
    );
    assert!(control.has_flag("kube-apiserver", "--advertise-address=10.0.0.9"));
}

#[test]
fn a_control_plane_node_keeps_its_name_under_a_new_host_name() {
    let control = ControlPlane::new("");
    control.node.save("facts.yaml", "addresses: [10.0.0.1]");
    control.node.put("/etc/hostname", "m1");
    control.apply().exits(0);
    control.node.put("/etc/hostname", "m1.dhcp.example");
    assert_eq!(control.apply().exits(0).changes(), [""; 0]);
}

#[test]
fn an_empty_or_mismatched_key_is_reissued() {
    let control = ControlPlane::new("");
    control.apply().exits(0);
    let other = control
        .node
        .read("/etc/kubernetes/kube-scheduler/client.key");
    for damage in ["", &other] {
        std::fs::write(
            control
                .node
                .path("/etc/kubernetes/kube-apiserver/serving.key"),
            damage,
        )
        .unwrap();
        let changes = control.apply().exits(0).changes();
        assert!(
            changes.len() == 1 && changes[0].contains("serving.crt"),
            "{changes:?}"
        );
    }
}

#[test]
fn a_changed_file_behind_a_mount_restarts_its_pod() {
    let sections = "files: [{path: /etc/extra/a, content: one}]\ncontrolPlane: {scheduler: {mounts: [{path: /etc/extra}]}}\n";
    let control = ControlPlane::new(sections);
    control.apply().exits(0);
    let before = control.pod("kube-scheduler");
    let config = std::fs::read_to_string(control.node.beside("node.yaml")).unwrap();
    control
        .node
        .save("node.yaml", config.replace("content: one", "content: two"));
    control.apply().exits(0);
    assert_ne!(control.pod("kube-scheduler"), before);
}

#[test]
fn an_own_api_certificate_is_served_by_name_and_must_match_its_key() {
    let pair = |key| {
        format!(
            "controlPlane: {{apiCertificates: [{{certificate: {{from: /etc/nodeboot/secrets/etcd-ca.crt}}, key: {{from: /etc/nodeboot/secrets/{key}}}}}]}}"
        )
    };
    ControlPlane::new(&pair("sa.key"))
        .apply()
        .exits(2)
        .says("does not belong");
    let control = ControlPlane::new(&pair("etcd-ca.key"));
    control.apply().exits(0);
    let dir = "/etc/kubernetes/kube-apiserver";
    assert!(control.has_flag(
        "kube-apiserver",
        &format!("--tls-sni-cert-key={dir}/own-0.crt,{dir}/own-0.key")
    ));
}

#[test]
fn a_control_plane_node_with_data_refuses_stale_remade_or_another_clusters_keys_even_by_force() {
    const KEYS: &str = "/etc/nodeboot/secrets/encryption-keys.json";
    let (control, other) = (ControlPlane::new(""), ControlPlane::new(""));
    let (node, stale) = (&control.node, control.node.read(KEYS));
    let mut keys: Value = serde_json::from_str(&stale).unwrap();
    let mut added = yaml(&other.node.read(KEYS))["keys"][0].clone();
    added["name"] = "key2-abcdef".into();
    let list = keys["keys"].as_array_mut().unwrap();
    list.insert(0, added);
    node.put("/var/lib/etcd/member/wal/0.wal", "data");
    control.apply().exits(0);
    node.put(KEYS, keys.to_string());
    control.apply().exits(0);
    let applied = node.read("/etc/kubernetes/kube-apiserver/encryption.yaml");
    node.run("rollback --force").exits(2).says("(key2-abcdef)");

    let theirs = |name: &str| other.node.read(&format!("/etc/nodeboot/secrets/{name}"));
    let same_name = keys.to_string().replace(
        keys["keys"][0]["secret"].as_str().unwrap(),
        &BASE64_STANDARD.encode([7; 32]),
    );
    let pair = |names: [&'static str; 2]| names.map(|name| (name, theirs(name))).to_vec();
    for (files, missing) in [
        (vec![("encryption-keys.json", stale)], "(key2-abcdef)"),
        (vec![("encryption-keys.json", same_name)], "(key2-abcdef)"),
        (pair(["ca.crt", "ca.key"]), "(ca)"),
        (pair(["etcd-ca.crt", "etcd-ca.key"]), "(etcd-ca)"),
        (pair(["sa.key", "sa.pub"]), "(sa)"),
    ] {
        let before = files_in(&node.path("/etc/nodeboot/secrets"));
        for (name, text) in files {
            node.put(&format!("/etc/nodeboot/secrets/{name}"), &text);
        }
        for command in ["plan", "apply", "apply --force"] {
            let flags = "--facts facts.yaml --config cluster/a.yaml --config node.yaml";
            node.run(&format!("{command} {flags}"))
                .exits(2)
                .says(missing);
        }
        for (path, bytes) in before {
            std::fs::write(path, bytes).unwrap();
        }
    }
    assert_eq!(
        node.read("/etc/kubernetes/kube-apiserver/encryption.yaml"),
        applied
    );

    // The record is with the data, so it outlasts all else that the node knew.
    std::fs::remove_dir_all(node.path("/var/lib/nodeboot")).unwrap();
    node.put(KEYS, theirs("encryption-keys.json"));
    control.apply().exits(2).says("key2-abcdef");
    std::fs::remove_dir_all(node.path("/var/lib/etcd/member")).unwrap();
    control.apply().exits(0);
}

#[test]
fn data_without_a_record_refuses_new_keys_by_the_name_in_its_secrets() {
    let control = ControlPlane::new("");
    let keys = yaml(
        &control
            .node
            .read("/etc/nodeboot/secrets/encryption-keys.json"),
    );
    let put_secret = |key: &str| {
        let secret = format!("\0k8s:enc:secretbox:v1:{key}:\0");
        control.node.put("/var/lib/etcd/member/snap/db", secret);
    };
    put_secret("key9-abcdef");
    control.apply().exits(2).says("(key9-abcdef)");
    put_secret(keys["keys"][0]["name"].as_str().unwrap());
    control.apply().exits(0);
}
