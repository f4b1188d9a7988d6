//! The ConfigMap in which an operator pauses rollouts, and the coordinator keeps its halts.

use anyhow::Result;
use serde_json::json;

use super::halts::{self, Halt};
use super::report::RETRY;
use super::summary::NodeSummary;
use crate::clients::kubernetes::{Kubernetes, node_path};
use crate::model::addons::coordinator::CONTROL;

const PAUSED: &str = "paused";
const HALTS: &str = "halts";
const SUSPECTS: &str = "suspects";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Control {
    pub is_paused: bool,
    pub halts: Vec<Halt>,
    suspects: Vec<Halt>,
}

impl Control {
    pub async fn read(api: &Kubernetes) -> Result<Self> {
        let map = api.config_map(CONTROL).await?;
        let list = |key| {
            map.get(key)
                .and_then(|text| serde_json::from_str(text).ok())
        };
        Ok(Self {
            is_paused: map.get(PAUSED) == Some("true"),
            halts: list(HALTS).unwrap_or_default(),
            suspects: list(SUSPECTS).unwrap_or_default(),
        })
    }

    /// With the halts that follow from the Nodes at this Unix time.
    pub fn updated(&self, nodes: &[NodeSummary], time: u64) -> Self {
        Self {
            is_paused: self.is_paused,
            halts: halts::find(nodes, &self.halts, &self.suspects, time),
            suspects: halts::suspects(nodes),
        }
    }

    /// The pause is left alone, since the operator writes that.
    pub async fn save_halts(&self, api: &Kubernetes) -> Result<()> {
        let [halts, suspects] = [&self.halts, &self.suspects].map(|it| json!(it).to_string());
        api.set_in_config_map(CONTROL, json!({HALTS: halts, SUSPECTS: suspects}))
            .await
    }
}

pub async fn set_paused(api: &Kubernetes, is_paused: bool) -> Result<()> {
    api.set_in_config_map(CONTROL, json!({PAUSED: is_paused.to_string()}))
        .await
}

/// Has a node apply again the config that it rejected as this generation.
pub async fn ask_to_retry(api: &Kubernetes, node: &str, generation: u64) -> Result<()> {
    let patch = json!({"metadata": {"annotations": {RETRY: generation.to_string()}}});
    api.merge(&node_path(node), &patch).await
}
