//! Where each value of a merged config was written, for looking up by path.

use super::tree::{Node, Origin, Value};
use crate::config::problems::Step;

#[derive(Clone, Default)]
pub(super) struct Places {
    origin: Origin,
    below: Below,
}

#[derive(Clone, Default)]
enum Below {
    #[default]
    Null,
    Scalar,
    List(Vec<Places>),
    /// Sorted by key.
    Map(Vec<(String, Places)>),
}

impl From<Node> for Places {
    fn from(Node { value, origin }: Node) -> Self {
        let below = match value {
            Value::Null => Below::Null,
            Value::Scalar(..) => Below::Scalar,
            Value::List(items) => Below::List(items.into_iter().map(Self::from).collect()),
            Value::Map(mut entries) => {
                entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
                let entries = entries.into_iter().map(|(key, node)| (key, node.into()));
                Below::Map(entries.collect())
            }
        };
        Self { origin, below }
    }
}

impl Places {
    fn get(&self, key: &str) -> Option<&Self> {
        let Below::Map(entries) = &self.below else {
            return None;
        };
        let index = entries.binary_search_by(|(name, _)| name.as_str().cmp(key));
        Some(&entries[index.ok()?].1)
    }

    fn at(&self, step: &Step) -> Option<&Self> {
        match (step, &self.below) {
            (Step::Key(key), _) => self.get(key),
            (Step::Index(index), Below::List(items)) => items.get(*index),
            _ => None,
        }
    }

    /// How many steps of `path` lead to a value.
    pub fn depth_of(&self, path: &[Step]) -> usize {
        let next = path
            .split_first()
            .and_then(|(step, rest)| Some((self.at(step)?, rest)));
        next.map_or(0, |(place, rest)| 1 + place.depth_of(rest))
    }

    /// The origin of the deepest value along `path`, and the path as its author would count it.
    pub fn locate(&self, path: &[Step]) -> (Origin, String) {
        let (mut place, mut origin, mut shown) = (Some(self), self.origin, String::new());
        for step in path {
            place = place.and_then(|place| place.at(step));
            origin = place.map_or(origin, |place| place.origin);
            shown = match (step, place) {
                (Step::Index(_), Some(item)) => Step::Index(item.origin.position).after(&shown),
                _ => step.after(&shown),
            };
        }
        (origin, shown)
    }

    /// Removes from `decoded`, which came of this value, the keys that were given no value here.
    pub fn keep_written(&self, decoded: &mut serde_json::Value) {
        match (&self.below, decoded) {
            (Below::Map(_), serde_json::Value::Object(fields)) => fields.retain(|key, field| {
                let written = self.get(key).filter(|it| !matches!(it.below, Below::Null));
                written.inspect(|it| it.keep_written(field)).is_some()
            }),
            (Below::List(places), serde_json::Value::Array(items)) => {
                (places.iter().zip(items)).for_each(|(place, item)| place.keep_written(item))
            }
            _ => {}
        }
    }
}
