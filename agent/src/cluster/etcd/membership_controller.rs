//! The membership loop: observe, decide, take one step.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use log::Level;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use super::health::Problem;
use super::member::{ClusterView, EtcdMember, Server};
use super::membership::{Limits, Observation, Reason, Step, Timers, decide, may_join};
use crate::clients::etcd::Refusal;
use crate::facts::member_state::{ClusterId, MemberState, Stage};
use crate::host::systemd::{Job, Systemd};
use crate::model::etcd::UNIT;
use crate::net::Deadline;
use crate::stored::snapshot_name::Kind;

/// The interval while a change is in progress.
const FAST_INTERVAL: Duration = Duration::from_millis(250);
/// A wait that lasts longer than this is for an operator, and is watched at the usual interval.
const FAST_PERIOD: Duration = Duration::from_secs(60);
/// How often a converge is asked for while etcd should run and does not answer, as after a
/// restore that stopped it and then failed.
const CONVERGE_INTERVAL: Duration = Duration::from_secs(10);
/// Quorum is reported as lost only after this long, since an election or a restart is normal.
const NO_QUORUM_GRACE: Duration = Duration::from_secs(20);
const STOP_TIMEOUT: Duration = Duration::from_secs(120);

/// Runs for ever. `may_start` turns true once starting etcd cannot revive an old epoch.
pub async fn run(member: &EtcdMember, converge: &Notify, may_start: &watch::Sender<bool>) {
    let start = Instant::now();
    let mut timers = Timers::new(Limits {
        replace_after: member.config.replace_after.0,
        learner_deadline: member.config.learner_deadline.0,
        bootstrap_delay: bootstrap_delay(member),
    });
    let (mut last_step, mut changed) = (None, start);
    let (mut launched, mut requested) = (launch(member), start);
    let (mut had_quorum, mut owes_start) = (start, false);
    loop {
        let round = async {
            let _lock = member.disk.lock().await?;
            member.disk.remember_volume()?;
            let view = member.observe().await?;
            if let Some((list, _)) = view.quorum() {
                let names = list.iter().map(|entry| entry.member.clone());
                member.discovery.set_etcd_members(Some(names.collect()));
            }
            report_quorum(member, &view, &mut had_quorum);
            timers.update(&view.seen, start.elapsed());
            let step = decide(&view.seen, &timers);
            let outcome = take(member, &view, &step, &mut timers).await;
            anyhow::Ok((view.seen, step, outcome))
        };
        let (seen, step, outcome) = match round.await {
            Ok(round) => round,
            Err(error) => {
                member.note("membership", Level::Warn, Some(format!("{error:#}")));
                sleep(member.config.interval.0).await;
                continue;
            }
        };
        report(member, &step, &outcome);
        let is_own_step = matches!(step, Step::Remember(_) | Step::Save(_));
        if !is_own_step && has_heard_enough(&seen) {
            may_start.send_replace(true);
        }

        let wanted = launch(member);
        owes_start = is_start_owed(
            owes_start,
            &step,
            seen.own.member_state.as_ref(),
            seen.local.is_some(),
        );
        let is_overdue =
            wanted.is_some() && seen.local.is_none() && requested.elapsed() > CONVERGE_INTERVAL;
        // To a converge, a stopped unit is drift, which a pause or `drift: report` leaves alone.
        if owes_start && is_overdue && wanted == launched {
            start_etcd()
                .await
                .unwrap_or_else(|cause| log::warn!("{cause:#}"));
        }
        if wanted != launched || is_overdue {
            (launched, requested) = (wanted, Instant::now());
            converge.notify_one();
        }
        let is_new_step = last_step.as_ref() != Some(&step);
        // The next step follows at once, unless this one has only been repeated.
        let has_advanced =
            is_own_step || is_new_step && !matches!(step, Step::Idle | Step::Wait(_));
        if is_new_step {
            changed = Instant::now();
        }
        let interval = match step {
            Step::Idle => member.config.interval.0,
            _ if changed.elapsed() > FAST_PERIOD => member.config.interval.0,
            _ => FAST_INTERVAL.min(member.config.interval.0),
        };
        last_step = Some(step);
        if !(has_advanced && outcome.is_ok()) {
            sleep_unless_changed(member, interval).await;
        }
    }
}

/// Whether nodeboot itself has stopped etcd, for a restore or a quarantine, and not seen it since.
fn is_start_owed(was_owed: bool, step: &Step, state: Option<&MemberState>, answers: bool) -> bool {
    matches!(step, Step::AdoptRestored | Step::Quarantine)
        || state.is_some_and(|state| state.paused)
        || was_owed && !answers
}

/// A bucket remembers the cluster by itself. Otherwise every worker must have had time to ask.
fn bootstrap_delay(member: &EtcdMember) -> Duration {
    match member.store.is_shared() {
        true => Duration::ZERO,
        false => member.discovery.rediscovery_time(),
    }
}

fn report_quorum(member: &EtcdMember, view: &ClusterView, had_quorum: &mut Instant) {
    let quorum = view.quorum().is_some();
    if quorum {
        *had_quorum = Instant::now();
    }

    member.health.send_modify(|health| {
        health.quorum = quorum;
        health.database_bytes = view.local().map(|server| server.status.db_size);
    });
    let is_lost = had_quorum.elapsed() > NO_QUORUM_GRACE;
    let problem = is_lost.then(|| Reason::NoQuorum.to_string());
    member.set_problem(Problem::NoQuorum, problem);
}

/// Sleeps, but wakes when a restore writes the member state or the volume comes or goes.
async fn sleep_unless_changed(member: &EtcdMember, interval: Duration) {
    let (before, end) = (member.report(), Instant::now() + interval);
    while Instant::now() < end && member.report() == before {
        tokio::time::sleep_until(end.min(Instant::now() + 2 * FAST_INTERVAL)).await;
    }
}

