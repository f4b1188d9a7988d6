//! Laying one document over another: later wins, maps merge, named list items merge by name.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::tree::{Flaw, Node, Value};
use crate::config::problems::Step;
use crate::config::values::{AbsolutePath, quoted};

const MERGE_KEY: &str = "<<";

pub(super) fn add_document(merged: &mut Node, mut document: Node, flaws: &mut Vec<Flaw>) {
    match document.value {
        Value::Null => {}
        Value::Map(_) => {
            tidy(&mut document, "", flaws);
            overlay(merged, document, 0);
        }
        _ => flaws.push(Flaw {
            origin: document.origin,
            path: String::new(),
            message: "expected a map of `key: value` lines at the top of the file".into(),
        }),
    }
}

/// Expands merge keys, reports duplicates, and gives every value a line.
fn tidy(node: &mut Node, path: &str, flaws: &mut Vec<Flaw>) {
    let line = node.origin.line;
    let visit = |child: &mut Node, step: Step, flaws: &mut Vec<Flaw>| {
        if child.origin.line == 0 {
            child.origin.line = line;
        }
        if matches!(child.value, Value::List(_) | Value::Map(_)) {
            tidy(child, &step.after(path), flaws);
        }
    };
    match &mut node.value {
        Value::Map(entries) => {
            for (key, child) in entries.iter_mut() {
                visit(child, key.as_str().into(), flaws);
            }
            drop_duplicate_keys(entries, path, flaws);
            expand_merge_key(entries, path, flaws);
        }
        Value::List(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                visit(item, index.into(), flaws);
            }
            if has_unique_names(path) {
                report_duplicate_items(items, path, flaws);
            }
        }
        _ => {}
    }
}

/// In the maps that a merge key lists, and in settings that pass through, a name may repeat.
fn has_unique_names(list: &str) -> bool {
    let is_section = !list.contains(['.', '[']) && list != MERGE_KEY;
    is_section
        || [
            "containerd.registries",
            "runtimes.handlers",
            "kubelet.credentialProviders",
        ]
        .contains(&list)
        || list.starts_with("units[") && list.ends_with(".dropins")
}

fn drop_duplicate_keys(entries: &mut Vec<(String, Node)>, path: &str, flaws: &mut Vec<Flaw>) {
    let mut first_lines = HashMap::new();
    entries.retain(|(key, node)| match first_lines.entry(key.clone()) {
        Entry::Vacant(slot) => {
            slot.insert(node.origin.line);
            true
        }
        Entry::Occupied(first) => {
            flaws.push(Flaw {
                origin: node.origin,
                path: Step::from(key.as_str()).after(path),
                message: format!("duplicate key; it is already set on line {}", first.get()),
            });
            false
        }
    });
}

fn expand_merge_key(entries: &mut Vec<(String, Node)>, path: &str, flaws: &mut Vec<Flaw>) {
    let Some(index) = entries.iter().position(|(key, _)| key == MERGE_KEY) else {
        return;
    };
    let (_, merged) = entries.remove(index);
    let origin = merged.origin;
    let bases = match merged.value {
        Value::List(bases) => bases,
        _ => vec![merged],
    };
    let mut present: std::collections::HashSet<_> =
        entries.iter().map(|(key, _)| key.clone()).collect();
    for base in bases {
        match base.value {
            Value::Map(inherited) => {
                entries
                    .extend((inherited.into_iter()).filter(|(key, _)| present.insert(key.clone())));
            }
            _ => flaws.push(Flaw {
                origin,
                path: Step::from(MERGE_KEY).after(path),
                message: "a merge key takes a map or a list of maps".into(),
            }),
        }
    }
}

fn report_duplicate_items(items: &[Node], path: &str, flaws: &mut Vec<Flaw>) {
    let mut first_lines = HashMap::new();
    for (index, item) in items.iter().enumerate() {
        let Some(name) = name_of(item) else { continue };
        if let Some(line) = first_lines.insert(name.clone(), item.origin.line) {
            flaws.push(Flaw {
                origin: item.origin,
                path: Step::from(index).after(path),
                message: format!("duplicate: {} is already on line {line}", quoted(&name)),
            });
        }
    }
}

fn name_of(item: &Node) -> Option<String> {
    let name = item.get("name").or_else(|| item.get("path"))?.text()?;
    let path = name.parse::<AbsolutePath>();
    Some(path.map_or_else(|_| name.to_owned(), |path| path.to_string()))
}

fn overlay(base: &mut Node, later: Node, depth: usize) {
    match (&mut base.value, later.value) {
        // An empty section says nothing.
        (_, Value::Null) => {}
        (Value::Map(entries), Value::Map(later)) => {
            let places: HashMap<_, _> = (entries.iter().enumerate())
                .map(|(index, (key, _))| (key.clone(), index))
                .collect();
            for (key, node) in later {
                match places.get(&key) {
                    Some(index) => overlay(&mut entries[*index].1, node, depth + 1),
                    None => entries.push((key, node)),
                }
            }
        }
        (Value::List(items), Value::List(later))
            if depth == 1 || later.iter().any(|item| name_of(item).is_some()) =>
        {
            // In `packages` and `modules`, an item may be just its name, or `name=version`.
            let bare_name = |item: &Node| item.text()?.split('=').next().map(String::from);
            let identity = |item: &Node| name_of(item).or_else(|| bare_name(item));
            let places: HashMap<_, _> = (items.iter().enumerate())
                .filter_map(|(index, item)| Some((identity(item)?, index)))
                .collect();
            for item in later {
                match identity(&item).and_then(|name| places.get(&name)) {
                    Some(index) => overlay(&mut items[*index], item, depth + 1),
                    None => items.push(item),
                }
            }
        }
        (_, value) => {
            let origin = later.origin;
            *base = Node { value, origin };
        }
    }
}
