//! A service that runs, as its process and its unit's files show it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;

use super::fs::At;
use super::systemd::Systemd;
use super::{Root, enablement};
use crate::model::unit_file;
use crate::types::{text, text_lossy};

/// These come before the others, and have only drop-ins.
const CONTROL_DIRS: [&str; 2] = ["/etc/systemd/system.control", "/run/systemd/system.control"];

pub struct UnitText {
    pub path: String,
    pub text: String,
}

impl UnitText {
    pub fn read(root: &Root, path: String) -> Result<Self> {
        let text = root.text(&path)?;
        Ok(Self { path, text })
    }
}

pub struct RunningService {
    pub name: String,
    pub unit: UnitText,
    pub dropins: Vec<UnitText>,
    pub kill_mode: String,
    /// `None` if the file has been replaced or deleted since.
    pub program: Option<PathBuf>,
    pub arguments: Vec<String>,
    /// The directories of its `PATH`.
    pub search_path: Vec<PathBuf>,
    pub needs_reload: bool,
    /// The running services that systemd stops and restarts together with it.
    pub dependents: Vec<String>,
    pub started: SystemTime,
}

impl RunningService {
    /// `None` unless it runs.
    pub async fn find(systemd: &Systemd, name: &str) -> Result<Option<Self>> {
        let Some(service) = systemd.service(name).await? else {
            return Ok(None);
        };
        let (root, process) = (
            Root::live(),
            Path::new("/proc").join(service.pid.to_string()),
        );
        let words = |file: &str| -> Result<Vec<Vec<u8>>> {
            let path = process.join(file);
            let bytes = std::fs::read(&path).at("read", &path)?;
            let words = bytes
                .strip_suffix(&[0])
                .unwrap_or(&bytes)
                .split(|it| *it == 0);
            Ok(words.map(Vec::from).collect())
        };
        let argument = |word: &Vec<u8>| anyhow::Ok(text(word)?.into_owned());
        let environment = words("environ")?;
        let path = environment.iter().find_map(|it| it.strip_prefix(b"PATH="));
        let link = process.join("exe");
        let program = link.read_link().at("read", &link)?;
        let dropins = service.dropins.into_iter();
        let mut dependents = Vec::new();
        for other in service
            .dependents
            .into_iter()
            .filter(|it| it.ends_with(".service"))
        {
            dependents.extend(systemd.service(&other).await?.map(|_| other));
        }
        Ok(Some(Self {
            name: name.into(),
            unit: UnitText::read(&root, service.file)?,
            dropins: dropins
                .map(|it| UnitText::read(&root, it))
                .collect::<Result<_>>()?,
            kill_mode: service.kill_mode,
            // The kernel adds " (deleted)" to the name.
            program: program.exists().then_some(program),
            arguments: words("cmdline")?
                .iter()
                .skip(1)
                .map(argument)
                .collect::<Result<_>>()?,
            search_path: std::env::split_paths(&*text_lossy(path.unwrap_or_default())).collect(),
            needs_reload: service.needs_reload,
            dependents,
            started: service.started,
        }))
    }

    pub fn files(&self) -> impl Iterator<Item = &UnitText> {
        [&self.unit].into_iter().chain(&self.dropins)
    }

    fn texts(&self) -> Vec<String> {
        self.files().map(|file| file.text.clone()).collect()
    }

    /// The file that `ExecStart` names.
    pub fn command(&self) -> Option<PathBuf> {
        unit_file::program(&self.texts())?
            .as_ref()
            .canonicalize()
            .ok()
    }

    pub fn environment_files(&self) -> Vec<String> {
        unit_file::environment_files(&self.texts())
    }

    /// Those of its unit's files, its environment files and `configs` that it has not read yet.
    pub fn edited_since_start(&self, configs: Vec<String>) -> Vec<String> {
        let files = self.files().map(|file| file.path.clone());
        let mut paths = Vec::from_iter(files.chain(self.environment_files()).chain(configs));
        paths.sort();
        paths.dedup();
        // A time in the future comes from a wrong clock, and no restart would get past it.
        let since_start = self.started..SystemTime::now();
        let modified = |path: &String| Path::new(path).metadata()?.modified();
        paths.retain(|path| modified(path).is_ok_and(|at| since_start.contains(&at)));
        paths
    }
}

/// The paths of the drop-ins that systemd reads for `unit`, by their names.
pub fn dropins(root: &Root, unit: &str) -> BTreeMap<String, String> {
    let mut dropins = BTreeMap::new();
    for dir in CONTROL_DIRS.into_iter().chain(enablement::UNIT_DIRS) {
        let dir = format!("{dir}/{unit}.d");
        let names = root.list(&dir).unwrap_or_default().into_iter();
        for name in names.filter(|name| name.ends_with(".conf")) {
            let path = format!("{dir}/{name}");
            dropins.entry(name).or_insert(path);
        }
    }
    dropins
}
