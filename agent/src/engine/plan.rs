//! Observing every resource. `plan` prints the result, and `apply` carries it out.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, anyhow};
use tokio::task::block_in_place;

use super::kinds::{
    Verdict, asset, certificate, entry, hosts, image, immutable, kernel, package, removal,
    sysctl_restore, unit, unit_restore,
};
use super::path_handover::{self, Handover};
use super::prune::{self, Dropped};
use super::report::{Action, Change};
use super::run::Run;
use crate::config::Problems;
use crate::host;
use crate::host::packages::Database;
use crate::model::resource::{Content, Kind, Resource, ResourceId, Spec};
use crate::model::{Resources, unit_file};
use crate::types::AbsolutePath;

pub struct Plan {
    /// One for each of the run's resources, in their order.
    pub verdicts: Vec<Verdict>,
    pub removals: Vec<Removal>,
    /// Resources that stay, though this run's config locations no longer want them.
    pub released: Vec<ResourceId>,
    pub handover: Handover,
}

pub struct Removal {
    pub id: ResourceId,
    pub change: Option<Change>,
    /// Units that must not restart until it is gone, so that they restart only once.
    pub input_of: Vec<usize>,
}

/// Which resources `--only` leaves in. A unit comes with its own files.
pub fn select(resources: &Resources, only: &[String]) -> Result<Vec<bool>, Problems> {
    let mut selected = vec![only.is_empty(); resources.len()];
    for word in only {
        let is_named =
            |id: &ResourceId| [id.to_string(), id.name.clone(), id.kind.to_string()].contains(word);
        let named = Vec::from_iter(resources.iter().filter(|resource| is_named(&resource.id)));
        if named.is_empty() {
            return Err(Problems::one(format!(
                "--only {word} matches nothing; give a resource as `plan` names it, its name or its kind"
            )));
        }
        for resource in named {
            let mut ids = vec![&resource.id];
            if let Spec::Unit(unit) = &resource.spec {
                let own = unit_file::path(&unit.name);
                let is_own = |input: &&ResourceId| input.name.starts_with(own.as_str());
                ids.extend(unit.inputs.iter().filter(is_own));
            }
            for index in ids.into_iter().filter_map(|id| resources.position(id)) {
                selected[index] = true;
            }
        }
    }
    Ok(selected)
}

pub async fn make(run: &Run, selected: &[bool]) -> Result<Plan> {
    let dropped = match run.options.only.is_empty() {
        true => prune::decide(&run.state.get(), &run.resources, &run.scope, &run.options),
        false => Dropped::default(),
    };
    for warning in dropped.warnings {
        run.warn(warning);
    }
    let mut plan = Plan {
        verdicts: run.resources.iter().map(|_| Verdict::Ignored).collect(),
        removals: Vec::new(),
        handover: block_in_place(|| Handover::new(run, &dropped.removed)),
        released: dropped.released,
    };
    let chosen = || (run.resources.iter().enumerate()).filter(|(index, _)| selected[*index]);

    observe_packages(run, chosen(), &mut plan.verdicts).await;
    block_in_place(|| {
        let mut observer = Observer::default();
        let apart = [Kind::Package, Kind::Unit, Kind::Image, Kind::Immutable];
        for (index, resource) in chosen().filter(|(_, it)| !apart.contains(&it.id.kind)) {
            let verdict = observer.observe(run, resource);
            plan.verdicts[index] = verdict.unwrap_or_else(Verdict::Broken);
        }
        hand_over_paths(run, &mut plan);
        refuse_aliases(run, &mut plan);
    });
    plan.removals = removals(run, &dropped.removed).await;

    let may_appear = (run.resources.iter().zip(&plan.verdicts)).any(|(r, verdict)| {
        verdict.is_change()
            && (r.id.kind == Kind::Asset || r.id.kind == Kind::Package && run.root.is_live())
    });
    let dropped_files = dropped_files(&plan.removals);
    let mut listing = None;
    for (index, resource) in chosen() {
        let verdict = match &resource.spec {
            Spec::Unit(spec) => {
                let changing = spec.inputs.iter().find(|input| {
                    (run.resources.position(input)).is_some_and(|i| plan.verdicts[i].is_change())
                        && run.watchers(input).any(|unit| *unit == spec.name)
                });
                let mut going = plan.removals.iter().filter(|r| r.change.is_some());
                let going = || going.find(|r| r.input_of.contains(&index)).map(|r| &r.id);
                let trigger = changing.or_else(going).map(ToString::to_string);
                unit::observe(run, resource, spec, trigger, may_appear, &dropped_files).await
            }
            Spec::Image(spec) => {
                if listing.is_none() && run.root.is_live() {
                    listing = Some(image::list(&spec.store, run.deadline).await);
                }
                let listing = listing.as_ref().and_then(Option::as_ref);
                image::observe(run, resource, spec, listing)
            }
            Spec::Immutable(path) => {
                let file = run.resources.position_at(path);
                let is_replaced = file.is_some_and(|file| plan.verdicts[file].is_change());
                immutable::observe(run, resource, path, is_replaced)
            }
            _ => continue,
        };
        plan.verdicts[index] = verdict.unwrap_or_else(Verdict::Broken);
    }
    Ok(plan)
}

