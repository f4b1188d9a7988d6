//! What `ca rotate` refuses before it reaches a cluster, and CAs that near their end.

use std::process::Command;

use crate::control_plane::ControlPlane;
use crate::support::Node;

const CA: &str = "/etc/nodeboot/secrets/ca.crt";

#[test]
fn a_rotation_without_usable_keys_says_so_and_changes_nothing() {
    let node = Node::new();
    for command in ["ca rotate", "ca status", "secrets rotate"] {
        node.run(command).exits(2).says("--secrets and --server");
    }
    node.run("init --name demo.test --out cluster --control-plane a=10.0.0.1")
        .exits(0);
    node.run("ca rotate --secrets cluster")
        .exits(2)
        .says("has no ca.crt");
    node.run("ca rotate etc --secrets cluster/secrets")
        .exits(2)
        .says("front-proxy");
    let key = |name: &str| node.beside("cluster/secrets").join(name);
    std::fs::copy(key("ca.key"), key("etcd-ca.key")).unwrap();
    let before = node.whole_tree();
    node.run("ca rotate --secrets cluster/secrets")
        .exits(2)
        .says("etcd's CA")
        .says("does not belong");
    assert_eq!(node.whole_tree(), before);
}

#[test]
fn the_controller_manager_publishes_every_trusted_ca_and_signs_with_one() {
    let control = ControlPlane::new("");
    let (node, dir) = (&control.node, "/etc/kubernetes/kube-controller-manager");
    let (own, other) = (
        node.read(CA),
        node.read("/etc/nodeboot/secrets/etcd-ca.crt"),
    );
    node.put(CA, format!("{other}{own}"));
    control.apply().exits(0);
    assert_eq!(node.read(&format!("{dir}/ca.crt")), format!("{other}{own}"));
    assert_eq!(node.read(&format!("{dir}/signing-ca.crt")), own);
    let pod = node.read("/etc/kubernetes/manifests/kube-controller-manager.yaml");
    assert!(pod.contains(&format!("--cluster-signing-cert-file={dir}/signing-ca.crt")));
}

/// Gives the CA's key a certificate for these days, counted from today.
fn date_the_ca(node: &Node, first: i64, last: i64) {
    let key = rcgen::KeyPair::from_pem(&node.read("/etc/nodeboot/secrets/ca.key")).unwrap();
    let day = |days| time::OffsetDateTime::now_utc() + time::Duration::days(days);
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    (params.not_before, params.not_after) = (day(first), day(last));
    node.put(CA, params.self_signed(&key).unwrap().pem());
}

#[test]
fn doctor_names_a_ca_in_its_last_tenth_once() {
    let control = ControlPlane::new("");
    for (left, warnings) in [(400, 0), (300, 1), (100, 1)] {
        date_the_ca(&control.node, left - 3650, left);
        control.apply().exits(0);
        let said = control.node.run("doctor").output();
        assert_eq!(said.matches("expires at").count(), warnings, "{said}");
        assert_eq!(
            said.matches("`nodeboot ca rotate cluster`").count(),
            warnings,
            "{said}"
        );
    }
}

#[test]
#[ignore = "needs openssl"]
fn the_manuals_command_extends_a_ca_that_has_expired() {
    let control = ControlPlane::new("");
    control.apply().exits(0);
    date_the_ca(&control.node, -3650, -1);
    control.apply().exits(1).says("the CA expired");
    let page = include_str!("../../docs/control-plane/rotation.md");
    let line = page.lines().find(|line| line.starts_with("openssl "));
    let mut shell = Command::new("sh");
    shell
        .args(["-c", line.unwrap()])
        .current_dir(control.node.path("/etc/nodeboot/secrets"));
    assert!(shell.status().unwrap().success());
    control.apply().exits(0);
}
