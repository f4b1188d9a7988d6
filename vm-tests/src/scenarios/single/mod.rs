//! Control planes of one node, from the files that `nodeboot init` writes.

pub mod add_ons;
pub mod ipv6;
pub mod ipvs;
pub mod options;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::agent::CONFIG_DIR;
use crate::guest::Guest;
use crate::kubeadm::tolerate_a_full_host;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Containerd, Image, KUBERNETES, REGISTRY};
use crate::wait::wait_for;

/// Where `init` writes, on the control-plane node.
const OUT: &str = "/root/cluster";
const ON_EVERY_NODE: [Image; 4] = [
    Image::Pause,
    Image::Busybox,
    Image::CoreDns,
    Image::KubeProxy(KUBERNETES),
];

/// Runs `init` on the control-plane node `a`, and puts its config and secrets in place.
fn init(control_plane: &Guest, flags: &str) -> Result<()> {
    control_plane
        .run(&format!(
            "nodeboot init --name one.lab.test --out {OUT} {flags}
             install -D {OUT}/a.yaml {CONFIG_DIR}/init.yaml
             mkdir -p /etc/nodeboot; cp -r {OUT}/secrets /etc/nodeboot/"
        ))
        .map(drop)
}

/// What any node of the lab merges over the config from `init`.
fn node_config(lab: &Lab) -> Result<Value> {
    Ok(json!({
        "versions": lab.payload.versions(Containerd::V2)?,
        "cluster": {"imageRepository": REGISTRY},
        "network": {"bridge": {"masquerade": true}},
        "images": lab.payload.images(&ON_EVERY_NODE)?,
        "kubelet": {"config": tolerate_a_full_host()},
    }))
}

fn control_plane_config(lab: &Lab) -> Result<Value> {
    let mut config = node_config(lab)?;
    config["versions"]["etcd"] = json!(lab.payload.runtime(Containerd::V2)?.etcd);
    config["images"] = lab
        .payload
        .images(&[&ON_EVERY_NODE[..], &Image::control_plane(KUBERNETES)].concat())?;
    config["controlPlane"] = json!({"coreDns": {"image": Image::CoreDns.name(), "replicas": 1}});
    Ok(config)
}

fn join(node: &Guest, config: &Value) -> Result<()> {
    node.lock(&json!({"versions": config["versions"]}))?;
    node.apply(config).map(drop)
}

fn join_worker(control_plane: &Guest, worker: &Guest, config: &Value) -> Result<()> {
    worker.write(
        "/etc/nodeboot/token",
        control_plane.read(&format!("{OUT}/token"))?,
    )?;
    worker.write(
        &format!("{CONFIG_DIR}/init.yaml"),
        control_plane.read(&format!("{OUT}/worker.yaml"))?,
    )?;
    join(worker, config)
}

fn admin(lab: &Lab, control_plane: &Guest) -> Result<Kubectl> {
    let ready =
        "curl --silent --fail --cacert /etc/kubernetes/pki/ca.crt https://127.0.0.1:6443/readyz";
    control_plane.wait_for("the API server is ready", 180, ready)?;
    let kubeconfig = control_plane.read(&format!("{OUT}/admin.kubeconfig"))?;
    wait_for("the administrator has rights", 120, || {
        Kubectl::new(lab, &kubeconfig)?.with_rights()
    })
}

/// Needs kube-proxy, CoreDNS, the pod network and kubelet's serving certificate.
fn expect_service_by_name(kubectl: &Kubectl, node: &Guest) -> Result<Value> {
    let script = "until nc -w 2 kubernetes.default.svc.cluster.local 443 </dev/null; do sleep 1; done; echo reached";
    let pod = kubectl.run_pod("client", node, script)?;
    wait_for(
        "the pod reaches the kubernetes Service by name",
        180,
        || {
            let logs = kubectl.run("logs client")?;
            ensure!(logs.contains("reached"), "it says {logs:?}");
            Ok(())
        },
    )?;
    Ok(pod)
}

fn expect_proxy_mode(node: &Guest, mode: &str) -> Result<()> {
    node.expect(
        "curl --silent --fail http://localhost:10249/proxyMode",
        mode,
    )
}
