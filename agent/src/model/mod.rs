//! Config and facts in, resources out. One file per subject, and no I/O.

pub mod addons;
pub mod agent;
mod assets;
pub mod authorities;
pub mod balancer;
mod builder;
pub mod cloud;
pub mod cluster_keys;
pub mod cni;
pub mod command_line;
pub mod containerd;
pub mod control_plane;
pub mod credentials;
pub mod delivery;
pub mod discovery;
pub mod disks;
mod distro;
pub mod etcd;
mod files;
mod firewall;
pub mod formats;
mod hooks;
pub mod images;
pub mod impact;
pub mod interfaces;
pub mod join;
mod kernel;
pub mod kubelet;
mod metadata_guard;
mod oneshot;
mod os;
pub mod overlay;
pub mod packages;
mod profile;
pub mod proxy;
pub mod resource;
mod runtimes;
mod selinux;
pub mod tuning;
pub mod unit_file;
mod units;
mod updates;
pub mod users;
mod volume;
pub mod watched;

pub use builder::{Builder, Resources};
pub use kernel::sysctl_of_file;

use crate::config::Findings;
use crate::config::saved::Loaded;
use crate::facts::Facts;

/// The order matters where a subject builds on another's resources.
pub fn render(loaded: &Loaded, facts: &Facts) -> Result<Resources, Findings> {
    let (profile, secrets) = (&loaded.profile, &loaded.secrets);
    let config = &*distro::adapt(&loaded.config, facts);
    let mut out = Builder::new(Findings::new(loaded.origins.is_saved()));
    authorities::bundles::check(config, secrets, &mut out);
    assets::render(config, facts, &mut out);
    files::render(&config.files, secrets, &mut out);
    profile::render_files(profile, &mut out);
    let proxy = proxy::render(config, secrets, facts, &mut out);
    packages::render(config, facts, &mut out);
    kernel::render(config, profile, facts, &mut out);
    let users = users::render(config, secrets, facts, &mut out);
    os::render(config, secrets, facts, &mut out);
    selinux::render(facts, &mut out);
    tuning::render(config, facts, &mut out);
    runtimes::render(config, facts, &mut out);
    let base = units::base_barrier(&mut out);

    volume::render(config, facts, &mut out);
    cni::render(config, facts, &mut out);
    interfaces::render(config, facts, &mut out);
    firewall::render(config, facts, &mut out);
    metadata_guard::render(config, &mut out);
    let mut client = None;
    if config.runs_containerd() {
        out.resources.runtime_socket = Some(containerd::socket(config, profile));
        client = containerd::render(config, profile, secrets, facts, proxy.as_ref(), &mut out);
    }
    if config.uses_discovery() {
        control_plane::check_node(config, facts, &mut out.findings);
        discovery::render_hosts(config, facts, &mut out);
    }
    if discovery::is_nodeboot_cluster(config, facts) {
        balancer::render(config, facts, &mut out);
    }
    let etcd = etcd::render(config, secrets, facts, &mut out);
    if config.runs_kubelet() {
        let access = match config.control_plane {
            Some(_) => control_plane::render(config, secrets, facts, etcd, &mut out),
            None => join::render(config, secrets, loaded.trust.as_ref(), &mut out),
        };
        profile::render_pods(profile, &mut out);
        let setup = kubelet::Setup {
            access,
            proxy: proxy.clone(),
            base: base.clone(),
            is_new: !loaded.origins.is_saved(),
        };
        kubelet::render(config, profile, facts, setup, &mut out);
        kubelet::render_credential_providers(config, profile, secrets, &mut out);
    }
    if config.has_daemon() {
        agent::render_daemon(loaded, facts, &mut out);
    }
    units::render(&config.units, &base, &mut out);
    let setup = hooks::Setup {
        base: &base,
        proxy: proxy.as_ref(),
        containerd: client,
        runc: containerd::runc(config),
    };
    hooks::render(config, secrets, &setup, &mut out);
    disks::render(config, facts, &mut out);
    if let Some(users) = users {
        users::own_files(config, facts, &users, &mut out);
    }
    distro::render(config, facts, &mut out);
    profile::arrange_units(profile, &mut out);
    if config.defaults.cloud {
        cloud::hold_back_kubelet(facts, &mut out);
    }
    units::protect_components(&mut out);
    out.finish()
}
