//! What the units of `install` run.

use anyhow::{Context, Result};
use clap::Parser;

use super::flags::Globals;
use super::{Cli, Exit};
use crate::delivery::install;

/// A run holds the lock, which the daemon needs too, so it must end. The unit then tries again.
const ATTEMPT: &str = "--timeout=30m";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Step {
    /// Set aside another node's identity, if this disk is a copy of its disk
    Identity,
    /// Apply the config that was given to install
    Apply,
}

pub async fn run(globals: &Globals, step: Step) -> Result<Exit> {
    let agent = globals.agent().await?;
    match step {
        Step::Identity => install::claim_disk(&agent, globals.deadline())
            .await
            .map(|()| Exit::Done),
        Step::Apply => {
            // The saved arguments are the node's own, and would change the running machine.
            anyhow::ensure!(agent.root.is_live(), "`boot apply` cannot use --root");
            let saved = install::saved_arguments(&agent.root)?;
            let words = ["nodeboot", "apply", ATTEMPT].map(String::from);
            let Cli { globals, command } = Cli::try_parse_from(words.into_iter().chain(saved))
                .ok()
                .context("the saved arguments are damaged; run `nodeboot install` again")?;
            Box::pin(super::run(&globals, command)).await
        }
    }
}
