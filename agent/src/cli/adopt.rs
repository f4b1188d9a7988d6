use anyhow::{Result, bail};
use serde_json::json;

use super::flags::Globals;
use super::{Exit, output, plan};
use crate::config::Problems;
use crate::delivery::adopt::{self, Progress};
use crate::delivery::kubeadm_config::{Follow, FollowFlag};
use crate::engine::report::Report;
use crate::logging;
use crate::stored::files::KUBEADM_CONFIG;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    follow: FollowFlag,
    /// Print the NodeConfig that equals this worker, and change nothing
    #[arg(long)]
    print: bool,
    /// Show what would change, and change nothing
    #[arg(long, conflicts_with = "print")]
    dry_run: bool,
    /// Hand the worker back to kubeadm
    #[arg(long, conflicts_with_all = ["print", "dry_run"])]
    undo: bool,
}

pub async fn run(globals: &Globals, args: Args) -> Result<Exit> {
    if globals.has_config() {
        let message = "adopt writes the config itself; name a further one with --follow";
        bail!(Problems::one(message));
    }
    let (deadline, machine) = (globals.deadline(), globals.machine().await?);
    let unchanged = |text| output::either(globals.json, &Report::default(), text);
    if args.undo {
        return match adopt::undo(&machine, deadline).await? {
            Some(report) => {
                output::either(globals.json, &report, "The worker is kubeadm's again.\n")
            }
            None => unchanged("This machine is not adopted, so nothing has changed.\n"),
        };
    }
    let follow = Follow::of(&args.follow, &machine.root)?;
    let progress = adopt::progress(&machine.root, &follow)?;
    let print = |config: &str| {
        let config = logging::redact(config);
        output::either(globals.json, &json!({"config": config}), &config)
    };
    match progress {
        Progress::Done if args.print => return print(&machine.root.text(KUBEADM_CONFIG.path)?),
        Progress::Done => return unchanged("This worker is adopted already.\n"),
        Progress::NotBegun if args.print || args.dry_run => {
            let prepared = adopt::prepare(&machine, &follow, deadline).await?;
            return match args.print {
                true => print(prepared.config()),
                false => output::either(
                    globals.json,
                    &prepared.plan,
                    &plan::describe(&prepared.plan),
                ),
            };
        }
        _ if args.print || args.dry_run => bail!(Problems::one(format!(
            "{}; {}",
            adopt::UNFINISHED,
            adopt::unfinished(&machine.root).unwrap_or_default()
        ))),
        Progress::Begun => log::info!("finishing an adoption that was cut short"),
        Progress::NotBegun | Progress::Abandoned => {
            adopt::undo(&machine, deadline).await?;
            let prepared = adopt::prepare(&machine, &follow, deadline).await?;
            if !globals.json {
                output::print(&plan::describe(&prepared.plan))?;
            }
            prepared.begin(&machine.root, deadline).await?;
        }
    }
    let report = adopt::finish(&machine, &follow, deadline).await?;
    let text = format!(
        "The worker is adopted, and is Ready. Its config is {}.\n\
         `nodeboot adopt --undo` hands it back to kubeadm.\n",
        KUBEADM_CONFIG.path
    );
    output::either(globals.json, &report, &text)
}
