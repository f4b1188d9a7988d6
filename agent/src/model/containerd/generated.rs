//! The settings that nodeboot derives for containerd, before the operator's are laid over them.

use serde_json::{Value, json};

use super::REGISTRIES;
use super::format::set;
use super::fragment::Reader;
use super::settings::{RUNC_SHIM, installed_plugins, uses_systemd_cgroups};
use crate::config::NodeConfig;
use crate::config::profile::{self, Profile};
use crate::config::runtimes::Runtimes;
use crate::config::versions::Program;
use crate::facts::Facts;
use crate::model::{cni, runtimes};
use crate::types::{ShortOrLong, Version};

pub(super) fn generated(
    config: &NodeConfig,
    profile: &Profile,
    runtimes: &Runtimes,
    facts: &Facts,
    Reader { version, format }: Reader,
    logins: Value,
) -> Value {
    let has_defaults = profile.settings == profile::Settings::Checked;
    let mut runc = json!({
        "runtime_type": RUNC_SHIM,
        "options": {"SystemdCgroup": !has_defaults || uses_systemd_cgroups(config, facts)},
    });
    // By its path, or a runc from the distribution could come first.
    if let Some(path) = super::runc(config).filter(|_| has_defaults) {
        runc["options"]["BinaryName"] = json!(path);
    }
    // Distributions build containerd with other defaults for these.
    let plugins = installed_plugins(config).unwrap_or(cni::PLUGINS);
    let mut network = match version.series() < (2, 1) {
        true => json!({"conf_dir": "/etc/cni/net.d", "bin_dir": plugins}),
        false => json!({"conf_dir": "/etc/cni/net.d", "bin_dir": "", "bin_dirs": [plugins]}),
    };
    if let Some(template) = cni::template(config) {
        network["conf_template"] = json!(template);
    }
    let mut runtime = json!({
        "containerd": {"default_runtime_name": "runc", "runtimes": {"runc": runc}},
    });
    if has_defaults {
        runtime["cni"] = network;
    }
    if !facts.can_lower_oom_score {
        runtime["restrict_oom_score_adj"] = json!(true);
    }
    runtimes::extend_settings(runtimes, &mut runtime);

    let mut settings = json!({"version": format as u8});
    let mut set = |keys: Vec<&str>, value: Value| set(&mut settings, &keys, value);
    set(format.images(&[]), json!({}));
    set(format.runtime(&[]), runtime);
    if has_defaults || !config.containerd.registries.is_empty() {
        let keys = format.images(&["registry", "config_path"]);
        set(keys, json!(REGISTRIES));
    }
    if !logins.is_null() {
        set(format.images(&["registry", "configs"]), logins);
    }
    if has_defaults || config.containerd.pause_image.is_some() {
        set(format.pause_image(), json!(pause_image(config)));
    }
    match &config.containerd.snapshotter {
        Some(ShortOrLong::Short(name)) => set(format.unpacking("snapshotter"), json!(name)),
        Some(ShortOrLong::Long(remote)) => {
            set(format.unpacking("snapshotter"), json!(remote.name));
            // The annotations tell the snapshotter where a layer can be fetched.
            let keys = format.unpacking("disable_snapshot_annotations");
            set(keys, json!(false));
            let proxy = json!({"type": "snapshot", "address": remote.socket});
            set(vec!["proxy_plugins", &remote.name], proxy);
        }
        None => {}
    }
    if config.containerd.snapshotter.is_some() && version.series() >= (2, 1) {
        // The transfer service, which pulls by default, unpacks for overlayfs only.
        set(format.images(&["use_local_image_pull"]), json!(true));
    }
    settings
}

pub fn pause_image(config: &NodeConfig) -> String {
    let tag = match config.version(Program::Kubelet).map(Version::series) {
        Some(series) if series < (1, 34) => "3.10",
        _ => "3.10.1",
    };
    let default = || format!("{}/pause:{tag}", config.cluster.image_repository());
    (config.containerd.pause_image.as_ref()).map_or_else(default, ToString::to_string)
}
