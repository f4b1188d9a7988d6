//! Starting a new epoch on this member, from a snapshot or from its own data.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use super::member::{ClusterView, EtcdMember};
use super::membership::{Choice, EMPTY_REVISION, Names, Observation, Probe, check_restore};
use super::membership_controller::{new_cluster_id, stop_etcd};
use super::snapshots::Listing;
use crate::engine::Options;
use crate::facts::member_state::{ClusterId, MemberState, Stage};
use crate::host::command;
use crate::host::etcd_keys::keys_needed_by;
use crate::host::fs::{At, remove_tree};
use crate::model::etcd;
use crate::net::retry::retry;
use crate::net::{Deadline, Part, http};
use crate::node::{Machine, apply, pause};
use crate::stored::snapshot_name::Snapshot;
use crate::types::Location;

/// More revisions than a cluster makes between snapshots. Every watcher then finds its revision
/// compacted, and lists again.
const REVISION_BUMP: i64 = 1_000_000_000;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub enum Origin {
    /// The newer of this member's data and the store's newest snapshot.
    Newest,
    Stored(Snapshot),
    Elsewhere(Location),
    Nothing,
}

/// What the operator states that nodeboot cannot know, and the losses that they accept.
#[derive(Default, clap::Args)]
pub struct Overrides {
    /// Treat these members' data as gone for good, although they cannot confirm it
    #[arg(long, value_name = "MEMBER", value_delimiter = ',')]
    lost: Vec<String>,
    /// Go on although etcd has quorum, or another member may have newer data
    #[arg(long)]
    force: bool,
    /// Go on although the data needs other keys. The Secrets that those encrypt are lost
    #[arg(long)]
    ignore_keys: bool,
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

/// Prepares the data and the member state. Until that state is saved, a failure changes nothing.
pub async fn restore(
    machine: &Machine,
    member: &EtcdMember,
    origin: Origin,
    overrides: &Overrides,
    deadline: Deadline,
) -> Result<Restored> {
    let deadline = deadline.or_after(DEFAULT_TIMEOUT);
    let what = "waiting for the daemon to finish its step";
    let lock = deadline.wait(what, member.disk.lock()).await??;
    let view = member.observe().await?;
    if let Some(fault) = &view.seen.own.fault {
        bail!("{fault}");
    }
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    let known = view.seen.newest_cluster_id();
    let cluster_id = new_cluster_id(now.max(known.map_or(2, |known| known.epoch + 1)))?;

    let scratch = member.disk.scratch("restore")?;
    let job = Job {
        member,
        view: &view,
        scratch: &scratch,
        origin,
        overrides,
        deadline,
    };
    let prepared = job.prepare(&cluster_id).await;
    remove_tree(&scratch)?;
    let source = prepared?;
    let state = MemberState::first(&member.name, cluster_id.clone(), Stage::Restoring);
    member.disk.save(&state)?;
    drop(lock);

    let started = async {
        while member.disk.runnable_member_state().is_none() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        // A paused daemon may apply nothing at all, and this is the operator's own command.
        if pause::current(&machine.root).is_some() {
            start_etcd(machine, deadline)
                .await
                .context("the data is restored, but etcd did not start")?;
        }
        while member.report().joined_as().is_none() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        anyhow::Ok(())
    };
    let what = "waiting for nodeboot.service to start etcd on the restored data";
    deadline.wait(what, started).await??;
    Ok(Restored {
        source,
        epoch: cluster_id.epoch,
    })
}

/// Applies etcd's config file and unit, and nothing else.
async fn start_etcd(machine: &Machine, deadline: Deadline) -> Result<()> {
    let options = Options {
        only: vec![etcd::CONFIG.into(), etcd::UNIT.into()],
        ..Options::default()
    };
    match apply::converge(machine, options, deadline).await?.failure() {
        Some(failure) => bail!("{failure}"),
        None => Ok(()),
    }
}

/// Whether a snapshot is newer than a member's data. One without an epoch may be another cluster's.
fn is_newer(snapshot: &Snapshot, epoch: Option<u64>, revision: i64) -> bool {
    revision <= EMPTY_REVISION
        || snapshot.epoch().is_some() && (snapshot.epoch(), snapshot.revision) > (epoch, revision)
}

struct Job<'a> {
    member: &'a EtcdMember,
    view: &'a ClusterView,
    scratch: &'a Path,
    origin: Origin,
    overrides: &'a Overrides,
    deadline: Deadline,
}

