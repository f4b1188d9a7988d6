//! systemd over D-Bus.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::StreamExt;
use serde::Serialize;
use tokio::sync::broadcast;
use zbus::wire::{DynamicType, OwnedObjectPath, OwnedVariant};
use zbus::{Connection, Message, MessageStream};

use super::journal::last_log_lines;
use crate::model::resource::Readiness;
use crate::net::Deadline;
use crate::net::retry::{Fault, retry};

const SERVICE: &str = "org.freedesktop.systemd1";
const MANAGER_PATH: &str = "/org/freedesktop/systemd1";
const MANAGER: &str = "org.freedesktop.systemd1.Manager";
const UNIT: &str = "org.freedesktop.systemd1.Unit";
const SERVICE_UNIT: &str = "org.freedesktop.systemd1.Service";
const PROPERTIES: &str = "org.freedesktop.DBus.Properties";
const LOGIND: &str = "org.freedesktop.login1";
const SHUTTING_DOWN: &str = "org.freedesktop.login1.OperationInProgress";
const JOB_REMOVED: &str =
    "type='signal',interface='org.freedesktop.systemd1.Manager',member='JobRemoved'";
/// How often a slow job is checked for waiting on nodeboot itself.
const DEADLOCK_CHECK: Duration = Duration::from_millis(500);
/// A service that does not announce readiness must still be running after this time.
const STARTUP_GRACE: Duration = Duration::from_millis(250);

type Text = String;
type Path = OwnedObjectPath;
/// A unit in a listing. It starts with its name, description, load state, active state and substate.
type UnitRow = (Text, Text, Text, Text, Text, Text, Path, u32, Text, Path);

/// A job in a listing: its ID, unit, type and state, and the paths of the job and the unit.
type JobRow = (u32, Text, Text, Text, Path, Path);

pub struct Systemd {
    bus: Connection,
    /// The path and result of every job that ends.
    ended: broadcast::Sender<(OwnedObjectPath, String)>,
    listener: tokio::task::AbortHandle,
    deadline: Deadline,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Active,
    /// Starting, stopping, or waiting to be restarted after a crash.
    Changing,
    Inactive,
    Failed,
}

impl Activity {
    fn named(active_state: &str) -> Self {
        match active_state {
            "active" | "reloading" | "refreshing" => Self::Active,
            "inactive" => Self::Inactive,
            "failed" => Self::Failed,
            _ => Self::Changing,
        }
    }
}

pub struct UnitState {
    pub name: String,
    pub activity: Activity,
    /// Such as `activating (auto-restart)`.
    pub description: String,
}

#[derive(Debug)]
pub struct UnitStatus {
    pub activity: Activity,
    /// Different for every start.
    pub invocation: String,
    /// It ran to its end in this boot, as a oneshot service should.
    pub completed: bool,
    /// systemd reports it as started without waiting for a sign that it is ready.
    pub starts_blindly: bool,
}

/// A service that has a main process.
pub struct Service {
    pub pid: u32,
    pub started: SystemTime,
    pub kill_mode: String,
    pub file: String,
    pub dropins: Vec<String>,
    pub needs_reload: bool,
    /// The units that stop with it.
    pub dependents: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Job {
    Start,
    Restart,
    Stop,
}

#[derive(Debug, PartialEq)]
pub enum JobEnd {
    Done,
    /// It cannot run until this unit, which runs nodeboot, has finished.
    QueuedBehind(String),
}

pub fn is_running() -> bool {
    std::path::Path::new("/run/systemd/system").exists()
}

impl Drop for Systemd {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

impl Systemd {
    pub async fn connect(deadline: Deadline) -> Result<Self> {
        ensure!(
            is_running(),
            "systemd is not running here; use --root DIR to write units without starting them"
        );
        let what = "connecting to systemd over D-Bus (is dbus installed and running?)";
        let attempt = || async { Connection::system().await.map_err(Fault::transient) };
        let bus = retry(what, deadline, attempt).await.context(what)?;
        let signals = MessageStream::for_match_rule(JOB_REMOVED, &bus, None);
        let mut signals = deadline.wait(what, signals).await??;
        let (ended, _) = broadcast::channel(1024);
        let sender = ended.clone();
        // Signals that nobody reads would stall the connection, so one task reads them all.
        let listener = tokio::spawn(async move {
            while let Some(Ok(signal)) = signals.next().await {
                let fields = signal.body().deserialize();
                if let Ok::<(u32, _, String, _), _>((_, job, _, result)) = fields {
                    drop(sender.send((job, result)));
                }
            }
        });
        let systemd = Self {
            bus,
            ended,
            listener: listener.abort_handle(),
            deadline,
        };
        systemd.manager("Subscribe", &()).await?;
        Ok(systemd)
    }

