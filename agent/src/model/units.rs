//! The operator's units, and their changes to the units that nodeboot or the system supplies.

use super::resource::{
    Component, Content, Entry, Kind, ModeRule, Placement, ResourceId, Retention, Spec, Unit,
};
use super::{Builder, unit_file};
use crate::config::{at, units};
use crate::types::{AbsolutePath, UnitName};

pub fn base() -> ResourceId {
    Spec::Barrier("base").id()
}

/// Stands for everything rendered so far: what a service may take for granted when it starts.
pub fn base_barrier(out: &mut Builder) -> ResourceId {
    let everything = out.ids(|resource| resource.id.kind != Kind::Unit);
    out.begin(at![]);
    out.add_after(Spec::Barrier("base"), everything)
}

pub fn render(units: &[units::Unit], base: &ResourceId, out: &mut Builder) {
    // systemd must know all the units before it starts one that needs another.
    let mut definitions = Vec::new();
    for (index, unit) in units.iter().enumerate() {
        out.begin(at!["units", index]);
        definitions.push(define(unit, out));
    }
    let mut prerequisites = definitions.concat();
    prerequisites.push(base.clone());
    let defined = out.add_after(Spec::Barrier("units"), prerequisites);

    for (index, (unit, mut inputs)) in units.iter().zip(definitions).enumerate() {
        out.begin(at!["units", index]);
        for path in &unit.restart_on {
            inputs.extend(suppliers(path, out));
        }
        // The unit may be defined in `files`, or be an instance of a template.
        for name in [unit.name.clone()].into_iter().chain(unit.name.template()) {
            for path in [&*name, &format!("{name}.d")].map(unit_file::path) {
                inputs.extend(out.resources.within(&path).map(|found| found.id.clone()));
            }
        }
        let running = match unit.masked {
            true => Some(false),
            false => unit.running.or(unit.enabled),
        };
        let id = ResourceId::unit(&unit.name);
        if let Some(ours) = out.unit_mut(&id) {
            ours.inputs.extend(inputs);
            ours.enabled = unit.enabled.or(ours.enabled.filter(|_| !unit.masked));
            ours.running = running.or(ours.running);
            continue;
        }
        // A template never runs, so its default instance does.
        let instance = unit.default_instance().filter(|_| running == Some(true));
        if let Some(instance) = instance.filter(|name| units.iter().all(|it| it.name != *name)) {
            let instance = Unit {
                enabled: None,
                ..Unit::started(instance, inputs.clone())
            };
            out.add_after(instance, vec![defined.clone()]);
        }
        let theirs = Unit {
            enabled: unit.enabled,
            running,
            ..Unit::started(unit.name.clone(), inputs)
        };
        out.add_after(theirs, vec![defined.clone()]);
    }
}

/// Adds nodeboot's `text` as the unit's file, unless the operator's `units` have its content.
pub fn unless_given(
    units: &[units::Unit],
    name: &str,
    text: &str,
    out: &mut Builder,
) -> Option<ResourceId> {
    let is_given = (units.iter()).any(|unit| *unit.name == *name && unit.content.is_some());
    (!is_given).then(|| out.add(unit_file::shipped(name, text)))
}

fn define(unit: &units::Unit, out: &mut Builder) -> Vec<ResourceId> {
    let file = |name: &str, text: &str| Entry {
        mode_rule: ModeRule::AtMost,
        ..Entry::file(unit_file::path(name).as_str(), text)
    };
    let mut entries = Vec::from_iter(unit.content.iter().map(|text| file(&unit.name, text)));
    if unit.masked {
        entries.push(mask(&unit.name));
    }
    for dropin in &unit.dropins {
        let name = format!("{}.d/{}", unit.name, dropin.file_name());
        entries.push(file(&name, &dropin.content));
    }
    entries.into_iter().map(|entry| out.add(entry)).collect()
}

pub fn mask(unit: &UnitName) -> Entry {
    Entry::new(unit_file::path(unit), Content::Symlink("/dev/null".into()))
}

/// The resources that write `path` or something below it.
pub fn suppliers(path: &AbsolutePath, out: &Builder) -> Vec<ResourceId> {
    let resources = &out.resources;
    let mut found: Vec<_> = resources.within(path).map(|r| r.id.clone()).collect();
    // What an archive holds is unknown until it is downloaded, so any that could hold it counts.
    let is_one_file = resources.at(path).is_some_and(|r| !r.spec.can_hold_paths());
    let assets = resources.iter().take_while(|r| r.id.kind == Kind::Asset);
    for resource in assets.filter(|_| !is_one_file) {
        if let Spec::Asset(asset) = &resource.spec
            && let Placement::Archive(extract) = &asset.placement
            && (path.is_within(&extract.to) || extract.to.is_within(path))
        {
            found.push(resource.id.clone());
        }
    }
    found
}

/// Marks kubelet, containerd and etcd, however the config spells them, so that a mistake in it
/// cannot prune them.
pub fn protect_components(out: &mut Builder) {
    for component in Component::ALL {
        let name = component.name();
        let unit = ResourceId::unit(format!("{name}.service"));
        let inputs = out.unit_mut(&unit).map(|unit| unit.inputs.clone());
        for input in inputs.unwrap_or_default() {
            if let Some(input) = out.get_mut(&input)
                && input.retention == Retention::Pruned
            {
                input.retention = Retention::PartOf(component);
            }
        }
        let vital = out.ids(|resource| match &resource.spec {
            Spec::Asset(asset) => match &asset.placement {
                Placement::File(path, _) if path.as_ref().ends_with(name) => true,
                _ => *asset.name == *name,
            },
            _ => resource.id == unit,
        });
        for id in vital {
            out.retain(&id, Retention::Vital(component));
        }
    }
}
