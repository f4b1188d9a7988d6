//! `nodeboot join`: a blank machine becomes a node of a cluster that `up` made.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::json;

use super::first_run::{self, NodeFiles, Progress};
use super::new_member::{self, NewMember};
use crate::assets::Cache;
use crate::clients::daemon::joining::{JoinRequest, Role};
use crate::cluster::OwnAddresses;
use crate::cluster::joining::client::Contact;
use crate::config::control_plane::{MemberName, SECRETS_DIR};
use crate::config::discovery::{Discovery, HostPort};
use crate::config::layer::Layer;
use crate::config::node::LabelValue;
use crate::config::saved::Loaded;
use crate::config::{Document, NodeConfig, Problems};
use crate::host::etcd_disk::EtcdDisk;
use crate::host::{Root, fs, saved};
use crate::logging;
use crate::model::join::CA;
use crate::net::Deadline;
use crate::node::plan::Diff;
use crate::node::{Machine, generations, layers};
use crate::pki::pin;
use crate::pki::token::PinnedToken;
use crate::pki::trust::Statement;
use crate::setup::new_cluster::written;
use crate::setup::pack::Bundle;
use crate::setup::publish::named;
use crate::stored::files::JOIN_TOKEN;
use crate::types::{Arch, Mode};

#[derive(clap::Args)]
pub struct Args {
    /// A control-plane node's address or DNS name, with the port if that is not 6445
    pub address: HostPort,
    /// From `nodeboot up`, or from `nodeboot token create --print-join-command`
    #[arg(long, env = "NODEBOOT_TOKEN", hide_env_values = true)]
    pub token: String,
    /// Become a control-plane node. It takes a token that was made with --control-plane
    #[arg(long)]
    pub control_plane: bool,
    /// The worker's pool, as in `node.pool`
    #[arg(long, value_name = "NAME", conflicts_with = "control_plane")]
    pub pool: Option<LabelValue>,
    /// Take downloads from this file, which `nodeboot pack` made
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,
}

/// This is also the command's JSON.
#[derive(Serialize)]
pub struct Joined {
    /// How many resources this run changed.
    pub changes: usize,
    pub role: Role,
    /// The control-plane nodes, if this is one.
    pub members: Vec<MemberName>,
}

/// What an operator runs on a machine to join it.
pub fn command_line(address: &HostPort, role: Role, token: &PinnedToken) -> String {
    let flag = match role {
        Role::Worker => "",
        Role::ControlPlane => " --control-plane",
    };
    // A shell would take the brackets of an IPv6 address for a pattern.
    let address = match address.to_string() {
        text if text.contains('[') => format!("'{text}'"),
        text => text,
    };
    format!(
        "sudo nodeboot join {address} --token {}{flag}",
        token.expose()
    )
}

/// Where machines join through this control-plane node.
pub fn own_address(machine: &Machine) -> Result<HostPort> {
    let config = generations::saved_config(&machine.root)?.config;
    let port = Some(config.discovery.port).filter(|it| *it != Discovery::default().port);
    let addresses = OwnAddresses::new(config, machine.instance.saved()).now();
    let host = addresses
        .first()
        .context("this node has no address")?
        .to_string();
    Ok(HostPort { host, port })
}

/// `given` is the node's own config, and `flags` are for its later runs.
pub async fn join(
    machine: &Machine,
    given: Vec<Document>,
    args: &Args,
    flags: Vec<String>,
    deadline: Deadline,
) -> Result<Joined> {
    // Parsed here, because clap would repeat it in its error.
    let token: PinnedToken = args.token.parse().map_err(|cause| {
        Problems::one(format!(
            "--token {cause}; `nodeboot token create --print-join-command` on a control-plane node prints the whole command"
        ))
    })?;
    logging::conceal(&token.token.secret);
    let role = if args.control_plane {
        Role::ControlPlane
    } else {
        Role::Worker
    };
    let (root, progress) = (&machine.root, Progress::of(&machine.root)?);
    let (mut config, mut own) = written(given)?;
    if role == Role::Worker && config.control_plane.is_some() {
        bail!(Problems::one(
            "`controlPlane` in --config needs --control-plane"
        ));
    }
    if let Some(pool) = &args.pool {
        (config.node.pool, own["node"]["pool"]) = (Some(pool.clone()), json!(pool));
    }
    check_earlier_state(root, &progress, role, &token)?;
    let joined = |changes, config: &NodeConfig| {
        let members = config.control_plane.clone().unwrap_or_default().members;
        Joined {
            changes,
            role,
            members,
        }
    };
    if let Progress::Done(before, loaded) = &progress {
        let before = named("", &json!(before).to_string());
        if written(vec![before.clone()])?.0 != written(vec![before, named("", &own.to_string())])?.0
        {
            bail!(Problems::one(
                "this node has joined already; change its own config in /etc/nodeboot/config.d"
            ));
        }
        let changes = match role {
            Role::Worker => {
                replace_token(machine, loaded, (&args.address, &token), flags, deadline).await?
            }
            Role::ControlPlane => 0,
        };
        first_run::wait_until_ready(machine, loaded, deadline).await?;
        first_run::mark_finished(root)?;
        return Ok(joined(changes, &loaded.config));
    }
    let bundle = args
        .bundle
        .as_ref()
        .map(|path| Bundle::open(path, Arch::OWN))
        .transpose()?;

    let (_, name) = first_run::identify(machine, &config, deadline).await?;
    let has_run = generations::current_config(root).is_ok();
    let request = JoinRequest {
        token: token.token.expose(),
        role,
        pool: config.node.pool.clone(),
        name: Some(name.clone()),
        has_run,
    };
    let (contact, welcome) = Contact::join(&args.address, &token, &request, deadline).await?;
    let mut files = NodeFiles {
        signer: welcome.signer.parse().map_err(anyhow::Error::msg)?,
        layers: welcome.layers.into_layers(),
        private: BTreeMap::new(),
        own,
    };
    for (layer, text) in &files.layers {
        layers::verify(files.signer, layer, text)?;
    }
    let (shared, _) = written(Vec::from_iter(
        files
            .layers
            .values()
            .map(|it| named("the cluster's config", it)),
    ))?;
    if !shared.discovery.has_seeds() && !config.discovery.has_seeds() {
        files.own["discovery"]["seeds"] = json!([args.address]);
    }
    let mut new_member = None;
    match role {
        Role::Worker => {
            files.own["cluster"]["ca"]["sha256"] = json!(token.ca);
            files.own["cluster"]["token"] = json!({"from": JOIN_TOKEN.path});
            files
                .private
                .insert(JOIN_TOKEN.path.into(), token.token.expose() + "\n");
        }
        Role::ControlPlane => {
            let given = config.control_plane.and_then(|it| it.member);
            let name = given.map_or_else(|| first_run::member_name(&name), Ok)?;
            if !has_run && contact.is_running(&name).await? {
                bail!(new_member::name_is_taken(&name));
            }
            new_member = Some(NewMember::prepare(name, &welcome.keys, &mut files)?);
        }
    }

    log::info!("checking this machine and the cluster's config");
    let diff = files.check(machine, deadline).await?;
    files.write(root, &progress, deadline).await?;
    let cache = Cache::new(root.clone());
    if let Some(bundle) = bundle {
        bundle.unpack(root)?;
    }
    deadline
        .bound("copying downloads", copy_downloads(&contact, &diff, &cache))
        .await??;
    // Last, so that a join which fails before leaves no member that does not exist.
    if let Some(member) = new_member {
        let members = [(
            Layer::Members,
            member.add(contact.address.ip(), &token.token.id).await?,
        )];
        layers::update(root, files.signer, &[Layer::Members], &members.into())?;
    }
    let (loaded, report) = first_run::apply(machine, files.signer, flags, deadline).await?;
    first_run::wait_until_ready(machine, &loaded, deadline).await?;
    first_run::mark_finished(root)?;
    Ok(joined(report.changes.len(), &loaded.config))
}

