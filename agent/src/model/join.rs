//! How kubelet reaches its cluster: the CA, and a bootstrap token to trade for a certificate.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::resource::{CaSource, Component, Entry, PinnedCa, ResourceId, Retention};
use super::{Builder, balancer, formats};
use crate::config::cluster::Cluster;
use crate::config::values::{AbsolutePath, HttpUrl, Known, Secrets};
use crate::config::{NodeConfig, at};
use crate::pki::kubeconfig::{self, Credential, Material};
use crate::pki::token::BootstrapToken;
use crate::source::tls;

pub const CA: &str = "/etc/kubernetes/pki/ca.crt";
pub const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const BOOTSTRAP_KUBECONFIG: &str = "/etc/kubernetes/bootstrap-kubelet.conf";

/// What kubelet is given to talk to the API server.
pub struct Access {
    /// With one, kubelet writes [`KUBECONFIG`] itself.
    pub bootstrap_kubeconfig: Option<&'static str>,
    pub inputs: Vec<ResourceId>,
}

/// `None` for a kubelet that belongs to no cluster.
pub fn render(config: &NodeConfig, secrets: &Secrets, out: &mut Builder) -> Option<Access> {
    let cluster = &config.cluster;
    if *cluster == Cluster::default() {
        return None;
    }
    out.render_component(at!["cluster"], Component::Kubelet);
    let balancer = config
        .runs_daemon()
        .then(|| HttpUrl::known(&balancer::url()));
    let endpoint = (cluster.endpoint.as_ref().or(balancer.as_ref()))
        .ok_or("missing; give the API server's URL, or `discovery.seeds`");
    let endpoint = out.checked(at!["cluster", "endpoint"], endpoint);
    let token = out.checked(at!["cluster", "token"], token(cluster, secrets));
    let source = match cluster.endpoint.is_some() {
        true => CaSource::ApiServer(endpoint?.clone()),
        false => CaSource::Sidecars(Box::new(config.discovery.clone())),
    };
    let ca = authority(cluster, secrets, source, out)?;
    let kubeconfig = kubeconfig::build(
        &endpoint?.trimmed(),
        Material::File(CA),
        Credential::Token(&token?),
    );
    let kubeconfig = out.add(Entry::secret(
        BOOTSTRAP_KUBECONFIG,
        formats::yaml(&kubeconfig),
    ));
    Some(Access {
        bootstrap_kubeconfig: Some(BOOTSTRAP_KUBECONFIG),
        inputs: vec![ca, kubeconfig],
    })
}

fn authority(
    cluster: &Cluster,
    secrets: &Secrets,
    source: CaSource,
    out: &mut Builder,
) -> Option<ResourceId> {
    let id = match &cluster.ca.certificate {
        Some(secret) => {
            let pem = secrets.get(secret).map_or(Ok(Vec::new()), pem);
            let pem = out.checked(at!["cluster", "ca", "certificate"], pem)?;
            out.add(Entry::file(CA, pem))
        }
        None if cluster.ca.sha256.0.is_empty() => {
            let message = "missing; give the cluster's CA as `certificate` or pin it by `sha256`";
            out.problem(at!["cluster", "ca"], message);
            return None;
        }
        None => out.add(PinnedCa {
            path: AbsolutePath::known(CA),
            pins: cluster.ca.sha256.0.clone(),
            source,
        }),
    };
    out.retain(&id, Retention::Kept);
    Some(id)
}

/// PEM certificates, from PEM or from its base64.
fn pem(text: &[u8]) -> anyhow::Result<Vec<u8>> {
    let compact: Vec<_> = text
        .iter()
        .copied()
        .filter(|b| !b.is_ascii_whitespace())
        .collect();
    let pem = BASE64_STANDARD
        .decode(compact)
        .unwrap_or_else(|_| text.to_vec());
    tls::certificates(&pem)?;
    let has_key = pem.windows(11).any(|window| window == b"PRIVATE KEY");
    anyhow::ensure!(
        !has_key,
        "it holds a private key; give the certificate alone"
    );
    Ok(pem)
}

fn token(cluster: &Cluster, secrets: &Secrets) -> Result<String, &'static str> {
    let secret = cluster
        .token
        .as_ref()
        .ok_or("missing; give a bootstrap token")?;
    let Some(bytes) = secrets.get(secret) else {
        return Ok(String::new());
    };
    BootstrapToken::from_bytes(bytes).map(|token| token.expose())
}
