//! Running etcd: its membership, snapshots and quota, and the operator's commands.

pub mod before_change;
pub mod commands;
pub mod health;
mod keys;
pub mod leaving;
mod member;
mod membership;
mod membership_controller;
mod quota;
pub mod restore;
pub mod snapshots;

use tokio::sync::{Notify, watch};

pub use member::EtcdMember;
pub use membership_controller::{check_may_start, random_id};
pub use snapshots::SnapshotStore;

/// Runs for ever. `may_start` turns true once starting etcd cannot revive an old epoch.
pub async fn run(member: &EtcdMember, converge: &Notify, may_start: &watch::Sender<bool>) {
    tokio::join!(
        membership_controller::run(member, converge, may_start),
        keys::run(member),
        snapshots::schedule::run(member),
        quota::run(member)
    );
}
