//! `rollback`, `pause`, `resume`, `reset` and `certs renew`: an operator's hand on a node that exists.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::flags::{Force, Globals};
use super::{Exit, apply, output};
use crate::agent::rollback::{Cause, RolledBack};
use crate::config::Problems;
use crate::config::values::Span;
use crate::daemon::renewal;

const RENEWAL_TIME: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Pause {
    /// Resume by itself after this long, such as 2h
    #[arg(long = "for", value_name = "DURATION")]
    length: Option<Span>,
}

#[derive(clap::Args)]
pub struct Reset {
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

#[derive(clap::Subcommand)]
pub enum Certs {
    /// Replace this node's certificates now
    Renew,
}

pub async fn rollback(globals: &Globals, force: Force) -> Result<Exit> {
    let (deadline, agent) = (globals.deadline(), globals.node_agent().await?);
    let RolledBack { from, to, report } = agent
        .roll_back(Cause::Operator(force.into()), deadline)
        .await?;
    log::info!(
        "generation {to} is in force; the daemon will not take up {from} again, but `nodeboot apply` does"
    );
    if !globals.json {
        return apply::show(globals, &report);
    }
    let mut object = json!(report);
    (object["from"], object["generation"]) = (from.into(), to.into());
    output::json(&object)?;
    Ok(output::errors(&report).unwrap_or(Exit::Done))
}

pub async fn pause(globals: &Globals, args: Pause) -> Result<Exit> {
    let length = args.length.map(|length| length.0);
    let pause = globals
        .node_agent()
        .await?
        .pause(length, globals.deadline())
        .await?;
    let end = pause.until.as_deref().unwrap_or("`nodeboot resume`");
    output::either(
        globals.json,
        &json!({"paused": pause}),
        &format!("Paused until {end}.\n"),
    )
}

pub async fn resume(globals: &Globals) -> Result<Exit> {
    let was_paused = globals
        .node_agent()
        .await?
        .resume(globals.deadline())
        .await?;
    let text = if was_paused {
        "Resumed.\n"
    } else {
        "It was not paused.\n"
    };
    output::either(globals.json, &json!({"resumed": was_paused}), text)
}

pub async fn reset(globals: &Globals, args: Reset) -> Result<Exit> {
    let agent = globals.node_agent().await?;
    if !args.yes && !is_confirmed() {
        return Err(
            Problems::one("nothing was reset; confirm on a terminal, or pass --yes").into(),
        );
    }
    let report = agent.reset(globals.deadline()).await?;
    log::info!(
        "packages, mounts, etcd's data and nodeboot itself stay, and so does the Node in the cluster"
    );
    apply::show(globals, &report)
}

fn is_confirmed() -> bool {
    let mut answer = String::new();
    if std::io::stdin().is_terminal() {
        eprint!(
            "This ends the node's pods, and removes its credentials and all that nodeboot installed.\nType yes to go on: "
        );
        _ = std::io::stdin().read_line(&mut answer);
    }
    answer.trim() == "yes"
}

pub async fn certs(globals: &Globals, Certs::Renew: Certs) -> Result<Exit> {
    let (deadline, agent) = (
        globals.deadline().or_after(RENEWAL_TIME),
        globals.node_agent().await?,
    );
    apply::show(globals, &renewal::renew(&agent, deadline).await?)
}
