//! The loop that reads the config's locations. Downloads run beside it, so that one that crawls
//! keeps no corrected config from being read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::candidate::{self, Candidate, Effects};
use crate::cluster::{self, Services, joining};
use crate::config::saved::Loaded;
use crate::daemon::rendered::LastRendered;
use crate::daemon::shared_status::SharedStatus;
use crate::daemon::status::Reason;
use crate::daemon::{Triggers, in_background};
use crate::host::{facts, heap};
use crate::logging::notice::Notice;
use crate::node::change::decision::Published;
use crate::node::change::file::ChangeFile;
use crate::node::change::gate::Role;
use crate::node::change::identity::Change;
use crate::node::change::state::{Rejection, Stage};
use crate::node::history::History;
use crate::node::published::{self, Found};
use crate::node::{Machine, following, generations, rotation, usage};
use crate::source::ReadCache;
use crate::types::{Sha256, ShortDigest};

/// How often secret stores are asked while the config stays the same. They throttle whole fleets.
const REFERENCE_INTERVAL: Duration = Duration::from_secs(3600);
/// While a change is in flight, each poll is a probe.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// A node that cannot read its config keeps its place in a rollout for this long.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
/// How often a config that waits is planned again, since the node may drift.
const PLAN_INTERVAL: Duration = Duration::from_secs(300);

/// What one poll has found.
#[derive(Clone)]
pub struct Reading {
    pub began: Instant,
    /// The one that was current.
    pub generation: u64,
    /// The revisions that were last read.
    pub documents: Option<Vec<ShortDigest>>,
    pub published: Option<Published>,
    /// The config to apply.
    pub loaded: Option<Arc<Loaded>>,
    pub unreadable: Option<String>,
    pub wants_reboot: bool,
}

/// The planning and the downloads for one config. Dropping it ends them.
struct Preparation {
    generation: u64,
    config: Sha256,
    task: JoinSet<Result<Effects>>,
    began: Instant,
    outcome: Option<Result<Effects, String>>,
}

pub struct Poller<'a> {
    pub machine: &'a Machine,
    pub loaded: &'a Loaded,
    pub services: Option<&'a Services>,
    pub status: &'a SharedStatus,
    pub rendered: &'a LastRendered,
}

#[derive(Default)]
struct Memory {
    cache: ReadCache,
    preparation: Option<Preparation>,
    documents: Option<Vec<ShortDigest>>,
    /// The other config that was last read, with the values of its references.
    last: Option<Arc<Loaded>>,
    unreadable_since: Option<Instant>,
    trust_notice: Notice,
}

