//! containerd's `config.toml`: what nodeboot generates, with the operator's settings laid over it.

use serde_json::{Value, json};

use super::format::{self, Format, get, is_blank, set};
use super::fragment::{self, Reader};
use super::generated::generated;
use super::rules::{self, Merged};
use super::{DIR, REGISTRIES, fields, whole_config};
use crate::config::profile::{self, Profile};
use crate::config::versions::Program;
use crate::config::{Findings, NodeConfig, at};
use crate::facts::{CgroupDriver, Facts};
use crate::model::formats::{self, NOTICE};
use crate::model::{cni, kubelet};
use crate::types::{AbsolutePath, Fragment, Version};

pub const DEFAULT_SNAPSHOTTER: &str = "overlayfs";
pub const RUNC_SHIM: &str = "io.containerd.runc.v2";
/// NVIDIA's toolkit would add this very pattern to the file.
const DROP_INS: &str = "/etc/containerd/conf.d/*.toml";

pub struct Settings {
    pub text: String,
    pub pause_image: String,
    pub snapshotter: String,
    pub has_credentials: bool,
    /// Those of the config's `files` that it imports.
    pub imported: Vec<AbsolutePath>,
    pub has_own_imports: bool,
    pub has_overlayfs_settings: bool,
}

/// Without nodeboot's defaults the format is at most version 3, as on the cluster's other nodes.
fn conservative_reader(version: &Version) -> Reader<'_> {
    let format = match Format::of(version) {
        Format::V2 => Format::V2,
        Format::V3 | Format::V4 => Format::V3,
    };
    Reader { version, format }
}

/// The plugin that has CRI's settings for running containers.
pub fn runtime_plugin(version: &Version) -> &'static str {
    Format::of(version).runtime_plugin()
}

/// Says so if this containerd would ignore a part of `fragment`, which is otherwise unchecked.
pub fn misplaced(fragment: &Fragment, version: &Version) -> Option<String> {
    Some(conservative_reader(version).of_other_version(fragment)?.1)
}

/// Says so if a whole config, which is written as it is, would leave the node without CRI.
pub fn check_verbatim(text: &str) -> Result<(), String> {
    let (settings, format) = read_verbatim(text)?;
    rules::registry_conflict(&settings, format).map_or(Ok(()), |(_, why)| Err(why))
}

fn read_verbatim(text: &str) -> Result<(Value, Format), String> {
    let settings: Value = toml::from_str(text).map_err(|_| "is not valid TOML")?;
    // containerd 2.x reads the older versions too.
    let format = match settings["version"].as_u64() {
        Some(3..) => Format::V3,
        _ => Format::V2,
    };
    Ok((settings, format))
}

/// `logins` is the table `registry.configs`, or null.
pub fn build(
    config: &NodeConfig,
    profile: &Profile,
    facts: &Facts,
    version: &Version,
    logins: Value,
    findings: &mut Findings,
) -> Result<Settings, String> {
    let fragment = config.containerd.fragment()?;
    let (whole, mut found) = (config.containerd.whole_config(), Findings::default());
    let (settings, format) = match (whole, profile.settings) {
        (Some(text), profile::Settings::AsGiven) => read_verbatim(text)?,
        (Some(text), profile::Settings::Checked) => {
            let (settings, format) = read_verbatim(text)?;
            whole_config::check(config, &settings, format, findings);
            (settings, format)
        }
        (None, profile::Settings::AsGiven) => {
            let reader = conservative_reader(version);
            let runtimes = &config.runtimes;
            let mut settings = generated(config, profile, runtimes, facts, reader, logins);
            formats::overlay(&mut settings, &fragment);
            if let Some((keys, why)) = rules::registry_conflict(&settings, reader.format) {
                found.add(fragment::place(&keys), why);
            }
            (settings, reader.format)
        }
        (None, profile::Settings::Checked) => {
            let format = Format::of(version);
            let reader = Reader { version, format };
            let settings = merge(config, profile, facts, reader, fragment, logins, &mut found);
            (settings, format)
        }
    };
    fragment::report(found, &config.containerd, findings);

    let text = match whole {
        Some(text) => text.into(),
        None => (toml::to_string(&settings).map(|text| format!("{NOTICE}{text}")))
            .map_err(|cause| format!("is not valid as TOML: {cause}"))?,
    };
    let text_at = |keys: Vec<&str>| get(&settings, &keys).as_str().filter(|it| !it.is_empty());
    Ok(Settings {
        text,
        pause_image: (text_at(format.pause_image()).unwrap_or(built_in_pause_image(version)))
            .into(),
        snapshotter: (text_at(format.unpacking("snapshotter")).unwrap_or(DEFAULT_SNAPSHOTTER))
            .into(),
        has_credentials: ["configs", "auths", "headers"]
            .iter()
            .any(|key| !is_blank(get(&settings, &format.images(&["registry", key])))),
        imported: imported(config, &settings),
        has_own_imports: has_own_imports(config, &settings),
        has_overlayfs_settings: !is_blank(get(&settings, &["plugins", format::OVERLAYFS])),
    })
}

