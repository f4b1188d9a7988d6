//! The `kubelet` section.

mod choices;
mod fields;
mod flags;
pub(super) mod gates;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use choices::{Choices, lookup};
pub use flags::{REMOVED as REMOVED_FLAGS, holds_map, is_replaced_by_flag};
pub use values::{amount, seconds};

use super::{Findings, at, shape};
use crate::types::{
    AbsolutePath, Flags, Fragment, Line, Name, Secret, Span, VariableName, quoted, text_value,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Kubelet {
    /// A kubelet that is already on the machine, in place of the asset `kubelet`.
    pub binary: Option<AbsolutePath>,
    /// KubeletConfiguration fields, laid over the generated ones.
    pub config: Fragment,
    pub flags: Flags,
    pub credential_providers: Vec<CredentialProvider>,
}

/// A program that kubelet asks for a registry's credentials.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CredentialProvider {
    /// The program's file name.
    pub name: Name,
    /// By default where the asset of the same name is installed.
    pub binary: Option<AbsolutePath>,
    /// Patterns such as `*.dkr.ecr.*.amazonaws.com`.
    pub match_images: Vec<Line>,
    #[serde(default)]
    pub args: Vec<Line>,
    #[serde(default)]
    pub environment: BTreeMap<VariableName, Secret>,
    /// How long an answer is kept, unless it says so itself. 1h by default.
    pub cache_duration: Option<CacheDuration>,
}

/// A [`Span`], or zero for no cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheDuration(pub Duration);

text_value!(CacheDuration, {"type": "string", "examples": ["0s", "10m"]});

impl FromStr for CacheDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<Span>() {
            Ok(span) => Ok(Self(span.0)),
            Err(_) if seconds(text) == Some(0.0) => Ok(Self(Duration::ZERO)),
            Err(_) => Err(format!(
                "{} is not a duration, such as `0s` or `10m`",
                quoted(text)
            )),
        }
    }
}

impl fmt::Display for CacheDuration {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        Span(self.0).fmt(out)
    }
}

/// Why kubelet would refuse one of `matchImages`, or never find an image that it matches.
fn pattern_problem(pattern: &str) -> Option<&'static str> {
    let (host, path) = pattern.split_once('/').unwrap_or((pattern, ""));
    let after_address = host.rsplit(']').next().unwrap_or_default();
    let port = after_address.split_once(':').map(|(_, port)| port);
    if pattern.contains("://") {
        Some("an image's name has no scheme; remove it")
    } else if path.contains('*') {
        Some("`*` works only in the host; a path matches every image that starts with it")
    } else if host.contains(' ') || port.is_some_and(|port| port.parse::<u16>().is_err()) {
        Some("expected HOST, HOST:PORT or HOST/PATH, with `*` only in the host")
    } else {
        None
    }
}

impl Kubelet {
    /// Each value of a flag. kubelet reads `_` in a name as `-`.
    fn flag_values(&self, name: &str) -> Option<Vec<&str>> {
        let (_, values) = (self.flags.iter()).rfind(|(flag, _)| flag.replace('_', "-") == name)?;
        Some(values.0.iter().map(|value| &**value).collect())
    }

    /// The value that counts. It is empty for a flag that is removed.
    pub fn flag(&self, name: &str) -> Option<&str> {
        Some(self.flag_values(name)?.pop().unwrap_or_default())
    }

    /// The items of a flag that holds a list.
    pub fn flag_items(&self, name: &str) -> Option<Vec<&str>> {
        Some(shape::items(self.flag_values(name)?).collect())
    }

    /// The fields that the operator has set, directly or by a flag, in kubelet's types.
    pub fn chosen(&self) -> serde_json::Value {
        Choices::of(self, None, &mut Findings::default()).chosen()
    }

    /// The fields and flags that no release of kubelet is known to have.
    pub fn unknown_settings(&self) -> impl Iterator<Item = String> {
        let has = |known: &[shape::Field], parsed: &[(&str, values::Parser)], name: &str| {
            known.iter().any(|it| it.name == name) || parsed.iter().any(|it| it.0 == name)
        };
        let fields = self.config.keys().cloned();
        let flags = (self.flags.keys()).filter(move |it| !has(&flags::all(), flags::PARSED, it));
        (fields.filter(move |it| !has(fields::FIELDS, fields::PARSED, it)))
            .chain(flags.map(|flag| format!("--{flag}")))
    }

    /// Whether its own settings name the pods' DNS servers.
    pub(super) fn sets_cluster_dns(&self) -> bool {
        let field = self.config.get("clusterDNS");
        field.is_some_and(|it| !it.is_null()) || self.flag("cluster-dns").is_some()
    }

    pub(super) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        (self.credential_providers.iter()).flat_map(|provider| provider.environment.values())
    }

    pub(super) fn check(&self, findings: &mut Findings) {
        for (index, provider) in self.credential_providers.iter().enumerate() {
            let place = at!["kubelet", "credentialProviders", index, "matchImages"];
            if provider.match_images.is_empty() {
                findings.add(place.clone(), "is empty, and kubelet would not start");
            }
            for (position, pattern) in provider.match_images.iter().enumerate() {
                if let Some(problem) = pattern_problem(pattern) {
                    findings.refuse_new([place.clone(), at![position]].concat(), problem);
                }
            }
        }
    }
}
