//! Observing every resource. `plan` prints the result, and `apply` carries it out.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use tokio::task::block_in_place;

use super::kinds::{
    Verdict, asset, certificate, entry, hosts, image, kernel, package, removal, unit,
};
use super::prune::{self, Dropped};
use super::report::{Action, Change};
use super::run::Run;
use crate::config::Problems;
use crate::host::dpkg::Database;
use crate::host::images::Ctr;
use crate::host::{self};
use crate::model::resource::{Content, Entry, Kind, Resource, ResourceId, Spec};
use crate::model::{Resources, unit_file};

pub struct Plan {
    /// One for each of the run's resources, in their order.
    pub verdicts: Vec<Verdict>,
    pub removals: Vec<Removal>,
    /// Resources that stay, though this run's config locations no longer want them.
    pub released: Vec<ResourceId>,
}

pub struct Removal {
    pub id: ResourceId,
    pub change: Option<Change>,
    /// Units that must not restart until it is gone, so that they restart only once.
    pub input_of: Vec<usize>,
    /// Resources that need its place.
    pub obstructs: Vec<usize>,
}

/// Which resources `--only` leaves in. A unit comes with its own files.
pub fn select(resources: &Resources, only: &[String]) -> Result<Vec<bool>, Problems> {
    let mut selected = vec![only.is_empty(); resources.len()];
    for word in only {
        let is_named =
            |id: &ResourceId| [id.to_string(), id.name.clone(), id.kind.to_string()].contains(word);
        let mut named = resources
            .iter()
            .filter(|resource| is_named(&resource.id))
            .peekable();
        if named.peek().is_none() {
            return Err(Problems::one(format!(
                "--only {word} matches nothing; give a resource as `plan` names it, its name or its kind"
            )));
        }
        for resource in named {
            let mut ids = vec![&resource.id];
            if let Spec::Unit(unit) = &resource.spec {
                let own = unit_file::path(&unit.name);
                ids.extend(
                    unit.inputs
                        .iter()
                        .filter(|input| input.name.starts_with(own.as_str())),
                );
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
        true => prune::decide(
            &run.ledger.state(),
            &run.resources,
            &run.scope,
            run.options.pruning,
        ),
        false => Dropped::default(),
    };
    dropped
        .warnings
        .into_iter()
        .for_each(|warning| run.warn(warning));
    let mut plan = Plan {
        verdicts: run.resources.iter().map(|_| Verdict::Ignored).collect(),
        removals: dropped
            .removed
            .into_iter()
            .map(|id| removal_of(run, id))
            .collect(),
        released: dropped.released,
    };
    let chosen = || {
        run.resources
            .iter()
            .enumerate()
            .filter(|(index, _)| selected[*index])
    };

    block_in_place(|| {
        let mut observer = Observer::default();
        for (index, resource) in
            chosen().filter(|(_, r)| !matches!(r.id.kind, Kind::Unit | Kind::Image))
        {
            plan.verdicts[index] = observer
                .observe(run, resource)
                .unwrap_or_else(Verdict::Broken);
        }
    });
    distrust_paths_that_will_move(run, &mut plan);

    let may_appear = (run.resources.iter().zip(&plan.verdicts)).any(|(r, verdict)| {
        verdict.is_change()
            && (r.id.kind == Kind::Asset || r.id.kind == Kind::Package && run.root.is_live())
    });
    let mut listing = None;
    for (index, resource) in chosen() {
        let verdict = match &resource.spec {
            Spec::Unit(spec) => {
                let changing = spec.inputs.iter().find(|input| {
                    (run.resources.position(input)).is_some_and(|i| plan.verdicts[i].is_change())
                });
                let mut going = plan.removals.iter().filter(|r| r.change.is_some());
                let going = || going.find(|r| r.input_of.contains(&index)).map(|r| &r.id);
                let trigger = changing.or_else(going).map(ToString::to_string);
                unit::observe(run, resource, spec, trigger, may_appear).await
            }
            Spec::Image(spec) => {
                if listing.is_none() && run.root.is_live() {
                    // If ctr itself is what this run repairs, the images are looked at afterwards.
                    listing = Some(Ctr(&spec.store).list(run.deadline).await.ok().flatten());
                }
                image::observe(
                    run,
                    resource,
                    spec,
                    listing.as_ref().and_then(Option::as_ref),
                )
            }
            _ => continue,
        };
        plan.verdicts[index] = verdict.unwrap_or_else(Verdict::Broken);
    }
    Ok(plan)
}

/// What several resources need to know, read once.
#[derive(Default)]
struct Observer {
    packages: Option<Database>,
    boot_sysctls: Option<HashMap<crate::config::kernel::SysctlKey, host::kernel::BootSetting>>,
    modules_pending: bool,
}

fn once<T>(slot: &mut Option<T>, read: impl FnOnce() -> Result<T>) -> Result<&T> {
    Ok(match slot {
        Some(value) => value,
        None => slot.insert(read()?),
    })
}

impl Observer {
    fn observe(&mut self, run: &Run, resource: &Resource) -> Result<Verdict> {
        if let Spec::Sysctl(sysctl) = &resource.spec {
            let at_boot = once(&mut self.boot_sysctls, || {
                host::kernel::boot_sysctls(&run.root)
            })?;
            kernel::warn_if_overridden(run, sysctl, at_boot);
        }
        match &resource.spec {
            Spec::Entry(spec) => entry::observe(run, resource, spec),
            Spec::Asset(spec) => asset::observe(run, resource, spec),
            Spec::Package(spec) => {
                let database = once(&mut self.packages, || Database::read(&run.root))?;
                package::observe(run, resource, spec, database)
            }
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
            Spec::Sysctl(spec) => kernel::observe_sysctl(run, resource, spec, self.modules_pending),
            Spec::SwapOff => kernel::observe_swap(resource),
            Spec::Milestone(_) | Spec::Unit(_) | Spec::Image(_) => Ok(Verdict::Unchanged),
        }
    }
}

fn removal_of(run: &Run, id: ResourceId) -> Removal {
    let resources = &run.resources;
    let units = run
        .watchers(&id)
        .map(|unit| ResourceId::new(Kind::Unit, unit));
    let mut obstructs = BTreeSet::new();
    for path in run.held_by(&id) {
        let above = path
            .ancestors()
            .filter_map(|above| resources.position_at(&above));
        let is_folder = |index: &usize| {
            matches!(
                resources[*index].spec,
                Spec::Entry(Entry {
                    content: Content::Folder,
                    ..
                })
            )
        };
        // A link that is in place already is no obstacle to what lay behind it.
        let is_in_place = |index: &usize| {
            let real = resources[*index]
                .spec
                .location()
                .and_then(|p| run.root.locate(p).ok());
            real.is_some_and(|real| real.is_symlink())
        };
        obstructs.extend(above.filter(|index| !is_folder(index) && !is_in_place(index)));
        if run
            .root
            .locate(path)
            .is_ok_and(|real| real.is_symlink() || real.is_file())
        {
            let below = resources
                .within(path)
                .filter(|r| r.spec.location() != Some(path));
            obstructs.extend(below.filter_map(|resource| resources.position(&resource.id)));
        }
    }
    Removal {
        change: removal::describe(run, &id),
        input_of: units.filter_map(|unit| resources.position(&unit)).collect(),
        obstructs: obstructs.into_iter().collect(),
        id,
    }
}

/// What was seen through a symlink that is about to change or go says nothing.
fn distrust_paths_that_will_move(run: &Run, plan: &mut Plan) {
    let mut moving: Vec<_> = plan
        .removals
        .iter()
        .flat_map(|r| r.obstructs.clone())
        .collect();
    for (resource, verdict) in run.resources.iter().zip(&plan.verdicts) {
        if let Spec::Entry(Entry {
            path,
            content: Content::Symlink(_),
            ..
        }) = &resource.spec
            && verdict.is_change()
        {
            moving.extend(
                run.resources
                    .within(path)
                    .filter_map(|r| run.resources.position(&r.id)),
            );
        }
    }
    for index in moving {
        if matches!(plan.verdicts[index], Verdict::Unchanged) {
            plan.verdicts[index] = Verdict::change(
                &run.resources[index],
                Action::Update,
                "a link above it changes",
            );
        }
    }
}
