//! Telling whether two nodes make the same change, although their configs differ. No I/O.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::saved::Loaded;
use crate::sensitive;
use crate::types::{Sha256, ShortDigest};

/// The most documents that a Node's annotation lists.
pub const MOST_DOCUMENTS: usize = 32;

/// A step from one config to another. Documents are named by their revisions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// Of the difference between the two configs.
    pub id: ShortDigest,
    pub added: Vec<ShortDigest>,
    pub kept: Vec<ShortDigest>,
    pub removed: Vec<ShortDigest>,
}

impl Change {
    /// `before` are the documents that `current` came from, if they are known.
    pub fn between(current: &Loaded, before: &[ShortDigest], next: &Loaded) -> Self {
        let after = next.documents();
        let (before, after) = match before.len().max(after.len()) > MOST_DOCUMENTS {
            true => (&[][..], &[][..]),
            false => (before, &after[..]),
        };
        Self::of_documents(difference(current, next), before, after)
    }

    pub fn of_documents(id: ShortDigest, before: &[ShortDigest], after: &[ShortDigest]) -> Self {
        let (kept, added) = after.iter().partition(|it| before.contains(it));
        let removed = before.iter().filter(|it| !after.contains(it));
        Self {
            id,
            added,
            kept,
            removed: removed.copied().collect(),
        }
    }

    /// Whether both make the same edit, or each ends up with every document that is new to the other.
    /// So a local overlay makes no difference, and a fix does, whichever document it is in.
    pub fn is_same(&self, other: &Self) -> bool {
        self.id == other.id || self.covers(other) && other.covers(self)
    }

    fn covers(&self, other: &Self) -> bool {
        let has = |it| self.added.contains(it) || self.kept.contains(it);
        !other.added.is_empty() && other.added.iter().all(has)
    }
}

/// Anyone who can read Nodes sees this digest, and could test guesses against it. So a secret counts
/// only together with one that it replaces.
fn difference(current: &Loaded, next: &Loaded) -> ShortDigest {
    let (before, after) = (json!(current.config), json!(next.config));
    let (old, new) = (secrets(current, &before), secrets(next, &after));
    let mut edits = edits(&before, &after);
    mask(&mut edits, &Vec::from_iter(old.union(&new).copied()));
    let mut hashed = edits.to_string().into_bytes();
    if !old.is_subset(&new) {
        hashed.extend(old.symmetric_difference(&new).copied().flatten());
    }
    if current.trust != next.trust {
        hashed.extend(next.trust.iter().flat_map(|trust| trust.digest().0));
    }
    Sha256::of(&hashed).into()
}

fn secrets<'a>(loaded: &'a Loaded, config: &'a Value) -> BTreeSet<&'a [u8]> {
    let found = sensitive::in_config(config).into_iter().map(|(_, it)| it);
    let inline = loaded.inline_secrets().chain(found).map(str::as_bytes);
    let all = inline.chain(loaded.secrets.0.values().map(Vec::as_slice));
    all.filter(|secret| !secret.is_empty()).collect()
}

/// What is only in `before`, and what is only in `after`, by its place.
fn edits(before: &Value, after: &Value) -> Value {
    match (before, after) {
        (Value::Object(old), Value::Object(new)) => {
            let keys = BTreeSet::from_iter(old.keys().chain(new.keys()));
            let changed = keys.into_iter().filter(|key| before[key] != after[key]);
            Value::from_iter(changed.map(|key| (key.clone(), edits(&before[key], &after[key]))))
        }
        (Value::Array(old), Value::Array(new)) => {
            let items = |list: &[Value]| BTreeSet::from_iter(list.iter().map(Value::to_string));
            let (old_items, new_items) = (items(old), items(new));
            let only = |list: &[Value], other: &BTreeSet<String>| {
                let items = list.iter().filter(|it| !other.contains(&it.to_string()));
                Value::from_iter(items.cloned())
            };
            match old_items == new_items {
                true => json!([before, after]),
                false => json!([only(old, &new_items), only(new, &old_items)]),
            }
        }
        _ => json!([before, after]),
    }
}

fn mask(value: &mut Value, secrets: &[&[u8]]) {
    match value {
        Value::String(text) => {
            let holds = |secret: &&[u8]| memchr::memmem::find(text.as_bytes(), secret).is_some();
            if secrets.iter().any(holds) {
                text.clear();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| mask(item, secrets)),
        Value::Object(fields) => fields.values_mut().for_each(|field| mask(field, secrets)),
        _ => {}
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::config::Document;
    use crate::source::revision::Revision;

    pub fn loaded(documents: &[&str]) -> Loaded {
        let header = "{apiVersion: nodeboot/v1, kind: NodeConfig}";
        let document = |text: &&str| Document {
            name: String::new(),
            bytes: text.as_bytes().into(),
        };
        let documents = Vec::from_iter([header].iter().chain(documents).map(document));
        Loaded {
            revisions: documents.iter().map(|it| Revision::of(&it.bytes)).collect(),
            ..Loaded::parse(documents).unwrap()
        }
    }

    fn change(before: &[&str], after: &[&str]) -> Change {
        let current = loaded(before);
        Change::between(&current, &current.documents(), &loaded(after))
    }

    const OLD: &str = "node: {labels: {a: old}}";
    const BAD: &str = "node: {labels: {a: bad}}";

    #[test]
    fn an_overlay_or_an_earlier_start_makes_no_other_change() {
        let plain = change(&[OLD], &[BAD]);
        let overlay = "node: {name: w1, labels: {b: mine}}";
        assert!(plain.is_same(&change(&[OLD, overlay], &[BAD, overlay])));
        assert!(plain.is_same(&change(&["node: {pool: older}"], &[BAD])));
        let own_file = |value| format!("node: {{name: w1, labels: {{a: {value}}}}}");
        assert!(plain.is_same(&change(&[&own_file("old")], &[&own_file("bad")])));
    }

    #[test]
    fn a_fix_is_another_change_whichever_document_has_it() {
        let (other, fix) = ("node: {pool: p}", "node: {pool: p, labels: {a: good}}");
        let bad = change(&[OLD, other], &[BAD, other]);
        assert!(!bad.is_same(&change(&[OLD, other], &[fix, other])));
        assert!(!bad.is_same(&change(&[OLD, other], &[BAD, fix])));
    }

    #[test]
    fn a_new_secret_cannot_be_guessed_from_the_id_and_each_rotation_has_its_own() {
        let file = |text| format!("files: [{{path: /a, sensitive: true, content: {text}}}]");
        let [plum, pear, fig] = ["plum", "pear", "fig"].map(file);
        assert_eq!(change(&[], &[&plum]).id, change(&[], &[&pear]).id);
        assert_ne!(change(&[&plum], &[&pear]).id, change(&[&pear], &[&fig]).id);
    }
}