    /// Has systemd read its unit files again.
    pub async fn reload(&self) -> Result<()> {
        self.manager("Reload", &()).await.map(drop)
    }

    pub async fn status(&self, unit: &str) -> Result<UnitStatus> {
        let path = self.path_of(unit).await?;
        let properties = self.properties(&path).await?;
        let service_type = match unit.ends_with(".service") {
            true => {
                let property = (SERVICE_UNIT, "Type");
                let reply = self.call(&path, PROPERTIES, "Get", &property).await?;
                String::try_from(reply.body().deserialize::<OwnedVariant>()?)?
            }
            false => String::new(),
        };
        let activity = Activity::named(&properties.get::<String>("ActiveState")?);
        let has_run = properties.get::<u64>("InactiveExitTimestampMonotonic")? > 0;
        Ok(UnitStatus {
            activity,
            invocation: hex::encode(properties.get::<Vec<u8>>("InvocationID")?),
            completed: service_type == "oneshot" && has_run && activity == Activity::Inactive,
            starts_blindly: matches!(service_type.as_str(), "simple" | "exec" | "idle"),
        })
    }

    /// Runs a job to its end. A failure quotes the unit's last log lines.
    pub async fn run(&self, job: Job, unit: &str) -> Result<JobEnd> {
        self.run_until(job, unit, Readiness::ByType).await
    }

    /// The same for a unit whose start may count sooner.
    pub async fn run_until(&self, job: Job, unit: &str, readiness: Readiness) -> Result<JobEnd> {
        let (method, verb) = match job {
            Job::Start => ("StartUnit", "start"),
            Job::Restart => ("RestartUnit", "restart"),
            Job::Stop => ("StopUnit", "stop"),
        };
        // A unit that crashed too often refuses to start. One that is not loaded needs no reset.
        drop(self.manager("ResetFailedUnit", &unit).await);
        let ended = self.ended.subscribe();
        let queued = self.manager(method, &(unit, "replace")).await;
        let queued = queued.with_context(|| format!("systemd will not {verb} it"))?;
        let path: OwnedObjectPath = queued.body().deserialize()?;
        let what = format!("waiting for {unit} to {verb}");
        let outcome = match self.deadline.wait(&what, self.follow(&path, ended)).await {
            Ok(Ok(JobEnd::Done)) if job != Job::Stop => self.confirm_running(unit, readiness).await,
            Ok(outcome) => outcome,
            Err(timeout) => Err(timeout),
        };
        match outcome {
            Err(cause) => Err(anyhow!("{cause:#}{}", last_log_lines(unit).await)),
            done => done,
        }
    }

    /// The state of each unit, as `systemctl list-units` shows it, from one call.
    pub async fn states(&self, units: &[&str]) -> Result<Vec<UnitState>> {
        let reply = self.manager("ListUnitsByNames", &units).await?;
        let rows: Vec<UnitRow> = reply.body().deserialize()?;
        let state = |(name, _, _, active, detail, _, _, _, job, _): UnitRow| {
            let (activity, detail) = match Activity::named(&active) {
                Activity::Inactive if job == "start" => (Activity::Changing, "its start is queued"),
                activity => (activity, &*detail),
            };
            let description = format!("{active} ({detail})");
            UnitState {
                name,
                activity,
                description,
            }
        };
        Ok(rows.into_iter().map(state).collect())
    }

