//! The cluster's pinned CA, and certificates issued on the node. Neither is ever pruned.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use tokio::task::block_in_place;

use super::Verdict;
use crate::clients::{cluster_info, sidecar};
use crate::config::values::{AbsolutePath, Mode};
use crate::engine::report::Action;
use crate::engine::run::Run;
use crate::engine::tree::{self, Placing, What};
use crate::host::{clock, systemd};
use crate::model::resource::{CaSource, Certificate, PinnedCa, Resource};
use crate::pki::pin;
use crate::source::Deadline;
use crate::source::retry::{Fault, retry};

/// A run holds the lock, so it fails rather than wait long. The next one waits again.
const CLOCK_PATIENCE: Duration = Duration::from_secs(60);

fn write(run: &Run, resource: &Resource, files: &[(&AbsolutePath, &str, Mode)]) -> Result<()> {
    let placings = files.iter().map(|(path, text, mode)| Placing {
        holder: None,
        path,
        what: What::Bytes(text.as_bytes(), (*mode).into()),
    });
    tree::place(run, &placings.collect::<Vec<_>>(), run.debts(&resource.id))
}

/// The certificates of `bundle` that have a pinned key, and no others.
fn pinned(ca: &PinnedCa, bundle: &str) -> Result<String> {
    let selected = ca
        .pins
        .iter()
        .map(|key| pin::select(bundle, &key.to_string()));
    let (found, missed): (Vec<_>, Vec<_>) = selected.partition(Result::is_ok);
    if found.is_empty() { missed } else { found }
        .into_iter()
        .collect()
}

pub fn observe_ca(run: &Run, resource: &Resource, ca: &PinnedCa) -> Result<Verdict> {
    let current = run.root.text(&ca.path)?;
    Ok(match pinned(ca, &current) {
        Ok(trusted) if trusted == current => Verdict::Unchanged,
        _ if !run.root.is_live() => Verdict::Deferred,
        _ if current.is_empty() => {
            Verdict::change(resource, Action::Create, "fetch it, and check its pin")
        }
        _ => Verdict::change(resource, Action::Update, "it does not match its pin"),
    })
}

pub async fn fetch_ca(run: &Run, resource: &Resource, ca: &PinnedCa) -> Result<()> {
    let trusted = match pinned(ca, &run.root.text(&ca.path)?) {
        Ok(trusted) => trusted,
        Err(_) => match &ca.source {
            CaSource::ApiServer(server) => pinned(
                ca,
                &cluster_info::untrusted_authority(server, run.deadline).await?,
            )?,
            // Seeds may lead to another cluster's sidecars until ours are up, so that is retried too.
            CaSource::Sidecars(discovery) => {
                let fetch = || async {
                    sidecar::fetch_authority(discovery, &run.sources, |offered| pinned(ca, offered))
                        .await
                        .map_err(Fault::transient)
                };
                retry(
                    "fetching the cluster's CA from a member",
                    run.deadline,
                    fetch,
                )
                .await?
            }
        },
    };
    block_in_place(|| write(run, resource, &[(&ca.path, &trusted, Mode::PUBLIC)]))
}

pub fn observe(run: &Run, resource: &Resource, wanted: &Certificate) -> Result<Verdict> {
    let (certificate, key) = (
        run.root.text(&wanted.path)?,
        run.root.text(&wanted.key_path)?,
    );
    if certificate.is_empty() && key.is_empty() {
        return Ok(Verdict::change(
            resource,
            Action::Create,
            &wanted.leaf.common_name,
        ));
    }
    Ok(
        match (wanted.leaf).check(&wanted.authority, &certificate, &key, SystemTime::now()) {
            Ok(()) if run.options.renew => {
                Verdict::change(resource, Action::Update, "renewed on command")
            }
            Ok(()) => Verdict::Unchanged,
            Err(defect) => Verdict::change(resource, Action::Update, defect.to_string()),
        },
    )
}

/// A crash between the two renames leaves a pair that does not match, which the next run sees.
pub async fn issue(run: &Run, resource: &Resource, wanted: &Certificate) -> Result<()> {
    wait_for_the_clock(run).await?;
    let issued = wanted.authority.issue(&wanted.leaf, SystemTime::now())?;
    let files = [
        (&wanted.key_path, issued.key.as_str(), Mode::PRIVATE),
        (&wanted.path, issued.certificate.as_str(), Mode::PUBLIC),
    ];
    block_in_place(|| write(run, resource, &files))
}

/// A certificate from a clock that is ahead is valid nowhere, also not here once the clock is set.
/// A machine with no time service has nothing to wait for.
async fn wait_for_the_clock(run: &Run) -> Result<()> {
    if !run.root.is_live() || !systemd::is_running() || clock::is_synchronised() {
        return Ok(());
    }
    let Some(service) = clock::time_service(run.systemd().await?).await? else {
        return Ok(());
    };
    let synchronised = async {
        while !clock::is_synchronised() {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    };
    let left = run.deadline.remaining().unwrap_or(Duration::MAX);
    Deadline::after(CLOCK_PATIENCE.min(left))
        .wait(&format!("waiting for {service} to set the clock"), synchronised)
        .await
        .context("no certificate is issued before the clock is set; let the service reach a time server, or stop it")
}
