//! The coordinator's probes of a node: it reaches kubelet, and a real Pod there starts and is
//! reached. A bare CRI sandbox would not do, since Calico refuses one that has no Pod.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::StatusCode;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::summary::NodeSummary;
use crate::clients::kubernetes::{Event, Kubernetes, Lease, Node, Pod, unless};
use crate::model::discovery::API_PORT;
use crate::node::change::probes::{self, Failure, Probe};
use crate::types::{Sha256, ShortDigest};

/// Its value stands for the node, whose name may be too long for a label.
const LABEL: &str = "nodeboot/probe";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Nothing listens in the Pod. Its kernel refuses the connection, which shows that it was reached.
const DISCARD_PORT: u16 = 9;
const LONGEST_MESSAGE: usize = 500;
const NOT_STARTED: &str = "a test Pod has not started";
const LATE_POD: Duration = Duration::from_secs(10);
const NODE_LEASES: [&str; 6] = [
    "apis",
    "coordination.k8s.io",
    "v1",
    "namespaces",
    "kube-node-lease",
    "leases",
];
const WITNESSES: usize = 5;
/// kubelet renews its Lease every ten seconds.
const LEASE_AGE: Duration = Duration::from_secs(25);

/// What the probes need to know of a Node.
pub struct Endpoint {
    uid: String,
    kubelet: Option<SocketAddr>,
}

impl Endpoint {
    pub fn of(node: &Node) -> Self {
        let address = node.internal_ips().next();
        let port = u16::try_from(node.status.daemon_endpoints.kubelet_endpoint.port).ok();
        Self {
            uid: node.metadata.uid.clone(),
            kubelet: (address.and_then(routable).zip(port)).map(Into::into),
        }
    }
}

/// A node chooses these addresses, and must not point the coordinator at its own machine's services.
fn routable(address: &str) -> Option<IpAddr> {
    let address = address.parse::<IpAddr>().ok()?.to_canonical();
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    (!is_link_local && !address.is_loopback() && !address.is_unspecified()).then_some(address)
}

/// Some workers whose Leases show whether the API server is reached from outside.
pub fn witnesses(nodes: &[NodeSummary]) -> Vec<&str> {
    let mut workers = Vec::from_iter(
        nodes
            .iter()
            .filter(|it| !it.is_control_plane && !it.is_dead()),
    );
    workers.sort_by_key(|worker| {
        (
            worker.is_silent(),
            worker.is_silent().then_some(worker.readiness_age),
        )
    });
    workers
        .iter()
        .take(WITNESSES)
        .map(|worker| &*worker.name)
        .collect()
}

/// One look at a node.
pub struct Probing<'a> {
    pub node: &'a NodeSummary,
    pub endpoint: &'a Endpoint,
    /// Of the test Pod.
    pub namespace: &'a str,
    /// If the node is the coordinator's own, which reaches itself whatever its firewall says.
    pub witnesses: &'a [&'a str],
    /// kubelet admits fewer pods than before the change.
    pub has_fewer_places: bool,
    /// What the last look has found.
    pub known: &'a [Failure],
}

