//! The loopback balancer: its back ends and its units.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::discovery::{self, API_PORT, Names};
use super::resource::{Entry, ResourceId, Unit};
use super::{Builder, agent, join, kubelet, unit_file};
use crate::config::discovery::Balancer;
use crate::config::{NodeConfig, at};
use crate::facts::Facts;
use crate::stored::{Stored, files};
use crate::types::{Known, UnitName};

/// As in the socket's unit.
pub const PORT: u16 = 6444;
pub const SOCKET: &str = "nodeboot-balancer.socket";
const SERVICE: &str = "nodeboot-balancer.service";
/// Not in `/etc/nodeboot`, which an operator may well close to other users.
pub const SETTINGS: &str = files::BALANCER.path;

/// The file that the balancer follows. It holds no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub backends: Vec<SocketAddr>,
    /// Without discovery: the host and port whose addresses are the back ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<(String, u16)>,
    /// The name in the API servers' certificates.
    pub server_name: String,
    /// The file with the cluster's CA.
    pub authority: PathBuf,
    pub checks: Balancer,
}

impl Stored for Settings {
    const FILE: files::File = files::BALANCER;
}

pub fn url() -> String {
    format!("https://127.0.0.1:{PORT}")
}

/// A worker without discovery has a balancer too, since kube-proxy may be set to use it.
pub fn render(config: &NodeConfig, facts: &Facts, out: &mut Builder) {
    out.begin(at!["discovery"]);
    let addresses = discovery::control_plane_addresses(config, facts).into_iter();
    let url = (config.cluster.endpoint.as_ref()).filter(|_| !config.uses_discovery());
    let settings = Settings {
        endpoint: url
            .and_then(|url| Some((url.0.host_str()?.into(), url.0.port_or_known_default()?))),
        backends: addresses
            .map(|address| SocketAddr::new(address, API_PORT))
            .collect(),
        server_name: url.map_or_else(|| Names::of(config).api(), |_| "kubernetes".into()),
        authority: join::CA.into(),
        checks: config.discovery.balancer,
    };
    // Not an input: the balancer follows it without a restart, which would cut every watch.
    let mut after = vec![out.add(Entry::file(SETTINGS, settings.to_stored()))];

    let text = include_str!("../../../units/nodeboot-balancer.service");
    let arguments = vec!["balance".into(), SETTINGS.into()];
    let inputs = agent::service(SERVICE, text, arguments, facts, out);
    after.extend(inputs.clone());
    let text = include_str!("../../../units/nodeboot-balancer.socket");
    let socket = out.add(unit_file::shipped(SOCKET, text));
    let socket = out.add_after(Unit::started(UnitName::known(SOCKET), vec![socket]), after);
    out.order(&socket, &ResourceId::unit(kubelet::UNIT));
    // The first connection starts it.
    let service = Unit::restarted_by(UnitName::known(SERVICE), inputs);
    out.add_after(service, vec![socket]);
}

#[test]
fn a_worker_with_an_endpoint_gets_what_nodeboots_own_control_plane_needs_and_no_other() {
    use serde_json::json;

    use crate::config::saved::Loaded;

    let config = json!({
        "cluster": {"endpoint": "https://api.test", "ca": {"sha256": "ab".repeat(32)}, "token": "abcdef.0123456789abcdef"},
        "versions": {"containerd": "2.3.4"},
        "containerd": {"binary": "/usr/bin/containerd"},
        "kubelet": {"binary": "/usr/bin/kubelet"},
        "daemon": {"enabled": false},
    });
    let loaded = Loaded {
        config: serde_json::from_value(config).unwrap(),
        ..Loaded::default()
    };
    for joins_nodeboot in [true, false] {
        let facts = Facts {
            joins_nodeboot,
            ..Facts::example()
        };
        let resources = super::render(&loaded, &facts).unwrap();
        let file = |path: &str| resources.at(&path.parse().unwrap())?.bytes();
        let kubelet = String::from_utf8_lossy(file("/var/lib/kubelet/config.yaml").unwrap());
        assert_eq!(kubelet.contains("serverTLSBootstrap: true"), joins_nodeboot);
        let endpoint = file(SETTINGS).and_then(|it| Settings::from_stored(it).unwrap().endpoint);
        assert_eq!(endpoint, joins_nodeboot.then(|| ("api.test".into(), 443)));
    }
}
