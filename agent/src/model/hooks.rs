//! Hooks, each as the unit `nodeboot-hook-NAME.service`.
//!
//! A hook does not stay active, or its next run would restart all that requires it. So systemd may
//! start it at any time, and it compares a stamp with the copy from its last success.

use std::collections::BTreeSet;

use serde_json::json;

use super::oneshot::{self, shell};
use super::resource::{Command, Entry, ImageStore, Kind, Need, ResourceId, Spec, Unit};
use super::unit_file::{self, UnitFile};
use super::{Builder, containerd, disks, packages, proxy, units};
use crate::config::hooks::{self, Container, Frequency, Hook, Order};
use crate::config::{NodeConfig, at};
use crate::stored::files::HOOKS;
use crate::types::{AbsolutePath, Known, Mode, Secrets, Sha256, UnitName};

const DIR: &str = "/etc/nodeboot/hooks";
const TIMEOUT_MILLIS: u128 = 300_000;

const IS_DUE: &str = r#"[ ! -e "$2" ] || [ "$(cat "$1")" != "$(cat "$2")" ]"#;
const NOTE_SUCCESS: &str = r#"install -D -m 600 "$1" "$2"; sync "$2""#;
/// A timeout or a power cut leaves the container behind.
const REMOVE_CONTAINER: &str = r#"id=$1; shift; exec 2>/dev/null; "$@" tasks delete --force "$id" || true; "$@" containers delete "$id" || true"#;

/// What other subjects have prepared for hooks.
pub struct Setup<'a> {
    pub base: &'a ResourceId,
    pub proxy: Option<&'a proxy::Environment>,
    pub containerd: Option<containerd::Client<'a>>,
    pub runc: Option<&'a AbsolutePath>,
}

pub fn render(config: &NodeConfig, secrets: &Secrets, setup: &Setup, out: &mut Builder) {
    let order = Order::of(&config.hooks);
    for (index, hook) in config.hooks.iter().enumerate() {
        out.begin(at!["hooks", index]);
        let name = hooks::unit_of(&hook.name);
        let later = order.later(hook);
        let before = units_of(config, later.iter().copied());
        let after = units_of(config, hook.earlier());

        let mut inputs = Vec::new();
        let mut first: Vec<_> = after.iter().map(ResourceId::unit).collect();
        let mut file = ordering(config, hook, &before, &after);
        if let Some(proxy) = setup.proxy {
            file = proxy.attach(file, &mut first);
        }
        let variables = out.checked(at!["hooks", index, "environment"], variables(hook, secrets));
        let variables = variables.unwrap_or_default();
        file = add_commands(hook, file, &variables, setup, &mut inputs, out);
        if let Some((container, client)) = hook.container.as_ref().zip(setup.containerd.as_ref()) {
            first.push(client.keep_image(&container.image, out));
        }
        if hook.is_oneshot() {
            file = skip_when_done(hook, file, &mut inputs, out);
        }
        inputs.push(out.add(file.wanted_at_boot().at(unit_file::path(&name).as_str())));

        let precedes = |phase| order.path(&hook.name, phase).is_some();
        match precedes("packages") || precedes("disks") {
            true => first.extend(early_files(config, out)),
            false => first.push(setup.base.clone()),
        }
        if hook.earlier().any(|name| name == "packages") {
            first.push(packages::installed());
        }
        let need = match hook.optional {
            true => Need::Optional,
            false => Need::Required,
        };
        let unit = Unit {
            need,
            ..Unit::started(UnitName::known(&name), inputs)
        };
        let id = out.add_after(unit, first);
        if later.contains(&"packages") {
            out.order(&id, &packages::sources());
        }
        for unit in &before {
            match need {
                Need::Required => drop(oneshot::require(&name, unit, out)),
                Need::Optional => out.order(&id, &ResourceId::unit(unit)),
            }
        }
    }
}

