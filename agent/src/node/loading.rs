//! Reading a config from its locations, and then what it refers to.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;

use super::accepted::{self, Serials};
use super::{Machine, facts, following, rotation, sources};
use crate::config::saved::{Feed, Loaded, PendingRecord, Scope};
use crate::config::{Document, Problems, SIZE_LIMIT, TotalSize, hooks};
use crate::host::{Root, fs};
use crate::net::{Deadline, Forgeable, TooLarge};
use crate::source::Sources;
use crate::source::revision::Revision;
use crate::source::trust::{Pin, Pinned};
use crate::types::{Location, Reference, Sha256, text};
use crate::{compat, logging, sensitive};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
/// This bounds the open files, and what is in memory before the total size is checked.
const CONCURRENT_READS: usize = 16;

/// Reads and checks the config. Its references are not read yet.
pub async fn load(machine: &Machine, locations: &[Pinned], deadline: Deadline) -> Result<Loaded> {
    let sources = sources::without_config(&machine.session, deadline);
    load_through(machine, locations, &sources).await
}

pub async fn load_through(
    machine: &Machine,
    locations: &[Pinned],
    sources: &Sources,
) -> Result<Loaded> {
    let (documents, pending_records) = read(&machine.root, locations, sources).await?;
    parse(machine, locations, sources, documents, pending_records).await
}

/// The config in what [`read`] has found at the locations.
pub async fn parse(
    machine: &Machine,
    locations: &[Pinned],
    sources: &Sources,
    documents: Vec<Document>,
    pending_records: Vec<PendingRecord>,
) -> Result<Loaded> {
    let revisions = documents.iter().map(|it| Revision::of(&it.bytes)).collect();
    let parsed = match compat::detect(&documents)? {
        Some(front_end) => {
            let facts = facts::gather(machine, &Loaded::default(), sources.deadline()).await?;
            compat::load(front_end, &machine.root, facts, &sources.cloud).await?
        }
        None => Loaded::parse(documents)?,
    };
    let loaded = Loaded {
        scope: scope(locations),
        pending_records,
        revisions,
        feed: feed(machine, locations),
        ..parsed
    };
    conceal_secrets(&loaded);
    Ok(loaded)
}

/// The verified documents at the locations, in the order in which they merge.
pub async fn read(
    root: &Root,
    locations: &[Pinned],
    sources: &Sources,
) -> Result<(Vec<Document>, Vec<PendingRecord>)> {
    let mut files = Vec::new();
    for pinned in locations {
        match &pinned.location {
            Location::Path(dir) if dir.is_dir() => {
                let pin = pinned.pin;
                let each = |location| Pinned { location, pin };
                files.extend(files_in(dir)?.into_iter().map(each));
            }
            _ => files.push(pinned.clone()),
        }
    }
    let serials = Serials::for_checking(root, locations)?;
    let (mut documents, mut pending_records, mut size) =
        (Vec::new(), Vec::new(), TotalSize::default());
    for batch in files.chunks(CONCURRENT_READS) {
        let read = (batch.iter()).map(|file| verified(root, sources, &serials, file));
        for (document, records) in try_join_all(read).await? {
            size.add(&document.name, document.bytes.len())?;
            documents.push(document);
            pending_records.extend(records);
        }
    }
    Ok((documents, pending_records))
}

async fn verified(
    root: &Root,
    sources: &Sources,
    serials: &Serials,
    pinned: &Pinned,
) -> Result<(Document, Vec<PendingRecord>)> {
    let location = &pinned.location;
    let document = match accepted::copy_of(root, location)? {
        Some(bytes) => Document {
            name: location.to_string(),
            bytes,
        },
        None => document(&sources.for_pin(pinned.pin), location).await?,
    };
    let signed = serials.verify(pinned, &identity(location), &document.bytes)?;
    let single_use = accepted::single_use_record(location, &document.bytes);
    Ok((document, signed.into_iter().chain(single_use).collect()))
}

/// A local file that cannot be read is the operator's mistake; a server's failure is not.
pub async fn document(sources: &Sources, location: &Location) -> Result<Document> {
    let name = match location {
        Location::Stdin => "standard input".into(),
        other => other.to_string(),
    };
    match sources.read(location, SIZE_LIMIT).await {
        Ok(bytes) => Ok(Document { name, bytes }),
        Err(cause) if cause.is::<TooLarge>() => bail!(Problems::one(format!(
            "{name}: the config is over the size limit of 16 MiB"
        ))),
        Err(cause) if location.is_local() || Forgeable::caused(&cause) => {
            Err(Problems::one(format!("{cause:#}")).into())
        }
        Err(cause) => Err(cause),
    }
}

