//! The cluster's keys, and the directory in which the operator's machine keeps a copy.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};

use crate::config::Problems;
use crate::config::control_plane::{SECRET_FILES, SIGNING_KEY};
use crate::host::fs;
use crate::node::admin_kubeconfig;
use crate::pki::key_files::Keys;
use crate::pki::{Issued, pin};
use crate::setup::access::{ADMIN_FILE, ADMIN_LIFETIME, AdminAccess};
use crate::setup::gitignore;
use crate::setup::keys::{ClusterCa, Directory, KeyFiles};
use crate::source::trust::signature::SigningKey;
use crate::types::Mode;

const CA: &str = "ca.crt";

pub struct ClusterKeys {
    pub files: KeyFiles,
    pub ca: ClusterCa,
    /// Of every CA that the cluster has had.
    pub pins: BTreeSet<String>,
    /// Rises with each phase of a key rotation.
    pub step: u64,
    pub signing: SigningKey,
}

fn names() -> impl DoubleEndedIterator<Item = &'static str> {
    SECRET_FILES.into_iter().chain([SIGNING_KEY])
}

impl ClusterKeys {
    /// Takes only the files that a cluster has, whatever else there is.
    pub fn new(given: &KeyFiles) -> Result<Self> {
        let file = |name: &str| {
            Ok((
                name.to_owned(),
                given
                    .get(name)
                    .with_context(|| format!("{name} is missing"))?
                    .clone(),
            ))
        };
        let files: KeyFiles = names().map(file).collect::<Result<_>>()?;
        let history = Keys(files.clone()).history()?;
        pin::of_pem(&files[CA]).context(CA)?;
        Ok(Self {
            ca: ClusterCa(Issued {
                certificate: files[CA].clone(),
                key: files["ca.key"].clone(),
            }),
            pins: history.cluster_pins(&files[CA]),
            step: history.step,
            signing: SigningKey::from_pem(&files[SIGNING_KEY]).context(SIGNING_KEY)?,
            files,
        })
    }

    /// `dir` has no keys, and is not written to.
    pub fn generate(dir: &Directory) -> Result<Self> {
        let mut files = KeyFiles::from_iter(dir.complete(None, SystemTime::now())?);
        files.insert(SIGNING_KEY.into(), SigningKey::generate()?);
        Self::new(&files)
    }

    /// `None` if `dir` has no CA's certificate, which is written last.
    pub fn read(dir: &Directory) -> Result<Option<Self>> {
        let mut files = KeyFiles::new();
        for name in names() {
            files.extend(dir.read(name)?.map(|text| (name.into(), text)));
        }
        let unusable = |cause| {
            Problems::one(format!(
                "cannot use the keys in {}: {cause:#}",
                dir.0.display()
            ))
        };
        Ok(files
            .contains_key(CA)
            .then(|| Self::new(&files))
            .transpose()
            .map_err(unusable)?)
    }

    /// Refuses a directory with another cluster's keys.
    pub fn check_copy(&self, dir: &Directory) -> Result<()> {
        if Self::read(dir)?.is_some_and(|kept| kept.pins.is_disjoint(&self.pins)) {
            bail!(Problems::one(format!(
                "{} has the keys of another cluster; move it away, or name this one's with --secrets",
                dir.0.display()
            )));
        }
        Ok(())
    }

    /// These keys, or those in `dir` if they have been rotated since.
    pub fn or_newer_in(self, dir: &Directory) -> Result<Self> {
        self.check_copy(dir)?;
        let newer = Self::read(dir)?.filter(|kept| kept.step > self.step);
        Ok(newer.unwrap_or(self))
    }

    /// Writes the files that `dir` lacks, and all of them if it has missed a key rotation.
    pub fn save(&self, dir: &Directory) -> Result<()> {
        if dir.read(CA)?.is_none() {
            fs::create_dir(&dir.0, Mode::PRIVATE_DIR)?;
            gitignore::add(&dir.0, &Vec::from_iter(names().chain([ADMIN_FILE])))?;
        }
        let is_behind =
            Self::read(dir).is_ok_and(|kept| kept.is_some_and(|it| it.step < self.step));
        for name in names().rev() {
            if dir.read(name)?.is_none() {
                dir.write(name, &self.files[name])?;
            }
        }
        if is_behind {
            let keys = Keys(self.files.clone());
            admin_kubeconfig::reissue(&kubeconfig(dir), &keys)?;
            dir.update(&keys)?;
        }
        Ok(())
    }

    /// Keeps the kubeconfig in `dir` if it is for one of `choices` and has long to go, and
    /// otherwise issues one for the first.
    pub fn refresh_kubeconfig(&self, dir: &Directory, choices: &[AdminAccess]) -> Result<()> {
        let is_good = |(admin_access, end)| {
            choices.contains(&admin_access) && end > SystemTime::now() + ADMIN_LIFETIME / 2
        };
        match choices.first() {
            Some(first) if !AdminAccess::of_file(&kubeconfig(dir)).is_some_and(is_good) => {
                dir.write(ADMIN_FILE, &first.kubeconfig(&self.ca)?)
            }
            _ => Ok(()),
        }
    }
}

pub fn kubeconfig(dir: &Directory) -> PathBuf {
    dir.0.join(ADMIN_FILE)
}
