//! A thin client of the Kubernetes API.

mod apply;
mod objects;

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use url::Url;

use super::kubeconfig::{Access, Credential};
use crate::net::retry::Fault;
use crate::net::{Body, http, tls};
use crate::pki::{Authority, LeafSpec};
use crate::types::Version;

pub use apply::Applier;
pub use objects::*;

const TIMEOUT: Duration = Duration::from_secs(15);
const SIZE_LIMIT: usize = 256 << 20;
const JSON: &str = "application/json";
const PAGE_SIZE: &str = "100";
/// How long the certificate of [`Kubernetes::as_admin`] lasts.
pub const CREDENTIAL_LIFETIME: Duration = Duration::from_secs(3600);
pub const NODES: [&str; 3] = ["api", "v1", "nodes"];
pub const CONFIG_MAPS: [&str; 5] = ["api", "v1", "namespaces", "kube-system", "configmaps"];
pub const SYSTEM_PODS: [&str; 5] = ["api", "v1", "namespaces", "kube-system", "pods"];
pub const SECRETS: [&str; 5] = ["api", "v1", "namespaces", "kube-system", "secrets"];
pub const ALL_SECRETS: [&str; 3] = ["api", "v1", "secrets"];
pub const CSRS: [&str; 4] = [
    "apis",
    "certificates.k8s.io",
    "v1",
    "certificatesigningrequests",
];

/// Selects the CSRs for kubelets' client certificates.
pub const KUBELET_CLIENT_CSRS: [(&str, &str); 1] = [(
    "fieldSelector",
    "spec.signerName=kubernetes.io/kube-apiserver-client-kubelet",
)];
/// In every API server's certificate, unlike the name or address by which an operator reaches it.
pub const SERVER_NAME: &str = "kubernetes";

pub struct Kubernetes {
    client: Client,
    server: Url,
    token: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("the API server answered {status}: {message}")]
struct Refusal {
    status: StatusCode,
    message: String,
}

