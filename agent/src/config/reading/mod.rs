//! From bytes to a checked value: decode, parse, merge, and collect every problem.

mod all_problems;
mod decode;
mod events;
mod json;
mod merge;
mod parse;
mod places;
pub mod stream;
mod text;
mod total_size;
mod tree;
pub mod yaml;

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;

pub use total_size::TotalSize;

use super::problems::{Findings, Problem, Problems, Step};
use places::Places;
use tree::Value;

/// The most config there may be, after decompression and alias expansion.
pub const SIZE_LIMIT: usize = 16 << 20;
const DEPTH_LIMIT: usize = 64;
/// Values cost more memory than their text, so tiny ones are limited by number too.
const VALUE_LIMIT: usize = 4_000_000;

/// One file's bytes, and what to call it in messages.
#[derive(Clone)]
pub struct Document {
    pub name: String,
    pub bytes: Vec<u8>,
}

impl Document {
    /// What the file says, whatever its compression and encoding. `None` if it cannot be read.
    pub fn text(&self) -> Option<String> {
        text::decode(self.bytes.clone()).ok()
    }
}

/// Remembers which file and line every value came from.
#[derive(Clone, Default)]
pub struct Origins {
    names: Vec<String>,
    places: Places,
    /// Of the files' text.
    pub size: TotalSize,
    pub(super) is_saved: bool,
    warnings: Findings,
}

impl Origins {
    /// Whether the config is one that a node saved, and not one that an operator gave.
    pub fn is_saved(&self) -> bool {
        self.is_saved
    }

    /// Removes from `config` the keys that no file has.
    pub(super) fn keep_written(&self, config: &mut serde_json::Value) {
        self.places.keep_written(config);
    }

    pub fn locate(&self, findings: Findings) -> Problems {
        let locate = |(path, message): (Vec<_>, _)| {
            let (origin, path) = self.places.locate(&path);
            Problem::new(self.names.get(origin.document), origin.line, path, message)
        };
        findings.into_iter().map(locate).collect()
    }

    /// `problem`, which is of a config that lies at `section` of these files, at its place in them.
    /// The number says how many steps of its path the files have.
    pub fn place_of(&self, section: &[Step], problem: &Problem) -> (usize, Problem) {
        let step = |part: &str| match part.strip_suffix(']').and_then(|it| it.parse().ok()) {
            Some(index) => Step::Index(index),
            None => Step::from(part),
        };
        let path = Vec::from_iter(
            section
                .iter()
                .cloned()
                .chain(problem.path.split(['.', '[']).map(step)),
        );
        let (origin, shown) = (self.places.locate(&path).0, self.places.locate(section).1);
        let shown = format!("{shown}.{}", problem.path)
            .trim_end_matches('.')
            .into();
        let located = Problem::new(
            self.names.get(origin.document),
            origin.line,
            shown,
            problem.message.clone(),
        );
        (
            self.places.depth_of(&path).saturating_sub(section.len()),
            located,
        )
    }

    /// The warnings from reading the config, and then `later` ones.
    pub fn warnings(&self, later: &Findings) -> Vec<String> {
        let all = [&self.warnings, later].into_iter();
        let all = all.flat_map(|warnings| self.locate(warnings.clone()));
        all.map(|warning| warning.to_string()).collect()
    }

    /// Whether a value at or below `path` was left out as wrong. It is not reported again as missing.
    fn lost_something_at(&self, path: &[Step], flawed: &BTreeSet<String>) -> bool {
        // Two files may each have a `files[0]`, so the text of a path is not enough.
        if let [_, Step::Index(_), ..] = path
            && !self.places.locate(&path[..2]).0.incomplete
        {
            return false;
        }
        let (_, shown) = self.places.locate(path);
        let any_starts_with = |prefix: String| {
            let next = flawed.range(prefix.clone()..).next();
            next.is_some_and(|flaw| flaw.starts_with(&prefix))
        };
        !path.is_empty()
            && (flawed.contains(&shown)
                || any_starts_with(format!("{shown}."))
                || any_starts_with(format!("{shown}[")))
    }
}

/// Merges `documents` in order into a `T`, and has `check` look for what types cannot express.
pub fn read<T: DeserializeOwned>(
    documents: Vec<Document>,
    check: impl FnOnce(&T, &mut Findings),
) -> Result<(T, Origins), Problems> {
    let names: Vec<_> = documents.iter().map(|file| file.name.clone()).collect();
    let (mut budget, mut size) = (parse::Budget::default(), TotalSize::default());
    let (mut layers, mut unreadable) = (Vec::new(), Vec::new());
    for (index, Document { name, bytes }) in documents.into_iter().enumerate() {
        let text = text::decode(bytes);
        size.add(&name, text.as_ref().map_or(0, String::len))?;
        // A failed export leaves such a file, and what it used to set would be removed.
        let nodes = text.and_then(|text| match text.trim().is_empty() && names.len() > 1 {
            true => Err(Unreadable::new(0, EMPTY_FILE)),
            false => parse::parse(&text, index, &mut budget),
        });
        match nodes {
            Ok(nodes) => layers.extend(nodes),
            Err(Unreadable { line, message }) => {
                let is_too_large = message == TOO_LARGE;
                unreadable.push(Problem::new(Some(&name), line, String::new(), message));
                if is_too_large {
                    break;
                }
            }
        }
    }
    // Checking the rest without one of its files would report problems that do not exist.
    if !unreadable.is_empty() {
        return Err(unreadable.into_iter().collect());
    }
    let mut flaws = Vec::new();
    let mut tree = merge::documents(layers, &mut flaws);
    if matches!(tree.value, Value::Null) && flaws.is_empty() {
        let empty = Problem::new(names.last(), 0, String::new(), "the config is empty".into());
        return Err([empty].into_iter().collect());
    }

    let value = all_problems::decode::<T>(&mut tree, &mut flaws);
    let mut findings = Findings::default();
    if let Some(value) = &value {
        check(value, &mut findings);
    }
    let origins = Origins {
        names,
        places: tree.into(),
        size,
        is_saved: false,
        warnings: findings.take_warnings(),
    };
    let mut problems: Vec<_> = flaws
        .into_iter()
        .map(|flaw| {
            let name = origins.names.get(flaw.origin.document);
            Problem::new(name, flaw.origin.line, flaw.path, flaw.message)
        })
        .collect();
    let flawed: BTreeSet<_> = problems.iter().map(|flaw| flaw.path.clone()).collect();
    let mut fresh = Findings::default();
    for (path, message) in findings {
        if !origins.lost_something_at(&path, &flawed) {
            fresh.add(path, message);
        }
    }
    problems.extend(origins.locate(fresh));
    match value {
        Some(value) if problems.is_empty() => Ok((value, origins)),
        _ => Err(problems.into_iter().collect()),
    }
}

/// Why a whole file cannot be read. Line 0 means no particular line.
#[derive(Debug)]
struct Unreadable {
    line: usize,
    message: String,
}

impl Unreadable {
    fn new(line: usize, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { line, message }
    }
}

const TOO_LARGE: &str =
    "the config is over the size limit of 16 MiB, after decompression and alias expansion";
const EMPTY_FILE: &str = "the file is empty; if that is meant, write {} in it";
const TOO_DEEP: &str = "the config is over the nesting limit of 64 levels deep";

/// Text copied from a web page has these, and they look like the spaces that YAML needs.
const NO_BREAK_SPACE: char = '\u{a0}';
const NO_BREAK_HINT: &str = "; replace a no-break space there with a plain one";
