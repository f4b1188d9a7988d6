//! `validate`, `lock` and `sign`: the commands that work on configs, and on no node.

use anyhow::{Result, bail};
use serde_json::json;

use super::flags::Globals;
use super::{Exit, output};
use crate::config::Problems;
use crate::node::validation;
use crate::setup::{lock_file, signing};

const UNLOCKED: &str = "`versions` is not locked to downloads yet; \
                        run `nodeboot lock` and pass its output as another --config";

/// Checks the config for an ordinary machine, not for this one, and reads none of its references.
pub async fn validate(globals: &Globals) -> Result<Exit> {
    let (deadline, machine) = (globals.deadline(), globals.machine().await?);
    let mut loaded = globals.config(&machine, deadline).await?;
    let is_unlocked = validation::pretend_locked(&mut loaded.config);
    let mut warnings = Vec::from_iter(is_unlocked.then(|| UNLOCKED.into()));
    warnings.extend(validation::check(&loaded, machine.overrides.as_ref())?);
    warnings.iter().for_each(|warning| log::warn!("{warning}"));
    let object = json!({"status": "done", "problems": [], "warnings": warnings});
    output::either(globals.json, &object, "The config is valid.\n")
}

pub async fn lock(globals: &Globals, args: lock_file::Args) -> Result<Exit> {
    let (deadline, machine) = (globals.deadline(), globals.machine().await?);
    // The file is replaced by a rename, which would do away with a device.
    if let Some(path) = (args.out.as_ref()).filter(|path| path.exists() && !path.is_file()) {
        let message = format!("--out {} is not a file", path.display());
        bail!(Problems::one(message));
    }
    let loaded = globals.config(&machine, deadline).await?;
    let (object, text) = lock_file::lock(&machine, loaded, &args, deadline).await?;
    if let (false, Some(path)) = (globals.json, args.out) {
        log::info!("wrote {}", path.display());
        return Ok(Exit::Done);
    }
    output::either(globals.json, &object, &text)
}

pub fn sign(globals: &Globals, args: &signing::Args) -> Result<Exit> {
    let (pin, serial) = signing::sign(args)?;
    let object = json!({"status": "done", "pin": pin, "serial": serial});
    output::either(globals.json, &object, &format!("{pin}\n"))
}
