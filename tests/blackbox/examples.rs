//! The configs in `docs/examples`, and golden renderings of them in `tests/golden`.
//!
//! After a deliberate change, `NODEBOOT_UPDATE_GOLDEN=1 cargo test examples` writes those anew.
//! They are what `plan` prints, since `apply` would download from the examples' hosts.

use std::fs;

use crate::support::{Node, in_project};

const RENDERED: [&str; 4] = [
    "first-look.yaml",
    "service.yaml",
    "worker",
    "preinstalled-worker.yaml",
];

/// A node with `examples` and `golden` in its working folder.
fn node() -> Node {
    let node = Node::new();
    for (name, folder) in [("examples", "docs/examples"), ("golden", "tests/golden")] {
        std::os::unix::fs::symlink(in_project(folder), node.beside(name)).unwrap();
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

#[test]
fn the_examples_render_as_their_golden_files_say() {
    let node = node();
    node.put("/etc/nodeboot/token", "abcdef.0123456789abcdef\n");
    for example in RENDERED {
        for arch in ["amd64", "arm64"] {
            let line = format!("plan --config examples/{example} --facts golden/{arch}.facts.yaml");
            let rendered = node.run(&line).exits(0).stdout;
            let name = format!("golden/{}.{arch}.plan", example.trim_end_matches(".yaml"));
            if std::env::var_os("NODEBOOT_UPDATE_GOLDEN").is_some() {
                node.save(&name, &rendered);
            }
            let golden = fs::read_to_string(node.beside(&name)).unwrap();
            assert!(
                golden == rendered,
                "tests/{name} differs. If that is meant, run this with NODEBOOT_UPDATE_GOLDEN=1.\n{}",
                similar::TextDiff::from_lines(&golden, &rendered).unified_diff()
            );
        }
    }
}
