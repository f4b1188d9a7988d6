//! What a phase does to the objects in the cluster. Each step can be repeated.

use anyhow::Result;
use reqwest::StatusCode;
use serde_json::json;

use crate::clients::kubernetes::{Editable, Kubernetes, Object, ObjectMeta, Secret, unless};
use crate::cluster::joining::tokens;
use crate::cluster::rotation::extension_servers;
use crate::logging::printable;
use crate::model::addons::{LISTED, MANAGED_BY};
use crate::pki::key_files::Keys;
use crate::pki::key_history::KeyName;
use crate::pki::rotation::{Phase, Unfinished};
use crate::pki::trust::Trust;

const ALL_SECRETS: [&str; 3] = ["api", "v1", "secrets"];
/// An object that changed or went meanwhile has nothing from the old key either.
const OVERTAKEN: [StatusCode; 2] = [StatusCode::CONFLICT, StatusCode::NOT_FOUND];

/// Every node has confirmed the phase before.
pub async fn begin_phase(api: &Kubernetes, now: &Unfinished, keys: &Keys) -> Result<()> {
    if now.phase != Phase::Reissue {
        return Ok(());
    }
    if now.names.contains(&KeyName::Encryption) {
        rewrite_secrets(api).await?;
    }
    match Trust::of(keys)?.filter(|_| now.names.contains(&KeyName::ServiceAccount)) {
        Some(trust) => reissue_token_secrets(api, &trust).await,
        None => Ok(()),
    }
}

/// Every node has confirmed this phase.
pub async fn end_phase(api: &Kubernetes, now: &Unfinished, keys: &Keys) -> Result<()> {
    if now.phase != Phase::Distrust {
        return Ok(());
    }
    extension_servers::distrust_retired(api, keys).await?;
    if now.names.contains(&KeyName::Cluster) && !now.is_undo {
        revoke_join_tokens(api).await?;
        restart_add_ons(api, &keys.id(KeyName::Cluster)?).await?;
    }
    Ok(())
}

fn secret_path(metadata: &ObjectMeta) -> [&str; 6] {
    [
        "api",
        "v1",
        "namespaces",
        &metadata.namespace,
        "secrets",
        &metadata.name,
    ]
}

/// The API server stores an unchanged object again if it was read with an old key.
async fn rewrite_secrets(api: &Kubernetes) -> Result<()> {
    let (secrets, _) = api.list::<Editable<Object>>(&ALL_SECRETS, &[]).await?;
    for secret in &secrets {
        let path = secret_path(&secret.object.metadata);
        unless(&OVERTAKEN, api.replace(&path, &secret.to_json()).await)?;
    }
    log::info!("rewrote {} Secrets", secrets.len());
    Ok(())
}

/// The controller manager fills in a token that is missing.
async fn reissue_token_secrets(api: &Kubernetes, trust: &Trust) -> Result<()> {
    let selector = [("fieldSelector", "type=kubernetes.io/service-account-token")];
    let (secrets, _) = api.list::<Secret>(&ALL_SECRETS, &selector).await?;
    let is_stale =
        |it: &&Secret| (it.decoded("token")).is_some_and(|it| trust.is_stale_token(it.as_bytes()));
    for Secret { metadata, .. } in secrets.iter().filter(is_stale) {
        let patch = json!({"data": {"token": null}});
        unless(&OVERTAKEN, api.merge(&secret_path(metadata), &patch).await)?;
        let name = printable(&format!("{}/{}", metadata.namespace, metadata.name));
        log::warn!("the Secret {name} gets a new token; replace any copy of the old one");
    }
    Ok(())
}

/// Whoever had the old CA's key could read them, or make more.
async fn revoke_join_tokens(api: &Kubernetes) -> Result<()> {
    for token in tokens::list(api).await? {
        let id = printable(&token.id);
        if token.description == LISTED {
            log::warn!(
                "the join token {id} is still accepted; replace it in `controlPlane.tokens`"
            );
        } else {
            tokens::delete(api, token.role, &token.id).await?;
            log::info!("revoked the join token {id}");
        }
    }
    Ok(())
}

/// Their pods would go on trusting the old CA, and lose the API when that expires.
async fn restart_add_ons(api: &Kubernetes, pin: &str) -> Result<()> {
    let patch = json!({"spec": {"template": {"metadata": {"annotations": {"nodeboot/ca": pin}}}}});
    for (kind, name) in [("daemonsets", "kube-proxy"), ("deployments", "coredns")] {
        let path = [
            "apis",
            "apps",
            "v1",
            "namespaces",
            "kube-system",
            kind,
            name,
        ];
        let found = api.get::<Object>(&path).await?;
        if found.is_some_and(|it| it.metadata.label(MANAGED_BY.0) == Some(MANAGED_BY.1)) {
            api.merge(&path, &patch).await?;
        }
    }
    Ok(())
}
