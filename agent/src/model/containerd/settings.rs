//! containerd's `config.toml`: version 2 for containerd 1.7, and version 3 for 2.x.

use serde_json::{Value, json};

use super::REGISTRIES;
use crate::config::NodeConfig;
use crate::config::foreign::Runtime;
use crate::config::values::{Fragment, ShortOrLong, Version};
use crate::config::versions::Program;
use crate::facts::{CgroupDriver, Facts};
use crate::model::formats::{self, NOTICE};
use crate::model::{cni, kubelet, runtimes};

/// In version 2 all of CRI is under this name. Version 3 keeps only the server's settings there.
const CRI_SERVER: &str = "io.containerd.grpc.v1.cri";
const CRI_IMAGES: &str = "io.containerd.cri.v1.images";
const CRI_RUNTIME: &str = "io.containerd.cri.v1.runtime";
const SERVER_KEYS: [&str; 6] = [
    "disable_tcp_service",
    "stream_server_address",
    "stream_server_port",
    "stream_idle_timeout",
    "enable_tls_streaming",
    "x509_key_pair_streaming",
];

pub const DEFAULT_SNAPSHOTTER: &str = "overlayfs";

pub struct Settings {
    pub text: String,
    pub pause_image: String,
    pub snapshotter: String,
    pub has_credentials: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    V2 = 2,
    V3 = 3,
}

impl Format {
    fn of(version: &Version) -> Self {
        match version.series() < (2, 0) {
            true => Self::V2,
            false => Self::V3,
        }
    }
}

/// The plugin that has CRI's settings for running containers.
pub fn runtime_plugin(version: &Version) -> &'static str {
    match Format::of(version) {
        Format::V2 => CRI_SERVER,
        Format::V3 => CRI_RUNTIME,
    }
}

/// Says so if this containerd would ignore a part of `fragment`.
pub fn misplaced(fragment: &Fragment, version: &Version) -> Option<String> {
    let format = Format::of(version);
    let (reason, number) = (foreign_part(fragment, format)?, format as u8);
    Some(format!(
        "{reason}, but containerd {version} gets config version {number} and would ignore it; rewrite it for that version"
    ))
}

/// `credentials` is the table `registry.configs`, or null.
pub fn build(
    config: &NodeConfig,
    facts: &Facts,
    version: &Version,
    credentials: Value,
) -> Result<Settings, String> {
    let (format, fragment) = (Format::of(version), config.containerd.fragment()?);
    let mut settings = defaults(config, facts, version, format, credentials);
    formats::overlay(&mut settings, &fragment);
    let mut verbatim = None;
    match config.foreign.as_ref().map(|it| &it.runtime) {
        Some(Runtime::Installed {
            verbatim: Some(text),
            ..
        }) => {
            settings = toml::from_str(text)
                .map_err(|_| "the config that overrides it is not valid TOML")?;
            verbatim = Some(text.clone());
        }
        // The cluster's other nodes run with that part ignored, so it is only warned of.
        Some(_) => {}
        None => misplaced(&fragment, version).map_or(Ok(()), Err)?,
    }

    let plugins = &settings["plugins"];
    let (images, pause_image, snapshotter) =
        match (format, &plugins[CRI_SERVER], &plugins[CRI_IMAGES]) {
            (Format::V2, cri, _) => (
                cri,
                &cri["sandbox_image"],
                &cri["containerd"]["snapshotter"],
            ),
            (Format::V3, _, images) => (
                images,
                &images["pinned_images"]["sandbox"],
                &images["snapshotter"],
            ),
        };
    let registry = &images["registry"];
    let has_folder = registry["config_path"]
        .as_str()
        .is_some_and(|it| !it.is_empty());
    if !registry["mirrors"].is_null() && has_folder {
        return Err("containerd refuses `registry.mirrors` beside `config_path`; use `containerd.registries`".into());
    }
    let text =
        toml::to_string(&settings).map_err(|cause| format!("is not valid as TOML: {cause}"))?;
    Ok(Settings {
        text: verbatim.unwrap_or_else(|| format!("{NOTICE}{text}")),
        pause_image: pause_image.as_str().unwrap_or_default().into(),
        snapshotter: snapshotter.as_str().unwrap_or(DEFAULT_SNAPSHOTTER).into(),
        has_credentials: ["configs", "auths", "headers"]
            .iter()
            .any(|key| !registry[key].is_null()),
    })
}

