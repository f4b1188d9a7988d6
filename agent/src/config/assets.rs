//! The sections that download something: `assets`, `images`, `packages` and `downloads`.

mod reference;

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use reference::{ImageName, check_reference, is_host, reads_as_host};

use super::{Findings, NodeConfig, Step, at};
use crate::types::{
    AbsolutePath, Arch, Digest, Location, Mode, Name, PerArch, Secret, Sha256, Sha512, ShortOrLong,
    Source, Span, Version, checked_text, expect, made_of, quoted, text_value,
};

/// Declares a list item that has the keys of a download, after its `name`.
macro_rules! downloaded {
    ($(#[$doc:meta])* $type:ident { $(#[$name_doc:meta])* name: $name:ty, $($fields:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        pub struct $type {
            $(#[$name_doc])*
            pub name: $name,
            /// Mirrors, in the order to try them.
            pub urls: PerArch<Vec<Source>>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub sha256: Option<PerArch<Sha256>>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub sha512: Option<PerArch<Sha512>>,
            /// The download's size in bytes. A mirror that sends more is cut off.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub size: Option<PerArch<Size>>,
            $($fields)*
        }

        impl $type {
            /// What to fetch on `arch`, or why there is nothing.
            pub fn download(&self, arch: Arch) -> Result<Download, String> {
                let sha256 = self.sha256.as_ref().and_then(|hash| hash.get(arch));
                let sha512 = self.sha512.as_ref().and_then(|hash| hash.get(arch));
                let size = self.size.as_ref().and_then(|size| size.get(arch));
                Download::new(arch, self.urls.get(arch), sha256, sha512, size)
            }
        }
    };
}

downloaded! {
    /// A file or a tar archive. Give `install` or `extract`.
    Asset {
        name: Name,
        /// The release that the hashes belong to, as `lock` records it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub version: Option<Version>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub install: Option<Install>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub extract: Option<Extract>,
    }
}

impl Asset {
    /// Whether it comes from a file on the node, on any architecture.
    pub fn is_local(&self) -> bool {
        let PerArch::Short(urls) = &self.urls else {
            return false;
        };
        urls.iter().all(|url| url.0.is_local())
    }
}

/// An image for containerd: from an OCI or Docker archive, or else pulled by the digest in its name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Image {
    /// The image's full reference, as the archive names it.
    pub name: ImageName,
    /// The archive's mirrors, in the order to try them.
    pub urls: Option<PerArch<Vec<Source>>>,
    pub sha256: Option<PerArch<Sha256>>,
    pub sha512: Option<PerArch<Sha512>>,
    pub size: Option<PerArch<Size>>,
    /// Keep it from kubelet's garbage collection. The pause image always is.
    #[serde(default)]
    pub pinned: bool,
}

impl Image {
    /// What to fetch on `arch`. `None` for an image that is pulled.
    pub fn archive(&self, arch: Arch) -> Result<Option<Download>, String> {
        if self.urls.is_none() && self.sha256.is_none() && self.sha512.is_none() {
            return Ok(None);
        }
        let urls = self.urls.as_ref().and_then(|urls| urls.get(arch));
        let sha256 = self.sha256.as_ref().and_then(|hash| hash.get(arch));
        let sha512 = self.sha512.as_ref().and_then(|hash| hash.get(arch));
        let size = self.size.as_ref().and_then(|size| size.get(arch));
        Download::new(arch, urls, sha256, sha512, size).map(Some)
    }

    /// The name that containerd has it under.
    pub fn stored_name(&self) -> ImageName {
        let pulled = self.name.by_digest().filter(|_| self.urls.is_none());
        pulled.unwrap_or_else(|| self.name.normalized())
    }
}

downloaded! {
    /// A `.deb` or `.rpm` file.
    PackageFile {
        /// The package's name, as the file itself has it.
        name: Name,
    }
}

downloaded! {
    /// A file of Kubernetes objects.
    Manifest {
        name: Name,
    }
}

const PACKAGE_FORMS: &str = "a package's name, or `name=version`; only the version may hold `*`, \
                             and `name:architecture`, `name/release` and `>=` are not supported";

pub type Package = ShortOrLong<PackageName, PackageFile>;

checked_text!(
    /// A package's name, or `name=version`. The version may be a pattern with `*` and `?`.
    PackageName,
    |text| {
        let (name, version) = text.split_once('=').unwrap_or((text, "0"));
        // To apt, a trailing dash asks for removal.
        let valid = name.parse::<Name>().is_ok() && made_of(version, ".+-~^:_*?", 128) && !version.contains("**");
        expect(valid && !text.ends_with('-'), text, PACKAGE_FORMS)
    }
);

