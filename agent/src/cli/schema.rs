use anyhow::Result;

use super::{Exit, output};
use crate::config::NodeConfig;

pub fn run() -> Result<Exit> {
    // Draft 7 is what most editors' YAML support reads.
    let generator = schemars::generate::SchemaSettings::draft07().into_generator();
    output::json(&generator.into_root_schema_for::<NodeConfig>())?;
    Ok(Exit::Done)
}
