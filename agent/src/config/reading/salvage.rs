//! Finding every problem with serde, which stops at the first: leave the bad value out and retry.

use serde::de::DeserializeOwned;

use super::decode::Decoder;
use super::tree::{Flaw, Node, Value};
use crate::config::problems::Step;

/// Each problem costs another pass over its section, so their number in one is bounded.
const MOST_PER_SECTION: usize = 1000;

/// Decodes what is sound in `tree`, removing the rest and reporting it in `flaws`.
pub(super) fn decode<T: DeserializeOwned>(tree: &mut Node, flaws: &mut Vec<Flaw>) -> Option<T> {
    if let Ok(value) = T::deserialize(Decoder(tree)) {
        return Some(value);
    }
    let Value::Map(sections) = std::mem::take(&mut tree.value) else {
        return None;
    };
    // Sections and list items are retried one by one, so that the time stays linear.
    let mut sound = Vec::new();
    for (key, mut section) in sections {
        let Value::List(items) = &mut section.value else {
            sound.extend(alone::<T>(&key, section, flaws).map(|section| (key, section)));
            continue;
        };
        let items = std::mem::take(items);
        if alone::<T>(&key, section.clone(), flaws).is_none() {
            continue;
        }
        let origin = section.origin;
        let sound_items = items.into_iter().flat_map(|item| {
            let value = Value::List(vec![item]);
            match alone::<T>(&key, Node { value, origin }, flaws).map(|list| list.value) {
                Some(Value::List(kept)) => kept,
                _ => Vec::new(),
            }
        });
        section.value = Value::List(sound_items.collect());
        sound.push((key, section));
    }
    tree.value = Value::Map(sound);
    leave_out_until_sound(tree, flaws, Absence::Reported)
}

/// What is sound of one section.
fn alone<T: DeserializeOwned>(key: &str, section: Node, flaws: &mut Vec<Flaw>) -> Option<Node> {
    let mut tree = Node {
        origin: section.origin,
        value: Value::Map(vec![(key.to_owned(), section)]),
    };
    leave_out_until_sound::<T>(&mut tree, flaws, Absence::Expected);
    match tree.value {
        Value::Map(mut sections) => sections.pop().map(|(_, section)| section),
        _ => None,
    }
}

/// What it means when a required key at the top is missing.
#[derive(PartialEq)]
enum Absence {
    Expected,
    Reported,
}

fn leave_out_until_sound<T: DeserializeOwned>(
    tree: &mut Node,
    flaws: &mut Vec<Flaw>,
    top_level: Absence,
) -> Option<T> {
    let mut left_out = Vec::new();
    for _ in 0..MOST_PER_SECTION {
        let error = match T::deserialize(Decoder(tree)) {
            Ok(value) => return Some(value),
            Err(error) if error.path.is_empty() && top_level == Absence::Expected => return None,
            Err(error) => error,
        };
        let (origin, path) = tree.locate(&error.path);
        let missing = error.missing.map(|key| Step::from(key).after(&path));
        if !missing.is_some_and(|missing| left_out.contains(&missing)) {
            flaws.push(Flaw {
                origin,
                path: path.clone(),
                message: error.message,
            });
        }
        left_out.push(path);
        if !tree.remove(&error.path) {
            return None;
        }
    }
    tree.value = Value::Null;
    None
}
