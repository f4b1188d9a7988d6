//! Taking away what the config no longer has.

use anyhow::{Context, Result};
use tokio::task::block_in_place;

use super::{hosts, image, immutable, sysctl_restore, unit, unit_restore};
use crate::engine::copies;
use crate::engine::ownership::{self, Found};
use crate::engine::releasing;
use crate::engine::report::{Action, Change};
use crate::engine::run::Run;
use crate::engine::state::{Detail, Event, Original};
use crate::host::pods;
use crate::host::systemd::{Activity, Job};
use crate::model::cni;
use crate::model::resource::{Kind, ResourceId};
use crate::types::{AbsolutePath, UnitName};

/// `None` if dropping it only makes nodeboot forget it, as with a file that was never written.
pub fn describe(run: &Run, id: &ResourceId) -> Option<Change> {
    let freed = Vec::from_iter(run.owned_by(id).iter().filter_map(|path| freed(run, path)));
    let state = run.state.get();
    let (action, detail) = match state.detail(id)? {
        Detail::Unit { supplied: true, .. } if run.root.is_live() => (Action::Remove, "stop it"),
        Detail::Image { .. } => (Action::Remove, "leave it to garbage collection"),
        _ if matches!(id.kind, Kind::Hosts | Kind::Immutable) => (Action::Remove, ""),
        _ if id.name == cni::TEMPLATE => (Action::Remove, "with the CNI config made from it"),
        _ if freed.is_empty() => return None,
        _ if !freed.contains(&Original::Nothing) => (Action::Restore, "as it was before nodeboot"),
        _ => (Action::Remove, "no longer in the config"),
    };
    Some(Change::new(id, action, detail))
}

/// What `path` returns to once its owner goes. `None` if it stays as it is.
fn freed(run: &Run, path: &AbsolutePath) -> Option<Original> {
    let owned = run.state.get().paths.get(path).cloned();
    let owned = owned.filter(|owned| owned.owners.len() == 1)?;
    match releasing::look_at(run, path, &owned) {
        Ok((Found::Original, _)) => None,
        Ok((Found::Foreign, real)) if real.is_symlink() || !real.is_dir() => {
            run.warn(releasing::left_in_place(path));
            None
        }
        Ok((Found::Ours(_) | Found::Doubtful | Found::Nothing, real)) => {
            let Ok(Some(fault)) = copies::fault(&run.root, path, &owned) else {
                return Some(owned.original);
            };
            run.warn(releasing::lost_original(path, &real, fault));
            ownership::is_generated(&real).then_some(Original::Nothing)
        }
        // The removal itself reports an error.
        _ => Some(owned.original),
    }
}

/// Returns the units, sysctls and paths of `ids` to how they were, and forgets them. It can be
/// repeated.
pub async fn apply(run: &Run, ids: &[&ResourceId]) -> Result<()> {
    let (mut restarts, mut pending_restarts) = (Vec::new(), Vec::new());
    for id in ids {
        let detail = run.state.get().detail(id).cloned();
        match detail {
            _ if id.kind == Kind::Hosts => block_in_place(|| hosts::write(run, &[]))?,
            _ if id.kind == Kind::Immutable => block_in_place(|| immutable::lift(run, &id.name))?,
            _ if id.name == cni::TEMPLATE => {
                block_in_place(|| pods::remove_generated_config(&run.root))?
            }
            _ if !run.root.is_live() => {}
            Some(Detail::Image { store, .. }) => image::unpin(run, &id.name, &store).await?,
            Some(Detail::Unit { supplied: true, .. }) => run_if_up(run, Job::Stop, id).await?,
            _ if unit_restore::ends(run, id) => run_if_up(run, Job::Stop, id).await?,
            // The system's own unit goes on running, without our drop-ins.
            Some(Detail::Unit { inputs, .. }) => {
                let name: UnitName = id.name.parse().map_err(anyhow::Error::msg)?;
                let goes = |input| ids.contains(&input) && still_owns_a_path(run, input);
                if inputs.iter().any(goes) {
                    pending_restarts.push(run.pending_restart(&name, None));
                }
                restarts.push((id, name));
            }
            _ => {}
        }
    }
    let paths = (ids.iter()).flat_map(|id| run.owned_by(id).iter().map(move |path| (*id, path)));
    pending_restarts.extend(ids.iter().flat_map(|id| run.pending_restarts(id)));
    block_in_place(|| releasing::release(run, paths.collect(), pending_restarts))?;
    // Only now, since a reboot would set the values again for as long as their files are there.
    block_in_place(|| sysctl_restore::restore(run, ids))?;
    for (id, name) in restarts.iter().filter(|(_, name)| !name.is_template()) {
        let status = run.systemd().await?.status(name).await?;
        if unit::is_pending_restart(run, name, &status) {
            // From here on a new invocation counts as the restart, even if we are killed meanwhile.
            let restart = run.pending_restart(name, Some(status.invocation));
            block_in_place(|| run.state.commit([restart]))?;
            run_if_up(run, Job::Restart, id).await?;
        }
    }
    for id in ids {
        unit_restore::resume(run, id).await?;
    }
    block_in_place(|| unit_restore::forget(run, ids))?;
    let forget = |id: &&ResourceId| {
        let unit = id.name.parse().ok().filter(|_| id.kind == Kind::Unit);
        [
            Event::Resource((*id).clone(), None),
            Event::Settled((*id).clone(), None),
        ]
        .into_iter()
        .chain(unit.map(|unit| Event::Restart(unit, None)))
    };
    block_in_place(|| run.state.commit(ids.iter().flat_map(forget)))
}

/// A rollback tries a removal again within its run, and the first try may have freed the paths.
fn still_owns_a_path(run: &Run, id: &ResourceId) -> bool {
    let state = run.state.get();
    let mut owned = run.owned_by(id).iter().filter_map(|it| state.paths.get(it));
    owned.any(|it| it.owners.contains(id))
}

async fn run_if_up(run: &Run, job: Job, unit: &ResourceId) -> Result<()> {
    // A template never runs.
    if unit.name.contains("@.") {
        return Ok(());
    }
    let systemd = run.reloaded_systemd().await?;
    if unit::is_this_daemon(systemd, unit).await {
        return Ok(());
    }
    let activity = systemd.status(&unit.name).await?.activity;
    // Stopping a failed unit clears it from the list of failures.
    if activity == Activity::Active || activity != Activity::Inactive && job == Job::Stop {
        (systemd.run(job, &unit.name).await).with_context(|| unit.to_string())?;
    }
    Ok(())
}
