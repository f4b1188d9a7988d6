//! What `apply` does before and after its steps.

use std::time::Instant;

use anyhow::Result;
use caps::Capability;
use tokio::task::block_in_place;

use super::execute::Executed;
use super::kinds::{Verdict, certificate, entry, image, removal, unit};
use super::plan::Plan;
use super::report::Outcome;
use super::run::Run;
use super::state::{Detail, Event};
use super::tree;
use crate::host::{account_expiry, capabilities, fs, reset_cleanup};
use crate::model::resource::{Need, ResourceId, Spec};
use crate::model::users;
use crate::stored::files::{self, STATE_DIR};
use crate::types::AbsolutePath;

/// Removes what a killed run left half written.
pub fn sweep(run: &Run) -> Result<()> {
    let dirs = run.state.get().scratch.clone();
    let own = [STATE_DIR, files::ORIGINALS.path, files::GENERATIONS.path];
    for dir in dirs.iter().map(|dir| dir.as_str()).chain(own) {
        fs::sweep(&run.root.follow(dir)?)?;
    }
    run.fetcher.cache().sweep()
}

/// Records the accounts and credentials that exist, before units create more that look the same.
pub fn note_existing(run: &Run) -> Result<()> {
    let kubelet = ResourceId::unit("kubelet.service");
    if run.resources.has(&kubelet) && run.state.get().detail(&kubelet).is_none() {
        reset_cleanup::record_earlier_credentials(&run.root)?;
    }
    let accounts = run.resources.at(&AbsolutePath::known(users::ACCOUNTS));
    let list = accounts.and_then(|it| it.bytes()).unwrap_or_default();
    account_expiry::record_new_accounts(&run.root, &String::from_utf8_lossy(list))
}

pub fn require_capabilities(run: &Run, plan: &Plan) -> Result<()> {
    let all = run.resources.iter().zip(&plan.verdicts);
    for (resource, _) in all.filter(|(_, verdict)| verdict.is_change()) {
        let needed = match &resource.spec {
            Spec::Module(module) if module.need == Need::Required => Capability::CAP_SYS_MODULE,
            Spec::Sysctl(sysctl) if sysctl.key.starts_with("net.") => Capability::CAP_NET_ADMIN,
            Spec::SwapOff => Capability::CAP_SYS_ADMIN,
            Spec::Immutable(_) => Capability::CAP_LINUX_IMMUTABLE,
            _ => continue,
        };
        capabilities::require(&[needed], &format!("for {}", resource.id))?;
    }
    Ok(())
}

/// Records the resources that needed no work as this config's, and clears their pending restarts.
pub fn note_unchanged(run: &Run, plan: &Plan) {
    for (resource, verdict) in run.resources.iter().zip(&plan.verdicts) {
        if !matches!(verdict, Verdict::Unchanged) {
            continue;
        }
        let detail = match &resource.spec {
            Spec::Entry(spec) => entry::detail(spec),
            Spec::Image(spec) => image::detail(spec),
            Spec::HostsBlock(_) => Detail::Plain,
            Spec::Certificate(_) | Spec::PinnedCa(_) => {
                run.state.note(certificate::record(run, resource));
                continue;
            }
            Spec::Unit(spec) => {
                if run.root.is_live() && run.state.get().restarts.contains_key(&spec.name) {
                    run.state.note([Event::Restart(spec.name.clone(), None)]);
                }
                unit::detail(run, spec)
            }
            _ => continue,
        };
        run.state.note(run.record(resource, detail));
    }
}

pub async fn prune_remaining(run: &Run, plan: &Plan, executed: &mut Executed) -> Result<()> {
    let started = Instant::now();
    let rest: Vec<_> = (plan.removals.iter())
        .filter(|removal| !executed.progress.contains_key(&removal.id))
        .collect();
    let ids: Vec<_> = rest.iter().map(|removal| &removal.id).collect();
    let removed = removal::apply(run, &ids).await;
    let outcome = (removed.as_ref()).map_or(Outcome::Failed, |()| Outcome::Done);
    for change in rest.iter().filter_map(|removal| removal.change.as_ref()) {
        executed.end(&change.resource, Some(change), started, outcome);
    }
    note_released(run, plan);
    removed
}

/// Takes this run's config locations off the resources that stay without them.
pub fn note_released(run: &Run, plan: &Plan) {
    for id in &plan.released {
        let mut record = run.state.get().resources.get(id).cloned();
        if let Some(record) = &mut record {
            record.scopes.remove(&run.scope);
        }
        run.state.note([Event::Resource(id.clone(), record)]);
    }
}

/// Reloads systemd if that is pending, removes empty directories, and saves the state.
pub async fn close(run: &Run) -> Result<()> {
    let (mut reloaded, mut tidied) = (Ok(()), Ok(()));
    if run.root.is_live() && run.state.get().reload_pending {
        // Files for a machine whose systemd is not running are read when it starts.
        if crate::host::systemd::is_running() {
            reloaded = run.reloaded_systemd().await.map(drop);
        }
        run.state.note([Event::ReloadPending(reloaded.is_err())]);
    }
    if !run.state.get().scratch.is_empty() {
        tidied = block_in_place(|| tree::remove_spare_dirs(run, &AbsolutePath::known("/")));
        run.state.note([Event::Swept]);
    }
    (block_in_place(|| run.state.close()).and(reloaded)).and(tidied)
}
