//! The distribution's package database and package manager, whichever it has.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::apt::Apt;
use super::dnf::Dnf;
use super::{Root, dpkg, facts, rpm};
use crate::config::assets::PackageName;
use crate::facts::Family;
use crate::net::Deadline;
use crate::types::Proxies;

fn uses_rpm(root: &Root) -> Result<bool> {
    Ok(facts::os(root)?.family() == Some(Family::RedHat))
}

/// Whether a version is the `pinned` one, which may be a pattern with `*` and `?`.
pub(super) fn is_pinned(version: &str, pinned: &str) -> bool {
    glob::Pattern::new(pinned).is_ok_and(|pinned| pinned.matches(version))
}

pub enum Database {
    Dpkg(dpkg::Database),
    Rpm(rpm::Database),
}

impl Database {
    pub async fn read(root: &Root, deadline: Deadline) -> Result<Self> {
        match uses_rpm(root)? {
            true => rpm::Database::read(root, deadline).await.map(Self::Rpm),
            false => dpkg::Database::read(root).map(Self::Dpkg),
        }
    }

    pub fn version(&self, name: &str) -> Option<&str> {
        match self {
            Self::Dpkg(database) => database.version(name),
            Self::Rpm(database) => database.version(name),
        }
    }

    /// Whether `name` is installed: at `version`, or without one also as a virtual package.
    pub fn has(&self, name: &str, version: Option<&str>) -> bool {
        match self {
            Self::Dpkg(database) => database.has(name, version),
            Self::Rpm(database) => database.has(name, version),
        }
    }

    /// Whether an earlier install stopped halfway. rpm records a package only once it is whole.
    pub fn is_interrupted(&self) -> bool {
        matches!(self, Self::Dpkg(database) if database.interrupted)
    }
}

pub enum Target {
    Named(PackageName),
    File(PathBuf),
}

/// The running machine's package manager.
pub enum Manager<'a> {
    Apt(Apt<'a>),
    Dnf(Dnf<'a>),
}

impl<'a> Manager<'a> {
    pub fn new(proxies: &'a Proxies, deadline: Deadline) -> Result<Self> {
        Ok(match uses_rpm(&Root::live())? {
            true => Self::Dnf(Dnf { proxies, deadline }),
            false => Self::Apt(Apt { proxies, deadline }),
        })
    }

    pub fn file_ending(&self) -> &'static str {
        match self {
            Self::Apt(_) => "deb",
            Self::Dnf(_) => "rpm",
        }
    }

    pub async fn install(&self, targets: &[Target]) -> Result<()> {
        let words = |before_version: &str| -> Vec<OsString> {
            let word = |target: &Target| match target {
                Target::Named(name) => name.replacen('=', before_version, 1).into(),
                Target::File(path) => path.into(),
            };
            targets.iter().map(word).collect()
        };
        match self {
            Self::Apt(apt) => apt.install(&words("=")).await,
            Self::Dnf(dnf) => dnf.install(&words("-")).await,
        }
    }

    pub async fn finish_interrupted(&self) -> Result<()> {
        match self {
            Self::Apt(apt) => apt.finish_interrupted().await,
            Self::Dnf(_) => Ok(()),
        }
    }

    /// The name and version in a package file.
    pub async fn identify(&self, file: &Path) -> Result<(String, String)> {
        match self {
            Self::Apt(apt) => apt.identify(file).await,
            Self::Dnf(dnf) => rpm::identify(file, dnf.deadline).await,
        }
    }
}
