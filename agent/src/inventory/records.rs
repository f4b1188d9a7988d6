//! The cluster's record of the hosts that a cluster file has brought in.
//!
//! It is how a host that is missing from the file is found. No node can write it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};

use crate::clients::kubernetes::Kubernetes;
use crate::config::cluster_file::{Destination, HostRole};
use crate::types::DnsName;

const NAME: &str = "nodeboot-hosts";

pub type Records = BTreeMap<DnsName, Record>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub ssh: Destination,
    pub role: HostRole,
    /// It is drained, and its removal goes on whatever the file says.
    #[serde(default)]
    pub leaving: bool,
}

pub async fn read(api: &Kubernetes) -> Result<Records> {
    let map = api.config_map(NAME).await?;
    let entry = |key: &str| {
        let entry = key
            .parse()
            .ok()
            .zip(map.get(key).and_then(|it| serde_json::from_str(it).ok()));
        entry.with_context(|| {
            format!("the entry {key} of the ConfigMap kube-system/{NAME} is damaged; delete it")
        })
    };
    map.keys().map(entry).collect()
}

/// `None` deletes a record.
pub async fn write(api: &Kubernetes, changes: &[(&DnsName, Option<Record>)]) -> Result<()> {
    let text = |record: &Record| json!(record).to_string();
    let data = changes
        .iter()
        .map(|(name, record)| (name.to_string(), json!(record.as_ref().map(text))));
    api.set_in_config_map(NAME, Map::from_iter(data).into())
        .await
}
