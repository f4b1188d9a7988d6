//! `cargo lab bench`: nodeboot and a baseline in turn, on the same assets.

mod baseline;
mod control_plane;
mod floor;
pub(crate) mod https;
mod idle;
mod install;
mod join;
mod kops;
mod nodes;
mod rollout;
mod scale;
mod table;
mod up;
mod waterfall;
mod workers;

use anyhow::{Context, Result};

use crate::scenarios::Steps;

/// Each runs in a sandbox of its own.
pub const BENCHES: [(&str, Steps); 11] = [
    ("install", install::unthrottled),
    ("slow-mirror", install::throttled),
    ("kops", kops::run),
    ("join", join::run),
    ("up", up::run),
    ("members", control_plane::run),
    ("scale", scale::run),
    ("workers", workers::run),
    ("nodes", nodes::run),
    ("rollout", rollout::run),
    ("idle", idle::run),
];

pub fn find(name: &str) -> Result<Steps> {
    let found = BENCHES.iter().find(|(known, _)| *known == name);
    Ok(found.context("no such bench")?.1)
}

pub use table::hardware;
