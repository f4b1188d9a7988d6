//! The `NodeConfig` that equals a running worker. No I/O.

use std::path::Path;

use serde_json::{Value, json};

use super::kubelet::{self, Flags};
use crate::config::assets::Asset;
use crate::config::defaults::Defaults;
use crate::config::kubelet::Kubelet;
use crate::config::profile::Layout;
use crate::config::versions::Program;
use crate::config::{Problems, yaml};
use crate::host::running_service::{RunningService, UnitText};
use crate::model::{containerd, join, unit_file};
use crate::types::quoted;

pub struct Worker<'a> {
    /// From kubelet's certificate.
    pub name: &'a str,
    pub kubelet: &'a RunningService,
    pub kubelet_config: Vec<u8>,
    pub containerd: &'a RunningService,
    /// Empty if there is none.
    pub containerd_config: String,
    /// The copies of its programs.
    pub assets: &'a [Asset],
}

/// Refuses, each by its name, whatever the config could not say.
pub fn translate(worker: &Worker) -> Result<Value, Problems> {
    let mut refusals = Vec::new();
    let mut noted = |outcome: Result<Value, Vec<String>>| {
        outcome.map_err(|causes| refusals.extend(causes)).ok()
    };
    let version = |program: Program| {
        let mut assets = worker.assets.iter();
        assets
            .find(|it| *it.name == *program.asset())?
            .version
            .as_ref()
    };
    let config = json!({
        "apiVersion": "nodeboot/v1",
        "kind": "NodeConfig",
        // With these given, no default of a later `lock` replaces a program unasked.
        "versions": {
            "kubernetes": version(Program::Kubelet),
            "containerd": version(Program::Containerd),
            "runc": version(Program::Runc).map_or(json!("none"), |it| json!(it)),
            "cni": "none",
        },
        "assets": worker.assets,
        "defaults": Defaults::all(false),
        "network": {"firewall": {"manage": false}},
        "daemon": {"coordinated": true},
        "node": {"name": worker.name},
        "kubelet": noted(kubelet_section(worker)),
        "containerd": noted(containerd_section(worker)),
        "units": [noted(unit(worker.containerd)), noted(unit(worker.kubelet))],
    });
    match refusals.is_empty() {
        true => Ok(config),
        false => Err(refusals.into_iter().flat_map(Problems::one).collect()),
    }
}

/// Patterns for the files that kubelet takes settings from when it starts.
pub fn kubelet_files(kubelet: &RunningService) -> Vec<String> {
    let mut flags = Flags::parse(&kubelet.arguments).unwrap_or_default();
    let mut path = |flag| {
        Some(glob::Pattern::escape(
            flags.take(flag)?.trim_end_matches('/'),
        ))
    };
    let dropins = path("config-dir").map(|dir| dir + "/*.conf");
    let files = [
        path("config"),
        path("image-credential-provider-config"),
        dropins,
    ];
    files.into_iter().flatten().collect()
}

fn kubelet_section(worker: &Worker) -> Result<Value, Vec<String>> {
    const PATH: &str = Layout::KUBELET_CONFIG;
    let flags = Flags::parse(&worker.kubelet.arguments);
    let mut flags = flags.map_err(|cause| vec![format!("kubelet's argument {cause}")])?;
    if flags.take("config").as_deref() != Some(PATH) || !flags.0.contains_key("kubeconfig") {
        let cause = format!("kubelet runs without kubeadm's --config={PATH} or --kubeconfig");
        return Err(vec![cause]);
    }
    // `node.name` has it.
    flags.take("hostname-override");
    let document = yaml::last_document(worker.kubelet_config.clone());
    let Value::Object(config) = document.map_err(|cause| vec![format!("{PATH}: {cause}")])? else {
        return Err(vec![format!("{PATH} has no KubeletConfiguration")]);
    };
    let mut refusals = Vec::new();
    let certificates = flags.0.get("cert-dir").and_then(|it| it.last());
    if certificates.is_some_and(|dir| !Path::new(join::CLIENT_CERTIFICATE).starts_with(dir)) {
        refusals.push("kubelet's --cert-dir is not kubeadm's".into());
    }
    let section = kubelet::section(config, flags).map_err(|cause| vec![cause])?;
    let typed = serde_json::from_value::<Kubelet>(section.clone());
    let typed = typed.map_err(|cause| vec![format!("kubelet's flags: {cause}")])?;
    refusals.extend(typed.unknown_settings().map(|name| {
        format!(
            "nodeboot does not know kubelet's setting {}; remove it",
            quoted(&name)
        )
    }));
    refusals.is_empty().then_some(section).ok_or(refusals)
}