/// A worker whose certificate has expired needs a new token. Returns how many resources changed.
async fn replace_token(
    machine: &Machine,
    loaded: &Loaded,
    (address, token): (&HostPort, &PinnedToken),
    flags: Vec<String>,
    deadline: Deadline,
) -> Result<usize> {
    let (root, text) = (&machine.root, token.token.expose());
    let is_new = root.text(JOIN_TOKEN.path)?.trim() != text;
    let Some(signer) = layers::signer(loaded).filter(|_| is_new) else {
        return Ok(0);
    };
    let request = JoinRequest {
        token: text.clone(),
        role: Role::Worker,
        pool: None,
        name: None,
        has_run: true,
    };
    Contact::join(address, token, &request, deadline).await?;
    fs::write(
        &root.follow(JOIN_TOKEN.path)?,
        (text + "\n").as_bytes(),
        Mode::PRIVATE,
    )?;
    Ok(first_run::apply(machine, signer, flags, deadline)
        .await?
        .1
        .changes
        .len())
}

/// Refuses a machine that has, or has begun to have, another role or another cluster.
fn check_earlier_state(
    root: &Root,
    progress: &Progress,
    role: Role,
    token: &PinnedToken,
) -> Result<()> {
    let keys = root.text(format!("{SECRETS_DIR}/ca.crt"))?;
    let pin = token.ca.to_string();
    let has_other_ca = |pem: &str| !pem.is_empty() && !pin::all(pem).contains(&pin);
    // The node may have heard of a rotation, and not have applied it.
    let statement = saved::read_or_none::<Statement>(root);
    let is_rotated = statement.is_some_and(|it| it.trust.pins.contains(&pin));
    let cause = match progress {
        Progress::Done(own, _) if own.control_plane.is_some() && role == Role::Worker => {
            bail!(Problems::one(
                "this is a control-plane node; run the line on the machine that is to join"
            ))
        }
        Progress::Begun(own) | Progress::Done(own, _)
            if own.control_plane.is_some() != (role == Role::ControlPlane) =>
        {
            "this machine is a node in another role already"
        }
        _ if has_other_ca(&keys) => "this machine has the keys of another cluster",
        Progress::Begun(_) | Progress::Done(..) if has_other_ca(&root.text(CA)?) && !is_rotated => {
            "this machine is a node of another cluster"
        }
        Progress::Begun(own) if own.etcd.bootstrap_until.is_some() => {
            "`nodeboot up` has begun on this machine"
        }
        Progress::Blank
            if role == Role::ControlPlane
                && EtcdDisk::new(root, &Default::default())?
                    .contents()?
                    .has_data =>
        {
            "this machine has the data of another etcd"
        }
        _ => return Ok(()),
    };
    bail!(Problems::one(format!(
        "{cause}; `nodeboot reset` undoes what nodeboot did here"
    )))
}

/// The mirrors are left for what the control plane does not have.
async fn copy_downloads(contact: &Contact, diff: &Diff, cache: &Cache) -> Result<()> {
    for (id, download) in &diff.downloads {
        if !cache.has(&download.digest)? {
            match contact.fetch(download, cache).await {
                Ok(true) => log::info!("copied {id} from the control plane"),
                Ok(false) => {}
                Err(cause) => log::warn!("cannot copy {id} from the control plane: {cause:#}"),
            }
        }
    }
    Ok(())
}