/// One page of a collection.
#[derive(Deserialize)]
struct List<T> {
    #[serde(default)]
    metadata: ListMeta,
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ListMeta {
    resource_version: String,
    r#continue: String,
}

/// Turns a refusal with one of `statuses` into `None`.
pub fn unless<T>(statuses: &[StatusCode], outcome: Result<T>) -> Result<Option<T>> {
    let is_expected = |refusal: &Refusal| statuses.contains(&refusal.status);
    match outcome {
        Err(cause) if cause.downcast_ref().is_some_and(is_expected) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Whether the API server has answered that the request itself is wrong.
pub fn is_refusal(cause: &anyhow::Error) -> bool {
    let is_final =
        |it: &Refusal| it.status.is_client_error() && it.status != StatusCode::TOO_MANY_REQUESTS;
    cause.downcast_ref().is_some_and(is_final)
}

pub fn node_path(name: &str) -> [&str; 4] {
    ["api", "v1", "nodes", name]
}

pub fn secret_path(metadata: &ObjectMeta) -> [&str; 6] {
    [
        "api",
        "v1",
        "namespaces",
        &metadata.namespace,
        "secrets",
        &metadata.name,
    ]
}

impl Kubernetes {
    /// Connects with a certificate that lives only in memory.
    pub fn as_admin(server: &str, name: &str, ca: &str, authority: &Authority) -> Result<Self> {
        let spec = LeafSpec::admin(name, CREDENTIAL_LIFETIME);
        let issued = authority.issue(&spec, SystemTime::now())?;
        let mut config = tls::mutual(ca, &issued.certificate, &issued.key)?;
        tls::expect_name(&mut config, ca, SERVER_NAME)?;
        Ok(Self {
            client: http::direct(config).build()?,
            server: Url::parse(server).context("the API server's URL is not valid")?,
            token: None,
        })
    }

    pub fn new(access: &Access) -> Result<Self> {
        let (config, token) = match &access.credential {
            Credential::Certificate { certificate, key } => {
                (tls::mutual(&access.authority, certificate, key)?, None)
            }
            Credential::Token(token) => (
                tls::trusting(&access.authority)?.with_no_client_auth(),
                Some(token.clone()),
            ),
        };
        Ok(Self {
            client: http::direct(config).build()?,
            server: access.server.clone(),
            token,
        })
    }

    pub fn server(&self) -> &Url {
        &self.server
    }

    /// Each item of `path` is escaped, so it stays one segment of the URL.
    fn request(&self, method: Method, path: &[&str], query: &[(&str, &str)]) -> RequestBuilder {
        let mut url = self.server.clone();
        if let Ok(mut parts) = url.path_segments_mut() {
            parts.pop_if_empty().extend(path);
        }
        url.query_pairs_mut().extend_pairs(query);
        match &self.token {
            Some(token) => self.client.request(method, url).bearer_auth(token),
            None => self.client.request(method, url),
        }
    }

    async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let exchange = async {
            let response = http::send(request, TIMEOUT).await?;
            let (status, body) = (response.status(), Body::response(response, TIMEOUT)?);
            Ok((status, body.collect(SIZE_LIMIT).await?))
        };
        let (status, body) = (exchange.await.map_err(Fault::into_cause))
            .with_context(|| format!("cannot reach the API server at {}", self.server))?;
        if status.is_success() {
            // serde's message is left out, since it may quote a value from a Secret.
            return serde_json::from_slice(&body).map_err(|cause| {
                let place = format!("line {}, column {}", cause.line(), cause.column());
                anyhow!("the API server's answer is not the expected JSON, at {place}")
            });
        }
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let message = match status {
            // Its own message only repeats the status.
            StatusCode::UNAUTHORIZED => {
                "the credential has expired or was deleted, is from before a key rotation, or is another cluster's"
                    .into()
            }
            _ => crate::logging::redact(body["message"].as_str().unwrap_or_default()),
        };
        Err(Refusal { status, message }.into())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<Option<T>> {
        let request = self.request(Method::GET, path, &[]);
        unless(&[StatusCode::NOT_FOUND], self.send(request).await)
    }

    pub async fn node(&self, name: &str) -> Result<Option<Node>> {
        self.get(&node_path(name)).await
    }

    pub async fn version(&self) -> Result<Version> {
        let about: Option<VersionInfo> = self.get(&["version"]).await?;
        let about = about.context("the API server tells no version")?;
        about.git_version.parse().map_err(anyhow::Error::msg)
    }

    /// Every item of a collection, and the list's resource version.
    pub async fn list<T: DeserializeOwned>(
        &self,
        path: &[&str],
        selectors: &[(&str, &str)],
    ) -> Result<(Vec<T>, String)> {
        let mut items = Vec::new();
        let version = self.visit(path, selectors, |item| items.push(item)).await?;
        Ok((items, version))
    }

    /// Like [`Self::list`], but holds only one page at a time.
    pub async fn visit<T: DeserializeOwned>(
        &self,
        path: &[&str],
        selectors: &[(&str, &str)],
        mut each: impl FnMut(T),
    ) -> Result<String> {
        let mut token = String::new();
        loop {
            let query = [selectors, &[("limit", PAGE_SIZE), ("continue", &token)]].concat();
            let page: List<T> = self.send(self.request(Method::GET, path, &query)).await?;
            page.items.into_iter().flatten().for_each(&mut each);
            token = page.metadata.r#continue;
            if token.is_empty() {
                return Ok(page.metadata.resource_version);
            }
        }
    }

    /// Whether an item of a collection has `label`.
    pub async fn has_any(&self, path: &[&str], label: &str) -> Result<bool> {
        // With `resourceVersion=0` the API server would ignore the limit.
        let query = [("labelSelector", label), ("limit", "1")];
        let only_metadata = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
        let request = self.request(Method::GET, path, &query);
        let page: List<IgnoredAny> = self.send(request.header(ACCEPT, only_metadata)).await?;
        Ok(page.items.is_some_and(|items| !items.is_empty()))
    }

    /// Returns when the collection changes after `version`, or at the latest after `limit`.
    pub async fn changed(
        &self,
        path: &[&str],
        selectors: &[(&str, &str)],
        version: &str,
        limit: Duration,
    ) {
        let watch = [("watch", "true"), ("resourceVersion", version)];
        let request = self.request(Method::GET, path, &[selectors, &watch].concat());
        let first_event = async { request.send().await?.chunk().await };
        // A watch that fails only means that the caller lists again sooner.
        drop(tokio::time::timeout(limit, first_event).await);
    }

    pub async fn create(&self, collection: &[&str], object: &Value) -> Result<Object> {
        let request = self.request(Method::POST, collection, &[]);
        self.send(request.json(object)).await
    }

    /// Fails with 409 if the object has changed since it was read.
    pub async fn replace(&self, path: &[&str], object: &Value) -> Result<()> {
        self.write(Method::PUT, path, JSON, object).await
    }

    pub async fn merge(&self, path: &[&str], patch: &Value) -> Result<()> {
        let form = "application/merge-patch+json";
        self.write(Method::PATCH, path, form, patch).await
    }

    /// A ConfigMap of kube-system. It is empty if there is none.
    pub async fn config_map(&self, name: &str) -> Result<ConfigMap> {
        let found = self.get(&[&CONFIG_MAPS[..], &[name]].concat()).await?;
        Ok(found.unwrap_or_default())
    }

    /// Sets these keys of such a ConfigMap, and removes those that are null.
    pub async fn set_in_config_map(&self, name: &str, data: Value) -> Result<()> {
        let path = [&CONFIG_MAPS[..], &[name]].concat();
        let patch = serde_json::json!({"data": data});
        // The caller may have the right to patch it, and not to create it.
        if unless(&[StatusCode::NOT_FOUND], self.merge(&path, &patch).await)?.is_some() {
            return Ok(());
        }
        let empty = serde_json::json!({"metadata": {"name": name}});
        unless(
            &[StatusCode::CONFLICT],
            self.create(&CONFIG_MAPS, &empty).await,
        )?;
        self.merge(&path, &patch).await
    }

    /// Like [`Self::merge`], but the items of a list merge too.
    pub async fn merge_by_key(&self, path: &[&str], patch: &Value) -> Result<()> {
        let form = "application/strategic-merge-patch+json";
        self.write(Method::PATCH, path, form, patch).await
    }

    pub async fn delete(&self, path: &[&str]) -> Result<()> {
        self.delete_with(path, &serde_json::json!({})).await
    }

    /// Deletes the items of a collection that the label selector matches.
    pub async fn delete_matching(&self, collection: &[&str], selector: &str) -> Result<()> {
        let request = self.request(Method::DELETE, collection, &[("labelSelector", selector)]);
        self.send(request).await.map(|IgnoredAny| ())
    }

    pub async fn delete_with(&self, path: &[&str], options: &Value) -> Result<()> {
        self.write(Method::DELETE, path, JSON, options).await
    }

    async fn write(&self, method: Method, path: &[&str], form: &str, body: &Value) -> Result<()> {
        let request = self.request(method, path, &[]).header(CONTENT_TYPE, form);
        let IgnoredAny = self.send(request.body(body.to_string())).await?;
        Ok(())
    }
}