/// Whether a file of this name in a config directory is read. Hidden files and backups are not.
pub fn is_config_name(name: &str) -> bool {
    let name = name.to_lowercase();
    let ending = name.trim_end_matches(".gz").rsplit_once('.');
    !name.starts_with('.') && ending.is_some_and(|(_, ending)| EXTENSIONS.contains(&ending))
}

/// Sorted by name.
fn files_in(dir: &Path) -> Result<Vec<Location>, Problems> {
    let names = fs::list(dir).map_err(|cause| Problems::one(format!("{cause:#}")))?;
    let mut paths = Vec::from_iter(
        names
            .iter()
            .filter(|it| is_config_name(it))
            .map(|it| dir.join(it)),
    );
    paths.retain(|path| !path.is_dir());
    if paths.is_empty() {
        let message = format!("{} has no .yaml, .yml or .json file", dir.display());
        return Err(Problems::one(message));
    }
    Ok(paths.into_iter().map(Location::Path).collect())
}

pub fn scope(locations: &[Pinned]) -> Scope {
    Scope(locations.iter().map(|it| identity(&it.location)).collect())
}

/// One name for a location, however it is spelled and signed.
fn identity(location: &Location) -> String {
    match location {
        // Only the directory is resolved: a link such as `current.yaml` is one location throughout.
        Location::Path(path) if (path.is_file() || path.is_dir()) && !is_descriptor(path) => {
            let path = std::path::absolute(path).unwrap_or_else(|_| path.clone());
            let located = Root::live().locate(&path).unwrap_or(path);
            located.display().to_string()
        }
        Location::Path(_) | Location::Env(_) => Location::Stdin.to_string(),
        Location::Http(url) => {
            // A query may choose the config, or only sign the request; signatures change.
            let endings = ["sig", "signature", "token"];
            let is_signature = |key: &str| endings.iter().any(|end| key.ends_with(end));
            let is_signed = url
                .query_pairs()
                .any(|(key, _)| is_signature(&key.to_lowercase()));
            match url.query().filter(|_| !is_signed) {
                Some(query) => format!("{location}?{}", Sha256::of(query.as_bytes())),
                None => location.to_string(),
            }
        }
        other => other.to_string(),
    }
}

/// The locations as the node names them. There are none if it could not read one again.
pub(super) fn on_the_node(root: &Root, locations: &[Pinned]) -> Vec<Pinned> {
    let on_the_node = |pinned: &Pinned| {
        let location = match &pinned.location {
            local if local.is_local() => Location::Path(root.name_of(Path::new(&identity(local)))?),
            remote => remote.clone(),
        };
        let pin = pinned.pin;
        Some(Pinned { location, pin })
    };
    let locations: Option<_> = locations.iter().map(on_the_node).collect();
    locations.unwrap_or_default()
}

fn feed(machine: &Machine, locations: &[Pinned]) -> Feed {
    let mut locations = on_the_node(&machine.root, locations);
    if following::first_exposed(&machine.root, &locations).is_some() {
        locations.clear();
    }
    // Under --root they stand in for facts that the booted machine will gather itself.
    let facts = machine
        .overrides
        .as_ref()
        .filter(|_| machine.root.is_live());
    Feed {
        locations: locations.iter().map(Pinned::expose).collect(),
        facts: facts.and_then(Document::text),
    }
}

fn is_descriptor(path: &Path) -> bool {
    ["/dev/stdin", "/dev/fd", "/proc"]
        .iter()
        .any(|top| path.starts_with(top))
}

/// Reads the references that `loaded` has no value for yet. Their paths lie inside the root.
pub async fn resolve(machine: &Machine, loaded: &mut Loaded, deadline: Deadline) -> Result<()> {
    let is_local = |source: &Reference| matches!(source.0, Location::Path(_) | Location::Env(_));
    // A value is read once, and counts for every use, since each makes a copy of it.
    let mut uses = BTreeMap::<_, usize>::new();
    for source in loaded.config.references() {
        if !loaded.secrets.0.contains_key(&source) {
            *uses.entry(source).or_default() += 1;
        }
    }
    let mut size = loaded.origins.size;
    let (local, remote): (Vec<_>, Vec<_>) = uses.keys().cloned().partition(is_local);
    // Local ones first, since the proxy and the CAs for the others may be among them.
    for references in [local, remote] {
        let sources = sources::for_config(&machine.session, loaded, deadline)?;
        for batch in references.chunks(CONCURRENT_READS) {
            let read = (batch.iter()).map(|source| referenced(&machine.root, &sources, source));
            let values = try_join_all(read).await?;
            for (source, value) in batch.iter().zip(values) {
                size.add(&source.0.to_string(), value.len() * uses[source])?;
                (loaded.pending_records).extend(accepted::single_use_record(&source.0, &value));
                loaded.secrets.0.insert(source.clone(), value);
            }
        }
    }
    // A generation keeps the keys that it was applied with.
    if !loaded.origins.is_saved() {
        rotation::lay_over(&machine.root, loaded)?;
    }
    conceal_secrets(loaded);
    Ok(())
}

