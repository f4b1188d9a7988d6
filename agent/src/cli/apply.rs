use std::path::PathBuf;

use anyhow::Result;

use super::Exit;
use super::flags::{Force, Globals, Selection};
use super::output::{self, count};
use crate::cluster::Services;
use crate::cluster::etcd::before_change::EtcdBackup;
use crate::cluster::joining::following;
use crate::config::Problems;
use crate::engine::report::{Failure, Outcome, Report, Status};
use crate::node::change::waiting::{self, Goal};
use crate::node::{Machine, apply, generations, layers, privileges};
use crate::setup::pack::Bundle;
use crate::types::Arch;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    force: Force,
    /// Return only when the node has proved healthy, and fail if it does not
    #[arg(long)]
    wait: bool,
    /// Take downloads from this file, which `nodeboot pack` made
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
}

pub async fn run(globals: &Globals, args: Args) -> Result<Exit> {
    let deadline = globals.deadline();
    if !globals.has_config() {
        refresh_layers(&globals.existing_node().await?).await;
    }
    let (machine, loaded) = globals.machine_and_config(deadline).await?;
    let (options, check) = (args.selection.into(), args.force.into());
    if args.wait && !machine.root.is_live() {
        return Err(Problems::one("--wait needs the running machine, and takes no --root").into());
    }
    if let Some(path) = &args.bundle {
        let bundle = Bundle::open(path, Arch::OWN)?;
        privileges::require(&machine.root)?;
        bundle.unpack(&machine.root)?;
    }
    let mut report = apply::apply(&machine, &EtcdBackup, &loaded, options, check, deadline).await?;
    if args.wait
        && report.status != Status::Failed
        && let Err(cause) = waiting::until(Goal::Verified, &machine, &loaded, deadline).await
    {
        report.status = Status::Failed;
        report.errors.push(Failure::new(None, &cause));
    }
    show(globals, &report)
}

/// The daemon does this at each poll, but it may be what is broken.
async fn refresh_layers(machine: &Machine) {
    let saved = generations::saved_config(&machine.root).ok();
    if machine.root.is_live() && saved.as_ref().and_then(layers::signer).is_some() {
        let refresh = async { following::refresh(&machine.root, &Services::load(machine)?).await };
        if let Err(cause) = refresh.await {
            log::warn!("{cause:#}; going on with the node's copy");
        }
    }
}

/// Prints what a run did, and says how the command ends.
pub fn show(globals: &Globals, report: &Report) -> Result<Exit> {
    let exit = output::errors(report).unwrap_or(Exit::Done);
    output::either(globals.json, report, &summary(report)).map(|_| exit)
}

fn summary(report: &Report) -> String {
    let outcomes = Vec::from_iter(report.changes.iter().map(|change| change.outcome));
    let with = |outcome| outcomes.iter().filter(|it| **it == outcome).count();
    let mut parts = vec![match report.changes.len() + report.errors.len() {
        0 => "Nothing to change".to_owned(),
        _ => format!("{} made", count(with(Outcome::Done), "change")),
    }];
    let others = [
        (report.errors.len(), "failed"),
        (with(Outcome::Skipped), "not tried"),
        (with(Outcome::Queued), "still to come"),
        (report.deferred.len(), "left for the running machine"),
    ];
    let others = others.iter().filter(|(n, _)| *n > 0);
    parts.extend(others.map(|(n, what)| format!("{n} {what}")));
    format!("{} ({} ms).\n", parts.join(", "), report.millis)
}
