//! containerd: its unit, its registries, crictl's config and the preloaded images.

mod fields;
mod format;
mod fragment;
mod generated;
mod preloading;
mod registries;
mod rules;
mod settings;
mod whole_config;

pub use generated::pause_image;
pub use preloading::Preloading;
pub use settings::{check_verbatim, misplaced, runtime_plugin};

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::assets::{self, Binary};
use super::resource::{
    Check, Command, Component, Entry, Image, ImageStore, Kind, ModeRule, ResourceId, Retention,
    Spec, Tolerance, Unit,
};
use super::{Builder, Resources, cni, formats, profile, proxy, units};
use crate::config::assets::{Download, ImageName};
use crate::config::profile::{Profile, Runtime, Settings};
use crate::config::versions::Program;
use crate::config::{NodeConfig, at};
use crate::facts::Facts;
use crate::types::{AbsolutePath, Known, Secrets, UnitName};

pub const UNIT: &str = "containerd.service";
const DIR: &str = "/etc/containerd";
pub const CONFIG: &str = "/etc/containerd/config.toml";
const REGISTRIES: &str = "/etc/containerd/certs.d";
const SOCKET: &str = "/run/containerd/containerd.sock";

pub fn unit() -> ResourceId {
    ResourceId::unit(UNIT)
}

/// Where containerd listens.
pub fn socket(config: &NodeConfig, profile: &Profile) -> AbsolutePath {
    if let Some(socket) = &profile.containerd_socket {
        return socket.clone();
    }
    let fragment = Value::Object(config.containerd.fragment().unwrap_or_default());
    [&fragment["plugins"][format::GRPC], &fragment["grpc"]]
        .iter()
        .find_map(|server| server["address"].as_str()?.parse().ok())
        .unwrap_or_else(|| AbsolutePath::known(SOCKET))
}

/// The endpoint that kubelet is given, if that is not this containerd's.
pub fn other_runtime(config: &NodeConfig, profile: &Profile) -> Option<String> {
    let (chosen, own) = (config.kubelet.chosen(), socket(config, profile));
    let endpoint = chosen["containerRuntimeEndpoint"].as_str()?;
    (!endpoint.is_empty() && !endpoint.ends_with(own.as_str())).then(|| endpoint.into())
}

/// `None` unless the config file that nodeboot writes names them.
pub fn cni_directories(config: &NodeConfig, resources: &Resources) -> Option<cni::Directories> {
    let text = resources.at(&AbsolutePath::known(CONFIG))?.bytes()?;
    let settings: Value = toml::from_str(str::from_utf8(text).ok()?).ok()?;
    let format = format::Format::of(config.version(Program::Containerd)?);
    let cni = &settings["plugins"][format.runtime_plugin()]["cni"];
    let listed = cni["bin_dirs"].as_array().into_iter().flatten();
    let plugins = listed.chain([&cni["bin_dir"]]).filter_map(Value::as_str);
    let plugins = Vec::from_iter(plugins.filter(|dir| !dir.is_empty()).map(String::from));
    let config = cni["conf_dir"].as_str()?.into();
    let max_configs = cni["max_conf_num"].as_i64().unwrap_or(1);
    (!plugins.is_empty()).then_some(cni::Directories {
        config,
        plugins,
        max_configs,
    })
}

fn root(config: &NodeConfig) -> AbsolutePath {
    let fragment = config.containerd.fragment().unwrap_or_default();
    let root = (fragment.get("root")).and_then(|root| root.as_str()?.parse().ok());
    root.unwrap_or_else(ImageStore::usual_root)
}

/// The runc that nodeboot installs, if it does.
pub fn runc(config: &NodeConfig) -> Option<&AbsolutePath> {
    Some(&config.asset(Program::Runc.asset())?.install.as_ref()?.path)
}

/// What it takes to run a container outside Kubernetes.
pub struct Client<'a> {
    config: &'a NodeConfig,
    pub store: ImageStore,
}