impl Probing<'_> {
    /// Returns what fails so far. Calls with the same `purpose` look at the same Pod.
    pub async fn run(&self, api: &Kubernetes, purpose: &str) -> Result<Vec<Failure>> {
        let name = format!(
            "nodeboot-probe-{}",
            digest(&format!("{} {purpose}", self.node.name))
        );
        let kubelet = self.endpoint.kubelet;
        let (of_kubelet, of_api, of_pod) = tokio::join!(
            reach("kubelet", kubelet),
            self.api_port(api),
            self.pod(api, &name)
        );
        let of_kubelet = of_kubelet.err().map(|cause| (Probe::Kubelet, cause));
        let of_api = of_api?.map(|cause| (Probe::ApiPort, cause));
        let failure = |(probe, cause): (Probe, anyhow::Error)| {
            Failure::new(
                probe,
                probes::shorten(&format!("{cause:#}"), LONGEST_MESSAGE),
            )
        };
        Ok([of_kubelet, of_api, of_pod?]
            .into_iter()
            .flatten()
            .map(failure)
            .collect())
    }

    async fn api_port(&self, api: &Kubernetes) -> Result<Option<anyhow::Error>> {
        if !self.node.is_control_plane {
            return Ok(None);
        }
        let address = self
            .endpoint
            .kubelet
            .map(|it| SocketAddr::new(it.ip(), API_PORT));
        let mut is_witnessed = self.witnesses.is_empty();
        for name in self.witnesses {
            let lease: Option<Lease> = api.get(&[&NODE_LEASES[..], &[name]].concat()).await?;
            let renewed = lease.and_then(|lease| lease.spec.renew_time.parse());
            is_witnessed |= renewed.is_some_and(|at| at.elapsed().unwrap_or_default() < LEASE_AGE);
        }
        Ok(match is_witnessed {
            true => reach("the API server", address).await.err(),
            false => Some(anyhow!("the workers no longer reach the API server")),
        })
    }

    async fn pod(&self, api: &Kubernetes, name: &str) -> Result<Option<(Probe, anyhow::Error)>> {
        let pods = collection(self.namespace, "pods");
        let path = [&pods[..], &[name]].concat();
        let Some(pod) = api.get::<Pod>(&path).await? else {
            let image = (self.node.report.progress.as_ref()).map_or("", |it| &it.pause_image);
            let manifest = manifest(name, &self.node.name, &self.endpoint.uid, image);
            let created = unless(&[StatusCode::CONFLICT], api.create(&pods, &manifest).await);
            let cause = created.context("a test Pod cannot be created").err();
            return Ok(Some((
                Probe::PodStart,
                cause.unwrap_or_else(|| self.not_started()),
            )));
        };
        let status = &pod.status;
        if status.phase == "Running" {
            return Ok(reach_pod(&status.pod_ip)
                .await
                .err()
                .map(|cause| (Probe::PodNetwork, cause)));
        }
        if status.reason == "OutOfpods" && !self.has_fewer_places {
            return Ok(Some((
                Probe::PodPlace,
                anyhow!("the node has no room for a test Pod"),
            )));
        }
        let cause = self.explain(api, &pod).await;
        if status.phase == "Failed" {
            // kubelet has turned it away. The next round makes another.
            api.delete(&path).await?;
        }
        Ok(Some((Probe::PodStart, cause)))
    }

    fn not_started(&self) -> anyhow::Error {
        let known = self.known.iter().find(|it| it.probe == Probe::PodStart);
        anyhow!("{}", known.map_or(NOT_STARTED, |it| &it.message))
    }

    /// The API server keeps no index of Events, so they are read only for a Pod that is late.
    async fn explain(&self, api: &Kubernetes, pod: &Pod) -> anyhow::Error {
        let age = pod
            .metadata
            .creation_timestamp
            .parse()
            .and_then(|at| at.elapsed().ok());
        let is_late = pod.status.phase == "Failed" || age >= Some(LATE_POD);
        let known = self.not_started();
        if !is_late || known.to_string() != NOT_STARTED {
            return known;
        }
        let selector = format!("involvedObject.uid={},type=Warning", pod.metadata.uid);
        let warnings = api
            .list::<Event>(
                &collection(self.namespace, "events"),
                &[("fieldSelector", &selector)],
            )
            .await;
        let warning = warnings.ok().and_then(|(mut events, _)| events.pop());
        warning.map_or(known, |event| anyhow!("{NOT_STARTED}: {}", event.message))
    }
}

pub async fn delete_pods(api: &Kubernetes, namespace: &str, node: &str) -> Result<()> {
    let selector = format!("{LABEL}={}", digest(node));
    (api.delete_matching(&collection(namespace, "pods"), &selector)).await
}

fn collection<'a>(namespace: &'a str, resource: &'a str) -> [&'a str; 5] {
    ["api", "v1", "namespaces", namespace, resource]
}

fn digest(text: &str) -> ShortDigest {
    Sha256::of(text.as_bytes()).into()
}

async fn reach(what: &str, address: Option<SocketAddr>) -> Result<()> {
    let address = address.context("the Node has no address")?;
    let connected = connect(address).await;
    connected.with_context(|| format!("the coordinator cannot reach {what} at {address}"))
}

async fn reach_pod(address: &str) -> Result<()> {
    let address = routable(address).context("a test Pod has no address")?;
    match connect((address, DISCARD_PORT).into()).await {
        Err(cause) if cause.kind() != ErrorKind::ConnectionRefused => Err(anyhow!(
            "the coordinator cannot reach a test Pod at {address}: {cause}"
        )),
        _ => Ok(()),
    }
}

async fn connect(address: SocketAddr) -> std::io::Result<()> {
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
    connected?.map(drop)
}

/// It meets the restricted Pod Security Standard, and has no credential, since the node names its image.
fn manifest(name: &str, node: &str, uid: &str, image: &str) -> Value {
    let owner =
        json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid, "controller": true});
    json!({
        "metadata": {"name": name, "labels": {LABEL: digest(node)}, "ownerReferences": [owner]},
        "spec": {
            "nodeName": node,
            "tolerations": [{"operator": "Exists"}],
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 1,
            "containers": [{
                "name": "pause",
                "image": image,
                "imagePullPolicy": "IfNotPresent",
                "securityContext": {
                    "runAsNonRoot": true,
                    "runAsUser": 65535,
                    "allowPrivilegeEscalation": false,
                    "capabilities": {"drop": ["ALL"]},
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
            }],
        },
    })
}

#[test]
fn a_node_cannot_point_the_coordinator_at_loopback_or_a_metadata_service() {
    for address in [
        "127.0.0.1",
        "::1",
        "169.254.169.254",
        "::ffff:127.0.0.1",
        "0.0.0.0",
        "a",
    ] {
        assert_eq!(routable(address), None, "{address}");
    }
    assert!(routable("10.0.0.1").is_some() && routable("fd00::1").is_some());
}