/// The database is read once, and only if there is a package.
async fn observe_packages(
    run: &Run,
    chosen: impl Iterator<Item = (usize, &Resource)>,
    verdicts: &mut [Verdict],
) {
    let mut database = None;
    for (index, resource) in chosen {
        let Spec::Package(spec) = &resource.spec else {
            continue;
        };
        let read = match &mut database {
            Some(read) => read,
            unread => unread.insert(Database::read(&run.root, run.deadline).await),
        };
        let verdict = match read {
            Ok(database) => block_in_place(|| package::observe(run, resource, spec, database)),
            Err(cause) => Err(anyhow!("{cause:#}")),
        };
        verdicts[index] = verdict.unwrap_or_else(Verdict::Broken);
    }
}

/// What several resources need to know, read once.
#[derive(Default)]
struct Observer {
    boot_sysctls: Option<HashMap<crate::config::kernel::SysctlKey, host::kernel::BootSetting>>,
    modules_pending: bool,
    changing_sysctls: BTreeSet<ResourceId>,
}

impl Observer {
    fn observe(&mut self, run: &Run, resource: &Resource) -> Result<Verdict> {
        if let Spec::Sysctl(sysctl) = &resource.spec {
            let at_boot = match &mut self.boot_sysctls {
                Some(read) => read,
                unread => unread.insert(host::kernel::boot_sysctls(&run.root)?),
            };
            kernel::warn_if_overridden(run, sysctl, at_boot);
        }
        match &resource.spec {
            Spec::Entry(spec) if hosts::differs_only_in_block(run, spec)? => Ok(Verdict::Unchanged),
            Spec::Entry(spec) => entry::observe(run, resource, spec),
            Spec::Asset(spec) => asset::observe(run, resource, spec),
            Spec::PinnedCa(spec) => certificate::observe_ca(run, resource, spec),
            Spec::Certificate(spec) => certificate::observe(run, resource, spec),
            Spec::HostsBlock(entries) => hosts::observe(run, resource, entries),
            // Their files make the tree right for its next boot.
            Spec::Module(_) | Spec::Sysctl(_) | Spec::SwapOff if !run.root.is_live() => {
                Ok(Verdict::Unchanged)
            }
            Spec::Module(spec) => {
                let verdict = kernel::observe_module(run, resource, spec);
                self.modules_pending |= verdict.is_change();
                Ok(verdict)
            }
            Spec::Sysctl(spec) => {
                let before = kernel::Before {
                    loads_modules: self.modules_pending,
                    reset_by: (resource.after.iter()).find(|id| self.changing_sysctls.contains(id)),
                };
                let verdict = kernel::observe_sysctl(run, resource, spec, before)?;
                if verdict.is_change() {
                    self.changing_sysctls.insert(resource.id.clone());
                }
                Ok(verdict)
            }
            Spec::SwapOff => kernel::observe_swap(resource),
            Spec::Barrier(_)
            | Spec::Package(_)
            | Spec::Unit(_)
            | Spec::Image(_)
            | Spec::Immutable(_) => Ok(Verdict::Unchanged),
        }
    }
}

