//! The configs in `docs/examples`, and golden renderings of them in `tests/golden`.
//!
//! After a deliberate change, `NODEBOOT_UPDATE_GOLDEN=1 cargo test examples` writes those anew.
//! They are what `plan` prints, since `apply` would download from the examples' hosts.

use std::fs;

use crate::support::{Node, in_project};

const RENDERED: &[&str] = &[
    "first-look.yaml",
    "service.yaml",
    "worker",
    "preinstalled-worker.yaml",
    "hooks.yaml",
    "registries.yaml",
    "runtimes.yaml",
    "tuning.yaml",
    "disks.yaml",
];

/// A name for each distribution, and its facts.
const DISTROS: [(&str, &str); 4] = [
    ("ubuntu", "os: {id: ubuntu, idLike: [debian]}"),
    ("rocky", "os: {id: rocky, idLike: [rhel]}\nselinux: true"),
    ("amazon", "os: {id: amzn, versionId: 2023}"),
    ("flatcar", "os: {id: flatcar, idLike: [coreos]}"),
];

/// A node with `examples` and `golden` in its working directory.
fn node() -> Node {
    let node = Node::new();
    for (name, dir) in [("examples", "docs/examples"), ("golden", "tests/golden")] {
        std::os::unix::fs::symlink(in_project(dir), node.beside(name)).unwrap();
    }
    node
}

#[test]
fn every_example_is_valid() {
    let node = node();
    let examples = Vec::from_iter(fs::read_dir(node.beside("examples")).unwrap());
    assert!(examples.len() >= RENDERED.len());
    for example in examples {
        let name = example.unwrap().file_name();
        let line = format!("validate --config examples/{}", name.display());
        node.run(&line).exits(0).says("The config is valid.");
    }
}

/// Compares the plan of `configs` with `tests/golden/NAME.ARCH.plan`.
fn assert_golden(name: &str, arch: &str, configs: &str, more_facts: &str) {
    let node = node();
    let golden = |name: &str| fs::read_to_string(node.beside(&format!("golden/{name}"))).unwrap();
    node.put("/etc/nodeboot/token", "abcdef.0123456789abcdef\n");
    node.chmod("/etc/nodeboot/token", 0o600);
    node.put("/etc/nodeboot/ca.pem", golden("ca.pem"));
    node.save(
        "facts.yaml",
        golden(&format!("{arch}.facts.yaml")) + more_facts,
    );
    let plan = node
        .run(&format!("plan {configs} --facts facts.yaml"))
        .exits(0);
    let rendered: String = plan
        .stdout
        .split_inclusive('\n')
        .map(without_own_hash)
        .collect();
    let name = format!("{name}.{arch}.plan");
    if std::env::var_os("NODEBOOT_UPDATE_GOLDEN").is_some() {
        node.save(&format!("golden/{name}"), &rendered);
    }
    assert!(
        golden(&name) == rendered,
        "tests/golden/{name} differs. If that is meant, run this with NODEBOOT_UPDATE_GOLDEN=1.\n{}",
        similar::TextDiff::from_lines(&golden(&name), &rendered).unified_diff()
    );
}

/// nodeboot installs itself, and every build has another hash.
fn without_own_hash(line: &str) -> String {
    match line.split_once("sha256:") {
        Some((start, rest)) if start.contains("asset:nodeboot") => {
            format!("{start}itself{}", &rest[64..])
        }
        _ => line.into(),
    }
}

#[test]
fn the_examples_render_as_their_golden_files_say() {
    for example in RENDERED {
        let name = example.trim_end_matches(".yaml");
        assert_golden(name, "amd64", &format!("--config examples/{example}"), "");
    }
}

#[test]
fn a_worker_renders_for_arm64_as_its_golden_file_says() {
    assert_golden("worker", "arm64", "--config examples/worker", "");
}

#[test]
fn a_worker_renders_on_each_distribution_as_its_golden_files_say() {
    for (name, facts) in DISTROS {
        assert_golden(
            name,
            "amd64",
            "--config examples/worker --config examples/os.yaml",
            facts,
        );
    }
}
