//! What nodes do together. All but rollouts need a control plane that nodeboot runs.

pub mod balancer;
pub mod controllers;
pub mod discovery;
pub mod dns;
mod election;
pub mod enrolment;
pub mod etcd;
pub mod joining;
mod own_addresses;
pub mod rollout;
pub mod rotation;
mod services;
#[cfg(test)]
mod test_tls;

use std::time::Duration;

pub use own_addresses::OwnAddresses;
pub use services::Services;

/// The interval before a loop tries again after a failure, or while it waits for something.
const RETRY: Duration = Duration::from_secs(1);
/// The interval at which a loop checks what was correct the last time.
const RESYNC: Duration = Duration::from_secs(60);
