use anyhow::{Context, Result};

use super::Exit;
use super::flags::{Extent, Force, Globals};
use super::output::{self, count};
use crate::agent::Caution;
use crate::daemon::Node;
use crate::daemon::etcd::operator::snapshot_before_upgrade;
use crate::engine::Options;
use crate::engine::report::{Outcome, Report};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    extent: Extent,
    #[command(flatten)]
    force: Force,
}

pub async fn run(globals: &Globals, args: Args) -> Result<Exit> {
    show(
        globals,
        &apply(globals, args.extent.into(), args.force.into()).await?,
    )
}

pub async fn apply(globals: &Globals, options: Options, caution: Caution) -> Result<Report> {
    let (deadline, agent) = (globals.deadline(), globals.agent().await?);
    let loaded = globals.resolved_config(&agent, deadline).await?;
    if caution == Caution::Checked {
        // A step that is refused needs no snapshot.
        agent.check_step(&loaded)?;
        if loaded.config.runs_etcd()
            && let Ok(node) = Node::load(agent.clone())
        {
            let snapshot = snapshot_before_upgrade(&node, &loaded.config);
            (deadline.wait("taking a snapshot", snapshot).await?)
                .context("etcd is upgraded only after a snapshot; --force does without")?;
        }
    }
    agent.apply(&loaded, options, caution, deadline).await
}

/// Prints what a run did, and says how the command ends.
pub fn show(globals: &Globals, report: &Report) -> Result<Exit> {
    let exit = output::errors(report).unwrap_or(Exit::Done);
    match globals.json {
        true => output::json(report)?,
        false => output::print(&summary(report))?,
    }
    Ok(exit)
}

fn summary(report: &Report) -> String {
    let with = |outcome| {
        report
            .changes
            .iter()
            .filter(|c| c.outcome == outcome)
            .count()
    };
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
    parts.extend(
        others
            .iter()
            .filter(|(n, _)| *n > 0)
            .map(|(n, what)| format!("{n} {what}")),
    );
    format!("{} ({} ms).\n", parts.join(", "), report.millis)
}
