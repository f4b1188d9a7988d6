//! The running kernel: modules, sysctls and swap.

use std::ffi::CString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};

use super::Root;
use super::command::{self, command};
use super::fs::{self, At};
use crate::config::kernel::SysctlKey;
use crate::source::Deadline;

/// In order of precedence, for files of one name.
const SYSCTL_FOLDERS: [&str; 4] = [
    "/etc/sysctl.d",
    "/run/sysctl.d",
    "/usr/local/lib/sysctl.d",
    "/usr/lib/sysctl.d",
];

pub fn release() -> String {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease");
    release.unwrap_or_default().trim().to_owned()
}

/// Tells one boot from the next. A container shares its host's boot ID, so PID 1's start counts too.
pub fn boot_id() -> String {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{}/{}", id.trim(), start_of_init())
}

/// How long PID 1 has run.
pub fn boot_age() -> std::time::Duration {
    const MILLIS_PER_TICK: u64 = 10;
    let start = std::time::Duration::from_millis(start_of_init() * MILLIS_PER_TICK);
    uptime().saturating_sub(start)
}

/// In clock ticks since the kernel started.
fn start_of_init() -> u64 {
    let stat = std::fs::read_to_string("/proc/1/stat").unwrap_or_default();
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let started = after_name.split_whitespace().nth(19);
    started.and_then(|it| it.parse().ok()).unwrap_or_default()
}

/// The time since the kernel started, by the clock that systemd uses.
pub fn uptime() -> std::time::Duration {
    let now = nix::time::ClockId::CLOCK_MONOTONIC.now();
    now.map(Into::into).unwrap_or_default()
}

/// Whether a module is loaded or built in.
pub fn has_module(name: &str) -> bool {
    let name = name.replace('-', "_");
    let is_built_in = || {
        let list = std::fs::read_to_string(format!("/lib/modules/{}/modules.builtin", release()));
        let file = format!("/{name}.ko");
        (list.unwrap_or_default().lines()).any(|path| path.replace('-', "_").ends_with(&file))
    };
    Path::new("/sys/module").join(&name).exists() || is_built_in()
}

pub async fn load_module(name: &str, deadline: Deadline) -> Result<()> {
    let loaded = command::run(command("modprobe").args(["--", name]), deadline).await;
    loaded.map(drop).with_context(|| {
        let release = release();
        format!("cannot load the module {name}; are kernel {release}'s modules installed?")
    })
}

fn sysctl_path(key: &SysctlKey) -> PathBuf {
    Path::new("/proc/sys").join(key.path())
}

/// A parameter's value, or `None` if the kernel has no such key.
pub fn sysctl(key: &SysctlKey) -> Result<Option<String>> {
    let value = fs::read(&sysctl_path(key))?;
    Ok(value.map(|value| single_spaced(&String::from_utf8_lossy(&value))))
}

pub fn can_set_sysctl(key: &SysctlKey) -> bool {
    access(&sysctl_path(key), AccessFlags::W_OK).is_ok()
}

pub fn set_sysctl(key: &SysctlKey, value: &str) -> Result<()> {
    let path = sysctl_path(key);
    std::fs::write(&path, format!("{value}\n")).at("write", &path)
}

/// Whether two values mean the same: the kernel prints tabs and decimal, whatever it was given.
pub fn same_value(a: &str, b: &str) -> bool {
    let meaning = |word: &str| match word.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).map_or(word.to_owned(), |n| n.to_string()),
        None => word.to_owned(),
    };
    (a.split_whitespace().map(meaning)).eq(b.split_whitespace().map(meaning))
}

fn single_spaced(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// A line of a sysctl.d file.
pub struct BootSetting {
    pub file: String,
    pub value: String,
}

/// The setting that wins at boot, by dotted key.
pub fn boot_sysctls(root: &Root) -> Result<std::collections::HashMap<SysctlKey, BootSetting>> {
    let mut files = std::collections::BTreeMap::new();
    for folder in SYSCTL_FOLDERS.iter().rev() {
        let names = root.list(folder)?.into_iter();
        let names = names.filter(|name| name.ends_with(".conf"));
        files.extend(names.map(|name| (name.clone(), format!("{folder}/{name}"))));
    }
    let mut settings = std::collections::HashMap::new();
    for file in files.into_values() {
        for line in root.text(&file).unwrap_or_default().lines() {
            if let Some((key, value)) = line.split_once('=')
                && let Ok(key) = key.trim().trim_start_matches('-').parse::<SysctlKey>()
            {
                let (file, value) = (file.clone(), single_spaced(value));
                settings.insert(key.dotted(), BootSetting { file, value });
            }
        }
    }
    Ok(settings)
}

/// The files and devices that are in use as swap.
pub fn swaps() -> Result<Vec<String>> {
    let table = Root::live().text("/proc/swaps")?;
    let names = table
        .lines()
        .skip(1)
        .filter_map(|row| row.split_whitespace().next());
    Ok(names.map(|name| name.replace("\\040", " ")).collect())
}

pub fn swap_off(path: &str) -> Result<()> {
    let name = CString::new(path)?;
    // SAFETY: `name` is a valid C string that outlives the call.
    let outcome = nix::errno::Errno::result(unsafe { nix::libc::swapoff(name.as_ptr()) });
    (outcome.map(drop).map_err(Into::into)).at("turn off the swap on", Path::new(path))
}
