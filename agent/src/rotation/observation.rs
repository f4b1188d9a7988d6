//! Asking the API for the nodes, and every control-plane node's daemon for its keys.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::join_all;
use reqwest::StatusCode;
use serde_json::json;

use crate::clients::daemon::DaemonClient;
use crate::clients::daemon::keys::{KEY_HOLDER, KEYS, KeyState};
use crate::clients::kubernetes::{CREDENTIAL_LIFETIME, Kubernetes, NODES, Node, unless};
use crate::cluster::discovery;
use crate::config::Problems;
use crate::host::saved;
use crate::inspect::fleet::FleetNode;
use crate::logging::printable;
use crate::model::discovery::Names;
use crate::net::{http, tls};
use crate::pki::key_files::Keys;
use crate::pki::key_history::KeyName;
use crate::pki::rotation::Rotation;
use crate::pki::{LeafSpec, Usage};
use crate::setup::keys::ClusterCa;
use crate::types::Source;

const TIMEOUT: Duration = Duration::from_secs(10);
const OTHER_KEYS: &str = "the cluster does not accept these keys: they are from before a rotation, or another cluster's; \
    run this on a control-plane node without --secrets, or copy its secrets directory";

pub struct Observation {
    pub api: Kubernetes,
    pub nodes: Vec<FleetNode>,
    /// Those that answered, by their member names. There is at least one.
    daemons: Vec<Daemon>,
    failures: Vec<String>,
}

struct Daemon {
    client: DaemonClient,
    address: SocketAddr,
    state: KeyState,
}

impl Observation {
    pub async fn read(server: &str, keys: &Keys) -> Result<Self> {
        let api = ClusterCa(keys.authority(KeyName::Cluster)).connect(server)?;
        let (time, mut nodes, mut control_plane) = (saved::unix_time(), Vec::new(), Vec::new());
        let listed = api.visit(&NODES, &[], |node: Node| {
            let summary = FleetNode::of(&node, time);
            if node.is_control_plane() {
                let addresses = Vec::from_iter(node.internal_ips().flat_map(str::parse::<IpAddr>));
                control_plane.push((summary.clone(), addresses));
            }
            nodes.push(summary);
        });
        match unless(&[StatusCode::UNAUTHORIZED], listed.await) {
            Ok(None) => bail!(Problems::one(OTHER_KEYS)),
            Err(cause) if cause.chain().any(tls::is_untrusted) => bail!(Problems::one(format!(
                "{server} is no API server of the cluster that these keys belong to; check --server and --secrets"
            ))),
            listed => listed?,
        };
        let asked = (control_plane.iter()).map(|(node, addresses)| async move {
            let daemon = Daemon::ask(node, addresses, keys).await;
            daemon.map_err(|cause| printable(&format!("{}: {cause:#}", node.name)))
        });
        let (mut daemons, mut failures) = (Vec::new(), Vec::new());
        for outcome in join_all(asked).await {
            match outcome {
                Ok(daemon) => daemons.push(daemon),
                Err(cause) => failures.push(cause),
            }
        }
        daemons.sort_by(|one, other| one.state.member.cmp(&other.state.member));
        match failures.first() {
            Some(first) if daemons.is_empty() => bail!("{first}"),
            None if daemons.is_empty() => bail!("no control-plane Node is listed"),
            _ => Ok(Self {
                api,
                nodes,
                daemons,
                failures,
            }),
        }
    }

    /// The newest copy.
    pub fn rotation(&self) -> Option<&Rotation> {
        let copies = self.daemons.iter().flat_map(|it| &it.state.rotation);
        let is_current = |it: &&Rotation| {
            !self
                .daemons
                .iter()
                .any(|one| it.is_older_than(&one.state.running))
        };
        copies.filter(is_current).max_by_key(|it| it.step)
    }

    /// Where the control-plane nodes read their keys from.
    pub fn sources(&self) -> BTreeSet<&Source> {
        self.daemons.iter().map(|it| &it.state.source).collect()
    }

