//! The loop that takes snapshots.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::site::Site;
use super::snapshots::due_in;

const RETRY: Duration = Duration::from_secs(60);

pub async fn run(site: &Site) {
    loop {
        let outcome = turn(site).await.context("the scheduled snapshot failed");
        site.note(
            "snapshots",
            log::Level::Warn,
            outcome.as_ref().err().map(|error| format!("{error:#}")),
        );
        tokio::time::sleep(outcome.unwrap_or(RETRY.min(site.config.snapshots.interval.0))).await;
    }
}

/// Takes a snapshot if one is due, and says when to look again.
async fn turn(site: &Site) -> Result<Duration> {
    let (seat, interval) = (site.report().seated_as(), site.config.snapshots.interval.0);
    // Without quorum a snapshot may be stale, and would push a better one out.
    let local = site
        .local()
        .await
        .filter(|server| Some(server.probe.identity) == seat && server.probe.list.is_some());
    let Some(local) = local.filter(|server| server.probe.leads || !site.archive.is_shared()) else {
        return Ok(site.config.interval.0);
    };
    match due_in(&site.archive.list().await?, interval, SystemTime::now()) {
        Duration::ZERO => site
            .archive
            .take(&local, &site.disk, "schedule")
            .await
            .map(|_| interval),
        wait => Ok(wait),
    }
}
