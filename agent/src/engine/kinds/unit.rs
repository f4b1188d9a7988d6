//! Whether a unit is enabled and running, and restarting it exactly once when an input changes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use tokio::task::block_in_place;

use super::{Verdict, api_server_stop, tls_bootstrap, unit_restore};
use crate::engine::path_handover;
use crate::engine::releasing;
use crate::engine::report::{Action, Outcome};
use crate::engine::run::Run;
use crate::engine::state::{Detail, Event, Original};
use crate::engine::tree::{self, Placing, What};
use crate::host::command::{self, command};
use crate::host::enablement::UnitFiles;
use crate::host::fs;
use crate::host::systemd::{Activity, Job, JobEnd, Systemd, UnitStatus};
use crate::model::resource::{Check, Content, Entry, Need, Resource, ResourceId, Spec, Unit};
use crate::model::{agent, etcd, unit_file};
use crate::net::Deadline;
use crate::types::{AbsolutePath, UnitName};

const NOT_FOUND: &str =
    "there is no such unit; give its `content`, or install the package that has it";

pub fn detail(run: &Run, unit: &Unit) -> Detail {
    let mut names = [unit.name.clone()].into_iter().chain(unit.name.template());
    let planned = |name: UnitName| run.resources.at(&unit_file::path(&name))?.bytes();
    Detail::Unit {
        inputs: unit.inputs.iter().cloned().collect(),
        supplied: names.any(|name| planned(name).is_some()),
    }
}

/// What it takes to make the unit's links right.
#[derive(Default)]
struct Links {
    create: BTreeMap<AbsolutePath, AbsolutePath>,
    /// Links that nodeboot did not make, which come back if the unit is dropped from the config.
    hide: Vec<AbsolutePath>,
    /// Made or hidden for an earlier `[Install]` section or an earlier `enabled`.
    release: Vec<AbsolutePath>,
}

/// `None` if it is to be enabled but has no unit file.
fn links(
    run: &Run,
    resource: &Resource,
    unit: &Unit,
    dropped: &BTreeSet<&str>,
) -> Result<Option<Links>> {
    let files = UnitFiles {
        root: &run.root,
        planned: &run.resources,
        dropped,
    };
    let exists = |path: &AbsolutePath| anyhow::Ok(fs::inspect(&run.root.locate(path)?)?.is_some());
    let paths = run.owned_by(&resource.id);
    let mut links = Links::default();
    match unit.enabled {
        // The links that an earlier `enabled: false` took away come back.
        None => {
            for path in paths {
                let original = run.state.get().paths.get(path).map(|owned| owned.original);
                if original == Some(Original::Saved) && !exists(path)? {
                    links.release.push(path.clone());
                }
            }
        }
        Some(false) => links.hide = files.links_to_disable(&unit.name)?,
        Some(true) => {
            let Some(wanted) = files.links(&unit.name)? else {
                return Ok(None);
            };
            for fault in &wanted.faults {
                run.warn_about(&resource.id, fault);
            }
            let wanted = wanted.targets;
            let unwanted = paths.iter().filter(|path| !wanted.contains_key(path));
            links.release = unwanted.cloned().collect();
            for (link, target) in wanted {
                if exists(&link)? {
                    path_handover::inherit(run, &resource.id, &link);
                } else {
                    links.create.insert(link, target);
                }
            }
        }
    }
    Ok(Some(links))
}

pub fn is_pending_restart(run: &Run, unit: &UnitName, status: &UnitStatus) -> bool {
    let is_same = |invocation: &String| *invocation == status.invocation;
    let state = run.state.get();
    state.restarts.get(unit).is_some_and(|restart| {
        restart.boot == run.boot && restart.replacing.as_ref().is_none_or(is_same)
    })
}

