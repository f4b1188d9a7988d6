//! `nodeboot cluster`, as far as it goes without a cluster. A script stands in for ssh.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use crate::support::{Node, Ran, in_project};

const HEAD: &str = "apiVersion: nodeboot/v1\nkind: Cluster\nhosts:\n  - {name: a, ssh: first, role: control-plane}\n";

/// The file's line 5 is the first of `rest`.
fn validate(rest: &str) -> Ran {
    let node = Node::new();
    node.save("cluster.yaml", format!("{HEAD}{rest}"));
    node.run("cluster validate --config cluster.yaml")
}

#[test]
fn the_manuals_file_is_valid() {
    let page = fs::read_to_string(in_project("docs/control-plane/cluster-file.md")).unwrap();
    let (_, rest) = page.split_once("```yaml\n").unwrap();
    let node = Node::new();
    node.save("node.yaml", rest.split_once("```").unwrap().0);
    node.run("cluster validate").exits(0).never_says("warning");
    let schema = node.run("cluster schema").exits(0).json();
    assert!(schema["definitions"]["NodeConfig"]["properties"]["files"].is_object());
}

#[test]
fn each_problem_has_its_line_and_its_path_in_the_cluster_file() {
    for (rest, expected) in [
        (
            "  - {name: w, shh: w}\n",
            "5: hosts[1].shh: unknown key; did you mean `ssh`?",
        ),
        ("  - {name: a, ssh: other}\n", "5: hosts[1]: duplicate"),
        (
            "  - {name: w, ssh: first}\n",
            "5: hosts[1].ssh: an earlier host",
        ),
        (
            "  - {name: w, ssh: -oProxyCommand=x}\n",
            "5: hosts[1].ssh: ",
        ),
        ("  - {name: w, ssh: 'me@w:2222'}\n", "ssh://USER@HOST:PORT"),
        (
            "  - {name: a.b, ssh: b, role: control-plane}\n",
            "5: hosts[1].name: ",
        ),
        (
            "config:\n  all:\n    etcd: {quotaMiB: 4096}\n",
            "7: config.all.etcd: workers would get this too",
        ),
        (
            "config:\n  all:\n    node: {name: x}\n",
            "7: config.all.node.name: ",
        ),
        (
            "config:\n  all:\n    versions: {kubernetes: 1.20.0}\n",
            "7: config.all.versions.kubernetes: ",
        ),
        (
            "config:\n  controlPlane:\n    controlPlane:\n      adminGroup: system:authenticated\n",
            "8: config.controlPlane.controlPlane.adminGroup: ",
        ),
        (
            "  - name: w\n    ssh: w\n    config:\n      node:\n        labels: {kubernetes.io/x: y}\n",
            "9: hosts[1].config.node.labels.kubernetes.io/x: kubelet may not",
        ),
    ] {
        validate(rest).exits(2).says("cluster.yaml:").says(expected);
    }
    let skewed = "  - {name: w, ssh: w, config: {versions: {kubernetes: 1.34.3}}}\nconfig: {all: {versions: {kubernetes: 1.33.4}}}\n";
    validate(skewed).exits(2).says("w: ").says("newer");
    validate("config:\n  pools: {bacth: {}}\n")
        .exits(0)
        .says("no host is in this pool");
}

/// Runs `cluster ARGUMENTS` where each host answers as `script` does. It logs ssh's arguments.
fn with_hosts(script: &str, arguments: &str) -> (Node, Ran) {
    let node = Node::new();
    node.save("cluster.yaml", HEAD);
    node.save(
        "bin/ssh",
        format!("#!/bin/sh\n[ \"$1\" = -G ] && exit\necho \"$@\" >>calls\n{script}\n"),
    );
    fs::set_permissions(node.beside("bin/ssh"), PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_nodeboot"));
    command
        .arg("cluster")
        .args(arguments.split(' '))
        .args(["--cloud", "none"]);
    command
        .current_dir(node.beside(""))
        .env_clear()
        .env("PATH", node.beside("bin"));
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let ran = Ran::wait_for(command.spawn().unwrap());
    (node, ran)
}

#[test]
fn no_cluster_is_started_on_a_host_that_cannot_be_asked_or_served() {
    let probe = |machine, usage| format!("printf 'nodeboot-ssh\\n{machine}\\nid\\n{usage}\\n'");
    let other = if cfg!(target_arch = "x86_64") {
        "aarch64"
    } else {
        "x86_64"
    };
    for (script, code, expected) in [
        (
            "echo 'No route to host' >&2; exit 255",
            1,
            "a: cannot reach first: No route to host",
        ),
        (
            "echo 'Host key verification failed.' >&2; exit 255",
            2,
            "a: ssh refuses the host key",
        ),
        (
            "echo 'sudo: a password is required' >&2; exit 1",
            1,
            "sudo without a password",
        ),
        (&probe(other, "unused"), 2, "give that with --binary"),
        (&probe("riscv64", "unused"), 2, "does not run on `riscv64`"),
        (&probe("x86_64", "used"), 2, "nodeboot manages it already"),
    ] {
        let (node, ran) = with_hosts(script, "apply");
        ran.exits(code).says(expected);
        let calls = fs::read_to_string(node.beside("calls")).unwrap();
        assert_eq!(calls.matches("BatchMode=yes").count(), 1, "{calls}");
        assert!(!node.beside("cluster.secrets").exists());
    }
}

#[test]
fn no_backup_is_unencrypted_or_replaces_another_file() {
    for (arguments, expected) in [
        ("backup --out new", "a passphrase is needed"),
        (
            "backup --out new --recipient AGE-SECRET-KEY-1QQQ",
            "expected a public key",
        ),
        ("backup --out cluster.yaml", "is no backup"),
        ("restore --from cluster.yaml", "is no backup"),
    ] {
        let (node, ran) = with_hosts("exit 255", arguments);
        ran.exits(2).says(expected).never_says("1QQQ");
        assert!(!node.beside("new").exists() && !node.beside("calls").exists());
    }
}

#[test]
fn every_alert_links_to_its_section_of_the_manual() {
    let read = |path| fs::read_to_string(in_project(path)).unwrap();
    let rules: serde_json::Value =
        serde_yaml::from_str(&read("packaging/prometheus/alerts.yaml")).unwrap();
    let (page, tests) = (
        "docs/fleet/monitoring.md",
        read("packaging/prometheus/alerts.test.yaml"),
    );
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        let name = rule["alert"].as_str().unwrap();
        assert_eq!(
            rule["annotations"]["runbook_url"],
            format!("{page}#{}", name.to_lowercase())
        );
        assert!(
            read(page).contains(&format!("\n## {name}\n")) && tests.contains(name),
            "{name}"
        );
    }
}