    /// Whether systemd has any of these units in memory. The query itself loads none.
    pub async fn has_loaded_any(&self, units: &[&str]) -> Result<bool> {
        let any_state: &[&str] = &[];
        let reply = (self.manager("ListUnitsByPatterns", &(any_state, units))).await?;
        let rows: Vec<UnitRow> = reply.body().deserialize()?;
        Ok(rows.iter().any(|(_, _, load, ..)| load != "not-found"))
    }

    /// The files that the unit is loaded from. There are none unless it is well loaded, under this
    /// very name, and up to date.
    pub async fn files_of(&self, unit: &str) -> Result<BTreeSet<String>> {
        let properties = self.properties(&self.path_of(unit).await?).await?;
        let text = |name| properties.get::<String>(name);
        if text("Id")? != unit
            || text("LoadState")? != "loaded"
            || properties.get("NeedDaemonReload")?
        {
            return Ok(BTreeSet::new());
        }
        let dropins = properties.get::<Vec<String>>("DropInPaths")?;
        Ok(dropins.into_iter().chain([text("FragmentPath")?]).collect())
    }

    /// `None` unless it runs.
    pub async fn service(&self, name: &str) -> Result<Option<Service>> {
        let path = self.path_of(name).await?;
        let (unit, service) = (
            self.properties(&path).await?,
            self.properties_of(&path, SERVICE_UNIT).await?,
        );
        let list = |name| unit.get::<Vec<String>>(name);
        let found = Service {
            pid: service.get("MainPID")?,
            started: UNIX_EPOCH + Duration::from_micros(service.get("ExecMainStartTimestamp")?),
            kill_mode: service.get("KillMode")?,
            file: unit.get("FragmentPath")?,
            dropins: unit.get("DropInPaths")?,
            needs_reload: unit.get("NeedDaemonReload")?,
            dependents: [list("RequiredBy")?, list("BoundBy")?, list("ConsistsOf")?].concat(),
        };
        Ok((found.pid != 0).then_some(found))
    }

    /// When the unit last began to start, and when it was up, in the time since the kernel started.
    pub async fn start_times(&self, unit: &str) -> Result<Option<(Duration, Duration)>> {
        let properties = self.properties(&self.path_of(unit).await?).await?;
        let time = |name| properties.get(name).map(Duration::from_micros);
        let began = time("InactiveExitTimestampMonotonic")?;
        let up = time("ActiveEnterTimestampMonotonic")?;
        Ok((!began.is_zero() && up >= began).then_some((began, up)))
    }

    /// Reboots through logind, since kubelet stops its pods only for a shutdown that logind announces.
    pub async fn reboot(&self) -> Result<()> {
        let (path, interface) = ("/org/freedesktop/login1", "org.freedesktop.login1.Manager");
        let is_interactive = false;
        let call = (self.bus).call_method(
            Some(LOGIND),
            path,
            Some(interface),
            "Reboot",
            &is_interactive,
        );
        match (self.deadline.wait("waiting for logind to answer", call)).await? {
            Ok(_) => return Ok(()),
            // It is waiting for kubelet already.
            Err(zbus::Error::MethodError(name, ..)) if name.as_str() == SHUTTING_DOWN => {
                return Ok(());
            }
            Err(cause) => {
                log::warn!("rebooting without logind, so pods get no time to stop: {cause}")
            }
        }
        let job = ("reboot.target", "replace-irreversibly");
        (self.manager("StartUnit", &job).await.map(drop)).context("systemd will not reboot")
    }

    async fn path_of(&self, unit: &str) -> Result<OwnedObjectPath> {
        let reply = self.manager("LoadUnit", &unit).await?;
        Ok(reply.body().deserialize()?)
    }

    /// Queues the unit's start, and does not wait for it.
    pub async fn start_later(&self, unit: &str) -> Result<()> {
        let queued = self.manager("StartUnit", &(unit, "replace")).await;
        (queued.map(drop)).with_context(|| format!("systemd will not start {unit}"))
    }

