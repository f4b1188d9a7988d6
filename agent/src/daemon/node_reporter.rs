//! Reporting the node's status on its Node, with kubelet's credential: a condition, Events, and the
//! report that rollouts go by.

use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::StatusCode;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::rendered::LastRendered;
use super::shared_status::SharedStatus;
use super::status::{CONDITION, Event, NodeStatus, Phase, brief};
use crate::clients::kubernetes::{Condition, Kubernetes, NODES, Node, node_path, unless};
use crate::cluster::rollout::report::{ATTENTION, REPORT, RETRY, Report};
use crate::cluster::rollout::slot::{Slot, WAITING};
use crate::config::NodeConfig;
use crate::host::{Root, saved};
use crate::model::watched::Watched;
use crate::net::retry::Backoff;
use crate::node::api_access;
use crate::node::change::decision::SlotView;
use crate::node::change::probing;

/// The annotation of a Node that cordoned itself because the cloud was taking it back.
pub const INTERRUPTED: &str = "nodeboot/interrupted";
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(1500);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// The Node is read once in this many health checks, which shows whether the node is cut off.
const CHECKS_PER_LOOK: u32 = 6;

/// What the coordinator and the operator have written on the Node, under the node's latest request.
#[derive(Clone, PartialEq)]
pub struct OwnNode {
    pub slot: SlotView,
    /// What the request waits for.
    pub obstacle: Option<String>,
    /// The rejected generation that is to be tried again.
    pub retry: Option<u64>,
}

impl OwnNode {
    fn of(node: &Node) -> Self {
        let grant = Slot::on(node).and_then(|slot| slot.grant());
        Self {
            slot: grant.map_or(SlotView::None, SlotView::Granted),
            obstacle: node.metadata.annotation(WAITING).map(String::from),
            retry: node
                .metadata
                .annotation(RETRY)
                .and_then(|it| it.parse().ok()),
        }
    }
}

pub async fn run(
    root: &Root,
    config: &NodeConfig,
    status: &SharedStatus,
    rendered: &LastRendered,
    own_node: &watch::Sender<Option<OwnNode>>,
) {
    let (mut changes, mut sent) = (status.subscribe(), 0);
    let mut backoff = Backoff::new(FIRST_RETRY, LAST_RETRY).with_factor(1.5);
    let (interval, mut has_missed) = (config.daemon.check_interval.0 * CHECKS_PER_LOOK, false);
    loop {
        let watched = rendered.watched().await;
        if !watched.joins_cluster() {
            status.update(|status| status.cluster_problems = Some(Vec::new()));
            _ = timeout(LAST_RETRY, changes.changed()).await;
            continue;
        }
        let found = find_node(root, &watched).await;
        let problem = probing::of_node(found.as_ref().map(|it| it.node.as_ref()));
        // One lost request does not make a node that was well unready.
        let is_first_miss = found.is_err() && !std::mem::replace(&mut has_missed, true);
        has_missed &= found.is_err();
        status.update(|status| {
            if !is_first_miss || status.cluster_problems != Some(Vec::new()) {
                status.cluster_problems = Some(problem.into_iter().map(|it| it.message).collect());
            }
        });
        let report = async {
            let Found {
                api,
                node,
                selector,
                version,
            } = found?;
            let node = node.context("kubelet has not registered the Node yet")?;
            let node_status = changes.borrow_and_update().clone();
            let mut report = rollout_report(config, &watched, &node_status);
            if report
                .take_if(|it| !is_wanted(it, &watched, &node))
                .is_some()
            {
                withdraw_report(&api, &node).await?;
            }
            let is_reported = send_report(&api, &node, report.as_ref(), own_node).await?;
            // A quota or a webhook may refuse these, and the node must still see its slot.
            let described = async {
                if node_status.problems.is_some() {
                    update_node(&api, &node, &node_status).await?;
                }
                for event in node_status.events.iter().filter(|it| it.number > sent) {
                    post(&api, &node, event).await?;
                }
                anyhow::Ok(())
            };
            match described.await {
                Ok(()) => sent = node_status.events.last().map_or(sent, |event| event.number),
                Err(cause) => log::debug!("cannot describe the node on its Node: {cause:#}"),
            }
            backoff.reset();
            let awaits_others = !node.status.conditions.is_ready()
                || report.is_some_and(|it| {
                    it.slot_request().is_some() || it.failed || it.stage().is_in_flight()
                });
            let selector = [("fieldSelector", selector.as_str())];
            tokio::select! {
                _ = timeout(interval, changes.changed()) => {}
                () = api.changed(&NODES, &selector, &version, interval), if awaits_others => {}
                () = std::future::ready(()), if !is_reported => {}
            }
            anyhow::Ok(())
        };
        let delay = match report.await {
            Ok(()) => REPORT_INTERVAL,
            Err(cause) => {
                log::debug!("cannot report on the Node: {cause:#}");
                own_node.send_if_modified(|known| known.take().is_some());
                backoff.next_delay().min(interval)
            }
        };
        sleep(delay).await;
    }
}