/// The part of the member state that goes into etcd's config file.
fn launch(member: &EtcdMember) -> Option<String> {
    Some(member.disk.runnable_member_state()?.launch())
}

/// Only a stopped member with data could bring an old quorum back.
fn has_heard_enough(seen: &Observation) -> bool {
    !seen.own.has_data
        || seen.local.is_some()
        || (seen.own.named.iter()).all(|name| seen.reports_of(name).next().is_some())
}

fn report(member: &EtcdMember, step: &Step, outcome: &Result<()>) {
    let (level, text) = match (step, outcome) {
        (_, Err(error)) if Refusal::is_too_early(error) => (
            Level::Info,
            Some(format!("waiting until etcd is ready to {step}")),
        ),
        (_, Err(error)) => (Level::Warn, Some(format!("cannot {step}: {error:#}"))),
        (
            Step::Wait(
                reason @ (Reason::NoQuorum
                | Reason::BootstrappedBefore
                | Reason::JoinedBefore
                | Reason::NoPermit
                | Reason::Keys(_)),
            ),
            _,
        ) => (Level::Warn, Some(reason.to_string())),
        (Step::Wait(reason), _) => (Level::Info, Some(reason.to_string())),
        (Step::Idle, _) => (Level::Info, None),
        _ => {
            log::info!("etcd: done: {step}");
            (Level::Info, None)
        }
    };
    member.note("membership", level, text);
}

async fn take(
    member: &EtcdMember,
    view: &ClusterView,
    step: &Step,
    timers: &mut Timers,
) -> Result<()> {
    let local = || view.local().context("the local etcd does not answer");
    let client = || local().map(|server: &Server| &server.client);
    match step {
        Step::Idle | Step::Wait(_) => Ok(()),
        Step::Remember(cluster_id) => member.disk.remember(cluster_id),
        Step::Bootstrap => {
            let state = MemberState::first(&member.name, new_cluster_id(1)?, Stage::Claiming);
            member.disk.save(&state)
        }
        Step::Claim(cluster_id) => member.store.put_claim(cluster_id).await,
        Step::Save(state) => member.disk.save(state),
        Step::AdoptRestored => {
            let state = view.seen.own.member_state.as_ref();
            let state = state.context("the member state is gone")?;
            stop_etcd().await?;
            member.disk.adopt_restored(&state.cluster_id)?;
            member.disk.save(&state.at(Stage::Starting))
        }
        Step::Quarantine => {
            stop_etcd().await?;
            member.disk.quarantine()
        }
        Step::AddLearner(name) => {
            let url = member.discovery.names.peer_url(name);
            client()?.add_learner(url).await
        }
        Step::Promote(learner) => client()?.promote(learner.id).await,
        Step::SnapshotBefore(lost) => {
            let epoch = view.epoch().context("the member state is gone")?;
            member.snapshot(local()?, epoch, Kind::BeforeChange).await?;
            timers.note_snapshot_before(lost);
            Ok(())
        }
        Step::Remove(entry) => client()?.remove(entry.id).await,
    }
}

/// Not left to a converge, which may fail for reasons that have nothing to do with etcd. Nothing
/// can start it again meanwhile, since its unit asks [`check_may_start`].
pub async fn stop_etcd() -> Result<()> {
    let systemd = Systemd::connect(Deadline::after(STOP_TIMEOUT)).await?;
    let stopped = systemd.run(Job::Stop, UNIT).await;
    stopped.map(drop).context("cannot stop etcd")
}

async fn start_etcd() -> Result<()> {
    let systemd = Systemd::connect(Deadline::after(CONVERGE_INTERVAL)).await?;
    systemd.start_later(UNIT).await
}

pub fn new_cluster_id(epoch: u64) -> Result<ClusterId> {
    random_id().map(|id| ClusterId { epoch, id })
}

pub fn random_id() -> Result<String> {
    crate::pki::random::<16>().map(hex::encode)
}

/// The check before every start of etcd, whoever asked for it. `launch` is the one that its
/// config file was rendered for.
pub async fn check_may_start(member: &EtcdMember, launch: &str) -> Result<()> {
    if member.has_running_duplicate().await {
        member.disk.mark_as_copy()?;
    }
    let state = member.disk.contents()?.runnable();
    let state = state.context("this member's state does not allow etcd to start now")?;
    ensure!(
        state.member == member.name,
        Reason::OtherMembersData(state.member)
    );
    ensure!(
        state.launch() == launch,
        "etcd's config file was written for another member state"
    );
    if let Stage::Joining(identity) = state.stage {
        ensure!(
            may_join(&member.observe().await?.seen, identity),
            "no quorum confirms that this member is a learner that may join"
        );
    }
    Ok(())
}

#[test]
fn etcd_is_started_after_a_restore_or_a_quarantine_and_not_after_an_operators_stop() {
    let starting = MemberState::first("a", new_cluster_id(1).unwrap(), Stage::Starting);
    let interrupted = MemberState {
        paused: true,
        ..starting.clone()
    };
    for (was_owed, step, state, answers, is_owed) in [
        (false, Step::AdoptRestored, &starting, true, true),
        (false, Step::Quarantine, &starting, true, true),
        (
            false,
            Step::Save(starting.clone()),
            &interrupted,
            false,
            true,
        ),
        (true, Step::Idle, &starting, false, true),
        (true, Step::Idle, &starting, true, false),
        (false, Step::Idle, &starting, false, false),
    ] {
        let found = is_start_owed(was_owed, &step, Some(state), answers);
        assert_eq!(found, is_owed, "{step:?}");
    }
}