    async fn follow(
        &self,
        job: &OwnedObjectPath,
        mut ended: broadcast::Receiver<(OwnedObjectPath, String)>,
    ) -> Result<JobEnd> {
        let id = job.rsplit('/').next().and_then(|id| id.parse().ok());
        let id: u32 = id.context("systemd gave a job without a number")?;
        let mut checks = tokio::time::interval(DEADLOCK_CHECK);
        let mut was_gone = false;
        checks.tick().await;
        loop {
            tokio::select! {
                biased;
                Ok((path, result)) = ended.recv() => if path == *job {
                    ensure!(result == "done", "its job ended with the result `{result}`");
                    return Ok(JobEnd::Done);
                },
                _ = checks.tick() => match self.waits_for_us(id).await {
                    Ok(Some(unit)) => return Ok(JobEnd::QueuedBehind(unit)),
                    Ok(None) => was_gone = false,
                    // The signal was lost, as when systemd is upgraded. The unit's state will tell.
                    Err(_) if was_gone => return Ok(JobEnd::Done),
                    Err(_) => was_gone = true,
                },
            }
        }
    }

    async fn confirm_running(&self, unit: &str, readiness: Readiness) -> Result<JobEnd> {
        let mut status = self.status(unit).await?;
        let first = status.invocation.clone();
        if status.starts_blindly && readiness == Readiness::ByType {
            tokio::time::sleep(STARTUP_GRACE).await;
            status = self.status(unit).await?;
        }
        let lasted = match status.activity {
            Activity::Active => status.invocation == first,
            // It finished well, or one of its conditions does not hold.
            Activity::Inactive => true,
            Activity::Changing | Activity::Failed => false,
        };
        ensure!(lasted, "it failed right after it started");
        Ok(JobEnd::Done)
    }

    /// The unit running nodeboot, if `job` is ordered after its start.
    async fn waits_for_us(&self, job: u32) -> Result<Option<String>> {
        let own = self.own_unit().await.unwrap_or_default();
        // cloud-init runs all its stages in one process, and their units only wait for it.
        let is_ours =
            |unit: &str| unit == own || own.starts_with("cloud-") && unit.starts_with("cloud-");
        let (mut ahead, mut seen) = (vec![job], BTreeSet::new());
        while let Some(id) = ahead.pop() {
            let reply = match self.manager("GetJobBefore", &id).await {
                Err(_) if id != job => continue,
                reply => reply?,
            };
            for (id, unit, _, state, ..) in reply.body().deserialize::<Vec<JobRow>>()? {
                if is_ours(&unit) && state == "running" {
                    return Ok(Some(unit));
                }
                ahead.extend(seen.insert(id).then_some(id));
            }
        }
        Ok(None)
    }

    /// The unit that this process belongs to.
    pub async fn own_unit(&self) -> Option<String> {
        let pid = std::process::id();
        let reply = self.manager("GetUnitByPID", &pid).await.ok()?;
        let path: OwnedObjectPath = reply.body().deserialize().ok()?;
        self.properties(&path).await.ok()?.get("Id").ok()
    }

    async fn properties(&self, unit: &str) -> Result<Properties> {
        self.properties_of(unit, UNIT).await
    }

    async fn properties_of(&self, unit: &str, interface: &str) -> Result<Properties> {
        let reply = self.call(unit, PROPERTIES, "GetAll", &interface).await?;
        Ok(Properties(reply.body().deserialize()?))
    }

    async fn manager(
        &self,
        method: &str,
        body: &(impl Serialize + DynamicType),
    ) -> Result<Message> {
        self.call(MANAGER_PATH, MANAGER, method, body).await
    }

    async fn call(
        &self,
        path: &str,
        interface: &str,
        method: &str,
        body: &(impl Serialize + DynamicType),
    ) -> Result<Message> {
        let call = (self.bus).call_method(Some(SERVICE), path, Some(interface), method, body);
        let what = format!("waiting for systemd to answer {method}");
        match self.deadline.wait(&what, call).await? {
            Err(zbus::Error::MethodError(_, Some(reason), _)) => Err(anyhow!(reason)),
            reply => reply.context(what),
        }
    }
}

struct Properties(HashMap<String, OwnedVariant>);

impl Properties {
    fn get<T: TryFrom<OwnedVariant>>(&self, name: &str) -> Result<T> {
        let value = self.0.get(name).and_then(|value| value.try_clone().ok());
        (value.and_then(|value| value.try_into().ok()))
            .with_context(|| format!("systemd did not report the unit's {name}"))
    }
}
