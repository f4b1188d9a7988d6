//! The flags that several commands share.

use std::path::PathBuf;

use anyhow::Result;
use log::LevelFilter;

use crate::agent::{Agent, loading};
use crate::config::Problems;
use crate::config::saved::Loaded;
use crate::config::values::Span;
use crate::engine::{Options, Pruning};
use crate::host::Root;
use crate::source::http::Http;
use crate::source::{Deadline, Location, Sources};

/// Read when no `--config` is given.
const DEFAULT_CONFIG: &str = "/etc/nodeboot/config.d";

#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Globals {
    /// A file, a folder, a URL, or - for standard input. Repeat it to merge; later wins
    /// [default: /etc/nodeboot/config.d]
    #[arg(long, short, global = true, value_name = "LOCATION")]
    config: Vec<String>,
    /// Work on the tree under DIR, as any user, and leave the running machine alone
    #[arg(long, global = true, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Where facts come from [default: auto, or none with --root]
    #[arg(long, global = true)]
    cloud: Option<Cloud>,
    /// Override discovered facts with those in FILE
    #[arg(long, global = true, value_name = "FILE")]
    facts: Option<PathBuf>,
    /// Give up after this long, retries included, such as 20s or 10m
    #[arg(long, global = true, value_name = "DURATION")]
    timeout: Option<Span>,
    /// Print one JSON object on standard output
    #[arg(long, global = true)]
    pub json: bool,
    /// Log more
    #[arg(long, short, global = true)]
    verbose: bool,
    /// Log only warnings and errors
    #[arg(long, short, global = true, conflicts_with = "verbose")]
    quiet: bool,
}

/// Both take facts from the machine alone: no cloud's metadata service is known yet.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Cloud {
    None,
    Auto,
}

impl Globals {
    pub fn log_level(&self) -> LevelFilter {
        match (self.verbose, self.quiet) {
            (true, _) => LevelFilter::Debug,
            (_, true) => LevelFilter::Warn,
            _ => LevelFilter::Info,
        }
    }

    /// Starts the clock, so a command calls it once.
    pub fn deadline(&self) -> Deadline {
        (self.timeout).map_or(Deadline::NEVER, |limit| Deadline::after(limit.0))
    }

    pub async fn agent(&self) -> Result<Agent> {
        let root = match &self.root {
            Some(folder) if folder.exists() && !folder.is_dir() => {
                return Err(
                    Problems::one(format!("--root {} is not a folder", folder.display())).into(),
                );
            }
            Some(folder) => Root::offline(folder)?,
            None => Root::live(),
        };
        let mut facts = None;
        if let Some(path) = &self.facts {
            let sources = Sources::new(Http::from_environment(), Deadline::NEVER);
            facts = Some(loading::document(&sources, &Location::Path(path.clone())).await?);
        }
        Ok(Agent { root, facts })
    }

    /// The config, without what it refers to.
    pub async fn config(&self, agent: &Agent, deadline: Deadline) -> Result<Loaded> {
        // Parsed here, because clap would repeat a bad URL with its password.
        let parse = |text: &String| {
            text.parse()
                .map_err(|e| Problems::one(format!("--config: {e}")))
        };
        let mut locations = self
            .config
            .iter()
            .map(parse)
            .collect::<Result<Vec<_>, _>>()?;
        if locations.is_empty() {
            let folder = agent.root.follow(DEFAULT_CONFIG)?;
            if !folder.exists() {
                return Err(Problems::one(format!(
                    "give --config, or put the config in {DEFAULT_CONFIG}"
                ))
                .into());
            }
            locations.push(Location::Path(folder));
        }
        loading::load(&locations, deadline).await
    }

    /// The config with everything that it refers to.
    pub async fn resolved_config(&self, agent: &Agent, deadline: Deadline) -> Result<Loaded> {
        let mut loaded = self.config(agent, deadline).await?;
        loading::resolve(&mut loaded, &agent.root, deadline).await?;
        Ok(loaded)
    }
}

/// What `plan` and `apply` cover.
#[derive(clap::Args)]
pub struct Extent {
    /// Only this resource (file:/etc/motd), name (kubelet.service) or kind (sysctl). Repeatable
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// Also remove kubelet, containerd or etcd if the config no longer has them
    #[arg(long, conflicts_with = "only")]
    prune: bool,
}

impl From<Extent> for Options {
    fn from(extent: Extent) -> Self {
        Self {
            only: extent.only,
            pruning: if extent.prune {
                Pruning::Confirmed
            } else {
                Pruning::Cautious
            },
            diffs: false,
        }
    }
}
