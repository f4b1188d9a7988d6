//! Asking the cluster for kubelet's client certificate, with the CSR that kubelet itself would send.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::kubernetes::{self, CSRS, Kubernetes};
use crate::net::Deadline;
use crate::net::retry::Backoff;
use crate::pki::Csr;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);

/// Returns the certificate and its new key, as PEM.
pub async fn request(api: &Kubernetes, node: &str, deadline: Deadline) -> Result<String> {
    let (request, key) = Csr::generate(&format!("system:node:{node}"))?;
    let object = json!({
        "metadata": {"generateName": "nodeboot-"},
        "spec": {
            "request": BASE64_STANDARD.encode(request),
            "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
            "usages": ["digital signature", "client auth"],
        },
    });
    let created = (deadline.wait("sending a CSR", api.create(&CSRS, &object))).await??;
    let name = created.metadata.name.as_str();
    let what = format!("waiting for the CSR {name} to be approved");
    let mut outage = None;
    match (
        deadline.wait(&what, issued(api, name, &mut outage)).await,
        outage,
    ) {
        (Err(timeout), Some(cause)) => Err(cause.context(timeout)),
        (issued, _) => Ok(issued?? + &key),
    }
}

/// `outage` is why the last request got no answer.
async fn issued(
    api: &Kubernetes,
    name: &str,
    outage: &mut Option<anyhow::Error>,
) -> Result<String> {
    let mut backoff = Backoff::new(SHORTEST_INTERVAL, LONGEST_INTERVAL).with_factor(1.3);
    loop {
        tokio::time::sleep(backoff.next_delay()).await;
        let csr = match api.get(&[&CSRS[..], &[name]].concat()).await {
            // To give up on it would cost a second CSR, which may be denied because of the first.
            Err(cause) if !kubernetes::is_refusal(&cause) => {
                *outage = Some(cause);
                continue;
            }
            found => found?,
        };
        *outage = None;
        let kubernetes::Csr { status, .. } = csr.context("the CSR was deleted")?;
        if let Some(certificate) = status.certificate {
            return Ok(String::from_utf8(BASE64_STANDARD.decode(certificate)?)?);
        }
        if let Some(refusal) = (status.conditions.0.iter()).find(|it| it.r#type != "Approved") {
            bail!("the CSR {name} was refused: {}", refusal.message);
        }
    }
}
