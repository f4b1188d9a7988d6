//! How kubelet reaches its cluster: the CA, and a bootstrap token to trade for a certificate.

use std::collections::BTreeSet;

use super::authorities::bundles;
use super::resource::{CaSource, Command, Component, Entry, Kind, PinnedCa, ResourceId};
use super::{Builder, agent, balancer, cloud, formats};
use crate::config::cluster::Cluster;
use crate::config::{NodeConfig, at, saved, yaml};
use crate::facts::Facts;
use crate::pki;
use crate::pki::kubeconfig::{self, Credential, Material};
use crate::pki::token::BootstrapToken;
use crate::pki::trust::Trust;
use crate::types::{AbsolutePath, HttpUrl, Known, Secrets};

pub const CA: &str = "/etc/kubernetes/pki/ca.crt";
pub const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
/// Where kubelet keeps its certificate and key.
pub const CLIENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
/// It has the endpoint and the join token. A new token alone restarts no kubelet that has joined.
pub const BOOTSTRAP_KUBECONFIG: &str = "/etc/kubernetes/bootstrap-kubelet.conf";

/// What kubelet is given to talk to the API server.
pub struct Access {
    /// With one, kubelet writes [`KUBECONFIG`] itself.
    pub bootstrap_kubeconfig: Option<&'static str>,
    pub inputs: Vec<ResourceId>,
}

/// `None` for a kubelet that belongs to no cluster.
pub fn render(
    config: &NodeConfig,
    secrets: &Secrets,
    trust: Option<&Trust>,
    out: &mut Builder,
) -> Option<Access> {
    let cluster = &config.cluster;
    if *cluster == Cluster::default() {
        return None;
    }
    out.begin_component(at!["cluster"], Component::Kubelet);
    let balancer = (config.uses_discovery()).then(|| HttpUrl::known(&balancer::url()));
    let endpoint = (cluster.endpoint.as_ref().or(balancer.as_ref()))
        .ok_or("missing; give the API server's URL, or `discovery.seeds`");
    let endpoint = out.checked(at!["cluster", "endpoint"], endpoint);
    let token = (!cluster.identity).then(|| token(cluster, secrets));
    let token = out.checked(at!["cluster", "token"], token.transpose());
    let source = match cluster.endpoint.is_some() {
        true => CaSource::ApiServer(endpoint?.clone()),
        false => CaSource::Daemons(Box::new(config.discovery.clone())),
    };
    let ca = match trust {
        Some(trust) => out.add_kept(Entry::file(CA, rotated(cluster, secrets, trust))),
        None => authority(cluster, secrets, source, out)?,
    };
    let token = token?;
    let credential = match &token {
        Some(token) => Credential::Token(token),
        None => Credential::Certificate {
            certificate: Material::File(CLIENT_CERTIFICATE),
            key: Material::File(CLIENT_CERTIFICATE),
        },
    };
    let kubeconfig = kubeconfig::build(&endpoint?.trimmed(), Material::File(CA), credential);
    let text = formats::yaml(&kubeconfig);
    let kubeconfig = out.add(Entry::secret(BOOTSTRAP_KUBECONFIG, text));
    Some(Access {
        bootstrap_kubeconfig: Some(BOOTSTRAP_KUBECONFIG),
        inputs: vec![ca, kubeconfig],
    })
}

/// Whether two bootstrap kubeconfigs both have a token, and are the same in all else.
pub fn differ_only_in_token(one: &[u8], other: &[u8]) -> bool {
    let without_token = |bytes: &[u8]| {
        let mut kubeconfig = yaml::last_document(bytes.into()).ok()?;
        kubeconfig.pointer_mut("/users/0/user/token")?.take();
        Some(kubeconfig)
    };
    without_token(one).is_some_and(|one| Some(one) == without_token(other))
}

/// The command that gets kubelet its certificate by the instance's identity, and what it needs.
pub fn enrolment(facts: &Facts, out: &mut Builder) -> (Command, Vec<ResourceId>) {
    let (program, installed) = agent::binary(facts, out);
    // It gives up before systemd would, so that the journal has the reason.
    let arguments = vec!["enrol".into(), cloud::flag(facts), "--timeout=60s".into()];
    let mut needs = Vec::from_iter(installed);
    needs.push(ResourceId::new(Kind::File, saved::PATH));
    (Command { program, arguments }, needs)
}

fn authority(
    cluster: &Cluster,
    secrets: &Secrets,
    source: CaSource,
    out: &mut Builder,
) -> Option<ResourceId> {
    match &cluster.ca.certificate {
        Some(secret) => {
            let pem = secrets.get(secret).map_or(Ok(String::new()), pem);
            let pem = out.checked(at!["cluster", "ca", "certificate"], pem)?;
            Some(out.add_kept(Entry::file(CA, pem)))
        }
        None if cluster.ca.sha256.0.is_empty() => {
            let message = "missing; give the cluster's CA as `certificate` or pin it by `sha256`";
            out.problem(at!["cluster", "ca"], message);
            None
        }
        None => Some(out.add_kept(PinnedCa {
            path: AbsolutePath::known(CA),
            pins: cluster.ca.sha256.0.clone(),
            source,
        })),
    }
}

/// The CAs that the cluster has now, and any others that the config gives, such as a load balancer's.
pub fn rotated(cluster: &Cluster, secrets: &Secrets, trust: &Trust) -> String {
    let mut others = pki::pem::split(&given_bundle(cluster, secrets));
    others.retain(|it| pki::pin::all(it).is_disjoint(&trust.pins));
    trust.trusted.clone() + &others.concat()
}

/// Of the CAs that `cluster.ca` gives or pins.
pub fn given_pins(cluster: &Cluster, secrets: &Secrets) -> BTreeSet<String> {
    let mut pins = pki::pin::all(&given_bundle(cluster, secrets));
    pins.extend(cluster.ca.sha256.0.iter().map(ToString::to_string));
    pins
}

fn given_bundle(cluster: &Cluster, secrets: &Secrets) -> String {
    let given = cluster.ca.certificate.as_ref();
    (given.and_then(|it| pem(secrets.get(it)?).ok())).unwrap_or_default()
}

/// PEM certificates, from PEM or from its base64.
pub fn pem(given: &[u8]) -> anyhow::Result<String> {
    let bundle = bundles::unwrap_base64(given);
    anyhow::ensure!(
        !pki::pem::has_private_key(&bundle),
        "it holds a private key; give the certificate alone"
    );
    pki::pem::certificates_text(bundle)
}

fn token(cluster: &Cluster, secrets: &Secrets) -> Result<String, &'static str> {
    let secret =
        (cluster.token.as_ref()).ok_or("missing; give a bootstrap token, or set `identity`")?;
    let Some(bytes) = secrets.get(secret) else {
        return Ok(String::new());
    };
    BootstrapToken::from_bytes(bytes).map(|token| token.expose())
}