/// The units that phases, hooks and units stand for.
fn units_of<'a>(config: &NodeConfig, names: impl Iterator<Item = &'a str>) -> BTreeSet<String> {
    let service = |name: &str, runs: bool| Vec::from_iter(runs.then(|| format!("{name}.service")));
    let units = names.flat_map(|name| match name {
        "packages" => Vec::new(),
        "disks" => config.disks.iter().map(disks::unit).collect(),
        "containerd" => service(name, config.runs_containerd() || has_unit(config, name)),
        "etcd" => service(name, config.runs_etcd() || has_unit(config, name)),
        "kubelet" => service(name, config.runs_kubelet() || has_unit(config, name)),
        _ if name.contains('.') => vec![name.into()],
        _ => vec![hooks::unit_of(name)],
    });
    // A raw unit's own lines are not checked, and are systemd's to read.
    (units.filter(|unit| unit.parse::<UnitName>().is_ok())).collect()
}

fn has_unit(config: &NodeConfig, stem: &str) -> bool {
    (config.units.iter()).any(|unit| unit.name.strip_suffix(".service") == Some(stem))
}

/// The files and assets that wait for neither a package, a user nor a disk.
fn early_files(config: &NodeConfig, out: &Builder) -> Vec<ResourceId> {
    let files = config.files.iter();
    let owned: Vec<_> = (files.clone())
        .filter(|file| file.owner.is_some() || file.group.is_some())
        .map(|file| file.path.clone())
        .chain(config.disks.iter().flat_map(|disk| disk.dirs()))
        .collect();
    let listed: BTreeSet<_> = files.map(|file| &file.path).collect();
    out.ids(|resource| {
        resource.spec.location().is_some_and(|path| {
            (resource.id.kind == Kind::Asset || listed.contains(path))
                && !owned.iter().any(|dir| path.is_within(dir))
        })
    })
}

/// Ends in the `[Service]` section.
fn ordering(
    config: &NodeConfig,
    hook: &Hook,
    before: &BTreeSet<String>,
    after: &BTreeSet<String>,
) -> UnitFile {
    let required_hooks = (config.hooks.iter())
        .filter(|other| !other.optional)
        .map(|other| hooks::unit_of(&other.name));
    let required = (required_hooks.chain(config.disks.iter().map(disks::unit)))
        .filter(|unit| after.contains(unit))
        .chain(hook.requires.iter().map(ToString::to_string));
    let wanted = hook.container.as_ref().map(|_| "containerd.service");
    // On a cloned disk, nodeboot-identity.service must first delete the stamps.
    let given = ["basic.target", hooks::NETWORK, "nodeboot-identity.service"];
    let timeout = (hook.timeout).map_or(TIMEOUT_MILLIS, |span| span.0.as_millis().max(1));
    let before = before.iter().map(String::as_str).chain(["shutdown.target"]);
    UnitFile::section("Unit")
        .set("Description", &format!("The hook {}", hook.name))
        // Otherwise multi-user.target would wait for it, and it could not come after cloud-final.
        .set("DefaultDependencies", "no")
        .set("Conflicts", "shutdown.target")
        .set_list("Wants", wanted.into_iter().chain([hooks::NETWORK]))
        .set_list("Requires", required)
        .set_list("After", after.iter().map(String::as_str).chain(given))
        .set_list("Before", before)
        // A kubelet that keeps crashing starts it each time.
        .set("StartLimitIntervalSec", "0")
        .then("Service")
        .set("TimeoutStartSec", &format!("{timeout}ms"))
        .set("SyslogIdentifier", &format!("nodeboot-hook-{}", hook.name))
}

fn variables(hook: &Hook, secrets: &Secrets) -> Result<Vec<(String, String)>, String> {
    let mut variables = Vec::new();
    for (name, secret) in &hook.environment {
        let value = secrets.line(secret).map_err(|it| format!("{name} {it}"))?;
        variables.push((name.to_string(), value.to_owned()));
    }
    Ok(variables)
}