/// Whether it imports more than the drop-ins of add-ons.
fn has_own_imports(config: &NodeConfig, settings: &Value) -> bool {
    let mut imports = settings["imports"].as_array().into_iter().flatten();
    imports.any(|import| import != DROP_INS) || !imported(config, settings).is_empty()
}

fn imported(config: &NodeConfig, settings: &Value) -> Vec<AbsolutePath> {
    let pattern = |import: &Value| {
        let path = std::path::Path::new(DIR).join(import.as_str()?);
        glob::Pattern::new(path.to_str()?).ok()
    };
    let imports = settings["imports"].as_array().into_iter().flatten();
    let patterns = Vec::from_iter(imports.filter_map(pattern));
    let paths = config.files.iter().map(|file| &file.path);
    (paths.filter(|path| patterns.iter().any(|it| it.matches(path.as_str()))))
        .cloned()
        .collect()
}

/// The checked settings, over nodeboot's defaults.
fn merge(
    config: &NodeConfig,
    profile: &Profile,
    facts: &Facts,
    reader: Reader,
    mut fragment: Fragment,
    logins: Value,
    findings: &mut Findings,
) -> Value {
    let format = reader.format;
    if let Some((path, message)) = reader.of_other_version(&fragment) {
        findings.add(path, message);
        // The rest of it would only repeat that.
        fragment.clear();
    }
    fragment.remove("version");
    let top = fragment::place(&[]);
    let fragment = Value::Object(reader.conform(fragment, fields::all(format), &top, findings));
    let mut runtimes = config.runtimes.clone();
    for (index, handler) in runtimes.handlers.iter_mut().enumerate() {
        let path = at!["runtimes", "handlers", index, "config"];
        handler.config = reader.conform(handler.config.clone(), fields::HANDLER, &path, findings);
    }

    let generated = generated(config, profile, &runtimes, facts, reader, logins);
    let mut settings = formats::overlaid(generated.clone(), &fragment);
    let mut imports = fragment["imports"].as_array().cloned().unwrap_or_default();
    if !imports.contains(&json!(DROP_INS)) {
        imports.push(json!(DROP_INS));
    }
    settings["imports"] = imports.into();
    follow_plugin_dirs(config, reader, &fragment, &mut settings, findings);
    follow_older_registry_keys(config, format, &fragment, &mut settings);
    complete_runc_handlers(config, facts, reader, &fragment, &mut settings, findings);

    let merged = Merged {
        config,
        reader,
        generated: &generated,
        fragment: &fragment,
        settings: &settings,
        has_imports: has_own_imports(config, &settings),
    };
    merged.check(facts, findings);
    if format == Format::V4 {
        format::move_servers_to_plugins(&mut settings);
    }
    settings
}

