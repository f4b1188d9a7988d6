//! Resources: plain values that say what the node should have.

pub mod hosts;
mod id;

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use id::{Kind, ResourceId};

use super::impact::Impact;
use crate::config::assets::{Download, Extract, ImageName, PackageName};
use crate::config::certificate_files::CertificateFiles;
use crate::config::discovery::Discovery;
use crate::config::files::Account;
use crate::config::kernel::{SysctlKey, SysctlValue};
use crate::pki::{Authority, LeafSpec};
use crate::sensitive;
use crate::types::{AbsolutePath, HttpUrl, Known, Mode, Name, Sha256, UnitName};

#[derive(Debug)]
pub struct Resource {
    pub id: ResourceId,
    pub spec: Spec,
    /// What must be in place first, besides the directories and links above its path.
    pub after: Vec<ResourceId>,
    pub retention: Retention,
    pub tolerance: Tolerance,
    /// What a change to it disrupts. The builder sets it once all resources are there.
    pub impact: Option<Impact>,
}

impl Resource {
    /// The content, if this is a file.
    pub fn bytes(&self) -> Option<&[u8]> {
        match &self.spec {
            Spec::Entry(entry) => entry.content.bytes(),
            _ => None,
        }
    }
}

/// What another program may do to a resource's files without that being drift.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tolerance {
    None,
    /// Save the file again with the same settings.
    ReformattedToml,
    /// Put its own files in the place of an asset's.
    ReplacedFiles,
}

/// What happens to a resource once the config no longer has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Retention {
    #[default]
    Pruned,
    /// Dropping it needs `--prune`.
    Vital(Component),
    /// It stays for as long as the `Vital` resources of that component do.
    PartOf(Component),
    Kept,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Component {
    Kubelet,
    Containerd,
    Etcd,
}

impl Component {
    pub const ALL: [Self; 3] = [Self::Kubelet, Self::Containerd, Self::Etcd];

    pub fn name(self) -> &'static str {
        match self {
            Self::Kubelet => "kubelet",
            Self::Containerd => "containerd",
            Self::Etcd => "etcd",
        }
    }

    pub fn unit(self) -> UnitName {
        UnitName::known(&format!("{}.service", self.name()))
    }
}

#[derive(Debug)]
pub enum Spec {
    Entry(Entry),
    Asset(Asset),
    Package(Package),
    Module(Module),
    Sysctl(Sysctl),
    SwapOff,
    /// The file at this path has the flag that `chattr +i` sets.
    Immutable(AbsolutePath),
    Unit(Unit),
    Image(Image),
    PinnedCa(PinnedCa),
    Certificate(Certificate),
    /// The lines of nodeboot's block in `/etc/hosts`.
    HostsBlock(Vec<(IpAddr, String)>),
    /// Changes nothing. It orders two groups of resources in the dependency graph.
    Barrier(&'static str),
}

/// A file, a directory or a symlink.
#[derive(Debug)]
pub struct Entry {
    pub path: AbsolutePath,
    pub content: Content,
    pub mode: Mode,
    pub mode_rule: ModeRule,
    pub owner: Option<Account>,
    pub group: Option<Account>,
}

/// What a mode means for a path that exists already.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ModeRule {
    Exactly,
    /// Nobody asked for the mode, so it gives the group and others nothing that they lack.
    AtMost,
}

impl ModeRule {
    pub fn of(asked: Option<Mode>) -> Self {
        asked.map_or(Self::AtMost, |_| Self::Exactly)
    }

    pub fn applied(self, mode: Mode, existing: Mode) -> Mode {
        match self {
            Self::Exactly => mode,
            // A script that is taken for a secret must still run.
            Self::AtMost if mode == Mode::PRIVATE => {
                Mode::from_bits(mode.bits() | (existing.bits() & 0o100))
            }
            Self::AtMost => Mode::from_bits(mode.bits() & (existing.bits() | 0o700)),
        }
    }
}

pub enum Content {
    Public(Vec<u8>),
    /// Never shown.
    Sensitive(Vec<u8>),
    /// A file that starts empty, and that another program then writes to.
    Log,
    Directory,
    Symlink(String),
}

impl Content {
    pub fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Public(bytes) | Self::Sensitive(bytes) => Some(bytes),
            Self::Log | Self::Directory | Self::Symlink(_) => None,
        }
    }

    /// Differs whenever the content does.
    pub fn fingerprint(&self) -> String {
        match self {
            Self::Public(bytes) | Self::Sensitive(bytes) => Sha256::of(bytes).to_string(),
            Self::Symlink(target) => format!("link {target}"),
            Self::Log => "log".into(),
            // Fingerprints are stored, so this one keeps its spelling.
            Self::Directory => "folder".into(),
        }
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Content")
    }
}

