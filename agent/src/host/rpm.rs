//! rpm's database, through rpm, since its format differs between releases.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

use super::Root;
use super::command::{self, command};
use super::packages::is_pinned;
use crate::net::Deadline;

/// One line for each package.
const FORMAT: &str = "%{NAME} %{EPOCHNUM}:%{VERSION}-%{RELEASE}[ %{PROVIDENAME}]\n";

/// rpm waits for as long as another program holds its database.
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);

const NEED_REBOOT: [&str; 5] = [
    "kernel",
    "glibc",
    "systemd",
    "linux-firmware",
    "microcode_ctl",
];

#[derive(Default)]
pub struct Database {
    /// `EPOCH:VERSION-RELEASE`. A kernel may be there in several.
    versions: HashMap<String, Vec<String>>,
    provided: HashSet<String>,
}

impl Database {
    /// Under `--root` the database counts as empty, since the machine that runs nodeboot may lack rpm.
    pub async fn read(root: &Root, deadline: Deadline) -> Result<Self> {
        if !root.is_live() {
            return Ok(Self::default());
        }
        let mut rpm = command("rpm");
        rpm.args(["--query", "--all", "--nodigest", "--nosignature"]);
        rpm.args(["--queryformat", FORMAT]);
        Ok(Self::parse(&command::run(&mut rpm, deadline).await?))
    }

    pub fn parse(listing: &str) -> Self {
        let mut database = Self::default();
        for mut words in listing.lines().map(|it| it.split(' ').map(String::from)) {
            if let Some((name, version)) = words.next().zip(words.next()) {
                database.versions.entry(name).or_default().push(version);
                database.provided.extend(words);
            }
        }
        database
    }

    pub fn version(&self, name: &str) -> Option<&str> {
        Some(self.versions.get(name)?.last()?)
    }

    /// As for dnf, a version may leave out the epoch and the release.
    pub fn has(&self, name: &str, version: Option<&str>) -> bool {
        let Some(wanted) = version else {
            return self.versions.contains_key(name) || self.provided.contains(name);
        };
        let mut installed = self.versions.get(name).into_iter().flatten();
        installed.any(|full| {
            let short = full.split_once(':').map_or("", |(_, rest)| rest);
            let is_wanted = |it: &str| {
                let without_release = it.rsplit_once('-').map_or(it, |(version, _)| version);
                is_pinned(it, wanted) || is_pinned(without_release, wanted)
            };
            is_wanted(full) || is_wanted(short)
        })
    }
}

/// The install times of the packages that need a reboot. It is empty if rpm gives no answer.
pub async fn core_installations() -> Vec<SystemTime> {
    let mut rpm = command("rpm");
    rpm.args(["--query", "--nodigest", "--nosignature", "--whatprovides"]);
    rpm.args(["--queryformat", "%{INSTALLTIME}\n"])
        .args(NEED_REBOOT);
    // rpm fails if one of them is not installed, but still lists the others.
    let output = command::output(&mut rpm, Deadline::after(QUERY_TIMEOUT)).await;
    let listing = output.map(|output| output.stdout);
    let time = |line: &str| UNIX_EPOCH.checked_add(Duration::from_secs(line.parse().ok()?));
    (String::from_utf8_lossy(&listing.unwrap_or_default()).lines())
        .filter_map(time)
        .collect()
}

/// The name and version in an `.rpm` file.
pub async fn identify(file: &Path, deadline: Deadline) -> Result<(String, String)> {
    let mut rpm = command("rpm");
    rpm.args(["--query", "--nosignature", "--nomanifest"]);
    rpm.args(["--queryformat", FORMAT, "--package"]).arg(file);
    let line = command::run(&mut rpm, deadline).await?;
    let mut words = line.split_whitespace().map(String::from);
    (words.next().zip(words.next())).context("the file has no name or version")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_matches_with_or_without_its_epoch_and_release() {
        let database = Database::parse("a 2:1.10-3.el9 a virtual\n");
        for version in [
            "1.10",
            "1.10-3.el9",
            "2:1.10",
            "2:1.10-3.el9",
            "1.*",
            "2:1.1?",
            "1.10-3*",
        ] {
            assert!(database.has("a", Some(version)), "{version}");
        }
        for version in ["1.1", "1.10-3", "1:1.10", "1.1.*", "3.*"] {
            assert!(!database.has("a", Some(version)), "{version}");
        }
        assert!(database.has("virtual", None) && !database.has("b", None));
    }
}
