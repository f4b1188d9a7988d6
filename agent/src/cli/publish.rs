//! `publish`, and the work of `rollout undo`.

use anyhow::Result;
use serde_json::json;

use super::flags::Globals;
use super::kubeconfig_flag::KubeconfigFlag;
use super::{Exit, output, plan};
use crate::clients::kubernetes::Kubernetes;
use crate::config::Problems;
use crate::config::layer::Layer;
use crate::engine::report::Status;
use crate::inspect::publication::{End, Follower, Goal};
use crate::inspect::rollout_wait;
use crate::logging::printable;
use crate::net::Deadline;
use crate::setup::lock_file;
use crate::setup::publish::{self, Outcome, Publication};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: publish::Options,
    #[command(flatten)]
    locking: lock_file::Options,
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
pub struct UndoArgs {
    #[command(flatten)]
    options: publish::Options,
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
struct Wait {
    /// Follow the rollout until it ends. Exits 1 if it halts, and 3 if some nodes have yet to change
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    #[command(flatten)]
    cluster: KubeconfigFlag,
}

impl Wait {
    /// Before anything is published, so that a bad kubeconfig changes nothing.
    fn connect(&self) -> Result<Option<Kubernetes>, Problems> {
        self.wait.then(|| self.cluster.connect()).transpose()
    }
}

pub async fn run(globals: &Globals, args: Args) -> Result<Exit> {
    let (deadline, machine) = (globals.deadline(), globals.machine().await?);
    let layer = args.options.layer()?;
    let (api, files) = (
        args.wait.connect()?,
        globals.given_locations(&machine.root)?,
    );
    let options = (&args.options, &args.locking);
    let cluster = || args.wait.cluster.connect();
    let publication = publish::prepare(&machine, &files, options, cluster, deadline).await?;
    finish(globals, publication, layer, api, deadline).await
}

pub async fn undo(globals: &Globals, args: UndoArgs) -> Result<Exit> {
    let (deadline, machine) = (globals.deadline(), globals.machine().await?);
    let layer = args.options.layer()?;
    let (api, cluster) = (args.wait.connect()?, || args.wait.cluster.connect());
    let publication = publish::prepare_undo(&machine, &args.options, cluster, deadline).await?;
    finish(globals, publication, layer, api, deadline).await
}

/// Publishes, follows the rollout if there is an `api`, and prints how it all ended.
async fn finish(
    globals: &Globals,
    publication: Publication,
    layer: Option<Layer>,
    api: Option<Kubernetes>,
    deadline: Deadline,
) -> Result<Exit> {
    let outcome = write(globals, publication).await?;
    let follower = Follower::new(match layer {
        Some(layer) => Goal::Layer(layer, outcome.revision),
        None => Goal::Location {
            revision: outcome.revision,
            replaced: outcome.replaced,
        },
    });
    let (end, text) = match api {
        Some(api) => (
            rollout_wait::follow(&api, follower, deadline).await,
            "The rollout is complete.\n",
        ),
        None => (End::Done, ""),
    };
    let mut object = json!(outcome);
    let (status, text, exit) = match end {
        End::Done => (Status::Done, text, Exit::Done),
        End::Pending => (Status::Pending, "", Exit::Pending),
        End::Failed(cause) => {
            log::error!("{}", printable(&cause));
            object["errors"] = json!([{"resource": null, "message": cause}]);
            (Status::Failed, "", Exit::Failed)
        }
    };
    object["status"] = json!(status);
    output::either(globals.json, &object, text).map(|_| exit)
}

async fn write(globals: &Globals, publication: Publication) -> Result<Outcome> {
    let say = |text: String| match globals.json {
        true => Ok(()),
        false => output::print(&text),
    };
    let planned = &publication.outcome;
    planned.warnings.iter().for_each(|it| log::warn!("{it}"));
    let changes = planned.written;
    if changes {
        say(describe(planned))?;
    }
    let outcome = publication.write().await?;
    let (revision, location) = (outcome.revision, printable(&outcome.location));
    let mark = if outcome.emergency {
        " as an emergency"
    } else {
        ""
    };
    say(match (changes, outcome.written) {
        (_, true) => format!("Published revision {revision} to {location}{mark}.\n"),
        (true, _) => format!("Revision {revision} would be published to {location}{mark}.\n"),
        _ => format!("Revision {revision} is published at {location}{mark} already.\n"),
    })?;
    Ok(outcome)
}

pub fn coloured(diff: &str) -> String {
    String::from_iter(diff.lines().map(|row| {
        let style = plan::diff_style(row);
        format!("{style}{}{style:#}\n", printable(row))
    }))
}

fn describe(outcome: &Outcome) -> String {
    let mut text = match &outcome.diff {
        Some(diff) => coloured(diff),
        None => "What is published now is no valid config, so no diff is shown.\n".into(),
    };
    text += &format!("Class: {}\n", outcome.class);
    for reason in &outcome.reasons {
        text += &format!("  {}\n", printable(reason));
    }
    text + "This is what the two configs show. Each node decides the class for itself.\n"
}
