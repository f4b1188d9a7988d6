//! kubeadm's command line, of which nodeboot serves a worker's `join`.

use std::ffi::OsString;

use anyhow::{Result, bail};

use super::flags::Globals;
use super::{Exit, apply, output, plan};
use crate::compat::kubeadm::join_config::{
    CONTROL_PLANE, FileDiscovery, JoinConfiguration, TokenDiscovery,
};
use crate::config::{Document, Problems};
use crate::delivery::kubeadm_config::{Follow, FollowFlag};
use crate::delivery::kubeadm_join;
use crate::types::{Sha256, quoted};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Join a worker, with these flags or with a JoinConfiguration as --config
    Join(Box<Args>),
    #[command(external_subcommand)]
    Other(Vec<OsString>),
}

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    discovery: DiscoveryFlags,
    /// The Node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// It must be containerd's
    #[arg(long, value_name = "URL")]
    cri_socket: Option<String>,
    /// A directory with patches for the target kubeletconfiguration
    #[arg(long, value_name = "DIR")]
    patches: Option<String>,
    /// Only phases in which a worker does nothing, and preflight
    #[arg(long, value_name = "PHASES", value_delimiter = ',')]
    skip_phases: Vec<String>,
    /// Has no effect: nodeboot runs none of kubeadm's checks
    #[arg(long, value_name = "CHECKS")]
    ignore_preflight_errors: Vec<String>,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    follow: FollowFlag,
    #[command(flatten)]
    control_plane: ControlPlaneFlags,
}

#[derive(clap::Args, Default, PartialEq)]
struct DiscoveryFlags {
    /// The API server, as HOST:PORT
    endpoint: Option<String>,
    /// Stands for both --discovery-token and --tls-bootstrap-token
    #[arg(long)]
    token: Option<String>,
    /// The token that cluster-info must be signed with
    #[arg(long, value_name = "TOKEN")]
    discovery_token: Option<String>,
    /// The token that kubelet trades for its certificate
    #[arg(long, value_name = "TOKEN")]
    tls_bootstrap_token: Option<String>,
    /// The hash of the CA's public key, as sha256:HEX. Repeatable
    #[arg(long, value_name = "HASH", value_delimiter = ',')]
    discovery_token_ca_cert_hash: Vec<Sha256>,
    /// Join without a hash, although anyone who has the token could pose as the cluster
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    discovery_token_unsafe_skip_ca_verification: Option<bool>,
    /// In place of the endpoint: a kubeconfig's path or https URL
    #[arg(long, value_name = "LOCATION")]
    discovery_file: Option<String>,
}

/// They are read only to refuse a control-plane join by its name.
#[derive(clap::Args)]
struct ControlPlaneFlags {
    #[arg(long, hide = true)]
    control_plane: bool,
    #[arg(long, hide = true, requires = "control_plane")]
    certificate_key: Option<String>,
    #[arg(long, hide = true, requires = "control_plane")]
    apiserver_advertise_address: Option<String>,
    #[arg(long, hide = true, requires = "control_plane")]
    apiserver_bind_port: Option<String>,
}

pub async fn run(globals: &Globals, command: Command) -> Result<Exit> {
    let args = match command {
        Command::Join(args) if !args.control_plane.control_plane => *args,
        Command::Join(_) => bail!(Problems::one(CONTROL_PLANE)),
        Command::Other(words) => {
            let name = words
                .first()
                .map(|it| it.to_string_lossy())
                .unwrap_or_default();
            bail!(Problems::one(format!(
                "this is nodeboot, which serves only a worker's `kubeadm join`; {} needs the real kubeadm",
                quoted(&name)
            )))
        }
    };
    let (deadline, machine) = (globals.deadline(), globals.machine().await?);
    let follow = Follow::of(&args.follow, &machine.root)?;
    let config = configuration(args, globals.documents(&machine, deadline).await?)?;
    let report = kubeadm_join::join(&machine, &config, &follow, deadline).await?;
    if !config.dry_run {
        return apply::show(globals, &report);
    }
    output::either(globals.json, &report, &plan::describe(&report))?;
    Ok(output::errors(&report).unwrap_or(Exit::Done))
}

/// The file with the flags laid over it, or the flags alone.
fn configuration(args: Args, mut files: Vec<Document>) -> Result<JoinConfiguration, Problems> {
    let mut config = match (files.pop(), args.discovery) {
        (Some(_), _) if !files.is_empty() => return Err(Problems::one("--config takes one file")),
        (Some(file), flags) if flags == DiscoveryFlags::default() => JoinConfiguration::read(file)?,
        (Some(_), _) => {
            let message =
                "--config has the endpoint, the tokens and the hashes; leave those flags out";
            return Err(Problems::one(message));
        }
        (None, flags) => flags.into(),
    };
    let registration = &mut config.node_registration;
    for (field, flag) in [
        (&mut registration.name, args.node_name),
        (&mut registration.cri_socket, args.cri_socket),
        (&mut config.patches.directory, args.patches),
    ] {
        *field = flag.unwrap_or(std::mem::take(field));
    }
    config.skip_phases.extend(args.skip_phases);
    config.dry_run |= args.dry_run;
    Ok(config)
}

impl From<DiscoveryFlags> for JoinConfiguration {
    fn from(flags: DiscoveryFlags) -> Self {
        let or_token = |own: Option<String>| own.or(flags.token.clone()).unwrap_or_default();
        let mut config = Self::default();
        let discovery = &mut config.discovery;
        discovery.tls_bootstrap_token = or_token(flags.tls_bootstrap_token);
        discovery.file =
            (flags.discovery_file).map(|kube_config_path| FileDiscovery { kube_config_path });
        discovery.bootstrap_token = flags.endpoint.map(|api_server_endpoint| TokenDiscovery {
            token: or_token(flags.discovery_token),
            api_server_endpoint,
            ca_cert_hashes: flags.discovery_token_ca_cert_hash,
            unsafe_skip_ca_verification: flags.discovery_token_unsafe_skip_ca_verification
                == Some(true),
        });
        config
    }
}