fn add_commands(
    hook: &Hook,
    mut file: UnitFile,
    variables: &[(String, String)],
    setup: &Setup,
    inputs: &mut Vec<ResourceId>,
    out: &mut Builder,
) -> UnitFile {
    let path = |ending: &str| format!("{DIR}/{}.{ending}", hook.name);
    let environment = path("env");
    if let Some((container, client)) = hook.container.as_ref().zip(setup.containerd.as_ref()) {
        // ctr takes each line as it is.
        let lines = variables.iter().map(|(key, it)| format!("{key}={it}\n"));
        inputs.push(out.add(Entry::secret(&environment, lines.collect::<String>())));
        return in_container(hook, container, client, setup.runc, &environment, file);
    }
    if !variables.is_empty() {
        let text = unit_file::environment(variables);
        inputs.push(out.add(Entry::secret(&environment, text)));
        file = file.set("EnvironmentFile", &environment);
    }
    let command = match (&hook.unit, &hook.script, hook.command.as_deref()) {
        (Some(text), ..) => return file.and_text(text).then("Service"),
        (_, Some(text), _) => {
            let script = path("script");
            let entry = Entry::file(&script, text.as_str()).with_mode(Mode::PRIVATE_DIR);
            inputs.push(out.add(entry));
            // Through the shell either way, since SELinux lets systemd run no file in /etc.
            match text.starts_with("#!") {
                true => shell(r#"exec "$1""#, &[&script]),
                false => oneshot::command("/bin/sh", &["-e", &script]),
            }
        }
        (_, _, Some([program, arguments @ ..])) => match program.parse() {
            Ok(program) => Command {
                program,
                arguments: arguments.to_vec(),
            },
            Err(_) => return file,
        },
        _ => return file,
    };
    file.set("Type", "oneshot")
        .another_command("ExecStart", &command)
}

fn in_container(
    hook: &Hook,
    container: &Container,
    client: &containerd::Client,
    runc: Option<&AbsolutePath>,
    environment: &str,
    file: UnitFile,
) -> UnitFile {
    let (store, id) = (&client.store, format!("nodeboot-hook-{}", hook.name));
    let reach = [
        "--address",
        store.socket.as_str(),
        "--namespace",
        ImageStore::NAMESPACE,
    ];
    let arguments = [&[&id, store.ctr.as_str()], &reach[..]].concat();
    let remove = shell(REMOVE_CONTAINER, &arguments);
    let mut run = oneshot::command(store.ctr.as_str(), &reach);
    let words = [
        "run",
        "--rm",
        "--net-host",
        "--privileged",
        "--mount=type=bind,src=/,dst=/rootfs,options=rbind:rslave:rw",
    ];
    run.arguments.extend(words.map(String::from));
    (run.arguments).extend(runc.map(|it| format!("--runc-binary={it}")));
    run.arguments.extend([
        format!("--snapshotter={}", store.snapshotter),
        format!("--env-file={environment}"),
        client.image_name(&container.image).to_string(),
        id.clone(),
    ]);
    run.arguments.extend(container.command.iter().cloned());
    file.set("Type", "oneshot")
        .another_command("ExecStartPre", &remove)
        .another_command("ExecStart", &run)
        .another_command("ExecStopPost", &remove)
}

/// Skips the hook while its last success still counts.
fn skip_when_done(
    hook: &Hook,
    file: UnitFile,
    inputs: &mut Vec<ResourceId>,
    out: &mut Builder,
) -> UnitFile {
    let name = &hook.name;
    let done = match hook.per {
        Frequency::Boot => format!("/run/nodeboot-hooks/{name}"),
        Frequency::Instance | Frequency::Change => format!("{}/{name}", HOOKS.path),
    };
    let mut stamp = String::from("/etc/machine-id");
    if hook.per != Frequency::Instance {
        for path in &hook.watch {
            inputs.extend(units::suppliers(path, out));
        }
        let contents = inputs.iter().filter_map(|id| out.resources.find(id));
        let contents = contents.map(|input| match &input.spec {
            Spec::Entry(entry) => entry.content.fingerprint(),
            Spec::Asset(asset) => asset.download.digest.to_string(),
            _ => String::new(),
        });
        let contents = Vec::from_iter(contents);
        let all = json!([hook.command, hook.container, hook.unit, contents]).to_string();
        // Secret, since a guess at a watched password could be checked against it.
        stamp = format!("{DIR}/{name}.stamp");
        let text = format!("{}\n", Sha256::of(all.as_bytes()));
        inputs.push(out.add(Entry::secret(&stamp, text)));
    }
    file.another_command("ExecCondition", &shell(IS_DUE, &[&stamp, &done]))
        .another_command("ExecStartPost", &shell(NOTE_SUCCESS, &[&stamp, &done]))
}
