//! What the daemon and `doctor` monitor, as read from a node's resources.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde_json::Value;

use super::resource::{Component, Kind, Need, Resource, ResourceId, Spec};
use super::{Resources, cni, command_line, containerd, discovery, join, kubelet};
use crate::config::certificate_files::KeyPlace;
use crate::config::daemon::Check;
use crate::config::saved::Loaded;
use crate::config::{NodeConfig, yaml};
use crate::facts::Facts;
use crate::types::{AbsolutePath, UnitName};

/// The annotation that tells one version of a static pod from the next.
pub const REVISION: &str = "nodeboot/revision";
const KUBELET_PORT: u16 = 10250;
const KUBELET_HEALTH_PORT: u16 = 10248;
pub const KUBELET_SERVING_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";

#[derive(Debug, Default)]
pub struct Watched {
    /// Those that should be running.
    pub units: Vec<UnitName>,
    pub runtime_socket: Option<AbsolutePath>,
    pub kubelet: Option<Kubelet>,
    pub static_pods: Vec<StaticPod>,
    /// Not all of them need exist.
    pub certificates: Vec<AbsolutePath>,
    pub checks: Vec<Check>,
    pub is_control_plane: bool,
    /// Whether nodeboot runs the cluster's control plane.
    pub is_nodeboot_cluster: bool,
    /// Whether that control plane, or `nodeboot coordinator`, grants the node's slots.
    pub has_coordinator: bool,
    /// The one image that the node is sure to have.
    pub pause_image: String,
    pub cni: Option<cni::Directories>,
    /// Whether the pod network is nodeboot's own bridge.
    pub has_bridge: bool,
    /// Whether the overlay joins that bridge to the other nodes'.
    pub has_overlay: bool,
    /// etcd's data directory, on a node that runs etcd.
    pub etcd_dir: Option<AbsolutePath>,
    /// The paths of the services' drop-ins that the config gives.
    pub dropins: BTreeSet<String>,
}

#[derive(Debug)]
pub struct Kubelet {
    pub node: Option<String>,
    pub health_url: Option<String>,
    /// Where the API server reaches it.
    pub server: Option<SocketAddr>,
    pub kubeconfig: Option<String>,
    pub bootstrap_kubeconfig: Option<String>,
}

#[derive(Debug)]
pub struct StaticPod {
    pub name: String,
    pub revision: String,
    pub health_url: String,
}

impl Watched {
    pub fn of(loaded: &Loaded, facts: &Facts, resources: &Resources) -> Self {
        let config = &loaded.config;
        let is_nodeboot_cluster = discovery::is_nodeboot_cluster(config, facts);
        let mut watched = Self {
            checks: config.daemon.checks.clone(),
            is_control_plane: config.control_plane.is_some(),
            is_nodeboot_cluster,
            has_coordinator: is_nodeboot_cluster || config.daemon.coordinated,
            pause_image: resources.pause_image.clone(),
            cni: containerd::cni_directories(config, resources),
            has_bridge: config.network.has_bridge(),
            has_overlay: config.network.overlay().is_some(),
            etcd_dir: config.runs_etcd().then(|| config.etcd.data_dir.clone()),
            ..Self::default()
        };
        for resource in resources.iter() {
            match &resource.spec {
                Spec::Unit(unit)
                    if unit.running == Some(true)
                        && unit.need == Need::Required
                        && !unit.name.is_template() =>
                {
                    watched.units.push(unit.name.clone())
                }
                Spec::Entry(entry) if entry.path.as_str().starts_with(kubelet::MANIFESTS) => {
                    watched.static_pods.extend(static_pod(resource))
                }
                Spec::Entry(entry) if entry.path.as_str().contains(".service.d/") => {
                    watched.dropins.insert(entry.path.to_string());
                }
                _ => {}
            }
            let is_certificate = resource.id.kind == Kind::Certificate
                || resource.id.name.contains("/kubernetes/") && resource.id.name.ends_with(".crt");
            let is_kubeconfig = matches!(&resource.spec, Spec::Certificate(it) if matches!(it.files.key, KeyPlace::Kubeconfig { .. }));
            let path = (resource.spec.location()).filter(|_| is_certificate && !is_kubeconfig);
            watched.certificates.extend(path.cloned());
        }
        if config.runs_containerd() && watched.runs(Component::Containerd) {
            watched.runtime_socket = Some(containerd::socket(config, &loaded.profile));
        }
        if watched.runs(Component::Kubelet) {
            watched.kubelet = kubelet(config, facts, resources);
            let own = [join::CLIENT_CERTIFICATE, KUBELET_SERVING_CERTIFICATE];
            watched.certificates.extend(own.map(AbsolutePath::known));
        }
        watched
    }

