//! A control-plane node's certificates, static pods and kubelet credential.

mod addresses;
mod admission;
mod api_server;
mod audit;
mod controllers;
mod flag_files;
pub(super) mod manifest;
mod mounts;
mod outbound;
mod static_pod;

use super::authorities::{self, Authority};
use super::discovery::API_PORT;
use super::join::{self, Access};
use super::resource::{Asset, Component, Entry, Kind, ModeRule, Placement, ResourceId};
use super::{Builder, addons, balancer, etcd, formats, kubelet};
use crate::config::assets::Manifest;
use crate::config::components::{KubeProgram, Settings};
use crate::config::control_plane::ControlPlane;
use crate::config::{NodeConfig, at};
use crate::facts::Facts;
use crate::pki::kubeconfig::{self, Credential, Material};
use crate::pki::token::BootstrapToken;
use crate::pki::{LeafSpec, Usage};
use crate::types::{AbsolutePath, Known, Mode, Name, Secrets};

pub use addresses::{MANAGER_PORT, SCHEDULER_PORT, check_node};
pub use api_server::names;

/// Marks control-plane Nodes, as a label and as a taint. No kubelet can give itself the label.
pub const ROLE: &str = "node-role.kubernetes.io/control-plane";
pub const KUBELET_CLIENT: &str = "/etc/kubernetes/pki/kubelet-client";

/// The node's own API server.
pub fn local_url() -> String {
    format!("https://127.0.0.1:{API_PORT}")
}

/// What the files of this directory render from.
struct ControlPlaneNode<'a> {
    config: &'a NodeConfig,
    plane: &'a ControlPlane,
    settings: Settings,
    secrets: &'a Secrets,
    facts: &'a Facts,
    cluster_ca: Authority,
    front_proxy_ca: Authority,
}

impl ControlPlaneNode<'_> {
    fn client(&self, name: &str, group: Option<&str>) -> LeafSpec {
        LeafSpec {
            organizations: Vec::from_iter(group.map(String::from)),
            ..LeafSpec::new(name, Usage::Client, self.plane.certificate_lifetime.0)
        }
    }

    /// Pods that started now would fail, and their backoffs would delay them once etcd is there.
    fn awaits_etcd(&self) -> bool {
        self.facts.running && self.config.runs_etcd() && self.facts.member_state.is_none()
    }

    /// A file of the secrets directory.
    fn file(&self, name: &str) -> String {
        self.plane.secret(name, self.secrets).unwrap_or_default()
    }
}

/// `None` when the secrets were not read, or are wrong.
pub fn render(
    config: &NodeConfig,
    secrets: &Secrets,
    facts: &Facts,
    etcd: Option<etcd::Access>,
    out: &mut Builder,
) -> Option<Access> {
    let plane = config.control_plane.as_ref()?;
    for (index, token) in plane.tokens.iter().enumerate() {
        let parsed = secrets.get(&token.token).map(BootstrapToken::from_bytes);
        let place = at!["controlPlane", "tokens", index, "token"];
        out.checked(place, parsed.transpose());
    }
    for (index, manifest) in plane.manifests.iter().enumerate() {
        let place = at!["controlPlane", "manifests", index];
        out.begin(place.clone());
        if let Some(download) = out.checked(place, manifest.download(facts.arch)) {
            let placement = Placement::File(manifest_path(manifest), Mode::PRIVATE);
            let name = Name::known(&format!("manifest-{:.100}", &*manifest.name));
            out.add(Asset {
                mode_rule: ModeRule::Exactly,
                name,
                download,
                placement,
            });
        }
    }

    let settings = Settings::conform(config, plane, &mut out.findings);
    addresses::check_ports(config, &settings, &mut out.findings);
    flag_files::check(&settings, out);
    addons::check_dns_image(config, &mut out.findings);

    out.begin_component(at!["controlPlane"], Component::Etcd);
    let node = ControlPlaneNode {
        cluster_ca: Authority::load(plane, secrets, authorities::CLUSTER, out)?,
        front_proxy_ca: Authority::load(plane, secrets, authorities::FRONT_PROXY, out)?,
        config,
        plane,
        settings,
        secrets,
        facts,
    };
    let ca = out.add_kept(Entry::file(join::CA, &*node.cluster_ca.certificate));
    api_server::render(&node, etcd?, out);
    // So that the engine can let the API server stop while its etcd still runs.
    out.order(&api_server_manifest(), &ResourceId::unit(etcd::UNIT));
    controllers::render(&node, out);

    out.begin_component(at!["controlPlane"], Component::Kubelet);
    // A tree without a host name gets its node's certificate from the machine's first run.
    let mut after = Vec::new();
    if let Ok(Some(name)) = kubelet::node_name(config, facts) {
        let leaf = node.client(&format!("system:node:{name}"), Some("system:nodes"));
        after.push(node.cluster_ca.issue(KUBELET_CLIENT, leaf, out));
    }
    // Through the balancer, so that the node stays Ready while its own API server is down.
    let kubeconfig = client_kubeconfig(&balancer::url(), join::CA, KUBELET_CLIENT);
    let kubeconfig = Entry::file(join::KUBECONFIG, kubeconfig).with_mode(Mode::PRIVATE);
    let kubeconfig = out.add_after(kubeconfig, after.clone());
    after.extend([ca, kubeconfig]);
    Some(Access {
        bootstrap_kubeconfig: None,
        inputs: after,
    })
}

pub fn api_server_manifest() -> ResourceId {
    let name = KubeProgram::ApiServer.name();
    ResourceId::new(Kind::File, format!("{}/{name}.yaml", kubelet::MANIFESTS))
}

pub fn manifest_path(manifest: &Manifest) -> AbsolutePath {
    AbsolutePath::known(format!("/etc/nodeboot/manifests/{}.yaml", manifest.name))
}

/// It names its certificate by path, so that a renewed one is picked up.
fn client_kubeconfig(server: &str, ca: &str, stem: &str) -> String {
    let (certificate, key) = (format!("{stem}.crt"), format!("{stem}.key"));
    let credential = Credential::Certificate {
        certificate: Material::File(&certificate),
        key: Material::File(&key),
    };
    formats::yaml(&kubeconfig::build(server, Material::File(ca), credential))
}
