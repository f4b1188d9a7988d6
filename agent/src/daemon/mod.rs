//! `nodeboot daemon`: independent loops, each of which observes, decides and acts. Only drift
//! repair and the change loop apply configs. The others save a fact and trigger drift repair.
//!
//! Every step can be cut short at any point, so the daemon needs no orderly shutdown.

mod certificate_reload;
mod changes;
mod drift_repair;
mod endpoints;
mod etcd_events;
mod metrics;
pub mod node_reporter;
mod overlay;
mod reissue;
mod rendered;
mod service_restarts;
mod shared_status;
mod spot_and_warm_pool;
pub mod status;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::sync::{Notify, watch};

use crate::cluster::discovery::{exchange, hints, on_disk, server};
use crate::cluster::{Services, controllers, dns, etcd};
use crate::host::{heap, saved};
use crate::net::listener;
use crate::node::{Machine, generations, privileges};
use crate::pki::key_history::KeyName;
use changes::ChangeLoop;
use changes::polling::Poller;
use rendered::LastRendered;
use shared_status::SharedStatus;

/// How one loop wakes another.
#[derive(Default)]
pub struct Triggers {
    /// Wakes drift repair.
    converge: Notify,
    poll: Notify,
    /// Ends the process, which systemd then starts again.
    restart: Notify,
}

/// Returns when it cannot run at all, or must start again on a new config or binary.
pub async fn run(machine: Machine) -> Result<()> {
    let (machine, root) = (&machine, &machine.root);
    privileges::require_live(root)?;
    let loaded = &generations::saved_config(root)?;
    let config = &loaded.config;
    saved::sweep(root).unwrap_or_else(|cause| log::warn!("{cause:#}"));
    let services = config.uses_discovery().then(|| Services::load(machine));
    let services = services.transpose()?.map(Arc::new);
    let etcd_member = services.as_ref().and_then(|it| it.etcd_member.as_deref());
    let addresses = services.as_ref().map(|it| &it.addresses);

    let triggers = &Arc::<Triggers>::default();
    let converge = &triggers.converge;
    let status = &Arc::new(SharedStatus::load(root.clone(), triggers.clone()));
    let (sender, rendered) = watch::channel(None);
    let rendered = &LastRendered(rendered);
    let (own_node_sender, own_node) = watch::channel(None);
    let (readings, reading) = watch::channel(None);
    let etcd_may_start = watch::Sender::new(etcd_member.is_none());
    let poller = Poller {
        machine,
        loaded,
        services: services.as_deref(),
        status,
        rendered,
    };
    let changes = ChangeLoop {
        machine,
        config,
        etcd_member,
        status,
        rendered,
        triggers,
        reading,
        own_node,
    };
    let pages = endpoints::pages(root, status.clone(), rendered.clone(), services.clone());
    let interval = config.daemon.check_interval.0;
    let own = async {
        tokio::join!(
            drift_repair::run(machine, config, addresses, status, &sender, converge),
            poller.run(triggers, &readings),
            changes.run(),
            service_restarts::run(root, interval, etcd_member, status, rendered, converge),
            reissue::run(root, loaded, status, rendered),
            certificate_reload::run(root, config, rendered),
            spot_and_warm_pool::run(machine, config.defaults, status, rendered, converge),
            node_reporter::run(root, config, status, rendered, &own_node_sender),
            overlay::run(root, config, addresses, rendered),
            etcd_events::run(etcd_member, status),
            endpoints::run(config.daemon.listen, pages),
            notify_systemd(config.etcd.startup_wait.0, &etcd_may_start)
        );
        Ok(())
    };
    let shared = async {
        match &services {
            Some(services) => serve_cluster(machine, services, triggers, &etcd_may_start).await,
            None => Ok(()),
        }
    };
    tokio::select! {
        ended = async { tokio::try_join!(own, shared) } => ended.map(drop),
        () = triggers.restart.notified() => Ok(()),
    }
}

/// The loops of a node whose control plane nodeboot runs.
async fn serve_cluster(
    machine: &Machine,
    services: &Services,
    triggers: &Triggers,
    etcd_may_start: &watch::Sender<bool>,
) -> Result<()> {
    let converge = &triggers.converge;
    let Services {
        loaded,
        sources,
        authority,
        discovery,
        etcd_member,
        addresses,
        ..
    } = services;
    if discovery.member.is_some() {
        let port = discovery.settings.port;
        let socket = (listener::bind_any(port).await)
            .with_context(|| format!("cannot listen on port {port}; see discovery.port"))?;
        let member = etcd_member.clone();
        let status = Arc::new(move || Some(serde_json::json!(member.as_ref()?.status())));
        let routes = server::Routes {
            discovery: discovery.clone(),
            status,
            verifier: services.join_verifier.clone(),
            joining: services.join_service.clone(),
            keys: services.key_service.clone(),
        };
        tokio::spawn(server::serve(socket, routes));
    }
    let etcd = async {
        if let Some(member) = etcd_member {
            etcd::run(member, converge, etcd_may_start).await;
        }
    };
    let joining = async {
        if let Some(service) = &services.join_service {
            service.run(&triggers.poll).await;
        }
    };
    let keys = async {
        if let Some(service) = &services.key_service {
            service.run(&triggers.poll).await;
        }
    };
    let endless = async {
        tokio::join!(
            exchange::run(discovery, addresses, etcd_member.as_deref(), converge),
            on_disk::save_member_list(&machine.root, discovery, converge),
            on_disk::save_proof(&machine.root, discovery),
            etcd,
            joining,
            keys,
            controllers::run(machine, loaded, authority, addresses, &services.halts),
            hints::run(discovery, addresses, &sources.cloud)
        );
        Ok(())
    };
    let history = loaded.keys().map(|keys| keys.history()).transpose()?;
    let ca_pin = (history.unwrap_or_default()).first_pin(KeyName::Cluster, authority)?;
    let dns = dns::run(discovery.clone(), ca_pin, &loaded.secrets, &sources.cloud);
    tokio::try_join!(dns, endless).map(drop)
}

/// Runs `work` as a task of its own, since the engine blocks on the disk and the loops must go on.
async fn in_background<T: Send + 'static, F>(
    machine: &Machine,
    work: impl FnOnce(Machine) -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    let outcome = tokio::spawn(work(machine.clone())).await;
    heap::trim();
    outcome?
}

/// Tells systemd when etcd may start, and then feeds the watchdog. The loops share this task, so
/// one that blocks starves the watchdog too.
async fn notify_systemd(startup_wait: Duration, etcd_may_start: &watch::Sender<bool>) {
    let mut etcd_may_start = etcd_may_start.subscribe();
    let may_start = etcd_may_start.wait_for(|may| *may);
    if tokio::time::timeout(startup_wait, may_start).await.is_err() {
        log::warn!(
            "not every control-plane node answered within etcd.startupWait; etcd starts on the data that it has"
        );
    }
    _ = sd_notify::notify(&[NotifyState::Ready]);
    while let Some(period) = sd_notify::watchdog_enabled() {
        tokio::time::sleep(period / 3).await;
        _ = sd_notify::notify(&[NotifyState::Watchdog]);
    }
}
