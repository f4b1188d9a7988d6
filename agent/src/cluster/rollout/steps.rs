//! Taking the coordinator's step for one node.

use anyhow::Result;
use serde_json::{Value, json};

use super::decision::Step;
use super::probing::{self, Endpoint, Probing};
use super::report::{ATTENTION, Report};
use super::slot::{Now, Phase, RECORD, SLOT, Slot, WAITING};
use super::summary::{NodeSummary, Readiness};
use super::{drain, labels_and_taints};
use crate::clients::kubernetes::{Kubernetes, Node, node_path};
use crate::node::change::probes::{self, Answer, Failure, ProbeId};

/// On a Node that the rollout cordoned. One that an administrator cordoned stays so.
const CORDONED: &str = "node-restriction.kubernetes.io/nodeboot-cordoned";
/// For this many seconds, a test Pod that has not started is not worth a message.
const USUAL_POD_START: u64 = 10;

/// The parts of a Node that are needed to act on it, and not to decide.
pub struct PatchState {
    is_cordoned: bool,
    is_cordoned_by_us: bool,
    has_attention: bool,
    waiting: String,
    version: String,
    endpoint: Endpoint,
    /// As JSON text. In a new cluster every Node has one, and a `Value` is far larger.
    label_patch: Option<String>,
}

impl PatchState {
    pub fn of(node: &Node) -> Self {
        let metadata = &node.metadata;
        let label_patch = Report::on(node).and_then(|it| labels_and_taints::patch(node, &it));
        Self {
            is_cordoned: node.spec.unschedulable,
            is_cordoned_by_us: metadata.label(CORDONED).is_some(),
            has_attention: metadata.label(ATTENTION).is_some(),
            waiting: metadata.annotation(WAITING).unwrap_or_default().into(),
            version: metadata.resource_version.clone(),
            endpoint: Endpoint::of(node),
            label_patch: label_patch.map(|patch| patch.to_string()),
        }
    }
}

pub async fn take(
    api: &Kubernetes,
    node: &NodeSummary,
    state: &PatchState,
    step: &Step,
    namespace: &str,
    witnesses: &[&str],
    now: Now,
) -> Result<()> {
    let this = Patcher {
        api,
        node,
        state,
        namespace,
        witnesses,
    };
    if let Some(label_patch) = &state.label_patch {
        match api
            .merge(&node_path(&node.name), &label_patch.parse()?)
            .await
        {
            // Its failure must not hold up a slot.
            Err(cause) if *step != Step::Nothing => {
                log::debug!(
                    "cannot set the labels and taints of {}: {cause:#}",
                    node.name
                )
            }
            // The Node has a new resource version, so the step waits for the next round.
            outcome => return outcome,
        }
    }
    match (step, &node.slot) {
        (Step::Wait(obstacle), _) => this.set_waiting(obstacle).await,
        (Step::Defer(obstacle), _) if state.has_attention => {
            this.clear_attention(Some(obstacle)).await
        }
        (Step::Defer(obstacle), _) => this.set_waiting(obstacle).await,
        (Step::Start(slot), _) => {
            log::info!("{} has a rollout slot", node.name);
            this.set_slot(slot).await
        }
        (Step::Drain, Some(slot)) => this.drain(slot, now).await,
        (Step::Baseline, Some(slot)) => this.baseline(slot, now).await,
        (Step::Probe { id, follows_outage }, Some(slot)) => {
            this.answer(slot, *id, *follows_outage).await
        }
        (Step::Release, _) => this.release().await,
        // A node that has fallen silent sends a new report when it is back, or the next resync finds it.
        (Step::Nothing, None) if state.has_attention => this.clear_attention(None).await,
        _ => Ok(()),
    }
}

struct Patcher<'a> {
    api: &'a Kubernetes,
    node: &'a NodeSummary,
    state: &'a PatchState,
    /// For [`Probing::namespace`].
    namespace: &'a str,
    /// For [`Probing::witnesses`].
    witnesses: &'a [&'a str],
}