impl Entry {
    /// Content that holds a secret is sensitive, whoever wrote it.
    pub fn new(path: AbsolutePath, content: Content) -> Self {
        let content = match content {
            Content::Public(bytes) if sensitive::in_bytes(&bytes).is_some() => {
                Content::Sensitive(bytes)
            }
            other => other,
        };
        let mode = match content {
            Content::Public(_) => Mode::PUBLIC,
            Content::Sensitive(_) | Content::Log => Mode::PRIVATE,
            Content::Directory | Content::Symlink(_) => Mode::EXECUTABLE,
        };
        Self {
            path,
            content,
            mode,
            mode_rule: ModeRule::Exactly,
            owner: None,
            group: None,
        }
    }

    pub fn with_mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// A world-readable file at one of nodeboot's own paths.
    pub fn file(path: impl Into<String>, content: impl Into<Vec<u8>>) -> Self {
        Self::new(AbsolutePath::known(path), Content::Public(content.into()))
    }

    /// A file that only root reads and no diff shows.
    pub fn secret(path: impl Into<String>, content: impl Into<Vec<u8>>) -> Self {
        let content = Content::Sensitive(content.into());
        Self::new(AbsolutePath::known(path), content)
    }

    pub fn file_or_secret(is_secret: bool, path: impl Into<String>, text: String) -> Self {
        match is_secret {
            true => Self::secret(path, text),
            false => Self::file(path, text),
        }
    }

    pub fn dir(path: impl Into<String>) -> Self {
        Self::new(AbsolutePath::known(path), Content::Directory)
    }
}

#[derive(Debug)]
pub struct Asset {
    pub name: Name,
    pub download: Download,
    pub placement: Placement,
    /// For the mode of a single file.
    pub mode_rule: ModeRule,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Placement {
    File(AbsolutePath, Mode),
    Archive(Extract),
}

impl Placement {
    pub fn path(&self) -> &AbsolutePath {
        match self {
            Self::File(path, _) => path,
            Self::Archive(extract) => &extract.to,
        }
    }
}

#[derive(Debug)]
pub struct Package {
    pub name: PackageName,
    /// A package file, in place of the repositories.
    pub file: Option<Download>,
}

/// What happens if the resource cannot be applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// A failure.
    Required,
    /// A warning.
    Optional,
}

#[derive(Debug)]
pub struct Module {
    pub name: Name,
    pub need: Need,
}

/// Which of the kernel's values satisfy a sysctl.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    Exactly,
    /// A limit that somebody has raised further is left alone.
    AtLeast,
}

#[derive(Debug)]
pub struct Sysctl {
    pub key: SysctlKey,
    pub value: SysctlValue,
    pub bound: Bound,
    pub need: Need,
    /// The file that sets it at boot.
    pub file: AbsolutePath,
}

/// A unit's state. Its files are resources of their own, among its `inputs`.
#[derive(Debug)]
pub struct Unit {
    pub name: UnitName,
    /// `None` leaves it as it is.
    pub enabled: Option<bool>,
    pub running: Option<bool>,
    /// A change to one of these restarts it. None is touched until all downloads among them are verified.
    pub inputs: Vec<ResourceId>,
    /// Must succeed before the inputs of the running unit are touched.
    pub check: Option<Check>,
    /// An optional unit that fails is tried again at the next boot or change.
    pub need: Need,
    pub readiness: Readiness,
    /// For kubelet: the node name for which nodeboot gets the first client certificate.
    pub tls_bootstrap: Option<String>,
}

/// When a service counts as started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness {
    /// When it says so, or if its `Type=` has no way to, when it has lasted a moment.
    ByType,
    /// As soon as systemd has started it, since `ExecStartPre=` does what others wait for.
    AfterStartPre,
}

impl Unit {
    /// Enabled and running.
    pub fn started(name: UnitName, inputs: Vec<ResourceId>) -> Self {
        Self {
            name,
            enabled: Some(true),
            running: Some(true),
            inputs,
            check: None,
            need: Need::Required,
            readiness: Readiness::ByType,
            tls_bootstrap: None,
        }
    }

    /// Enabled for the next boot, and not started now.
    pub fn enabled(name: UnitName) -> Self {
        let mut unit = Self::started(name, Vec::new());
        unit.running = None;
        unit
    }