/// The job that brings the unit to its wanted state. `stale` says that it runs on old inputs.
fn decide(
    wanted: Option<bool>,
    status: &UnitStatus,
    has_finished: bool,
    stale: bool,
) -> Option<Job> {
    let is_up = matches!(status.activity, Activity::Active | Activity::Changing);
    match wanted {
        Some(false) => is_up.then_some(Job::Stop),
        _ if is_up && stale => Some(Job::Restart),
        None => None,
        Some(true) if status.activity == Activity::Active => None,
        Some(true) if status.activity == Activity::Inactive && has_finished && !stale => None,
        Some(true) => Some(Job::Start),
    }
}

async fn job(
    run: &Run,
    resource: &Resource,
    unit: &Unit,
    changing: bool,
) -> Result<Option<(Job, UnitStatus)>> {
    if !run.root.is_live() || unit.name.is_template() {
        return Ok(None);
    }
    let systemd = run.systemd().await?;
    let status = systemd.status(&unit.name).await?;
    let has_finished = status.completed || run.is_settled(&resource.id);
    let stale = changing || is_pending_restart(run, &unit.name, &status);
    if unit_restore::resumes(run, unit, status.activity, stale) {
        return Ok(Some((Job::Start, status)));
    }
    Ok(match decide(unit.running, &status, has_finished, stale) {
        Some(Job::Start)
            if unit.need == Need::Optional && status.activity == Activity::Failed && !stale =>
        {
            let message = format!("it has failed; see `journalctl --unit {}`", unit.name);
            run.warn_about(&resource.id, &message);
            None
        }
        // The unit that runs us is up as far as it can be, and waiting for it would never end.
        Some(Job::Start)
            if status.activity == Activity::Changing
                && systemd.own_unit().await.as_deref() == Some(&*unit.name) =>
        {
            None
        }
        job => job.map(|job| (job, status)),
    })
}

/// `trigger` is an input that this run changes. `may_appear` says that a package or an asset could
/// yet bring the unit file. `dropped` has the paths of the files that this run removes.
pub async fn observe(
    run: &Run,
    resource: &Resource,
    unit: &Unit,
    trigger: Option<String>,
    may_appear: bool,
    dropped: &BTreeSet<&str>,
) -> Result<Verdict> {
    let linking = match links(run, resource, unit, dropped) {
        // A package or a changing input may lift a mask. If not, applying fails the same way.
        Err(_) if unit.enabled == Some(true) && (may_appear || trigger.is_some()) => {
            Some(Action::Enable)
        }
        Err(cause) => return Err(cause),
        Ok(None) if !run.root.is_live() && !may_appear => {
            let message = "not enabled, since the tree has no such unit yet";
            run.warn_about(&resource.id, message);
            return Ok(Verdict::Deferred);
        }
        Ok(None) if !may_appear => bail!(NOT_FOUND),
        Ok(None) => Some(Action::Enable),
        Ok(Some(links)) if !links.hide.is_empty() => Some(Action::Disable),
        Ok(Some(links)) => (links.create.len() + links.release.len() > 0).then_some(Action::Enable),
    };
    let job = job(run, resource, unit, trigger.is_some()).await?;
    let (action, reason) = match (job.map(|(job, _)| job), linking) {
        (None, None) => return Ok(Verdict::Unchanged),
        (None, Some(action)) => return Ok(Verdict::change(resource, action, "")),
        (Some(Job::Start), _) => (Action::Start, None),
        (Some(Job::Stop), _) => (Action::Stop, None),
        (Some(Job::Restart), _) => {
            let reason = trigger.map(|id| format!("{id} changes"));
            let earlier = || "pending from an earlier run".into();
            (Action::Restart, Some(reason.unwrap_or_else(earlier)))
        }
    };
    let linking = linking.map(|action| format!("and {action} it"));
    let detail = Vec::from_iter(reason.into_iter().chain(linking)).join(", ");
    Ok(Verdict::change(resource, action, detail))
}

