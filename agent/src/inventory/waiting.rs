//! Trying again while a cluster is between two states, and working on hosts side by side.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};

use crate::config::Problems;
use crate::logging::notice::Notice;
use crate::source::store::Changed;

/// Enough for an API server to restart, or for a dead node to be noticed.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(180);
/// sshd begins to drop connections when ten are logging in, and a bastion sees them all.
const CONCURRENT_HOSTS: usize = 8;

/// Repeats `attempt` for up to `limit`. Bad input, and somebody else's change, end it at once.
pub async fn until<T>(
    what: &str,
    limit: Duration,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let (began, mut notice) = (Instant::now(), Notice::default());
    loop {
        match attempt().await {
            Err(cause) if cause.is::<Problems>() || cause.is::<Changed>() => return Err(cause),
            Err(cause) if began.elapsed() >= limit => {
                return Err(cause.context(format!("gave up waiting for {what}")));
            }
            Err(cause) => notice.say(log::Level::Info, format!("waiting for {what}: {cause:#}")),
            Ok(value) => return Ok(value),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// The results, in the order in which they come.
pub async fn side_by_side<T>(jobs: impl IntoIterator<Item = impl Future<Output = T>>) -> Vec<T> {
    stream::iter(jobs)
        .buffer_unordered(CONCURRENT_HOSTS)
        .collect()
        .await
}

/// A failure does not stop the other jobs.
pub async fn all_side_by_side(
    jobs: impl IntoIterator<Item = impl Future<Output = Result<()>>>,
) -> Result<()> {
    let failures = side_by_side(jobs).await.into_iter().filter_map(Result::err);
    let failures = Vec::from_iter(failures.map(|cause| format!("{cause:#}")));
    if !failures.is_empty() {
        bail!("{}", failures.join("\n"));
    }
    Ok(())
}