    pub fn first_nodes_keys(&self) -> &Keys {
        &self.daemons[0].state.running
    }

    /// Fails unless all control-plane nodes have the same.
    pub fn running_keys(&self) -> Result<&Keys> {
        self.check_complete()?;
        let first = &self.daemons[0].state;
        for KeyState {
            member, running, ..
        } in self.daemons.iter().map(|it| &it.state)
        {
            let differs = |(name, text): &(&String, &String)| {
                running.0.get(*name).map(|it| it.trim()) != Some(text.trim())
            };
            if let Some((name, _)) = first.running.0.iter().find(differs) {
                bail!(Problems::one(format!(
                    "{} and {member} run with different copies of {name}; give both the same, and run `nodeboot apply` there",
                    first.member
                )));
            }
        }
        Ok(&first.running)
    }

    /// A member whose Node is missing would otherwise be left behind.
    pub fn check_complete(&self) -> Result<()> {
        let mut named = self.daemons.iter().flat_map(|it| &it.state.members);
        match named.find(|name| self.daemons.iter().all(|it| it.state.member != **name)) {
            None => Ok(()),
            Some(name) if self.failures.is_empty() => {
                bail!("the control-plane node {name} has no Node")
            }
            Some(_) => bail!(
                "not every control-plane node answers: {}",
                self.failures.join("; ")
            ),
        }
    }

    /// Gives `rotation` to the daemons that answered and lack it.
    pub async fn spread(&self, rotation: &Rotation) -> Result<()> {
        for daemon in &self.daemons {
            if (daemon.state.rotation.as_ref()).is_none_or(|it| it.step < rotation.step) {
                daemon.offer(rotation).await?;
            }
        }
        Ok(())
    }

    /// Returns the step that counts, which is another command's if that came first. The first
    /// member decides.
    pub async fn propose(&self, next: &Rotation) -> Result<Rotation> {
        self.check_complete()?;
        if let Some(last) = self.rotation() {
            self.spread(last).await?;
        }
        let kept = self.daemons[0].offer(next).await?;
        self.spread(&kept).await?;
        Ok(kept)
    }
}

impl Daemon {
    async fn ask(node: &FleetNode, addresses: &[IpAddr], keys: &Keys) -> Result<Self> {
        let listener = node
            .progress()
            .and_then(|it| it.keys.as_ref()?.daemon.as_ref());
        let listener = listener
            .context("its daemon does not report its keys, so it may be an older nodeboot")?;
        let spec = LeafSpec::new(KEY_HOLDER, Usage::Client, CREDENTIAL_LIFETIME);
        let own = keys
            .signer(KeyName::Etcd)?
            .issue(&spec, SystemTime::now())?;
        let (names, identity) = (Names::new(&listener.cluster), own.certificate + &own.key);
        let tls =
            discovery::client_config(&names, keys.trusted(KeyName::Cluster), Some(&identity))?;
        let client = DaemonClient {
            http: http::direct(tls)
                .redirect(reqwest::redirect::Policy::none())
                .build()?,
            timeout: TIMEOUT,
        };
        let mut failure = anyhow!("its Node has no address");
        for address in addresses
            .iter()
            .map(|ip| SocketAddr::new(*ip, listener.port))
        {
            match client.json(address, KEYS, None).await {
                Ok(state) => {
                    return Ok(Self {
                        client,
                        address,
                        state,
                    });
                }
                // With TLS 1.3, a server's refusal of the client comes as an alert on the first read.
                Err(cause) if format!("{cause:#}").contains("UnknownCA") => bail!(OTHER_KEYS),
                Err(cause) => failure = cause,
            }
        }
        Err(failure)
    }

    async fn offer(&self, rotation: &Rotation) -> Result<Rotation> {
        let state: KeyState =
            (self.client.json(self.address, KEYS, Some(&json!(rotation)))).await?;
        state
            .rotation
            .context("the daemon has not kept the rotation")
    }
}