fn defaults(
    config: &NodeConfig,
    facts: &Facts,
    version: &Version,
    format: Format,
    credentials: Value,
) -> Value {
    // In another tool's cluster, containerd's own defaults stand wherever they do on its other nodes.
    let is_ours = config.foreign.is_none();
    let systemd_cgroup = !is_ours || kubelet::cgroup_driver(config, facts) == CgroupDriver::Systemd;
    let mut runc = json!({
        "runtime_type": "io.containerd.runc.v2",
        "options": {"SystemdCgroup": systemd_cgroup},
    });
    // By its path, or a runc from the distribution could come first.
    if let Some(path) = super::runc(config).filter(|_| is_ours) {
        runc["options"]["BinaryName"] = json!(path);
    }
    // Distributions build containerd with other defaults for these.
    let plugins = config
        .asset(Program::Cni.asset())
        .and_then(|a| a.extract.as_ref());
    let plugins = plugins.map_or("/opt/cni/bin", |extract| extract.to.as_str());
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
    if is_ours {
        runtime["cni"] = network;
    }
    if !facts.can_lower_oom_score {
        runtime["restrict_oom_score_adj"] = json!(true);
    }
    runtimes::extend_settings(&config.runtimes, &mut runtime);

    let mut images = json!({});
    if is_ours || !config.containerd.registries.is_empty() {
        images["registry"]["config_path"] = json!(REGISTRIES);
    }
    if !credentials.is_null() {
        images["registry"]["configs"] = credentials;
    }
    if is_ours || config.containerd.pause_image.is_some() {
        *match format {
            Format::V2 => &mut images["sandbox_image"],
            Format::V3 => &mut images["pinned_images"]["sandbox"],
        } = json!(pause_image(config));
    }
    let plugins = match format {
        Format::V2 => {
            choose_snapshotter(config, &mut runtime["containerd"]);
            json!({CRI_SERVER: formats::overlaid(runtime, &images)})
        }
        Format::V3 => {
            choose_snapshotter(config, &mut images);
            if config.containerd.snapshotter.is_some() && version.series() >= (2, 1) {
                // The transfer service, which pulls by default, unpacks for overlayfs only.
                images["use_local_image_pull"] = json!(true);
            }
            json!({CRI_RUNTIME: runtime, CRI_IMAGES: images})
        }
    };
    let mut settings = json!({"version": format as u8, "plugins": plugins});
    if let Some(remote) = config.containerd.remote_snapshotter() {
        settings["proxy_plugins"][&*remote.name] =
            json!({"type": "snapshot", "address": remote.socket});
    }
    settings
}

fn choose_snapshotter(config: &NodeConfig, table: &mut Value) {
    match &config.containerd.snapshotter {
        Some(ShortOrLong::Short(name)) => table["snapshotter"] = json!(name),
        Some(ShortOrLong::Long(remote)) => {
            table["snapshotter"] = json!(remote.name);
            // They tell it where a layer can be fetched.
            table["disable_snapshot_annotations"] = json!(false);
        }
        None => {}
    }
}

fn pause_image(config: &NodeConfig) -> String {
    let tag = match config.version(Program::Kubelet).map(Version::series) {
        Some(series) if series < (1, 34) => "3.10",
        _ => "3.10.1",
    };
    let default = || format!("{}/pause:{tag}", config.cluster.image_repository());
    (config.containerd.pause_image.as_ref()).map_or_else(default, ToString::to_string)
}

/// What in `fragment` belongs to another config version, if anything does.
fn foreign_part(fragment: &Fragment, format: Format) -> Option<String> {
    if let Some(version) = fragment
        .get("version")
        .filter(|v| **v != format as u8 && !v.is_null())
    {
        return Some(format!("it is written for config version {version}"));
    }
    let plugins = fragment.get("plugins")?.as_object()?;
    if let Some(name) = plugins.keys().find(|name| !name.starts_with("io.")) {
        return Some(format!("the plugin name `{name}` is from config version 1"));
    }
    match format {
        Format::V2 => {
            let name = plugins
                .keys()
                .find(|name| name.starts_with("io.containerd.cri."))?;
            Some(format!("`{name}` is from config version 3"))
        }
        Format::V3 => {
            let mut keys = plugins.get(CRI_SERVER)?.as_object()?.keys();
            let key = keys.find(|key| !SERVER_KEYS.contains(&key.as_str()))?;
            Some(format!(
                "`{key}` under `{CRI_SERVER}` is from config version 2"
            ))
        }
    }
}
