//! Config and facts in, resources out. One file per subject, and no I/O.

pub mod addons;
pub mod agent;
mod assets;
pub mod authorities;
pub mod balancer;
mod builder;
mod cloud;
mod cni;
mod containerd;
pub mod control_plane;
pub mod delivery;
pub mod discovery;
pub mod etcd;
mod files;
pub mod formats;
pub mod join;
mod kernel;
pub mod kubelet;
mod packages;
pub mod proxy;
pub mod resource;
mod sizing;
pub mod unit_file;
mod units;
mod volume;

pub use builder::{Builder, Resources};

use crate::config::Findings;
use crate::config::saved::Loaded;
use crate::facts::Facts;

/// The order matters where a subject builds on another's resources.
pub fn render(loaded: &Loaded, facts: &Facts) -> Result<Resources, Findings> {
    let Loaded {
        config, secrets, ..
    } = loaded;
    let mut out = Builder::default();
    assets::render(config, facts, &mut out);
    files::render(&config.files, secrets, &mut out);
    let proxy = proxy::render(config, secrets, facts, &mut out);
    packages::render(config, facts, &mut out);
    kernel::render(config, facts, &mut out);
    let base = units::base_milestone(&mut out);

    volume::render(config, facts, &mut out);
    cni::render(config, facts, &mut out);
    if config.runs_containerd() {
        containerd::render(config, facts, proxy.as_ref(), &mut out);
    }
    if config.runs_daemon() {
        discovery::render_hosts(config, facts, &mut out);
        balancer::render(config, facts, &mut out);
    }
    let etcd = etcd::render(config, secrets, facts, &mut out);
    if config.runs_kubelet() {
        let access = match config.control_plane {
            Some(_) => control_plane::render(config, secrets, facts, etcd, &mut out),
            None => join::render(config, secrets, &mut out),
        };
        let setup = kubelet::Setup {
            access,
            proxy,
            base: base.clone(),
        };
        kubelet::render(config, facts, setup, &mut out);
    }
    if config.runs_daemon() {
        discovery::render_daemon(loaded, facts, &mut out);
    }
    units::render(&config.units, &base, &mut out);
    units::protect_components(&mut out);
    out.finish()
}
