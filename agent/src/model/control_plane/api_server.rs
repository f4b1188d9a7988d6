//! The API server's pod and the files that it reads.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::static_pod::StaticPod;
use super::{ControlPlaneNode, addresses, admission, audit, flag_files, outbound};
use crate::config::components::{ApiName, Host, Oidc};
use crate::config::control_plane::{ENCRYPTION_KEYS, SERVICE_ACCOUNT_KEY, SERVICE_ACCOUNT_PUBLIC};
use crate::config::pod::Health;
use crate::config::{NodeConfig, at};
use crate::model::discovery::{API_PORT, Names};
use crate::model::{Builder, etcd, formats, kubelet};
use crate::pki::encryption::EncryptionKeys;
use crate::pki::pem::normalized;
use crate::pki::{LeafSpec, PrivateKey, Usage};

/// On the pod: the names of the encryption keys that it runs with.
const KEYS_ANNOTATION: &str = "nodeboot/encryption-keys";
pub(super) const FRONT_PROXY_CLIENT: &str = "front-proxy-client";
/// The probes use the first that is open. Restarting the API server does not bring etcd back.
pub(super) const LIVENESS: [&str; 3] = [
    "/livez?exclude=etcd",
    "/healthz?exclude=etcd",
    "/readyz?exclude=etcd&exclude=etcd-readiness",
];
const READINESS: [&str; 3] = ["/readyz", "/healthz", "/livez"];

/// The names and addresses that every API server of the cluster answers to.
pub fn names(config: &NodeConfig) -> (Vec<String>, Vec<IpAddr>) {
    let cluster = &config.cluster;
    let service = "kubernetes.default.svc";
    let mut names = ["localhost", "kubernetes", "kubernetes.default", service]
        .map(String::from)
        .to_vec();
    names.push(format!("{service}.{}", cluster.domain()));
    names.push(Names::of(config).api());
    let mut addresses = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let ranges = cluster.service_cidrs();
    addresses.extend(ranges.iter().filter_map(|range| range.address(1)));
    // A client ignores a name's last dot, and may use characters that `apiNames` does not take.
    match cluster.endpoint.as_ref().and_then(|url| url.0.host()) {
        Some(url::Host::Domain(name)) => names.push(name.trim_end_matches('.').into()),
        Some(url::Host::Ipv4(address)) => addresses.push(address.into()),
        Some(url::Host::Ipv6(address)) => addresses.push(address.into()),
        None => {}
    }
    for host in config.control_plane.iter().flat_map(|it| &it.api_names) {
        match host {
            ApiName::Host(Host::Address(address)) => addresses.push(*address),
            name => names.push(name.to_string()),
        }
    }
    (names, addresses)
}

pub(super) fn render(node: &ControlPlaneNode, etcd: etcd::Access, out: &mut Builder) {
    let (config, settings, facts) = (node.config, &node.settings, node.facts);
    let mut pod = StaticPod::new(&settings.api_server);
    let advertised = addresses::advertised(config, facts, &pod.own, &mut out.findings);
    let mut addresses = kubelet::node_addresses(config, facts);
    addresses.extend(advertised.filter(|it| !addresses.contains(it)));
    pod.flags
        .set_list("advertise-address", advertised)
        .set("secure-port", API_PORT)
        .set_list("service-cluster-ip-range", config.cluster.service_cidrs())
        .set("allow-privileged", true)
        .set("enable-bootstrap-token-auth", true)
        .set(
            "kubelet-preferred-address-types",
            "InternalIP,ExternalIP,Hostname",
        )
        // Otherwise open watches hold up every restart until kubelet kills it.
        .set("shutdown-send-retry-after", true)
        .set("profiling", false);
    storage(node, etcd, &mut pod, out);
    certificates(node, &addresses, &mut pod, out);
    service_accounts(node, &mut pod, out);
    authorization(&mut pod);
    admission::add(node, &mut pod, out);
    audit::add(node, &mut pod, out);
    if let Some(settings) = &node.plane.oidc {
        oidc(node, settings, &mut pod, out);
    }
    outbound::add(node, &mut pod, out);
    pod.mount_own(node, out);
    if node.awaits_etcd() {
        return;
    }
    let open = |paths: [_; 3]| flag_files::open_path(&pod.own, &paths, out).unwrap_or(paths[0]);
    let health = Health::https(API_PORT, open(LIVENESS), open(READINESS));
    pod.render(node, Some(health), "250m", out);
}

/// Nodes and controllers need these two. The operator's order stays, since an authorizer that
/// comes first may deny.
fn authorization(pod: &mut StaticPod) {
    if !pod.own.has("authorization-config") {
        pod.merge("authorization-mode", &["Node", "RBAC"]);
    }
}

