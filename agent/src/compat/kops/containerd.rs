//! containerd: its programs, its config, its other runtimes and its first images.

use serde_json::{Value, json};

use super::assets::{self, Asset, Assets, BIN};
use super::boot::Role;
use super::draft::{CONTAINERD_UNIT, Draft};
use super::flags;
use super::pending::Keyring;
use super::settings::Setting;
use super::{Answer, Node, Question, kubelet, networking};
use crate::config::assets::{Download, ImageName, PackageName, check_reference};
use crate::config::containerd::RegistryName;
use crate::config::profile::Runtime;
use crate::model::containerd::{check_verbatim, misplaced, runtime_plugin};
use crate::model::formats::NOTICE;
use crate::model::unit_file::UnitFile;
use crate::types::{AbsolutePath, Digest, HttpUrl, Known, Source, Version};

pub const CTR: &str = "/usr/bin/ctr";

/// Where containerd listens.
pub fn socket(node: &Node) -> AbsolutePath {
    let address = node.config.get("containerdConfig").get("address").parsed();
    address.unwrap_or_else(|| AbsolutePath::known("/run/containerd/containerd.sock"))
}

pub fn translate(node: &Node, assets: &Assets, draft: &mut Draft) {
    let settings = node.config.get("containerdConfig");
    let is_preinstalled = settings.get("skipInstall").is_on();
    for (tool, key) in [("crictl", "installCriCtl"), ("nerdctl", "installNerdCtl")] {
        if (settings.get(key).is_on() || !is_preinstalled)
            && let Some(archive) = assets.find(|a| a.is_archive() && a.file.starts_with(tool))
        {
            archive.extract(tool, "", &[tool], BIN, draft);
        }
    }
    images(node, draft);
    let handlers = [nvidia(node, draft), gvisor(node, !is_preinstalled, draft)];
    draft.sections["runtimes"]["handlers"] = handlers.into_iter().flatten().collect();
    draft.sections["containerd"] = json!({"binary": "/usr/bin/containerd"});
    if is_preinstalled {
        return;
    }

    programs(node, assets, draft);
    let Some(version) = super::version(&settings.get("version")) else {
        return;
    };
    draft.sections["versions"]["containerd"] = json!(version);
    if let Some(text) = settings.get("configOverride").any_text() {
        let checked = settings
            .get("configOverride")
            .checked(check_verbatim(&text));
        draft.sections["containerd"]["wholeConfig"] = json!(checked.map(|()| text));
    } else {
        let config = config(node, &settings, &version);
        let ignored = config.as_object().and_then(|it| misplaced(it, &version));
        (draft.warnings)
            .extend(ignored.map(|it| format!("containerdConfig.configAdditions: {it}")));
        let pause = image_name(&settings.get("sandboxImage"));
        let section = &mut draft.sections["containerd"];
        section["config"] = config;
        section["pauseImage"] = json!(pause);
        section["registries"] = registries(&settings.get("registryMirrors"));
    }
    draft.profile.runtime = Runtime::Managed;
    draft.profile.containerd_flags = flags::CONTAINERD.flags(&settings).words();
    networking::kubenet(node, draft);

    // User data puts the proxy into /etc/environment.
    let mut service = UnitFile::section("Service")
        .set("EnvironmentFile", "-/etc/environment")
        .set("ExecStartPre", "-/sbin/modprobe overlay");
    if let Some(slice) = kubelet::slice(node, "runtimeCgroups") {
        service = service.set("Slice", &slice);
    }
    let dropin = json!({"name": "10-kops", "content": service.text()});
    draft.unit(CONTAINERD_UNIT, json!({"dropins": [dropin]}));
}

fn image_name(setting: &Setting) -> Option<ImageName> {
    let name: ImageName = setting.parsed()?;
    setting.checked(check_reference(&name).map(|()| name))
}

