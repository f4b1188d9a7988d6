//! `nodeboot sign`: signing a config, so that nodes can refuse any other.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

use crate::config::Problems;
use crate::config::layer::Layer;
use crate::host::fs;
use crate::node::layers;
use crate::source::trust::signature::SigningKey;
use crate::types::{self, is_gzip};

#[derive(clap::Args)]
pub struct Args {
    /// The config to sign, in place. Without one, only the key's pin is printed
    file: Option<PathBuf>,
    /// An Ed25519 private key in PEM
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// Create that key first. An existing file is never replaced
    #[arg(long)]
    new_key: bool,
    /// Nodes refuse a lower serial than they have seen [default: the Unix time in milliseconds]
    #[arg(long, requires = "file")]
    serial: Option<u64>,
    /// Write the signed config here instead
    #[arg(long, value_name = "FILE", requires = "file")]
    out: Option<PathBuf>,
    /// How the location that nodes read it from ends, such as pool-a/node.yaml. They refuse it
    /// anywhere else [default: the name of the file that is written]
    #[arg(long, requires = "file")]
    name: Option<String>,
}

/// Returns the key's pin, and the serial if a file was signed.
pub fn sign(args: &Args) -> Result<(String, Option<u64>)> {
    let config = args.file.as_deref().map(text).transpose()?;
    let name = signed_name(args)?;
    if args.new_key {
        create_key(&args.key).map_err(|cause| bad_input(&args.key, cause))?;
    }
    let key = key(&args.key)?;
    let mut serial = None;
    if let (Some(file), Some(config)) = (&args.file, config) {
        let now = serial_now()?;
        let signed = key.sign(&config, *serial.insert(args.serial.unwrap_or(now)), &name);
        let mode = fs::Attributes::of(&std::fs::metadata(file)?).mode;
        let out = args
            .out
            .as_ref()
            .map_or_else(|| file.canonicalize(), std::path::absolute)?;
        fs::write(&out, signed.as_bytes(), mode)?;
        log::info!("signed {} for locations that end in /{name}", out.display());
    }
    Ok((format!("#ed25519={}", key.public()), serial))
}

pub fn key(path: &Path) -> Result<SigningKey, Problems> {
    SigningKey::from_pem(&text(path)?).map_err(|cause| bad_input(path, cause))
}

/// `body` as a `layer` of a cluster's config, which nodes take in place of the text that it `replaces`.
pub fn layer(
    key: &SigningKey,
    layer: &Layer,
    body: &str,
    replaces: Option<&str>,
) -> Result<String> {
    let last = replaces.and_then(|text| layers::verify(key.public(), layer, text).ok());
    let serial = serial_now()?.max(last.unwrap_or_default().saturating_add(1));
    Ok(key.sign(body, serial, &layer.file_name()))
}

/// The default serial.
pub fn serial_now() -> Result<u64> {
    Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as u64)
}

/// Empty if there is no file to sign.
fn signed_name(args: &Args) -> Result<String, Problems> {
    let Some(written) = args.out.as_ref().or(args.file.as_ref()) else {
        return Ok(String::new());
    };
    let own = written.file_name().and_then(|name| name.to_str());
    checked_name(args.name.as_deref().or(own).unwrap_or_default())
}

pub fn checked_name(name: &str) -> Result<String, Problems> {
    match name.is_empty() || name.ends_with('/') || name.contains(char::is_control) {
        true => Err(Problems::one(
            "the signed name must be the end of a location, such as `--name pool-a/node.yaml`",
        )),
        false => Ok(name.trim_start_matches('/').into()),
    }
}

fn create_key(path: &Path) -> Result<()> {
    let mut options = std::fs::File::options();
    options.write(true).create_new(true).mode(0o600);
    let mut file = options.open(path).context("cannot create it")?;
    file.write_all(SigningKey::generate()?.as_bytes())?;
    Ok(file.sync_all()?)
}

fn text(path: &Path) -> Result<String, Problems> {
    let read = || {
        let bytes = std::fs::read(path)?;
        anyhow::ensure!(
            !is_gzip(&bytes),
            "it is compressed; sign it first, and compress it then"
        );
        Ok(types::text(&bytes)?.into_owned())
    };
    read().map_err(|cause| bad_input(path, cause))
}

fn bad_input(path: &Path, cause: anyhow::Error) -> Problems {
    Problems::one(format!("{}: {cause:#}", path.display()))
}
