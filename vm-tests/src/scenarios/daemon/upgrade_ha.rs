//! Three control-plane nodes and two pools get a new Kubernetes, with all that could stall a rollout
//! in its way.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::upgrade::{MIN_AVAILABLE, OLD, deploy};
use crate::bench::https::Client;
use crate::cluster::fleet::{Fleet, Layout, SLOT};
use crate::cluster::{MEMBERS, Overview, Writer};
use crate::guest::Guest;
use crate::lab::Lab;
use crate::payload::{Image, KUBERNETES};
use crate::process::Run;
use crate::scenarios::ha::failover::LONGEST_GAP;
use crate::scenarios::ha::now;
use crate::wait::{in_parallel, wait_for};

/// Both of `blue` may be away at once, so only the canary's rule keeps them apart. In `green` one
/// may, so a paused or dead node that counted would stop the pool.
const POOLS: [(&str, [&str; 2]); 2] = [("blue", ["w1", "w2"]), ("green", [PAUSED, "w4"])];
const PAUSED: &str = "w3";
const DEAD: &str = "dead";
const LONGEST_ROLLOUT: Duration = Duration::from_secs(1200);

pub fn run(lab: &Lab) -> Result<()> {
    let fleet = &start(lab)?;
    let [first, _, paused, last] = &fleet.workers[..] else {
        anyhow::bail!("there are not four workers");
    };
    let pinned = lab.step(
        "a Deployment has a PodDisruptionBudget, and another tolerates the cordon",
        || {
            deploy(&fleet.kubectl)?;
            pin_a_pod(fleet, first)
        },
    )?;
    let writer = Writer::on(first.clone(), &fleet.admin_kubeconfig()?, 2)?;
    let began = now();

    lab.step(
        "all ask for a slot; one worker is paused, and a Node is long dead",
        || {
            fleet.nodeboot("rollout pause").run()?;
            fleet.publish(&json!({"versions": {"kubernetes": KUBERNETES}}))?;
            in_parallel(fleet.nodes(), |node| node.wait_for_change_state("waiting"))?;
            fleet.wait_until_listed(
                "the coordinator has seen all requests",
                fleet.nodes(),
                |it| it["reason"].to_string().contains("the rollout is paused"),
            )?;
            paused.run("nodeboot pause")?;
            fleet.wait_until_listed("the worker is paused", [paused], |it| {
                it["change"] == "paused"
            })?;
            add_dead_twin(fleet, last)
        },
    )?;
    let mut observer = Observer::new(fleet)?;
    lab.step("the control plane goes one by one, then each pool's canary alone, over a change of coordinator", || {
        fleet.nodeboot("rollout resume").run()?;
        observer.watch(&[PAUSED, DEAD])?;
        ensure!(observer.handover == Handover::Done, "the coordinator has not changed: {:?}", observer.handover);
        let now = pinned_pod(fleet)?;
        ensure!(now != pinned, "the pod that tolerates the cordon was not evicted");
        Ok(())
    })?;
    lab.step("the paused worker upgrades after `resume`", || {
        paused.run("nodeboot resume")?;
        observer.watch(&[DEAD])?;
        let all = BTreeSet::from_iter(fleet.nodes().map(|node| node.name().to_owned()));
        ensure!(
            observer.cordoned == all,
            "only {:?} were cordoned",
            observer.cordoned
        );
        fleet.wait_until_listed("all are current and ready", fleet.nodes(), |it| {
            it["change"] == "current" && it["health"] == "ready"
        })?;
        for client in &mut observer.clients {
            let about = client.json("/version")?;
            ensure!(
                about["gitVersion"].to_string().contains(KUBERNETES),
                "{} runs {about}",
                client.to
            );
        }
        Overview::with_voters(&fleet.control_plane, &MEMBERS)
    })?;
    lab.step(
        "no acknowledged write is lost, and no gap is longer than a failover",
        || {
            writer.wait_for_more()?;
            Writer::expect_listed(
                |arguments| fleet.kubectl.run(arguments),
                &writer.acknowledged()?,
            )?;
            let gap = writer.longest_gap_since(began)?;
            println!("           the longest time without a write was {gap:.1} s");
            ensure!(
                gap <= LONGEST_GAP,
                "the worker was without the API for {gap:.1} s"
            );
            Ok(())
        },
    )
}

