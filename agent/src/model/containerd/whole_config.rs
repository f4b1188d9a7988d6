//! `containerd.wholeConfig`, which leaves no place for the settings that other keys generate.

use serde_json::Value;

use super::format::{Format, get};
use super::{REGISTRIES, rules};
use crate::config::{Findings, NodeConfig, at};
use crate::model::cni;

/// Refuses each key that would have no effect beside these `settings`.
pub fn check(config: &NodeConfig, settings: &Value, format: Format, findings: &mut Findings) {
    if let Some((_, why)) = rules::registry_conflict(settings, format) {
        findings.add(at!["containerd", "wholeConfig"], why);
    }
    let section = &config.containerd;
    let dirs = get(settings, &format.images(&["registry", "config_path"])).as_str();
    let reads_hosts = dirs.is_some_and(|it| it.split(':').any(|dir| dir == REGISTRIES));
    let mut registries = section.registries.iter();
    let needs_setting = registries.any(|it| !reads_hosts || it.password.is_some());
    for (is_given, path) in [
        (section.config.is_some(), at!["containerd", "config"]),
        (
            section.pause_image.is_some(),
            at!["containerd", "pauseImage"],
        ),
        (
            section.snapshotter.is_some(),
            at!["containerd", "snapshotter"],
        ),
        (needs_setting, at!["containerd", "registries"]),
        (config.runtimes != Default::default(), at!["runtimes"]),
        (cni::template(config).is_some(), at!["network", "bridge"]),
    ] {
        if is_given {
            let message = "needs a setting in containerd's config, all of which is in \
                           `containerd.wholeConfig`; write it there, or set that key to \"\"";
            findings.add(path, message);
        }
    }
}
