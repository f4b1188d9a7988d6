//! `nodeboot remote`: answering one request of `nodeboot cluster`, on a host.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Stdin, stdout};

use super::definition;
use super::keys::ClusterKeys;
use super::remote::{Arrival, HostState, NodeState, Request, Usage, Voter};
use crate::clients::daemon::joining::Texts;
use crate::cluster::etcd::commands::{self, Role};
use crate::cluster::etcd::leaving;
use crate::cluster::joining::client;
use crate::cluster::{OwnAddresses, Services};
use crate::config::NodeConfig;
use crate::config::cluster_file::HostRole;
use crate::config::control_plane::SECRETS_DIR;
use crate::config::layer::Layer;
use crate::delivery::first_node::{self, ClusterFiles, Data};
use crate::delivery::first_run::Progress;
use crate::delivery::join;
use crate::host::systemd::{Job, Systemd};
use crate::host::{Root, saved};
use crate::model::agent::DAEMON;
use crate::model::discovery::API_PORT;
use crate::model::join::CA;
use crate::net::{self, Deadline};
use crate::node::reset::{self, StuckPods};
use crate::node::{Machine, layers, name, privileges};
use crate::pki::pin;
use crate::setup::keys::Directory;
use crate::setup::publish::named;
use futures_util::future::join_all;

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(120);

/// `flags` are for the node's own later runs.
pub async fn serve(machine: &Machine, flags: Vec<String>) -> Result<()> {
    privileges::require_live(&machine.root)?;
    let (mut input, mut line) = (BufReader::new(tokio::io::stdin()), String::new());
    input.read_line(&mut line).await?;
    // The parser's error could quote a key.
    let request = serde_json::from_str(&line).ok();
    let request = request.context("its nodeboot does not know this request; upgrade it")?;
    let mut snapshot = None;
    match request {
        Request::Api => return relay_to_api(input).await,
        Request::Start {
            snapshot: Some(size),
            ..
        } => {
            let file = snapshot.insert(tempfile::NamedTempFile::new_in("/var/tmp")?);
            let (mut from, mut to) = (
                (&mut input).take(size),
                tokio::fs::File::from(file.reopen()?),
            );
            let copied = tokio::io::copy(&mut from, &mut to).await;
            ensure!(
                copied.context("cannot keep the snapshot in /var/tmp")? == size,
                "the snapshot is cut short"
            );
        }
        _ => {}
    }
    let data = snapshot
        .as_ref()
        .map_or(Data::Empty, |it| Data::Snapshot(it.path()));
    // sshd sends no signal to a command without a terminal, and the next run must not meet this one.
    let answer = tokio::select! {
        answer = Box::pin(answer(machine, request, data, flags)) => answer?,
        _ = input.read_u8() => bail!("the connection has ended"),
    };
    let mut out = stdout();
    if let Some(answer) = answer {
        out.write_all(format!("{answer}\n").as_bytes()).await?;
    }
    Ok(out.flush().await?)
}

/// `None` if it has written its own answer.
async fn answer(
    machine: &Machine,
    request: Request,
    data: Data<'_>,
    flags: Vec<String>,
) -> Result<Option<Value>> {
    let (root, deadline) = (&machine.root, Deadline::NEVER);
    Ok(Some(match request {
        Request::Inspect => json!(inspect(machine)?),
        Request::Files => {
            let keys = ClusterKeys::read(&Directory(root.follow(SECRETS_DIR)?))?
                .context("it has no keys")?;
            let layers = Texts::of(layers::read_all(root, keys.signing.public())?);
            json!(ClusterFiles {
                keys: keys.files,
                layers
            })
        }
        Request::Snapshot => {
            commands::send_snapshot(services(machine).await?.etcd_member()?, &mut stdout()).await?;
            return Ok(None);
        }
        Request::Api => unreachable!("it needs the input"),
        Request::Voters => {
            let overview = commands::overview(services(machine).await?.etcd_member()?).await?;
            ensure!(
                overview.quorum,
                "etcd has no quorum; see `nodeboot etcd members` there"
            );
            let voters = overview
                .members
                .into_iter()
                .filter(|it| matches!(it.role, Role::Leader | Role::Follower));
            json!(Vec::from_iter(voters.map(|it| Voter {
                name: it.name,
                healthy: it.healthy
            })))
        }
        Request::RemoveMember(name) => {
            let deadline = Deadline::after(REMOVAL_TIMEOUT);
            commands::remove(services(machine).await?.etcd_member()?, &name, deadline).await?;
            Value::Null
        }
        Request::Start {
            name,
            cluster,
            former,
            ..
        } => {
            check_gone(&former, &cluster).await?;
            json!(first_node::start(machine, (&name, cluster), data, flags, deadline).await?)
        }
        Request::Join {
            name,
            role,
            pool,
            address,
            token,
        } => {
            let own = named(
                "the cluster file",
                &json!({"node": {"name": name}}).to_string(),
            );
            let control_plane = role == HostRole::ControlPlane;
            let args = join::Args {
                address,
                token,
                control_plane,
                pool,
                bundle: None,
            };
            join::join(machine, vec![own], &args, flags, deadline).await?;
            Value::Null
        }
        Request::Reconnect(address) => json!(reconnect(root, address).await?),
        Request::Reset { name, pins } => {
            let Usage::Node(node) = inspect(machine)?.usage else {
                bail!("the machine is no longer a node");
            };
            ensure!(node.is(&name, &pins), "the machine has become another node");
            leaving::check(machine, deadline).await?;
            let data = match node.role {
                HostRole::ControlPlane => reset::Data::Wipe,
                HostRole::Worker => reset::Data::Keep,
            };
            if let Some(failure) = reset::reset(machine, data, StuckPods::Fail, deadline)
                .await?
                .failure()
            {
                bail!("{failure}");
            }
            Value::Null
        }
    }))
}