/// From 2.1 on containerd refuses `bin_dir` beside a `bin_dirs`, such as nodeboot's.
fn follow_plugin_dirs(
    config: &NodeConfig,
    reader: Reader,
    fragment: &Value,
    settings: &mut Value,
    findings: &mut Findings,
) {
    let [one, many] = ["bin_dir", "bin_dirs"].map(|key| reader.format.runtime(&["cni", key]));
    let (dir, list) = (get(fragment, &one), get(fragment, &many));
    let bridges = installed_plugins(config).filter(|_| config.network.has_bridge());
    if reader.version.series() < (2, 1) {
        if let Some(bridges) = bridges.filter(|it| !dir.is_null() && dir != it) {
            let message = format!(
                "nodeboot's pod network needs CNI plugins here, but nodeboot installs them in {bridges}"
            );
            findings.warn(fragment::place(&one), message);
        }
        return;
    }
    // containerd too lets `bin_dir` replace its default list.
    if !is_blank(dir) && (is_blank(list) || *list == json!([cni::PLUGINS])) {
        set(settings, &one, json!(""));
        set(settings, &many, json!([dir]));
    }
    if let (Some(bridges), Some(dirs)) = (bridges, get(settings, &many).as_array())
        && !dirs.contains(&json!(bridges))
    {
        let dirs = [&dirs[..], &[json!(bridges)]].concat();
        set(settings, &many, dirs.into());
    }
}

/// nodeboot's `config_path` gives way to the keys that it replaced, unless something is in that directory.
fn follow_older_registry_keys(
    config: &NodeConfig,
    format: Format,
    fragment: &Value,
    settings: &mut Value,
) {
    let keys = format.images(&["registry", "config_path"]);
    let is_used = !config.containerd.registries.is_empty()
        || (config.files.iter()).any(|file| file.path.is_within(REGISTRIES));
    let has_older_key = rules::older_registry_key(fragment, format).is_some();
    if has_older_key && !is_used && get(fragment, &keys).is_null() {
        set(settings, &keys, json!(""));
    }
}

/// Checks the options of each handler that has runc's shim, and gives it kubelet's cgroup driver.
fn complete_runc_handlers(
    config: &NodeConfig,
    facts: &Facts,
    reader: Reader,
    fragment: &Value,
    settings: &mut Value,
    findings: &mut Findings,
) {
    let format = reader.format;
    let handlers = get(settings, &format.runtime(&["containerd", "runtimes"])).clone();
    for (name, handler) in format::entries(&handlers) {
        if handler["runtime_type"] == RUNC_SHIM {
            let path = rules::handler_place(config, fragment, format, name, &["options"]);
            let options = handler["options"].as_object().cloned().unwrap_or_default();
            let mut options = reader.conform(options, fields::RUNC_OPTIONS, &path, findings);
            (options.entry("SystemdCgroup")).or_insert(json!(uses_systemd_cgroups(config, facts)));
            let keys = format.handler(name, &["options"]);
            set(settings, &keys, options.into());
        }
    }
}

pub fn uses_systemd_cgroups(config: &NodeConfig, facts: &Facts) -> bool {
    kubelet::cgroup_driver(config, facts) == CgroupDriver::Systemd
}

/// The directory that nodeboot installs the CNI plugins in, if it does.
pub(super) fn installed_plugins(config: &NodeConfig) -> Option<&str> {
    let asset = config.asset(Program::Cni.asset())?;
    Some(asset.extract.as_ref()?.to.as_str())
}

/// What containerd uses if its config names none.
fn built_in_pause_image(version: &Version) -> &'static str {
    match version.series() {
        series if series < (2, 0) => "registry.k8s.io/pause:3.8",
        series if series < (2, 2) => "registry.k8s.io/pause:3.10",
        _ => "registry.k8s.io/pause:3.10.1",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_config_is_refused_only_for_what_containerd_refuses() {
        let registry = "plugins.'io.containerd.grpc.v1.cri'.registry";
        let start = format!("version = 2\n[{registry}]\nconfig_path = '/etc/containerd/certs.d'\n");
        for (rest, is_right) in [
            ("mirrors = {}", true),
            ("configs.a.auth.username = 'u'", true),
            ("mirrors.a.endpoint = ['https://m.test']", false),
            ("configs.a.tls = {}", false),
        ] {
            let checked = check_verbatim(&(start.clone() + rest));
            assert_eq!(checked.is_ok(), is_right, "{rest}");
        }
    }
}
