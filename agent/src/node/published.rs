//! Reading what is published at the locations that the node follows.

use std::time::Duration;

use anyhow::{Result, anyhow};

use super::{Machine, following, generations, loading, rotation, sources};
use crate::config::Problems;
use crate::config::saved::Loaded;
use crate::net::Deadline;
use crate::source::ReadCache;
use crate::source::revision::Revision;
use crate::types::{Location, Reference, ShortDigest};

const TIMEOUT: Duration = Duration::from_secs(20);

pub enum Found {
    Current,
    Invalid(anyhow::Error),
    /// The current config, and the published one with all that it refers to.
    Other(Box<(Loaded, Loaded)>),
}

impl Found {
    fn between(current: Loaded, next: Loaded) -> Self {
        match next.is_same(&current) {
            true => Self::Current,
            false => Self::Other(Box::new((current, next))),
        }
    }
}

/// Also returns the revisions of the documents, if the node follows any. `known` are those of the
/// current config. Unless it `rereads`, a config that is the same as at the `last` poll or as the
/// current one keeps the values of its references.
pub async fn read(
    machine: &Machine,
    known: &[ShortDigest],
    cache: ReadCache,
    last: Option<&Loaded>,
    rereads: bool,
) -> Result<(Option<Vec<ShortDigest>>, Found)> {
    let (root, deadline) = (&machine.root, Deadline::after(TIMEOUT));
    let current = generations::current_config(root)?;
    let locations = following::locations(root, &current)?;
    if locations.is_empty() {
        let mut next = current.clone();
        rotation::lay_over(root, &mut next)?;
        loading::conceal_secrets(&next);
        return Ok((None, Found::between(current, next)));
    }
    let sources = sources::for_config(&machine.session, &current, deadline)?.with_cache(cache);
    let (documents, records) = loading::read(root, &locations, &sources).await?;
    let revisions = Vec::from_iter(documents.iter().map(|it| Revision::of(&it.bytes)));
    let ids = Some(revisions.iter().map(|revision| revision.id).collect());
    // A file that is being written, or a download that was cut off, may well be valid.
    let emptied = (documents.iter().zip(&revisions))
        .find(|(_, revision)| revision.is_empty && !known.contains(&revision.id))
        .map(|(document, _)| {
            anyhow!(
                "{} is empty; if it is meant to set nothing, write `{{}}` in it",
                document.name
            )
        });
    let mut next = match loading::parse(machine, &locations, &sources, documents, records).await {
        Ok(next) => next,
        Err(cause) => return Ok((ids, Found::Invalid(emptied.unwrap_or(cause)))),
    };
    // They were spelled by whoever applied them first, perhaps from outside this tree.
    (next.scope, next.feed) = (current.scope.clone(), current.feed.clone());
    if let Some(emptied) = emptied.filter(|_| next.config != current.config) {
        return Ok((ids, Found::Invalid(emptied)));
    }
    keep_references(&mut next, &current, rereads);
    if let Some(last) = last.filter(|last| last.config == next.config && !rereads) {
        // A single-use value is read again, since that is what gets it recorded.
        let is_kept = |source: &Reference| match &source.0 {
            Location::Secret(name) => !name.single_use,
            location => !location.is_local(),
        };
        let kept = last.secrets.0.iter().filter(|(source, _)| is_kept(source));
        next.secrets
            .0
            .extend(kept.map(|(source, value)| (source.clone(), value.clone())));
    }
    if let Err(cause) = following::keep_exposed_references(root, &mut next, &current) {
        return Ok((ids, Found::Invalid(cause)));
    }
    let found = match loading::resolve(machine, &mut next, deadline).await {
        Err(cause) if cause.is::<Problems>() => Found::Invalid(cause),
        Err(cause) => return Err(cause),
        Ok(()) => Found::between(current, next),
    };
    Ok((ids, found))
}

fn keep_references(next: &mut Loaded, current: &Loaded, rereads: bool) {
    let is_same = next.config == current.config;
    for source in next.config.references() {
        let is_kept = match &source.0 {
            // The daemon lacks the operator's environment, and a key may be deleted once it is read.
            Location::Env(name) => std::env::var_os(name).is_none(),
            Location::Path(path) => !path.exists(),
            _ => is_same && !rereads,
        };
        if let Some(value) = current.secrets.0.get(&source).filter(|_| is_kept) {
            next.secrets.0.insert(source, value.clone());
        }
    }
}
