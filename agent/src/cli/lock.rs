use std::path::PathBuf;

use anyhow::Result;
use futures_util::future::try_join_all;
use serde_json::json;

use super::flags::Globals;
use super::{Exit, output};
use crate::agent::loading;
use crate::assets::lock;
use crate::config::values::{Arch, HttpUrl, Mode};
use crate::config::{ApiVersion, Kind, Problems, yaml};
use crate::host::{Root, fs};

const HEADER: &str =
    "# Written by `nodeboot lock`. Pass it as another --config, beside the one it was made from.\n";

#[derive(clap::Args)]
pub struct Args {
    /// Write the result to FILE instead of standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Lock for this architecture. Repeatable
    #[arg(long, default_values = ["amd64", "arm64"])]
    arch: Vec<Arch>,
    /// A server with upstream's paths, in place of `versions.mirrors`. Repeatable
    #[arg(long, value_name = "URL")]
    mirror: Vec<HttpUrl>,
}

pub async fn run(globals: &Globals, args: Args) -> Result<Exit> {
    let (deadline, agent) = (globals.deadline(), globals.agent().await?);
    // The file is replaced by a rename, which would do away with a device.
    if let Some(path) = (args.out.as_ref()).filter(|path| path.exists() && !path.is_file()) {
        return Err(Problems::one(format!("--out {} is not a file", path.display())).into());
    }
    let mut loaded = globals.config(&agent, deadline).await?;
    let wanted = lock::wanted(&loaded.config);
    if wanted.is_empty() {
        return Err(Problems::one(
            "there is nothing to lock; add `versions: {kubernetes: 1.34.3}`",
        )
        .into());
    }
    // Of all that the config refers to, only the proxy and the CAs matter here.
    let config = std::mem::take(&mut loaded.config);
    (loaded.config.proxy, loaded.config.downloads) = (config.proxy, config.downloads);
    loading::resolve(&agent, &mut loaded, deadline).await?;
    let sources = agent.sources(&loaded, deadline)?;
    let mut versions = config.versions;
    if !args.mirror.is_empty() {
        versions.mirrors = args.mirror;
    }

    let assets =
        (wanted.into_iter()).map(|program| lock::lock(&sources, &versions, program, &args.arch));
    let locked = json!({
        "apiVersion": ApiVersion::V1,
        "kind": Kind::NodeConfig,
        "assets": try_join_all(assets).await?,
    });
    let text = format!("{HEADER}{}", yaml::to_string(&locked));
    if let Some(path) = &args.out {
        let is_secret = |url: &HttpUrl| !url.0.username().is_empty() || url.0.password().is_some();
        let mode = match versions.mirrors.iter().any(is_secret) {
            true => Mode::PRIVATE,
            false => Mode::PUBLIC,
        };
        let real = Root::live().follow(std::path::absolute(path)?)?;
        fs::write(&real, text.as_bytes(), mode)?;
    }
    match (globals.json, args.out) {
        (true, _) => output::json(&locked)?,
        (false, None) => output::print(&text)?,
        (false, Some(path)) => log::info!("wrote {}", path.display()),
    }
    Ok(Exit::Done)
}
