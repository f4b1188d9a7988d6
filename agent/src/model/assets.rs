//! Downloaded files and archives, and where the programs among them end up.

use super::resource::{Asset, Kind, ModeRule, Placement, ResourceId, Tolerance};
use super::{Builder, cni};
use crate::config::versions::{Program, Wanted};
use crate::config::{NodeConfig, at};
use crate::facts::Facts;
use crate::types::{AbsolutePath, Mode};

pub fn render(config: &NodeConfig, facts: &Facts, out: &mut Builder) {
    for (index, asset) in config.assets.iter().enumerate() {
        out.begin(at!["assets", index]);
        let placement = match (&asset.install, &asset.extract) {
            (Some(file), _) => {
                Placement::File(file.path.clone(), file.mode.unwrap_or(Mode::PUBLIC))
            }
            (_, Some(extract)) => Placement::Archive(extract.clone()),
            (None, None) => continue,
        };
        if let Some(download) = out.checked(at!["assets", index], asset.download(facts.arch)) {
            let id = out.add(Asset {
                name: asset.name.clone(),
                download,
                placement,
                mode_rule: ModeRule::of(asset.install.as_ref().and_then(|file| file.mode)),
            });
            // Calico and the VPC CNI put their own builds of the standard plugins in their place.
            let dir = asset.extract.as_ref().map(|extract| extract.to.as_str());
            if *asset.name == *Program::Cni.asset() || dir == Some(cni::PLUGINS) {
                out.tolerate(&id, Tolerance::ReplacedFiles);
            }
        }
    }
    for program in Program::ALL {
        if let Some(message) = version_problem(config, program) {
            out.problem(at!["versions", program.key()], message);
        }
    }
}

fn version_problem(config: &NodeConfig, program: Program) -> Option<String> {
    const LOCK: &str = "run `nodeboot lock` and pass its output as another --config";
    const AGREE: &str = "if the lock is another config's, give this key the same value in both";
    let asset = config.asset(program.asset());
    let locked = asset.and_then(|asset| asset.version.as_ref());
    match (config.versions.wanted(program), locked) {
        (Some(Wanted::Version(wanted)), Some(locked)) if wanted != locked => Some(format!(
            "is {wanted}, but the hashes are for {locked}; {LOCK}, or {AGREE}"
        )),
        // `lock` writes no path, so such an asset is no leftover of an earlier lock.
        (Some(Wanted::None), Some(_)) if !asset.is_some_and(|it| it.is_local()) => Some(format!(
            "is none, but it is still locked; {LOCK}, or {AGREE}"
        )),
        (Some(Wanted::Version(_)), _) if asset.is_none() && config.binary(program).is_none() => {
            Some(format!("is not locked to a download yet; {LOCK}"))
        }
        (_, locked) => program.unsupported(locked?),
    }
}

/// A program on the node.
pub struct Binary {
    pub path: AbsolutePath,
    /// The asset that supplies it, if one does.
    pub asset: Option<ResourceId>,
}

/// Finds `program` by the config's `binary`, or by the asset of its name. In an archive it is at
/// `entry`. Reports a problem if there is neither.
pub fn binary(
    config: &NodeConfig,
    program: Program,
    entry: &str,
    out: &mut Builder,
) -> Option<Binary> {
    let name = program.asset();
    let asset = config.asset(name);
    let installed = asset.and_then(|asset| Some(asset.install.as_ref()?.path.clone()));
    let unpacked = asset.and_then(|asset| asset.extract.as_ref()?.to.join(entry).ok());
    let path = config.binary(program).cloned().or(installed).or(unpacked);
    // Where a version is waiting for `lock`, that has been reported.
    let lacks_version = |program| config.versions.version(program).is_none();
    let has_no_default = program == Program::Etcd && lacks_version(program);
    if path.is_none() && (has_no_default || lacks_version(Program::Kubelet)) {
        let message = format!(
            "nothing supplies {name}: set `versions.{}` and run `nodeboot lock`, or add an asset named `{name}`",
            program.key()
        );
        out.problem(at![name], message);
    } else if path.is_none() && config.asset(Program::Kubelet.asset()).is_some() {
        let message = format!("nothing supplies {name}; run `nodeboot lock` again");
        out.problem(at![name], message);
    }
    Some(Binary {
        path: path?,
        asset: asset.map(|_| ResourceId::new(Kind::Asset, name)),
    })
}