impl Client<'_> {
    /// The name that containerd has an image under.
    pub fn image_name(&self, name: &ImageName) -> ImageName {
        let listed = self.config.image(name).map(|image| image.stored_name());
        (listed.or(name.by_digest())).unwrap_or_else(|| name.normalized())
    }

    /// Pins an image, and pulls it unless `images` has it.
    pub fn keep_image(&self, name: &ImageName, out: &mut Builder) -> ResourceId {
        let name = self.image_name(name);
        let id = ResourceId::new(Kind::Image, &name);
        match out.get_mut(&id).map(|resource| &mut resource.spec) {
            Some(Spec::Image(image)) => image.pinned = true,
            _ => add_image(name, None, true, &self.store, out),
        }
        id
    }
}

pub fn render<'a>(
    config: &'a NodeConfig,
    profile: &Profile,
    secrets: &Secrets,
    facts: &Facts,
    proxy: Option<&proxy::Environment>,
    out: &mut Builder,
) -> Option<Client<'a>> {
    out.begin_component(at!["containerd"], Component::Containerd);
    let binary = assets::binary(config, Program::Containerd, "bin/containerd", out)?;
    let mut store = ImageStore {
        ctr: ctr(&binary),
        socket: socket(config, profile),
        snapshotter: settings::DEFAULT_SNAPSHOTTER.into(),
        root: root(config),
    };
    let mut pause_image = String::new();
    if profile.runtime != Runtime::Preinstalled {
        let settings = service(config, profile, secrets, facts, &binary, proxy, out)?;
        (store.snapshotter, pause_image) = (settings.snapshotter, settings.pause_image);
    }
    images(config, profile, facts, &pause_image, &store, out);
    out.resources.pause_image = pause_image;
    Some(Client { config, store })
}

/// Its config and its unit.
fn service(
    config: &NodeConfig,
    profile: &Profile,
    secrets: &Secrets,
    facts: &Facts,
    binary: &Binary,
    proxy: Option<&proxy::Environment>,
    out: &mut Builder,
) -> Option<settings::Settings> {
    let Some(version) = config.version(Program::Containerd) else {
        let message = "missing; containerd's config format depends on its version";
        out.problem(at!["versions", "containerd"], message);
        return None;
    };
    let logins = registries::render(config, profile, secrets, version, out);
    let findings = &mut out.findings;
    let settings = settings::build(config, profile, facts, version, logins, findings);
    let settings = out.checked(
        at!["containerd", config.containerd.settings_key()],
        settings,
    )?;

    let text = settings.text.clone();
    let mut file = Entry::file_or_secret(settings.has_credentials, CONFIG, text);
    // Unchecked text may hold a secret, so a stricter mode that the file has stays.
    if config.containerd.whole_config().is_some() && !settings.has_credentials {
        file.mode_rule = ModeRule::AtMost;
    }
    let file = out.add(file);
    // NVIDIA's toolkit saves the file again, even when it has nothing to add.
    out.tolerate(&file, Tolerance::ReformattedToml);
    let text = include_str!("../../../../units/containerd.service");
    let mut inputs = vec![file.clone()];
    inputs.extend(units::unless_given(&config.units, UNIT, text, out));
    inputs.extend(binary.asset.clone());
    let imported = settings.imported.iter();
    inputs.extend(imported.map(|path| ResourceId::new(Kind::File, path)));
    let mut command = Command {
        program: binary.path.clone(),
        arguments: vec![format!("--config={CONFIG}")],
    };
    command.arguments.extend(profile.containerd_flags.clone());
    let mut service = profile::start(&command, profile.layout.containerd_flags, &mut inputs, out);
    if let Some(proxy) = proxy {
        service = proxy.attach(service, &mut inputs);
    }
    let snapshotter = config.containerd.remote_snapshotter();
    if let Some(first) = snapshotter.and_then(|it| it.unit.as_ref()) {
        service = service.then("Unit").set("Wants", first).set("After", first);
        out.order(&ResourceId::unit(first), &unit());
    }
    inputs.push(out.add(service.dropin(UNIT)));

    // runc and the plugins are run anew for every pod, so a change to them needs no restart.
    let helpers = [Program::Runc, Program::Cni].map(|p| ResourceId::new(Kind::Asset, p.asset()));
    for helper in &helpers {
        out.retain(helper, Retention::PartOf(Component::Containerd));
    }
    let after = out.ids(|resource| match resource.id.kind {
        Kind::Module => resource.id.name == "overlay",
        Kind::Package => binary.asset.is_none(),
        _ => false,
    });
    // A package's new binary and an imported file's new text are not there yet to be tried.
    let can_try =
        (binary.asset.is_some() || config.packages.is_empty()) && !settings.has_own_imports;
    let unit = Unit {
        check: can_try.then(|| dry_run(binary, file)),
        ..Unit::started(UnitName::known(UNIT), inputs)
    };
    out.add_after(unit, after);

    // Whoever writes containerd's whole config has set up its clients too.
    if config.containerd.whole_config().is_none() || profile.settings == Settings::AsGiven {
        let endpoint = format!("unix://{}", socket(config, profile));
        let crictl = json!({"runtime-endpoint": endpoint, "image-endpoint": endpoint});
        out.add(Entry::file("/etc/crictl.yaml", formats::yaml(&crictl)));
    }
    Some(settings)
}

