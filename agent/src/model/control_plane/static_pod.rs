//! What the three static pods have in common.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Member;
use crate::config::at;
use crate::config::components::{Component, Mount};
use crate::config::values::{AbsolutePath, Sha256};
use crate::config::versions::Program;
use crate::model::authorities::Authority;
use crate::model::formats::{self, CommandLine};
use crate::model::resource::{Entry, ResourceId, Spec};
use crate::model::{Builder, kubelet};
use crate::pki::LeafSpec;

/// A pod with a folder of its own, so that it sees no other's keys.
pub struct StaticPod {
    name: &'static str,
    pub flags: CommandLine,
    pub mounts: Vec<Mount>,
    pub annotations: BTreeMap<&'static str, String>,
    /// Files that must exist before it starts.
    pub needs: Vec<ResourceId>,
    /// Files that it reads only once. Their hash is in the pod, so that a change restarts it.
    pub reads_once: Vec<ResourceId>,
}

pub struct Health {
    pub port: u16,
    pub liveness: &'static str,
    pub readiness: &'static str,
}

impl StaticPod {
    pub fn new(name: &'static str) -> Self {
        let mut pod = Self {
            name,
            flags: CommandLine::default(),
            mounts: Vec::new(),
            annotations: BTreeMap::new(),
            needs: Vec::new(),
            reads_once: Vec::new(),
        };
        // A folder, since a mounted file would not show its replacement.
        pod.mount(&format!("/etc/kubernetes/{name}"), false);
        pod
    }

    pub fn mount(&mut self, path: &str, writable: bool) {
        let path = AbsolutePath::known(path);
        self.mounts.push(Mount { path, writable });
    }

    pub fn path(&self, file: &str) -> String {
        format!("/etc/kubernetes/{}/{file}", self.name)
    }

    /// Writes a file into the pod's folder, and returns its path.
    pub fn file(&mut self, file: &str, content: impl Into<Vec<u8>>, out: &mut Builder) -> String {
        self.reads_once
            .push(out.add(Entry::file(self.path(file), content)));
        self.path(file)
    }

    pub fn secret(&mut self, file: &str, content: impl Into<Vec<u8>>, out: &mut Builder) -> String {
        self.reads_once
            .push(out.add(Entry::secret(self.path(file), content)));
        self.path(file)
    }

    /// Issues a certificate into the pod's folder, and returns its path without the ending.
    /// Kubernetes reloads certificates, so a new one needs no restart.
    pub fn certificate(
        &mut self,
        stem: &str,
        by: &Authority,
        leaf: LeafSpec,
        out: &mut Builder,
    ) -> String {
        self.needs.push(by.issue(&self.path(stem), leaf, out));
        self.path(stem)
    }

    pub fn render(
        mut self,
        member: &Member,
        own: &Component,
        health: Health,
        cpu: &str,
        out: &mut Builder,
    ) {
        let version = member.config.version(Program::Kubelet);
        let default = version.map(|version| member.config.cluster.image(self.name, version));
        let image = own.image.as_ref().map(ToString::to_string).or(default);
        let image = image.ok_or("missing; the control plane's images depend on it");
        let Some(image) = out.checked(at!["versions", "kubernetes"], image) else {
            return;
        };
        self.mounts
            .retain(|ours| own.mounts.iter().all(|theirs| theirs.path != ours.path));
        self.mounts.extend(own.mounts.iter().cloned());
        // The operator's own files behind a mount count too.
        for mount in &own.mounts {
            self.reads_once.extend(
                out.resources
                    .within(&mount.path)
                    .map(|file| file.id.clone()),
            );
        }
        self.annotations
            .insert("nodeboot/inputs", fingerprint(&self.reads_once, out));

        // kubelet would expand `$(NAME)`, and turn `$$` into `$`.
        let flags = self
            .flags
            .with(&own.flags)
            .into_iter()
            .map(|flag| flag.replace('$', "$$"));
        let numbered = || {
            self.mounts
                .iter()
                .enumerate()
                .map(|(index, mount)| (format!("mount-{index}"), mount))
        };
        let probe = |path, period: u32, failures: u32| {
            json!({
                "httpGet": {"scheme": "HTTPS", "host": "127.0.0.1", "port": health.port, "path": path},
                "periodSeconds": period, "timeoutSeconds": 15, "failureThreshold": failures,
            })
        };
        let mut pod: Value = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": self.name,
                "namespace": "kube-system",
                "labels": {"component": self.name, "tier": "control-plane"},
                "annotations": self.annotations,
            },
            "spec": {
                "hostNetwork": true,
                "priorityClassName": "system-node-critical",
                // kubelet cannot look the class up before the API server runs.
                "priority": 2_000_001_000,
                "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
                "containers": [{
                    "name": self.name,
                    "image": image,
                    "command": Vec::from_iter([self.name.to_owned()].into_iter().chain(flags)),
                    "resources": {"requests": {"cpu": cpu}},
                    "startupProbe": probe(health.liveness, 2, 150),
                    "livenessProbe": probe(health.liveness, 10, 8),
                    "readinessProbe": probe(health.readiness, 2, 3),
                    "volumeMounts": Vec::from_iter(numbered().map(|(name, mount)| {
                        json!({"name": name, "mountPath": mount.path, "readOnly": !mount.writable})
                    })),
                }],
                "volumes": Vec::from_iter(numbered().map(|(name, mount)| {
                    json!({"name": name, "hostPath": {"path": mount.path}})
                })),
            },
        });
        pod["metadata"]["annotations"][crate::model::watched::REVISION] =
            json!(Sha256::of(pod.to_string().as_bytes()));
        let manifest = Entry::secret(format!("{}/{}.yaml", kubelet::MANIFESTS, self.name), "");
        let content = crate::model::resource::Content::Public(formats::yaml(&pod).into());
        out.add_after(
            Entry {
                content,
                ..manifest
            },
            [self.needs, self.reads_once].concat(),
        );
    }
}

fn fingerprint(files: &[ResourceId], out: &Builder) -> String {
    let specs = files
        .iter()
        .filter_map(|id| Some(&out.resources[out.resources.position(id)?].spec));
    let hashes = specs.filter_map(|spec| match spec {
        Spec::Entry(entry) => Some(Sha256::of(entry.content.bytes()?).to_string()),
        Spec::Asset(asset) => Some(asset.download.digest.to_string()),
        _ => None,
    });
    Sha256::of(hashes.collect::<String>().as_bytes()).to_string()
}
