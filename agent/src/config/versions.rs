//! The `versions` section, which `lock` turns into assets.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{HttpUrl, Version, text_value};
use super::{Findings, at};

const OLDEST_KUBERNETES: (u64, u64) = (1, 31);
const OLDEST_CONTAINERD: (u64, u64) = (1, 7);
const OLDEST_ETCD: (u64, u64) = (3, 5);

/// With `kubernetes` given, `lock` has defaults for the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Versions {
    pub kubernetes: Option<Wanted>,
    pub containerd: Option<Wanted>,
    pub runc: Option<Wanted>,
    pub cni: Option<Wanted>,
    pub crictl: Option<Wanted>,
    pub etcd: Option<Wanted>,
    /// Servers with upstream's paths, to use in upstream's place.
    pub mirrors: Vec<HttpUrl>,
}

/// A program that `lock` can find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Kubelet,
    Containerd,
    Runc,
    Cni,
    Crictl,
    Etcd,
}

impl Program {
    pub const ALL: [Self; 6] = [
        Self::Kubelet,
        Self::Containerd,
        Self::Runc,
        Self::Cni,
        Self::Crictl,
        Self::Etcd,
    ];

    /// The name of the asset that supplies it.
    pub fn asset(self) -> &'static str {
        match self {
            Self::Kubelet => "kubelet",
            Self::Containerd => "containerd",
            Self::Runc => "runc",
            Self::Cni => "cni",
            Self::Crictl => "crictl",
            Self::Etcd => "etcd",
        }
    }

    /// Its key in `versions`.
    pub fn key(self) -> &'static str {
        match self {
            Self::Kubelet => "kubernetes",
            other => other.asset(),
        }
    }

    /// Why nodeboot cannot run this version, if it cannot.
    pub fn unsupported(self, version: &Version) -> Option<String> {
        let (major, minor) = match self {
            Self::Kubelet => OLDEST_KUBERNETES,
            Self::Containerd => OLDEST_CONTAINERD,
            Self::Etcd => OLDEST_ETCD,
            _ => return None,
        };
        (version.series() < (major, minor))
            .then(|| format!("nodeboot needs {} {major}.{minor} or later", self.key()))
    }
}

impl Versions {
    pub fn wanted(&self, program: Program) -> Option<&Wanted> {
        match program {
            Program::Kubelet => &self.kubernetes,
            Program::Containerd => &self.containerd,
            Program::Runc => &self.runc,
            Program::Cni => &self.cni,
            Program::Crictl => &self.crictl,
            Program::Etcd => &self.etcd,
        }
        .as_ref()
    }

    pub fn version(&self, program: Program) -> Option<&Version> {
        match self.wanted(program)? {
            Wanted::Version(version) => Some(version),
            Wanted::None => None,
        }
    }

    pub(super) fn check(&self, findings: &mut Findings) {
        for program in Program::ALL {
            if let Some(reason) = self.version(program).and_then(|v| program.unsupported(v)) {
                findings.add(at!["versions", program.key()], reason);
            }
        }
    }
}

/// A version, or `none` to do without the program.
#[derive(Clone, Debug, PartialEq)]
pub enum Wanted {
    Version(Version),
    None,
}

text_value!(Wanted, {"type": "string", "examples": ["1.34.3", "none"]});

impl FromStr for Wanted {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "none" => Ok(Self::None),
            _ => text.parse().map(Self::Version),
        }
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Version(version) => version.fmt(out),
            Self::None => out.write_str("none"),
        }
    }
}
