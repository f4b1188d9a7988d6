//! The symlinks that make a unit start at boot. Working them out here, rather than asking systemd,
//! gives one behaviour for a running machine and for `--root`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{Root, fs};
use crate::config::values::{AbsolutePath, UnitName};

pub const ADMIN_FOLDER: &str = "/etc/systemd/system";
/// In systemd's order of precedence.
pub const UNIT_FOLDERS: [&str; 5] = [
    ADMIN_FOLDER,
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

/// Reads unit files, preferring the text that a run is about to write.
pub struct UnitFiles<'a> {
    pub root: &'a Root,
    pub planned: &'a dyn Fn(&AbsolutePath) -> Option<String>,
}

impl UnitFiles<'_> {
    /// The links that enable `unit`, with their targets, or `None` if it has no unit file.
    pub fn links(&self, unit: &UnitName) -> Result<Option<BTreeMap<AbsolutePath, AbsolutePath>>> {
        if self.find(unit)?.is_none() {
            return Ok(None);
        }
        let mut links = BTreeMap::new();
        let (mut ahead, mut seen) = (vec![unit.clone()], BTreeSet::new());
        while let Some(unit) = ahead.pop() {
            let Some((file, text)) = self.find(&unit)?.filter(|_| seen.insert(unit.clone())) else {
                continue;
            };
            let mut link = |name: String| links.insert(admin_path(&name), file.clone());
            for (key, suffix) in [
                ("WantedBy", "wants"),
                ("RequiredBy", "requires"),
                ("UpheldBy", "upholds"),
            ] {
                for target in install_values(&text, key) {
                    link(format!("{target}.{suffix}/{unit}"));
                }
            }
            for alias in install_values(&text, "Alias") {
                if alias != unit {
                    link(alias.to_string());
                }
            }
            ahead.extend(install_values(&text, "Also"));
        }
        Ok(Some(links))
    }

    /// The links that enable `unit` now, whoever made them.
    pub fn existing_links(&self, unit: &UnitName) -> Result<Vec<AbsolutePath>> {
        let mut found = Vec::new();
        for folder in self.root.list(ADMIN_FOLDER)? {
            if (folder.rsplit('.').next())
                .is_some_and(|s| ["wants", "requires", "upholds"].contains(&s))
                && let Ok(link) = format!("{ADMIN_FOLDER}/{folder}/{unit}").parse::<AbsolutePath>()
                && fs::inspect(&self.root.locate(&link)?)?.is_some()
            {
                found.push(link);
            }
        }
        Ok(found)
    }

    fn find(&self, unit: &UnitName) -> Result<Option<(AbsolutePath, String)>> {
        for name in [Some(unit.clone()), unit.template()].into_iter().flatten() {
            for folder in UNIT_FOLDERS {
                let path = AbsolutePath::known(format!("{folder}/{name}"));
                let text = match (self.planned)(&path) {
                    Some(text) => text,
                    None => self.root.text(&path)?,
                };
                if !text.is_empty() {
                    return Ok(Some((path, text)));
                }
            }
        }
        Ok(None)
    }
}

fn admin_path(name: &str) -> AbsolutePath {
    AbsolutePath::known(format!("{ADMIN_FOLDER}/{name}"))
}

/// The units that `key` lists in the `[Install]` section.
fn install_values(text: &str, key: &str) -> Vec<UnitName> {
    let mut values = Vec::new();
    let mut in_install = false;
    let joined = text.replace("\\\r\n", " ").replace("\\\n", " ");
    for line in joined.lines().map(str::trim) {
        if line.starts_with('[') {
            in_install = line == "[Install]";
        } else if let Some((name, list)) = line.split_once('=')
            && in_install
            && name.trim() == key
        {
            if list.is_empty() {
                values.clear();
            }
            values.extend(list.split_whitespace().filter_map(|word| word.parse().ok()));
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::values::Known;

    #[test]
    fn the_install_section_is_read_as_systemd_reads_it() {
        let text = "[Unit]\nWantedBy=no.target\n[Install]\nWantedBy=gone.target\nWantedBy=\n\
                    # WantedBy=comment.target\nWantedBy = a.target \\\n  b.target ../c.target\n";
        let expected = ["a.target", "b.target"].map(UnitName::known);
        assert_eq!(install_values(text, "WantedBy"), expected);
    }
}
