//! The `NodeConfig` of a worker that joins as kubeadm would join it. No I/O.

use serde_json::{Value, json};

use super::discovery::{Cluster, Settings};
use super::join_config::{JoinConfiguration, NodeRegistration};
use super::kubelet::{self, Flags};
use super::patches::Patch;
use super::running::without_command;
use crate::host::running_service::UnitText;
use crate::model::join::CA;
use crate::model::kubelet::UNIT;
use crate::types::{AbsolutePath, Variables};

const SOCKET: &str = "unix:///var/run/containerd/containerd.sock";
const USUAL_RESOLV_CONF: &str = "/etc/resolv.conf";

/// What the machine adds to the JoinConfiguration.
pub struct Machine {
    pub hostname: Option<String>,
    pub resolv_conf: Option<AbsolutePath>,
    /// The text of `/etc/default/kubelet` or `/etc/sysconfig/kubelet`.
    pub variables: String,
    pub dropin: Option<UnitText>,
}

/// Generated flags lose to `kubeletExtraArgs`, and those come before `KUBELET_EXTRA_ARGS`.
fn flags(registration: &NodeRegistration, machine: &Machine) -> Result<Flags, String> {
    let mut flags = Flags::default();
    for (name, value) in registration.extra_args() {
        flags.add(name, value);
    }
    if !flags.0.contains_key("register-with-taints") {
        for taint in &registration.taints {
            let label = [&*taint.key, &*taint.value].join("=");
            let text = format!("{}:{}", label.trim_end_matches('='), taint.effect);
            flags.add("register-with-taints", &text);
        }
    }
    let variables = Variables::parse(&machine.variables);
    let extra = variables.get("KUBELET_EXTRA_ARGS").unwrap_or_default();
    if extra.contains(['"', '\'', '\\']) {
        return Err("KUBELET_EXTRA_ARGS has quotes or backslashes; use `kubeletExtraArgs`".into());
    }
    let extra = Flags::parse(&Vec::from_iter(extra.split_whitespace().map(String::from)));
    for (name, values) in extra.map_err(|it| format!("KUBELET_EXTRA_ARGS: {it}"))?.0 {
        values.iter().for_each(|value| flags.add(&name, value));
    }
    Ok(flags)
}

pub fn node_name(config: &JoinConfiguration, machine: &Machine) -> Result<String, String> {
    let registration = &config.node_registration;
    let flag = flags(registration, machine)?.take("hostname-override");
    let names = [
        flag,
        Some(registration.name.clone()),
        machine.hostname.clone(),
    ];
    let name = names.into_iter().flatten().find(|it| !it.trim().is_empty());
    let name = name.ok_or("this machine has no host name; give --node-name")?;
    Ok(name.trim().to_lowercase())
}

pub fn translate(
    config: &JoinConfiguration,
    cluster: &Cluster,
    settings: &Settings,
    patches: &[Patch],
    machine: &Machine,
) -> Result<Value, String> {
    let mut kubelet = settings.kubelet.clone();
    // Pods cannot reach systemd-resolved on the node's loopback address.
    let upstream = (machine.resolv_conf.as_ref()).filter(|it| it.as_str() != USUAL_RESOLV_CONF);
    if let Some(path) = upstream.filter(|_| kubelet["resolvConf"].is_null()) {
        kubelet["resolvConf"] = json!(path);
    }
    patches
        .iter()
        .try_for_each(|patch| patch.apply(&mut kubelet))?;
    let Value::Object(mut kubelet) = kubelet else {
        return Err("the patches leave no KubeletConfiguration".into());
    };
    let socket = match config.node_registration.cri_socket.as_str() {
        "" => SOCKET.into(),
        path if path.starts_with('/') => format!("unix://{path}"),
        url => url.into(),
    };
    kubelet.insert("containerRuntimeEndpoint".into(), socket.into());
    let mut flags = flags(&config.node_registration, machine)?;
    flags.take("hostname-override");

    let mut node = json!({
        "apiVersion": "nodeboot/v1",
        "kind": "NodeConfig",
        "defaults": {"kubelet": false},
        "daemon": {"coordinated": true},
        "node": {"name": node_name(config, machine)?},
        "cluster": {
            "endpoint": cluster.server,
            "ca": {"certificate": cluster.authority},
            "token": cluster.token.expose(),
        },
        "kubelet": kubelet::section(kubelet, flags)?,
    });
    if let Some(repository) = &settings.image_repository {
        node["cluster"]["imageRepository"] = json!(repository);
    }
    if let Some(path) = config.ca_cert_path.as_ref().filter(|it| it.as_str() != CA) {
        node["files"] = json!([{"path": path, "content": cluster.authority}]);
    }
    if let Some(dropin) = &machine.dropin {
        node["units"] = json!([{"name": UNIT, "dropins": [without_command(dropin)]}]);
    }
    Ok(node)
}
