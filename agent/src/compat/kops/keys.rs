//! The node's certificates. One with an API server signs its own, and others ask kops-controller.

use std::time::Duration;

use super::draft::{Draft, READ_ONLY};
use super::enrolment::{Enrolment, Grant};
use super::{Node, Origin, Question, store};
use crate::config::certificate_files::{CertificateFiles, KeyPlace};
use crate::config::profile::OwnCertificate;
use crate::pki::{self, Authority, LeafSpec, Usage};
use crate::types::AbsolutePath;

pub const CLUSTER_CA: &str = "kubernetes-ca";
pub const CLUSTER_CA_FILE: &str = "/srv/kubernetes/ca.crt";
pub use crate::pki::MASTERS;
const DAY: Duration = Duration::from_secs(24 * 3600);
const LIFETIME: Duration = DAY.saturating_mul(455);
/// A granted certificate with less time left than this is asked for again.
const MARGIN: Duration = DAY.saturating_mul(90);

/// All the certificates of the authority `name` that the cluster trusts now.
pub fn bundle(node: &Node, name: &str) -> String {
    match &node.boot.origin {
        Origin::Server(server) if name == CLUSTER_CA => server.authority.clone(),
        _ => node.config.get("CAs").get(name).required_text(),
    }
}

pub fn client(name: &str, group: Option<&str>) -> LeafSpec {
    LeafSpec {
        organizations: Vec::from_iter(group.map(String::from)),
        ..LeafSpec::new(name, Usage::Client, LIFETIME)
    }
}

/// `hosts` are names and addresses.
pub fn server(name: &str, hosts: &[String]) -> LeafSpec {
    let mut leaf = LeafSpec::new(name, Usage::Server, LIFETIME);
    for host in hosts.iter().map(|host| host.trim()) {
        match host.parse() {
            Ok(address) => leaf.addresses.push(address),
            Err(_) if host.is_empty() => {}
            Err(_) => leaf.dns_names.push(host.into()),
        }
    }
    leaf
}

/// A kubeconfig that holds its key, since some are mounted into a pod alone.
pub fn kubeconfig(node: &Node, path: &str) -> CertificateFiles {
    let server = match node.has_api_server() {
        true => "https://127.0.0.1".into(),
        false => format!("https://{}", node.boot.api_name()),
    };
    let authority = bundle(node, CLUSTER_CA);
    CertificateFiles {
        path: AbsolutePath::known(path),
        mode: READ_ONLY,
        owner: None,
        group: None,
        key: KeyPlace::Kubeconfig { server, authority },
    }
}

/// Has the node sign a certificate with the authority `signer`.
pub fn issue(
    node: &Node,
    signer: &str,
    leaf: LeafSpec,
    files: CertificateFiles,
    draft: &mut Draft,
) {
    let Some(authority) = store::keypair(node, signer) else {
        return;
    };
    if let Err(cause) = Authority::load(&authority.certificate, &authority.key) {
        let setting = node.config.get("KeypairIDs").get(signer);
        return setting.refuse(&format!("{cause:#}"));
    }
    draft.profile.own_certificates.push(OwnCertificate {
        files,
        leaf,
        authority,
    });
}

/// Gets a certificate that every role has. `name` is kops-controller's for it.
pub fn obtain(
    node: &Node,
    (signer, name): (&str, &'static str),
    leaf: LeafSpec,
    files: CertificateFiles,
    draft: &mut Draft,
) {
    if node.has_api_server() {
        return issue(node, signer, leaf, files, draft);
    }
    // The common name is checked too, since the disk may be a copy of another node's.
    let trusted = bundle(node, signer);
    let text = |path: &AbsolutePath| node.inputs.text(Question::File(path.to_string()));
    let texts = files.paths().into_iter().map(text);
    let held = files.recover(texts.map(Option::unwrap_or_default).collect());
    let both = format!("{}\n{}", held.certificate, held.key);
    let issued = pki::is_usable(&both, &leaf.common_name, &trusted, node.inputs.now + MARGIN)
        .then_some(held);
    let id = node.config.get("KeypairIDs").get(signer).required_text();
    let enrolment = enrolment(node, draft);
    enrolment.keypair_ids.insert(signer.into(), id);
    enrolment.grants.push(Grant {
        name,
        files,
        issued,
    });
}

pub fn enrolment<'a>(node: &Node, draft: &'a mut Draft) -> &'a mut Enrolment {
    let controller = || node.boot.certifier(bundle(node, CLUSTER_CA));
    (draft.pending.enrolment).get_or_insert_with(|| Enrolment::new(controller()))
}
