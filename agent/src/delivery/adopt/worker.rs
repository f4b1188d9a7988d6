//! Reading a running worker, and finding whether it can be adopted. Nothing here changes it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use super::programs::{self, Copied};
use crate::compat::kubeadm::running::{self, Worker};
use crate::config::profile::Layout;
use crate::config::saved::Loaded;
use crate::config::{Problems, yaml};
use crate::host::command::{self, command};
use crate::host::running_service::RunningService;
use crate::host::systemd::Systemd;
use crate::host::{self, Root, kubelet_credential};
use crate::model::watched::Watched;
use crate::model::{containerd, join, kubelet, unit_file};
use crate::net::Deadline;
use crate::node::api_access;
use crate::node::change::{probes, probing};
use crate::types::text;

const HEADER: &str =
    "# `nodeboot adopt` wrote this from the running worker. Later files override it.\n";
const CONTROL_PLANE: &str =
    "this is a control-plane node, which stays kubeadm's; adopt only workers";

pub struct RunningWorker {
    /// The text of its NodeConfig.
    pub config: String,
    pub programs: Vec<Copied>,
    pub unit_files: Vec<String>,
    pub flag_files: Vec<String>,
    pub runtime_state: PathBuf,
}

/// containerd's settings, with its defaults and its imports.
#[derive(Deserialize)]
struct Dump {
    state: PathBuf,
    #[serde(default)]
    imports: Vec<String>,
}

pub async fn read(root: &Root, deadline: Deadline) -> Result<RunningWorker> {
    let manifests = root.list(kubelet::MANIFESTS)?;
    if (manifests.iter()).any(|name| ["etcd.yaml", "kube-apiserver.yaml"].contains(&&**name)) {
        bail!(Problems::one(CONTROL_PLANE));
    }
    if host::facts::gather(root)?.os.has_read_only_usr() {
        let cause = "/usr is read-only here, so an upgraded worker could not be handed back";
        bail!(Problems::one(cause));
    }
    let systemd = Systemd::connect(deadline).await?;
    let (kubelet, kubelet_path) = restartable(&systemd, kubelet::UNIT).await?;
    let (runtime, runtime_path) = restartable(&systemd, containerd::UNIT).await?;
    refuse_unread(root, &kubelet, running::kubelet_files(&kubelet))?;
    // Only containerd knows what its imports come to.
    let dump = command::run(command(&runtime_path).args(["config", "dump"]), deadline).await;
    let dump = dump.context("containerd would not start again with its config")?;
    let dump: Dump = toml::from_str(&dump)
        .ok()
        .context("`containerd config dump` names no state")?;
    let imports =
        (dump.imports.iter()).map(|it| Path::new(containerd::CONFIG).with_file_name("").join(it));
    let imports = imports.map(|it| it.display().to_string());
    refuse_unread(
        root,
        &runtime,
        imports.chain([containerd::CONFIG.into()]).collect(),
    )?;
    let Some(name) = kubelet_credential::node_name(root) else {
        let path = join::CLIENT_CERTIFICATE;
        bail!(Problems::one(format!(
            "kubelet has no client certificate in {path}"
        )));
    };
    let programs = programs::find(&kubelet_path, &runtime_path, &runtime, deadline).await?;
    let settings = root.read(containerd::CONFIG)?.unwrap_or_default();
    let unreadable = |cause| Problems::one(format!("{}: {cause}", containerd::CONFIG));
    let config = running::translate(&Worker {
        name: &name,
        kubelet: &kubelet,
        kubelet_config: root.read(Layout::KUBELET_CONFIG)?.unwrap_or_default(),
        containerd: &runtime,
        containerd_config: text(&settings).map_err(unreadable)?.into(),
        assets: &Vec::from_iter(programs.iter().map(|it| it.asset.clone())),
    })?;
    let files = kubelet.files().chain(runtime.files());
    let files = files.filter(|file| unit_file::sets_command(&file.text));
    Ok(RunningWorker {
        config: HEADER.to_owned() + &yaml::to_string(&config),
        programs,
        unit_files: files.map(|file| file.path.clone()).collect(),
        flag_files: kubelet.environment_files(),
        runtime_state: dump.state.components().collect(),
    })
}

fn restart_first(unit: &str) -> String {
    format!(
        "run `systemctl daemon-reload` and `systemctl restart {unit}`, and see that the node works"
    )
}

/// A service that a restart would leave as it is, and its program.
async fn restartable(systemd: &Systemd, unit: &str) -> Result<(RunningService, PathBuf)> {
    let Some(service) = RunningService::find(systemd, unit).await? else {
        let cause = format!(
            "{unit} does not run, and only a running worker with containerd can be adopted"
        );
        bail!(Problems::one(cause));
    };
    let mut others = service.dependents.iter().filter(|it| *it != kubelet::UNIT);
    bail!(Problems::one(
        match (service.program.clone(), others.next()) {
            (None, _) => format!(
                "the program of {unit} was replaced after it started; {}",
                restart_first(unit)
            ),
            (_, Some(other)) => format!(
                "{other} requires {unit}, and would stop with it; stop that service, or have it use Wants="
            ),
            (Some(program), _) if service.command().as_ref() != Some(&program) => {
                let program = program.display();
                format!("the ExecStart of {unit} does not name {program} itself, by its path")
            }
            (Some(program), _) => return Ok((service, program)),
        }
    ))
}

/// Refuses a change that the restart would bring in unseen. `configs` may be patterns.
fn refuse_unread(root: &Root, service: &RunningService, configs: Vec<String>) -> Result<()> {
    let unit = &service.name;
    let edited = service.edited_since_start(root.glob(configs.iter().map(String::as_str))?);
    let cause = match edited.is_empty() {
        false => format!("{} changed after {unit} started", edited.join(" and ")),
        true if service.needs_reload => format!("systemd has not read the latest files of {unit}"),
        true => return Ok(()),
    };
    bail!(Problems::one(format!("{cause}; {}", restart_first(unit))))
}

/// Refuses a worker that is not well, since nothing would show afterwards that it is unharmed.
pub async fn check_state(root: &Root, loaded: &Loaded, watched: &Watched) -> Result<()> {
    if let Some(other) = containerd::other_runtime(&loaded.config, &loaded.profile) {
        bail!(Problems::one(format!(
            "kubelet uses the runtime at {other}, and not containerd"
        )));
    }
    let failures = probing::beyond_health(root, watched, None).await;
    if !failures.is_empty() {
        bail!(
            "only a healthy worker is adopted: {}",
            probes::describe(&failures)
        );
    }
    let (api, name) = api_access::connect(root, watched)?;
    if api
        .node(&name)
        .await?
        .is_some_and(|node| node.is_control_plane())
    {
        bail!(Problems::one(CONTROL_PLANE));
    }
    Ok(())
}