impl Patcher<'_> {
    /// Fails if the Node has changed since it was listed, as by a new report.
    async fn patch(&self, labels: Value, annotations: Value, spec: Value) -> Result<()> {
        let version = &self.state.version;
        let metadata =
            json!({"resourceVersion": version, "labels": labels, "annotations": annotations});
        let patch = json!({"metadata": metadata, "spec": spec});
        self.api.merge(&node_path(&self.node.name), &patch).await
    }

    async fn set_waiting(&self, waiting: &str) -> Result<()> {
        match waiting == self.state.waiting {
            true => Ok(()),
            false => {
                self.patch(json!({}), json!({WAITING: waiting}), json!({}))
                    .await
            }
        }
    }

    async fn clear_attention(&self, waiting: Option<&str>) -> Result<()> {
        (self.patch(
            json!({ATTENTION: null}),
            json!({WAITING: waiting}),
            json!({}),
        ))
        .await
    }

    async fn set_slot(&self, slot: &Slot) -> Result<()> {
        // A deferred request has lost the label that keeps the rounds frequent.
        let (mut labels, mut spec) = (json!({SLOT: slot.label(), ATTENTION: ""}), json!({}));
        if slot.phase == Phase::Draining && !self.state.is_cordoned {
            (labels[CORDONED], spec["unschedulable"]) = (json!(""), json!(true));
        }
        let waiting = match slot.phase {
            Phase::Draining => Some("the eviction of its pods"),
            Phase::Probing => Some("the coordinator's probes"),
            Phase::Granted => None,
        };
        let annotations = json!({RECORD: json!(slot.record).to_string(), WAITING: waiting});
        self.patch(labels, annotations, spec).await
    }

    /// The pods are listed a round after the cordon, so that the scheduler has noticed it.
    async fn drain(&self, slot: &Slot, now: Now) -> Result<()> {
        if !self.state.is_cordoned {
            return self.set_slot(&slot.with(|it| it.pods = None)).await;
        }
        let mut pods = drain::pods_on(self.api, &self.node.name).await?;
        match slot.record.as_ref().and_then(|record| record.pods.as_ref()) {
            // A pod that tolerates the cordon may come back to the node, and is not chased.
            Some(listed) => pods.retain(|pod| listed.contains(&pod.uid)),
            None if pods.is_empty() => {}
            None => {
                let listed = pods.iter().map(|pod| pod.uid.clone()).collect();
                return self.set_slot(&slot.with(|it| it.pods = Some(listed))).await;
            }
        }
        match drain::evict(self.api, pods).await {
            Some(obstacle) => self.set_waiting(&obstacle).await,
            None => {
                log::info!("{} is drained", self.node.name);
                self.set_slot(&slot.after_drain(now)).await
            }
        }
    }

    /// `known` is what the last round has found.
    async fn probe(
        &self,
        slot: &Slot,
        purpose: Option<ProbeId>,
        known: &[Failure],
    ) -> Result<Vec<Failure>> {
        let most_pods = slot.record.as_ref().map_or(0, |record| record.most_pods);
        let probing = Probing {
            node: self.node,
            endpoint: &self.state.endpoint,
            namespace: self.namespace,
            witnesses: self.witnesses,
            has_fewer_places: self.node.most_pods < most_pods,
            known,
        };
        probing
            .run(self.api, &format!("{} {purpose:?}", slot.id))
            .await
    }

    async fn baseline(&self, slot: &Slot, now: Now) -> Result<()> {
        let failures = self.probe(slot, None, &[]).await?;
        let waiting = format!("the coordinator's probes: {}", probes::describe(&failures));
        let next = slot.after_baseline(failures, self.node.readiness == Readiness::Ready, now);
        if next.phase == Phase::Granted {
            self.set_slot(&next).await?;
            log::info!("{} may go ahead", self.node.name);
            probing::delete_pods(self.api, self.namespace, &self.node.name).await
        } else if next != *slot {
            self.set_slot(&next).await
        } else if slot.age(now.time) >= USUAL_POD_START {
            self.set_waiting(&waiting).await
        } else {
            Ok(())
        }
    }

    async fn answer(&self, slot: &Slot, id: ProbeId, follows_outage: bool) -> Result<()> {
        let last = slot
            .record
            .as_ref()
            .and_then(|record| record.answer.as_ref());
        let known = last
            .filter(|last| last.id == id)
            .map_or(&[][..], |last| &last.failures);
        let failures = self.probe(slot, Some(id), known).await?;
        let answer = Answer {
            id,
            failures,
            follows_outage,
        };
        match last == Some(&answer) {
            true => Ok(()),
            false => {
                self.set_slot(&slot.with(|it| it.answer = Some(answer)))
                    .await
            }
        }
    }

    async fn release(&self) -> Result<()> {
        probing::delete_pods(self.api, self.namespace, &self.node.name).await?;
        let spec = match self.state.is_cordoned_by_us {
            true => json!({"unschedulable": null}),
            false => json!({}),
        };
        let (labels, annotations) = (
            json!({SLOT: null, CORDONED: null}),
            json!({RECORD: null, WAITING: null}),
        );
        self.patch(labels, annotations, spec).await?;
        log::info!("the rollout slot of {} is released", self.node.name);
        Ok(())
    }
}
