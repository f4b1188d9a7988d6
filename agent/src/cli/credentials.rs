//! `kubeconfig`, and the flags of all commands that use a cluster's keys.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::json;

use super::flags::Globals;
use super::{Exit, output};
use crate::clients::kubernetes;
use crate::config::Problems;
use crate::delivery::join;
use crate::model::control_plane;
use crate::node::generations;
use crate::pki::MASTERS;
use crate::pki::key_files::Keys;
use crate::pki::key_history::KeyName;
use crate::setup::access::{ADMIN_FILE, AdminAccess};
use crate::setup::keys::{ClusterCa, Directory};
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

    /// The one that `--secrets` names.
    pub fn directory(&self) -> Result<Option<Directory>> {
        let dir = self.secrets.as_ref().map(std::path::absolute).transpose()?;
        Ok(dir.map(Directory))
    }

    /// A control-plane node has saved them with its config, wherever it read them from.
    pub async fn keys(&self, globals: &Globals) -> Result<Keys> {
        let unusable = |cause| Problems::one(format!("{cause:#}"));
        let keys = match self.directory()? {
            Some(dir) => dir.keys().map_err(unusable)?,
            None => {
                let saved = generations::saved_config(&globals.machine().await?.root);
                saved.ok().and_then(|it| it.keys()).ok_or_else(|| {
                    Problems::one(
                        "run this as root on a control-plane node, or give --secrets and --server",
                    )
                })?
            }
        };
        for name in KeyName::SIGNING {
            keys.id(name).map_err(unusable)?;
        }
        Ok(keys)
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
        match self.directory()? {
            Some(dir) => dir.cluster_ca(),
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
