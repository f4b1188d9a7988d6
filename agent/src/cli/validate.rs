use anyhow::Result;
use serde_json::json;

use super::flags::Globals;
use super::{Exit, output};
use crate::agent;
use crate::config::values::Arch;
use crate::facts::Facts;

/// Judges the config for an ordinary machine, not for this one, and reads none of its references.
pub async fn run(globals: &Globals) -> Result<Exit> {
    let (deadline, agent) = (globals.deadline(), globals.agent().await?);
    let loaded = globals.config(&agent, deadline).await?;
    let render = |arch| {
        let facts = Facts {
            arch,
            ..Facts::example()
        };
        match &agent.facts {
            Some(overrides) => agent::render(&loaded, &facts.overridden_by(overrides)?),
            None => agent::render(&loaded, &facts),
        }
    };
    // A config may well serve one architecture only.
    render(Arch::Amd64).or_else(|problems| render(Arch::Arm64).map_err(|_| problems))?;
    match globals.json {
        true => output::json(&json!({"status": "done", "problems": []}))?,
        false => output::print("The config is valid.\n")?,
    }
    Ok(Exit::Done)
}
