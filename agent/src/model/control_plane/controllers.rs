//! The controller manager's and the scheduler's pods. Each talks to its own node's API server.

use std::net::IpAddr;

use super::addresses::{MANAGER_PORT, SCHEDULER_PORT};
use super::api_server::FRONT_PROXY_CLIENT;
use super::static_pod::StaticPod;
use super::{ControlPlaneNode, client_kubeconfig, local_url};
use crate::config::components::OwnFlags;
use crate::config::control_plane::SERVICE_ACCOUNT_KEY;
use crate::config::pod::Health;
use crate::model::Builder;
use crate::model::resource::Entry;
use crate::types::Mode;

pub(super) fn render(node: &ControlPlaneNode, out: &mut Builder) {
    let cluster = &node.config.cluster;
    let mut manager = controller(node, &node.settings.controller_manager, out);
    let ca = manager.path("ca.crt");
    // It refuses to sign with a bundle.
    let signer = node.cluster_ca.signer_among_several();
    let signer = signer.map_or(ca.clone(), |pem| manager.file("signing-ca.crt", pem, out));
    let ca_key = manager.secret("ca.key", node.file("ca.key"), out);
    let service_account_key =
        manager.secret(SERVICE_ACCOUNT_KEY, node.file(SERVICE_ACCOUNT_KEY), out);
    let provider = cluster.external_cloud_provider.then_some("external");
    manager
        .flags
        .set_list("cluster-name", &cluster.name)
        .set("use-service-account-credentials", true)
        // As kubelet and the scheduler. At 20, making its controllers' accounts takes seven seconds.
        .set("kube-api-qps", 50)
        .set("kube-api-burst", 100)
        .set("service-account-private-key-file", service_account_key)
        .set("root-ca-file", ca)
        .set("cluster-signing-cert-file", signer)
        .set("cluster-signing-key-file", ca_key)
        .set_list("service-cluster-ip-range", cluster.service_cidrs())
        .set("allocate-node-cidrs", !cluster.pod_cidrs.is_empty())
        .set_list("cluster-cidr", &cluster.pod_cidrs)
        .set_list("cloud-provider", provider);
    if node.config.is_hardened() {
        manager.flags.set("terminated-pod-gc-threshold", 1000);
    }
    // The first mention of a controller counts, so the operator can still turn one off.
    manager.merge("controllers", &["*", "bootstrapsigner", "tokencleaner"]);
    let probes = Health::https(MANAGER_PORT, "/healthz", "/healthz");
    finish(manager, node, probes, "200m", out);

    let scheduler = controller(node, &node.settings.scheduler, out);
    let probes = Health::https(SCHEDULER_PORT, "/livez", "/readyz");
    finish(scheduler, node, probes, "100m", out);
}

/// The `probes` follow the operator's address and port. With port 0 the program does not listen.
fn finish(
    mut pod: StaticPod,
    node: &ControlPlaneNode,
    mut probes: Health,
    cpu: &str,
    out: &mut Builder,
) {
    let host = pod.own.parsed::<IpAddr>("bind-address");
    probes.host = (host.filter(|it| !it.is_unspecified())).unwrap_or(probes.host);
    probes.port = pod.own.parsed("secure-port").unwrap_or(probes.port);
    pod.mount_own(node, out);
    if !node.awaits_etcd() {
        pod.render(node, Some(probes).filter(|it| it.port != 0), cpu, out);
    }
}

fn controller(node: &ControlPlaneNode, own: &OwnFlags, out: &mut Builder) -> StaticPod {
    let name = own.program.name();
    let mut pod = StaticPod::new(own);
    let open = "authorization-always-allow-paths";
    if own.has(open) {
        pod.merge(open, &["/healthz", "/readyz", "/livez"]);
    }
    let ca = trust_clients(node, &mut pod, out);
    let client = node.client(&format!("system:{name}"), None);
    let client = pod.certificate("client", &node.cluster_ca, client, out);
    let kubeconfig = client_kubeconfig(&local_url(), &ca, &client);
    if own.has("config") {
        // The operator's file may name it by the path that it had in nodeboot 0.1.0.
        pod.file("kubeconfig", &*kubeconfig, out);
    }
    // At kubeadm's path, where audits look for it.
    let path = format!("/etc/kubernetes/{}.conf", name.trim_start_matches("kube-"));
    let file = Entry::file(&path, kubeconfig).with_mode(Mode::PRIVATE);
    pod.reads_once.push(out.add(file));
    pod.mount(&path, false);
    pod.flags
        .set("kubeconfig", &path)
        .set("authentication-kubeconfig", &path)
        .set("authorization-kubeconfig", &path)
        // It has the CAs already, and would exit if it asked for them before the API server is up.
        .set("authentication-skip-lookup", true)
        .set("bind-address", "127.0.0.1")
        .set("profiling", false);
    pod
}

/// Has a pod accept the cluster's client certificates and the front proxy's headers.
/// Returns the path of the cluster's CA.
pub(super) fn trust_clients(
    node: &ControlPlaneNode,
    pod: &mut StaticPod,
    out: &mut Builder,
) -> String {
    let ca = pod.file("ca.crt", &*node.cluster_ca.certificate, out);
    let front_proxy_ca = pod.file("front-proxy-ca.crt", &*node.front_proxy_ca.certificate, out);
    pod.flags
        .set("client-ca-file", &ca)
        .set("requestheader-client-ca-file", front_proxy_ca)
        .set("requestheader-username-headers", "X-Remote-User")
        .set("requestheader-group-headers", "X-Remote-Group")
        .set("requestheader-extra-headers-prefix", "X-Remote-Extra-");
    pod.merge("requestheader-allowed-names", &[FRONT_PROXY_CLIENT]);
    ca
}
