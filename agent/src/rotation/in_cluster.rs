//! What a phase does to the objects in the cluster. Each step can be repeated.

use anyhow::Result;
use reqwest::StatusCode;
use serde_json::json;

use crate::clients::kubernetes::{ALL_SECRETS, Editable, Kubernetes, Object, secret_path, unless};
use crate::cluster::joining::tokens;
use crate::cluster::rotation::retired;
use crate::logging::printable;
use crate::model::addons::{LISTED, MANAGED_BY};
use crate::pki::key_files::Keys;
use crate::pki::key_history::KeyName;
use crate::pki::rotation::{Phase, Unfinished};

/// An object that changed or went meanwhile has nothing from the old key either.
const OVERTAKEN: [StatusCode; 2] = [StatusCode::CONFLICT, StatusCode::NOT_FOUND];

/// Every node has confirmed the phase before.
pub async fn begin_phase(api: &Kubernetes, current: &Unfinished, keys: &Keys) -> Result<()> {
    if current.phase != Phase::Reissue {
        return Ok(());
    }
    if current.names.contains(&KeyName::Encryption) {
        rewrite_secrets(api).await?;
    }
    retired::reissue_token_secrets(api, keys).await
}

/// Every node has confirmed this phase.
pub async fn end_phase(api: &Kubernetes, current: &Unfinished, keys: &Keys) -> Result<()> {
    if current.phase != Phase::Distrust {
        return Ok(());
    }
    retired::unlist_authorities(api, keys).await?;
    if current.names.contains(&KeyName::Cluster) && !current.is_undo {
        revoke_join_tokens(api).await?;
        restart_add_ons(api, &keys.id(KeyName::Cluster)?).await?;
    }
    Ok(())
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
