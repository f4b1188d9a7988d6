//! Putting one step of the loop into the node's status, and into its report for the coordinator.

use std::time::Duration;

use super::observation;
use super::polling::Reading;
use crate::cluster::rollout::report::{Report, Request};
use crate::cluster::rollout::standalone::START_A_COORDINATOR;
use crate::config::NodeConfig;
use crate::config::daemon::Permission;
use crate::daemon::shared_status::SharedStatus;
use crate::daemon::status::{ChangeStatus, Pending, Reason};
use crate::host::saved;
use crate::node::change::decision::{Action, Observation, Published, SlotView};
use crate::node::change::file::ChangeFile;
use crate::node::change::gate::Gate;
use crate::node::change::identity::MOST_DOCUMENTS;
use crate::node::change::probes::{self, Baseline, Failure};
use crate::node::change::state::State;

/// A coordinator answers a request within seconds, if only to say what it waits for.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Shown<'a> {
    pub file: &'a ChangeFile,
    pub seen: &'a Observation<'a>,
    pub action: &'a Action,
    pub baseline: Option<&'a Baseline>,
    pub reading: Option<&'a Reading>,
    pub reboot: Option<&'a Pending>,
    /// What the coordinator says that a request waits for.
    pub obstacle: Option<&'a str>,
    /// Why the config could not be applied.
    pub setback: Option<&'a str>,
}

impl Shown<'_> {
    pub fn put_in(&self, status: &SharedStatus, config: &NodeConfig) {
        let (pending, change) = (self.pending(), self.change());
        let id = |it: &Pending| (it.id.clone(), it.permission);
        let known = status.get().pending.as_ref().map(id);
        let is_news = |it: &&Pending| Some(id(it)) != known && !it.waiting_for.is_empty();
        if let Some(pending) = pending.as_ref().filter(is_news) {
            status.announce(Reason::ChangeWaiting, pending.to_string());
        }
        let report = self.report(config, pending.as_ref(), &change);
        status.update(|status| {
            (status.pending, status.failure) = (pending, self.file.state.failure());
            (status.change, status.report) = (change, Some(report));
        });
    }

    fn pending(&self) -> Option<Pending> {
        let slot =
            || (self.obstacle).map_or("a slot".into(), |obstacle| format!("a slot: {obstacle}"));
        let State::Waiting { target, .. } = &self.file.state else {
            let mut reboot = self.reboot?.clone();
            if reboot.permission == Permission::Slot {
                reboot.waiting_for = slot();
            }
            return Some(reboot);
        };
        let (permission, waiting_for) = match &target.gate {
            Gate::Open => (Permission::Immediate, String::new()),
            Gate::Delay(delay) => {
                let since = std::time::UNIX_EPOCH + Duration::from_secs(self.file.since);
                let at = saved::time(since + *delay);
                (
                    Permission::Immediate,
                    format!("its place in `daemon.spread`, at {at}"),
                )
            }
            Gate::Slot(_) if self.is_unanswered() => (
                Permission::Slot,
                format!("a slot: no coordinator has answered; {START_A_COORDINATOR}"),
            ),
            Gate::Slot(_) => (Permission::Slot, slot()),
            Gate::Held(what) => (Permission::Operator, what.clone()),
        };
        let setback = self.setback.map(|why| format!("a retry: {why}"));
        Some(Pending {
            id: target.change.id.to_string(),
            disruptions: target.disruptions.clone(),
            kubernetes: target.kubernetes.clone(),
            permission,
            waiting_for: setback.unwrap_or(waiting_for),
        })
    }

    /// The node may not read the coordinator's Lease, so it goes by the silence.
    fn is_unanswered(&self) -> bool {
        self.seen.settings.coordinated
            && self.obstacle.is_none()
            && *self.seen.slot == SlotView::None
            && self.seen.elapsed >= ANSWER_TIMEOUT
    }

    fn change(&self) -> ChangeStatus {
        let mut failures = self.seen.failures.to_vec();
        if let (Action::Ask(id), SlotView::Granted(grant)) = (self.action, self.seen.slot) {
            let answer = grant.answer.iter().filter(|answer| answer.id == *id);
            failures.extend(answer.flat_map(|answer| answer.failures.clone()));
        }
        let (failing, mut skipped) = match (&self.file.state, self.baseline) {
            (_, Some(baseline)) => baseline.split(&failures),
            (State::Done { skipped, .. }, None) => (Vec::new(), skipped.clone()),
            _ => Default::default(),
        };
        // A daemon that has yet to poll has found no fault.
        skipped.retain(|it| Some(it) != observation::of_source(None).as_ref());
        let messages =
            |list: Vec<Failure>| list.into_iter().map(|it| probes::describe(&[it])).collect();
        ChangeStatus {
            state: self.file.state.stage(),
            since: self.file.since,
            failing: messages(failing),
            skipped: messages(skipped),
        }
    }

    fn report(
        &self,
        config: &NodeConfig,
        pending: Option<&Pending>,
        change: &ChangeStatus,
    ) -> Report {
        let (state, history) = (&self.file.state, self.seen.history);
        let probe = match self.action {
            Action::Ask(id) => Some(*id),
            _ => None,
        };
        let mut report = Report::of_state(state, self.seen.is_suspended, probe);
        if let Some(reboot) = self.reboot.filter(|it| it.permission == Permission::Slot) {
            report.request = reboot.id.parse().ok().map(|id| Request {
                id,
                kubernetes: None,
                needs_window: config.daemon.reboot_window.is_none(),
            });
        }
        let listed = |what, list: &[String]| {
            (!list.is_empty()).then(|| format!("{what}{}", list.join("; ")))
        };
        // The coordinator's own words for a wait are on the Node already.
        let waiting =
            pending.filter(|it| it.permission != Permission::Slot || self.setback.is_some());
        let progress = report.progress.get_or_insert_default();
        progress.detail = (state.failure())
            .or(waiting.map(|it| it.waiting_for.clone()))
            .or(listed("", &change.failing))
            .or(listed("skipped: ", &change.skipped));
        progress.since = self.file.since;
        progress.generation = history.current().map(|current| current.number);
        // Until the first poll after a restart, the state tells what was published.
        let (documents, is_current) =
            match (self.reading.and_then(|it| it.documents.clone()), state) {
                (Some(documents), _) => {
                    (documents, self.seen.published == Some(&Published::Current))
                }
                (
                    None,
                    State::Idle | State::Done { .. } | State::Verifying(_) | State::Stuck { .. },
                ) => (self.file.documents(history).to_vec(), true),
                (None, _) => {
                    let documents = state.change().map(|it| [&it.added[..], &it.kept].concat());
                    (documents.unwrap_or_default(), false)
                }
            };
        progress.documents = documents.into_iter().rev().take(MOST_DOCUMENTS).collect();
        progress.documents.sort();
        progress.is_current = is_current;
        report
    }
}