impl PackageName {
    pub fn name(&self) -> &str {
        self.split_once('=').map_or(self, |(name, _)| name)
    }

    pub fn version(&self) -> Option<&str> {
        Some(self.split_once('=')?.1)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Install {
    pub path: AbsolutePath,
    /// "0644" by default.
    pub mode: Option<Mode>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Extract {
    pub to: AbsolutePath,
    /// Leading directories to drop from every entry, as tar does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub strip_components: u8,
    /// Only these entries, or the entries in these directories. Shell patterns are allowed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub include: Vec<Pattern>,
    /// Use the archive's numeric owners, which are often a build machine's, instead of root.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keep_owners: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Downloads {
    /// PEM certificates to trust besides the system's.
    pub ca_certificates: Vec<Secret>,
    /// How long a mirror may send nothing before the next one is tried. 10s by default. When no
    /// untried mirror is left, the timeout is three times as long.
    pub idle_timeout: Option<Span>,
}

impl Downloads {
    pub(super) fn check(&self, findings: &mut Findings) {
        for (index, pem) in self.ca_certificates.iter().enumerate() {
            if let Some(Err(cause)) = pem.inline().map(crate::pki::certificates) {
                findings.add(at!["downloads", "caCertificates", index], cause.to_string());
            }
        }
    }
}

/// What one machine fetches.
#[derive(Clone, Debug, PartialEq)]
pub struct Download {
    pub mirrors: Vec<Location>,
    pub digest: Digest,
    pub size: Option<u64>,
}

impl Download {
    fn new(
        arch: Arch,
        urls: Option<&Vec<Source>>,
        sha256: Option<&Sha256>,
        sha512: Option<&Sha512>,
        size: Option<&Size>,
    ) -> Result<Self, String> {
        let digest = match (sha256, sha512) {
            (Some(hash), None) => Digest::Sha256(*hash),
            (None, Some(hash)) => Digest::Sha512(*hash),
            (Some(_), Some(_)) => return Err("give `sha256` or `sha512`, not both".into()),
            (None, None) => {
                return Err(format!(
                    "has no `sha256` or `sha512` for {arch}, and nothing is installed unverified"
                ));
            }
        };
        let urls = urls.filter(|urls| !urls.is_empty());
        let urls = urls.ok_or_else(|| format!("has no `urls` for {arch}"))?;
        Ok(Self {
            mirrors: urls.iter().map(|url| url.0.clone()).collect(),
            digest,
            size: size.map(|size| size.0),
        })
    }
}

pub(super) fn check(config: &NodeConfig, findings: &mut Findings) {
    reference::check(config, findings);
    // A config may serve one architecture only; the model knows which one is wanted.
    let mut usable = |path: Vec<Step>, download: &dyn Fn(Arch) -> Result<(), String>| {
        if let (Err(cause), Err(_)) = (download(Arch::Amd64), download(Arch::Arm64)) {
            findings.add(path, cause);
        }
    };
    for (index, asset) in config.assets.iter().enumerate() {
        usable(at!["assets", index], &|arch| asset.download(arch).map(drop));
    }
    for (index, image) in config.images.iter().enumerate() {
        usable(at!["images", index], &|arch| {
            let unverified =
                "needs `urls` and a hash, or `@sha256:...` in its name to be pulled by";
            match image.archive(arch)? {
                None if image.name.by_digest().is_none() => Err(unverified.into()),
                _ => Ok(()),
            }
        });
    }
    let manifests = config.control_plane.iter().flat_map(|it| &it.manifests);
    for (index, manifest) in manifests.enumerate() {
        usable(at!["controlPlane", "manifests", index], &|arch| {
            manifest.download(arch).map(drop)
        });
    }
    for (index, package) in config.packages.iter().enumerate() {
        if let Package::Long(file) = package {
            usable(at!["packages", index], &|arch| {
                file.download(arch).map(drop)
            });
        }
    }
    for (index, asset) in config.assets.iter().enumerate() {
        if asset.install.is_some() == asset.extract.is_some() {
            let message = "give either `install` (one file) or `extract` (a tar archive)";
            findings.add(at!["assets", index], message);
        }
    }
}

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Size(pub u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let bytes = String::deserialize(input)?.parse().map(Self);
        bytes.map_err(|_| serde::de::Error::custom("expected a whole number of bytes"))
    }
}

/// A shell pattern for archive entries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern(pub glob::Pattern);

text_value!(Pattern, {"type": "string"});

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        glob::Pattern::new(text.trim_start_matches("./").trim_matches('/'))
            .map(Self)
            .map_err(|cause| format!("{} is not a pattern: {}", quoted(text), cause.msg))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}
