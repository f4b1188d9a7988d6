//! The JSON Schemas, for editors.
//!
//! They come from a stored copy, since the code that derives them would add 300 KB to the binary.
//! After changing a config's type, `NODEBOOT_UPDATE_GOLDEN=1 cargo test schema` writes it anew.

use serde_json::Value;

/// The definitions that only a cluster file uses.
const OF_CLUSTER_FILE: [&str; 5] = [
    "ClusterHost",
    "ClusterKind",
    "Configs",
    "Destination",
    "HostRole",
];

pub fn of_cluster_file() -> Value {
    serde_json::from_str(include_str!("schema.json")).expect("a test has written it")
}

pub fn of_node_config() -> Value {
    let mut whole = of_cluster_file();
    let (mut schema, mut definitions) = (
        whole["definitions"]["NodeConfig"].take(),
        whole["definitions"].take(),
    );
    if let Some(all) = definitions.as_object_mut() {
        all.retain(|name, it| !it.is_null() && !OF_CLUSTER_FILE.contains(&name.as_str()));
    }
    (schema["$schema"], schema["title"]) = (whole["$schema"].take(), "NodeConfig".into());
    schema["definitions"] = definitions;
    schema
}

#[test]
fn the_stored_schema_is_that_of_the_types() {
    // Draft 7 is what most editors' YAML support reads.
    let generator = || schemars::generate::SchemaSettings::draft07().into_generator();
    let cluster = generator()
        .into_root_schema_for::<super::cluster_file::ClusterFile>()
        .to_value();
    if std::env::var_os("NODEBOOT_UPDATE_GOLDEN").is_some() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/agent/src/config/schema.json");
        return std::fs::write(path, format!("{cluster}\n")).unwrap();
    }
    let node = generator()
        .into_root_schema_for::<super::NodeConfig>()
        .to_value();
    assert!(
        of_cluster_file() == cluster,
        "run `NODEBOOT_UPDATE_GOLDEN=1 cargo test schema`"
    );
    assert!(of_node_config() == node, "correct OF_CLUSTER_FILE");
}
