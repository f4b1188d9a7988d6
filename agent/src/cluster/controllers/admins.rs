//! Giving the administrators' group its rights, once for each name that the config gives it.
//!
//! An operator who deletes the binding has revoked those rights, so it is not made again.

use anyhow::Result;
use serde_json::json;

use crate::clients::kubernetes::{Applier, Kubernetes};
use crate::config::control_plane::AdminGroup;
use crate::model::addons;

const RECORD: &str = "nodeboot-admins";
const KEY: &str = "boundGroup";

pub async fn was_bound(api: &Kubernetes, group: &AdminGroup) -> Result<bool> {
    Ok(api.config_map(RECORD).await?.get(KEY) == Some(group))
}

pub(super) async fn bind(api: &Kubernetes, group: &AdminGroup) -> Result<()> {
    if !was_bound(api, group).await? {
        let binding = addons::admin_binding(group);
        Applier::new(api)
            .apply(&binding, &binding.to_string())
            .await?;
        api.set_in_config_map(RECORD, json!({KEY: group})).await?;
        log::info!("bound the group {group} to the role cluster-admin");
    }
    Ok(())
}
