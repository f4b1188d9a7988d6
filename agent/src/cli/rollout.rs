//! `rollout` and `nodes`: the commands that show and steer a change to the fleet.

use anyhow::Result;
use serde_json::json;

use super::flags::Globals;
use super::kubeconfig_flag::KubeconfigFlag;
use super::{Exit, output, publish};
use crate::cluster::rollout::control::{self, Control};
use crate::cluster::rollout::halts::Halt;
use crate::cluster::rollout::standalone::START_A_COORDINATOR;
use crate::inspect::fleet::{Fleet, FleetNode, Health, Position, words};
use crate::logging::printable;

/// `nodes` shows them all.
const NODES_SHOWN: usize = 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show how far the published config has come, and what is in its way
    Status(KubeconfigFlag),
    /// Let no further node begin a change
    Pause(KubeconfigFlag),
    /// Let nodes begin changes again
    Resume(Resume),
    /// Publish again the config that the published one replaced
    Undo(publish::UndoArgs),
}

#[derive(clap::Args)]
pub struct Resume {
    #[command(flatten)]
    cluster: KubeconfigFlag,
    /// Also have the nodes that rejected the published config try it again
    #[arg(long)]
    retry: bool,
}

pub async fn run(globals: &Globals, command: Command) -> Result<Exit> {
    match command {
        Command::Status(cluster) => status(globals, &read(globals, &cluster).await?),
        Command::Pause(cluster) => {
            let api = cluster.connect()?;
            globals
                .deadline()
                .wait("pausing", control::set_paused(&api, true))
                .await??;
            let text = "Paused. Nodes that have begun a change finish it, and no other begins.\n";
            output::either(globals.json, &json!({"paused": true}), text)
        }
        Command::Resume(args) => {
            globals
                .deadline()
                .wait("resuming", resume(globals, args))
                .await?
        }
        Command::Undo(args) => publish::undo(globals, args).await,
    }
}

pub async fn nodes(globals: &Globals, cluster: KubeconfigFlag) -> Result<Exit> {
    let fleet = read(globals, &cluster).await?;
    output::either(
        globals.json,
        &json!({"nodes": fleet.nodes}),
        &table(fleet.nodes.iter()),
    )
}

async fn read(globals: &Globals, cluster: &KubeconfigFlag) -> Result<Fleet> {
    let api = cluster.connect()?;
    globals
        .deadline()
        .wait("listing the Nodes", Fleet::read(&api))
        .await?
}

async fn resume(globals: &Globals, args: Resume) -> Result<Exit> {
    let api = args.cluster.connect()?;
    let (fleet, mut retried) = (Fleet::read(&api).await?, Vec::new());
    control::set_paused(&api, false).await?;
    let mut text = String::from(if fleet.is_paused {
        "Resumed.\n"
    } else {
        "It was not paused.\n"
    });
    if args.retry {
        for node in &fleet.nodes {
            if let Some(generation) = node.progress().and_then(|it| it.rejected) {
                control::ask_to_retry(&api, &node.name, generation).await?;
                text += &format!("{} tries the config again.\n", node.name);
                retried.push(&node.name);
            }
        }
        Control::default().save_halts(&api).await?;
    } else if let Some(halt) = fleet.halts.first() {
        let node = &halt.node;
        log::warn!("the rollout stays halted by {node}; publish a fix, or add --retry");
    }
    output::either(
        globals.json,
        &json!({"resumed": fleet.is_paused, "retried": retried}),
        &text,
    )
}

fn status(globals: &Globals, fleet: &Fleet) -> Result<Exit> {
    let (state, pools) = (fleet.state(), fleet.pools());
    let mut text = format!("The rollout is {}.\n", words(state));
    if fleet.lacks_coordinator {
        text += &format!("No coordinator runs, so no node gets a slot; {START_A_COORDINATOR}.\n");
    }
    for halt in &fleet.halts {
        text += &printable(&format!("  {}: {}\n", halt.node, halt.cause));
    }
    let has_same_documents = |halt: &Halt| {
        (halt.change.as_ref()).is_some_and(|it| it.added.is_empty() && !it.kept.is_empty())
    };
    if fleet.halts.iter().any(|halt| !has_same_documents(halt)) {
        text +=
            "Publish a fix, or run `nodeboot rollout undo` or `nodeboot rollout resume --retry`.\n";
    } else if !fleet.halts.is_empty() {
        text += "No published document has changed, but a secret or the keys have; `nodeboot ca status` shows a key rotation.\n\
                 Remove the cause, and run `nodeboot rollout resume --retry`.\n";
    }
    let rows = pools.iter().map(|(pool, counts)| {
        let counts = counts
            .iter()
            .map(|(position, count)| format!("{count} {}", words(position)));
        vec![pool.to_string(), Vec::from_iter(counts).join(", ")]
    });
    text += &format!("\n{}\n", output::table(rows.collect()).join("\n"));
    let unmanaged = fleet.nodes.iter().filter(|node| !node.managed).count();
    if unmanaged > 0 {
        text += &format!(
            "nodeboot does not manage {}.\n",
            output::count(unmanaged, "other node")
        );
    }

    let is_notable = |node: &&FleetNode| {
        node.managed && (node.change != Position::Current || node.health != Health::Ready)
    };
    let mut notable = Vec::from_iter(fleet.nodes.iter().filter(is_notable));
    notable.sort_by_key(|node| matches!(node.change, Position::Waiting | Position::Unknown));
    if !notable.is_empty() {
        text += &format!("\n{}", table(notable.iter().copied().take(NODES_SHOWN)));
    }
    if notable.len() > NODES_SHOWN {
        text += &format!(
            "and {} more, which `nodeboot nodes` shows\n",
            notable.len() - NODES_SHOWN
        );
    }
    let halts = fleet
        .halts
        .iter()
        .map(|it| json!({"node": it.node, "cause": it.cause}));
    let object = json!({
        "state": state,
        "paused": fleet.is_paused,
        "halts": Vec::from_iter(halts),
        "lacksCoordinator": fleet.lacks_coordinator,
        "pools": pools,
        "unmanaged": unmanaged,
        "nodes": notable,
    });
    output::either(globals.json, &object, &text)
}

fn table<'a>(nodes: impl Iterator<Item = &'a FleetNode>) -> String {
    let heading = [
        "NAME",
        "POOL",
        "KUBELET",
        "RUNTIME",
        "NODEBOOT",
        "GENERATION",
        "HEALTH",
        "CHANGE",
        "REASON",
    ];
    let rows = nodes.map(|node| {
        let or_dash = |text: Option<String>| text.unwrap_or("-".into());
        vec![
            node.name.clone(),
            node.pool.clone(),
            node.kubelet.clone(),
            node.runtime.replace("://", " "),
            or_dash(node.nodeboot.clone()),
            or_dash(node.generation.map(|it| it.to_string())),
            words(node.health),
            match node.managed {
                true => words(node.change),
                false => "unmanaged".into(),
            },
            node.reason.clone().unwrap_or_default(),
        ]
    });
    let rows = [heading.map(String::from).into()].into_iter().chain(rows);
    printable(&(output::table(rows.collect()).join("\n") + "\n"))
}
