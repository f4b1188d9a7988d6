//! The operator's files as the one locked document that is published.

use anyhow::{Result, bail};

use super::below::Below;
use super::published::Published;
use crate::assets::lock;
use crate::config::saved::Loaded;
use crate::config::versions::Program;
use crate::config::{self, Document, NodeConfig, Problems, stream};
use crate::net::Deadline;
use crate::node::Machine;
use crate::setup::lock_file;
use crate::source::revision::{self, Revision};
use crate::source::trust::signature;
use crate::types::Arch;

const LOCK_HEADER: &str = "# Locked by `nodeboot publish`.\n";

/// The files, checked and joined.
pub struct Draft {
    text: String,
    loaded: Loaded,
    pub had_signature: bool,
    pub warnings: Vec<String>,
}

pub fn named(name: &str, text: &str) -> Document {
    let (name, bytes) = (name.into(), text.into());
    Document { name, bytes }
}

/// Reads keys and values, and does not check that they make a whole config.
pub fn decode(text: &str) -> Result<NodeConfig, Problems> {
    Ok(config::read(vec![named("the joined config", text)], |_, _| ())?.0)
}

/// A warning for each architecture that the lock of `current` has, and that of `next` has not.
pub fn dropped_arches(current: &NodeConfig, next: &NodeConfig) -> Vec<String> {
    let kept = lock::arches(next);
    let dropped = lock::arches(current).into_iter();
    let dropped = dropped.filter(|arch| !kept.is_empty() && !kept.contains(arch));
    Vec::from_iter(dropped.map(|arch| {
        format!("the lock no longer covers {arch}, so such nodes refuse this config; see --arch")
    }))
}

/// A warning for the programs that `next` newly locks without naming them, if it is for nodes that
/// have joined by a config of their own, and so have those programs already.
pub fn unnamed_programs(current: Option<&NodeConfig>, next: &NodeConfig) -> Option<String> {
    let is_new = |(program, _): &(Program, _)| {
        let has = |config: &NodeConfig| config.asset(program.asset()).is_some();
        next.versions.wanted(*program).is_none() && has(next) && !current.is_some_and(has)
    };
    let new = lock::wanted(next).into_iter().filter(is_new);
    let new = Vec::from_iter(new.map(|(program, version)| format!("{} {version}", program.key())));
    (!new.is_empty() && next.cluster == Default::default()).then(|| {
        format!(
            "the lock also has the defaults {}, which nodes install, or refuse if their own config \
             names other versions; to leave a program as it is, set it to `none` in `versions`",
            new.join(", ")
        )
    })
}

impl Draft {
    pub fn new(machine: &Machine, below: &Below, files: Vec<Document>) -> Result<Self, Problems> {
        // A file that is no text is reported with the config's other problems.
        let texts = Vec::from_iter(files.iter().map(Document::text));
        let is_empty = |file: &&Document| Revision::of(&file.bytes).is_empty;
        if let Some(Document { name, .. }) = files.iter().find(is_empty) {
            return Err(Problems::one(format!(
                "{name}: the file is empty or has only comments, and nodes would remove what it \
                 used to set; if that is meant, leave it out"
            )));
        }
        let own = config::read::<NodeConfig>(files.clone(), |_, _| ()).map(|it| it.0);
        own.iter().try_for_each(|own| below.check_sections(own))?;
        let merged = [below.without_lock(), files].concat();
        let warnings = below.check(machine, &merged)?;
        let (config, origins) = config::read::<NodeConfig>(merged, |_, _| ())?;

        // YAML reads both line ends alike, and a revision should not depend on who checked it out.
        let texts = Vec::from_iter(texts.iter().flatten().map(|it| it.replace("\r\n", "\n")));
        let text = stream::join(&Vec::from_iter(texts.iter().map(|it| bare(it))));
        if decode(&text)? != own? {
            return Err(Problems::one(
                "the files would mean something else as one document; save them as UTF-8 with \
                 plain line ends",
            ));
        }
        Ok(Self {
            text,
            loaded: Loaded {
                config,
                origins,
                ..Loaded::default()
            },
            had_signature: texts.iter().any(|text| signature::is_signed(text)),
            warnings,
        })
    }

    /// The text to publish, which ends with a lock if the config needs one.
    pub async fn locked(
        self,
        machine: &Machine,
        (below, published): (&Below, &Published),
        options: &lock_file::Options,
        deadline: Deadline,
    ) -> Result<String> {
        let config = &self.loaded.config;
        let (defaults, versions) = (lock::unlocked(config), options.versions(config));
        if defaults.is_empty() {
            return Ok(self.text);
        }
        let earlier = [&below.config].into_iter().chain(&published.config);
        let mut earlier = Vec::from_iter(earlier.flat_map(|it| it.assets.clone()));
        let mut wanted = defaults.clone();
        lock::keep_newer(&mut wanted, &versions, &earlier);
        // Whoever can write the location must not choose what the key signs.
        if published.signature.doubt().is_some() {
            if let Some((program, newer)) = wanted.iter().find(|it| !defaults.contains(it)) {
                bail!(Problems::one(format!(
                    "the published config has {name} {newer}, which is newer than the default, \
                     but the key does not verify it; set `versions.{name}`",
                    name = program.key()
                )));
            }
            earlier.clone_from(&below.config.assets);
        }

        // A layer's lock merges with the one below it, and so must cover the same machines.
        let base = lock::arches(&below.config);
        let mut arches = options.arches(if base.is_empty() { &Arch::ALL } else { &base });
        arches = Vec::from_iter(
            Arch::ALL
                .into_iter()
                .filter(|it| arches.contains(it) || base.contains(it)),
        );
        let locking = options.assets((machine, &self.loaded), wanted, &arches, &earlier, deadline);
        let mut assets = locking.await?;
        assets.retain(|asset| !below.config.assets.contains(asset));
        if assets.is_empty() {
            return Ok(self.text);
        }
        let lock = config::yaml::to_string(&lock_file::document(&assets));
        let text = stream::join(&[&self.text, &format!("{LOCK_HEADER}{lock}")]);
        below.check(machine, &below.under(named("the locked config", &text)))?;
        Ok(text)
    }
}

/// Without signatures and marks, in whatever order they were added.
fn bare(mut text: &str) -> &str {
    while revision::body(text).len() < text.len() {
        text = revision::body(text);
    }
    text
}
