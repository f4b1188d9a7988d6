//! `nodeboot publish` and `nodeboot rollout undo`: replacing the config that nodes follow.

mod below;
mod class;
mod destination;
mod diff;
mod document;
mod partial;
mod previous;
mod published;
pub mod several_layers;
mod target;

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::Serialize;

use super::lock_file;
use crate::clients::kubernetes::Kubernetes;
use crate::config::Problems;
use crate::config::class::Class;
use crate::config::layer::Layer;
use crate::net::Deadline;
use crate::node::{Machine, loading, sources};
use crate::source::revision::{self, Revision};
use crate::source::store::Seen;
use crate::source::trust::Pinned;
use crate::types::{Mode, ShortDigest};
use destination::{Destination, Direction};
pub use document::named;
pub use partial::check as check_partial;
use previous::Previous;
use target::{Part, Target};

/// What `publish` and `rollout undo` share.
#[derive(clap::Args)]
pub struct Options {
    /// What nodes follow: cluster:all, cluster:control-plane, cluster:workers, cluster:pool/NAME or another layer, or
    /// a path, a bucket's object or a URL, with an optional #sha256=HEX or #ed25519=KEY
    #[arg(long, value_name = "LOCATION", default_value = "cluster:all")]
    to: String,
    /// Sign with this Ed25519 private key in PEM [default for cluster: this control-plane node's]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// The ending of --to that the nodes' own location shares [default: the published config's
    /// signed name, or else the object's key, the URL's path or the file's name]
    #[arg(long, requires = "key")]
    name: Option<String>,
    /// Have nodes take this one config without waiting for a slot
    #[arg(long)]
    emergency: bool,
    /// Publish although nodes may refuse the config, every user could read its secrets, or it
    /// replaces something that is no config
    #[arg(long)]
    force: bool,
    /// Show the diff and the class, and write nothing
    #[arg(long)]
    dry_run: bool,
}

impl Options {
    /// The layer of the cluster's config that is to be replaced, if it is one.
    pub fn layer(&self) -> Result<Option<Layer>, Problems> {
        target::layer_of(&self.to)
    }
}

/// What a publication changes.
#[derive(Serialize)]
pub struct Outcome {
    pub location: String,
    pub revision: ShortDigest,
    /// The revision that was published before. It equals `revision` if the body is the same.
    pub replaced: Option<ShortDigest>,
    /// False if exactly this is published already, and after a dry run.
    pub written: bool,
    pub emergency: bool,
    pub serial: Option<u64>,
    /// As far as the two configs show.
    pub class: Class,
    pub reasons: Vec<String>,
    /// `None` if the published text is no config, so that its secrets cannot be found.
    pub diff: Option<String>,
    pub warnings: Vec<String>,
}

/// A change that has been checked and not yet written.
pub struct Publication {
    pub outcome: Outcome,
    target: Target,
    /// In order, each with what it must still hold.
    writes: Vec<(Part, Seen, Vec<u8>)>,
    /// For a file that does not exist yet.
    mode: Mode,
    is_dry_run: bool,
    refusals: Vec<String>,
}

impl Publication {
    pub async fn write(mut self) -> Result<Outcome> {
        if !self.refusals.is_empty() {
            let causes = self.refusals.join(". Also, ");
            bail!(Problems::one(format!(
                "{causes}. To publish it all the same, give --force"
            )));
        }
        match self.is_dry_run {
            true => self.outcome.written = false,
            false => self.target.replace(self.writes, self.mode).await?,
        }
        Ok(self.outcome)
    }
}

/// Prepares to publish the config in `files`.
pub async fn prepare(
    machine: &Machine,
    files: &[Pinned],
    (options, locking): (&Options, &lock_file::Options),
    cluster: impl FnOnce() -> Result<Kubernetes, Problems>,
    deadline: Deadline,
) -> Result<Publication> {
    let destination = Destination::new(machine, options, cluster, deadline).await?;
    let below = &destination.below;
    if let Some(input) = (files.iter()).find(|it| destination.target.is_part_of(&it.location)) {
        bail!(Problems::one(format!(
            "--to would be read as part of --config {input}, so what is published would override \
             your files; keep them in another place"
        )));
    }
    let sources = sources::without_config(&machine.session, deadline);
    let (documents, _) = loading::read(&machine.root, files, &sources).await?;
    let draft = document::Draft::new(machine, below, documents)?;
    let mut warnings = draft.warnings.clone();
    if draft.had_signature && destination.key.is_none() {
        warnings.push("the config's own signature is left out; give --key to sign it".into());
    }
    let (kept, published) = destination.read().await?;
    let body = draft
        .locked(machine, (below, &published), locking, deadline)
        .await?;
    let next = below.merged(&body)?;
    warnings.extend(document::unnamed_programs(published.config.as_ref(), &next));

    let previous = Previous::read(&kept, destination.key.as_ref()).unwrap_or_else(|cause| {
        let to = &destination.target;
        warnings.push(format!("{to}.previous is not used: {cause:#}"));
        Previous::default()
    });
    let previous = previous.before_publishing(&published, Revision::of(body.as_bytes()).id);
    destination.publication(
        (&body, Direction::Forward),
        published,
        (kept, previous),
        warnings,
    )
}

/// Prepares to publish again what the published config replaced.
pub async fn prepare_undo(
    machine: &Machine,
    options: &Options,
    cluster: impl FnOnce() -> Result<Kubernetes, Problems>,
    deadline: Deadline,
) -> Result<Publication> {
    let destination = Destination::new(machine, options, cluster, deadline).await?;
    let (kept, published) = destination.read().await?;
    let (to, key) = (&destination.target, destination.key.as_ref());
    let cannot = |cause: anyhow::Error| {
        anyhow::anyhow!("cannot undo {to}: {cause:#}; publish the config that you want instead")
    };
    let previous = Previous::read(&kept, key);
    let previous = previous.map_err(|cause| cannot(cause.context(format!("{to}.previous"))))?;
    let (text, previous) = previous.undo(&published).map_err(cannot)?;
    let verified = match key {
        Some(key) => published::verify(text.as_bytes(), &to.pinned.location, key).map(drop),
        None => published::ensure_unsigned(&text),
    };
    verified.map_err(|cause| cannot(cause.context("the previous config")))?;

    let body = revision::body(&text);
    let below = &destination.below;
    let warnings = below.check(machine, &below.under(named("the previous config", body)))?;
    destination.publication(
        (body, Direction::Undo),
        published,
        (kept, Some(previous)),
        warnings,
    )
}
