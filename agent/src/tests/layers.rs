//! A directory of `agent/src` imports only from those before it.

use std::path::Path;

const LAYERS: [&str; 26] = [
    "types",
    "sensitive",
    "stored",
    "logging",
    "pki",
    "net",
    "cloud",
    "source",
    "config",
    "facts",
    "model",
    "host",
    "clients",
    "assets",
    "engine",
    "compat",
    "node",
    "cluster",
    "daemon",
    "setup",
    "delivery",
    "inspect",
    "rotation",
    "inventory",
    "cli",
    "fuzzing",
];

/// The first names of the paths that follow `root`, as in `root::a::b` and `root::{a, b::c}`.
fn names_after<'a>(root: &str, code: &'a str) -> Vec<&'a str> {
    let word = |text: &'a str| {
        let mut words = (text.trim_start()).split(|c: char| !c.is_alphanumeric() && c != '_');
        words.next().unwrap()
    };
    let mut names = Vec::new();
    for rest in code.split(root).skip(1) {
        names.push(word(rest));
        let mut depth = 0;
        for (index, byte) in rest.bytes().enumerate() {
            depth += i32::from(byte == b'{') - i32::from(byte == b'}');
            match (depth, byte) {
                (0, _) => break,
                (1, b'{' | b',') => names.push(word(&rest[index + 1..])),
                _ => (),
            }
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

/// The later layers that the code in `file` names.
fn violations<'a>(file: &Path, code: &'a str) -> Vec<&'a str> {
    let rank = |name: &str| LAYERS.iter().position(|layer| *layer == name);
    let layer = file.iter().next().unwrap().to_str().unwrap();
    let own = rank(layer).unwrap_or_else(|| panic!("{layer} has no place among the layers"));
    let depth = file.iter().count() - usize::from(file.ends_with("mod.rs"));
    let outside_tests = code.split("mod tests {").next().unwrap();
    let mut names = names_after("crate::", code);
    names.extend(names_after(&"super::".repeat(depth), outside_tests));
    names.retain(|name| rank(name) > Some(own));
    names
}

#[test]
fn no_layer_imports_a_later_one() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("agent/src");
    let pattern = glob::Pattern::escape(source.to_str().unwrap()) + "/*/**/*.rs";
    let paths = Vec::from_iter(glob::glob(&pattern).unwrap().map(Result::unwrap));
    assert!(paths.len() > LAYERS.len());
    let mut found = Vec::new();
    for path in &paths {
        let file = path.strip_prefix(&source).unwrap();
        if !file.starts_with("tests") {
            let code = std::fs::read_to_string(path).unwrap();
            let named = |layer| format!("{} imports {layer}", file.display());
            found.extend(violations(file, &code).into_iter().map(named));
        }
    }
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn every_spelling_of_an_import_is_seen() {
    let found = |code| violations(Path::new("model/cni.rs"), code);
    assert_eq!(found("use crate::host::Root;"), ["host"]);
    assert_eq!(found("use crate::{config::{cli}, node};"), ["node"]);
    assert_eq!(found("let root = super::super::host::Root;"), ["host"]);
    assert!(found("use crate::types::Mode; use super::host;").is_empty());
}
