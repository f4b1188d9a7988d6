//! The `controlPlane` section, which only control-plane nodes have.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::assets::Manifest;
use super::cluster::Cluster;
use super::components::{
    Admission, ApiName, Audit, Component, CoreDns, JoinToken, Oidc, OwnCertificate,
    check_pod_ranges,
};
use super::identities::Identities;
use super::rollout::Rollout;
use super::{Findings, at};
use crate::pki::key_files::Keys;
use crate::types::{
    DnsName, Location, Reference, Secret, Secrets, Source, Span, checked_text, expect, made_of,
};

/// The files that a control-plane node reads from its secrets directory.
pub const SECRET_FILES: [&str; 9] = [
    "ca.crt",
    "ca.key",
    "etcd-ca.crt",
    "etcd-ca.key",
    "front-proxy-ca.crt",
    "front-proxy-ca.key",
    SERVICE_ACCOUNT_KEY,
    SERVICE_ACCOUNT_PUBLIC,
    ENCRYPTION_KEYS,
];
pub const SECRETS_DIR: &str = "/etc/nodeboot/secrets";
/// In the secrets directory of a cluster that holds its nodes' config. It signs that config.
pub const SIGNING_KEY: &str = "signing.key";
pub const SERVICE_ACCOUNT_KEY: &str = "sa.key";
pub const SERVICE_ACCOUNT_PUBLIC: &str = "sa.pub";
pub const ENCRYPTION_KEYS: &str = crate::stored::files::ENCRYPTION_KEYS.path;

checked_text!(
    /// The stable name of a control-plane node and of its etcd member, such as `a`.
    MemberName,
    |text| expect(
        text.len() <= 58 && !text.contains('.') && text.parse::<DnsName>().is_ok(),
        text,
        "a control-plane node's name: use up to 58 lower-case letters, digits and `-`"
    )
);

impl MemberName {
    /// A control-plane node is named after its Node, without the domain.
    pub fn of_node(name: &str) -> Result<Self, String> {
        name.split('.').next().unwrap_or_default().parse()
    }
}

checked_text!(
    /// A group of users that only an operator hands out.
    AdminGroup,
    |text| expect(
        made_of(text, ":._-@", 64) && !text.starts_with("system:"),
        text,
        "a group for administrators: use letters, digits and `:._-@`, and do not start with `system:`"
    )
);

