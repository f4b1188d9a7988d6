//! `nodeboot coordinator`: the coordinator as a process of its own, for a cluster whose control plane
//! nodeboot does not run.

use std::convert::Infallible;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::StatusCode;
use tokio::time::sleep;

use super::coordinator::{self, Place};
use super::decision::Settings;
use crate::clients::kubeconfig::Access;
use crate::clients::kubernetes::{Kubernetes, Object, unless};
use crate::cluster::RETRY;
use crate::cluster::election::{self, Election};
use crate::config::Problems;
use crate::config::daemon::Daemon;
use crate::config::rollout::Rollout;
use crate::logging::notice::Notice;
use crate::model::addons::coordinator::{
    CONTROL_PLANE_LEASE, NAME, PROBE_NAMESPACE, probe_namespace,
};

/// What an operator can do about a change that waits for an absent coordinator.
pub const START_A_COORDINATOR: &str = "start one with `nodeboot coordinator --print-manifest | \
    kubectl apply -f -`, or run `nodeboot apply` on the node";
/// kubelet replaces a pod's token at least two minutes before it expires.
const CREDENTIAL_INTERVAL: Duration = Duration::from_secs(10);
/// A Lease is renewed every few seconds. The rest allows for a clock that is off.
const LEASE_AGE: Duration = Duration::from_secs(60);

/// `read_access` is called again and again, and `node` is the Node that this process runs on, if any.
pub async fn run(
    read_access: impl Fn() -> Result<Access>,
    rollout: &Rollout,
    node: &str,
) -> Result<Infallible> {
    let connect = || {
        let access = read_access()?;
        anyhow::Ok((Kubernetes::new(&access)?, access))
    };
    let (mut api, mut access) = connect()
        .map_err(|cause| Problems::one(format!("cannot use the credential: {cause:#}")))?;
    let host = nix::unistd::gethostname().unwrap_or_default();
    let identity = format!("{}_{:016x}", host.to_string_lossy(), fastrand::u64(..));
    log::info!("{identity} stands for election at {}", api.server());
    let election = Election::new(NAME, &identity);
    let settings = Settings {
        rollout,
        members: 0,
        poll_interval: Daemon::default().poll_interval.0,
        leader: node,
    };
    loop {
        let renewed = async {
            let mut notice = Notice::default();
            loop {
                sleep(CREDENTIAL_INTERVAL).await;
                let next = notice.check(connect().context("reading the credential again"));
                if let Some(next) = next.filter(|(_, next)| *next != access) {
                    return next;
                }
            }
        };
        // The coordinator can be cancelled at any point.
        (api, access) = tokio::select! {
            refusal = coordinate(&api, settings, &election) => return refusal,
            next = renewed => next,
        };
    }
}

async fn coordinate(
    api: &Kubernetes,
    settings: Settings<'_>,
    election: &Election,
) -> Result<Infallible> {
    let mut notice = Notice::default();
    loop {
        let lease = election::lease(api, CONTROL_PLANE_LEASE).await;
        match notice.check(lease.context("asking who runs the control plane")) {
            // Two coordinators would each grant a pool's slots.
            Some(Some(_)) => bail!(Problems::one(format!(
                "nodeboot runs this cluster's control plane, which has the Lease \
                 kube-system/{CONTROL_PLANE_LEASE} and coordinates rollouts itself; set their pace \
                 with `controlPlane.rollout`"
            ))),
            Some(None) => break,
            None => sleep(RETRY).await,
        }
    }
    let created = create_probe_namespace(api).await;
    notice
        .check(created.with_context(|| format!("test Pods need the namespace {PROBE_NAMESPACE}")));
    let halts = AtomicU64::default();
    loop {
        tokio::join!(
            election.run(api),
            coordinator::run(Place::Standalone, settings, api, election, &halts)
        );
    }
}

/// The manifest has it, but a coordinator with a kubeconfig needs no manifest.
async fn create_probe_namespace(api: &Kubernetes) -> Result<()> {
    let path = ["api", "v1", "namespaces", PROBE_NAMESPACE];
    if api.get::<Object>(&path).await?.is_none() {
        let created = api.create(&path[..3], &probe_namespace()).await;
        unless(&[StatusCode::CONFLICT], created)?;
    }
    Ok(())
}

/// Whether the cluster needs this coordinator, and none runs. It is not if the Leases may not be read.
pub async fn is_missing(api: &Kubernetes) -> Result<bool> {
    let asked = async {
        let renewed = (election::lease(api, NAME).await?).and_then(|it| it.spec.renew_time.parse());
        let is_held = renewed.is_some_and(|at| at.elapsed().unwrap_or_default() < LEASE_AGE);
        Ok(!is_held && election::lease(api, CONTROL_PLANE_LEASE).await?.is_none())
    };
    Ok(unless(&[StatusCode::FORBIDDEN], asked.await)? == Some(true))
}
