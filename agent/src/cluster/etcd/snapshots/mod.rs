//! The store of snapshots, which also holds the claim that the cluster has been bootstrapped.

mod retention;
pub mod schedule;

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};

use super::member::Server;
use super::membership::Claim;
use crate::config::etcd::Snapshots;
use crate::facts::member_state::ClusterId;
use crate::host::etcd_disk::EtcdDisk;
use crate::host::fs::{At, remove_tree};
use crate::host::space::Space;
use crate::net::Deadline;
use crate::source::Sources;
use crate::source::store::Store;
use crate::stored::snapshot_name::{ClusterFingerprint, Kind, Label, PREFIX, Snapshot};
use crate::stored::{Stored, files};
use crate::types::Location;

pub use retention::due_in;

const CLAIM: &str = files::BOOTSTRAP_CLAIM.path;
/// The limit on requests that transfer no snapshot.
const TIMEOUT: Duration = Duration::from_secs(10);
/// What a snapshot leaves free on etcd's filesystem: two segments of its log.
const ETCD_RESERVE: u64 = 128 << 20;

#[derive(Serialize, Deserialize)]
struct ClaimFile {
    #[serde(rename = "lineage")]
    cluster_id: ClusterId,
}

impl Stored for ClaimFile {
    const FILE: files::File = files::BOOTSTRAP_CLAIM;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listed {
    pub snapshot: Snapshot,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Listing {
    /// This cluster's, after those that may be any cluster's. The newest is last.
    pub usable: Vec<Listed>,
    /// How many are another cluster's.
    pub foreign: usize,
}

impl Listing {
    pub fn newest(&self) -> Option<Snapshot> {
        Some(self.usable.last()?.snapshot)
    }

    pub fn of_epoch(&self, epoch: u64) -> Vec<Listed> {
        let all = self.usable.iter().copied();
        all.filter(|one| one.snapshot.epoch() == Some(epoch))
            .collect()
    }
}

pub struct Taken {
    pub snapshot: Snapshot,
    /// How many were deleted early, because the store was full.
    pub evicted: usize,
}

pub struct SnapshotStore {
    pub config: Snapshots,
    pub sources: Sources,
    pub cluster: ClusterFingerprint,
}

impl SnapshotStore {
    pub async fn claim(&self) -> Result<Claim> {
        if let Some(bytes) = self.open(TIMEOUT)?.get(CLAIM, 4096).await? {
            let file = ClaimFile::from_stored(&bytes)
                .with_context(|| format!("cannot use {CLAIM} in {}", self.config.store.0))?;
            return Ok(Claim::By(file.cluster_id));
        }
        let listing = self.list().await?;
        Ok(match listing.usable.len() + listing.foreign {
            0 => Claim::Free,
            _ => Claim::Snapshots,
        })
    }

    /// Writes the claim unless there is one. [`Self::claim`] then says whose it is.
    pub async fn put_claim(&self, cluster_id: &ClusterId) -> Result<()> {
        let cluster_id = cluster_id.clone();
        let file = ClaimFile { cluster_id }.to_stored().into_bytes();
        let store = self.open(TIMEOUT)?;
        store.put_if_absent(CLAIM, file).await.map(drop)
    }

    pub async fn list(&self) -> Result<Listing> {
        let mut listing = Listing::default();
        for entry in self.open(TIMEOUT)?.list(PREFIX).await? {
            let Some(snapshot) = Snapshot::parse(&entry.name) else {
                continue;
            };
            let bytes = entry.size;
            match snapshot.label {
                Some(label) if label.cluster != self.cluster => listing.foreign += 1,
                _ => listing.usable.push(Listed { snapshot, bytes }),
            }
        }
        listing.usable.sort_by_key(|one| one.snapshot.rank());
        Ok(listing)
    }

    /// Takes, verifies and stores a snapshot, and then deletes those that have expired.
    pub async fn take(
        &self,
        server: &Server,
        disk: &EtcdDisk,
        epoch: u64,
        kind: Kind,
    ) -> Result<Taken> {
        let cluster = self.cluster;
        let snapshot = Snapshot {
            taken: SystemTime::now(),
            revision: server.status.header.revision,
            label: Some(Label {
                cluster,
                epoch,
                kind,
            }),
        };
        let (limit, name) = (self.config.timeout.0, snapshot.to_string());
        let scratch = disk.scratch(kind.word())?;
        let work = async {
            let evicted = self.make_room(server.status.db_size, &scratch).await?;
            let path = scratch.join(&name);
            let mut file = tokio::fs::File::create(&path).await.at("create", &path)?;
            server
                .client
                .with_timeout(limit)
                .snapshot(&mut file)
                .await?;
            self.open(limit)?.put_file(&name, &path).await?;
            anyhow::Ok(evicted)
        };
        let outcome = Deadline::after(limit)
            .bound("taking a snapshot; see etcd.snapshots.timeout", work)
            .await;
        // etcd sends faster than a disk writes, so megabytes were buffered.
        crate::host::heap::trim();
        remove_tree(&scratch)?;
        let evicted = outcome??;
        log::info!("stored the snapshot {name} in {}", self.config.store.0);
        if let Err(error) = self.prune(epoch, &name).await {
            log::warn!("cannot delete old snapshots: {error:#}");
        }
        Ok(Taken { snapshot, evicted })
    }

    pub async fn download(&self, snapshot: &Snapshot, to: &Path) -> Result<()> {
        let store = self.open(self.config.timeout.0)?;
        store.get_file(&snapshot.to_string(), to).await.map(drop)
    }

    /// A directory is on one machine, so each member keeps its own. A bucket needs only the leader's.
    pub fn is_shared(&self) -> bool {
        !matches!(self.config.store.0, Location::Path(_))
    }

    /// The free space of a bucket is unknown.
    fn space(&self) -> Result<Option<Space>> {
        match &self.config.store.0 {
            Location::Path(dir) => Space::of(dir).map(Some),
            _ => Ok(None),
        }
    }

    /// Fails before a snapshot could fill a disk. Returns how many it deleted.
    async fn make_room(&self, database_bytes: u64, scratch: &Path) -> Result<usize> {
        // The database may grow until it is read.
        let bytes = database_bytes + database_bytes / 10;
        let (own, on_etcd_disk) = (Space::of(scratch)?, bytes + ETCD_RESERVE);
        let lack = |what: &str, free, needed| {
            let [free, needed] = [free, needed].map(HumanBytes);
            format!(
                "{what} is full: it has {free} free, and a snapshot needs {needed}; free some space, as by deleting old snapshots"
            )
        };
        let store = self.space()?;
        let is_one_disk = store.is_some_and(|store| store.device == own.device);
        ensure!(
            is_one_disk || own.free >= on_etcd_disk,
            lack("etcd's disk", own.free, on_etcd_disk)
        );
        let Some(Space { free, .. }) = store else {
            return Ok(0);
        };
        let needed = bytes + if is_one_disk { on_etcd_disk } else { 0 };
        let ours = self.list().await?.usable;
        let evicted = retention::to_make_room(&ours, needed.saturating_sub(free))
            .with_context(|| lack(&format!("the store {}", self.config.store.0), free, needed))?;
        self.delete(&evicted).await.map(|()| evicted.len())
    }

    /// Only this cluster's, and only the present epoch's: the others are what undoes a restore.
    async fn prune(&self, epoch: u64, just_taken: &str) -> Result<()> {
        let ours = self.list().await?.of_epoch(epoch);
        // The default store shares its disk with images and logs.
        let history_bytes = self.space()?.map_or(u64::MAX, |space| space.total / 10);
        let mut expired = retention::expired(&ours, self.config.keep as usize, history_bytes);
        expired.retain(|one| one.snapshot.to_string() != just_taken);
        self.delete(&expired).await
    }

    async fn delete(&self, all: &[Listed]) -> Result<()> {
        for one in all {
            self.open(TIMEOUT)?
                .delete(&one.snapshot.to_string())
                .await?;
        }
        Ok(())
    }

    fn open(&self, limit: Duration) -> Result<Store> {
        let cloud = self.sources.cloud.with_deadline(Deadline::after(limit));
        Store::new(&cloud, &self.config.store.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cloud::CloudClient;
    use crate::stored;
    use crate::types::Source;

    fn store_in(dir: &Path) -> SnapshotStore {
        let store = Source(Location::Path(dir.to_owned()));
        SnapshotStore {
            config: Snapshots {
                store,
                keep: 1,
                ..Snapshots::default()
            },
            sources: Sources::new(CloudClient::from_environment(Deadline::NEVER)),
            cluster: ClusterFingerprint::new("test", "pin"),
        }
    }

    #[tokio::test]
    async fn only_this_clusters_present_epoch_is_pruned_and_it_outranks_higher_revisions() {
        let dir = tempfile::tempdir().unwrap();
        let store = store_in(dir.path());
        let name = |cluster, epoch, revision: u32| {
            let kind = Kind::Scheduled;
            let snapshot = Snapshot {
                taken: SystemTime::UNIX_EPOCH + Duration::from_secs(revision.into()),
                revision: revision.into(),
                label: Some(Label {
                    cluster,
                    epoch,
                    kind,
                }),
            };
            snapshot.to_string()
        };
        let (ours, theirs) = (store.cluster, ClusterFingerprint::new("test", "other"));
        let mut names = vec![
            name(ours, 2, 2),
            name(ours, 2, 1),
            name(ours, 2, 3),
            "etcd-20990101T000000Z-r9999.db".into(),
            "etcd-mine.db".into(),
        ];
        for revision in [100, 101, 102] {
            names.extend([name(ours, 1, revision), name(theirs, 2, revision)]);
        }
        for name in &names {
            std::fs::write(dir.path().join(name), "").unwrap();
        }
        store.prune(2, &names[2]).await.unwrap();
        let listing = store.list().await.unwrap();
        assert_eq!(listing.newest().unwrap().to_string(), names[2]);
        assert_eq!(listing.foreign, 3);
        names[1..].sort();
        assert_eq!(crate::host::fs::list(dir.path()).unwrap(), names[1..]);
    }

    #[tokio::test]
    async fn the_first_claim_stands_and_a_snapshot_alone_forbids_a_bootstrap() {
        let dir = tempfile::tempdir().unwrap();
        let store = store_in(dir.path());
        assert_eq!(store.claim().await.unwrap(), Claim::Free);
        std::fs::write(dir.path().join("etcd-20260101T000000Z-r1.db"), "").unwrap();
        assert_eq!(store.claim().await.unwrap(), Claim::Snapshots);
        let [first, second] = ["a", "b"].map(|id| ClusterId {
            epoch: 1,
            id: id.into(),
        });
        store.put_claim(&first).await.unwrap();
        store.put_claim(&second).await.unwrap();
        assert_eq!(store.claim().await.unwrap(), Claim::By(first));
    }

    #[tokio::test]
    async fn a_store_of_the_first_format_opens_and_a_newer_claim_is_not_taken_for_none() {
        let old = store_in(&stored::fixture::path("store"));
        let ClaimFile { cluster_id } = stored::fixture::opened("store/founded.json");
        assert_eq!(old.claim().await.unwrap(), Claim::By(cluster_id));
        let snapshot = old.list().await.unwrap().newest().unwrap();
        let taken = humantime::parse_rfc3339("2026-01-02T03:04:05Z").unwrap();
        assert_eq!((snapshot.taken, snapshot.revision), (taken, 1234));

        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(CLAIM), r#"{"format": 2}"#).unwrap();
        let refusal = store_in(dir.path()).claim().await.unwrap_err();
        assert!(format!("{refusal:#}").contains("a newer nodeboot wrote it"));
    }
}
