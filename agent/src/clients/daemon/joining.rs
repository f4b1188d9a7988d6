//! What a node asks of a cluster that holds its nodes' config.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::clients::cluster_config::Layers;
use crate::config::node::LabelValue;
use crate::types::{Digest, DnsName, Sha256};

/// `GET` for anybody: the cluster's name, which a daemon's certificate then has to prove.
pub const CLUSTER_NAME: &str = "/v1/name";
/// `POST` of a [`JoinRequest`], answered by a [`Verdict`] with a [`Welcome`].
pub const JOIN: &str = "/v1/join";
/// `POST` of a [`ConfigRequest`], answered by a [`Verdict`] with [`Texts`].
pub const CONFIG: &str = "/v1/config";
/// `POST` of an [`AssetRequest`], answered by the bytes.
pub const ASSET: &str = "/v1/asset";

/// It has room for all the layers of a node, escaped.
pub const ANSWER_LIMIT: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    Worker,
    ControlPlane,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict<T> {
    Granted(T),
    /// This and the next have the cause, for the operator.
    BadToken(String),
    Refused(String),
}

#[derive(Serialize, Deserialize)]
pub struct JoinRequest {
    pub token: String,
    pub role: Role,
    pub pool: Option<LabelValue>,
    pub name: Option<DnsName>,
    /// Whether the machine has begun to join, so that a Node with its name may be its own.
    pub has_run: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    /// The public key that signs the layers.
    pub signer: String,
    pub layers: Texts,
    /// The files of the secrets directory, for a control-plane node.
    pub keys: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct ConfigRequest {
    /// From a worker whose kubelet has no certificate to present.
    pub token: Option<String>,
    pub pool: Option<LabelValue>,
    pub name: Option<DnsName>,
    /// The hashes of the texts that the node has, which are not sent again.
    pub known: Vec<Sha256>,
}

#[derive(Serialize, Deserialize)]
pub struct AssetRequest {
    pub token: String,
    pub digest: Digest,
}

/// Each layer's text, by its name.
#[derive(Serialize, Deserialize)]
pub struct Texts(pub BTreeMap<String, String>);

impl Texts {
    pub fn of(layers: Layers) -> Self {
        Self(
            layers
                .into_iter()
                .map(|(layer, text)| (layer.to_string(), text))
                .collect(),
        )
    }

    /// Without those that only a later release knows.
    pub fn into_layers(self) -> Layers {
        let known = |(name, text): (String, String)| Some((name.parse().ok()?, text));
        self.0.into_iter().filter_map(known).collect()
    }
}
