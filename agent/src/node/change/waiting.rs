//! Waiting until the node is healthy, for `apply --wait` and the commands that make a node.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::probes::{self, Baseline, Failure, Probe};
use super::probing;
use crate::config::saved::Loaded;
use crate::logging::notice::Notice;
use crate::net::Deadline;
use crate::node::health::HealthChecker;
use crate::node::{Machine, generations, pause, plan, readiness};

const INTERVAL: Duration = Duration::from_secs(1);
/// How long after the health deadline the daemon's verdict may come.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(60);

/// Until then, failing probes are what any new node has, and would only alarm.
const USUAL_START: Duration = Duration::from_secs(90);

#[derive(Clone, Copy)]
pub enum Goal {
    /// kubelet has registered the Node. The cluster may have no pod network yet.
    Registered,
    /// Every probe passes, also one that failed before.
    Healthy,
    /// They have also gone on passing, and the daemon, if there is one, has found the generation good.
    Verified,
}

pub async fn until(
    goal: Goal,
    machine: &Machine,
    loaded: &Loaded,
    deadline: Deadline,
) -> Result<()> {
    let (root, settings) = (&machine.root, &loaded.config.daemon);
    let number = generations::history(root)?.current().map(|it| it.number);
    let watched = plan::diff(machine, loaded, deadline).await?.watched;
    let limit = settings.health_deadline.0 + settings.healthy_for.0 + VERDICT_TIMEOUT;
    let deadline = deadline.or_after(limit);
    let (mut checker, mut notice) = (HealthChecker::default(), Notice::default());
    let (began, mut passing_since) = (Instant::now(), None);
    loop {
        let history = generations::history(root)?;
        let generation = (history.generations.iter()).find(|it| Some(it.number) == number);
        if let Some(failure) = generation.and_then(|it| it.failure()) {
            bail!("{failure}");
        }
        let mut failures = probing::of_health(&checker.local_problems(&watched).await);
        failures.extend(probing::beyond_health(root, &watched, None).await);
        if let Goal::Registered = goal {
            failures.retain(|it| !Baseline::of_new_node().skips(&it.probe));
        }
        let since = passing_since.unwrap_or_else(Instant::now);
        passing_since = failures.is_empty().then_some(since);
        let is_proved = match goal {
            Goal::Registered | Goal::Healthy => true,
            Goal::Verified if loaded.config.has_daemon() && pause::current(root).is_none() => {
                generation.is_some_and(|it| !it.is_unverified())
            }
            Goal::Verified => since.elapsed() >= settings.healthy_for.0,
        };
        match (failures.is_empty(), is_proved) {
            (true, true) => return Ok(()),
            (true, false) => failures.push(Failure::new(Probe::Run, "it is still being verified")),
            (false, _) => {}
        }
        let missing = match goal {
            Goal::Healthy => readiness::missing_images(&loaded.config, &watched).await,
            Goal::Registered | Goal::Verified => Vec::new(),
        };
        // All other failures follow from that.
        let why = match &missing[..] {
            [] => probes::describe(&failures),
            _ => format!("containerd has yet to pull {}", missing.join(", ")),
        };
        if deadline.remaining().is_some_and(|left| left < INTERVAL) {
            bail!("the config is applied, but the node has not proved healthy: {why}");
        }
        let why = match goal {
            Goal::Registered | Goal::Healthy
                if missing.is_empty() && began.elapsed() < USUAL_START =>
            {
                first_step(&failures).into()
            }
            _ => why,
        };
        notice.say(log::Level::Info, format!("waiting for the node: {why}"));
        tokio::time::sleep(INTERVAL).await;
    }
}

/// What a new node does first of all that it has not done yet.
fn first_step(failures: &[Failure]) -> &'static str {
    let fails = |probe: Probe| failures.iter().any(|it| it.probe == probe);
    if fails(Probe::OwnApiServer) {
        "the control plane is starting"
    } else if fails(Probe::Service) {
        "its services are starting"
    } else if fails(Probe::Api) {
        "kubelet is registering it"
    } else {
        "it is turning Ready"
    }
}