    /// Neither enabled nor started. If it runs, a change to one of `inputs` restarts it.
    pub fn restarted_by(name: UnitName, inputs: Vec<ResourceId>) -> Self {
        let mut unit = Self::started(name, inputs);
        (unit.enabled, unit.running) = (None, None);
        unit
    }
}

/// Has a unit's program check its new flags and config, beside the one that is running.
#[derive(Debug)]
pub struct Check {
    /// As the unit runs it.
    pub command: Command,
    /// Further arguments, which keep it from starting.
    pub arguments: Vec<String>,
    /// The file whose new content the program gets as its standard input.
    pub input: Option<ResourceId>,
    /// An error that counts as success, for a program that cannot stop in another way.
    pub expected_error: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct Command {
    pub program: AbsolutePath,
    pub arguments: Vec<String>,
}

#[derive(Debug)]
pub struct Image {
    pub name: ImageName,
    /// `None` pulls it from its registry.
    pub archive: Option<Download>,
    /// `name` is ours for the whole archive, since the names inside it are not known.
    pub is_alias: bool,
    pub pinned: bool,
    pub store: ImageStore,
}

/// How to reach one containerd's images.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageStore {
    pub ctr: AbsolutePath,
    pub socket: AbsolutePath,
    pub snapshotter: String,
    /// Where containerd keeps them.
    #[serde(default = "ImageStore::usual_root")]
    pub root: AbsolutePath,
}

impl ImageStore {
    /// Where CRI keeps its images.
    pub const NAMESPACE: &str = "k8s.io";

    pub fn usual_root() -> AbsolutePath {
        AbsolutePath::known("/var/lib/containerd")
    }
}

/// The cluster's CA, fetched from the cluster and trusted by the hash of its key.
#[derive(Debug)]
pub struct PinnedCa {
    pub path: AbsolutePath,
    pub pins: Vec<Sha256>,
    pub source: CaSource,
}

#[derive(Debug)]
pub enum CaSource {
    ApiServer(HttpUrl),
    /// Whichever the seeds lead to.
    Daemons(Box<Discovery>),
}

/// A key and its certificate, issued on the node.
#[derive(Debug)]
pub struct Certificate {
    pub files: CertificateFiles,
    pub leaf: LeafSpec,
    pub authority: Arc<Authority>,
}

impl Spec {
    pub fn id(&self) -> ResourceId {
        let (kind, name) = match self {
            Self::Entry(entry) => (Kind::File, entry.path.as_str()),
            Self::Asset(asset) => (Kind::Asset, &*asset.name),
            Self::Package(package) => (Kind::Package, package.name.name()),
            Self::Module(module) => (Kind::Module, &*module.name),
            Self::Sysctl(sysctl) => (Kind::Sysctl, &*sysctl.key),
            Self::Immutable(path) => (Kind::Immutable, path.as_str()),
            Self::SwapOff => (Kind::Swap, "off"),
            Self::Unit(unit) => (Kind::Unit, &*unit.name),
            Self::Image(image) => (Kind::Image, &*image.name),
            Self::PinnedCa(ca) => (Kind::Certificate, ca.path.as_str()),
            Self::Certificate(certificate) => (Kind::Certificate, certificate.files.path.as_str()),
            Self::HostsBlock(_) => (Kind::Hosts, "/etc/hosts"),
            Self::Barrier(name) => (Kind::Barrier, *name),
        };
        ResourceId::new(kind, name)
    }

    /// The paths that this resource alone may fill. An archive shares its directory.
    pub fn paths(&self) -> Vec<&AbsolutePath> {
        match self {
            Self::Entry(Entry { path, .. })
            | Self::PinnedCa(PinnedCa { path, .. })
            | Self::Asset(Asset {
                placement: Placement::File(path, _),
                ..
            }) => vec![path],
            Self::Certificate(certificate) => certificate.files.paths(),
            _ => Vec::new(),
        }
    }

    /// Where in the tree it writes.
    pub fn location(&self) -> Option<&AbsolutePath> {
        match self {
            Self::Asset(asset) => Some(asset.placement.path()),
            other => other.paths().first().copied(),
        }
    }

    /// Whether other paths can lie below its own.
    pub fn can_hold_paths(&self) -> bool {
        matches!(self, Self::Entry(entry) if matches!(entry.content, Content::Directory | Content::Symlink(_)))
    }
}

macro_rules! into_spec {
    ($($type:ident)*) => {$(
        impl From<$type> for Spec {
            fn from(spec: $type) -> Self {
                Self::$type(spec)
            }
        }
    )*};
}
into_spec!(Entry Asset Package Module Sysctl Unit Image PinnedCa Certificate);