impl Job<'_> {
    async fn prepare(&self, cluster_id: &ClusterId) -> Result<String> {
        self.check(&self.view.seen)?;
        let stored = self.list_store().await?;
        if matches!(self.origin, Origin::Newest | Origin::Nothing) {
            self.check_other_stores(&stored)?;
        }
        let source = match &self.origin {
            Origin::Newest => self.newest(&stored).await?,
            Origin::Stored(snapshot) => self.download(snapshot).await?,
            Origin::Elsewhere(location) => self.fetch(location).await?,
            Origin::Nothing => return self.check_empty(&stored).map(|()| "no data".into()),
        };
        let revision = self.revision(&source.path).await?;
        self.check_keys(&source)?;
        let running = self.view.seen.probes().map(|probe| probe.revision);
        let highest = running
            .chain(stored.usable.iter().map(|one| one.snapshot.revision))
            .fold(revision, i64::max);
        let prepared = self.build(&source, cluster_id, highest - revision).await?;

        // That took time, in which members may have returned, or another restore have begun.
        let mut seen = self.member.observe().await?.seen;
        let is_own = source.path == self.member.disk.database();
        // This member's etcd may have been stopped for the restore's own sake.
        seen.local = seen
            .local
            .or(self.view.seen.local.clone().map(|probe| Probe {
                revision: if is_own { revision } else { probe.revision },
                ..probe
            }));
        self.check(&seen)?;
        let keys = self.member.keys.in_use.clone();
        self.member
            .disk
            .stage_restored(&prepared, cluster_id, keys)?;
        Ok(format!("{} (revision {revision})", source.description))
    }

    fn check(&self, seen: &Observation) -> Result<()> {
        if self.overrides.force {
            return Ok(());
        }
        let choice = match self.origin {
            Origin::Newest => Choice::Newest,
            _ => Choice::Explicit,
        };
        let lost = Names::from_iter(self.overrides.lost.iter().cloned());
        let known = self.member.known_members();
        Ok(check_restore(seen, &known, &lost, choice)?)
    }

    /// With a directory as the store, each member has snapshots of its own.
    fn check_other_stores(&self, stored: &Listing) -> Result<()> {
        let own = &self.view.seen.own;
        let data = self.view.seen.local.as_ref().zip(own.member_state.as_ref());
        let is_better = |snapshot: &Snapshot| {
            (stored.newest()).is_none_or(|ours| ours.rank() < snapshot.rank())
                && data.map_or(!self.has_own_data(), |(probe, state)| {
                    is_newer(snapshot, Some(state.cluster_id.epoch), probe.revision)
                })
        };
        let others = (self.view.statuses.iter()).filter(|it| it.report.member != own.member);
        let theirs = others.filter_map(|status| {
            let snapshot = Snapshot::parse(status.snapshot.as_ref()?)?;
            Some((snapshot, &status.report.member))
        });
        match theirs
            .filter(|(snapshot, _)| is_better(snapshot))
            .max_by_key(|(snapshot, _)| snapshot.rank())
        {
            Some((snapshot, member)) if !self.overrides.force => bail!(
                "member {member} has a newer snapshot, {snapshot}; copy it into this member's store and run this again, or pass --force"
            ),
            _ => Ok(()),
        }
    }

    fn check_empty(&self, stored: &Listing) -> Result<()> {
        let mut reports = self.view.seen.reports();
        if let Some(report) =
            reports.find(|report| report.has_data && !self.is_lost(&report.member))
        {
            bail!(
                "--empty is for a cluster that has no data left, and member {} has some",
                report.member
            );
        }
        match stored.newest() {
            Some(snapshot) if !self.overrides.force => bail!(
                "--empty is for a cluster that has no data left, and the store has {snapshot}; leave --empty out to restore that, or add --force"
            ),
            _ => Ok(()),
        }
    }

    fn check_keys(&self, source: &Source) -> Result<()> {
        let needed = keys_needed_by(&source.path)?;
        match self.member.keys.missing(&needed) {
            Some(missing) if !self.overrides.ignore_keys => bail!(
                "{} {missing}. Copy the right secrets/ to every member, run `nodeboot apply`, and restore again. \
                 If those keys are lost, --ignore-keys restores all but the Secrets",
                source.description
            ),
            _ => Ok(()),
        }
    }

    fn is_lost(&self, member: &str) -> bool {
        self.overrides.lost.iter().any(|lost| lost == member)
    }

    fn has_own_data(&self) -> bool {
        self.view.seen.own.has_usable_data() && !self.is_lost(&self.member.name)
    }

    /// A store that does not answer may have the newest data.
    async fn list_store(&self) -> Result<Listing> {
        let force = self.overrides.force;
        match (self.member.store.list().await, &self.origin) {
            (Err(error), Origin::Newest) if !(force && self.has_own_data()) => Err(error.context(
                "cannot tell which data is newest; pass --force for this member's, or --from",
            )),
            (Err(error), Origin::Nothing) if !force => {
                Err(error.context("cannot tell whether the store has a snapshot; pass --force"))
            }
            (listed, _) => Ok(listed.unwrap_or_default()),
        }
    }

    /// Makes a data directory whose revision is well above the source's plus `behind`.
    async fn build(&self, source: &Source, cluster_id: &ClusterId, behind: i64) -> Result<PathBuf> {
        let (name, prepared) = (&self.member.name, self.scratch.join("data"));
        let url = self.member.discovery.names.peer_url(name);
        let mut etcdutl = command::command(self.member.etcdutl.as_str());
        etcdutl
            .args(["snapshot", "restore"])
            .arg(&source.path)
            .arg("--data-dir")
            .arg(&prepared)
            .args([
                format!("--name={name}"),
                format!("--initial-cluster={name}={url}"),
                format!("--initial-advertise-peer-urls={url}"),
                format!("--initial-cluster-token={}", cluster_id.id),
                format!("--bump-revision={}", behind + REVISION_BUMP),
                "--mark-compacted".into(),
                format!("--skip-hash-check={}", !source.has_checksum),
            ]);
        command::run(&mut etcdutl, self.deadline)
            .await
            .with_context(|| format!("cannot restore {}", source.description))?;
        Ok(prepared)
    }

    async fn newest(&self, stored: &Listing) -> Result<Source> {
        let snapshot = stored.newest();
        if self.has_own_data() {
            let (own, name) = (self.own_data().await?, &self.member.name);
            let revision = self.revision(&own.path).await.with_context(|| {
                format!("this member's data is unreadable; `--lost {name}` does without it")
            })?;
            let state = self.view.seen.own.member_state.as_ref();
            let epoch = state.map(|state| state.cluster_id.epoch);
            if snapshot.is_none_or(|snapshot| !is_newer(&snapshot, epoch, revision)) {
                return Ok(own);
            }
        }
        let store = &self.member.config.snapshots.store.0;
        match (snapshot, stored.foreign) {
            (Some(snapshot), _) => self.download(&snapshot).await,
            (None, 0) => bail!(
                "this member has no data, and {store} has no snapshot; pass --from with a copy of one"
            ),
            (None, _) => bail!(
                "this member has no data, and {store} has only another cluster's snapshots; check that secrets/ and cluster.name are this cluster's, or pass --from"
            ),
        }
    }

    /// Stops etcd, so that its file is whole. If the restore fails, the daemon starts it again.
    async fn own_data(&self) -> Result<Source> {
        if let Some(state) = &self.view.seen.own.member_state {
            self.member.disk.save(&MemberState {
                paused: true,
                ..state.clone()
            })?;
        }
        stop_etcd().await?;
        Ok(Source {
            description: "this member's data".into(),
            path: self.member.disk.database(),
            has_checksum: false,
        })
    }

    async fn download(&self, snapshot: &Snapshot) -> Result<Source> {
        let path = self.scratch.join("snapshot.db");
        self.member.store.download(snapshot, &path).await?;
        Ok(Source {
            description: snapshot.to_string(),
            path,
            has_checksum: true,
        })
    }

    async fn fetch(&self, location: &Location) -> Result<Source> {
        let quarantined = match location {
            Location::Path(path) => self.member.disk.database_in(path).map(Location::Path),
            _ => None,
        };
        let location = quarantined.as_ref().unwrap_or(location);
        let path = self.scratch.join("snapshot.db");
        let what = format!("reading {location}");
        let copy = retry(&what, self.deadline, || async {
            let sources = &self.member.store.sources;
            let mut body = sources.open(location, Part::WHOLE, http::IDLE).await?;
            let mut file = tokio::fs::File::create(&path).await.at("create", &path)?;
            while let Some(chunk) = body.chunk().await? {
                file.write_all(&chunk).await.at("write", &path)?;
            }
            Ok(file.flush().await.at("write", &path)?)
        });
        copy.await
            .with_context(|| format!("cannot read {location}"))?;
        // Only quarantined data may lack a checksum, or a truncated snapshot would pass.
        let is_quarantined = matches!(location, Location::Path(path) if path.ends_with("snap/db"));
        Ok(Source {
            description: location.to_string(),
            path,
            has_checksum: !is_quarantined,
        })
    }

    async fn revision(&self, database: &Path) -> Result<i64> {
        #[derive(Deserialize)]
        struct Summary {
            revision: i64,
        }
        let mut etcdutl = command::command(self.member.etcdutl.as_str());
        etcdutl
            .args(["snapshot", "status", "--write-out=json"])
            .arg(database);
        let output = command::run(&mut etcdutl, self.deadline)
            .await
            .context("not an intact etcd database")?;
        let summary = serde_json::from_str::<Summary>(&output);
        Ok(summary.context("etcdutl printed no revision")?.revision)
    }
}

#[test]
fn a_snapshot_goes_before_a_members_data_only_by_epoch_and_then_by_revision() {
    let newer = |label: &str, epoch, revision| {
        let snapshot = Snapshot::parse(&format!("etcd-20260101T000000Z-r50{label}.db"));
        is_newer(&snapshot.unwrap(), Some(epoch), revision)
    };
    let label = "-c0123456789ab-e5-manual";
    assert!(newer(label, 5, 49) && newer(label, 4, 99) && newer(label, 6, 1));
    assert!(!newer(label, 5, 50) && !newer(label, 6, 2) && !newer("", 1, 2));
}
