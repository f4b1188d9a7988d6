use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde_json::json;

use super::flags::Globals;
use super::{Exit, output};
use crate::config::Problems;
use crate::config::components::Moment;
use crate::config::control_plane::SECRET_FILES;
use crate::config::values::{Mode, Span};
use crate::host::fs;
use crate::pki::token::BootstrapToken;
use crate::pki::{Issued, pin};
use crate::setup::configs::Layout;
use crate::setup::keys::{self, Folder};
use crate::source::http::Http;

const KUBECONFIG: &str = "admin.kubeconfig";
const ADMIN_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    layout: Layout,
    /// The folder to write. Keys that are in its secrets/ already are used as they are
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Your own CA for the cluster, as PEM
    #[arg(long, value_name = "FILE", requires = "ca_key")]
    ca_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "ca_cert")]
    ca_key: Option<PathBuf>,
    /// How long the token in worker.yaml is accepted
    #[arg(
        long,
        default_value = "24h",
        conflicts_with = "worker_identity",
        value_name = "DURATION"
    )]
    token_ttl: Span,
}

pub async fn run(globals: &Globals, args: Args) -> Result<Exit> {
    let (now, out) = (SystemTime::now(), std::path::absolute(&args.out)?);
    let folder = Folder(out.join("secrets"));
    let bad_input = |cause: anyhow::Error| Problems::one(format!("{cause:#}"));
    let missing = (own_ca(&args).and_then(|ca| folder.complete(ca, now))).map_err(bad_input)?;
    let ca = match missing.iter().find(|(name, _)| name == "ca.crt") {
        Some((_, certificate)) => certificate.clone(),
        None => folder.require("ca.crt")?,
    };
    let expires = (args.layout.needs_token()).then(|| Moment(now + args.token_ttl.0));
    let token = Some(BootstrapToken::generate()?).zip(expires);
    let mut files = args.layout.configs(&pin::of_pem(&ca)?, token)?;
    let names = files.iter().map(|(name, _)| name.as_str());
    let taken = names
        .chain([KUBECONFIG])
        .find(|name| out.join(name).exists());
    if let Some(name) = taken {
        let path = args.out.join(name);
        let message = format!(
            "{} exists; move the configs away to have new ones written for the same keys",
            path.display()
        );
        return Err(Problems::one(message).into());
    }

    missing
        .iter()
        .try_for_each(|(name, text)| folder.write(name, text))?;
    // Before the configs, so that a failure here is mended by running the command again.
    if let Some(prefix) = &args.layout.secrets {
        let sources = globals
            .agent()
            .await?
            .sources_through(Http::from_environment(), globals.deadline());
        let texts = SECRET_FILES.map(|name| Ok((name, folder.require(name)?)));
        prefix
            .create_all(&sources, &texts.into_iter().collect::<Result<Vec<_>>>()?)
            .await?;
    }
    let (server, name) = args.layout.server();
    files.push((
        KUBECONFIG.into(),
        folder
            .cluster_ca()?
            .kubeconfig(&server, name.as_deref(), "admin", ADMIN_LIFETIME)?,
    ));
    // Each holds a token or a key.
    (files.iter())
        .try_for_each(|(name, text)| fs::write(&out.join(name), text.as_bytes(), Mode::PRIVATE))?;

    let names: Vec<_> = files.iter().map(|(name, _)| name.as_str()).collect();
    match globals.json {
        true => {
            output::json(&json!({"secrets": folder.0, "files": names, "tokenExpires": expires}))?
        }
        false => output::print(&next_steps(&args, &names, expires))?,
    }
    Ok(Exit::Done)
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

fn next_steps(args: &Args, names: &[&str], expires: Option<Moment>) -> String {
    let (out, first, seeds) = (args.out.display(), names[0], args.layout.seeds().join(", "));
    let keys = match &args.layout.secrets {
        Some(prefix) => {
            format!("Let the members' role, and no worker's, read the keys under {prefix}.")
        }
        None => "Copy secrets/ to /etc/nodeboot/secrets on each member, and to no worker.".into(),
    };
    let joining = expires.map_or("Workers join by their identity".into(), |expires| {
        format!("The workers' token expires at {expires}")
    });
    format!(
        "Wrote secrets/, {} to {out}. Keep a copy of secrets/: no snapshot can be read without it.

Next:
  1. Add a pod network to the configs: `controlPlane.manifests` for a CNI, or `network.bridge`.
  2. nodeboot lock --config {out}/{first} --out {out}/lock.yaml
  3. {keys}
  4. On every machine: nodeboot apply --config lock.yaml --config ITS.yaml

Nodes look for members at {seeds}. {joining}.
",
        names.join(", ")
    )
}
