use anyhow::Result;

use super::Exit;
use super::flags::Globals;
use crate::daemon::{self, Node};

pub async fn run(globals: &Globals) -> Result<Exit> {
    daemon::enrol(&Node::load(globals.agent().await?)?, globals.deadline()).await?;
    Ok(Exit::Done)
}