/// Sources for the config's downloads. Of its references, only the proxy and the CAs are read.
pub async fn download_sources(
    machine: &Machine,
    loaded: &Loaded,
    deadline: Deadline,
) -> Result<Sources> {
    let mut network = loaded.clone();
    let config = std::mem::take(&mut network.config);
    (network.config.proxy, network.config.downloads) = (config.proxy, config.downloads);
    resolve(machine, &mut network, deadline).await?;
    Ok(sources::for_config(&machine.session, &network, deadline)?)
}

/// The verified value of one reference.
async fn referenced(root: &Root, sources: &Sources, reference: &Reference) -> Result<Vec<u8>> {
    let pinned = Pinned {
        location: match &reference.0 {
            Location::Path(path) => Location::Path(root.follow(path)?),
            other => other.clone(),
        },
        pin: reference.1.map(Pin::Digest),
    };
    let sources = sources.for_pin(pinned.pin);
    let value = match accepted::copy_of(root, &pinned.location)? {
        Some(copy) => Ok(copy),
        None => sources.read(&pinned.location, SIZE_LIMIT).await,
    };
    let value = match value.context("the config refers to a value that is missing") {
        Err(cause) if pinned.location.is_local() || Forgeable::caused(&cause) => {
            return Err(Problems::one(format!("{cause:#}")).into());
        }
        value => value?,
    };
    let refused = || format!("refused the value of {pinned}");
    pinned.verify(&value, 0).with_context(refused)?;
    Ok(value)
}

pub fn conceal_secrets(loaded: &Loaded) {
    for read in loaded.secrets.0.values().filter_map(|it| text(it).ok()) {
        if !read.contains("BEGIN CERTIFICATE") || read.contains("PRIVATE KEY") {
            logging::conceal(&read);
        }
    }
    for secret in loaded.inline_secrets() {
        logging::conceal(secret);
    }
    for (_, secret) in sensitive::in_config(&serde_json::json!(loaded.config)) {
        logging::conceal(secret);
    }
    // Any of them may be a secret, and a failed hook's output is quoted in many places.
    for hook in &loaded.config.hooks {
        let values = hook.environment.values();
        for value in values.filter_map(|value| loaded.secrets.line(value).ok()) {
            logging::conceal_variable(&hooks::unit_of(&hook.name), value.trim());
        }
    }
    if let Ok(Some(proxies)) = crate::model::proxy::proxies(&loaded.config, &loaded.secrets) {
        let urls = proxies.http.iter().chain(&proxies.https);
        urls.filter_map(url::Url::password)
            .for_each(logging::conceal);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hooks_variables_are_hidden_in_its_log_whatever_their_names() {
        let text = "{apiVersion: nodeboot/v1, kind: NodeConfig, hooks: [{name: greet, \
                    script: 'true', environment: {WHO: plum, API_TOKEN: damson-jam}}]}";
        let (name, bytes) = (String::new(), text.into());
        conceal_secrets(&Loaded::parse(vec![Document { name, bytes }]).unwrap());
        let quoted = |unit| logging::redact_log(unit, "plum refuses damson-jam");
        assert_eq!(
            quoted("nodeboot-hook-greet.service"),
            "[redacted] refuses [redacted]"
        );
        assert_eq!(quoted("kubelet.service"), "plum refuses [redacted]");
    }
}

#[test]
fn facts_in_utf16_are_saved_as_text() {
    let text = "\u{feff}hostname: a\r\n".encode_utf16();
    let facts = Document {
        name: "facts.yaml".into(),
        bytes: text.flat_map(u16::to_le_bytes).collect(),
    };
    let saved = feed(&Machine::new(Root::live(), Some(facts), None), &[]).facts;
    assert_eq!(saved.as_deref(), Some("hostname: a\r\n"));
}
