//! Giving the administrators' group its rights, once for each name that the config gives it.
//!
//! So neither a deleted binding nor a config that is rolled back brings revoked rights back.

use anyhow::Result;
use serde_json::json;

use crate::clients::kubernetes::{Applier, Kubernetes};
use crate::config::control_plane::AdminGroup;
use crate::model::addons;

const RECORD: &str = "nodeboot-admins";
const KEY: &str = "boundGroups";

async fn bound_so_far(api: &Kubernetes) -> Result<Vec<String>> {
    let record = api.config_map(RECORD).await?;
    Ok(record
        .get(KEY)
        .unwrap_or_default()
        .lines()
        .map(String::from)
        .collect())
}

pub async fn was_bound(api: &Kubernetes, group: &AdminGroup) -> Result<bool> {
    Ok(bound_so_far(api).await?.contains(&group.to_string()))
}

pub(super) async fn bind(api: &Kubernetes, group: &AdminGroup) -> Result<()> {
    let mut groups = bound_so_far(api).await?;
    if !groups.contains(&group.to_string()) {
        let binding = addons::admin_binding(group);
        Applier::new(api)
            .apply(&binding, &binding.to_string())
            .await?;
        groups.push(group.to_string());
        api.set_in_config_map(RECORD, json!({KEY: groups.join("\n")}))
            .await?;
        log::info!("bound the group {group} to the role cluster-admin");
    } else if groups.last() != Some(&group.to_string()) {
        log::warn!(
            "the group {group} has been revoked, and stays so; give `controlPlane.adminGroup` a new name"
        );
    }
    Ok(())
}
