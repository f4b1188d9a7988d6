//! `nodeboot init`: writing a new cluster's keys, node configs and first credentials.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::access::{ADMIN_FILE, ADMIN_LIFETIME};
use super::configs::{Layout, token_file};
use super::gitignore;
use super::keys::{self, Directory};
use crate::cloud::CloudClient;
use crate::config::Problems;
use crate::config::components::Moment;
use crate::config::control_plane::{AdminGroup, SECRET_FILES};
use crate::host::fs;
use crate::pki::token::BootstrapToken;
use crate::pki::{Issued, pin};
use crate::source::secret_store;
use crate::types::{Mode, Span};

pub const TOKEN: &str = "token";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub layout: Layout,
    /// The directory to write. If its secrets/ has keys, the configs are for the cluster of those keys
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// No cluster has used the keys in secrets/: make those that are missing, and permit a bootstrap
    #[arg(long)]
    new_cluster: bool,
    /// How long blank control-plane nodes may bootstrap the new cluster
    #[arg(long, default_value = "24h", value_name = "DURATION")]
    bootstrap_ttl: Span,
    /// Your own CA for the cluster, as PEM
    #[arg(long, value_name = "FILE", requires = "ca_key")]
    ca_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "ca_cert")]
    ca_key: Option<PathBuf>,
    /// How long the workers' token is accepted
    #[arg(
        long,
        default_value = "24h",
        conflicts_with = "worker_identity",
        value_name = "DURATION"
    )]
    token_ttl: Span,
}

/// This is also the command's JSON.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Written {
    pub bootstrap_until: Option<Moment>,
    pub files: Vec<String>,
    secrets: PathBuf,
    pub token_expires: Option<Moment>,
}

/// `cloud` is called only if the keys also go to a secret store.
pub async fn init(
    args: &Args,
    cloud: impl AsyncFnOnce() -> Result<CloudClient>,
) -> Result<Written> {
    let (now, out) = (SystemTime::now(), std::path::absolute(&args.out)?);
    let dir = Directory(out.join("secrets"));
    let bad_input = |cause: anyhow::Error| Problems::one(format!("{cause:#}"));
    let missing = own_ca(args)
        .and_then(|ca| dir.complete(ca, now))
        .map_err(bad_input)?;
    let is_new = args.new_cluster || !dir.has_keys()?;
    if !is_new && !missing.is_empty() {
        let names = Vec::from_iter(missing.iter().map(|(name, _)| name.as_str())).join(", ");
        bail!(Problems::one(format!(
            "{} has some keys but lacks {names}, and new ones could not decrypt a cluster's data; copy \
             them from your backup or from a control-plane node, or pass --new-cluster if no cluster has used these keys",
            dir.0.display()
        )));
    }
    let ca = match missing.iter().find(|(name, _)| name == "ca.crt") {
        Some((_, certificate)) => certificate.clone(),
        None => dir.require("ca.crt")?,
    };
    let expires = (args.layout.needs_token()).then(|| Moment(now + args.token_ttl.0));
    let token = expires.map(|_| BootstrapToken::generate()).transpose()?;
    let until = is_new.then(|| Moment(now + args.bootstrap_ttl.0));
    let configs = (args.layout).configs(&pin::of_pem(&ca)?, token.as_ref().zip(expires), until)?;
    let mut names = Vec::from_iter(configs.iter().map(|(name, _)| name.clone()));
    names.push(ADMIN_FILE.into());
    names.extend(token.as_ref().map(|_| TOKEN.into()));
    if let Some(name) = names.iter().find(|name| out.join(name).exists()) {
        bail!(Problems::one(format!(
            "{} exists; move all but secrets/ away to have new configs written for the same keys",
            args.out.join(name).display()
        )));
    }

    gitignore::add(&out, &["secrets/", TOKEN, ADMIN_FILE])?;
    let token = token.map(|token| (token_file(&token), token.expose() + "\n"));
    (missing.iter().chain(&token)).try_for_each(|(name, text)| dir.write(name, text))?;
    // Before the configs, so that a failure here is fixed by running the command again.
    if let Some(prefix) = &args.layout.secrets {
        let via = cloud().await?;
        let token = token.iter().map(|(name, _)| name.as_str());
        let texts =
            (SECRET_FILES.into_iter().chain(token)).map(|name| Ok((name, dir.require(name)?)));
        let again = if is_new { " with --new-cluster" } else { "" };
        secret_store::create_all(&via, prefix, &texts.collect::<Result<Vec<_>>>()?)
            .await
            .with_context(|| {
                format!("cannot store the keys; remove the cause, and run `init` again{again}")
            })?;
    }
    let (server, name) = args.layout.server();
    let kubeconfig = (dir.cluster_ca()?).kubeconfig(
        &server,
        name.as_deref(),
        ("admin", &[&AdminGroup::default()]),
        ADMIN_LIFETIME,
    )?;
    fs::write(&out.join(ADMIN_FILE), kubeconfig.as_bytes(), Mode::PRIVATE)?;
    if let Some((_, text)) = &token {
        fs::write(&out.join(TOKEN), text.as_bytes(), Mode::PRIVATE)?;
    }
    // A store's URL may hold a credential.
    for (name, text) in configs {
        fs::write(&out.join(name), text.as_bytes(), Mode::PRIVATE)?;
    }
    Ok(Written {
        bootstrap_until: until,
        files: names,
        secrets: dir.0,
        token_expires: expires,
    })
}

fn own_ca(args: &Args) -> Result<Option<Issued>> {
    let read = |path: &PathBuf| {
        keys::read_text(path)?.with_context(|| format!("there is no {}", path.display()))
    };
    let (Some(certificate), Some(key)) = (&args.ca_cert, &args.ca_key) else {
        return Ok(None);
    };
    Ok(Some(Issued {
        certificate: read(certificate)?,
        key: read(key)?,
    }))
}
