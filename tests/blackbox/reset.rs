//! What `reset` takes from a node that has keys and data, and what it leaves.

use std::fs;

use serde_json::Value;

use crate::control_plane::ControlPlane;
use crate::support::Node;

const KEY: &str = "/etc/nodeboot/secrets/ca.key";
const SNAPSHOT: &str = "etcd-20260101T000000Z-r1.db";
const RECORD: &str = r#"{"format": 1}"#;

fn applied(sections: &str) -> ControlPlane {
    let control = ControlPlane::new(sections);
    control.apply().exits(0);
    control
}

/// Stand-ins for what etcd and the daemon write.
fn put_data(node: &Node, data: &str, store: &str) -> Vec<String> {
    let paths = vec![
        format!("{data}/member/wal/0.wal"),
        format!("{data}/aside-20260101T000000.000Z/wal/0.wal"),
        format!("{data}/seat.json"),
        format!("{store}/{SNAPSHOT}"),
        format!("{store}/founded.json"),
    ];
    paths.iter().for_each(|path| node.put(path, RECORD));
    paths
}

fn files_with_keys(node: &Node) -> Vec<String> {
    let mut tree = node.whole_tree();
    tree.retain(|_, found| found.contains("PRIVATE KEY") || found.contains("secretbox"));
    tree.into_keys().collect()
}

#[test]
fn a_control_plane_node_is_not_reset_until_the_operator_decides_about_its_data() {
    let ControlPlane { node, .. } = applied("");
    let before = node.whole_tree();
    (node.run("reset --yes").exits(2).says("--keep-data")).says("--wipe-data");
    node.run("reset --yes --keep-data --wipe-data").exits(2);
    node.run("reset --wipe-data").exits(2).says("--yes");
    assert_eq!(node.whole_tree(), before);

    // A damaged config does not make it a worker.
    fs::remove_dir_all(node.path("/var/lib/nodeboot/generations")).unwrap();
    node.put("/var/lib/nodeboot/config.json", "{");
    node.run("reset --yes").exits(2).says("--keep-data");
}

#[test]
fn data_is_kept_and_later_wiped_wherever_it_lies() {
    for (data, store) in [
        ("/var/lib/etcd", "/var/lib/etcd-snapshots"),
        ("/var/lib/nodeboot/etcd", "/var/cache/nodeboot/snapshots"),
        ("/var/lib/nodeboot", "/var/lib/nodeboot/daemon"),
    ] {
        let settings = format!("etcd: {{dataDir: {data}, snapshots: {{store: {store}}}}}");
        let ControlPlane { node, .. } = applied(&settings);
        let mut paths = put_data(&node, data, store);
        paths.push(KEY.into());
        for line in ["reset --yes --keep-data", "reset --yes"] {
            node.run(line).exits(0);
            assert!(paths.iter().all(|path| node.has(path)), "{data}: {line}");
            let keys = files_with_keys(&node);
            assert!(
                keys.iter()
                    .all(|path| path.starts_with("/etc/nodeboot/secrets/")),
                "{keys:?}"
            );
        }
        node.run("reset --yes --wipe-data").exits(0);
        assert!(!paths.iter().any(|path| node.has(path)), "{data}");
    }
}

#[test]
fn wiping_leaves_no_key_and_all_that_nodeboot_did_not_write() {
    let ControlPlane { node, .. } = applied("etcd: {dataDir: /data, snapshots: {store: /backup}}");
    put_data(&node, "/data", "/backup");
    let theirs = [
        "/backup/etcd-before-the-move.db",
        "/backup/index.json",
        "/data/settings.json",
        "/etc/nodeboot/secrets/README",
        "/var/lib/nodeboot/notes/a",
    ];
    theirs.iter().for_each(|path| node.put(path, "{}"));
    let ran = node.run("reset --yes --wipe-data").exits(0);
    ran.says("/var/lib/nodeboot/notes stays");
    let mut files = node.whole_tree();
    let lasting = ["/etc/hosts", "/usr/local/bin/nodeboot"];
    files.retain(|path, found| found.starts_with("file") && !lasting.contains(&path.as_str()));
    assert_eq!(Vec::from_iter(files.into_keys()), theirs);
}

#[test]
fn a_store_that_another_cluster_uses_too_is_not_wiped() {
    let ControlPlane { node, .. } = applied("etcd: {snapshots: {store: /backup}}");
    let paths = ["0123456789ab", "ba9876543210"]
        .map(|cluster| format!("/backup/etcd-20260101T000000Z-r1-c{cluster}-e1-manual.db"));
    paths.iter().for_each(|path| node.put(path, ""));
    let ran = node.run("reset --yes --wipe-data").exits(0);
    ran.says("more than one cluster");
    assert!(paths.iter().all(|path| node.has(path)));
}

#[test]
fn keys_that_only_the_saved_config_has_stay_with_the_data() {
    let ControlPlane { node, .. } = applied("");
    let key = node.read(KEY);
    fs::remove_dir_all(node.path("/etc/nodeboot/secrets")).unwrap();
    node.run("reset --yes --keep-data").exits(0);
    assert_eq!(node.read("/var/lib/nodeboot/secrets/ca.key"), key);
    node.run("reset --yes --wipe-data").exits(0);
    assert_eq!(files_with_keys(&node), [""; 0]);
}

