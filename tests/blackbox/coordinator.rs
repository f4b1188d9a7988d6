//! `coordinator`, and the operator's commands on its cluster, against a scripted API server.

use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::{Node, Ran, Reply, Server, wait_until};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const CONTROL: &str = "/api/v1/namespaces/kube-system/configmaps/nodeboot-rollout";
const PROBES: &str = "/api/v1/namespaces/nodeboot-probes";
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

struct Cluster {
    api: Server,
    laptop: Node,
}

impl Cluster {
    /// As the manifest leaves it. No Node has an address, so the probes connect to nothing.
    fn with(nodes: &[Value]) -> Self {
        let ((api, ca), laptop) = (Server::https(), Node::new());
        api.serve("/version", json!({"gitVersion": "v1.34.3"}).to_string());
        api.serve("/api/v1/nodes", json!({"items": nodes}).to_string());
        for path in [CONTROL, PROBES, &format!("{LEASES}/nodeboot-coordinator")] {
            api.serve(path, "{}");
        }
        let kubeconfig = json!({
            "clusters": [{"name": "c", "cluster": {"server": api.url(""), "certificate-authority": "ca.crt"}}],
            "users": [{"name": "u", "user": {"token": "admin"}}],
        });
        laptop.save("kubeconfig", kubeconfig.to_string());
        laptop.save("ca.crt", &ca);
        laptop.save("node.yaml", "maxUnavailable: 9");
        laptop.put(&format!("{ACCOUNT}/ca.crt"), ca);
        laptop.put(&format!("{ACCOUNT}/token"), "first-token");
        Self { api, laptop }
    }

    fn start_pod(&self) -> Child {
        let url = self.api.url("");
        let mut command = self.laptop.command("coordinator");
        command.env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
        command.env("KUBERNETES_SERVICE_PORT", url.rsplit(':').next().unwrap());
        command.spawn().unwrap()
    }

    fn run(&self, command: &str) -> Ran {
        (self.laptop).run(&format!("{command} --kubeconfig kubeconfig"))
    }

    /// Each as "METHOD path".
    fn calls(&self) -> Vec<String> {
        let requests = self.api.requests().into_iter();
        (requests.map(|it| format!("{} {}", it.method, it.target.split('?').next().unwrap())))
            .collect()
    }

    fn wait_for(&self, call: &str) {
        wait_until(call, || self.calls().iter().any(|it| it == call));
    }
}

fn terminate(child: Child) -> Ran {
    kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
    Ran::wait_for(child)
}

fn unmanaged(name: &str, ready: &str) -> Value {
    let conditions = json!([{"type": "Ready", "status": ready}]);
    json!({"metadata": {"name": name}, "status": {"conditions": conditions}})
}

fn reporting(name: &str, report: Value) -> Value {
    let mut node = unmanaged(name, "True");
    node["metadata"]["annotations"] = json!({"nodeboot/report": report.to_string()});
    node["metadata"]["labels"] = json!({"node-restriction.kubernetes.io/nodeboot": ""});
    node
}

/// It asks for a slot with a drain, and has it in `phase` unless that is empty.
fn asking(name: &str, phase: &str) -> Value {
    let progress = json!({"stage": "waiting"});
    let report = json!({"healthy": true, "request": {"id": "a"}, "progress": progress});
    let mut node = reporting(name, report);
    if !phase.is_empty() {
        let record = json!({
            "id": "a", "wave": "later", "wasHealthy": true, "mostPods": 0, "term": 0, "since": 0, "baseline": [],
        });
        let metadata = &mut node["metadata"];
        metadata["labels"]["node-restriction.kubernetes.io/nodeboot-slot"] =
            json!(format!("{phase}.a"));
        metadata["annotations"]["nodeboot/slot"] = json!(record.to_string());
        node["spec"] = json!({"unschedulable": true});
    }
    node
}