/// Whether the config masks the unit.
pub fn is_masked(run: &Run, unit: &Unit) -> bool {
    let planned = run.resources.at(&unit_file::path(&unit.name));
    planned.is_some_and(|resource| {
        matches!(&resource.spec, Spec::Entry(Entry { content: Content::Symlink(to), .. }) if to == "/dev/null")
    })
}

/// Stops a unit while systemd still knows how. Once it is masked, a service has lost its
/// `ExecStop=`, and a running timer fails.
pub async fn stop_before_masking(run: &Run, resource: &Resource, unit: &Unit) -> Result<()> {
    if let Some((Job::Stop, _)) = job(run, resource, unit, false).await? {
        run.systemd().await?.run(Job::Stop, &unit.name).await?;
    }
    Ok(())
}

/// Tries the unit's new command line and config, with its new binary if one is `staged`.
pub async fn check(run: &Run, unit: &Unit, check: &Check, staged: Option<PathBuf>) -> Result<()> {
    if !run.root.is_live()
        || run.systemd().await?.status(&unit.name).await?.activity != Activity::Active
    {
        return Ok(());
    }
    let content = |id| run.resources.find(id)?.bytes();
    let input = check.input.as_ref().and_then(content).unwrap_or_default();
    let program = staged.unwrap_or_else(|| check.command.program.as_ref().into());
    (try_program(program, check, input, run.deadline).await)
        .context("it would not start with the new config, so it is left running as it is")
}

