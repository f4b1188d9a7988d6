//! What `install` and `bake` put on a machine.

use super::containerd::Preloading;
use super::resource::{Command, Entry, Unit};
use super::unit_file::{self, UnitFile};
use super::{Builder, Resources, agent, assets, distro, files, packages};
use crate::config::saved::Loaded;
use crate::config::{Findings, NodeConfig, at};
use crate::facts::Facts;
use crate::sensitive;
use crate::types::{Known, UnitName};

pub const BOOTSTRAP_UNIT: &str = "nodeboot-bootstrap.service";

/// Each unit, with the step of `nodeboot boot` that it runs.
const UNITS: [(&str, &str, &str); 2] = [
    (
        "nodeboot-identity.service",
        include_str!("../../../units/nodeboot-identity.service"),
        "identity",
    ),
    (
        BOOTSTRAP_UNIT,
        include_str!("../../../units/nodeboot-bootstrap.service"),
        "apply",
    ),
];

/// The binary, the `files` that tell it what to apply, and the boot units, enabled but not started.
pub fn installed(files: Vec<Entry>, facts: &Facts) -> Result<Resources, Findings> {
    let mut out = Builder::default();
    let (program, binary) = agent::binary(facts, &mut out);
    let mut after: Vec<_> = files.into_iter().map(|file| out.add(file)).collect();
    after.extend(binary);
    for (name, text, step) in UNITS {
        let command = Command {
            program: program.clone(),
            arguments: vec!["boot".into(), step.into()],
        };
        let service = UnitFile::section("Service").command("ExecStart", &command);
        after.push(out.add(unit_file::shipped(name, text)));
        after.push(out.add(service.dropin(name)));
        out.add_after(Unit::enabled(UnitName::known(name)), after.clone());
    }
    out.finish()
}

/// The part of a node that is the same on every machine and holds no secret.
pub fn baked(loaded: &Loaded, facts: &Facts) -> Result<Resources, Findings> {
    let secrets = &loaded.secrets;
    let config = &*distro::adapt(&loaded.config, facts);
    let mut out = Builder::default();
    assets::render(config, facts, &mut out);
    files::render(&package_sources(config), secrets, &mut out);
    packages::render(config, facts, &mut out);
    out.begin(at![]);
    agent::binary(facts, &mut out);
    for (index, image) in config.images.iter().enumerate() {
        out.checked(at!["images", index], image.archive(facts.arch));
    }
    out.finish()
}

/// The images that can be loaded before the machine is a node, or why none can.
pub fn baked_images(loaded: &Loaded, facts: &Facts) -> Result<Option<Preloading>, String> {
    Preloading::of(
        &distro::adapt(&loaded.config, facts),
        &loaded.profile,
        facts,
    )
}

/// The public files that packages may depend on, such as a repository's address and key.
fn package_sources(config: &NodeConfig) -> Vec<crate::config::files::File> {
    let mut files = config.files.clone();
    files.retain(|file| {
        let is_public = |text: &str| sensitive::in_bytes(text.as_bytes()).is_none();
        let has_public_content =
            (file.content.as_ref()).is_none_or(|text| text.inline().is_some_and(is_public));
        let is_source = |dir: &&str| file.path.is_within(dir);
        packages::SOURCE_DIRS.iter().any(is_source)
            && !file.sensitive
            && has_public_content
            && !file.path.as_str().starts_with("/etc/apt/auth.conf")
    });
    files
}