/// A node of the old control plane has newer data than a backup, and would give it up for the restored data.
async fn check_gone(former: &[IpAddr], cluster: &ClusterFiles) -> Result<()> {
    let (pins, own) = (
        ClusterKeys::new(&cluster.keys)?.pins,
        net::addresses::primary().addresses,
    );
    let layers = Texts(cluster.layers.0.clone()).into_layers();
    let port = definition::merged(&layers, &Layer::OF_CONTROL_PLANE)?
        .discovery
        .port;
    let answers = async |address: &IpAddr| {
        let offered = client::offered_authority((*address, port).into())
            .await
            .ok()?;
        (!pin::all(&offered).is_disjoint(&pins)).then_some(*address)
    };
    let others = former.iter().filter(|it| !own.contains(it));
    if let Some(address) = join_all(others.map(answers))
        .await
        .into_iter()
        .flatten()
        .next()
    {
        bail!(
            "a control-plane node of this cluster still runs at {address}, and may have newer data than the backup; restore from that node, or shut it down for good"
        );
    }
    Ok(())
}

async fn services(machine: &Machine) -> Result<Services> {
    let services = Services::load(machine)?;
    // A daemon that is silent in this round counts as silent later.
    _ = services.discovery.round(&mut None).await;
    Ok(services)
}

fn inspect(machine: &Machine) -> Result<HostState> {
    let root = &machine.root;
    let (config, usage) = match Progress::of(root) {
        Err(cause) => (NodeConfig::default(), Usage::Unusable(format!("{cause:#}"))),
        Ok(Progress::Blank) => (NodeConfig::default(), Usage::Blank),
        Ok(Progress::Begun(own)) => {
            let arrival = own
                .etcd
                .bootstrap_until
                .map_or(Arrival::Begun, |_| Arrival::Bootstrapping);
            let usage = node(root, &own, arrival)?;
            (*own, usage)
        }
        Ok(Progress::Done(_, loaded)) => {
            let usage = node(root, &loaded.config, Arrival::Done)?;
            (loaded.config, usage)
        }
    };
    let addresses = OwnAddresses::new(config, machine.instance.saved()).now();
    Ok(HostState { addresses, usage })
}

fn node(root: &Root, config: &NodeConfig, arrival: Arrival) -> Result<Usage> {
    let (role, ca) = match config.control_plane {
        Some(_) => (HostRole::ControlPlane, format!("{SECRETS_DIR}/ca.crt")),
        None => (HostRole::Worker, CA.into()),
    };
    let keys = Directory(root.follow(SECRETS_DIR)?).keys();
    Ok(Usage::Node(NodeState {
        key_step: keys.and_then(|it| it.history()).map_or(0, |it| it.step),
        name: name::current(root, config),
        member: config
            .control_plane
            .as_ref()
            .and_then(|it| it.member.clone()),
        pool: config.node.pool.clone(),
        ca: pin::of_pem(&root.text(ca)?).ok(),
        control_plane: saved::member_list(root)?
            .members
            .into_values()
            .flatten()
            .collect(),
        role,
        arrival,
    }))
}

/// The daemon verifies whoever answers at `address`, and forgets this entry when it has the real ones.
async fn reconnect(root: &Root, address: IpAddr) -> Result<()> {
    let systemd = Systemd::connect(Deadline::NEVER).await?;
    let mut list = saved::member_list(root)?;
    list.members.insert("reconnect".into(), vec![address]);
    saved::write(root, &list)?;
    for unit in [DAEMON, "kubelet.service"] {
        systemd.run(Job::Restart, unit).await?;
    }
    Ok(())
}

async fn relay_to_api(input: BufReader<Stdin>) -> Result<()> {
    let server = tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, API_PORT)).await;
    let (from_server, to_server) = server
        .context("its API server is not running")?
        .into_split();
    let mut out = stdout();
    out.write_all(b"\n").await?;
    out.flush().await?;
    super::api::relay((input, out), (from_server, to_server)).await;
    Ok(())
}
