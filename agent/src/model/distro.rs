//! Fitting a config to a distribution whose `/usr` is read-only.

use std::borrow::Cow;

use super::Builder;
use super::resource::ResourceId;
use super::unit_file::UnitFile;
use crate::config::values::AbsolutePath;
use crate::config::{NodeConfig, at};
use crate::facts::Facts;

/// The config, with assets meant for `/usr/local` in the distribution's own place for them. So one
/// lock serves every distribution.
pub fn fitted<'a>(config: &'a NodeConfig, facts: &Facts) -> Cow<'a, NodeConfig> {
    if !facts.os.has_read_only_usr() {
        return Cow::Borrowed(config);
    }
    let mut config = config.clone();
    for asset in &mut config.assets {
        let file = asset.install.as_mut().map(|install| &mut install.path);
        let folder = asset.extract.as_mut().map(|extract| &mut extract.to);
        for path in file.into_iter().chain(folder) {
            if path.is_within("/usr/local") {
                let moved = path.as_str().replacen("/usr/local", facts.os.prefix(), 1);
                *path = AbsolutePath::known(moved);
            }
        }
    }
    Cow::Owned(config)
}

/// Comes last, to see every path.
pub fn render(config: &NodeConfig, facts: &Facts, out: &mut Builder) {
    if !facts.os.has_read_only_usr() {
        return;
    }
    out.render(at![]);
    if config.runs_containerd() {
        // Or containerd would start the shim of the distribution's own, older release.
        let path = "PATH=/opt/sbin:/opt/bin:/usr/sbin:/usr/bin";
        let file = UnitFile::section("Service").set("Environment", path);
        let unit = "containerd.service";
        let dropin = out.add(file.named_dropin(unit, "nodeboot-path"));
        out.feed(&dropin, &ResourceId::unit(unit));
    }
    let in_usr = |path: &AbsolutePath| path.is_within("/usr");
    for id in out.ids(|resource| resource.spec.location().is_some_and(in_usr)) {
        let message = format!("{id} is in /usr, which is read-only on Flatcar; use /opt or /etc");
        out.problem(out.origin(&id), message);
    }
}