impl Poller<'_> {
    pub async fn run(&self, triggers: &Triggers, readings: &watch::Sender<Option<Reading>>) {
        let (root, interval) = (
            &self.machine.root,
            self.loaded.config.daemon.poll_interval.0,
        );
        for note in following::warnings(root, self.loaded) {
            log::warn!("{note}");
        }
        let (mut memory, mut notice) = (Memory::default(), Notice::default());
        let history = generations::history(root).unwrap_or_default();
        let has_rolled_back = history
            .generations
            .last()
            .is_some_and(|it| it.failure().is_some());
        let is_settled = matches!(
            ChangeFile::read(root).state.stage(),
            Stage::Idle | Stage::Done
        );
        // Each apply and each rollback restarts the daemon, which must then find the same change again,
        // even if only the value of a reference makes it one.
        let mut references_read = (is_settled && !has_rolled_back).then(Instant::now);
        // A fleet that booted together must not ask together.
        let mut delay = match references_read.is_some() {
            true => interval.mul_f64(fastrand::f64()),
            false => Duration::ZERO,
        };
        loop {
            let is_asked = tokio::select! {
                () = sleep(delay) => false,
                () = triggers.poll.notified() => true,
                () = finish(&mut memory.preparation) => false,
            };
            let file = ChangeFile::read(root);
            delay = interval.mul_f64(0.8 + 0.4 * fastrand::f64());
            if matches!(file.state.stage(), Stage::Verifying | Stage::Recovering) {
                delay = delay.min(PROBE_INTERVAL);
            }
            if self.status.is_suspended() {
                readings.send_if_modified(|reading| reading.take().is_some());
                continue;
            }
            // A corrected secret must reach the few nodes that have failed without an hour's wait.
            let rereads = is_asked
                || file.state.failure().is_some()
                || references_read.is_none_or(|at| at.elapsed() > REFERENCE_INTERVAL);
            if let Some(reading) = notice.check(self.poll(&mut memory, &file, rereads).await) {
                if rereads {
                    references_read = reading.unreadable.is_none().then(Instant::now);
                }
                readings.send_replace(Some(reading));
            }
        }
    }

    async fn poll(&self, memory: &mut Memory, file: &ChangeFile, rereads: bool) -> Result<Reading> {
        let (began, history) = (Instant::now(), self.status.refresh()?);
        let (cache, before) = (memory.cache.clone(), file.documents(&history).to_vec());
        let (known, last) = (before.clone(), memory.last.clone());
        let read = async move |machine| {
            published::read(&machine, &known, cache, last.as_deref(), rereads).await
        };
        // The node's own files are read all the same, since the fix may be in one of them.
        let stale = match self.services {
            Some(services) => joining::following::refresh(&self.machine.root, services)
                .await
                .err(),
            None => None,
        };
        if let Some(rendered) = self.rendered.get() {
            let (root, watched) = (&self.machine.root, &rendered.watched);
            let discovery = self.services.map(|it| &*it.discovery);
            let refreshed =
                cluster::rotation::following::refresh(root, self.loaded, watched, discovery);
            memory.trust_notice.check(refreshed.await);
        }
        let found = in_background(self.machine, read).await;
        memory.unreadable_since = found
            .is_err()
            .then(|| memory.unreadable_since.unwrap_or(began));
        let mut reading = Reading {
            began,
            generation: history.current().map_or(0, |current| current.number),
            documents: None,
            published: Some(Published::Refused),
            loaded: None,
            unreadable: None,
            wants_reboot: self.loaded.config.daemon.reboot
                && facts::wants_reboot(&self.machine.root).await,
        };
        if let Ok((documents, found)) = &found {
            memory.last = match found {
                Found::Other(configs) => Some(Arc::new(configs.1.clone())),
                _ => None,
            };
            memory.documents.clone_from(documents);
        }
        reading.documents.clone_from(&memory.documents);
        let error = match found.map(|(_, found)| found) {
            Err(cause) => {
                if memory
                    .unreadable_since
                    .is_some_and(|since| since.elapsed() < LONGEST_SILENCE)
                {
                    reading.published = None;
                }
                reading.unreadable = Some(format!("{cause:#}"));
                reading.unreadable.clone()
            }
            Ok(Found::Current) => {
                (memory.preparation, reading.published) = (None, Some(Published::Current));
                None
            }
            Ok(Found::Invalid(cause)) => {
                memory.preparation = None;
                Some(format!("{cause:#}"))
            }
            Ok(Found::Other(configs)) => {
                let (current, next) = *configs;
                let candidate = Candidate {
                    current,
                    next,
                    before,
                    is_quota_repair: false,
                };
                self.consider(candidate, &history, &mut memory.preparation, &mut reading)
                    .await
            }
        };
        let stale = stale.map(|cause| format!("{cause:#}"));
        reading.unreadable = reading.unreadable.or(stale.clone());
        let error = error.or(stale);
        let error = error.map(|cause| format!("the node keeps its current config: {cause}"));
        self.status.set_error(
            |status| &mut status.config_error,
            Reason::ConfigRefused,
            error,
        );
        Ok(reading)
    }

    /// Fills in `reading`, and returns why the config is refused, if it is.
    async fn consider(
        &self,
        mut candidate: Candidate,
        history: &History,
        preparation: &mut Option<Preparation>,
        reading: &mut Reading,
    ) -> Option<String> {
        let root = &self.machine.root;
        let raises_quota =
            candidate.next.config.etcd.quota_mib > candidate.current.config.etcd.quota_mib;
        let etcd_member = self.services.and_then(|it| it.etcd_member.as_deref());
        if let Some(member) = etcd_member.filter(|_| raises_quota)
            && member.is_over_quota().await
        {
            candidate = candidate.with_only_the_quota();
        }
        let Candidate {
            current,
            next,
            before,
            ..
        } = &candidate;
        let config = generations::digest(next);
        let rejection = generations::last_of(root, next, history).and_then(|generation| {
            Some(Rejection {
                cause: generation.failure()?,
                generation: generation.number,
                change: Some(Change::between(current, before, next)),
            })
        });
        let (effects, error) =
            match self.prepare(preparation, reading.generation, config, &candidate) {
                Some(Err(error)) if rejection.is_none() => return Some(error),
                outcome => (
                    outcome.clone().and_then(Result::ok),
                    outcome.and_then(Result::err),
                ),
            };
        let mut target = None;
        if let Some(effects) = effects {
            // Neither kind of node can ask for a slot.
            let is_outside =
                self.status.get().standby || rotation::is_locked_out(root, &candidate.next);
            let role = match is_outside {
                true => Role::Unused,
                false => usage::role(root, current, history).await,
            };
            let watched = self.rendered.get().map(|it| it.watched);
            target = Some(
                candidate
                    .target(root, effects, role, watched.as_deref())
                    .await,
            );
        }
        reading.published = Some(Published::Other {
            config,
            rejection,
            target,
        });
        reading.loaded = Some(Arc::new(candidate.next));
        error
    }

    /// Starts or continues the work for this config, and returns how it last ended.
    fn prepare(
        &self,
        preparation: &mut Option<Preparation>,
        generation: u64,
        config: Sha256,
        candidate: &Candidate,
    ) -> Option<Result<Effects, String>> {
        preparation.take_if(|it| (it.generation, it.config) != (generation, config));
        let preparation = preparation.get_or_insert_with(|| Preparation {
            generation,
            config,
            task: JoinSet::new(),
            began: Instant::now(),
            outcome: None,
        });
        let interval = match preparation.outcome {
            None => Duration::ZERO,
            Some(Ok(_)) => PLAN_INTERVAL,
            Some(Err(_)) => self.loaded.config.daemon.poll_interval.0,
        };
        if preparation.task.is_empty() && preparation.began.elapsed() >= interval {
            let (machine, current, next) = (
                self.machine.clone(),
                candidate.current.clone(),
                candidate.next.clone(),
            );
            let is_in_cluster = self
                .rendered
                .get()
                .is_some_and(|it| it.watched.joins_cluster());
            preparation.began = Instant::now();
            (preparation.task).spawn(async move {
                candidate::prepare(&machine, &current, is_in_cluster, &next).await
            });
        }
        preparation.outcome.clone()
    }
}

/// Returns when the preparation has ended, and never if none is running.
async fn finish(preparation: &mut Option<Preparation>) {
    if let Some(preparation) = preparation
        && let Some(ended) = preparation.task.join_next().await
    {
        let outcome = ended.unwrap_or_else(|cause| Err(anyhow!(cause)));
        preparation.outcome = Some(outcome.map_err(|cause| format!("{cause:#}")));
        preparation.began = Instant::now();
        return heap::trim();
    }
    std::future::pending().await
}