fn manifest(laptop: &Node, flags: &str) -> Vec<Value> {
    let ran = laptop.run(&format!("coordinator --print-manifest {flags}"));
    let text = ran.exits(0).stdout;
    let documents = serde_yaml::Deserializer::from_str(&text);
    Vec::from_iter(documents.map(|it| Value::deserialize(it).unwrap()))
}

/// Whether RBAC lets the manifest's roles make `call`.
fn allows(manifest: &[Value], call: &str) -> bool {
    let (method, path) = call.split_once(' ').unwrap();
    let parts = Vec::from_iter(path.split('/').skip(1));
    let (group, rest) = match &parts[..] {
        ["api", _, rest @ ..] => ("", rest),
        ["apis", group, _, rest @ ..] => (*group, rest),
        _ => return path == "/version",
    };
    let (namespace, rest) = match rest {
        ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
        _ => ("", rest),
    };
    let (resource, name) = match rest {
        [resource, name, sub] => (format!("{resource}/{sub}"), *name),
        _ => (rest[0].into(), rest.get(1).copied().unwrap_or_default()),
    };
    let verb = match (method, name) {
        ("GET", "") => "list",
        ("DELETE", "") => "deletecollection",
        ("POST", _) => "create",
        ("PUT", _) => "update",
        _ => &method.to_lowercase(),
    };
    let has =
        |list: &Value, item: &str| list.as_array().is_some_and(|it| it.contains(&json!(item)));
    (manifest.iter())
        .filter(|it| it["kind"] == "ClusterRole" || it["metadata"]["namespace"] == namespace)
        .flat_map(|role| role["rules"].as_array().into_iter().flatten())
        .filter(|rule| rule["resourceNames"].is_null() || has(&rule["resourceNames"], name))
        .any(|rule| {
            has(&rule["apiGroups"], group)
                && has(&rule["resources"], &resource)
                && has(&rule["verbs"], verb)
        })
}

