//! The small JSON files in which the daemon keeps its facts.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Root, STATE_FOLDER, fs};
use crate::config::values::Mode;
use crate::facts::roster::SavedRoster;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// A file of the daemon's. They have a folder of their own, where no run sweeps up after others.
pub fn path(root: &Root, name: &str) -> Result<PathBuf> {
    root.follow(format!("{STATE_FOLDER}/daemon/{name}"))
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let parse = |bytes: Vec<u8>| {
        let Envelope { format, content } =
            serde_json::from_slice::<Envelope<serde_json::Value>>(&bytes)?;
        ensure!(
            format == FORMAT,
            "a later nodeboot wrote it, in format {format}"
        );
        Ok(serde_json::from_value(content)?)
    };
    fs::read(path)?
        .map(parse)
        .transpose()
        .with_context(|| format!("cannot read {}", path.display()))
}

pub fn text(content: &impl Serialize) -> Result<String> {
    let format = FORMAT;
    Ok(serde_json::to_string_pretty(&Envelope { format, content })? + "\n")
}

pub fn write(path: &Path, content: &impl Serialize) -> Result<()> {
    let text = text(content)?;
    fs::create_folder(fs::parent(path), Mode::PRIVATE_FOLDER)?;
    fs::write(path, text.as_bytes(), Mode::PRIVATE)
}

/// A time as the saved files write it.
pub fn time(time: SystemTime) -> String {
    // The formatter knows only the years from 1970 to 9999.
    let last = UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_seconds(time.clamp(UNIX_EPOCH, last)).to_string()
}

pub fn now() -> String {
    time(SystemTime::now())
}

/// The roster is only a cache, so a damaged one counts as none.
pub fn roster(root: &Root) -> Result<SavedRoster> {
    let saved = read(&path(root, "roster.json")?).inspect_err(|error| log::warn!("{error:#}"));
    Ok(saved.ok().flatten().unwrap_or_default())
}

pub fn save_roster(root: &Root, roster: &SavedRoster) -> Result<()> {
    write(&path(root, "roster.json")?, roster)
}