/// The node's own Node, and what a watch for it needs.
struct Found {
    api: Kubernetes,
    node: Option<Node>,
    selector: String,
    version: String,
}

async fn find_node(root: &Root, watched: &Watched) -> Result<Found> {
    let (api, name) = api_access::connect(root, watched)?;
    let selector = format!("metadata.name={name}");
    let (mut nodes, version) = api.list(&NODES, &[("fieldSelector", &selector)]).await?;
    Ok(Found {
        api,
        node: nodes.pop(),
        selector,
        version,
    })
}

/// `None` until the daemon knows enough.
fn rollout_report(
    config: &NodeConfig,
    watched: &Watched,
    node_status: &NodeStatus,
) -> Option<Report> {
    let is_known = node_status.problems.is_some();
    let mut report = node_status.report.clone().filter(|_| is_known)?;
    let node = config.node.clone();
    (report.pool, report.labels, report.taints) = (node.pool, node.labels, node.taints);
    report.healthy &= node_status.has_working_services && !node_status.interrupted;
    let progress = report.progress.get_or_insert_default();
    progress.detail = progress.detail.as_deref().map(brief);
    progress.config_error = node_status.config_error.as_deref().map(brief);
    progress.poll_interval = config.daemon.poll_interval.0.as_secs();
    progress.version = env!("CARGO_PKG_VERSION").into();
    progress.pause_image.clone_from(&watched.pause_image);
    progress.keys.clone_from(&node_status.keys);
    Some(report)
}

/// A change that turns `daemon.coordinated` off has a slot, and is seen through under it.
fn is_wanted(report: &Report, watched: &Watched, node: &Node) -> bool {
    watched.has_coordinator || report.stage().is_in_flight() && Report::on(node).is_some()
}

/// Or a coordinator would go on counting the node.
async fn withdraw_report(api: &Kubernetes, node: &Node) -> Result<()> {
    let metadata = &node.metadata;
    if metadata
        .annotation(REPORT)
        .or(metadata.label(ATTENTION))
        .is_none()
    {
        return Ok(());
    }
    let patch = json!({"metadata": {"annotations": {REPORT: null}, "labels": {ATTENTION: null}}});
    api.merge(&node_path(&metadata.name), &patch).await
}

/// Says whether the Node had the report already.
///
/// The coordinator takes no granted slot back while the Node asks for it. So a slot is safe to use
/// only if it was read together with that request, and the request has not been withdrawn since.
async fn send_report(
    api: &Kubernetes,
    node: &Node,
    report: Option<&Report>,
    own_node: &watch::Sender<Option<OwnNode>>,
) -> Result<bool> {
    let Some(report) = report else {
        return Ok(true);
    };
    let there = Report::on(node);
    let has_same_request =
        (there.as_ref()).is_some_and(|it| it.slot_request() == report.slot_request());
    let view = has_same_request.then(|| OwnNode::of(node));
    own_node.send_if_modified(|known| std::mem::replace(known, view.clone()) != view);
    if there.as_ref() == Some(report) {
        return Ok(true);
    }
    let metadata =
        json!({"annotations": {REPORT: json!(report).to_string()}, "labels": {ATTENTION: ""}});
    api.merge(
        &node_path(&node.metadata.name),
        &json!({"metadata": metadata}),
    )
    .await?;
    Ok(false)
}

async fn update_node(api: &Kubernetes, node: &Node, node_status: &NodeStatus) -> Result<()> {
    let path = node_path(&node.metadata.name);
    // A spot instance that was only stopped comes back, and so does one from a warm pool.
    if !node_status.interrupted
        && !node_status.standby
        && node.metadata.annotation(INTERRUPTED).is_some()
    {
        let patch = json!({"metadata": {"annotations": {INTERRUPTED: null}}, "spec": {"unschedulable": null}});
        api.merge(&path, &patch).await?;
    }
    let before = node.status.conditions.get(CONDITION);
    if let Some(condition) = condition(node_status, before, &saved::now()) {
        let patch = json!({"status": {"conditions": [condition]}});
        api.merge_by_key(&[&path[..], &["status"]].concat(), &patch)
            .await?;
    }
    Ok(())
}

