//! `kubeconfig` and `secrets rotate`, and the flags of all commands that use a cluster's keys.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::json;

use super::flags::Globals;
use super::{Exit, output};
use crate::clients::kubernetes;
use crate::config::Problems;
use crate::config::control_plane::ENCRYPTION_KEYS;
use crate::delivery::join;
use crate::model::control_plane;
use crate::node::generations;
use crate::pki::MASTERS;
use crate::pki::encryption::Rotation;
use crate::setup::access::{ADMIN_FILE, AdminAccess};
use crate::setup::keys::{ClusterCa, Directory};
use crate::setup::rotation;
use crate::types::{HttpUrl, Line, Span};

/// On a control-plane node neither flag is needed.
#[derive(clap::Args)]
pub struct Cluster {
    /// The directory with the cluster's keys [default: this node's]
    #[arg(long, value_name = "DIR")]
    secrets: Option<PathBuf>,
    /// An API server [default: this node's]
    #[arg(long, value_name = "URL")]
    pub server: Option<HttpUrl>,
}

impl Cluster {
    pub fn server(&self) -> String {
        (self.server.as_ref()).map_or_else(control_plane::local_url, HttpUrl::trimmed)
    }

    async fn dir(&self, globals: &Globals) -> Result<Directory> {
        match &self.secrets {
            Some(dir) => Ok(Directory(std::path::absolute(dir)?)),
            None => Directory::of_node(&globals.machine().await?.root),
        }
    }

    /// What this node's config says, or the kubeconfig that `cluster apply` keeps with the keys.
    async fn admin_access(&self, globals: &Globals) -> Result<AdminAccess> {
        let known = match &self.secrets {
            Some(dir) => {
                AdminAccess::of_file(&std::path::absolute(dir.join(ADMIN_FILE))?).map(|it| it.0)
            }
            None => {
                let machine = globals.existing_node().await?;
                let saved = generations::saved_config(&machine.root).ok();
                let address = join::own_address(&machine)
                    .ok()
                    .filter(|_| machine.root.is_live());
                (saved.zip(address))
                    .map(|(saved, address)| AdminAccess::of(&saved.config, &address.host))
            }
        };
        Ok(known.unwrap_or_else(|| AdminAccess {
            server: control_plane::local_url(),
            group: Default::default(),
        }))
    }

    pub async fn ca(&self, globals: &Globals) -> Result<ClusterCa> {
        match self.secrets {
            Some(_) => self.dir(globals).await?.cluster_ca(),
            None => ClusterCa::of_node(&globals.machine().await?.root),
        }
    }
}

#[derive(clap::Args)]
pub struct Kubeconfig {
    #[command(flatten)]
    cluster: Cluster,
    /// How long it lasts
    #[arg(long, default_value = "8h", value_name = "DURATION")]
    ttl: Span,
    /// The name for RBAC and the audit log
    #[arg(long, default_value = "admin", value_name = "NAME")]
    user: Line,
    /// A group for RBAC. Repeatable. system:masters is the last resort, since nothing can revoke it
    /// [default: the administrators' group]
    #[arg(long, value_name = "GROUP")]
    group: Vec<Line>,
}

pub async fn kubeconfig(globals: &Globals, args: Kubeconfig) -> Result<Exit> {
    if args
        .group
        .iter()
        .chain([&args.user])
        .any(|it| it.trim().is_empty())
    {
        bail!(Problems::one("--user and --group must not be empty"));
    }
    let ca = args.cluster.ca(globals).await?;
    let admin_access = args.cluster.admin_access(globals).await?;
    let server = (args.cluster.server.as_ref()).map_or(admin_access.server, HttpUrl::trimmed);
    let mut groups = Vec::from_iter(args.group.iter().map(|it| &**it));
    if groups.is_empty() {
        groups.push(&admin_access.group);
    }
    if groups.contains(&MASTERS) {
        log::warn!(
            "{MASTERS} may do anything, and nothing can revoke that before the kubeconfig expires"
        );
    }
    let name = Some(kubernetes::SERVER_NAME);
    let text = ca.kubeconfig(&server, name, (&args.user, &groups), args.ttl.0)?;
    output::either(globals.json, &json!({"kubeconfig": text}), &text)
}

#[derive(clap::Subcommand)]
pub enum Secrets {
    /// Take the next of three steps that replace the key which encrypts Secrets
    Rotate(Cluster),
}

pub async fn secrets(globals: &Globals, Secrets::Rotate(cluster): Secrets) -> Result<Exit> {
    let (dir, server) = (cluster.dir(globals).await?, cluster.server());
    let advanced = rotation::advance(&dir, &server);
    let rotation = globals
        .deadline()
        .bound("rotating the key", advanced)
        .await??;
    let next = format!(
        "Copy {ENCRYPTION_KEYS} to every control-plane node and to your backup, run `nodeboot apply` on one of them at a time, then run this again."
    );
    let text = match rotation {
        Rotation::Added => format!("Step 1 of 3: a new key is added. {next}\n"),
        Rotation::Promoted => {
            format!("Step 2 of 3: the new key is the one that encrypts. {next}\n")
        }
        Rotation::Idle => format!(
            "Step 3 of 3: every Secret has the new key. Copy {ENCRYPTION_KEYS} once more; nothing needs applying.\n"
        ),
    };
    output::either(globals.json, &json!({"rotation": rotation}), &text)
}