impl Default for AdminGroup {
    fn default() -> Self {
        Self("nodeboot:admins".into())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ControlPlane {
    /// Which of `members` this control-plane node is.
    pub member: Option<MemberName>,
    /// The names of all control-plane nodes, this one included.
    pub members: Vec<MemberName>,
    /// The directory with the cluster's keys, a prefix in a bucket, or `ssm://PREFIX`.
    pub secrets: Source,
    /// The lifetime of the certificates that a control-plane node issues to itself.
    pub certificate_lifetime: Span,
    /// Let ordinary pods run on control-plane nodes.
    pub schedulable: bool,
    /// The group that is bound to the role `cluster-admin`. Another name revokes the last one's rights.
    pub admin_group: AdminGroup,
    /// More names and addresses for the API servers' certificates. A name may start with `*.`.
    pub api_names: Vec<ApiName>,
    pub api_certificates: Vec<OwnCertificate>,
    pub api_server: Component,
    pub controller_manager: Component,
    pub scheduler: Component,
    pub audit: Audit,
    pub admission: Admission,
    pub oidc: Option<Oidc>,
    pub core_dns: CoreDns,
    /// Kubernetes objects to keep applied, such as a CNI's.
    pub manifests: Vec<Manifest>,
    pub tokens: Vec<JoinToken>,
    /// The cloud instances that may join as workers without a token.
    pub identities: Identities,
    pub rollout: Rollout,
}

impl Default for ControlPlane {
    fn default() -> Self {
        Self {
            member: None,
            identities: Identities::default(),
            members: Vec::new(),
            secrets: Source(Location::Path(SECRETS_DIR.into())),
            certificate_lifetime: Span::seconds(365 * 24 * 3600),
            schedulable: false,
            admin_group: AdminGroup::default(),
            api_names: Vec::new(),
            api_certificates: Vec::new(),
            api_server: Component::default(),
            controller_manager: Component::default(),
            scheduler: Component::default(),
            audit: Audit::default(),
            admission: Admission::default(),
            oidc: None,
            core_dns: CoreDns::default(),
            manifests: Vec::new(),
            tokens: Vec::new(),
            rollout: Rollout::default(),
        }
    }
}

impl ControlPlane {
    /// This node's name. It is the first of `members` until `etcd.volume` has chosen one.
    pub fn member(&self) -> &str {
        let member = self.member.as_ref().or(self.members.first());
        member.map_or("", |name| name)
    }

    pub fn members(&self) -> BTreeSet<String> {
        self.members.iter().map(ToString::to_string).collect()
    }

    /// The text of a file in the secrets directory, or `None` if it was not read, as under `validate`.
    pub fn secret(&self, name: &str, secrets: &Secrets) -> Option<String> {
        Some(crate::types::text_lossy(secrets.0.get(&self.file(name))?).into_owned())
    }

    /// All the files of the secrets directory, if they were read.
    pub fn keys(&self, secrets: &Secrets) -> Option<Keys> {
        let file = |name: &str| Some((name.into(), self.secret(name, secrets)?));
        SECRET_FILES
            .into_iter()
            .map(file)
            .collect::<Option<_>>()
            .map(Keys)
    }

    pub fn file(&self, name: &str) -> Reference {
        let location = match &self.secrets.0 {
            Location::Secret(prefix) => Location::Secret(prefix.child(name)),
            Location::Object(prefix) => Location::Object(prefix.child(name)),
            Location::Path(dir) => Location::Path(dir.join(name)),
            other => other.clone(),
        };
        Reference(location, None)
    }

    pub(super) fn references(&self) -> impl Iterator<Item = Reference> {
        SECRET_FILES.into_iter().map(|name| self.file(name))
    }

    pub(super) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        let pairs = (self.api_certificates.iter()).flat_map(|own| [&own.certificate, &own.key]);
        (self.tokens.iter().map(|listed| &listed.token))
            .chain(pairs)
            .chain(self.oidc.iter().flat_map(|oidc| &oidc.ca))
    }

    pub(super) fn check(&self, cluster: &Cluster, findings: &mut Findings) {
        if self.oidc.as_ref().is_some_and(|it| !it.has_https_issuer()) {
            let message = "expected an https:// URL";
            findings.add(at!["controlPlane", "oidc", "issuer"], message);
        }
        if !self.audit.policy.is_empty() && !self.audit.policy.contains_key("rules") {
            let message = "the API server does not start with a policy that has no `rules`";
            findings.add(at!["controlPlane", "audit", "policy"], message);
        }
        let families = |ranges: &[crate::types::Cidr]| {
            Vec::from_iter(ranges.iter().map(|range| range.0.addr().is_ipv4()))
        };
        let services = cluster.service_cidrs();
        if !cluster.pod_cidrs.is_empty() && families(&cluster.pod_cidrs) != families(&services) {
            let message = "must have the address families of `serviceCidrs`, in their order";
            findings.add(at!["cluster", "podCidrs"], message);
        }
        let mut pairs = cluster.pod_cidrs.iter().zip(&services);
        if pairs
            .any(|(pods, services)| pods.0.contains(&services.0) || services.0.contains(&pods.0))
        {
            findings.add(at!["cluster", "podCidrs"], "overlaps `serviceCidrs`");
        }
        check_pod_ranges(cluster, self, findings);
        match &self.secrets.0 {
            Location::Path(_) | Location::Object(_) => {}
            Location::Secret(name) if name.is_parameter_prefix() => {}
            _ => findings.add(
                at!["controlPlane", "secrets"],
                "expected a directory, a bucket's URL or ssm://PREFIX",
            ),
        }
        for (index, listed) in self.tokens.iter().enumerate() {
            if listed.expires.is_none() {
                findings.refuse_new(
                    at!["controlPlane", "tokens", index, "expires"],
                    "missing; whoever has the token can add nodes until then, so write a time \
                     in UTC, as in `expires: 2030-01-01T00:00:00Z`, or `expires: never`",
                );
            }
        }
        if self.members().len() < self.members.len() {
            let message = "names a control-plane node twice";
            findings.add(at!["controlPlane", "members"], message);
        }
        if !self.members().contains(self.member()) {
            findings.add(at!["controlPlane", "member"], "must be one of `members`");
        }
    }
}