/// Whether an archive holds containerd or its tools. Any other holds the CNI plugins.
pub fn is_runtime(node: &Node, archive: &Asset) -> bool {
    let mut tools = ["crictl", "nerdctl"].into_iter();
    holds_containerd(node, archive) || tools.any(|tool| archive.file.starts_with(tool))
}

fn holds_containerd(node: &Node, asset: &Asset) -> bool {
    let packages = node.config.get("containerdConfig").get("packages");
    let arch = node.inputs.facts.arch;
    let url = packages.get(&format!("url{arch}")).text();
    let is_named = url.is_some_and(|url| url.contains(&format!("/{}", asset.file)));
    asset.is_archive() && (is_named || asset.file.contains("containerd"))
}

fn programs(node: &Node, assets: &Assets, draft: &mut Draft) {
    let Some(archive) = assets.find(|asset| holds_containerd(node, asset)) else {
        return assets.refuse_missing("archive of containerd");
    };
    // The older `cri-containerd` archives are laid out for `/`, and bring runc and crictl.
    let is_bundle = archive.file.starts_with("cri-containerd");
    let (dir, entries): (_, &[_]) = match is_bundle {
        true => ("usr/local/bin/", &["containerd*", "ctr", "crictl"]),
        false => ("bin/", &["containerd*", "ctr"]),
    };
    archive.extract("containerd", dir, entries, "/usr/bin", draft);
    match assets.find(|asset| matches!(&*asset.file, "runc.amd64" | "runc.arm64")) {
        Some(runc) => runc.install("runc", "/usr/sbin/runc", draft),
        None if is_bundle => {
            archive.extract("runc", "usr/local/sbin/", &["runc"], "/usr/sbin", draft)
        }
        None => assets.refuse_missing("runc"),
    }
    // containerd is under the same licence as nodeboot, and its archive has no copy.
    let licence = include_str!("../../../../LICENSE");
    draft.public_file("/usr/share/doc/containerd/apache.txt", licence);
}

/// What is laid over the generated config.
fn config(node: &Node, settings: &Setting, version: &Version) -> Value {
    let mut config = json!({});
    let runtime = &mut config["plugins"][runtime_plugin(version)];
    if settings.get("selinuxEnabled").is_on() {
        runtime["enable_selinux"] = json!(true);
    }
    if node.config.get("UsesKubenet").is_on() {
        runtime["cni"]["conf_template"] = json!(networking::CNI_TEMPLATE);
    }
    let nri = settings.get("nri");
    if nri.is_set() && nri.get("enabled").boolean() != Some(false) {
        config["plugins"]["io.containerd.nri.v1.nri"] = json!({
            "disable": false,
            "plugin_registration_timeout": nri.get("pluginRegistrationTimeout").text(),
            "plugin_request_timeout": nri.get("pluginRequestTimeout").text(),
        });
    }
    for (key, value) in settings.get("configAdditions").entries() {
        let mut place = &mut config;
        for part in key_parts(key) {
            if !place.is_object() {
                *place = json!({});
            }
            place = &mut place[part];
        }
        *place = match (value.any_text().as_deref(), value.whole()) {
            (Some("true"), _) => json!(true),
            (Some("false"), _) => json!(false),
            (_, other) => other,
        };
    }
    config
}

/// The parts of a dotted key. Quotes protect the dots in a part.
fn key_parts(key: &str) -> Vec<String> {
    let (mut parts, mut part, mut is_quoted) = (Vec::new(), String::new(), false);
    for letter in key.chars() {
        match letter {
            '"' => is_quoted = !is_quoted,
            '.' if !is_quoted => parts.push(std::mem::take(&mut part)),
            _ => part.push(letter),
        }
    }
    parts.push(part);
    parts
}

