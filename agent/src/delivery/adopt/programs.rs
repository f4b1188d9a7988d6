//! The programs of a running worker, and the copies of them that no package can replace.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::assets::{digest_of, lock};
use crate::config::Problems;
use crate::config::assets::Asset;
use crate::config::versions;
use crate::host::command::{self, command};
use crate::host::fs::{self, At};
use crate::host::running_service::RunningService;
use crate::net::Deadline;
use crate::stored::files::ADOPTED_PROGRAMS;
use crate::types::{Digest, Location, Mode, PerArch, Sha256, Source, Version};

pub const SHIM: &str = "containerd-shim-runc-v2";

/// One of the files that the worker ran before it was adopted.
#[derive(Clone, Serialize, Deserialize)]
pub struct Original {
    pub path: PathBuf,
    pub sha256: Sha256,
    /// Where nodeboot runs it from.
    pub installed: PathBuf,
}

/// The files that one asset supplies. The main one comes first.
#[derive(Serialize, Deserialize)]
pub struct Program {
    pub asset: String,
    pub files: Vec<Original>,
}

/// Such files, and the asset that is made of them.
pub struct Copied {
    pub asset: Asset,
    pub originals: Vec<Original>,
}

pub async fn find(
    kubelet: &Path,
    containerd: &Path,
    runtime: &RunningService,
    deadline: Deadline,
) -> Result<Vec<Copied>> {
    // As containerd looks for them.
    let on_path = |name: &'static str| {
        let dirs = runtime.search_path.iter().map(PathBuf::as_path);
        let mut paths = dirs.chain(containerd.parent()).map(|dir| dir.join(name));
        Some((name, paths.find_map(|path| path.canonicalize().ok())?))
    };
    let helpers = [SHIM, "ctr"].into_iter().filter_map(on_path);
    let of_containerd = [("containerd", containerd.into())].into_iter();
    let mut found = Vec::new();
    for (program, files) in [
        (
            versions::Program::Kubelet,
            vec![("kubelet", kubelet.into())],
        ),
        (
            versions::Program::Containerd,
            of_containerd.chain(helpers).collect(),
        ),
        (versions::Program::Runc, Vec::from_iter(on_path("runc"))),
    ] {
        if let Some((_, main)) = files.first() {
            let version = version_of(main, deadline).await?;
            if let Some(cause) = program.unsupported(&version) {
                Err(Problems::one(format!(
                    "{} is {version}, and {cause}",
                    main.display()
                )))?;
            }
            found.push(Copied::of(lock::placeholder((program, version)), files)?);
        }
    }
    let files = found.iter().flat_map(|it| &it.originals);
    for file in files.filter(|it| it.installed.ends_with(SHIM) || it.installed.ends_with("runc")) {
        check_search_path(&runtime.search_path, &file.installed)?;
    }
    Ok(found)
}

/// Refuses a `PATH` on which containerd would find the package's file before the copy.
fn check_search_path(dirs: &[PathBuf], copy: &Path) -> Result<(), Problems> {
    let name = copy.file_name().unwrap_or_default();
    let mut paths = dirs.iter().map(|dir| dir.join(name));
    match paths.find(|path| path == copy || path.exists()) {
        Some(other) if other != copy => Err(Problems::one(format!(
            "containerd's PATH would lead to {} in place of {}; put /usr/local/sbin and /usr/local/bin first",
            other.display(),
            copy.display()
        ))),
        _ => Ok(()),
    }
}

