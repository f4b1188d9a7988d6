//! `ca rotate` and `secrets rotate`: taking a cluster through the phases of a key rotation.
//!
//! The control-plane nodes keep the rotation's state, so the command keeps none, and any run can
//! continue it.

mod confirmation;
mod copies;
mod in_cluster;
mod observation;
mod request;
pub mod status;

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};

use crate::config::Problems;
use crate::logging::notice::Notice;
use crate::logging::printable;
use crate::net::Deadline;
use crate::net::retry::{Fault, retry};
use crate::pki::key_files::Keys;
use crate::pki::key_history::KeyName;
use crate::pki::rotation::{Phase, Rotation, Unfinished};
use confirmation::Behind;
pub use copies::Copies;
use observation::Observation;
use request::Start;
pub use request::{Command, Request};

const INTERVAL: Duration = Duration::from_secs(2);
/// Enough for an API server or a daemon to restart, and not so much that a typo wastes minutes.
const FIRST_CONTACT: Duration = Duration::from_secs(60);
/// Every phase restarts servers, so a shorter failure is no news.
const QUIET_FAILURE: Duration = Duration::from_secs(30);
/// Kubernetes's clients read their token's file again within this time.
const TOKEN_RELOAD: Duration = Duration::from_secs(60);

pub struct Outcome {
    /// The rotation as this run last saw it.
    pub rotation: Unfinished,
    pub keys: Keys,
    pub end: End,
}

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Finished,
    /// Every node has the phase that was asked for.
    Reached,
    /// The next phase would cut running pods off from the API.
    NeedsRestarts,
    TimedOut,
}

/// `keys` are the caller's, which may be some phases behind.
pub async fn rotate(
    (server, keys): (&str, Keys),
    request: &Request,
    copies: &Copies,
    deadline: Deadline,
) -> Result<Outcome> {
    let attempt = || async {
        let started = start(server, &keys, request, copies).await;
        started.map_err(|cause| Fault::transient_if(!cause.is::<Problems>(), cause))
    };
    let (mut rotation, start) = retry(
        "asking the cluster",
        deadline.or_after(FIRST_CONTACT),
        attempt,
    )
    .await?;
    if let Some(current) = &rotation.unfinished {
        let verb = if current.is_undo {
            "undoing the rotation of"
        } else {
            "rotating"
        };
        log::info!("{verb} {}", status::listed(&current.names));
    }
    loop {
        let current = (rotation.unfinished.clone()).context("it has ended")?;
        let stop = request.stop_after(&current, start);
        let phase = finish_phase(server, (&rotation, stop), request, copies);
        let end = match deadline.bound("waiting for the nodes", phase).await {
            Err(_) => End::TimedOut,
            Ok(next) => match next? {
                Next::Stop(end) => end,
                Next::Step(next) if !current.is_continued_by(&next) => bail!(
                    "another command has undone this rotation, or begun another; see `nodeboot ca status`"
                ),
                Next::Step(next) => {
                    rotation = *next;
                    match rotation.unfinished {
                        Some(_) => continue,
                        None => End::Finished,
                    }
                }
            },
        };
        return Ok(Outcome {
            rotation: current,
            keys: rotation.keys,
            end,
        });
    }
}

/// The rotation to follow, which this may have begun or turned round.
async fn start(
    server: &str,
    keys: &Keys,
    request: &Request,
    copies: &Copies,
) -> Result<(Rotation, Start)> {
    let seen = Observation::read(server, keys).await?;
    let (latest, sources) = (seen.rotation(), seen.sources());
    let start = request.start(latest.and_then(|it| it.unfinished.as_ref()))?;
    confirmation::check_skipped(&seen.nodes, &request.skip)?;
    let (present, wanted) = match (start, latest) {
        (Start::Resume, Some(latest)) => (&latest.keys, latest.clone()),
        (Start::Undo, Some(latest)) => (&latest.keys, latest.undone()?),
        _ => {
            let names = request.names();
            confirmation::check_ready(&seen.nodes, &names, &request.skip)?;
            let running = seen.running_keys()?;
            (
                running,
                Rotation::begin(running, latest, names, SystemTime::now())?,
            )
        }
    };
    copies.check(&sources, present, &wanted).await?;
    if start != Start::Resume {
        ensure!(
            seen.propose(&wanted).await? == wanted,
            "another command has taken a step meanwhile"
        );
    }
    Ok((wanted, start))
}

