//! The elected leader's loop for rollouts: it lists the Nodes, decides, and acts on each.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use reqwest::StatusCode;

use super::control::Control;
use super::decision::{self, ForeignControlPlane, Settings, Step};
use super::probing;
use super::report::ATTENTION;
use super::slot::Now;
use super::steps::{self, PatchState};
use super::summary::NodeSummary;
use crate::clients::kubernetes::{Kubernetes, NODES, Node, unless};
use crate::cluster::RESYNC;
use crate::cluster::election::Election;
use crate::host::saved;
use crate::logging::notice::Notice;
use crate::model::addons::coordinator::PROBE_NAMESPACE;

const INTERVAL: Duration = Duration::from_secs(3);
/// While a node has a slot, each of its steps waits for a round.
const BUSY_INTERVAL: Duration = Duration::from_secs(1);
/// A probe may take seconds, and a wave may have hundreds of nodes.
const CONCURRENT_STEPS: usize = 32;

/// Where the coordinator runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// In the daemon of a control-plane node.
    ControlPlane,
    /// As `nodeboot coordinator`.
    Standalone,
}

/// How the last round left things.
struct LastRound {
    ended: Instant,
    control: Control,
    /// A node has a slot, or waits for another node.
    is_busy: bool,
    has_slots: bool,
}

/// `halts` gets the number of halts while this node leads, and 0 otherwise.
pub async fn run(
    place: Place,
    settings: Settings<'_>,
    api: &Kubernetes,
    election: &Election,
    halts: &AtomicU64,
) {
    let (mut notice, mut last) = (Notice::default(), None::<LastRound>);
    loop {
        if election.term().is_none() {
            halts.store(0, Ordering::Relaxed);
        }
        election.won().await;
        let began = Instant::now();
        let checked = async {
            let control = Control::read(api).await?;
            halts.store(control.halts.len() as u64, Ordering::Relaxed);
            let is_settled = |it: &LastRound| {
                !it.is_busy && it.control == control && it.ended.elapsed() < RESYNC
            };
            if !last.as_ref().is_some_and(is_settled) || api.has_any(&NODES, ATTENTION).await? {
                last = None;
                last = Some(round(place, settings, api, election, &control).await?);
            }
            anyhow::Ok(())
        };
        notice.check(checked.await.context("coordinating the rollout"));
        let has_slots = last.as_ref().is_some_and(|it| it.has_slots);
        let interval = if has_slots { BUSY_INTERVAL } else { INTERVAL };
        // In a large cluster, listing the Nodes takes no more than half of the time.
        tokio::time::sleep(interval.max(began.elapsed().min(2 * INTERVAL))).await;
    }
}

async fn round(
    place: Place,
    settings: Settings<'_>,
    api: &Kubernetes,
    election: &Election,
    recorded: &Control,
) -> Result<LastRound> {
    let term = election.term();
    let now = Now {
        time: saved::unix_time(),
        term: election.term_id(),
    };
    let mut all = (Vec::new(), Vec::new());
    let mut foreign = match place {
        Place::ControlPlane => None,
        Place::Standalone => Some(ForeignControlPlane::new(api.version().await?)),
    };
    // A Node with neither a report nor a slot is not nodeboot's, and gets no step.
    let observe = |node: Node| {
        if let Some(foreign) = &mut foreign {
            foreign.observe(&node);
        }
        all.extend(NodeSummary::of(&node, now.time).map(|it| (it, PatchState::of(&node))));
    };
    api.visit(&NODES, &[], observe).await?;
    let (nodes, states): (Vec<_>, Vec<_>) = all;

    let control = recorded.updated(&nodes, now.time);
    if control != *recorded {
        for halt in control
            .halts
            .iter()
            .filter(|it| !recorded.halts.contains(it))
        {
            log::warn!("the rollout is halted by {}: {}", halt.node, halt.cause);
        }
        control.save_halts(api).await?;
    }

    let steps = decision::decide(&nodes, foreign.as_ref(), &control, settings, now);
    let (namespace, witnesses) = match place {
        Place::ControlPlane => ("kube-system", probing::witnesses(&nodes)),
        Place::Standalone => (PROBE_NAMESPACE, Vec::new()),
    };
    let take = async |index: usize| {
        // Another leader may have granted slots that this list does not show.
        election.ensure_leads(term)?;
        let (node, state, step) = (&nodes[index], &states[index], &steps[index]);
        let witnesses = if node.name == settings.leader {
            &witnesses[..]
        } else {
            &[]
        };
        let taken = steps::take(api, node, state, step, namespace, witnesses, now).await;
        // A Node that has changed or gone is seen again in the next round.
        let taken = unless(&[StatusCode::CONFLICT, StatusCode::NOT_FOUND], taken);
        taken
            .map(drop)
            .with_context(|| format!("the node {}", node.name))
    };
    let taken = stream::iter(0..nodes.len()).map(&take);
    let first_error = async |first: Result<()>, next| first.and(next);
    (taken
        .buffer_unordered(CONCURRENT_STEPS)
        .fold(Ok(()), first_error))
    .await?;
    let has_slots = steps.iter().any(|step| matches!(step, Step::Start(_)))
        || nodes.iter().any(|node| node.uses_slot(now.time));
    Ok(LastRound {
        ended: Instant::now(),
        control,
        is_busy: has_slots || steps.iter().any(|step| matches!(step, Step::Wait(_))),
        has_slots,
    })
}
