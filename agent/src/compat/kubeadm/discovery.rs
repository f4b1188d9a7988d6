//! Finding a kubeadm cluster, proving that it is the one meant, and reading its settings for workers.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::join_config::{JoinConfiguration, TokenDiscovery};
use crate::clients::cluster_info;
use crate::clients::kubeconfig::{Access, Credential};
use crate::clients::kubernetes::{ConfigMap, Kubernetes, is_refusal};
use crate::config::{Problems, SIZE_LIMIT, yaml};
use crate::host::Root;
use crate::logging;
use crate::net::Deadline;
use crate::net::retry::{Fault, retry};
use crate::pki::kubeconfig::Context;
use crate::pki::pin;
use crate::pki::token::BootstrapToken;
use crate::source::Sources;
use crate::types::{HttpUrl, Location, Version};

pub struct Cluster {
    pub server: HttpUrl,
    /// PEM.
    pub authority: String,
    /// kubelet trades it for its certificate.
    pub token: BootstrapToken,
}

pub struct Settings {
    pub version: Version,
    pub kubelet: Value,
    pub image_repository: Option<String>,
    /// A Ready Node has the name that was asked about.
    pub is_name_taken: bool,
}

pub async fn find(
    config: &JoinConfiguration,
    root: &Root,
    sources: &Sources,
    deadline: Deadline,
) -> Result<Cluster> {
    let mut token = config.kubelet_token().map_err(Problems::one)?;
    let (server, authority) = match (&config.discovery.bootstrap_token, &config.discovery.file) {
        (Some(given), _) => by_token(given, deadline).await?,
        (None, file) => {
            let path = &file.as_ref().context("no discovery")?.kube_config_path;
            let access = in_file(path, root, sources).await;
            let access =
                access.map_err(|it| Problems::one(format!("the discovery file: {it:#}")))?;
            if let (None, Credential::Token(text)) = (&token, &access.credential) {
                token = text.parse().ok();
            }
            (HttpUrl(access.server), access.authority)
        }
    };
    let Some(token) = token else {
        bail!(Problems::one(
            "the discovery file has no bootstrap token, and nodeboot joins with no other \
             credential; give --tls-bootstrap-token, or `discovery.tlsBootstrapToken`"
        ));
    };
    logging::conceal(&token.secret);
    Ok(Cluster {
        server,
        authority,
        token,
    })
}

async fn in_file(path: &str, root: &Root, sources: &Sources) -> Result<Access> {
    let access = match path.strip_prefix("https://") {
        Some(_) => {
            let location: Location = path.parse().map_err(anyhow::Error::msg)?;
            Access::of(
                root,
                &location.to_string(),
                sources.read(&location, SIZE_LIMIT).await?,
            )
        }
        None if path.contains("://") => bail!("give a path or an https URL"),
        None => Access::read(root, &std::path::absolute(path)?.to_string_lossy()),
    }?;
    ensure!(!access.authority.is_empty(), "it has no CA");
    Ok(access)
}

/// The server and the CA bundle of `cluster-info`.
async fn by_token(given: &TokenDiscovery, deadline: Deadline) -> Result<(HttpUrl, String)> {
    let token = given.token().map_err(Problems::one)?;
    let endpoint = given.endpoint().map_err(Problems::one)?;
    let signed = |info: ConfigMap| signed_kubeconfig(&info, &token);
    let kubeconfig = cluster_info::read_untrusted(&endpoint, deadline, signed).await?;
    let parsed = (yaml::last_document(kubeconfig.clone().into()).ok())
        .filter(Value::is_object)
        .context("cluster-info has no kubeconfig")?;
    let cluster = Context::of(&parsed).context("cluster-info")?.cluster;
    let bundle = cluster
        .certificate_authority_data
        .context("cluster-info has no CA")?;
    if !given.ca_cert_hashes.is_empty() {
        let select = |hash: &_| pin::select(&bundle, &ToString::to_string(hash)).ok();
        let pinned = String::from_iter(given.ca_cert_hashes.iter().filter_map(select));
        if pinned.is_empty() {
            let offered = Vec::from_iter(pin::all(&bundle)).join(", sha256:");
            bail!(Problems::one(format!(
                "the cluster's CA has none of the given hashes, but sha256:{offered}; \
                 check the hash, and that this is the right cluster"
            )));
        }
        // Whoever has the token could have added a CA or changed the server, beside the pinned CA.
        let again = || async {
            (cluster_info::read_anonymously(&endpoint, &pinned).await).map_err(Fault::transient)
        };
        let verified = retry("reading cluster-info with the pinned CA", deadline, again).await?;
        let is_same = verified.get("kubeconfig") == Some(&kubeconfig);
        ensure!(
            is_same,
            "the server with the pinned CA has another cluster-info"
        );
    }
    let server = cluster.server.parse().map_err(anyhow::Error::msg);
    Ok((server.context("cluster-info names no server")?, bundle))
}

fn signed_kubeconfig(info: &ConfigMap, token: &BootstrapToken) -> Result<String, Fault> {
    let (kubeconfig, id) = (info.get("kubeconfig").unwrap_or_default(), &token.id);
    match info.get(&format!("jws-kubeconfig-{id}")) {
        Some(signature) if token.has_signed(kubeconfig, signature) => Ok(kubeconfig.into()),
        Some(_) => Err(Fault::permanent(Problems::one(format!(
            "cluster-info's signature does not match the token {id}; check the token's secret \
             half, and that this is the right cluster"
        )))),
        // The cluster signs it some seconds after a token is made.
        None => Err(Fault::transient(anyhow!(
            "cluster-info has no signature for the token {id}, which may have expired; \
             `kubeadm token create` makes another"
        ))),
    }
}

impl Cluster {
    /// Reads with the token's permissions.
    pub async fn settings(&self, node: &str, deadline: Deadline) -> Result<Settings> {
        let api = Kubernetes::new(&Access {
            server: self.server.0.clone(),
            authority: self.authority.clone(),
            credential: Credential::Token(self.token.expose()),
        })?;
        let attempt = || async {
            let read = read_settings(&api, node).await;
            read.map_err(|cause| {
                Fault::transient_if(!is_refusal(&cause) && !cause.is::<Problems>(), cause)
            })
        };
        let what = "reading the cluster's settings with the join token";
        match retry(what, deadline, attempt).await {
            Err(cause) if !cause.is::<Problems>() => Err(cause.context(what)),
            outcome => outcome,
        }
    }
}

async fn read_settings(api: &Kubernetes, node: &str) -> Result<Settings> {
    let document = async |name: &str, key: &str| {
        let map = api.config_map(name).await?;
        let document = (map.get(key)).and_then(|text| yaml::last_document(text.into()).ok());
        anyhow::Ok(document.filter(Value::is_object).ok_or_else(|| {
            Problems::one(format!(
                "the ConfigMap kube-system/{name} has no `{key}`, so this cluster is not kubeadm's"
            ))
        })?)
    };
    let kubelet = document("kubelet-config", "kubelet").await?;
    let cluster = document("kubeadm-config", "ClusterConfiguration").await?;
    let node = api.node(node).await?;
    Ok(Settings {
        version: api.version().await?,
        kubelet,
        image_repository: cluster["imageRepository"].as_str().map(String::from),
        is_name_taken: node.is_some_and(|it| it.status.conditions.is_ready()),
    })
}