    /// Whether kubelet runs, and belongs to a cluster.
    pub fn joins_cluster(&self) -> bool {
        (self.kubelet.as_ref()).is_some_and(|kubelet| kubelet.kubeconfig.is_some())
    }

    pub fn runs(&self, component: Component) -> bool {
        self.units.iter().any(|unit| **unit == unit_of(component))
    }
}

pub fn unit_of(component: Component) -> String {
    format!("{}.service", component.name())
}

fn document(resource: &Resource) -> Option<Value> {
    let mut documents = yaml::documents(resource.bytes()?.to_vec()).ok()?;
    Some(documents.pop()?.1)
}

fn kubelet(config: &NodeConfig, facts: &Facts, resources: &Resources) -> Option<Kubelet> {
    let unit = ResourceId::unit(unit_of(Component::Kubelet));
    let Spec::Unit(unit) = &resources.find(&unit)?.spec else {
        return None;
    };
    let arguments = &unit.check.as_ref()?.command.arguments;
    let flag = |name: &str| command_line::flag_value(arguments, name).map(String::from);
    let file = flag("config").and_then(|path| resources.at(&path.parse().ok()?));
    let settings = file.and_then(document).unwrap_or_default();
    let port = (flag("healthz-port").and_then(|port| port.parse().ok()))
        .or(settings["healthzPort"].as_u64())
        .unwrap_or(KUBELET_HEALTH_PORT.into());
    let address = flag("healthz-bind-address");
    let address = (address.as_deref()).or(settings["healthzBindAddress"].as_str());
    let host = match address.unwrap_or("0.0.0.0") {
        "0.0.0.0" | "::" | "" => "127.0.0.1".into(),
        ipv6 if ipv6.contains(':') => format!("[{ipv6}]"),
        ipv4 => ipv4.to_owned(),
    };
    let server = || {
        let port = (flag("port").and_then(|port| port.parse().ok())).or(settings["port"].as_u64());
        let port = port.map_or(Some(KUBELET_PORT), |port| port.try_into().ok())?;
        let bound = flag("address").or(settings["address"].as_str().map(String::from));
        let bound = bound.and_then(|it| it.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified()));
        let address = bound.or(kubelet::node_addresses(config, facts).first().copied())?;
        (settings["enableServer"] != false).then_some(SocketAddr::new(address, port))
    };
    let named = kubelet::node_name(config, facts).ok().flatten();
    Some(Kubelet {
        node: flag("hostname-override").or(named.map(|name| name.to_string())),
        health_url: (port > 0).then(|| format!("http://{host}:{port}/healthz")),
        server: server(),
        kubeconfig: flag("kubeconfig"),
        bootstrap_kubeconfig: flag("bootstrap-kubeconfig"),
    })
}

/// Only nodeboot's own pods have a revision.
pub fn static_pod(resource: &Resource) -> Option<StaticPod> {
    let pod = document(resource)?;
    let probe = &pod["spec"]["containers"][0]["livenessProbe"]["httpGet"];
    let scheme = probe["scheme"].as_str().unwrap_or("http");
    let port = probe["port"].as_u64()?;
    let address = SocketAddr::new(probe["host"].as_str()?.parse().ok()?, port.try_into().ok()?);
    let path = probe["path"].as_str()?;
    // A failure of the other etcd members must not count against this node.
    let query = match path.contains('?') {
        true => "",
        false => "?exclude=etcd",
    };
    Some(StaticPod {
        name: pod["metadata"]["name"].as_str()?.into(),
        revision: pod["metadata"]["annotations"][REVISION].as_str()?.into(),
        health_url: format!("{}://{address}{path}{query}", scheme.to_lowercase()),
    })
}
