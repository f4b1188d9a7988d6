//! The `controlPlane` section, which only members have.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{AbsolutePath, DnsName, Secrets, Source, Span, checked_text, expect};
use super::{Findings, at};
use crate::source::Location;

/// The files that a member reads from its secrets folder.
const SECRET_FILES: [&str; 4] = ["ca.crt", "ca.key", "etcd-ca.crt", "etcd-ca.key"];

checked_text!(
    /// A member's stable name, such as `a`.
    MemberName,
    |text| expect(
        text.len() <= 58 && !text.contains('.') && text.parse::<DnsName>().is_ok(),
        text,
        "a member's name: use up to 58 lower-case letters, digits and `-`"
    )
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ControlPlane {
    /// This machine's name among the members.
    pub member: Option<MemberName>,
    /// The names of all members, this one included.
    pub members: Vec<MemberName>,
    /// The folder with the cluster's keys.
    pub secrets: AbsolutePath,
    /// How long the certificates last that a member issues to itself.
    pub certificate_lifetime: Span,
}

impl Default for ControlPlane {
    fn default() -> Self {
        Self {
            member: None,
            members: Vec::new(),
            secrets: AbsolutePath::known("/etc/nodeboot/secrets"),
            certificate_lifetime: Span::seconds(365 * 24 * 3600),
        }
    }
}

impl ControlPlane {
    /// A config that has passed its checks has one.
    pub fn member(&self) -> &str {
        self.member.as_deref().unwrap_or_default()
    }

    pub fn members(&self) -> BTreeSet<String> {
        self.members.iter().map(ToString::to_string).collect()
    }

    /// The text of a file in the secrets folder, or `None` if it was not read, as under `validate`.
    pub fn secret(&self, name: &str, secrets: &Secrets) -> Option<String> {
        Some(String::from_utf8_lossy(secrets.0.get(&self.file(name))?).into_owned())
    }

    fn file(&self, name: &str) -> Source {
        Source(Location::Path(self.secrets.as_ref().join(name)))
    }

    pub(super) fn references(&self) -> impl Iterator<Item = Source> {
        SECRET_FILES.into_iter().map(|name| self.file(name))
    }

    pub(super) fn check(&self, findings: &mut Findings) {
        if self.members().len() < self.members.len() {
            findings.add(at!["controlPlane", "members"], "names a member twice");
        }
        if !self.members().contains(self.member()) {
            findings.add(at!["controlPlane", "member"], "must be one of `members`");
        }
    }
}
