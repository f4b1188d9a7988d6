//! The `cluster` section: which cluster the node belongs to, and how it gets in.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{Cidr, DnsName, HttpUrl, OneOrMany, Secret, Sha256, one_per_family};
use super::{Findings, at};

/// By convention the cluster's DNS Service has the tenth address of the range.
const DNS_OFFSET: u8 = 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Cluster {
    pub name: Option<DnsName>,
    /// The API server's URL.
    pub endpoint: Option<HttpUrl>,
    pub ca: Authority,
    /// A bootstrap token, which kubelet exchanges for its own certificate.
    pub token: Option<Secret>,
    /// The Service ranges, one per address family. 10.96.0.0/12 by default.
    pub service_cidrs: Vec<Cidr>,
    /// The ranges that all nodes' pods are in, one per address family.
    pub pod_cidrs: Vec<Cidr>,
    /// `cluster.local` by default.
    pub domain: Option<DnsName>,
    /// The name servers that pods use. By default the tenth address of the first Service range.
    pub dns: Vec<IpAddr>,
}

/// The cluster's CA. Give one of the two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Authority {
    /// PEM text, or that in base64 as in a kubeconfig.
    pub certificate: Option<Secret>,
    /// The hash of its public key, as kubeadm prints it. The CA is fetched and checked against it.
    pub sha256: OneOrMany<Sha256>,
}

impl Cluster {
    pub fn service_cidrs(&self) -> Vec<Cidr> {
        match self.service_cidrs.is_empty() {
            true => vec![Cidr::v4([10, 96, 0, 0], 12)],
            false => self.service_cidrs.clone(),
        }
    }

    pub fn domain(&self) -> &str {
        self.domain.as_deref().unwrap_or("cluster.local")
    }

    pub fn dns(&self) -> Vec<IpAddr> {
        match self.dns.is_empty() {
            true => Vec::from_iter(self.service_cidrs()[0].address(DNS_OFFSET)),
            false => self.dns.clone(),
        }
    }

    pub(super) fn check(&self, findings: &mut Findings) {
        if let Some(HttpUrl(url)) = &self.endpoint
            && (url.scheme() != "https" || !url.username().is_empty() || url.query().is_some())
        {
            let message = "expected https://HOST:PORT, with no user or query";
            findings.add(at!["cluster", "endpoint"], message);
        }
        if self.ca.certificate.is_some() && !self.ca.sha256.0.is_empty() {
            let message = "give `certificate` or `sha256`, not both";
            findings.add(at!["cluster", "ca"], message);
        }
        for (key, ranges) in [
            ("serviceCidrs", &self.service_cidrs),
            ("podCidrs", &self.pod_cidrs),
        ] {
            if let Err(message) = one_per_family(ranges.iter().map(|range| range.0.addr())) {
                findings.add(at!["cluster", key], message);
            }
        }
        if self.dns().is_empty() {
            let message = "the first range is too small to hold the DNS Service";
            findings.add(at!["cluster", "serviceCidrs"], message);
        }
    }
}
