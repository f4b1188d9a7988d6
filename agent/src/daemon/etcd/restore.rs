//! Starting a new epoch on this member, from a snapshot or from its own data.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use super::keeper::{new_lineage, stop_etcd};
use super::site::{Site, Survey};
use super::snapshots::Snapshot;
use crate::facts::seat::{Lineage, Seat, Stage};
use crate::host::command;
use crate::host::etcd_disk::remove_tree;
use crate::host::fs::At;
use crate::source::retry::retry;
use crate::source::{Deadline, Location, http};

/// More revisions than a cluster makes between snapshots. Every watcher then finds its revision
/// compacted, and lists again.
const REVISION_BUMP: i64 = 1_000_000_000;

pub enum Origin {
    /// The newer of this member's data and the store's newest snapshot.
    Newest,
    Stored(Snapshot),
    Elsewhere(Location),
    Nothing,
}

#[derive(Serialize)]
pub struct Restored {
    pub source: String,
    pub epoch: u64,
}

/// A database file to restore from.
struct Source {
    description: String,
    path: PathBuf,
    /// A snapshot ends with its checksum. A member's own file has none.
    has_checksum: bool,
}

/// Prepares the data and the seat. Until the seat is saved, a failure changes nothing.
pub async fn restore(
    site: &Site,
    origin: Origin,
    force: bool,
    deadline: Deadline,
) -> Result<Restored> {
    let lock = deadline
        .wait(
            "waiting for the daemon to finish its step",
            site.disk.lock(),
        )
        .await??;
    let survey = site.survey().await?;
    let own = &survey.seen.own;
    if let Some(fault) = &own.fault {
        bail!("{fault}");
    }
    ensure!(
        force || survey.quorum().is_none(),
        "etcd has quorum, and a restore would drop every write since its source; pass --force to do that"
    );
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    let lineage = new_lineage(
        now.max(
            survey
                .seen
                .newest_lineage()
                .map_or(2, |known| known.epoch + 1),
        ),
    )?;

    let scratch = site.disk.scratch("restore")?;
    let job = Job {
        site,
        survey: &survey,
        scratch: &scratch,
        force,
        deadline,
    };
    let prepared = job.prepare(origin, &lineage).await;
    remove_tree(&scratch)?;
    let source = prepared?;
    site.disk.save(&Seat::first(
        &site.member,
        lineage.clone(),
        Stage::Restoring,
    ))?;
    drop(lock);

    let started = async {
        while site.report().seated_as().is_none() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    deadline
        .wait(
            "waiting for nodeboot.service to start etcd on the restored data",
            started,
        )
        .await?;
    Ok(Restored {
        source,
        epoch: lineage.epoch,
    })
}

struct Job<'a> {
    site: &'a Site,
    survey: &'a Survey,
    scratch: &'a Path,
    force: bool,
    deadline: Deadline,
}

