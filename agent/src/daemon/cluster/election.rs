//! One member at a time keeps the add-ons, so that two configs never take turns overwriting them.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use reqwest::StatusCode;
use serde_json::json;

use crate::clients::kubernetes::{Kubernetes, text, unless};

const LEASES: [&str; 6] = [
    "apis",
    "coordination.k8s.io",
    "v1",
    "namespaces",
    "kube-system",
    "leases",
];
const NAME: &str = "nodeboot";
const TERM: Duration = Duration::from_secs(15);
/// How often a member should call [`Election::leads`].
pub const RENEWAL: Duration = Duration::from_secs(5);

pub struct Election {
    member: String,
    /// The Lease's version, and since when by our own clock, which need not agree with the holder's.
    seen: (String, Instant),
}

impl Election {
    pub fn new(member: &str) -> Self {
        Self {
            member: member.into(),
            seen: (String::new(), Instant::now()),
        }
    }

    /// Takes or renews the Lease if it can.
    pub async fn leads(&mut self, api: &Kubernetes) -> Result<bool> {
        let path = [&LEASES[..], &[NAME]].concat();
        let spec = json!({
            "holderIdentity": self.member,
            "leaseDurationSeconds": TERM.as_secs(),
            "renewTime": humantime::format_rfc3339_micros(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string(),
        });
        let written = match api.get(&path).await? {
            None => {
                api.create(&LEASES, &json!({"metadata": {"name": NAME}, "spec": spec}))
                    .await
            }
            Some(mut lease) => {
                let version = text(&lease["metadata"]["resourceVersion"]);
                if self.seen.0 != version {
                    self.seen = (version.to_owned(), Instant::now());
                }
                if lease["spec"]["holderIdentity"] != self.member && self.seen.1.elapsed() < TERM {
                    return Ok(false);
                }
                lease["spec"] = spec;
                api.replace(&path, &lease).await
            }
        };
        Ok(unless(&[StatusCode::CONFLICT], written)?.is_some())
    }
}
