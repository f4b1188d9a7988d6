//! What an auditor sees of a running node: its files' modes and owners, and its programs' flags.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::guest::Guest;

/// The permission bits and the `user:group` of each file. A file that is missing passes nothing.
pub struct Files(Vec<(u32, String)>);

impl Files {
    /// Those that `find` lists with these arguments.
    pub fn find(guest: &Guest, arguments: &str) -> Result<Self> {
        let listed = guest.try_run(&format!(r"find {arguments} -printf '%m %u:%g\n'"))?;
        let files = listed.stdout.lines().map(|line| {
            let (mode, owner) = line.split_once(' ').context("no owner")?;
            Ok((u32::from_str_radix(mode, 8)?, owner.into()))
        });
        Ok(Self(files.collect::<Result<_>>()?))
    }

    /// The first of `paths` that exists.
    pub fn first(guest: &Guest, paths: &[&str]) -> Result<Self> {
        for path in paths {
            let found = Self::find(guest, &format!("{path} -maxdepth 0"))?;
            if !found.0.is_empty() {
                return Ok(found);
            }
        }
        Ok(Self(Vec::new()))
    }

    pub fn is_missing(&self) -> bool {
        self.0.is_empty()
    }

    pub fn allow_at_most(&self, bits: u32) -> bool {
        !self.is_missing() && self.0.iter().all(|(mode, _)| mode & !bits == 0)
    }

    pub fn belong_to(&self, account: &str) -> bool {
        let wanted = format!("{account}:{account}");
        !self.is_missing() && self.0.iter().all(|(_, owner)| *owner == wanted)
    }
}

/// A program's command line.
pub struct Flags(Vec<String>);

impl Flags {
    /// Fails unless the program runs, or every check for an absent flag would pass.
    pub fn of(guest: &Guest, program: &str) -> Result<Self> {
        let line = guest.run(&format!("ps -ww -C {program} -o args="))?;
        Ok(Self(line.split_whitespace().map(String::from).collect()))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find_map(|word| {
            let flag = word.strip_prefix("--")?;
            let (found, value) = flag.split_once('=').unwrap_or((flag, "true"));
            (found == name).then_some(value)
        })
    }

    pub fn has(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.get(name).is_some())
    }

    pub fn is(&self, name: &str, value: &str) -> bool {
        self.get(name) == Some(value)
    }

    pub fn is_unset_or(&self, name: &str, value: &str) -> bool {
        self.get(name).is_none_or(|found| found == value)
    }

    pub fn lists(&self, name: &str, item: &str) -> bool {
        self.get(name).is_some_and(|list| list.contains(item))
    }

    pub fn is_at_least(&self, name: &str, least: u32) -> bool {
        self.get(name).and_then(|it| it.parse::<u32>().ok()) >= Some(least)
    }

    /// The flag's value, or else that at `pointer` in the program's config file.
    pub fn or_setting(&self, name: &str, file: &Value, pointer: &str) -> Option<String> {
        let setting = file.pointer(pointer).map(|value| match value {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        });
        self.get(name).map(String::from).or(setting)
    }
}
