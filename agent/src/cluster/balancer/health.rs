//! Asks each API server whether it is ready.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use reqwest::StatusCode;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::{Health, Pool};
use crate::cluster::discovery::roots;
use crate::host::fs::At;
use crate::logging::notice::Notice;
use crate::model::balancer::Settings;
use crate::net::{http, resolver, tls};
use crate::stored::Stored;

pub struct Checker {
    path: PathBuf,
    settings: Settings,
    /// The text of the CA's file, which a rotation changes.
    authority: String,
    pool: watch::Sender<Pool>,
    /// One task for each back end, so that one that hangs delays no other's check.
    watchers: BTreeMap<SocketAddr, JoinHandle<()>>,
}

impl Checker {
    pub fn new(path: PathBuf) -> Result<Self> {
        let mut checker = Self {
            settings: read(&path)?,
            path,
            authority: String::new(),
            pool: watch::Sender::default(),
            watchers: BTreeMap::new(),
        };
        let settings = checker.settings.clone();
        checker.restart_watchers(authority(&settings)?, settings)?;
        Ok(checker)
    }

    pub fn subscribe(&self) -> watch::Receiver<Pool> {
        self.pool.subscribe()
    }

    pub async fn run(&mut self) {
        let mut notice = Notice::default();
        loop {
            notice.check(self.reload().await);
            sleep(self.settings.checks.interval.0).await;
        }
    }

    async fn reload(&mut self) -> Result<()> {
        let mut settings = read(&self.path)?;
        if let Some((host, port)) = &settings.endpoint {
            let addresses = resolver::resolve(host).await?.into_iter();
            settings.backends = addresses.map(|ip| SocketAddr::new(ip, *port)).collect();
            settings.backends.sort();
        }
        let authority = authority(&settings)?;
        if settings != self.settings || authority != self.authority {
            self.restart_watchers(authority, settings)?;
        }
        Ok(())
    }

    fn restart_watchers(&mut self, authority: String, settings: Settings) -> Result<()> {
        let backends = settings.backends.iter().copied();
        let probes = backends
            .clone()
            .map(|it| Probe::new(&settings, &authority, it));
        let probes = probes.collect::<Result<Vec<_>>>()?;
        self.watchers.values().for_each(JoinHandle::abort);
        self.pool.send_modify(|pool| {
            let known = |backend| *pool.backends.get(&backend).unwrap_or(&Health::Unchecked);
            pool.backends = backends.map(|backend| (backend, known(backend))).collect();
            pool.connect_timeout = settings.checks.timeout.0;
        });
        let start = |probe: Probe| (probe.backend, tokio::spawn(probe.watch(self.pool.clone())));
        self.watchers = probes.into_iter().map(start).collect();
        (self.settings, self.authority) = (settings, authority);
        Ok(())
    }
}

fn read(path: &Path) -> Result<Settings> {
    let parse = || anyhow::Ok(Settings::from_stored(&std::fs::read(path)?)?);
    parse().with_context(|| format!("cannot read {}; `nodeboot apply` writes it", path.display()))
}

fn authority(settings: &Settings) -> Result<String> {
    std::fs::read_to_string(&settings.authority).at("read", &settings.authority)
}

struct Probe {
    backend: SocketAddr,
    http: reqwest::Client,
    url: String,
    interval: std::time::Duration,
}

impl Probe {
    fn new(settings: &Settings, authority: &str, backend: SocketAddr) -> Result<Self> {
        let trust = tls::client_builder().with_root_certificates(roots(authority)?);
        let http = http::direct(trust.with_no_client_auth())
            .resolve(&settings.server_name, backend)
            .timeout(settings.checks.timeout.0);
        Ok(Self {
            backend,
            http: http.build()?,
            url: format!("https://{}:{}/readyz", settings.server_name, backend.port()),
            interval: settings.checks.interval.0,
        })
    }

    async fn watch(self, pool: watch::Sender<Pool>) {
        loop {
            // One lost packet should not close every watch, so a failure is confirmed at once.
            let outcome = match self.check().await {
                Err(_) => self.check().await,
                ready => ready,
            };
            let health = outcome.as_ref().map_or(Health::Failed, |()| Health::Ready);
            let changed = pool.send_if_modified(|pool| {
                let held = pool.backends.get_mut(&self.backend);
                held.is_some_and(|held| std::mem::replace(held, health) != health)
            });
            match outcome {
                Ok(()) if changed => log::info!("the API server at {} is ready", self.backend),
                Err(error) if changed => {
                    log::warn!("the API server at {} is not ready: {error:#}", self.backend)
                }
                _ => {}
            }
            sleep(self.interval).await;
        }
    }

    async fn check(&self) -> Result<()> {
        let status = self.http.get(&self.url).send().await?.status();
        // With anonymous requests turned off, a 401 or 403 is all that shows that it runs.
        let alive = [
            StatusCode::OK,
            StatusCode::UNAUTHORIZED,
            StatusCode::FORBIDDEN,
        ];
        ensure!(alive.contains(&status), "/readyz answered {status}");
        Ok(())
    }
}