fn registries(mirrors: &Setting) -> Value {
    let mirror = |setting: &Setting| {
        let text = setting.required_text();
        // As containerd reads it.
        let scheme = if text.contains("://") { "" } else { "https://" };
        setting.checked(format!("{scheme}{text}").parse::<HttpUrl>())
    };
    let registry = |(name, list): (&str, Setting)| {
        let name = if name == "*" { "_default" } else { name };
        let name = list.checked(name.parse::<RegistryName>())?;
        let mirrors = Vec::from_iter(list.items().iter().filter_map(mirror));
        Some(json!({"name": name, "mirrors": mirrors}))
    };
    mirrors.entries().into_iter().filter_map(registry).collect()
}

fn nvidia(node: &Node, draft: &mut Draft) -> Option<Value> {
    let settings = node.config.get("NvidiaGPU");
    let runtime = node.config.get("containerdConfig");
    let is_wanted = settings.get("enabled").is_on()
        && runtime.get("nvidiaGPU").get("enabled").is_on()
        && node.instance.is_some();
    if !is_wanted || !matches!(node.inputs.ask(Question::HasGpu)?, Answer::HasGpu(true)) {
        return None;
    }
    // Elsewhere the image must bring the driver and the toolkit.
    if node.distro.is_ubuntu() {
        const HOME: &str = "https://nvidia.github.io/libnvidia-container";
        let key = format!("{HOME}/gpgkey");
        let source = format!("{HOME}/stable/deb/$(ARCH) /");
        repository(node, "nvidia-container-toolkit", &key, &source, draft);
        draft.package("nvidia-container-toolkit");
        draft.package(&settings.get("package").required::<PackageName>()?);
    }
    Some(json!({"name": "nvidia", "binary": "/usr/bin/nvidia-container-runtime"}))
}

fn gvisor(node: &Node, configures_runtime: bool, draft: &mut Draft) -> Option<Value> {
    let settings = node.config.get("GVisor");
    if node.boot.role != Role::Node || !settings.get("enabled").is_on() {
        return None;
    }
    if node.distro.uses_apt() {
        let source = "https://storage.googleapis.com/gvisor/releases release main";
        let key = "https://gvisor.dev/archive.key";
        repository(node, "gvisor", key, source, draft);
        draft.package("runsc");
    }
    if configures_runtime {
        let platform = settings.get("platform").text().unwrap_or("systrap".into());
        let text = toml::to_string(&json!({"runsc_config": {"platform": platform}})).ok()?;
        draft.public_file("/etc/containerd/runsc.toml", text);
    }
    Some(json!({"name": "runsc", "shim": "io.containerd.runsc.v1"}))
}

/// An apt repository. Its key, of which kOps knows no hash, is trusted for it alone.
fn repository(node: &Node, name: &str, key: &str, source: &str, draft: &mut Draft) {
    let path = format!("/etc/apt/keyrings/{name}.asc");
    let list = format!("{NOTICE}# The key is from {key}\ndeb [signed-by={path}] {source}\n");
    draft.public_file(&format!("/etc/apt/sources.list.d/{name}.list"), list);
    draft.pending.keyrings.push(Keyring {
        content: (node.inputs.bytes(Question::File(path.clone()))).map(Vec::from),
        path: AbsolutePath::known(path),
        url: HttpUrl::known(key),
    });
}

fn images(node: &Node, draft: &mut Draft) {
    let arch = node.inputs.facts.arch.to_string();
    for image in node.config.get("images").get(&arch).items() {
        let (sources, hash) = (image.get("sources"), image.get("hash"));
        let mirrors = Vec::from_iter(sources.items().iter().filter_map(Setting::required));
        if sources.items().is_empty() {
            sources.refuse("missing");
        }
        let hash = image.checked(assets::sha256(&hash.text().unwrap_or_default()));
        let archive = hash.map(|hash| Download {
            mirrors: mirrors.into_iter().map(|url: Source| url.0).collect(),
            digest: Digest::Sha256(hash),
            size: None,
        });
        draft.profile.image_archives.extend(archive);
    }
    if node.is_warming() {
        let names = node.config.get("warmPoolImages").items();
        draft.profile.pulled_images = names.iter().filter_map(image_name).collect();
    }
}
