//! What is wrong with the node now, and what to do about it.

mod dropins;
mod images;
mod kubelet_port;
mod local;
mod network;
mod sandboxes;

use serde::Serialize;

use super::Inspection;
use crate::delivery::adopt;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: Check,
    pub severity: Severity,
    pub cause: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    Api,
    Ca,
    Certificate,
    Clock,
    Config,
    Credential,
    Daemon,
    Disk,
    Dns,
    Drift,
    Etcd,
    Image,
    Network,
    Node,
    Run,
    Service,
    State,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// The node does not work, or soon will not.
    Error,
    Warning,
}

/// A check that could not run, or only in part.
#[derive(Debug, Serialize)]
pub struct Skipped {
    pub check: Check,
    pub reason: String,
}

/// This is also `doctor`'s JSON.
#[derive(Default, Serialize)]
pub struct Findings {
    pub findings: Vec<Finding>,
    pub skipped: Vec<Skipped>,
}

impl Findings {
    fn add(&mut self, severity: Severity, check: Check, cause: impl AsRef<str>, fix: &str) {
        let (cause, fix) = (crate::logging::redact(cause.as_ref()), fix.into());
        self.findings.push(Finding {
            check,
            severity,
            cause,
            fix,
        });
    }

    fn error(&mut self, check: Check, cause: impl AsRef<str>, fix: &str) {
        self.add(Severity::Error, check, cause, fix);
    }

    fn warning(&mut self, check: Check, cause: impl AsRef<str>, fix: &str) {
        self.add(Severity::Warning, check, cause, fix);
    }

    /// A check keeps its first reason.
    fn skip(&mut self, checks: &[Check], reason: &str) {
        for &check in checks {
            if self.skipped.iter().all(|skipped| skipped.check != check) {
                let reason = crate::logging::redact(reason);
                self.skipped.push(Skipped { check, reason });
            }
        }
    }

    fn has(&self, check: Check) -> bool {
        self.findings.iter().any(|finding| finding.check == check)
    }
}

/// Causes come before what follows from them. Under `--root` no server is asked.
pub async fn diagnose(node: &Inspection) -> Findings {
    let mut findings = Findings::default();
    note_skipped(node, &mut findings);
    if let Some(fix) = adopt::unfinished(&node.machine.root) {
        findings.error(Check::Run, adopt::UNFINISHED, fix);
    }
    local::disks(node, &mut findings);
    local::certificates(node, &mut findings);
    if node.machine.root.is_live() {
        network::config(node, &mut findings).await;
        network::cluster(node, &mut findings).await;
        network::etcd(node, &mut findings).await;
        images::check(node, &mut findings).await;
    }
    local::services(node, &mut findings).await;
    dropins::check(node, &mut findings);
    local::readiness(node, &mut findings).await;
    if node.machine.root.is_live() {
        sandboxes::check(node, &mut findings).await;
        kubelet_port::check(node, &mut findings).await;
    }
    local::joining(node, &mut findings);
    local::retired_pin(node, &mut findings);
    local::runs(node, &mut findings);
    (findings.findings).sort_by_key(|finding| finding.severity == Severity::Warning);
    findings
}

fn note_skipped(node: &Inspection, findings: &mut Findings) {
    use Check::*;
    if node.watched().is_none() {
        let reason = match node.unreadable.is_empty() {
            true => "the node has no config",
            false => "the node's config or state cannot be read",
        };
        findings.skip(
            &[
                Api,
                Ca,
                Certificate,
                Credential,
                Dns,
                Drift,
                Image,
                Network,
                Node,
                Service,
            ],
            reason,
        );
        if node.loaded.is_none() {
            findings.skip(&[Etcd], reason);
        }
    }
    if !node.machine.root.is_live() {
        let checks = [
            Api, Ca, Clock, Config, Credential, Dns, Etcd, Image, Network, Node, Service,
        ];
        findings.skip(&checks, "under --root, no server or service is asked");
    }
}