async fn try_program(
    program: PathBuf,
    check: &Check,
    input: &[u8],
    deadline: Deadline,
) -> Result<()> {
    let mut dry_run = command(program);
    dry_run
        .args(&check.command.arguments)
        .args(&check.arguments);
    // Not a pipe, since containerd reads its config twice if there is a key that it does not know.
    let mut file = File::from(memfd_create("config", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(input)?;
    file.rewind()?;
    let output = command::output(dry_run.stdin(file), deadline).await?;
    let said = String::from_utf8_lossy(&output.stderr);
    let is_expected = check.expected_error.is_some_and(|it| said.contains(it));
    if !output.status.success() && !is_expected {
        bail!("{}", command::describe_failure(&dry_run, &output));
    }
    Ok(())
}

pub async fn apply(run: &Run, resource: &Resource, unit: &Unit) -> Result<Outcome> {
    block_in_place(|| link(run, resource, unit))?;
    if run.root.is_live() {
        run.ready_systemd().await?;
    }
    let Some((job, status)) = job(run, resource, unit, false).await? else {
        return Ok(Outcome::Done);
    };
    if job == Job::Restart && *unit.name == *etcd::UNIT {
        api_server_stop::wait(&run.resources).await;
    }
    let has_new_certificate = match (&unit.tls_bootstrap, status.activity) {
        (Some(node), Activity::Inactive | Activity::Failed) => {
            tls_bootstrap::attempt(&run.root, node, run.deadline).await
        }
        _ => false,
    };
    // From here on a new invocation counts as the restart, even if we are killed meanwhile.
    let events = vec![
        run.pending_restart(&unit.name, Some(status.invocation)),
        Event::Settled(resource.id.clone(), None),
    ];
    block_in_place(|| run.state.commit(events))?;
    let systemd = run.systemd().await?;
    if is_this_daemon(systemd, &resource.id).await {
        return Ok(Outcome::Queued);
    }
    let end = systemd.run_until(job, &unit.name, unit.readiness).await;
    if has_new_certificate && end.is_err() {
        tls_bootstrap::undo(&run.root);
    }
    let end = match end {
        Err(cause) if unit.need == Need::Optional => {
            run.warn_about(&resource.id, &format!("{cause:#}"));
            JobEnd::Done
        }
        // The config does not ask for it to run.
        Err(cause) if job == Job::Start && unit.running.is_none() => {
            run.warn_about(&resource.id, &unit_restore::failed_to_resume(&cause));
            JobEnd::Done
        }
        end => end?,
    };
    if job != Job::Stop {
        block_in_place(|| unit_restore::note_started(run, &unit.name))?;
    }
    if let JobEnd::QueuedBehind(own) = end {
        let message = format!(
            "it is ordered after {own}, which runs nodeboot, so systemd starts it afterwards"
        );
        run.warn_about(&resource.id, &message);
        return Ok(Outcome::Queued);
    }
    // systemd forgets a finished unit that nothing refers to.
    if job != Job::Stop && systemd.status(&unit.name).await?.activity == Activity::Inactive {
        block_in_place(|| run.settle(&resource.id))?;
    }
    block_in_place(|| run.state.commit([Event::Restart(unit.name.clone(), None)]))?;
    Ok(Outcome::Done)
}

/// Stopping the daemon would cut short the run that it is making, so it ends by itself afterwards.
pub async fn is_this_daemon(systemd: &Systemd, unit: &ResourceId) -> bool {
    *unit == agent::daemon() && systemd.own_unit().await.as_ref() == Some(&unit.name)
}

fn link(run: &Run, resource: &Resource, unit: &Unit) -> Result<()> {
    // A unit's dropped inputs are gone by now.
    let links = match links(run, resource, unit, &BTreeSet::new())? {
        Some(links) => links,
        None if run.root.is_live() => bail!(NOT_FOUND),
        None => Links::default(),
    };
    let owner = &resource.id;
    let created = (links.create.iter()).map(|(path, to)| (path, What::Symlink(to.as_str())));
    let hidden = links.hide.iter().map(|path| (path, What::Nothing));
    let placings: Vec<_> = (created.chain(hidden))
        .map(|(path, what)| Placing { owner, path, what })
        .collect();
    let record = run.record(resource, detail(run, unit));
    tree::place(run, &placings, Vec::from_iter(record))?;
    let released = links.release.iter().map(|path| (owner, path));
    releasing::release(run, released.collect(), Vec::new())
}

#[cfg(test)]
mod tests {
    use super::*;
    use Activity::{Active, Changing, Failed, Inactive};

    #[test]
    fn a_unit_gets_the_one_job_that_it_needs() {
        // Wanted, activity, has finished, stale, job.
        let table = [
            (Some(true), Active, false, false, None),
            (Some(true), Active, false, true, Some(Job::Restart)),
            (Some(true), Changing, false, false, Some(Job::Start)),
            (Some(true), Failed, true, false, Some(Job::Start)),
            (Some(true), Inactive, false, true, Some(Job::Start)),
            (Some(true), Inactive, true, false, None),
            (Some(true), Inactive, true, true, Some(Job::Start)),
            (None, Active, false, true, Some(Job::Restart)),
            (None, Inactive, false, true, None),
            (Some(false), Active, false, true, Some(Job::Stop)),
            (Some(false), Failed, false, true, None),
        ];
        for row @ (wanted, activity, has_finished, stale, job) in table {
            let status = UnitStatus {
                activity,
                invocation: String::new(),
                completed: false,
                starts_blindly: false,
            };
            assert_eq!(decide(wanted, &status, has_finished, stale), job, "{row:?}");
        }
    }
}

#[tokio::test]
async fn a_check_reads_the_new_config_and_passes_on_the_expected_error_alone() {
    let script = "read -r line; echo \"$line\" >&2; exit 1";
    let check = Check {
        command: crate::model::resource::Command {
            program: AbsolutePath::known("/bin/sh"),
            arguments: vec!["-c".into()],
        },
        arguments: vec![script.into()],
        input: None,
        expected_error: Some("no lock"),
    };
    let tried = async |input| try_program("/bin/sh".into(), &check, input, Deadline::NEVER).await;
    tried(b"no lock\n".as_slice()).await.unwrap();
    let refusal = tried(b"bad field\n".as_slice()).await.unwrap_err();
    assert!(refusal.to_string().contains("bad field"), "{refusal}");
}