#[test]
fn another_tools_keys_and_credentials_are_there_again() {
    let control = ControlPlane::new("");
    let theirs = [
        "/etc/kubernetes/kubelet.conf",
        "/etc/kubernetes/pki/ca.crt",
        "/etc/kubernetes/pki/ca.key",
        "/etc/kubernetes/pki/etcd/server.crt",
        "/etc/kubernetes/pki/etcd/server.key",
        "/etc/etcd/pki/server.crt",
        "/etc/etcd/pki/server.key",
        "/var/lib/kubelet/pki/kubelet.key",
    ];
    let node = &control.node;
    theirs.iter().for_each(|path| node.put(path, "theirs"));
    for _ in 0..2 {
        control.apply().exits(0);
    }
    let kubelets = "/var/lib/kubelet/pki/kubelet-server-current.pem";
    node.put(kubelets, "made by nodeboot's kubelet");
    node.run("reset --yes --keep-data").exits(0);
    assert_eq!(theirs.map(|path| node.read(path)), ["theirs"; 8]);
    assert!(!node.has(kubelets));
}

#[test]
fn keys_that_the_first_release_issued_and_did_not_record_go_too() {
    let ControlPlane { node, .. } = applied("");
    let path = "/var/lib/nodeboot/state.json";
    let mut state: Value = serde_json::from_str(&node.read(path)).unwrap();
    let resources = state["data"]["resources"].as_object_mut().unwrap();
    resources.retain(|id, _| !id.starts_with("certificate:"));
    let paths = state["data"]["paths"].as_object_mut().unwrap();
    paths.retain(|_, record| {
        record.as_object_mut().unwrap().remove("written");
        !record["holders"].to_string().contains("certificate:")
    });
    node.put(path, state.to_string());
    for file in ["server.crt", "server.key", "peer.crt", "peer.key"] {
        let text = node.read(&format!("/etc/etcd/pki/{file}"));
        node.put(&format!("/etc/kubernetes/pki/etcd/{file}"), text);
    }
    node.run("reset --yes --wipe-data").exits(0);
    assert_eq!(files_with_keys(&node), [""; 0]);
    assert!(!node.has("/etc/kubernetes"));
}

#[test]
fn wiping_deletes_the_kept_copies_of_the_clusters_keys_and_no_others() {
    let ControlPlane { node, .. } = applied("");
    let path = "/var/lib/nodeboot/state.json";
    let mut state: Value = serde_json::from_str(&node.read(path)).unwrap();
    for record in state["data"]["paths"].as_object_mut().unwrap().values_mut() {
        record.as_object_mut().unwrap().remove("written");
    }
    node.put(path, state.to_string());
    // It no longer matches the config, so it is copied before it goes.
    node.put(
        "/etc/kubernetes/kube-controller-manager/ca.key",
        node.read(KEY) + "\n\n",
    );
    let theirs = "/var/lib/nodeboot/kept/0/etc/kubernetes/kube-apiserver/webhook.key";
    node.put(theirs, "theirs");
    node.run("reset --yes --wipe-data").exits(0);
    assert_eq!(files_with_keys(&node), [""; 0]);
    assert!(node.has(theirs));
}

#[test]
fn only_a_cni_config_made_from_nodeboots_template_goes() {
    let path = "/etc/cni/net.d/10-containerd-net.conflist";
    for (network, stays) in [("nodeboot", false), ("theirs", true)] {
        let ControlPlane { node, .. } = applied("");
        node.put(path, format!(r#"{{"name": "{network}"}}"#));
        node.run("reset --yes --keep-data").exits(0);
        assert_eq!(node.has(path), stays);
    }
}

#[test]
fn a_kubelet_and_an_etcd_of_another_tool_are_left_alone() {
    let node = Node::new();
    for unit in ["kubelet.service", "etcd.service"] {
        let path = format!("/etc/systemd/system/{unit}");
        node.put(&path, "[Install]\nWantedBy=multi-user.target\n");
        node.link(
            &format!("/etc/systemd/system/multi-user.target.wants/{unit}"),
            path,
        );
    }
    node.put("/etc/kubernetes/kubelet.conf", "theirs");
    let before = node.tree();
    node.apply("units: [{name: kubelet.service, dropins: [{name: a, content: a}]}]");
    node.run("reset --yes").exits(0);
    assert_eq!(node.tree(), before);
}

#[test]
fn an_original_that_the_state_has_forgotten_stays() {
    let node = Node::new();
    node.put("/app", "original");
    node.apply("files: [{path: /app, content: ours}]");
    fs::remove_file(node.path("/var/lib/nodeboot/state.json")).unwrap();
    node.run("reset --yes").exits(0).says("displaced stays");
    assert!(
        node.whole_tree()
            .values()
            .any(|found| found.ends_with("\noriginal"))
    );
}
