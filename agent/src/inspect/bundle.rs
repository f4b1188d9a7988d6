//! A redacted archive for a bug report.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::status::Status;
use super::{Inspection, doctor, redact};
use crate::host::Root;
use crate::host::command::{self, command};
use crate::model::delivery::BOOTSTRAP_UNIT;
use crate::net::Deadline;
use crate::node::generations;
use crate::stored::files::LAST_RUN;

const DIR: &str = "nodeboot-bundle";
const JOURNAL_TIMEOUT: Duration = Duration::from_secs(20);
const LOG_LINES: usize = 2000;
/// Only files of known meaning. An operator's own may hold anything.
const FILES: [&str; 11] = [
    "/etc/os-release",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/containerd/config.toml",
    "/etc/etcd/etcd.conf",
    "/etc/systemd/system/etcd.service.d/00-nodeboot.conf",
    "/var/lib/kubelet/config.yaml",
    "/etc/systemd/system/kubelet.service.d/00-nodeboot.conf",
    "/proc/cmdline",
    "/proc/meminfo",
    "/proc/self/mounts",
];
const UNITS: [&str; 5] = [
    BOOTSTRAP_UNIT,
    "nodeboot.service",
    "containerd.service",
    "kubelet.service",
    "etcd.service",
];

/// The archive, and the names in it.
pub async fn create(node: &Inspection) -> Result<(Vec<u8>, Vec<String>)> {
    let root = &node.machine.root;
    // The configs first: they tell what to hide in the rest.
    let kept = node.history.generations.iter().filter_map(|it| {
        let loaded = generations::config_of(root, it).ok()?;
        Some((format!("generation-{}", it.number), loaded))
    });
    let current = node.loaded.clone().map(|it| ("in-force".into(), it));
    let mut documents = Vec::new();
    for (name, loaded) in kept.chain(current) {
        let inline = loaded.inline_secrets().map(str::as_bytes);
        let referenced = loaded.secrets.0.values().map(Vec::as_slice);
        inline.chain(referenced).for_each(redact::conceal);
        let mut config = json!(loaded.config);
        redact::config(&mut config);
        documents.push((format!("configs/{name}.json"), config));
    }
    documents.push(("status.json".into(), json!(Status::of(node).await)));
    let findings = doctor::diagnose(node).await;
    documents.push(("doctor.json".into(), json!(findings)));
    let about = json!({"nodeboot": env!("CARGO_PKG_VERSION"), "running": root.is_live()});
    documents.push(("about.json".into(), about));
    let stored = |path| serde_json::from_slice::<Value>(&root.read(path).ok()??).ok();
    documents.extend(stored(LAST_RUN.path).map(|run| ("last-run.json".into(), run)));

    let mut entries = Vec::new();
    for (name, mut document) in documents {
        redact::strings(&mut document);
        entries.push((name, format!("{document:#}\n")));
    }
    for path in FILES {
        let text = root.text(path).ok().filter(|text| !text.is_empty());
        entries.extend(text.map(|text| (format!("files{path}"), redact::text(&text))));
    }
    for unit in UNITS {
        let log = journal(root, unit).await;
        entries.extend(log.map(|log| (format!("journal/{unit}.log"), redact::text(&log))));
    }
    let archive = archive(&entries)?;
    Ok((archive, entries.into_iter().map(|(name, _)| name).collect()))
}

async fn journal(root: &Root, unit: &str) -> Option<String> {
    let mut read = command("journalctl");
    read.args(["--quiet", "--output=short-iso-precise", "--unit", unit])
        .arg(format!("--lines={LOG_LINES}"));
    if !root.is_live() {
        let dir = root.follow("/var/log/journal").ok();
        read.arg("--directory").arg(dir.filter(|dir| dir.is_dir())?);
    }
    let log = command::run(&mut read, Deadline::after(JOURNAL_TIMEOUT)).await;
    Some(log.unwrap_or_else(|cause| format!("{cause:#}"))).filter(|log| !log.is_empty())
}

fn archive(entries: &[(String, String)]) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, text) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        archive.append_data(&mut header, format!("{DIR}/{name}"), text.as_bytes())?;
    }
    Ok(archive.into_inner()?.finish()?)
}
