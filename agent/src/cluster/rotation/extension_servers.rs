//! Taking retired CAs out of the ConfigMap by which extension API servers authenticate clients.
//! Kubernetes only ever adds to it, and a restore brings them back.

use anyhow::Result;
use serde_json::json;

use crate::clients::kubernetes::Kubernetes;
use crate::pki::key_files::Keys;
use crate::pki::key_history::KeyName;
use crate::pki::{pem, pin};

const CONFIG_MAP: &str = "extension-apiserver-authentication";
const BUNDLES: [(&str, KeyName); 2] = [
    ("client-ca-file", KeyName::Cluster),
    ("requestheader-client-ca-file", KeyName::FrontProxy),
];

pub async fn distrust_retired(api: &Kubernetes, keys: &Keys) -> Result<()> {
    let history = keys.history()?;
    for (field, name) in BUNDLES
        .into_iter()
        .filter(|it| !history.of(it.1).is_empty())
    {
        let trusted = pin::all(keys.trusted(name));
        let is_retired = |pin: String| history.of(name).contains(&pin) && !trusted.contains(&pin);
        let config_map = api.config_map(CONFIG_MAP).await?;
        let mut bundle = pem::split(config_map.get(field).unwrap_or_default());
        let before = bundle.len();
        bundle.retain(|it| !pin::of_pem(it).is_ok_and(is_retired));
        // The API servers have yet to add the current one to a restored ConfigMap.
        if (1..before).contains(&bundle.len()) {
            (api.set_in_config_map(CONFIG_MAP, json!({field: bundle.concat()}))).await?;
        }
    }
    Ok(())
}
