//! What can be seen of a worker, one fact to a line, so that a comparison names what differs.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cluster::quick_start::differing_lines;
use crate::guest::Guest;
use crate::kubectl::Kubectl;

pub struct Facts(String);

impl Facts {
    /// The type, mode, owner, target and content of every file that an adoption could touch.
    pub fn of_files(guest: &Guest) -> Result<Self> {
        let script = r"shopt -s nullglob
            places=(/etc /opt /usr /var/{cache,lib}/nodeboot* /var/lib/kubelet/*.{yaml,env})
            find ${places[@]} -printf '%p %y %m %U:%G %l\n'
            find ${places[@]} -type f -exec cksum {} +";
        guest.run(script).map(Self)
    }

    /// The node's identity, and the settings that its kernel and its services run with.
    pub fn of_settings(kubectl: &Kubectl, guest: &Guest) -> Result<Self> {
        // Pods bring interfaces and connections. Of a container's sysctls, only these are its own.
        let script = r"sha256sum /var/lib/kubelet/pki/kubelet-client-current.pem
            sysctl --all --pattern '^net\.|panic|overcommit_memory|keys.root' | grep -v -e veth -e conntrack_count
            containerd=/proc/$(systemctl show containerd --value -p MainPID)
            cat $containerd/limits; $containerd/exe config dump
            systemctl show containerd -p TasksMax,OOMScoreAdjust,Delegate,KillMode";
        let mut lines = vec![guest.run(script)?];
        let name = guest.name();
        let node = kubectl.get(&format!("node/{name}"))?;
        flatten("uid", &node["metadata"]["uid"], &mut lines);
        let configz = kubectl.run(&format!("get --raw /api/v1/nodes/{name}/proxy/configz"))?;
        flatten("configz", &serde_json::from_str(&configz)?, &mut lines);
        Ok(Self(lines.join("\n")))
    }

    /// The ID and the process of each container that runs.
    pub fn of_containers(guest: &Guest) -> Result<Self> {
        let script = "ctr --namespace k8s.io tasks list | grep RUNNING | tr -s ' '";
        guest.run(script).map(Self)
    }

    /// What the real kubelet makes of `flags` and the config file that they name, with its defaults
    /// filled in. It must find no kubeconfig, and so ends once it has logged its settings.
    pub fn of_kubelet_with(guest: &Guest, flags: &str) -> Result<Self> {
        let log = guest
            .try_run(&format!("timeout 60 kubelet {flags} --v=5"))?
            .stderr;
        let config = log
            .split_once("configuration=<")
            .and_then(|(_, rest)| rest.split_once("\n >"));
        let (config, _) = config.with_context(|| format!("kubelet logged no config: {log}"))?;
        let mut lines = Vec::new();
        // kubelet takes an endpoint with no scheme for a Unix socket.
        let config = config.replace("\"unix:///", "\"/");
        flatten("config", &serde_json::from_str(&config)?, &mut lines);

        let help = guest.run("kubelet --help")?;
        let has_field = |name: &str| {
            let mut entries = help.split("\n      --");
            let entry = entries.find(|it| it.split([' ', '[']).next() == Some(name));
            entry.is_some_and(|it| it.contains("should be set via the config file"))
        };
        let logged = log
            .lines()
            .filter_map(|it| it.split_once("FLAG: --")?.1.split_once('='));
        for (name, value) in logged {
            match (name, value) {
                // It has no effect, and 1.35 no longer takes it.
                ("pod-infra-container-image", _) => {}
                ("hostname-override", r#""""#) => {
                    lines.push(format!("--{name}={:?}", guest.name()))
                }
                _ if has_field(name) => {}
                _ => lines.push(format!("--{name}={value}")),
            }
        }
        Ok(Self(lines.join("\n")))
    }

    /// Leaves out the facts that name any of `paths`.
    pub fn without(&self, paths: &[&str]) -> Self {
        let is_kept = |line: &&str| !paths.iter().any(|path| line.contains(path));
        Self(Vec::from_iter(self.0.lines().filter(is_kept)).join("\n"))
    }

    pub fn expect_same(&self, other: &Self) -> Result<()> {
        let differences = differing_lines(&self.0, &other.0);
        ensure!(differences.is_empty(), "these differ:\n{differences}");
        Ok(())
    }

    pub fn expect_among(&self, other: &Self) -> Result<()> {
        let is_gone = |line: &&str| other.0.lines().all(|it| it != *line);
        let gone = Vec::from_iter(self.0.lines().filter(is_gone));
        ensure!(gone.is_empty(), "{gone:#?} are not among:\n{}", other.0);
        Ok(())
    }

    pub fn expect_line(&self, line: &str) -> Result<()> {
        Self(line.into()).expect_among(self)
    }
}

fn flatten(path: &str, value: &Value, lines: &mut Vec<String>) {
    match value {
        Value::Object(fields) => {
            for (key, value) in fields {
                flatten(&format!("{path}.{key}"), value, lines);
            }
        }
        _ => lines.push(format!("{path}={value}")),
    }
}
