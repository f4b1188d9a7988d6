//! `install`, and the check for a copied disk that its units run.

use serde_json::{Value, json};

use crate::support::{HEADER, Node, Server, sha256};

const WANTS: &str = "/etc/systemd/system/multi-user.target.wants";
const MOTD: &str = "files: [{path: /etc/motd, content: hello}]\n";

fn arguments(node: &Node) -> Value {
    let saved: Value =
        serde_json::from_str(&node.read("/var/lib/nodeboot/bootstrap.json")).unwrap();
    assert_eq!(saved["format"], 1);
    saved["arguments"].clone()
}

#[test]
fn it_enables_the_units_and_keeps_a_private_copy_of_a_loose_config() {
    let node = Node::new();
    node.configure(MOTD).run("install").exits(0);
    for unit in ["bootstrap", "identity"] {
        assert!(node.has(&format!("{WANTS}/nodeboot-{unit}.service")));
    }
    assert!(node.has("/usr/local/bin/nodeboot") && !node.has("/etc/motd"));
    assert_eq!(
        arguments(&node),
        json!(["--cloud=none", "--config=/etc/nodeboot/installed/0"])
    );
    assert_eq!(
        node.tree()["/etc/nodeboot/installed/0/00000.yaml"],
        format!("file 0600\n{HEADER}{MOTD}")
    );
    assert!(node.run("install --json").exits(0).changes().is_empty());
}

#[test]
fn a_config_in_etc_and_a_url_are_referenced_and_no_unit_shows_the_url() {
    let node = Node::new();
    node.configure(MOTD).run("install").exits(0);
    node.save("root/etc/nodeboot/node.yaml", HEADER);
    let url = "https://store.test/pool.yaml?signature=hunter2";
    let line = format!("install --config root/etc/nodeboot/node.yaml --config {url}");
    node.run(&line).exits(0).never_says("hunter2");
    assert_eq!(
        arguments(&node),
        json!([
            "--cloud=none",
            "--config=/etc/nodeboot/node.yaml",
            format!("--config={url}")
        ])
    );
    assert!(!node.has("/etc/nodeboot/installed"));
    for (path, description) in node.whole_tree() {
        let is_private = description.starts_with("file 0600");
        assert!(is_private || !description.contains("hunter2"), "{path}");
    }
}

#[test]
fn a_bad_config_installs_nothing() {
    let node = Node::new();
    node.configure("filez: []\n")
        .run("install")
        .exits(2)
        .says("filez");
    assert!(node.whole_tree().is_empty());
}

#[test]
fn a_copied_disk_loses_the_old_nodes_identity_and_keeps_its_cache_and_data() {
    let (node, server) = (Node::new(), Server::http());
    let boot_on = |machine: &str| {
        node.save("root/sys/class/dmi/id/product_uuid", format!("{machine}\n"));
        node.run("boot identity").exits(0)
    };
    let config = format!(
        "assets: [{{name: tool, urls: ['{}'], sha256: '{}', install: {{path: /opt/tool}}}}]\n\
         units: [{{name: kubelet.service, enabled: true, content: \"[Install]\\nWantedBy=multi-user.target\"}}]\n",
        server.serve("/tool", "tool"),
        sha256("tool")
    );
    node.apply(&config);
    node.run("install").exits(0);
    let identity = [
        "/etc/etcd/pki/peer.key",
        "/etc/kubernetes/kubelet.conf",
        "/var/lib/kubelet/pki/kubelet-client-current.pem",
        "/var/lib/nodeboot/config.json",
        "/var/lib/nodeboot/daemon/roster.json",
        "/var/lib/nodeboot/hooks/register",
    ];
    for path in identity.iter().chain(&["/var/lib/etcd/member/wal"]) {
        node.save(&format!("root{path}"), "the old node's");
    }
    boot_on("EC2AAAAA-0000");
    let before = node.tree();
    assert_eq!(boot_on("ec2aaaaa-0000").stderr, "");
    assert!(identity.iter().all(|path| node.has(path)));
    assert!(before.contains_key(&format!("{WANTS}/kubelet.service")));

    boot_on("ec2bbbbb-0000").says("ec2aaaaa-0000");
    assert!(!identity.iter().any(|path| node.has(path)));
    assert!(!node.has("/var/lib/nodeboot/bootstrap.json"));
    assert!(!node.has(&format!("{WANTS}/kubelet.service")));
    assert!(node.has("/var/lib/etcd/member/wal"));
    let kept = node.whole_tree().into_values();
    assert_eq!(
        kept.filter(|file| file.ends_with("the old node's")).count(),
        7
    );
    assert_eq!(boot_on("ec2bbbbb-0000").stderr, "");

    std::fs::remove_file(node.path("/opt/tool")).unwrap();
    node.apply(&config);
    assert!(node.has("/opt/tool") && node.has(&format!("{WANTS}/kubelet.service")));
    assert_eq!(server.targets(), ["/tool"]);
}