fn start(lab: &Lab) -> Result<Fleet<'_>> {
    lab.payload.kubernetes(OLD)?;
    let images = [OLD, KUBERNETES].map(Image::control_plane).concat();
    let pools = json!({"blue": {"maxUnavailable": 2}, "green": {"maxUnavailable": 1}});
    let layout = Layout {
        peers: &MEMBERS[1..],
        shared: json!({"versions": {"kubernetes": OLD}, "daemon": {"driftInterval": "5m", "checkInterval": "5s"}}),
        control_plane: json!({"images": lab.payload.images(&images)?, "controlPlane": {"rollout": {"pools": pools}}}),
        ..Layout::default()
    };
    let mut fleet = Fleet::start(lab, layout)?;
    let workers = POOLS
        .iter()
        .flat_map(|(pool, names)| names.map(|name| (*pool, name)));
    fleet.workers = lab.step("two pools of two workers join", || {
        Overview::with_voters(&fleet.control_plane, &MEMBERS)?;
        in_parallel(workers, |(pool, name)| {
            let worker = lab.boot(name)?;
            fleet.amend(&worker, &json!({"node": {"pool": pool}}))?;
            fleet.add_worker(&worker, "none")?;
            worker.wait_for_phase("ready").map(|_| worker)
        })
    })?;
    Ok(fleet)
}

/// Its replacement comes back to the node in the middle of the drain. Returns the pod's UID.
fn pin_a_pod(fleet: &Fleet, worker: &Guest) -> Result<Value> {
    let labels = json!({"app": "pinned"});
    let pod = json!({
        "nodeSelector": {"kubernetes.io/hostname": worker.name()},
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "pinned", "image": Image::Busybox.name()}],
    });
    fleet.kubectl.apply(&json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "pinned"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    }))?;
    pinned_pod(fleet)
}

fn pinned_pod(fleet: &Fleet) -> Result<Value> {
    wait_for("the pinned pod runs", 120, || {
        let pods = fleet.kubectl.get("pods --selector=app=pinned")?;
        let pod = items(&pods).find(|pod| serves(pod));
        Ok(pod.with_context(|| pods.to_string())?["metadata"]["uid"].clone())
    })
}

/// The Node that a machine like `worker` would have left behind, had it died while it waited.
fn add_dead_twin(fleet: &Fleet, worker: &Guest) -> Result<()> {
    let node = fleet.kubectl.get(&format!("node/{}", worker.name()))?;
    let report = &node["metadata"]["annotations"]["nodeboot/report"];
    ensure!(report.is_string(), "the worker has no report: {node}");
    let long_ago = "2020-01-01T00:00:00Z";
    let ready = json!({
        "type": "Ready", "status": "Unknown", "reason": "NodeStatusUnknown",
        "lastHeartbeatTime": long_ago, "lastTransitionTime": long_ago,
    });
    let dead = json!({
        "metadata": {"name": DEAD, "annotations": {"nodeboot/report": report}},
        "status": {"conditions": [ready], "nodeInfo": node["status"]["nodeInfo"]},
    });
    let address = fleet.control_plane.address().v4();
    Client::of_api(&fleet.admin_kubeconfig()?, address)?.create("/api/v1/nodes", "", &dead)?;
    let listed = fleet.listed_nodes()?;
    let is_dead = |it: &Value| it["name"] == DEAD && it["change"] == "unknown";
    ensure!(
        listed.iter().any(is_dead),
        "`nodeboot nodes` lists {listed:#?}"
    );
    Ok(())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list["items"].as_array().into_iter().flatten()
}

fn serves(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_null()
        && pod["status"]["containerStatuses"][0]["ready"] == true
}

#[derive(Debug)]
struct Node {
    name: String,
    has_slot: bool,
    is_cordoned: bool,
    is_new: bool,
}

impl Node {
    fn of(node: &Value) -> Self {
        Self {
            name: node["metadata"]["name"].as_str().unwrap_or_default().into(),
            has_slot: node["metadata"]["labels"][SLOT].is_string(),
            is_cordoned: node["spec"]["unschedulable"] == true,
            is_new: node["status"]["nodeInfo"]["kubeletVersion"] == format!("v{KUBERNETES}"),
        }
    }

    fn is_away(&self) -> bool {
        self.has_slot || self.is_cordoned
    }

    fn is_done(&self) -> bool {
        self.is_new && !self.is_away()
    }
}

