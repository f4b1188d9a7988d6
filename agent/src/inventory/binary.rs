//! The nodeboot binaries that hosts are given, one for each architecture.

use std::path::{Path, PathBuf};

use super::remote::Probe;
use crate::config::Problems;
use crate::types::{Arch, Sha256, quoted};

pub struct Binary {
    arch: Arch,
    pub bytes: Vec<u8>,
    pub sha256: Sha256,
}

pub struct Binaries(Vec<Binary>);

/// For what `uname -m` prints.
pub fn arch_of(machine: &str) -> Option<Arch> {
    match machine {
        "x86_64" => Some(Arch::Amd64),
        "aarch64" => Some(Arch::Arm64),
        _ => None,
    }
}

impl Binary {
    fn read(path: &Path) -> Result<Self, Problems> {
        let bad =
            |cause: &dyn std::fmt::Display| Problems::one(format!("{}: {cause}", path.display()));
        let bytes = std::fs::read(path).map_err(|cause| bad(&cause))?;
        // The ELF header's `e_machine`.
        let arch = match (bytes.starts_with(b"\x7fELF"), bytes.get(18..20)) {
            (true, Some([62, 0])) => Arch::Amd64,
            (true, Some([183, 0])) => Arch::Arm64,
            _ => return Err(bad(&"it is not a Linux program for amd64 or arm64")),
        };
        Ok(Self {
            arch,
            sha256: Sha256::of(&bytes),
            bytes,
        })
    }
}

impl Binaries {
    /// Those that are `given`, then this one, then a release's for other machines if it lies beside it.
    pub fn find(given: &[PathBuf]) -> anyhow::Result<Self> {
        let own = std::env::current_exe()?;
        let others = Arch::ALL.into_iter().filter(|arch| *arch != Arch::OWN);
        let beside = others.map(|arch| own.with_file_name(format!("nodeboot-linux-{arch}")));
        let paths = (given.iter().cloned())
            .chain([own.clone()])
            .chain(beside.filter(|it| it.exists()));
        Ok(Self(
            paths
                .map(|path| Binary::read(&path))
                .collect::<Result<_, _>>()?,
        ))
    }

    pub(super) fn for_host(&self, name: &str, probe: &Probe) -> Result<&Binary, Problems> {
        let arch = arch_of(&probe.machine);
        let found = self.0.iter().find(|it| Some(it.arch) == arch);
        found.ok_or_else(|| {
            Problems::one(match arch {
                Some(arch) => format!("{name} needs nodeboot for {arch}; give that with --binary"),
                None => format!(
                    "{name}: nodeboot does not run on {}",
                    quoted(&probe.machine)
                ),
            })
        })
    }
}