fn storage(node: &ControlPlaneNode, etcd: etcd::Access, pod: &mut StaticPod, out: &mut Builder) {
    pod.mount("/etc/kubernetes/pki", false);
    pod.reads_once.extend(etcd.inputs);
    pod.flags
        .set_list("etcd-servers", etcd.servers)
        .set("etcd-cafile", etcd::CA)
        .set("etcd-certfile", format!("{}.crt", etcd::CLIENT))
        .set("etcd-keyfile", format!("{}.key", etcd::CLIENT));
    // A new pod for each launch of etcd, so that no cache outlives a restore.
    if let Some(member_state) = &node.facts.member_state {
        pod.annotations
            .insert("nodeboot/etcd", member_state.launch());
    }
    let keys = EncryptionKeys::parse(node.file(ENCRYPTION_KEYS).as_bytes());
    if let Some(keys) = out.checked(at!["controlPlane", "secrets"], keys) {
        let path = pod.secret("encryption.yaml", formats::yaml(&keys.configuration()), out);
        pod.flags.set("encryption-provider-config", path);
        pod.annotations.insert(KEYS_ANNOTATION, keys.names());
    }
}

fn certificates(node: &ControlPlaneNode, own: &[IpAddr], pod: &mut StaticPod, out: &mut Builder) {
    let (dns_names, shared) = names(node.config);
    let serving = LeafSpec {
        dns_names,
        addresses: [&shared, own, &node.facts.addresses].concat(),
        usage: Usage::Server,
        ..node.client("kube-apiserver", None)
    };
    let serving = pod.certificate("serving", &node.cluster_ca, serving, out);
    let to_kubelets = node.client(crate::model::addons::KUBELET_CLIENT, None);
    let to_kubelets = pod.certificate("kubelet-client", &node.cluster_ca, to_kubelets, out);
    let to_extensions = node.client(FRONT_PROXY_CLIENT, None);
    let to_extensions =
        pod.certificate(FRONT_PROXY_CLIENT, &node.front_proxy_ca, to_extensions, out);
    let ca = super::controllers::trust_clients(node, pod, out);
    pod.flags
        .set("tls-cert-file", format!("{serving}.crt"))
        .set("tls-private-key-file", format!("{serving}.key"))
        .set("kubelet-certificate-authority", ca)
        .set("kubelet-client-certificate", format!("{to_kubelets}.crt"))
        .set("kubelet-client-key", format!("{to_kubelets}.key"))
        .set("proxy-client-cert-file", format!("{to_extensions}.crt"))
        .set("proxy-client-key-file", format!("{to_extensions}.key"));

    for (index, own) in node.plane.api_certificates.iter().enumerate() {
        let [certificate, key] =
            [&own.certificate, &own.key].map(|s| node.secrets.get(s).unwrap_or_default());
        let pair = crate::pki::check_pair(certificate, key);
        out.checked(at!["controlPlane", "apiCertificates", index], pair);
        let certificate = pod.file(&format!("own-{index}.crt"), normalized(certificate), out);
        let key = pod.secret(&format!("own-{index}.key"), normalized(key), out);
        pod.flags
            .repeat("tls-sni-cert-key", format!("{certificate},{key}"));
    }
}

fn service_accounts(node: &ControlPlaneNode, pod: &mut StaticPod, out: &mut Builder) {
    let private = node.file(SERVICE_ACCOUNT_KEY);
    let key = PrivateKey::from_pem(&private).map_err(|e| format!("{SERVICE_ACCOUNT_KEY}: {e}"));
    out.checked(at!["controlPlane", "secrets"], key);
    let private = pod.secret(SERVICE_ACCOUNT_KEY, private, out);
    let public = node.file(SERVICE_ACCOUNT_PUBLIC);
    let public = pod.file(SERVICE_ACCOUNT_PUBLIC, public, out);
    let domain = node.config.cluster.domain();
    let issuer = format!("https://kubernetes.default.svc.{domain}");
    if node.config.is_hardened() {
        // Otherwise a pod's token lasts a year, for the sake of clients that never read it again.
        (pod.flags).set("service-account-extend-token-expiration", false);
    }
    pod.flags
        .set("service-account-issuer", issuer)
        .set("service-account-signing-key-file", private)
        .set("service-account-key-file", public);
}

fn oidc(node: &ControlPlaneNode, settings: &Oidc, pod: &mut StaticPod, out: &mut Builder) {
    let pem = formats::certificates(&settings.ca, node.secrets);
    if let Err(cause) = &pem {
        let message = format!("{cause:#}; to read a file, write `ca: {{from: PATH}}`");
        (out.findings).refuse_new(at!["controlPlane", "oidc", "ca"], message);
    }
    let ca = (pem.ok().filter(|pem| !pem.is_empty())).map(|pem| pod.file("oidc-ca.crt", pem, out));
    pod.flags
        .set("oidc-issuer-url", &settings.issuer)
        .set("oidc-client-id", &settings.client_id)
        .set_list("oidc-username-claim", &settings.username_claim)
        .set_list("oidc-username-prefix", &settings.username_prefix)
        .set_list("oidc-groups-claim", &settings.groups_claim)
        .set_list("oidc-groups-prefix", &settings.groups_prefix)
        .set_list("oidc-ca-file", ca);
}