async fn removals(run: &Run, dropped: &[ResourceId]) -> Vec<Removal> {
    let mut sysctls = sysctl_restore::describe(run, dropped);
    let mut removals = Vec::new();
    for id in dropped {
        let live = match id.kind {
            Kind::Unit => unit_restore::describe(run, id, dropped).await,
            _ => sysctls.remove(id),
        };
        let units = run.watchers(id);
        let units = units.filter_map(|unit| run.resources.position(&ResourceId::unit(unit)));
        removals.push(Removal {
            id: id.clone(),
            change: live.or(removal::describe(run, id)),
            input_of: units.collect(),
        });
    }
    removals
}

/// The paths of the files that go and leave nothing in their place.
pub fn dropped_files(removals: &[Removal]) -> BTreeSet<&str> {
    (removals.iter())
        .filter(|it| it.id.kind == Kind::File)
        .filter(|it| (it.change.as_ref()).is_some_and(|change| change.action == Action::Remove))
        .map(|it| it.id.name.as_str())
        .collect()
}

/// The paths that a resource fills, and whether each is a directory.
fn paths_of(run: &Run, resource: &Resource) -> Vec<(AbsolutePath, bool)> {
    match &resource.spec {
        Spec::Asset(spec) if resource.spec.paths().is_empty() => {
            asset::paths(run, &resource.id, spec)
        }
        spec => (spec.paths().into_iter())
            .map(|path| (path.clone(), is_dir(spec)))
            .collect(),
    }
}

fn is_dir(spec: &Spec) -> bool {
    matches!(spec, Spec::Entry(entry) if matches!(entry.content, Content::Directory))
}

/// Whether what is seen at `path` now says nothing, because a symlink on the way changes or goes.
fn will_move(run: &Run, plan: &Plan, path: &AbsolutePath, is_dir: bool) -> bool {
    let is_changing_link = |above: AbsolutePath| {
        (run.resources.position_at(&above)).is_some_and(|i| plan.verdicts[i].is_change())
            && run.root.locate(&above).is_ok_and(|real| real.is_symlink())
    };
    plan.handover.obstacle(run, path, is_dir).is_some() || path.ancestors().any(is_changing_link)
}

/// A resource that looks right is written anew if it will move, and otherwise inherits its paths.
fn hand_over_paths(run: &Run, plan: &mut Plan) {
    for (index, resource) in run.resources.iter().enumerate() {
        if !matches!(plan.verdicts[index], Verdict::Unchanged) {
            continue;
        }
        let paths = paths_of(run, resource);
        if (paths.iter()).any(|(path, is_dir)| will_move(run, plan, path, *is_dir)) {
            plan.verdicts[index] = Verdict::update(resource, "the way to it changes");
        } else {
            for (path, _) in &paths {
                path_handover::inherit(run, &resource.id, path);
            }
        }
    }
}

/// Two names for one file, such as `/bin/a` and `/usr/bin/a`, would undo each other at every run.
fn refuse_aliases(run: &Run, plan: &mut Plan) {
    if !plan.verdicts.iter().any(Verdict::is_change) {
        return;
    }
    let mut names = HashMap::new();
    for (index, resource) in run.resources.iter().enumerate() {
        for path in resource.spec.paths() {
            if !is_dir(&resource.spec)
                && let Ok(real) = run.root.locate(path)
                && let Some(other) = names.insert(real, path)
                && !will_move(run, plan, path, false)
                && !will_move(run, plan, other, false)
                && !matches!(plan.verdicts[index], Verdict::Ignored)
            {
                let cause =
                    anyhow!("a symlink makes it the same file as {other}; drop one of them");
                plan.verdicts[index] = Verdict::Broken(cause);
            }
        }
    }
}