#[test]
fn it_keeps_within_its_rbac_and_leaves_unmanaged_nodes_alone() {
    let mut draining = asking("draining", "draining");
    let record = &mut draining["metadata"]["annotations"]["nodeboot/slot"];
    *record = json!((record.as_str().unwrap()).replace('}', r#","pods":["u"]}"#));
    let mut done = asking("done", "probing");
    done["metadata"]["annotations"]["nodeboot/report"] = json!("{}");
    let cluster = Cluster::with(&[
        unmanaged("theirs", "False"),
        asking("asking", ""),
        draining,
        asking("probing", "probing"),
        done,
        reporting(
            "failed",
            json!({"failed": true, "progress": {"change": {"id": "aaaaaaaaaaaa", "added": [], "kept": [], "removed": []}}}),
        ),
    ]);
    let owners = json!([{"kind": "ReplicaSet", "controller": true}]);
    let pod = json!({"namespace": "shop", "name": "web", "uid": "u", "ownerReferences": owners});
    let pods = json!({"items": [{"metadata": pod}]});
    cluster.api.serve("/api/v1/pods", pods.to_string());
    let child = cluster.start_pod();
    for call in [
        "PATCH /api/v1/nodes/asking",
        "POST /api/v1/namespaces/shop/pods/web/eviction",
        &format!("POST {PROBES}/pods"),
        &format!("DELETE {PROBES}/pods"),
        &format!("PATCH {CONTROL}"),
    ] {
        cluster.wait_for(call);
    }
    let ran = terminate(child).exits(0);
    ran.says("is the leader").never_says("first-token");

    let manifest = manifest(&cluster.laptop, "");
    for call in cluster.calls() {
        assert!(
            allows(&manifest, &call) && !call.contains("theirs"),
            "{call}"
        );
    }
    for call in [
        "POST /api/v1/namespaces/kube-system/pods",
        "POST /api/v1/namespaces/kube-system/configmaps",
        "PATCH /api/v1/namespaces/kube-system/configmaps/kube-proxy",
        "GET /api/v1/namespaces/kube-system/secrets",
        "DELETE /api/v1/nodes/asking",
        &format!("PUT {LEASES}/nodeboot"),
    ] {
        assert!(!allows(&manifest, call), "{call}");
    }
}

#[test]
fn a_pod_goes_on_with_its_rotated_token() {
    let cluster = Cluster::with(&[]);
    let child = cluster.start_pod();
    cluster.wait_for("GET /api/v1/nodes");
    (cluster.laptop).put(&format!("{ACCOUNT}/token"), "second-token\n");
    wait_until("the Nodes are listed with the new token", || {
        cluster.api.requests().iter().any(|it| {
            it.target.starts_with("/api/v1/nodes")
                && it.header("authorization") == Some("Bearer second-token")
        })
    });
    terminate(child).exits(0);
}

#[test]
fn it_refuses_a_control_plane_of_nodeboots_and_writes_nothing() {
    let cluster = Cluster::with(&[asking("w1", "")]);
    cluster.api.serve(&format!("{LEASES}/nodeboot"), "{}");
    (cluster.run("coordinator").exits(2)).says("nodeboot runs this cluster's control plane");
    assert_eq!(cluster.calls(), [format!("GET {LEASES}/nodeboot")]);
    let status = cluster.run("rollout status").exits(0);
    status.never_says("coordinator");
}

#[test]
fn a_bad_policy_or_credential_is_refused_before_any_request() {
    let cluster = Cluster::with(&[]);
    let ran = cluster.laptop.run("coordinator --kubeconfig absent");
    ran.exits(2).says("absent");
    for (policy, words) in [
        (
            "maxUnavailible: 2",
            "node.yaml:1: maxUnavailible: unknown key",
        ),
        ("pools: {a: {maxUnavailable: 101%}}", "or a percentage"),
    ] {
        cluster.laptop.save("node.yaml", policy);
        cluster.run("coordinator").exits(2).says(words);
        let printed = cluster.laptop.run("coordinator --print-manifest");
        assert_eq!(printed.exits(2).says(words).stdout, "");
    }
    assert_eq!(cluster.calls(), [""; 0]);
}

#[test]
fn the_manifest_carries_the_policy_and_overwrites_no_pause() {
    let laptop = Node::new();
    let with_policy = |policy: &str| {
        laptop.save("node.yaml", policy);
        manifest(&laptop, "--image registry.test/coordinator:1")
    };
    let find = |objects: &[Value], kind: &str, name: &str| {
        let is_it = |it: &&Value| it["kind"] == kind && it["metadata"]["name"] == name;
        objects.iter().find(is_it).unwrap().clone()
    };
    let pod =
        |objects| find(objects, "Deployment", "nodeboot-coordinator")["spec"]["template"].take();
    let first = with_policy(
        "pools: {no: {maxUnavailable: 25%}}\nwindow: {days: [sat], start: '02:00', length: 4h}",
    );
    let container = &pod(&first)["spec"]["containers"][0];
    assert_eq!(container["image"], "registry.test/coordinator:1");
    assert!(find(&first, "ConfigMap", "nodeboot-rollout")["data"].is_null());
    assert!(find(&first, "Lease", "nodeboot-coordinator")["spec"].is_null());

    // The pod reads what the ConfigMap holds as the same policy, and another policy replaces it.
    let carried =
        |objects| find(objects, "ConfigMap", "nodeboot-coordinator")["data"]["rollout.yaml"].take();
    assert!(carried(&first).as_str().unwrap().contains("25%"));
    assert_eq!(with_policy(carried(&first).as_str().unwrap()), first);
    let second = with_policy("maxUnavailable: 2");
    assert_eq!(with_policy(carried(&second).as_str().unwrap()), second);
    assert_ne!(pod(&second), pod(&first));
}

#[test]
fn unmanaged_nodes_are_listed_as_such_and_are_no_part_of_a_rollout() {
    let current = json!({"healthy": true, "progress": {"isCurrent": true}});
    let cluster = Cluster::with(&[unmanaged("theirs", "False"), reporting("ours", current)]);
    cluster.run("nodes").exits(0).says("unmanaged");
    let nodes = cluster.run("nodes --json").json();
    let managed = [0, 1].map(|index| nodes["nodes"][index]["managed"].clone());
    assert_eq!(managed, [false, true]);
    let status = cluster.run("rollout status").exits(0);
    (status.says("does not manage 1 other node")).never_says("theirs");
    let status = cluster.run("rollout status --json").json();
    assert_eq!(status["pools"], json!({"(default)": {"current": 1}}));
}

#[test]
fn a_change_that_waits_for_an_absent_coordinator_says_so() {
    let cluster = Cluster::with(&[asking("w1", "")]);
    let renew = |time: &str| {
        let lease = json!({"spec": {"renewTime": time}});
        (cluster.api).serve(&format!("{LEASES}/nodeboot-coordinator"), lease.to_string())
    };
    renew("2020-01-01T00:00:00.000000Z");
    for command in ["nodes", "rollout status"] {
        let ran = cluster.run(command).exits(0).says("no coordinator runs");
        ran.says("coordinator --print-manifest");
    }
    renew("2200-01-01T00:00:00.000000Z");
    cluster.run("nodes").exits(0).never_says("coordinator");
    // An operator who may not read Leases still sees the nodes.
    (cluster.api).script(
        &format!("{LEASES}/nodeboot-coordinator"),
        [Reply::status(403)],
    );
    cluster.run("nodes").exits(0).never_says("coordinator");
}

#[test]
fn the_first_pause_creates_the_config_map() {
    let cluster = Cluster::with(&[]);
    let collection = CONTROL.rsplit_once('/').unwrap().0;
    (cluster.api).script(CONTROL, [Reply::status(404), Reply::ok("{}")]);
    cluster.api.serve(collection, "{}");
    cluster.run("rollout pause").exits(0);
    let patch = format!("PATCH {CONTROL}");
    assert_eq!(
        cluster.calls(),
        [&*patch, &format!("POST {collection}"), &patch]
    );
}

#[test]
fn slots_need_a_coordinator_of_either_kind() {
    let node = Node::new();
    let validate = |daemon: &str| node.configure(daemon).run("validate");
    (validate("daemon: {disruptive: slot}").exits(2)).says("`daemon.coordinated: true`");
    validate("daemon: {disruptive: slot, coordinated: true}").exits(0);
}

#[test]
#[ignore = "needs readelf and GNU tar"]
fn the_image_is_reproducible_and_has_the_manifests_name() {
    let laptop = Node::new();
    // The header of a static program for amd64, with nothing after it.
    let mut program = [0u8; 64];
    program[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    (program[16], program[18], program[20], program[52]) = (2, 62, 1, 64);
    let build = |arch: &str| {
        laptop.save("program", program);
        let mut command = Command::new(crate::support::in_project("packaging/image"));
        command.current_dir(laptop.beside(""));
        let status = command
            .args(["program", arch, "image.tar"])
            .output()
            .unwrap()
            .status;
        (status.success()).then(|| std::fs::read(laptop.beside("image.tar")).unwrap())
    };
    assert_eq!(build("arm64"), None);
    let image = build("amd64").unwrap();
    assert_eq!(build("amd64").unwrap(), image);

    let mut name = Value::Null;
    for entry in tar::Archive::new(&image[..]).entries().unwrap() {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        assert_eq!(entry.header().mtime().unwrap(), 0);
        std::io::copy(&mut entry, &mut bytes).unwrap();
        let path = entry.path().unwrap().display().to_string();
        if let Some(hash) = path
            .strip_prefix("blobs/sha256/")
            .filter(|it| !it.is_empty())
        {
            assert_eq!(hash, crate::support::sha256(&bytes));
        } else if path == "index.json" {
            let index: Value = serde_json::from_slice(&bytes).unwrap();
            name = index["manifests"][0]["annotations"]["io.containerd.image.name"].clone();
        }
    }
    laptop.save("node.yaml", "maxUnavailable: 1");
    let deployment = manifest(&laptop, "").pop().unwrap();
    assert_eq!(
        deployment["spec"]["template"]["spec"]["containers"][0]["image"],
        name
    );
}
