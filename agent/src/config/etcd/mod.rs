//! The `etcd` section of a control-plane node.

pub mod settings;
pub mod variables;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::components::Moment;
use super::{Findings, NodeConfig, at};
use crate::types::{AbsolutePath, Fragment, HttpUrl, Location, Secret, Source, Span, Tags};

/// Settings that membership depends on, or that nodeboot has a key of its own for.
const RESERVED: [&str; 15] = [
    "name",
    "data-dir",
    "wal-dir",
    "discovery",
    "discovery-srv",
    "force-new-cluster",
    "initial-advertise-peer-urls",
    "initial-cluster",
    "initial-cluster-state",
    "initial-cluster-token",
    "listen-client-urls",
    "listen-peer-urls",
    "client-transport-security",
    "peer-transport-security",
    "quota-backend-bytes",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Etcd {
    /// Until this time, blank machines may bootstrap the cluster. `init` sets it for a new one.
    pub bootstrap_until: Option<Moment>,
    pub data_dir: AbsolutePath,
    /// Wait until `dataDir` is a mount point. Implied once it has been one.
    pub require_mount: bool,
    /// Keep the data on a cloud volume, which also chooses `controlPlane.member`.
    pub volume: Option<Volume>,
    /// The size at which etcd refuses writes, in MiB.
    #[serde(rename = "quotaMiB")]
    pub quota_mib: u32,
    /// How often etcd is checked while it is healthy.
    pub interval: Span,
    /// How long etcd may take to answer.
    pub timeout: Span,
    /// How long a booting control-plane node waits for peers that do not answer, in case one knows of a restore.
    pub startup_wait: Span,
    /// How long an etcd member must report that it has no data before it is replaced.
    pub replace_after: Span,
    /// How long a learner has to catch up before it is removed.
    pub learner_deadline: Span,
    pub snapshots: Snapshots,
    pub defragment: Defragment,
    /// A fragment of etcd's own configuration file, such as `election-timeout: 2500`.
    pub config: Fragment,
    /// Use an external etcd, and run none on this node.
    pub external: Option<External>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Snapshots {
    /// A directory or a bucket's URL, for this cluster alone. It also records that the cluster has been bootstrapped.
    pub store: Source,
    pub interval: Span,
    /// How many of the newest snapshots are kept, besides one for each recent hour, day and week.
    pub keep: u32,
    /// The limit on taking and storing one snapshot.
    pub timeout: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Defragment {
    /// An etcd member is defragmented when half of its file, and at least this many MiB, is unused.
    #[serde(rename = "unusedMiB")]
    pub unused_mib: u32,
    /// The least time between the defragmentation of two etcd members.
    pub pause: Span,
    pub timeout: Span,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct External {
    pub endpoints: Vec<HttpUrl>,
    /// The authority of its servers, as PEM.
    pub ca: Secret,
    /// The API server's client certificate, as PEM.
    pub certificate: Secret,
    pub key: Secret,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    /// The EC2 tags or Compute Engine labels of this cluster's volumes. Each volume also has
    /// `nodeboot-member`, with one of `controlPlane.members`.
    pub tags: Tags,
}

impl Default for Etcd {
    fn default() -> Self {
        Self {
            bootstrap_until: None,
            data_dir: AbsolutePath::known("/var/lib/etcd"),
            require_mount: false,
            volume: None,
            quota_mib: 2048,
            interval: Span::seconds(5),
            timeout: Span::seconds(2),
            startup_wait: Span::seconds(10),
            replace_after: Span::seconds(60),
            learner_deadline: Span::seconds(600),
            snapshots: Snapshots::default(),
            defragment: Defragment::default(),
            config: Fragment::new(),
            external: None,
        }
    }
}

impl Default for Snapshots {
    fn default() -> Self {
        Self {
            store: Source(Location::Path("/var/lib/etcd-snapshots".into())),
            interval: Span::seconds(3600),
            keep: 6,
            timeout: Span::seconds(600),
        }
    }
}

impl Default for Defragment {
    fn default() -> Self {
        Self {
            unused_mib: 100,
            pause: Span::seconds(60),
            timeout: Span::seconds(300),
        }
    }
}

impl Etcd {
    pub fn quota_bytes(&self) -> u64 {
        u64::from(self.quota_mib) << 20
    }

    pub(super) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        (self.external.iter()).flat_map(|etcd| [&etcd.ca, &etcd.certificate, &etcd.key])
    }

    pub(super) fn check(&self, config: &NodeConfig, findings: &mut Findings) {
        if config.control_plane.is_none() && *self != Self::default() {
            findings.add(at!["etcd"], "only a node with `controlPlane` runs etcd");
        }
        for key in (RESERVED.into_iter()).filter(|key| self.config.contains_key(*key)) {
            findings.add(at!["etcd", "config", key], "nodeboot sets this itself");
        }
        if self.data_dir.parent().is_none() {
            findings.add(at!["etcd", "dataDir"], "give etcd a directory of its own");
        }
        if (self.volume.iter()).any(|volume| volume.tags.is_empty() || self.external.is_some()) {
            findings.add(
                at!["etcd", "volume"],
                "needs `tags` that tell this cluster's volumes from others, and no `external`",
            );
        }
        let unnamed = config.control_plane.iter().any(|it| it.member.is_none());
        if unnamed && self.volume.is_none() {
            let message = "missing; give one of `members`, or let `etcd.volume` choose";
            findings.add(at!["controlPlane", "member"], message);
        }
        if self.quota_mib == 0 {
            findings.add(at!["etcd", "quotaMiB"], "must be at least 1");
        }
        // The daemon's unit gives it this long to start, and a little more.
        if self.startup_wait > Span::seconds(60) {
            findings.add(at!["etcd", "startupWait"], "must be at most a minute");
        }
        if self.snapshots.keep == 0 {
            findings.add(at!["etcd", "snapshots", "keep"], "must be at least 1");
        }
        let store = &self.snapshots.store.0;
        if !matches!(store, Location::Path(_) | Location::Object(_)) {
            let message = "expected a directory or a bucket's URL";
            findings.add(at!["etcd", "snapshots", "store"], message);
        }
        let data = std::path::Path::new(self.data_dir.as_str()).join("member");
        if matches!(store, Location::Path(dir) if dir.starts_with(data)) {
            findings.refuse_new(
                at!["etcd", "snapshots", "store"],
                "is inside etcd's own data, and would be set aside with it; choose another directory",
            );
        }
        if let Some(External { endpoints, .. }) = &self.external {
            let is_plain = |HttpUrl(url): &HttpUrl| {
                url.scheme() == "https" && url.username().is_empty() && !url.as_str().contains(',')
            };
            if endpoints.is_empty() || !endpoints.iter().all(is_plain) {
                let message = "expected one or more https://HOST:PORT";
                findings.add(at!["etcd", "external", "endpoints"], message);
            }
        }
    }
}
