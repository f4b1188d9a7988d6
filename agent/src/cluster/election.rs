//! Leader election on a Lease, so that only one control-plane node at a time applies add-ons,
//! approves joining nodes and grants rollout slots. Replicas of `nodeboot coordinator` have their own.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use reqwest::StatusCode;
use serde_json::json;
use tokio::sync::watch;

use super::RETRY;
use crate::clients::kubernetes::{Editable, Kubernetes, Lease, unless};
use crate::logging::notice::Notice;

const LEASES: [&str; 6] = [
    "apis",
    "coordination.k8s.io",
    "v1",
    "namespaces",
    "kube-system",
    "leases",
];
const TERM: Duration = Duration::from_secs(15);
pub const RENEWAL: Duration = Duration::from_secs(5);

/// A Lease of kube-system.
pub async fn lease(api: &Kubernetes, name: &str) -> Result<Option<Lease>> {
    api.get(&[&LEASES[..], &[name]].concat()).await
}

pub struct Election {
    lease: &'static str,
    identity: String,
    /// It has random keys.
    hasher: RandomState,
    /// While this node leads: when its term began, and when its last renewal began.
    lead: watch::Sender<Option<(Instant, Instant)>>,
}

impl Election {
    pub fn new(lease: &'static str, identity: &str) -> Self {
        Self {
            lease,
            identity: identity.into(),
            hasher: RandomState::new(),
            lead: watch::Sender::new(None),
        }
    }

    /// Keeps trying to take or renew the Lease.
    pub async fn run(&self, api: &Kubernetes) {
        // The Lease's version, and when we first saw it. The holder's clock may differ from ours.
        let mut seen = (String::new(), Instant::now());
        let mut notice = Notice::default();
        loop {
            let now = Instant::now();
            let taken = self.take(api, &mut seen).await;
            let taken = notice.check(taken.context("electing a leader"));
            if let Some(leads) = taken {
                if leads && self.term().is_none() {
                    log::info!("{} is the leader", self.identity);
                }
                let began = self.term().unwrap_or(now);
                self.lead.send_replace(leads.then_some((began, now)));
            }
            tokio::time::sleep(taken.map_or(RETRY, |_| RENEWAL)).await;
        }
    }

    /// When this node's term as leader began. A term ends well before another node can take over.
    pub fn term(&self) -> Option<Instant> {
        let (since, renewed) = (*self.lead.borrow())?;
        (renewed.elapsed() < TERM - RENEWAL).then_some(since)
    }

    /// Tells this term from any other, of any node.
    pub fn term_id(&self) -> u64 {
        // It is kept in JSON, whose readers may take numbers for floats.
        self.hasher.hash_one(self.term()) >> 16
    }

    /// Fails unless this node is still the leader in `term`.
    pub fn ensure_leads(&self, term: Option<Instant>) -> Result<()> {
        let leads = term.is_some() && self.term() == term;
        ensure!(leads, "this node is no longer the leader");
        Ok(())
    }

    /// Waits until this node leads.
    pub async fn won(&self) {
        let mut changes = self.lead.subscribe();
        while self.term().is_none() {
            _ = changes.changed().await;
        }
    }

    /// Takes or renews the Lease if it can.
    async fn take(&self, api: &Kubernetes, seen: &mut (String, Instant)) -> Result<bool> {
        let path = [&LEASES[..], &[self.lease]].concat();
        let spec = json!({
            "holderIdentity": self.identity,
            "leaseDurationSeconds": TERM.as_secs(),
            "renewTime": humantime::format_rfc3339_micros(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string(),
        });
        let written = match api.get::<Editable<Lease>>(&path).await? {
            None => {
                let lease = json!({"metadata": {"name": self.lease}, "spec": spec});
                api.create(&LEASES, &lease).await.map(drop)
            }
            Some(lease) => {
                let version = lease.object.metadata.resource_version.as_str();
                if seen.0 != version {
                    *seen = (version.to_owned(), Instant::now());
                }
                let holder = &lease.object.spec.holder_identity;
                if !holder.is_empty() && *holder != self.identity && seen.1.elapsed() < TERM {
                    return Ok(false);
                }
                let mut lease = lease.to_json();
                lease["spec"] = spec;
                api.replace(&path, &lease).await
            }
        };
        Ok(unless(&[StatusCode::CONFLICT], written)?.is_some())
    }
}