/// `None` if the Node already has this condition.
fn condition(node_status: &NodeStatus, before: Option<&Condition>, now: &str) -> Option<Value> {
    let (phase, why) = node_status.phase();
    let is_well = node_status.is_healthy()
        && node_status.etcd_errors.is_empty()
        && !matches!(phase, Phase::Interrupted | Phase::RolledBack);
    let unsaid = node_status
        .etcd_errors
        .iter()
        .filter(|error| !why.contains(*error));
    let mut parts = Vec::from_iter([&why].into_iter().chain(unsaid).cloned());
    parts.extend(node_status.config_error.clone());
    parts.extend(
        node_status
            .drift
            .iter()
            .map(|change| format!("drift: {change}")),
    );
    let status = if is_well { "True" } else { "False" };
    let (reason, message) = (format!("{phase:?}"), brief(&parts.join("; ")));
    let unchanged = before.filter(|before| before.status == status);
    if unchanged.is_some_and(|before| before.reason == reason && before.message == message) {
        return None;
    }
    Some(json!({
        "type": CONDITION,
        "status": status,
        "reason": reason,
        "message": message,
        "lastTransitionTime": unchanged.map_or(Some(now), |it| it.last_transition_time.0.as_deref()),
        "lastHeartbeatTime": now,
    }))
}

async fn post(api: &Kubernetes, node: &Node, event: &Event) -> Result<()> {
    // The API server keeps Events for an hour, so an older one would come back as new.
    let at = humantime::parse_rfc3339(&event.at).ok();
    if at.is_some_and(|at| at.elapsed().is_ok_and(|age| age.as_secs() > 3600)) {
        return Ok(());
    }
    let name = &node.metadata.name;
    let stamp = event.at.replace(|c: char| !c.is_ascii_digit(), "");
    let object = json!({
        // The same each time, so that a restarted daemon repeats none.
        "metadata": {"name": format!("{:.200}.nodeboot-{}-{stamp}", name, event.number)},
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.metadata.uid},
        "type": if event.reason.is_warning() { "Warning" } else { "Normal" },
        "reason": event.reason,
        "message": brief(&event.message),
        "source": {"component": "nodeboot", "host": name},
        "firstTimestamp": event.at,
        "lastTimestamp": event.at,
        "count": 1,
    });
    let events = ["api", "v1", "namespaces", "default", "events"];
    unless(&[StatusCode::CONFLICT], api.create(&events, &object).await).map(drop)
}

/// Takes all that the daemon has written off the Node. The daemon must have stopped.
pub async fn clear_node(api: &Kubernetes, name: &str) -> Result<()> {
    let Some(node) = api.node(name).await? else {
        return Ok(());
    };
    withdraw_report(api, &node).await?;
    let patch = json!({"status": {"conditions": [{"type": CONDITION, "$patch": "delete"}]}});
    (api.merge_by_key(&[&node_path(name)[..], &["status"]].concat(), &patch)).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::change::state::Stage;

    #[test]
    fn without_a_coordinator_a_node_reports_only_to_finish_a_change_that_it_has_reported() {
        let reported = json!({"metadata": {"annotations": {REPORT: "{}"}}});
        let reported = serde_json::from_value(reported).unwrap();
        let reports = |has_coordinator, stage, node: &Node| {
            let mut report = Report::default();
            report.progress.get_or_insert_default().stage = stage;
            let watched = Watched {
                has_coordinator,
                ..Watched::default()
            };
            is_wanted(&report, &watched, node)
        };
        assert!(reports(true, Stage::Idle, &Node::default()));
        assert!(reports(false, Stage::Verifying, &reported));
        assert!(!reports(false, Stage::Done, &reported));
        assert!(!reports(false, Stage::Verifying, &Node::default()));
    }

    #[test]
    fn the_condition_is_written_only_when_it_changes_and_keeps_its_time_of_transition() {
        let mut node_status = NodeStatus {
            generation: Some(1),
            problems: Some(Vec::new()),
            cluster_problems: Some(Vec::new()),
            ..NodeStatus::default()
        };
        let first = condition(&node_status, None, "monday").unwrap();
        let first = serde_json::from_value(first).unwrap();
        assert_eq!(condition(&node_status, Some(&first), "tuesday"), None);
        node_status.generation = Some(2);
        assert_eq!(
            condition(&node_status, Some(&first), "tuesday").unwrap()["lastTransitionTime"],
            "monday"
        );
        node_status.problems = Some(vec!["kubelet.service is failed".into()]);
        let ill = condition(&node_status, Some(&first), "tuesday").unwrap();
        assert_eq!(
            [&ill["status"], &ill["reason"], &ill["lastTransitionTime"]],
            ["False", "Degraded", "tuesday"]
        );
    }
}
