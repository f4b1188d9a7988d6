//! `nodeboot lock`: turning a config's versions into a file of URLs and hashes.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::assets::lock;
use crate::config::assets::Asset;
use crate::config::saved::Loaded;
use crate::config::versions::{Program, Versions};
use crate::config::{self, ApiVersion, Document, Kind, NodeConfig, Problems, yaml};
use crate::host::{Root, fs};
use crate::net::Deadline;
use crate::node::{Machine, loading};
use crate::sensitive;
use crate::source::Sources;
use crate::types::{Arch, HttpUrl, Mode, Version};

const HEADER: &str =
    "# Written by `nodeboot lock`. Pass it as another --config, beside the one it was made from.\n";

#[derive(clap::Args)]
pub struct Args {
    /// Write the result to FILE instead of standard output
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

/// What the commands that lock versions share.
#[derive(clap::Args)]
#[group(id = "locking")]
pub struct Options {
    /// Lock for this architecture. Repeatable
    #[arg(long)]
    arch: Vec<Arch>,
    /// A server with upstream's paths, in place of `versions.mirrors`. Repeatable
    #[arg(long, value_name = "URL")]
    pub mirror: Vec<HttpUrl>,
    /// Trust checksums that come over plain HTTP, which anybody on the network could forge
    #[arg(long)]
    allow_http: bool,
}

impl Options {
    /// For a config that names its own mirrors.
    pub fn new(arch: Vec<Arch>, allow_http: bool) -> Self {
        let mirror = Vec::new();
        Self {
            arch,
            mirror,
            allow_http,
        }
    }

    /// The architectures that were given, or else `default`.
    pub fn arches(&self, default: &[Arch]) -> Vec<Arch> {
        let is_wanted = |arch: &Arch| match self.arch.is_empty() {
            true => default.contains(arch),
            false => self.arch.contains(arch),
        };
        Arch::ALL.into_iter().filter(is_wanted).collect()
    }

    /// An asset for each of `wanted`. No mirror is asked for those that are among `earlier`.
    pub async fn assets(
        &self,
        (machine, loaded): (&Machine, &Loaded),
        wanted: Vec<(Program, Version)>,
        arches: &[Arch],
        earlier: &[Asset],
        deadline: Deadline,
    ) -> Result<Vec<Asset>> {
        let versions = self.versions(&loaded.config);
        let (mut assets, mut missing) = (Vec::<Asset>::new(), Vec::new());
        for program in wanted {
            let fits = |it: &&Asset| lock::is_lock_of(it, &versions, &program, arches);
            match earlier.iter().find(fits) {
                Some(asset) => assets.push(asset.clone()),
                None => missing.push(program),
            }
        }
        if !missing.is_empty() {
            let sources = self.sources(machine, loaded, deadline).await?;
            let fetch = |program| lock::lock(&sources, &versions, program, arches);
            assets.extend(try_join_all(missing.into_iter().map(fetch)).await?);
            lock::check_unchanged(earlier, &assets)?;
        }
        // The same order, whichever were reused, gives the same revision.
        assets.sort_by_key(|it| Program::ALL.iter().position(|p| *it.name == *p.asset()));
        Ok(assets)
    }

    /// The config's versions, with the mirrors to lock them to.
    pub fn versions(&self, config: &NodeConfig) -> Versions {
        let mut versions = config.versions.clone();
        if !self.mirror.is_empty() {
            versions.mirrors = self.mirror.clone();
        }
        versions
    }

    /// What to read the checksums through.
    pub async fn sources(
        &self,
        machine: &Machine,
        loaded: &Loaded,
        deadline: Deadline,
    ) -> Result<Sources> {
        let sources = loading::download_sources(machine, loaded, deadline).await?;
        Ok(self.permitted(sources))
    }

    /// `sources`, with plain HTTP if that was allowed.
    pub fn permitted(&self, sources: Sources) -> Sources {
        match self.allow_http {
            true => sources.allowing_http(),
            false => sources,
        }
    }
}

/// The config that a lock is.
pub fn document(assets: &[Asset]) -> Value {
    json!({"apiVersion": ApiVersion::V1, "kind": Kind::NodeConfig, "assets": assets})
}

/// Returns the lock as an object and as text, which it also writes to `--out`.
pub async fn lock(
    machine: &Machine,
    loaded: Loaded,
    args: &Args,
    deadline: Deadline,
) -> Result<(Value, String)> {
    let mut wanted = lock::wanted(&loaded.config);
    if wanted.is_empty() {
        bail!(Problems::one(format!(
            "there is nothing to lock; add `versions: {{kubernetes: {}}}`",
            config::versions::defaults::KUBERNETES
        )));
    }
    let options = &args.options;
    let sources = options.sources(machine, &loaded, deadline).await?;
    let versions = options.versions(&loaded.config);
    let mut earlier = loaded.config.assets;
    if let Some(path) = &args.out {
        earlier.extend(locked_in(path)?);
    }

    lock::keep_newer(&mut wanted, &versions, &earlier);
    let arches = options.arches(&Arch::ALL);
    let assets = (wanted.into_iter()).map(|it| lock::lock(&sources, &versions, it, &arches));
    let assets = try_join_all(assets).await?;
    lock::check_unchanged(&earlier, &assets)?;
    let locked = document(&assets);
    let text = format!("{HEADER}{}", yaml::to_string(&locked));
    if let Some(path) = &args.out {
        let mode = match sensitive::in_bytes(text.as_bytes()) {
            Some(_) => Mode::PRIVATE,
            None => Mode::PUBLIC,
        };
        let real = Root::live().follow(std::path::absolute(path)?)?;
        fs::write(&real, text.as_bytes(), mode)?;
    }
    Ok((locked, text))
}

/// The assets of the lock file that is about to be replaced. Any other file is refused.
fn locked_in(path: &Path) -> Result<Vec<Asset>> {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct LockFile {
        #[serde(rename = "apiVersion")]
        _api_version: ApiVersion,
        #[serde(rename = "kind")]
        _kind: Kind,
        assets: Vec<Asset>,
    }
    let bytes = fs::read(path)?.unwrap_or_default();
    if bytes.is_empty() {
        return Ok(Vec::new());
    }
    let name = path.display().to_string();
    let refusal = format!(
        "--out {name} is not a lock file, so its hashes cannot be compared; correct it, remove \
         it, or choose another file"
    );
    let read = config::read::<LockFile>(vec![Document { name, bytes }], |_, _| ());
    Ok(read.map_err(|_| Problems::one(refusal))?.0.assets)
}
