//! containerd: its unit, its registries, crictl's config and the preloaded images.

mod settings;

use serde_json::json;

use super::assets::{self, Binary};
use super::formats::{self, NOTICE};
use super::resource::{
    Command, Component, Entry, Image, ImageStore, Kind, ResourceId, Retention, Unit,
};
use super::unit_file::{self, UnitFile};
use super::{Builder, cni, proxy};
use crate::config::assets::ImageName;
use crate::config::containerd::Registry;
use crate::config::values::{AbsolutePath, Known, UnitName};
use crate::config::versions::Program;
use crate::config::{NodeConfig, at};
use crate::facts::Facts;

const UNIT: &str = "containerd.service";
const CONFIG: &str = "/etc/containerd/config.toml";
const REGISTRIES: &str = "/etc/containerd/certs.d";
const SOCKET: &str = "/run/containerd/containerd.sock";

pub fn unit() -> ResourceId {
    ResourceId::new(Kind::Unit, UNIT)
}

/// Where containerd listens.
pub fn socket(config: &NodeConfig) -> AbsolutePath {
    let fragment = config.containerd.fragment().unwrap_or_default();
    let address = fragment
        .get("grpc")
        .and_then(|grpc| grpc["address"].as_str());
    (address.and_then(|path| path.parse().ok())).unwrap_or_else(|| AbsolutePath::known(SOCKET))
}

pub fn render(
    config: &NodeConfig,
    facts: &Facts,
    proxy: Option<&proxy::Environment>,
    out: &mut Builder,
) {
    out.render_component(at!["containerd"], Component::Containerd);
    let Some(binary) = assets::binary(config, Program::Containerd, "bin/containerd", out) else {
        return;
    };
    let Some(version) = config.version(Program::Containerd) else {
        let message = "missing; containerd's config format depends on its version";
        return out.problem(at!["versions", "containerd"], message);
    };
    let Some(settings) = out.checked(
        at!["containerd", "config"],
        settings::build(config, facts, version),
    ) else {
        return;
    };

    let text = match settings.has_credentials {
        true => Entry::secret(CONFIG, settings.text),
        false => Entry::file(CONFIG, settings.text),
    };
    let mut inputs = vec![
        out.add(text),
        out.add(unit_file::shipped(
            UNIT,
            include_str!("../../../../units/containerd.service"),
        )),
    ];
    inputs.extend(binary.asset.clone());
    let command = Command {
        program: binary.path.clone(),
        arguments: vec![format!("--config={CONFIG}")],
    };
    let mut service = UnitFile::section("Service").command("ExecStart", &command);
    if let Some(proxy) = proxy {
        service = proxy.attach(service, &mut inputs);
    }
    inputs.push(out.add(service.dropin(UNIT)));

    // runc and the plugins are run anew for every pod, so a change to them needs no restart.
    let helpers = [Program::Runc, Program::Cni].map(|p| ResourceId::new(Kind::Asset, p.asset()));
    for helper in &helpers {
        out.retain(helper, Retention::PartOf(Component::Containerd));
    }
    let mut after = out.ids(|resource| match resource.id.kind {
        Kind::Module => resource.id.name == "overlay",
        Kind::Package => binary.asset.is_none(),
        _ => false,
    });
    after.extend(cni::template(config).map(|path| ResourceId::new(Kind::File, path)));
    out.add_after(Unit::started(UnitName::known(UNIT), inputs), after);

    let socket = socket(config);
    let endpoint = format!("unix://{socket}");
    let crictl = json!({"runtime-endpoint": endpoint, "image-endpoint": endpoint});
    out.add(Entry::file("/etc/crictl.yaml", formats::yaml(&crictl)));
    for registry in &config.containerd.registries {
        // containerd reads these at each pull, so they need no restart either.
        let path = format!("{REGISTRIES}/{}/hosts.toml", registry.name);
        out.add(Entry::file(path, registry_hosts(registry)));
    }
    let store = ImageStore {
        ctr: ctr(&binary),
        socket,
        snapshotter: settings.snapshotter,
    };
    images(config, facts, &settings.pause_image, &store, out);
}

fn ctr(containerd: &Binary) -> AbsolutePath {
    let beside = containerd
        .path
        .parent()
        .and_then(|folder| folder.join("ctr").ok());
    beside.unwrap_or_else(|| containerd.path.clone())
}

/// Table by table, since their order is the order of the mirrors and a map would sort them.
fn registry_hosts(registry: &Registry) -> String {
    let table = |mirror: &crate::config::values::HttpUrl| {
        let host = json!({"host": {mirror.trimmed(): {"capabilities": ["pull", "resolve"]}}});
        toml::to_string(&host).expect("TOML has strings and lists")
    };
    NOTICE.to_owned() + &registry.mirrors.iter().map(table).collect::<String>()
}

fn images(config: &NodeConfig, facts: &Facts, pause: &str, store: &ImageStore, out: &mut Builder) {
    let pause = pause.parse().map(|name: ImageName| name.normalized());
    for (index, image) in config.images.iter().enumerate() {
        out.render_component(at!["images", index], Component::Containerd);
        let name = image.name.normalized();
        if let Some(archive) = out.checked(at!["images", index], image.download(facts.arch)) {
            let image = Image {
                pinned: image.pinned || pause.as_ref() == Ok(&name),
                name,
                archive,
                store: store.clone(),
            };
            out.add_after(image, vec![unit()]);
        }
    }
}
