//! The flags that several commands share.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use log::LevelFilter;

use super::nodeup::BOOT_CONFIG;
use crate::cloud::CloudClient;
use crate::config::saved::Loaded;
use crate::config::{Document, Problems};
use crate::engine::{Options, Pruning};
use crate::host::Root;
use crate::inspect::Inspection;
use crate::net::Deadline;
use crate::node::drift::Applied;
use crate::node::{Machine, VersionCheck, default_config, instance, loading, sources};
use crate::source::Sources;
use crate::source::trust::Pinned;
use crate::types::{Cloud, Location, Span};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Globals {
    /// A file, a directory, a URL, userdata: or - for standard input, with an optional #sha256=HEX or
    /// #ed25519=KEY. Repeat it to merge; later wins
    /// [default: the locations that the node follows, or else /etc/nodeboot/config.d; for cluster: cluster.yaml]
    #[arg(long, short, global = true, value_name = "LOCATION")]
    config: Vec<String>,
    /// Work on the tree under DIR, as any user, and leave the running machine alone
    #[arg(long, global = true, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Where facts come from [default: auto, or none with --root]
    #[arg(long, global = true, value_parser = cloud_choice(), env = "NODEBOOT_CLOUD")]
    cloud: Option<CloudChoice>,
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

#[derive(Clone, Copy)]
enum CloudChoice {
    None,
    Auto,
    Named(Cloud),
}

fn cloud_choice() -> impl TypedValueParser<Value = CloudChoice> {
    let named = Cloud::value_variants()
        .iter()
        .filter_map(Cloud::to_possible_value);
    let all = ["none".into(), "auto".into()].into_iter().chain(named);
    PossibleValuesParser::new(all).map(|name| match Cloud::from_str(&name, false) {
        Ok(cloud) => CloudChoice::Named(cloud),
        Err(_) if name == "auto" => CloudChoice::Auto,
        Err(_) => CloudChoice::None,
    })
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

    pub async fn machine(&self) -> Result<Machine> {
        let (root, facts) = self.root_and_overrides().await?;
        let cloud = self.cloud(&root);
        Ok(Machine::new(root, facts, cloud))
    }

    /// For commands on a node that exists. It is on the cloud that its last run found.
    pub async fn existing_node(&self) -> Result<Machine> {
        let (root, facts) = self.root_and_overrides().await?;
        let last = Applied::read(&root).facts();
        let cloud = match &last {
            Some(last) if self.cloud.is_none() && root.is_live() => {
                last.cloud.as_ref().map(|instance| instance.provider)
            }
            _ => self.cloud(&root),
        };
        Ok(Machine::new(root, facts, cloud).with_saved_facts(last))
    }

    pub async fn inspection(&self) -> Result<Inspection> {
        let machine = self.existing_node().await?;
        let given = match self.config.is_empty() {
            true => Vec::from_iter(default_config::if_present(&machine.root, BOOT_CONFIG)?),
            false => self.locations(&machine.root)?,
        };
        Inspection::of(machine, given).await
    }

    async fn root_and_overrides(&self) -> Result<(Root, Option<Document>)> {
        let root = match &self.root {
            Some(dir) if dir.exists() && !dir.is_dir() => {
                let message = format!("--root {} is not a directory", dir.display());
                bail!(Problems::one(message));
            }
            Some(dir) => Root::offline(dir)?,
            None => Root::live(),
        };
        let mut facts = None;
        if let Some(path) = &self.facts {
            let sources = Sources::new(CloudClient::from_environment(Deadline::NEVER));
            facts = Some(loading::document(&sources, &Location::Path(path.clone())).await?);
        }
        Ok((root, facts))
    }

    fn cloud(&self, root: &Root) -> Option<Cloud> {
        match self.cloud {
            Some(CloudChoice::Named(cloud)) => Some(cloud),
            Some(CloudChoice::None) => None,
            None if !root.is_live() => None,
            Some(CloudChoice::Auto) | None => instance::detect_cloud(root),
        }
    }

    /// These flags with `config` as the one location. `cloud` is the default, if the config tells.
    pub fn for_nodeup(&self, config: &str, cloud: Option<Option<Cloud>>) -> Result<Self, Problems> {
        if !self.config.is_empty() {
            return Err(Problems::one("nodeup takes --conf, not --config"));
        }
        // A tree belongs to no instance, unless the operator points at a metadata service.
        let may_ask =
            self.root.is_none() || std::env::var_os("AWS_EC2_METADATA_SERVICE_ENDPOINT").is_some();
        let named = cloud.map(|it| {
            it.filter(|_| may_ask)
                .map_or(CloudChoice::None, CloudChoice::Named)
        });
        Ok(Self {
            config: vec![config.into()],
            cloud: self.cloud.or(named),
            ..self.clone()
        })
    }

    /// The config, without what it refers to.
    pub async fn config(&self, machine: &Machine, deadline: Deadline) -> Result<Loaded> {
        loading::load(machine, &self.locations(&machine.root)?, deadline).await
    }

    /// The flags, besides `--config`, that a node's own runs inherit from this one.
    pub fn node_flags(&self) -> Vec<String> {
        let name = self.cloud.and_then(|cloud| match cloud {
            CloudChoice::None => Some("none".into()),
            CloudChoice::Auto => None,
            CloudChoice::Named(cloud) => Some(cloud.to_possible_value()?.get_name().to_owned()),
        });
        Vec::from_iter(name.map(|name| format!("--cloud={name}")))
    }

    pub fn has_config(&self) -> bool {
        !self.config.is_empty()
    }

    /// The documents at `--config`. There are none without it.
    pub async fn documents(&self, machine: &Machine, deadline: Deadline) -> Result<Vec<Document>> {
        if !self.has_config() {
            return Ok(Vec::new());
        }
        let (root, sources) = (
            &machine.root,
            sources::without_config(&machine.session, deadline),
        );
        Ok(loading::read(root, &self.locations(root)?, &sources)
            .await?
            .0)
    }

    pub fn locations(&self, root: &Root) -> Result<Vec<Pinned>> {
        if self.config.is_empty() {
            return default_config::locations(root, BOOT_CONFIG);
        }
        // Parsed here, because clap would repeat a bad URL with its password.
        let parsed: Result<_, String> = self.config.iter().map(|text| text.parse()).collect();
        Ok(parsed.map_err(|cause| Problems::one(format!("--config: {cause}")))?)
    }

    /// For a command that must not fall back on this machine's own config.
    pub fn given_locations(&self, root: &Root) -> Result<Vec<Pinned>> {
        if self.config.is_empty() {
            bail!(Problems::one("name the config's files with --config"));
        }
        self.locations(root)
    }

    /// For `plan` and `apply`. Without `--config` they go on with the node's `--cloud` and `--facts` too.
    pub async fn machine_and_config(&self, deadline: Deadline) -> Result<(Machine, Loaded)> {
        let mut machine = self.machine().await?;
        if self.config.is_empty()
            && machine.root.is_live()
            && let Some(current) = default_config::of_daemon(&machine.root)
        {
            machine = self.existing_node().await?;
            machine.overrides = machine.overrides.or(current.feed.facts_file());
        }
        let loaded = self.resolved_config(&machine, deadline).await?;
        Ok((machine, loaded))
    }

    /// The config with everything that it refers to.
    pub async fn resolved_config(&self, machine: &Machine, deadline: Deadline) -> Result<Loaded> {
        let mut loaded = self.config(machine, deadline).await?;
        loading::resolve(machine, &mut loaded, deadline).await?;
        Ok(loaded)
    }
}

/// What `plan` and `apply` cover.
#[derive(clap::Args)]
pub struct Selection {
    /// Only this resource (file:/etc/motd), name (kubelet.service) or kind (sysctl). Repeatable
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// Also remove kubelet, containerd or etcd if the config no longer has them
    #[arg(long, conflicts_with = "only")]
    prune: bool,
}

impl From<Selection> for Options {
    fn from(selection: Selection) -> Self {
        Self {
            only: selection.only,
            pruning: match selection.prune {
                true => Pruning::Confirmed,
                false => Pruning::Cautious,
            },
            ..Self::default()
        }
    }
}

#[derive(clap::Args)]
pub struct Force {
    /// Go on although the versions of etcd or Kubernetes do not allow it, no snapshot can be
    /// taken, or the config abandons etcd's data, the cluster or the node's name
    #[arg(long)]
    force: bool,
}

impl From<Force> for VersionCheck {
    fn from(Force { force }: Force) -> Self {
        if force { Self::Forced } else { Self::Checked }
    }
}
