//! The store of snapshots, which also holds the claim that the cluster has been founded.

use std::fmt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::membership::Claim;
use super::site::Server;
use crate::config::etcd::Snapshots;
use crate::facts::seat::Lineage;
use crate::host::etcd_disk::{EtcdDisk, remove_tree};
use crate::host::fs::At;
use crate::source::store::Store;
use crate::source::{Deadline, Location, Sources};
use crate::stored;

const CLAIM: &str = "founded.json";
const PREFIX: &str = "etcd-";
/// The limit on requests that move no snapshot.
const BRIEF: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct ClaimFile {
    lineage: Lineage,
}

/// A snapshot, known by its name: `etcd-20260102T030405Z-r1234.db`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Snapshot {
    pub taken: SystemTime,
    /// It holds at least this revision.
    pub revision: i64,
}

impl Snapshot {
    pub fn parse(name: &str) -> Option<Self> {
        let (time, revision) = name
            .strip_prefix(PREFIX)?
            .strip_suffix(".db")?
            .split_once("-r")?;
        let part = |range| time.get(range);
        let time = format!(
            "{}-{}-{}:{}:{}",
            part(0..4)?,
            part(4..6)?,
            part(6..11)?,
            part(11..13)?,
            part(13..16)?
        );
        let snapshot = Self {
            taken: humantime::parse_rfc3339(&time).ok()?,
            revision: revision.parse().ok()?,
        };
        Some(snapshot).filter(|snapshot| snapshot.to_string() == name)
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = humantime::format_rfc3339_seconds(self.taken).to_string();
        write!(
            out,
            "{PREFIX}{}-r{}.db",
            time.replace(['-', ':'], ""),
            self.revision
        )
    }
}

pub struct Archive {
    pub config: Snapshots,
    pub sources: Sources,
}

impl Archive {
    pub async fn claim(&self) -> Result<Claim> {
        Ok(match self.store(BRIEF)?.get(CLAIM, 4096).await? {
            Some(bytes) => {
                let file = stored::decode::<ClaimFile>(&bytes);
                Claim::By(
                    file.with_context(|| format!("cannot use {CLAIM} in {}", self.config.store.0))?
                        .lineage,
                )
            }
            None if self.list().await?.is_empty() => Claim::Free,
            None => Claim::Snapshots,
        })
    }

    /// Writes the claim unless there is one. [`Self::claim`] then says whose it is.
    pub async fn stake(&self, lineage: &Lineage) -> Result<()> {
        let file = stored::encode(&ClaimFile {
            lineage: lineage.clone(),
        });
        self.store(BRIEF)?
            .put_if_absent(CLAIM, file.into_bytes())
            .await
            .map(drop)
    }

    /// Oldest first. Revisions only grow, across restores too, so they order better than clocks.
    pub async fn list(&self) -> Result<Vec<Snapshot>> {
        let entries = self.store(BRIEF)?.list(PREFIX).await?;
        let mut snapshots: Vec<_> = entries
            .iter()
            .filter_map(|entry| Snapshot::parse(&entry.name))
            .collect();
        snapshots.sort_by_key(|snapshot| (snapshot.revision, snapshot.taken));
        Ok(snapshots)
    }

    /// Takes, verifies and stores a snapshot, and only then deletes the oldest. `purpose` keeps
    /// two at once apart.
    pub async fn take(&self, server: &Server, disk: &EtcdDisk, purpose: &str) -> Result<Snapshot> {
        let snapshot = Snapshot {
            taken: SystemTime::now(),
            revision: server.status.header.revision,
        };
        let (limit, name) = (self.config.timeout.0, snapshot.to_string());
        let scratch = disk.scratch(purpose)?;
        let work = async {
            let path = scratch.join(&name);
            let mut file = tokio::fs::File::create(&path).await.at("create", &path)?;
            server.client.within(limit).snapshot(&mut file).await?;
            self.store(limit)?.put_file(&name, &path).await
        };
        let outcome = Deadline::after(limit)
            .bound("taking a snapshot; see etcd.snapshots.timeout", work)
            .await;
        // etcd sends faster than a disk writes, so megabytes were buffered.
        crate::host::heap::trim();
        remove_tree(&scratch)?;
        outcome??;
        log::info!("stored the snapshot {name} in {}", self.config.store.0);
        if let Err(error) = self.prune(&name).await {
            log::warn!("cannot delete old snapshots: {error:#}");
        }
        Ok(snapshot)
    }