/// Fails at any breach of the order. `left_out` must not be touched.
fn check_order(nodes: &[Node], left_out: &[&str]) -> Result<()> {
    let count = |names: &[&str], is: fn(&Node) -> bool| {
        (nodes
            .iter()
            .filter(|node| names.contains(&&*node.name) && is(node)))
        .count()
    };
    ensure!(
        count(left_out, |it| it.is_away() || it.is_new) == 0,
        "one of {left_out:?} has had a turn"
    );
    ensure!(
        count(&MEMBERS, Node::is_away) <= 1,
        "two control-plane nodes are away"
    );
    for (pool, names) in &POOLS {
        let away = count(names, Node::is_away);
        ensure!(
            away == 0 || count(&MEMBERS, Node::is_done) == MEMBERS.len(),
            "{pool} has begun before the control plane has ended"
        );
        ensure!(
            away <= 1 || count(names, Node::is_done) > 0,
            "the canary of {pool} is not alone"
        );
    }
    Ok(())
}

/// The change of coordinator that the scenario forces while a worker has a slot.
#[derive(Debug, PartialEq)]
enum Handover {
    Due,
    /// This member's daemon is stopped.
    From(String),
    Done,
}

struct Observer<'a> {
    fleet: &'a Fleet<'a>,
    /// One for each API server, since any of them may be away.
    clients: Vec<Client>,
    cordoned: BTreeSet<String>,
    handover: Handover,
}

impl<'a> Observer<'a> {
    fn new(fleet: &'a Fleet) -> Result<Self> {
        let kubeconfig = fleet.admin_kubeconfig()?;
        let client = |member: &Guest| Client::of_api(&kubeconfig, member.address().v4());
        Ok(Self {
            fleet,
            clients: fleet.members().map(client).collect::<Result<_>>()?,
            cordoned: BTreeSet::new(),
            handover: Handover::Due,
        })
    }

    fn get(&mut self, path: &str) -> Result<Value> {
        wait_for(&format!("an API server answers for {path}"), 60, || {
            let answer = self.clients[0].json(path);
            answer.inspect_err(|_| self.clients.rotate_left(1))
        })
    }

    /// Looks at the cluster until every node but `left_out` has the new version.
    fn watch(&mut self, left_out: &[&str]) -> Result<()> {
        let began = Instant::now();
        loop {
            let nodes = Vec::from_iter(items(&self.get("/api/v1/nodes")?).map(Node::of));
            check_order(&nodes, left_out).with_context(|| format!("among {nodes:#?}"))?;
            let pods = self.get("/api/v1/namespaces/default/pods?labelSelector=app%3Dweb")?;
            let serving = items(&pods).filter(|pod| serves(pod)).count();
            ensure!(
                serving >= MIN_AVAILABLE,
                "only {serving} pods serve, with {nodes:#?}"
            );
            let cordoned = nodes.iter().filter(|node| node.is_cordoned);
            self.cordoned.extend(cordoned.map(|node| node.name.clone()));
            self.hand_over(&nodes)?;
            if (nodes.iter()).all(|node| node.is_done() || left_out.contains(&&*node.name)) {
                return Ok(());
            }
            if began.elapsed() > LONGEST_ROLLOUT {
                let status = self.fleet.nodeboot("rollout status").outcome()?;
                anyhow::bail!(
                    "the rollout has not ended: {nodes:#?}\n{}{}",
                    status.stdout,
                    status.stderr
                );
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    fn hand_over(&mut self, nodes: &[Node]) -> Result<()> {
        let is_busy_worker = |node: &Node| node.has_slot && !MEMBERS.contains(&&*node.name);
        if self.handover == Handover::Done
            || !nodes.iter().any(is_busy_worker) && self.handover == Handover::Due
        {
            return Ok(());
        }
        let lease =
            self.get("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/nodeboot")?;
        let holder = lease["spec"]["holderIdentity"].as_str().unwrap_or_default();
        let systemctl = |verb: &str, name: &str| {
            let member = self.fleet.members().find(|member| member.name() == name);
            let member = member.with_context(|| format!("no member is named {name:?}: {lease}"))?;
            member.run(&format!("systemctl {verb} nodeboot"))
        };
        self.handover = match &self.handover {
            Handover::Due => systemctl("stop", holder).map(|_| Handover::From(holder.into()))?,
            Handover::From(former) if former != holder => {
                systemctl("start", former).map(|_| Handover::Done)?
            }
            _ => return Ok(()),
        };
        Ok(())
    }
}