/// containerd reads the file and its imports into every plugin's types, and prints the result.
fn dry_run(binary: &Binary, file: ResourceId) -> Check {
    Check {
        command: Command {
            program: binary.path.clone(),
            arguments: Vec::new(),
        },
        arguments: ["--config=/dev/stdin", "config", "dump"]
            .map(String::from)
            .into(),
        input: Some(file),
        expected_error: None,
    }
}

fn ctr(containerd: &Binary) -> AbsolutePath {
    let beside = (containerd.path.parent()).and_then(|dir| dir.join("ctr").ok());
    beside.unwrap_or_else(|| containerd.path.clone())
}

fn images(
    config: &NodeConfig,
    profile: &Profile,
    facts: &Facts,
    pause: &str,
    store: &ImageStore,
    out: &mut Builder,
) {
    let pause = pause.parse().map(|name: ImageName| name.normalized());
    for (index, image) in config.images.iter().enumerate() {
        out.begin_component(at!["images", index], Component::Containerd);
        if let Some(archive) = out.checked(at!["images", index], image.archive(facts.arch)) {
            let pinned = image.pinned || pause.as_ref() == Ok(&image.name.normalized());
            add_image(image.stored_name(), archive, pinned, store, out);
        }
    }
    for name in BTreeSet::from_iter(profile.pulled_images.iter().map(ImageName::normalized)) {
        add_image(name, None, false, store, out);
    }
    for archive in &profile.image_archives {
        let hash = hex::encode(archive.digest.bytes());
        let image = Image {
            name: ImageName::known(&format!("nodeboot.invalid/archive:{hash}")),
            archive: Some(archive.clone()),
            is_alias: true,
            pinned: false,
            store: store.clone(),
        };
        out.add_after(image, vec![unit()]);
    }
}

fn add_image(
    name: ImageName,
    archive: Option<Download>,
    pinned: bool,
    store: &ImageStore,
    out: &mut Builder,
) {
    let mut after = vec![unit()];
    if archive.is_none() {
        let registries = AbsolutePath::known(REGISTRIES);
        let files = out.resources.within(&registries);
        after.extend(files.map(|file| file.id.clone()));
    }
    let image = Image {
        name,
        archive,
        is_alias: false,
        pinned,
        store: store.clone(),
    };
    out.add_after(image, after);
}
