//! `ca rotate`, `ca status` and `secrets rotate`.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::credentials::Cluster;
use super::flags::Globals;
use super::{Exit, output};
use crate::logging::printable;
use crate::node::sources;
use crate::pki::key_history::KeyName;
use crate::pki::rotation::{Phase, Unfinished};
use crate::rotation::status::{Status, listed, purpose};
use crate::rotation::{self, Command, Copies, End, Outcome, Request};

const STATUS_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Subcommand)]
pub enum Ca {
    /// Replace the cluster's CAs and its service-account key, or continue doing so
    Rotate(RotateCa),
    /// Show when the CAs expire, a rotation's phase, and the nodes that are behind
    Status(Cluster),
}

#[derive(clap::Args)]
pub struct RotateCa {
    /// The keys to replace [default: all]
    #[arg(value_name = "KEY")]
    keys: Vec<KeyName>,
    #[command(flatten)]
    common: Rotate,
    /// Stop when every node has this phase
    #[arg(long, value_name = "PHASE")]
    until: Option<Phase>,
    /// Do not wait for these workers. They must join again if they miss the last phase
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    skip: Vec<String>,
}

#[derive(clap::Args)]
pub struct Rotate {
    #[command(flatten)]
    cluster: Cluster,
    /// Return to the old keys, unless the last phase has begun
    #[arg(long)]
    undo: bool,
}

#[derive(clap::Subcommand)]
pub enum Secrets {
    /// Replace the key that encrypts Secrets, or continue doing so
    Rotate(Rotate),
}

pub async fn ca(globals: &Globals, command: Ca) -> Result<Exit> {
    let args = match command {
        Ca::Rotate(args) => args,
        Ca::Status(cluster) => return status(globals, &cluster).await,
    };
    let request = Request {
        command: Command::Ca,
        named: args.keys.into_iter().collect(),
        undo: args.common.undo,
        until: args.until,
        skip: args.skip,
    };
    let outcome = rotate(globals, &args.common.cluster, &request).await?;
    let Outcome {
        rotation,
        keys,
        end,
    } = &outcome;
    let pin = keys.id(KeyName::Cluster)?;
    let mut text = summary(&outcome);
    if *end == End::Finished && !rotation.is_undo && rotation.names.contains(&KeyName::Cluster) {
        text += &format!(
            "Other kubeconfigs no longer work, and `nodeboot kubeconfig` issues new ones.\n\
             Where a config has `cluster.ca`, give it the new ca.crt, or the pin {pin}.\n\
             Running pods trust the old CA until they are replaced. Replace them before it expires, and at once if it has leaked.\n"
        );
    }
    let object = json!({
        "keys": rotation.names,
        "phase": Some(rotation.phase).filter(|_| *end != End::Finished),
        "undo": rotation.is_undo,
        "caSha256": pin,
    });
    output::either(globals.json, &object, &text).map(|_| exit(*end))
}

pub async fn secrets(globals: &Globals, Secrets::Rotate(args): Secrets) -> Result<Exit> {
    let request = Request {
        command: Command::Secrets,
        named: Default::default(),
        undo: args.undo,
        until: None,
        skip: Vec::new(),
    };
    let outcome = rotate(globals, &args.cluster, &request).await?;
    let state = match (outcome.end, outcome.rotation.phase) {
        (End::Finished, _) => "idle",
        (_, Phase::Trust) => "added",
        _ => "promoted",
    };
    let object = json!({"rotation": state});
    output::either(globals.json, &object, &summary(&outcome)).map(|_| exit(outcome.end))
}

async fn rotate(globals: &Globals, cluster: &Cluster, request: &Request) -> Result<Outcome> {
    let (keys, deadline) = (cluster.keys(globals).await?, globals.deadline());
    let copies = Copies {
        directory: cluster.directory()?,
        cloud: sources::without_config(&globals.existing_node().await?.session, deadline).cloud,
    };
    rotation::rotate((&cluster.server(), keys), request, &copies, deadline).await
}

fn exit(end: End) -> Exit {
    match end {
        End::Finished | End::Reached => Exit::Done,
        End::NeedsRestarts | End::TimedOut => Exit::Pending,
    }
}

fn continuation(current: &Unfinished) -> String {
    let line = |undo| Command::of(current).line(undo);
    match current.is_undo || current.phase == Phase::Distrust {
        true => format!("`{}` continues it.\n", line(current.is_undo)),
        false => format!(
            "`{}` continues it, and `{}` takes it back.\n",
            line(false),
            line(true)
        ),
    }
}

fn summary(Outcome { rotation, end, .. }: &Outcome) -> String {
    let (names, phase) = (listed(&rotation.names), rotation.phase);
    let back_up = "Back up the cluster's keys again, since an earlier copy cannot restore a later snapshot.\n";
    match end {
        End::Finished if rotation.is_undo => format!("Undid the rotation of {names}.\n{back_up}"),
        End::Finished => format!("Replaced {names}.\n{back_up}"),
        End::Reached => format!("Every node has the phase {phase}. {}", continuation(rotation)),
        End::TimedOut => format!(
            "The time ran out in the phase {phase}, and `nodeboot ca status` shows who is behind. {}",
            continuation(rotation)
        ),
        End::NeedsRestarts => "Every node trusts both CAs. The old one may not cross-sign the new one, so a pod \
            that has read only the old one would lose the API.\n\
            Replace all pods that use the API, and then run `nodeboot ca rotate --until distrust`.\n"
            .into(),
    }
}

async fn status(globals: &Globals, cluster: &Cluster) -> Result<Exit> {
    let (keys, server) = (cluster.keys(globals).await?, cluster.server());
    let deadline = globals.deadline().or_after(STATUS_TIMEOUT);
    let status = (deadline.bound("asking the cluster", Status::read(&server, &keys))).await??;
    let mut text = match &status.unfinished {
        None if status.abandoned.is_empty() => "No rotation is under way.\n".into(),
        None => format!(
            "A rotation of {} was cut short by a restore or a replaced node, and the old keys are still trusted.\n\
             `nodeboot ca rotate` begins another, which ends that.\n",
            listed(&status.abandoned)
        ),
        Some(current) => format!(
            "The {} of {} is in the phase {}: {}.\n{}",
            if current.is_undo {
                "undoing of the rotation"
            } else {
                "rotation"
            },
            listed(&current.names),
            current.phase,
            purpose(current),
            continuation(current)
        ),
    };
    let heading = ["CA", "EXPIRES", "SHA256"].map(String::from).into();
    let rows = (status.authorities.iter()).map(|it| {
        vec![
            it.name.argument(),
            it.expires.to_string(),
            it.sha256.clone(),
        ]
    });
    text += &format!(
        "\n{}\n",
        output::table([heading].into_iter().chain(rows).collect()).join("\n")
    );
    if !status.behind.is_empty() {
        text += &format!("\nBehind: {}\n", output::count(status.behind.len(), "node"));
    }
    for behind in &status.behind {
        text += &printable(&format!("  {} {}\n", behind.node, behind.reason));
    }
    output::either(globals.json, &status, &text)
}
