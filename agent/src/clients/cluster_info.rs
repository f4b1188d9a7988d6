//! The CA that a cluster publishes for nodes that do not trust it yet, as kubeadm's clusters do.

use anyhow::{Context, Result};
use serde_json::Value;

use super::kubernetes::{ConfigMap, Kubernetes};
use crate::config::{self, Document};
use crate::model::addons::TRUST_KEY;
use crate::net::retry::{Fault, retry};
use crate::net::{Body, Deadline, http, tls};
use crate::pki::kubeconfig;
use crate::pki::trust::SignedStatement;
use crate::types::HttpUrl;

const PATH: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
const SIZE_LIMIT: usize = 1 << 20;

/// The published CA bundle. It is not trusted until the caller has checked a pin.
pub async fn untrusted_authority(server: &HttpUrl, deadline: Deadline) -> Result<String> {
    let authority =
        |info: ConfigMap| Ok(authority_in(&info).context("its cluster-info holds no CA")?);
    read_untrusted(server, deadline, authority).await
}

/// Asks a server that nothing vouches for yet, until `take` has what it needs of the answer.
pub async fn read_untrusted<T>(
    server: &HttpUrl,
    deadline: Deadline,
    take: impl Fn(ConfigMap) -> Result<T, Fault>,
) -> Result<T> {
    let client = http::direct(tls::unauthenticated()).build()?;
    let server = server.trimmed();
    let what = format!("asking {server} for the cluster's CA");
    let attempt = || async {
        let response = http::send(client.get(format!("{server}{PATH}")), http::IDLE).await?;
        // A control plane that is still starting has neither the ConfigMap nor its RBAC rule.
        let response = http::success(response).map_err(|fault| match fault {
            Fault::Permanent(cause) => Fault::transient(cause.context(
                "kube-public/cluster-info is not public; if it never is, set `cluster.ca.certificate`",
            )),
            transient => transient,
        })?;
        let body = Body::response(response, http::IDLE)?;
        let body = body.collect(SIZE_LIMIT).await?;
        take(serde_json::from_slice(&body).unwrap_or_default())
    };
    retry(&what, deadline, attempt).await.context(what)
}

/// From a server whose certificate `authority` signed.
pub async fn read_anonymously(server: &HttpUrl, authority: &str) -> Result<ConfigMap> {
    let client = http::direct(tls::trusting(authority)?.with_no_client_auth()).build()?;
    let request = client.get(format!("{}{PATH}", server.trimmed()));
    let body = async {
        let response = http::success(http::send(request, http::IDLE).await?)?;
        (Body::response(response, http::IDLE)?.collect(SIZE_LIMIT)).await
    };
    Ok(serde_json::from_slice(
        &body.await.map_err(Fault::into_cause)?,
    )?)
}

pub async fn read(api: &Kubernetes) -> Result<ConfigMap> {
    let path = Vec::from_iter(PATH.split('/').skip(1));
    api.get(&path).await?.context("there is no cluster-info")
}

/// `None` unless nodeboot has rotated the cluster's keys.
pub fn statement(info: &ConfigMap) -> Option<SignedStatement> {
    serde_json::from_str(info.get(TRUST_KEY)?).ok()
}

fn authority_in(config_map: &ConfigMap) -> Option<String> {
    let document = Document {
        name: "cluster-info".into(),
        bytes: config_map.get("kubeconfig")?.into(),
    };
    let (parsed, _) = config::read::<Value>(vec![document], |_, _| ()).ok()?;
    // A pin may be from before a rotation.
    let earlier = statement(config_map).and_then(|it| it.unverified().ok());
    let earlier = earlier.into_iter().flat_map(|it| it.cross_certificates);
    Some(kubeconfig::authority_of(&parsed)? + &String::from_iter(earlier.map(|it| it.issuer)))
}
