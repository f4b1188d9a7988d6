//! Reading a running worker, and finding whether it can be adopted. Nothing here changes it.

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::programs::{self, Copied};
use crate::compat::kubeadm::running::{self, Worker};
use crate::config::profile::Layout;
use crate::config::saved::Loaded;
use crate::config::{Problems, yaml};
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
    let (kubelet, kubelet_path) = settled(&systemd, kubelet::UNIT, Layout::KUBELET_CONFIG).await?;
    let (runtime, runtime_path) = settled(&systemd, containerd::UNIT, containerd::CONFIG).await?;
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
    })
}

/// A service that a restart would leave as it is, and its program.
async fn settled(systemd: &Systemd, unit: &str, config: &str) -> Result<(RunningService, PathBuf)> {
    let Some(service) = RunningService::find(systemd, unit).await? else {
        let cause = format!(
            "{unit} does not run, and only a running worker with containerd can be adopted"
        );
        bail!(Problems::one(cause));
    };
    let restart = format!(
        "run `systemctl daemon-reload` and `systemctl restart {unit}`, and see that the node works"
    );
    let edited = service.edited_since_start(config);
    bail!(Problems::one(match service.program.clone() {
        None => format!("the program of {unit} was replaced after it started; {restart}"),
        Some(_) if !edited.is_empty() => {
            format!(
                "{} changed after {unit} started; {restart}",
                edited.join(" and ")
            )
        }
        Some(_) if service.needs_reload => {
            format!("systemd has not read the latest files of {unit}; {restart}")
        }
        Some(program) if service.command().as_ref() != Some(&program) => {
            let program = program.display();
            format!("the ExecStart of {unit} does not name {program} itself, by its path")
        }
        Some(program) => return Ok((service, program)),
    }))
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
