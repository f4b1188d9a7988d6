//! The one retry policy: only what may pass is retried, with jitter, as late as the server asks.

use std::time::Duration;

use anyhow::Result;

use super::Deadline;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// How long failures without progress are borne when the run has no deadline.
const PATIENCE: Duration = Duration::from_secs(300);

/// Why one attempt failed, and whether another could succeed.
#[derive(Debug)]
pub enum Fault {
    Transient {
        cause: anyhow::Error,
        retry_after: Option<Duration>,
    },
    Permanent(anyhow::Error),
}

impl Fault {
    pub fn transient(cause: impl Into<anyhow::Error>) -> Self {
        Self::Transient {
            cause: cause.into(),
            retry_after: None,
        }
    }

    pub fn permanent(cause: impl Into<anyhow::Error>) -> Self {
        Self::Permanent(cause.into())
    }

    pub fn into_cause(self) -> anyhow::Error {
        match self {
            Self::Transient { cause, .. } | Self::Permanent(cause) => cause,
        }
    }
}

/// So that `?` works inside an attempt: an error that nobody classed is not retried.
impl From<anyhow::Error> for Fault {
    fn from(cause: anyhow::Error) -> Self {
        Self::Permanent(cause)
    }
}

/// The pauses between the attempts at one thing.
pub struct Backoff {
    ceiling: Duration,
    deadline: Deadline,
}

impl Backoff {
    pub fn new(deadline: Deadline) -> Self {
        Self {
            ceiling: FIRST_PAUSE,
            deadline: deadline.or_after(PATIENCE),
        }
    }

    /// The next pause, or `None` if no attempt after it would be in time.
    pub fn next_pause(&mut self, retry_after: Option<Duration>) -> Option<Duration> {
        // Jitter comes on top of Retry-After, or a throttled fleet would return all at once.
        let jittered = self.ceiling.mul_f64(0.5 + fastrand::f64() / 2.0);
        let pause = jittered.saturating_add(retry_after.unwrap_or_default());
        self.ceiling = (self.ceiling * 2).min(LONGEST_PAUSE);
        let in_time = self.deadline.remaining().is_none_or(|left| pause < left);
        in_time.then_some(pause)
    }
}

/// Repeats `attempt` while it fails transiently. `what` reads like "reading X".
pub async fn retry<T, Attempt>(
    what: &str,
    deadline: Deadline,
    mut attempt: impl FnMut() -> Attempt,
) -> Result<T>
where
    Attempt: Future<Output = Result<T, Fault>>,
{
    let mut backoff = Backoff::new(deadline);
    loop {
        match deadline.bound(what, attempt()).await? {
            Ok(value) => return Ok(value),
            Err(Fault::Permanent(cause)) => return Err(cause),
            Err(Fault::Transient { cause, retry_after }) => {
                let Some(pause) = backoff.next_pause(retry_after) else {
                    return Err(cause.context("timed out retrying"));
                };
                log::warn!("{what}: {cause:#}; trying again in {pause:.1?}");
                tokio::time::sleep(pause).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_throttled_fleet_waits_as_asked_and_returns_spread_out() {
        fastrand::seed(1);
        let asked = Duration::from_secs(3);
        let pauses: std::collections::BTreeSet<_> = (0..200)
            .filter_map(|_| Backoff::new(Deadline::NEVER).next_pause(Some(asked)))
            .collect();
        assert_eq!(pauses.len(), 200);
        assert!(pauses.iter().all(|pause| *pause > asked));
    }

    #[test]
    fn pauses_grow_to_a_ceiling() {
        let mut backoff = Backoff::new(Deadline::NEVER);
        let last = (0..20).filter_map(|_| backoff.next_pause(None)).last();
        assert!((LONGEST_PAUSE / 2..=LONGEST_PAUSE).contains(&last.unwrap()));
    }

    #[test]
    fn no_pause_outlasts_the_deadline() {
        let mut backoff = Backoff::new(Deadline::after(Duration::from_secs(60)));
        assert_eq!(backoff.next_pause(Some(Duration::MAX)), None);
    }
}
