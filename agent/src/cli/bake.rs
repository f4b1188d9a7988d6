use anyhow::Result;
use serde_json::json;

use super::flags::Globals;
use super::{Exit, apply, output};
use crate::delivery::bake::{self, Finish};

#[derive(clap::Args)]
pub struct Args {
    /// Keep the machine's ID, host name, SSH keys and logs, as when more steps follow
    #[arg(long)]
    no_seal: bool,
    /// Only print the packages that the config needs from repositories
    #[arg(long, conflicts_with = "no_seal")]
    list_packages: bool,
}

pub async fn run(globals: &Globals, args: Args) -> Result<Exit> {
    let (deadline, agent) = (globals.deadline(), globals.agent().await?);
    let loaded = globals.config(&agent, deadline).await?;
    if args.list_packages {
        let packages = bake::packages(&agent, &loaded)?;
        match globals.json {
            true => output::json(&json!({"packages": packages}))?,
            false => output::print(&String::from_iter(packages.into_iter().map(|p| p + "\n")))?,
        }
        return Ok(Exit::Done);
    }
    let finish = match args.no_seal {
        true => Finish::LeaveOpen,
        false => Finish::Seal,
    };
    let report = bake::bake(&agent, loaded, finish, deadline).await?;
    apply::show(globals, &report)
}
