//! Users and groups from the tree's own files, since a static binary cannot use NSS.

use anyhow::{Context, Result};

use super::Root;

pub fn user(root: &Root, name: &str) -> Result<u32> {
    look_up(root, "/etc/passwd", name)
}

pub fn group(root: &Root, name: &str) -> Result<u32> {
    look_up(root, "/etc/group", name)
}

fn look_up(root: &Root, database: &str, name: &str) -> Result<u32> {
    if name == "root" {
        return Ok(0);
    }
    if let Ok(number) = name.parse() {
        return Ok(number);
    }
    let number_if_named = |line: &str| {
        let mut fields = line.split(':');
        (fields.next() == Some(name)).then(|| fields.nth(1)?.parse().ok())?
    };
    (root.text(database)?.lines().find_map(number_if_named))
        .with_context(|| format!("`{name}` is not in {database}; create it, or give its number"))
}
