//! The Kubernetes objects that nodeboot reads, with only the fields that it uses.
//!
//! Any field may be missing. One that the API server may write as `null` is an `Option`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{DeserializeOwned, Error, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::model::control_plane::ROLE;
use crate::pki::{self, Subject};

pub type Node = Object<NodeSpec, NodeStatus>;
pub type Pod = Object<PodSpec, PodStatus>;
pub type Csr = Object<CsrSpec, CsrStatus>;
pub type Lease = Object<LeaseSpec>;
pub type Service = Object<ServiceSpec>;

/// Without parameters, this reads the metadata of an object of any kind.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Object<Spec = IgnoredAny, Status = IgnoredAny> {
    pub metadata: ObjectMeta,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectMeta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub creation_timestamp: Time,
    pub deletion_timestamp: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub owner_references: Vec<OwnerReference>,
}

impl ObjectMeta {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OwnerReference {
    pub kind: String,
    pub controller: bool,
}

#[derive(Default, Deserialize)]
pub struct Time(pub Option<String>);

impl Time {
    pub fn parse(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339(self.0.as_ref()?).ok()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Time,
    pub last_update_time: Time,
}

#[derive(Default, Deserialize)]
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.r#type == kind)
    }

    pub fn is_ready(&self) -> bool {
        (self.0.iter()).any(|it| it.r#type == "Ready" && it.status == "True")
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "providerID")]
    pub provider_id: String,
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
    pub unschedulable: bool,
    pub taints: Vec<Taint>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub effect: String,
    /// A patch replaces the whole list of taints, so every other field is kept too.
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub conditions: Conditions,
    pub addresses: Vec<NodeAddress>,
    pub node_info: NodeSystemInfo,
    pub daemon_endpoints: NodeDaemonEndpoints,
    pub allocatable: NodeResources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeResources {
    pub pods: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeDaemonEndpoints {
    pub kubelet_endpoint: DaemonEndpoint,
}

#[derive(Default, Deserialize)]
pub struct DaemonEndpoint {
    #[serde(default, rename = "Port")]
    pub port: i32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeAddress {
    pub r#type: String,
    pub address: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSystemInfo {
    pub kubelet_version: String,
    pub container_runtime_version: String,
}

impl Node {
    pub fn is_control_plane(&self) -> bool {
        self.metadata.label(ROLE).is_some()
    }

    /// As its kubelet reported them, so they may be no addresses.
    pub fn internal_ips(&self) -> impl Iterator<Item = &str> {
        let internal = (self.status.addresses.iter()).filter(|it| it.r#type == "InternalIP");
        internal.map(|it| it.address.as_str())
    }

    /// When its `Ready` condition last changed.
    pub fn last_transition(&self) -> Option<SystemTime> {
        let ready = self.status.conditions.get("Ready")?;
        ready.last_transition_time.parse()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub termination_grace_period_seconds: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: String,
    pub reason: String,
    pub conditions: Conditions,
    #[serde(rename = "podIP")]
    pub pod_ip: String,
    #[serde(rename = "initContainerStatuses")]
    init_containers: Vec<ContainerStatus>,
    #[serde(rename = "containerStatuses")]
    containers: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    image: String,
    state: ContainerState,
}

#[derive(Default, Deserialize)]
struct ContainerState {
    waiting: Option<ContainerStateWaiting>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStateWaiting {
    reason: String,
}

impl Pod {
    /// The images that kubelet has failed to pull for it.
    pub fn missing_images(&self) -> impl Iterator<Item = &str> {
        let is_missing = |it: &&ContainerStatus| {
            let reason = it.state.waiting.as_ref().map(|it| it.reason.as_str());
            matches!(
                reason,
                Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull")
            )
        };
        let all = self
            .status
            .init_containers
            .iter()
            .chain(&self.status.containers);
        all.filter(is_missing).map(|it| it.image.as_str())
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Event {
    pub message: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CsrSpec {
    /// PEM, in base64.
    request: String,
    pub username: String,
    pub groups: Vec<String>,
    pub usages: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CsrStatus {
    pub conditions: Conditions,
    /// PEM, in base64.
    pub certificate: Option<String>,
}

impl Csr {
    pub fn subject(&self) -> Result<Subject> {
        let pem = BASE64_STANDARD.decode(&self.spec.request);
        Ok(pki::Csr::from_pem(&pem.unwrap_or_default())?.subject)
    }

    pub fn is_pending(&self) -> bool {
        self.status.conditions.0.is_empty()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LeaseSpec {
    pub holder_identity: String,
    pub renew_time: Time,
}

#[derive(Default, Deserialize)]
pub struct ServiceSpec {
    #[serde(default, rename = "clusterIP")]
    pub cluster_ip: String,
}

pub type ConfigMap = DataObject;
/// Its values are in base64.
pub type Secret = DataObject;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DataObject {
    pub metadata: ObjectMeta,
    data: BTreeMap<String, Option<String>>,
}

impl DataObject {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.data.get(key)?.as_deref()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.data.keys().map(String::as_str)
    }

    /// A Secret's value, if it is text.
    pub fn decoded(&self, key: &str) -> Option<String> {
        String::from_utf8(BASE64_STANDARD.decode(self.get(key)?).ok()?).ok()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VersionInfo {
    pub git_version: String,
}

/// An object that will be written back, and so must keep the fields that `T` lacks.
pub struct Editable<T> {
    pub object: T,
    /// As text, which takes a tenth of the memory of a `Value`.
    json: String,
}

impl<T> Editable<T> {
    pub fn to_json(&self) -> Value {
        serde_json::from_str(&self.json).unwrap_or_default()
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Editable<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(input)?.to_string();
        let object = serde_json::from_str(&json).map_err(Error::custom)?;
        Ok(Self { object, json })
    }
}

#[test]
fn missing_fields_and_null_times_are_read_and_unknown_fields_are_written_back() {
    let json = serde_json::json!({
        "metadata": {"creationTimestamp": null, "finalizers": ["a"]},
        "spec": {"taints": [{"key": "a", "effect": "NoExecute", "timeAdded": "now"}]},
        "status": {"conditions": [{"type": "Ready", "lastTransitionTime": null}]},
    });
    let node = Editable::<Node>::deserialize(&json).unwrap();
    assert_eq!(node.object.last_transition(), None);
    assert_eq!(node.to_json(), json);
    let taints = serde_json::json!(node.object.spec.taints);
    assert_eq!(taints, json["spec"]["taints"]);
}
