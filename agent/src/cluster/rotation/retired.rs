//! Taking what retired keys have left out of the cluster's objects. A restore brings it back, so the
//! elected node repeats this.

use anyhow::Result;
use reqwest::StatusCode;
use serde_json::json;

use crate::clients::kubernetes::{ALL_SECRETS, Kubernetes, Secret, secret_path, unless};
use crate::logging::printable;
use crate::pki::key_files::Keys;
use crate::pki::key_history::KeyName;
use crate::pki::trust::Trust;
use crate::pki::{pem, pin};

const CONFIG_MAP: &str = "extension-apiserver-authentication";
const BUNDLES: [(&str, KeyName); 2] = [
    ("client-ca-file", KeyName::Cluster),
    ("requestheader-client-ca-file", KeyName::FrontProxy),
];

/// Extension API servers authenticate their clients by a ConfigMap to which Kubernetes only adds.
pub async fn unlist_authorities(api: &Kubernetes, keys: &Keys) -> Result<()> {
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

/// The controller manager fills in a token that is missing.
pub async fn reissue_token_secrets(api: &Kubernetes, keys: &Keys) -> Result<()> {
    let Some(trust) = Trust::of(keys)?.filter(|it| !it.stale_token_keys.is_empty()) else {
        return Ok(());
    };
    let selector = [("fieldSelector", "type=kubernetes.io/service-account-token")];
    let (secrets, _) = api.list::<Secret>(&ALL_SECRETS, &selector).await?;
    let is_stale =
        |it: &&Secret| (it.decoded("token")).is_some_and(|it| trust.is_stale_token(it.as_bytes()));
    for Secret { metadata, .. } in secrets.iter().filter(is_stale) {
        let patch = json!({"data": {"token": null}});
        unless(
            &[StatusCode::NOT_FOUND],
            api.merge(&secret_path(metadata), &patch).await,
        )?;
        let name = printable(&format!("{}/{}", metadata.namespace, metadata.name));
        log::warn!("the Secret {name} gets a new token; replace any copy of the old one");
    }
    Ok(())
}