    pub async fn download(&self, snapshot: &Snapshot, to: &Path) -> Result<()> {
        self.store(self.config.timeout.0)?
            .get_file(&snapshot.to_string(), to)
            .await
            .map(drop)
    }

    /// A folder is on one machine, so each member keeps its own. A bucket needs only the leader's.
    pub fn is_shared(&self) -> bool {
        !matches!(self.config.store.0, Location::Path(_))
    }

    async fn prune(&self, just_taken: &str) -> Result<()> {
        let names = Vec::from_iter(self.list().await?.iter().map(Snapshot::to_string));
        let surplus = names.len().saturating_sub(self.config.keep as usize);
        for name in names[..surplus].iter().filter(|name| *name != just_taken) {
            self.store(BRIEF)?.delete(name).await?;
        }
        Ok(())
    }

    fn store(&self, limit: Duration) -> Result<Store> {
        let sources = Sources {
            deadline: Deadline::after(limit),
            ..self.sources.clone()
        };
        Store::new(&sources, &self.config.store.0)
    }
}

/// How long until the next snapshot is due. One from a clock that was ahead does not count.
pub fn due_in(snapshots: &[Snapshot], interval: Duration, now: SystemTime) -> Duration {
    let ages = snapshots
        .iter()
        .filter_map(|snapshot| now.duration_since(snapshot.taken).ok());
    ages.min()
        .map_or(Duration::ZERO, |age| interval.saturating_sub(age))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::values::Source;
    use crate::source::http::Http;

    const HOUR: Duration = Duration::from_secs(3600);

    fn archive(folder: &Path) -> Archive {
        let store = Source(Location::Path(folder.to_owned()));
        let sources = Sources::new(Http::from_environment(), Deadline::NEVER);
        Archive {
            config: Snapshots {
                store,
                keep: 2,
                ..Snapshots::default()
            },
            sources,
        }
    }

    #[test]
    fn the_schedule_follows_the_newest_snapshot_that_is_not_from_the_future() {
        let snapshot = Snapshot::parse("etcd-20260102T030405Z-r12.db").unwrap();
        assert_eq!(
            snapshot.taken,
            humantime::parse_rfc3339("2026-01-02T03:04:05Z").unwrap()
        );
        let due = |now| due_in(std::slice::from_ref(&snapshot), 3 * HOUR, now);
        assert_eq!(due(snapshot.taken + HOUR), 2 * HOUR);
        assert_eq!(due(snapshot.taken + 4 * HOUR), Duration::ZERO);
        assert_eq!(due(snapshot.taken - HOUR), Duration::ZERO);
    }

    #[tokio::test]
    async fn retention_deletes_only_the_oldest_of_our_own_snapshots() {
        let folder = tempfile::tempdir().unwrap();
        let names = [
            "etcd-20990101T000000Z-r9.db",
            "etcd-20260101T000000Z-r10.db",
            "etcd-20260102T000000Z-r11.db",
            "etcd-mine.db",
        ];
        names
            .iter()
            .for_each(|name| std::fs::write(folder.path().join(name), "").unwrap());
        archive(folder.path()).prune(names[2]).await.unwrap();
        assert_eq!(crate::host::fs::list(folder.path()).unwrap(), names[1..]);
    }

    #[tokio::test]
    async fn the_first_claim_stands_and_a_snapshot_alone_forbids_founding() {
        let folder = tempfile::tempdir().unwrap();
        let archive = archive(folder.path());
        assert_eq!(archive.claim().await.unwrap(), Claim::Free);
        std::fs::write(folder.path().join("etcd-20260101T000000Z-r1.db"), "").unwrap();
        assert_eq!(archive.claim().await.unwrap(), Claim::Snapshots);
        let [first, second] = ["a", "b"].map(|id| Lineage {
            epoch: 1,
            id: id.into(),
        });
        archive.stake(&first).await.unwrap();
        archive.stake(&second).await.unwrap();
        assert_eq!(archive.claim().await.unwrap(), Claim::By(first));
    }

    #[tokio::test]
    async fn a_store_of_the_first_format_opens_and_a_newer_claim_is_not_taken_for_none() {
        let old = archive(&stored::fixture::path("store"));
        let ClaimFile { lineage } = stored::fixture::opened("store/founded.json");
        assert_eq!(old.claim().await.unwrap(), Claim::By(lineage));
        assert_eq!(old.list().await.unwrap()[0].revision, 1234);

        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(CLAIM), r#"{"format": 2}"#).unwrap();
        let refusal = archive(folder.path()).claim().await.unwrap_err();
        assert!(format!("{refusal:#}").contains("a newer nodeboot wrote it"));
    }
}
