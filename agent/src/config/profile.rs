//! What a node needs that no section of a `NodeConfig` can express.
//!
//! An operator's config gets the default profile, and a front end fills in its own. A profile may
//! hold keys, so it has no schema and is never saved.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::assets::{Download, ImageName};
use super::certificate_files::CertificateFiles;
use super::kernel::{SysctlKey, SysctlValue};
use super::pod::Pod;
use crate::pki::{Issued, LeafSpec};
use crate::types::{AbsolutePath, Name, UnitName};

#[derive(Clone, Default, PartialEq)]
pub struct Profile {
    pub settings: Settings,
    pub layout: Layout,
    pub runtime: Runtime,
    pub containerd_flags: Vec<String>,
    /// Where containerd listens, whatever its config says.
    pub containerd_socket: Option<AbsolutePath>,
    /// Archives of images whose names are not known.
    pub image_archives: Vec<Download>,
    /// Images to pull ahead, by tag.
    pub pulled_images: Vec<ImageName>,
    /// The credential providers' variables hold no secret, so everybody may read their config.
    pub has_public_provider_variables: bool,
    /// A kernel that lacks one of these leads only to a warning.
    pub optional_modules: Vec<Name>,
    pub optional_sysctls: BTreeMap<SysctlKey, SysctlValue>,
    pub hosts: Vec<(IpAddr, String)>,
    /// Package repositories' keys.
    pub keyrings: Vec<(AbsolutePath, Vec<u8>)>,
    /// Certificates that a server has signed. One that a run has yet to ask for is empty.
    pub granted_certificates: Vec<(CertificateFiles, Issued)>,
    pub own_certificates: Vec<OwnCertificate>,
    pub static_pods: Vec<Pod>,
    /// Files that pods append to, which must exist first.
    pub logs: Vec<AbsolutePath>,
    /// Pairs of units: the second is not started before the first is up.
    pub unit_order: Vec<(UnitName, UnitName)>,
    /// Units whose failure is only a warning.
    pub optional_units: Vec<UnitName>,
    /// Text in public files that no log or diff may show.
    pub secrets: Vec<String>,
}

/// What becomes of the settings for kubelet and containerd.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Settings {
    #[default]
    Checked,
    /// Another tool's nodes run with them already. containerd's own defaults stand, apart from
    /// systemd's cgroups.
    AsGiven,
}

/// Where generated files go.
#[derive(Clone, PartialEq)]
pub struct Layout {
    pub kubelet_config: &'static str,
    /// Without one, the flags are in the unit.
    pub kubelet_flags: Option<FlagsFile>,
    pub credential_providers: &'static str,
    pub containerd_flags: Option<FlagsFile>,
    /// The one of the config's `files` that sets every sysctl at boot. Otherwise each gets a file.
    pub sysctls: Option<&'static str>,
}

impl Layout {
    pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            kubelet_config: Self::KUBELET_CONFIG,
            kubelet_flags: None,
            credential_providers: "/etc/kubernetes/credential-providers.yaml",
            containerd_flags: None,
            sysctls: None,
        }
    }
}

/// An environment file with a service's flags in one variable.
#[derive(Clone, Copy, PartialEq)]
pub struct FlagsFile {
    pub path: &'static str,
    pub variable: &'static str,
}

/// Who sets containerd up.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Runtime {
    #[default]
    Managed,
    /// The machine's image brings containerd, configured and running.
    Preinstalled,
}

/// A certificate that the node signs itself.
#[derive(Clone, PartialEq)]
pub struct OwnCertificate {
    pub files: CertificateFiles,
    pub leaf: LeafSpec,
    pub authority: Issued,
}
