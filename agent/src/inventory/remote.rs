//! What `nodeboot cluster` asks of the nodeboot on a host.
//!
//! A request is one line of JSON on standard input. A host may run an older release, so a change
//! here may only add requests, and fields that have a default.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::binary::Binary;
use super::progress::HostProgress;
use super::ssh::{Session, Ssh};
use crate::config::cluster_file::{Destination, HostRole};
use crate::config::control_plane::MemberName;
use crate::config::discovery::HostPort;
use crate::config::node::LabelValue;
use crate::delivery::first_node::ClusterFiles;
use crate::net::Deadline;
use crate::types::{DnsName, Sha256};

const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// Room for the layers of thousands of hosts.
const ANSWER_LIMIT: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    /// Answered by a [`HostState`].
    Inspect,
    /// Answered by [`ClusterFiles`].
    Files,
    /// Answered by etcd's data.
    Snapshot,
    /// Answered by a line break, after which the session is a connection to the host's API server.
    Api,
    /// Answered by a list of [`Voter`].
    Voters,
    RemoveMember(String),
    /// The line is followed by a snapshot of this many bytes, unless the cluster is new.
    Start {
        name: DnsName,
        cluster: ClusterFiles,
        snapshot: Option<u64>,
        /// Where its control plane was. None of these may answer.
        former: Vec<IpAddr>,
    },
    Join {
        name: DnsName,
        role: HostRole,
        pool: Option<LabelValue>,
        address: HostPort,
        token: String,
    },
    /// Tells a worker where the control plane is now, and has its kubelet register again.
    Reconnect(IpAddr),
    /// Only if it is still this node, of the cluster with these pins.
    Reset {
        name: DnsName,
        pins: BTreeSet<String>,
    },
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HostState {
    pub addresses: Vec<IpAddr>,
    pub usage: Usage,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Usage {
    #[default]
    Blank,
    Node(NodeState),
    /// With the cause.
    Unusable(String),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeState {
    pub name: Option<DnsName>,
    pub role: HostRole,
    pub member: Option<MemberName>,
    pub pool: Option<LabelValue>,
    /// The pin of its cluster's CA, once it has that.
    pub ca: Option<String>,
    /// How far a control-plane node's keys have been rotated.
    #[serde(default)]
    pub key_step: u64,
    pub arrival: Arrival,
    /// The control plane's addresses, as it last knew them.
    pub control_plane: Vec<IpAddr>,
}

impl NodeState {
    pub fn has_keys(&self, pins: &BTreeSet<String>, step: u64) -> bool {
        self.ca.as_ref().is_some_and(|own| pins.contains(own)) && self.key_step == step
    }

    pub fn is(&self, name: &DnsName, pins: &BTreeSet<String>) -> bool {
        self.name.as_ref() == Some(name) && self.ca.as_ref().is_none_or(|own| pins.contains(own))
    }

    /// A node that joined by hand may have chosen another name for its etcd member.
    pub fn check_member(&self, name: &DnsName) -> Result<(), String> {
        match &self.member {
            Some(member) if MemberName::of_node(name).as_ref() != Ok(member) => Err(format!(
                "its etcd member is named {member}, and a cluster file needs that to be the node's name; remove it by hand"
            )),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Arrival {
    /// It has begun to make a new cluster.
    Bootstrapping,
    /// It has begun to join one, or to restore one.
    Begun,
    Done,
}

#[derive(Serialize, Deserialize)]
pub struct Voter {
    pub name: String,
    pub healthy: bool,
}

/// What a host says of itself.
#[derive(Clone, Default)]
pub struct Probe {
    /// As `uname -m` prints it.
    pub machine: String,
    /// Tells one running machine from another.
    pub boot_id: String,
    /// The hash of its nodeboot.
    pub binary: Option<Sha256>,
    pub state: HostState,
}

impl Probe {
    pub fn node(&self) -> Option<&NodeState> {
        match &self.state.usage {
            Usage::Node(node) => Some(node),
            _ => None,
        }
    }

    fn parse(output: &str) -> Option<Self> {
        let mut lines = output.lines();
        let (machine, boot_id, is_used) = (
            lines.next()?.into(),
            lines.next()?.into(),
            lines.next()? == "used",
        );
        let binary = lines
            .next()
            .and_then(|it| it.split(' ').next()?.parse().ok());
        let state = lines.next().and_then(|it| serde_json::from_str(it).ok());
        let state = state.unwrap_or_else(|| HostState {
            addresses: Vec::new(),
            usage: match is_used {
                true => Usage::Unusable("nodeboot manages it already, and cannot say as what; see `nodeboot status` there".into()),
                false => Usage::Blank,
            },
        });
        Some(Self {
            machine,
            boot_id,
            binary,
            state,
        })
    }
}

#[derive(Clone)]
pub struct Remote {
    ssh: Ssh,
    /// For nodeboot on the host.
    flags: Vec<String>,
}

impl Remote {
    pub fn new(ssh_config: Option<std::path::PathBuf>, flags: Vec<String>) -> Self {
        let ssh = Ssh { config: ssh_config };
        Self { ssh, flags }
    }

    async fn send(
        &self,
        to: &Destination,
        step: &str,
        request: &Request,
        progress: Option<&HostProgress>,
    ) -> Result<Session> {
        let arguments = Vec::from_iter(
            [step]
                .into_iter()
                .chain(self.flags.iter().map(String::as_str)),
        );
        let mut session = self.ssh.start(to, &arguments, progress).await?;
        // If the step has ended already, its exit status says why.
        _ = session
            .input
            .write_all((serde_json::to_string(request)? + "\n").as_bytes())
            .await;
        Ok(session)
    }

    /// It changes nothing, and needs no nodeboot on the host.
    pub(super) async fn probe(&self, to: &Destination) -> Result<Probe> {
        let probe = async { answer(self.send(to, "probe", &Request::Inspect, None).await?).await };
        let output = Deadline::after(PROBE_TIMEOUT)
            .bound(&format!("asking {to}"), probe)
            .await??;
        Probe::parse(&output)
            .with_context(|| format!("{to} does not answer as a Linux machine does"))
    }

    pub(super) async fn install(&self, to: &Destination, binary: &Binary) -> Result<()> {
        let (size, hash) = (binary.bytes.len().to_string(), binary.sha256.to_string());
        let mut session = self.ssh.start(to, &["install", &size, &hash], None).await?;
        _ = session.input.write_all(&binary.bytes).await;
        answer(session).await.map(drop)
    }

    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        to: &Destination,
        request: &Request,
        progress: Option<&HostProgress>,
    ) -> Result<T> {
        let output = answer(self.send(to, "run", request, progress).await?).await?;
        // The parser's error could quote a key.
        (serde_json::from_str(&output).ok())
            .context("its nodeboot's answer is not the expected JSON")
    }

    /// For a request that `content` follows.
    pub(super) async fn upload(
        &self,
        to: &Destination,
        request: &Request,
        mut content: impl AsyncRead + Unpin,
        progress: &HostProgress,
    ) -> Result<()> {
        let mut session = self.send(to, "run", request, Some(progress)).await?;
        if let Err(cause) = tokio::io::copy(&mut content, &mut session.input).await
            && cause.kind() != std::io::ErrorKind::BrokenPipe
        {
            return Err(cause.into());
        }
        answer(session).await.map(drop)
    }

    pub(super) async fn snapshot(
        &self,
        to: &Destination,
        out: &mut (impl AsyncWrite + Unpin),
    ) -> Result<()> {
        let mut session = self.send(to, "run", &Request::Snapshot, None).await?;
        (tokio::io::copy(&mut session.output, out).await).context("cannot keep the snapshot")?;
        session.finish().await
    }

    pub(super) async fn connect_to_api(&self, to: &Destination) -> Result<Session> {
        let mut session = self.send(to, "run", &Request::Api, None).await?;
        match session.output.read_u8().await {
            Ok(_) => Ok(session),
            Err(cause) => Err(session.finish().await.err().unwrap_or(cause.into())),
        }
    }
}

async fn answer(mut session: Session) -> Result<String> {
    let mut output = Vec::new();
    let length = (&mut session.output)
        .take(ANSWER_LIMIT)
        .read_to_end(&mut output)
        .await?;
    anyhow::ensure!((length as u64) < ANSWER_LIMIT, "its answer has no end");
    session.finish().await?;
    Ok(String::from_utf8_lossy(&output).into_owned())
}

#[test]
fn a_host_whose_nodeboot_cannot_answer_is_blank_only_if_it_is_unused() {
    let usage = |rest: &str| Probe::parse(&format!("x86_64\nid\n{rest}")).map(|it| it.state.usage);
    assert!(matches!(usage("unused\n"), Some(Usage::Blank)));
    assert!(matches!(usage("used\nabc  -\n"), Some(Usage::Unusable(_))));
    assert!(usage("").is_none());
}