enum Next {
    Step(Box<Rotation>),
    Stop(End),
}

/// What one run remembers of a phase. A later run does all of it again.
#[derive(Default)]
struct Progress {
    is_prepared: bool,
    has_announced_wait: bool,
    confirmed_since: Option<Instant>,
    /// Since when each node has said that its change failed.
    failing: BTreeMap<String, Instant>,
    said: BTreeMap<String, String>,
}

/// Outlasts every failure that may pass. With a `stop`, it does not go on to the next phase.
async fn finish_phase(
    server: &str,
    (rotation, stop): (&Rotation, Option<End>),
    request: &Request,
    copies: &Copies,
) -> Result<Next> {
    let current = rotation.unfinished.as_ref().context("it has ended")?;
    log::info!("phase {}: {}", current.phase, status::purpose(current));
    let (mut progress, mut notice) = (Progress::default(), Notice::default());
    let mut last_success = Instant::now();
    loop {
        let round = async {
            let seen = Observation::read(server, &rotation.keys).await?;
            if let Some(later) = seen.rotation().filter(|it| it.step > rotation.step) {
                copies.update(&seen.sources(), &later.keys).await?;
                return Ok(Some(Next::Step(later.clone().into())));
            }
            seen.spread(rotation).await?;
            if !progress.is_prepared {
                copies.update(&seen.sources(), &rotation.keys).await?;
                in_cluster::begin_phase(&seen.api, current, &rotation.keys).await?;
                progress.is_prepared = true;
            }
            let behind = confirmation::behind(&seen.nodes, rotation, &request.skip)?;
            progress.note(&behind);
            if !progress.has_settled(current) {
                return Ok(None);
            }
            if let Some(end) = stop {
                return Ok(Some(Next::Stop(end)));
            }
            in_cluster::end_phase(&seen.api, current, &rotation.keys).await?;
            let next = seen.propose(&rotation.advanced()?).await?;
            anyhow::Ok(Some(Next::Step(next.into())))
        };
        match round.await {
            Ok(Some(next)) => return Ok(next),
            Ok(None) => last_success = Instant::now(),
            Err(cause) if last_success.elapsed() < QUIET_FAILURE => log::debug!("{cause:#}"),
            Err(cause) if cause.is::<Problems>() => return Err(cause),
            Err(cause) => drop(notice.check::<()>(Err(cause))),
        }
        progress.check_failures(request)?;
        tokio::time::sleep(INTERVAL).await;
    }
}

impl Progress {
    fn note(&mut self, behind: &[Behind]) {
        self.confirmed_since =
            (behind.is_empty()).then(|| self.confirmed_since.unwrap_or_else(Instant::now));
        let failed = Vec::from_iter(behind.iter().filter_map(|it| Some((&it.node, it.failed?))));
        (self.failing).retain(|name, _| failed.iter().any(|(node, _)| *node == name));
        for (node, grace) in failed {
            (self.failing.entry(node.clone())).or_insert_with(|| Instant::now() + grace);
        }
        for Behind { node, reason, .. } in confirmation::notable(behind) {
            if self.said.insert(node.clone(), reason.clone()).as_ref() != Some(reason) {
                log::info!(
                    "{}",
                    printable(&format!("waiting for {node}, which {reason}"))
                );
            }
        }
    }

    fn has_settled(&mut self, current: &Unfinished) -> bool {
        let reloads =
            current.phase == Phase::Reissue && current.names.contains(&KeyName::ServiceAccount);
        if reloads
            && self.confirmed_since.is_some()
            && !std::mem::replace(&mut self.has_announced_wait, true)
        {
            log::info!("waiting a minute for pods to read their new tokens");
        }
        (self.confirmed_since).is_some_and(|since| !reloads || since.elapsed() >= TOKEN_RELOAD)
    }

    fn check_failures(&self, request: &Request) -> Result<()> {
        let failed = self.failing.iter().find(|(_, due)| **due <= Instant::now());
        let Some((node, _)) = failed else {
            return Ok(());
        };
        bail!(
            "{} has rolled this phase back, and `nodeboot ca status` says why; remove the cause, run \
             `nodeboot rollout resume --retry`, and run `{}` again",
            printable(node),
            request.command.line(request.undo),
        )
    }
}
