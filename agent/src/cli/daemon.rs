use anyhow::Result;

use super::Exit;
use super::flags::Globals;
use crate::daemon;

pub async fn run(globals: &Globals) -> Result<Exit> {
    daemon::run(globals.agent().await?).await?;
    Ok(Exit::Done)
}