fn containerd_section(worker: &Worker) -> Result<Value, Vec<String>> {
    let (service, mut refusals) = (worker.containerd, Vec::new());
    let arguments = service.arguments.join(" ").replacen('=', " ", 1);
    let usual = ["--config", "-c"].map(|flag| format!("{flag} {}", containerd::CONFIG));
    if !arguments.is_empty() && !usual.contains(&arguments) {
        refusals.push(format!(
            "containerd runs with the arguments {}; move those settings into {}",
            quoted(&service.arguments.join(" ")),
            containerd::CONFIG
        ));
    }
    if service.kill_mode != "process" {
        let cause = "containerd.service lacks KillMode=process";
        refusals.push(format!("{cause}, so its restart would end every container"));
    }
    // An empty `wholeConfig` stands for none.
    let text = match worker.containerd_config.as_str() {
        "" => "# containerd runs on its own defaults.\n",
        text => text,
    };
    (refusals.is_empty().then(|| json!({"wholeConfig": text}))).ok_or(refusals)
}

/// The unit's own file, so that no setting of nodeboot's unit comes in.
fn unit(service: &RunningService) -> Result<Value, Vec<String>> {
    let name = &service.name;
    let own_dir = format!("{name}.d");
    let mut replacements = Vec::new();
    for dropin in (service.dropins.iter()).filter(|it| unit_file::sets_command(&it.text)) {
        let path = Path::new(&dropin.path);
        if !path.parent().is_some_and(|dir| dir.ends_with(&own_dir)) {
            let path = path.display();
            return Err(vec![format!("{path} sets ExecStart for several units")]);
        }
        replacements.push(without_command(dropin));
    }
    Ok(json!({"name": name, "content": service.unit.text, "dropins": replacements}))
}

/// A drop-in of the same name hides the original, whose `ExecStart` would override nodeboot's.
pub(super) fn without_command(dropin: &UnitText) -> Value {
    let name = dropin.path.rsplit('/').next();
    let note = "# nodeboot has taken the command out. Its flags are in the node's config.";
    let content = format!("{note}\n{}", unit_file::without_command(&dropin.text));
    json!({"name": name, "content": content})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(name: &str, line: &str) -> RunningService {
        let file = |path: String, text: &str| UnitText {
            path,
            text: text.into(),
        };
        RunningService {
            name: name.into(),
            unit: file(format!("/lib/{name}"), "[Service]\nExecStart=/a\n"),
            dropins: vec![
                file(
                    format!("/lib/{name}.d/1.conf"),
                    "[Service]\nNice=1\nExecStart=\n",
                ),
                file(
                    format!("/etc/{name}.d/2.conf"),
                    "[Service]\nExecStartPre=/b\n",
                ),
            ],
            kill_mode: "process".into(),
            program: None,
            arguments: line.split_whitespace().map(String::from).collect(),
            search_path: Vec::new(),
            needs_reload: false,
            dependents: Vec::new(),
            started: std::time::UNIX_EPOCH,
        }
    }

    fn translated(flags: &str, config: &str, containerd: &RunningService) -> Result<Value, String> {
        let line = format!(
            "--config {} --kubeconfig=/k {flags}",
            Layout::KUBELET_CONFIG
        );
        let worker = Worker {
            name: "w1",
            kubelet: &service("kubelet.service", &line),
            kubelet_config: config.into(),
            containerd,
            containerd_config: String::new(),
            assets: &[],
        };
        translate(&worker).map_err(|problems| problems.to_string())
    }

    #[test]
    fn only_a_dropin_that_sets_the_command_is_replaced() {
        let containerd = service("containerd.service", "--config=/etc/containerd/config.toml");
        let config = translated("--hostname-override=W1", "maxPods: 5", &containerd).unwrap();
        let kubelet = json!({"config": {"maxPods": 5}, "flags": {"kubeconfig": "/k"}});
        assert_eq!(config["kubelet"], kubelet);
        let dropins = config["units"][1]["dropins"].as_array().unwrap();
        assert_eq!((dropins.len(), &dropins[0]["name"]), (1, &json!("1.conf")));
        assert!(
            dropins[0]["content"]
                .as_str()
                .unwrap()
                .ends_with("\n[Service]\nNice=1\n")
        );
    }

    #[test]
    fn all_that_is_not_understood_is_named_at_once() {
        let mut containerd = service("containerd.service", "--root /data");
        containerd.kill_mode = "control-group".into();
        let said = translated("--brand-new=1", "alsoNew: 1", &containerd).unwrap_err();
        for name in ["--brand-new", "alsoNew", "--root /data", "KillMode=process"] {
            assert!(said.contains(name), "{said}");
        }
        let said = translated("--config=/etc/other.yaml", "{}", &containerd).unwrap_err();
        assert!(said.contains(Layout::KUBELET_CONFIG), "{said}");
    }
}
