//! What a cluster remembers of its earlier keys. It holds no secret.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{authority, pin};

/// Each one makes the servers' chains longer, and the history must fit into an SSM parameter.
const MOST_CROSS_CERTIFICATES: usize = 3;

/// A key that can be rotated.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum KeyName {
    Cluster,
    Etcd,
    FrontProxy,
    ServiceAccount,
    /// It has a command of its own.
    #[value(skip)]
    Encryption,
}

impl KeyName {
    pub const AUTHORITIES: [Self; 3] = [Self::Cluster, Self::Etcd, Self::FrontProxy];
    pub const SIGNING: [Self; 4] = [
        Self::Cluster,
        Self::Etcd,
        Self::FrontProxy,
        Self::ServiceAccount,
    ];

    /// As on the command line.
    pub fn argument(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }

    /// How its files' names begin. etcd's record of its keys has these names too.
    pub fn stem(self) -> &'static str {
        match self {
            Self::Cluster => "ca",
            Self::Etcd => "etcd-ca",
            Self::FrontProxy => "front-proxy-ca",
            Self::ServiceAccount => "sa",
            Self::Encryption => "encryption-keys",
        }
    }
}

impl std::fmt::Display for KeyName {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::Cluster => "the cluster's CA",
            Self::Etcd => "etcd's CA",
            Self::FrontProxy => "the front proxy's CA",
            Self::ServiceAccount => "the service-account key",
            Self::Encryption => "the key that encrypts Secrets",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KeyHistory {
    /// Rises with every phase of every rotation.
    pub step: u64,
    /// Whether what the outgoing keys have signed is to be replaced, although they are still trusted.
    pub is_reissuing: bool,
    /// Every key that a rotation has brought or replaced, oldest first: a CA's pin, or the
    /// service-account key's public half as PEM.
    pub keys: BTreeMap<KeyName, Vec<String>>,
    /// Oldest first.
    pub cross_certificates: Vec<CrossCertificate>,
}

/// A cluster's CA, certified for servers by the one that it replaced. Kubernetes's clients read
/// their CA only once, and with this they go on accepting the API servers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CrossCertificate {
    /// The earlier CA. Both are PEM.
    pub issuer: String,
    pub certificate: String,
}

impl KeyHistory {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn of(&self, name: KeyName) -> &[String] {
        self.keys.get(&name).map_or(&[], Vec::as_slice)
    }

    pub(super) fn add(&mut self, name: KeyName, id: String) {
        if !self.of(name).contains(&id) {
            self.keys.entry(name).or_default().push(id);
        }
    }

    pub(super) fn add_cross_certificate(&mut self, cross: CrossCertificate) {
        self.cross_certificates.push(cross);
        if self.cross_certificates.len() > MOST_CROSS_CERTIFICATES {
            self.cross_certificates.remove(0);
        }
    }

    /// The pin of the first CA of this name that the cluster had. `bundle` has the current one.
    pub fn first_pin(&self, name: KeyName, bundle: &str) -> anyhow::Result<String> {
        (self.of(name).first().cloned()).map_or_else(|| pin::of_pem(bundle), Ok)
    }

    /// The pins of all that have been the cluster's CA, and of those in `bundle`.
    pub fn cluster_pins(&self, bundle: &str) -> BTreeSet<String> {
        let mut pins = pin::all(bundle);
        pins.extend(self.of(KeyName::Cluster).iter().cloned());
        pins
    }

    /// The earlier CAs from which a cross-certificate leads on, as PEM.
    pub fn cross_signers(&self) -> String {
        (self.cross_certificates.iter())
            .map(|cross| cross.issuer.as_str())
            .collect()
    }

    /// What a server presents after its certificate, so that the earlier CAs vouch for it too.
    pub fn server_chain(&self) -> String {
        let all = self.cross_certificates.iter().rev();
        let oldest = self.cross_certificates.first().map(|it| it.issuer.as_str());
        // A client may know only the parent of an operator's own CA.
        let intermediate = oldest.filter(|pem| !authority::is_self_issued(pem));
        all.map(|cross| cross.certificate.as_str())
            .chain(intermediate)
            .collect()
    }
}