impl Job<'_> {
    async fn prepare(&self, origin: Origin, lineage: &Lineage) -> Result<String> {
        let stored = match (self.site.archive.list().await, &origin) {
            (Err(error), Origin::Newest) if !(self.force && self.survey.seen.own.has_data) => {
                return Err(error.context(
                    "cannot tell which data is newest; pass --force for this member's, or --from",
                ));
            }
            (listed, _) => listed.unwrap_or_default().pop(),
        };
        let source = match origin {
            Origin::Newest => self.newest(stored.as_ref()).await?,
            Origin::Stored(snapshot) => self.download(&snapshot).await?,
            Origin::Elsewhere(location) => self.fetch(&location).await?,
            Origin::Nothing => {
                let mut reports = self.survey.seen.reports();
                ensure!(
                    reports.all(|report| !report.has_data) && (stored.is_none() || self.force),
                    "--empty is for a cluster that has no data left; a member or the store has some"
                );
                return Ok("no data".into());
            }
        };
        let revision = self.revision(&source.path).await?;
        let running = self
            .survey
            .servers
            .iter()
            .map(|server| server.status.header.revision);
        let highest = running
            .chain(stored.map(|snapshot| snapshot.revision))
            .fold(revision, i64::max);

        let (member, prepared) = (&self.site.member, self.scratch.join("data"));
        let url = self.site.discovery.names.peer_url(member);
        let mut etcdutl = command::command(self.site.etcdutl.as_str());
        etcdutl
            .args(["snapshot", "restore"])
            .arg(&source.path)
            .arg("--data-dir")
            .arg(&prepared)
            .args([
                format!("--name={member}"),
                format!("--initial-cluster={member}={url}"),
                format!("--initial-advertise-peer-urls={url}"),
                format!("--initial-cluster-token={}", lineage.id),
                format!("--bump-revision={}", highest - revision + REVISION_BUMP),
                "--mark-compacted".into(),
                format!("--skip-hash-check={}", !source.has_checksum),
            ]);
        command::run(&mut etcdutl, self.deadline)
            .await
            .with_context(|| format!("cannot restore {}", source.description))?;
        self.site.disk.stage_restored(&prepared, lineage)?;
        Ok(format!("{} (revision {revision})", source.description))
    }

    async fn newest(&self, stored: Option<&Snapshot>) -> Result<Source> {
        let seen = &self.survey.seen;
        if !self.force
            && let Some(member) = self.better_survivor()
        {
            bail!(
                "member {member} may have newer data; run the restore there, or pass --force or --from"
            );
        }
        if seen.own.has_data {
            let own = self.own_data().await?;
            let revision = self
                .revision(&own.path)
                .await
                .context("this member's data is unreadable; pass --from")?;
            if stored.is_none_or(|snapshot| snapshot.revision <= revision) {
                return Ok(own);
            }
        }
        let none = || {
            format!(
                "this member has no data, and {} has no snapshot; pass --from",
                self.site.config.snapshots.store.0
            )
        };
        self.download(stored.with_context(none)?).await
    }

    /// A peer whose data is, or could be, newer than ours.
    fn better_survivor(&self) -> Option<&str> {
        let revision = |report: &super::membership::Report| {
            let running = || {
                Some(
                    self.survey
                        .server(report.seated_as()?.member)?
                        .status
                        .header
                        .revision,
                )
            };
            report.has_data.then(running)
        };
        let own = revision(&self.survey.seen.own);
        let mut peers = self.survey.seen.peers.iter();
        let better = peers.find(|peer| match (revision(peer), own) {
            (None, _) => false,
            (Some(Some(theirs)), Some(Some(ours))) => theirs > ours,
            _ => true,
        });
        better.map(|report| &*report.member)
    }

    /// Stops etcd, so that its file is whole. If the restore fails, the daemon ends the pause.
    async fn own_data(&self) -> Result<Source> {
        if let Some(seat) = &self.survey.seen.own.seat {
            self.site.disk.save(&Seat {
                paused: true,
                ..seat.clone()
            })?;
        }
        stop_etcd().await?;
        Ok(Source {
            description: "this member's data".into(),
            path: self.site.disk.database(),
            has_checksum: false,
        })
    }

    async fn download(&self, snapshot: &Snapshot) -> Result<Source> {
        let path = self.scratch.join("snapshot.db");
        self.site.archive.download(snapshot, &path).await?;
        Ok(Source {
            description: snapshot.to_string(),
            path,
            has_checksum: true,
        })
    }

    async fn fetch(&self, location: &Location) -> Result<Source> {
        let path = self.scratch.join("snapshot.db");
        let what = format!("reading {location}");
        let copy = retry(&what, self.deadline, || async {
            let mut body = self
                .site
                .archive
                .sources
                .open(location, crate::source::Part::WHOLE, http::IDLE)
                .await?;
            let mut file = tokio::fs::File::create(&path).await.at("create", &path)?;
            while let Some(chunk) = body.chunk().await? {
                file.write_all(&chunk).await.at("write", &path)?;
            }
            Ok(file.flush().await.at("write", &path)?)
        });
        copy.await
            .with_context(|| format!("cannot read {location}"))?;
        // Only data that was moved aside goes without a checksum, or a cut snapshot would pass.
        let is_aside = matches!(location, Location::Path(path) if path.ends_with("snap/db"));
        Ok(Source {
            description: location.to_string(),
            path,
            has_checksum: !is_aside,
        })
    }

    async fn revision(&self, database: &Path) -> Result<i64> {
        #[derive(Deserialize)]
        struct Summary {
            revision: i64,
        }
        let mut etcdutl = command::command(self.site.etcdutl.as_str());
        etcdutl
            .args(["snapshot", "status", "--write-out=json"])
            .arg(database);
        let output = command::run(&mut etcdutl, self.deadline)
            .await
            .context("not an intact etcd database")?;
        Ok(serde_json::from_str::<Summary>(&output)
            .context("etcdutl printed no revision")?
            .revision)
    }
}
