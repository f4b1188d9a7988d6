//! The controller manager's and the scheduler's pods. Each talks to its own member's API server.

use super::api_server::FRONT_PROXY_CLIENT;
use super::static_pod::StaticPod;
use super::{Member, client_kubeconfig, local_url};
use crate::config::control_plane::SERVICE_ACCOUNT_KEY;
use crate::config::pod::Health;
use crate::model::Builder;

pub(super) fn render(member: &Member, out: &mut Builder) {
    let cluster = &member.config.cluster;
    let mut manager = controller(member, "kube-controller-manager", out);
    let ca = manager.path("ca.crt");
    let ca_key = manager.secret("ca.key", member.file("ca.key"), out);
    let service_account_key =
        manager.secret(SERVICE_ACCOUNT_KEY, member.file(SERVICE_ACCOUNT_KEY), out);
    manager
        .flags
        .set_list("cluster-name", &cluster.name)
        .set("controllers", "*,bootstrapsigner,tokencleaner")
        .set("use-service-account-credentials", true)
        .set("service-account-private-key-file", service_account_key)
        .set("root-ca-file", &ca)
        .set("cluster-signing-cert-file", ca)
        .set("cluster-signing-key-file", ca_key)
        .set_list("service-cluster-ip-range", cluster.service_cidrs())
        .set("allocate-node-cidrs", !cluster.pod_cidrs.is_empty())
        .set_list("cluster-cidr", &cluster.pod_cidrs)
        .set_list(
            "cloud-provider",
            cluster.external_cloud_provider.then_some("external"),
        );
    let health = Health::https(10257, "/healthz", "/healthz");
    manager.render(
        member,
        &member.plane.controller_manager,
        health,
        "200m",
        out,
    );

    let scheduler = controller(member, "kube-scheduler", out);
    let health = Health::https(10259, "/livez", "/readyz");
    scheduler.render(member, &member.plane.scheduler, health, "100m", out);
}

fn controller(member: &Member, name: &'static str, out: &mut Builder) -> StaticPod {
    let mut pod = StaticPod::new(name);
    let ca = trust_clients(member, &mut pod, out);
    let client = member.client(&format!("system:{name}"), None);
    let client = pod.certificate("client", &member.cluster_ca, client, out);
    let kubeconfig = pod.file(
        "kubeconfig",
        client_kubeconfig(&local_url(), &ca, &client),
        out,
    );
    pod.flags
        .set("kubeconfig", &kubeconfig)
        .set("authentication-kubeconfig", &kubeconfig)
        .set("authorization-kubeconfig", &kubeconfig)
        // It has the CAs already, and would exit if it asked for them before the API server is up.
        .set("authentication-skip-lookup", true)
        .set("bind-address", "127.0.0.1")
        .set("profiling", false);
    pod
}

/// Has a pod accept the cluster's client certificates and the front proxy's headers.
/// Returns the path of the cluster's CA.
pub(super) fn trust_clients(member: &Member, pod: &mut StaticPod, out: &mut Builder) -> String {
    let ca = pod.file("ca.crt", &*member.cluster_ca.certificate, out);
    let front_proxy_ca = pod.file(
        "front-proxy-ca.crt",
        &*member.front_proxy_ca.certificate,
        out,
    );
    pod.flags
        .set("client-ca-file", &ca)
        .set("requestheader-client-ca-file", front_proxy_ca)
        .set("requestheader-allowed-names", FRONT_PROXY_CLIENT)
        .set("requestheader-username-headers", "X-Remote-User")
        .set("requestheader-group-headers", "X-Remote-Group")
        .set("requestheader-extra-headers-prefix", "X-Remote-Extra-");
    ca
}