impl Copied {
    /// `asset` has the form that `lock` gives it, so that a published version takes its place.
    fn of(mut asset: Asset, files: Vec<(&str, PathBuf)>) -> Result<Self> {
        let mut originals = Vec::new();
        for (name, path) in files {
            let installed = match (&asset.install, &asset.extract) {
                (Some(file), _) => file.path.as_ref().to_owned(),
                (_, dir) => dir
                    .as_ref()
                    .context("no place")?
                    .to
                    .as_ref()
                    .join("bin")
                    .join(name),
            };
            let sha256 = sha256_of(&path)?;
            originals.push(Original {
                path,
                sha256,
                installed,
            });
        }
        let copy = Path::new(ADOPTED_PROGRAMS.path).join(&*asset.name);
        asset.urls = PerArch::Short(vec![Source(Location::Path(copy))]);
        let mut copied = Self { asset, originals };
        let mut hasher = Hasher(ring::digest::Context::new(&ring::digest::SHA256));
        copied.write_to(&mut hasher)?;
        let sha256 = Sha256(hasher.0.finish().as_ref().try_into()?);
        copied.asset.sha256 = Some(PerArch::Short(sha256));
        Ok(copied)
    }

    pub fn program(&self) -> Program {
        Program {
            asset: self.asset.name.to_string(),
            files: self.originals.clone(),
        }
    }

    /// Makes the file that the asset is installed from.
    pub fn save(&self) -> Result<()> {
        let dir = Path::new(ADOPTED_PROGRAMS.path);
        fs::create_dir(dir, Mode::PRIVATE_DIR)?;
        let (mut file, staged) = fs::temporary_file(dir)?;
        self.write_to(&mut file)?;
        fs::finalize([(&*staged, Mode::PRIVATE.into())].into_iter())?;
        fs::rename(&staged, &dir.join(&*self.asset.name))?;
        fs::flush_dir(dir)
    }

    /// The same bytes each time.
    fn write_to(&self, out: &mut dyn Write) -> Result<()> {
        let open = |it: &Original| File::open(&it.path).at("open", &it.path);
        let Some(extract) = &self.asset.extract else {
            let only = &self.originals[0];
            return (std::io::copy(&mut open(only)?, out).map(drop)).at("copy", &only.path);
        };
        let mut archive = tar::Builder::new(out);
        for original in &self.originals {
            let (file, mut header) = (open(original)?, tar::Header::new_gnu());
            header.set_size(file.metadata()?.len());
            header.set_mode(Mode::EXECUTABLE.bits());
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(0);
            let name = original.installed.strip_prefix(&extract.to)?;
            (archive.append_data(&mut header, name, file)).at("copy", &original.path)?;
        }
        Ok(archive.finish()?)
    }
}

struct Hasher(ring::digest::Context);

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn sha256_of(path: &Path) -> Result<Sha256> {
    let digest = digest_of(path, &Digest::Sha256(Sha256([0; 32])))?;
    Ok(Sha256(digest.bytes().try_into()?))
}

pub async fn version_of(program: &Path, deadline: Deadline) -> Result<Version> {
    let said = command::run(command(program).arg("--version"), deadline).await?;
    let unknown = || format!("`{} --version` names no version", program.display());
    Ok(version_in(&said).ok_or_else(|| Problems::one(unknown()))?)
}

/// Without what a distribution has added to it.
fn version_in(text: &str) -> Option<Version> {
    text.split_whitespace().find_map(|word| {
        let mut parts = (word.trim_start_matches('v')).split(|c: char| !c.is_numeric() && c != '.');
        parts.next()?.parse().ok()
    })
}

#[test]
fn the_version_is_found_however_a_package_spells_it() {
    for (said, version) in [
        ("Kubernetes v1.33.4-eks-1\n", "1.33.4"),
        (
            "containerd github.com/containerd/containerd 1.7.24~ds1 1.7.24~ds1-6+b4",
            "1.7.24",
        ),
        (
            "containerd github.com/containerd/containerd/v2 v2.1.4 75cb2b7",
            "2.1.4",
        ),
        ("containerd containerd.io 1.7.27 05044ec", "1.7.27"),
        (
            "runc version 1.1.15+ds1\ncommit: 1.1.15\nspec: 1.2.0",
            "1.1.15",
        ),
    ] {
        assert_eq!(version_in(said), version.parse().ok(), "{said}");
    }
    assert_eq!(version_in("containerd main 1.7"), None);
}
