//! Small private files that one run leaves for the next. Writers hold the run's lock.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::{Root, saved};

pub fn read<T: DeserializeOwned>(root: &Root, path: &str) -> Result<Option<T>> {
    saved::read(&root.follow(path)?)
}

/// For a file that can be made again.
pub fn read_or_none<T: DeserializeOwned>(root: &Root, path: &str) -> Option<T> {
    saved::read_or_none(&root.follow(path).ok()?)
}

/// `content` is a struct. A file that already says the same is left alone.
pub fn write(root: &Root, path: &str, content: &impl Serialize) -> Result<()> {
    match read(root, path).ok().flatten() == Some(serde_json::json!(content)) {
        true => Ok(()),
        false => saved::write(&root.follow(path)?, content),
    }
}
