//! What the three static pods have in common.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::{ControlPlaneNode, manifest, mounts};
use crate::config::at;
use crate::config::components::OwnFlags;
use crate::config::pod::{Health, HostMount, Pod};
use crate::model::authorities::Authority;
use crate::model::command_line::CommandLine;
use crate::model::resource::{Entry, ResourceId};
use crate::model::{Builder, kubelet};
use crate::pki::LeafSpec;
use crate::types::{AbsolutePath, Mode, STRONG_CIPHER_SUITES};

/// A pod with a directory of its own, so that it sees no other's keys.
pub struct StaticPod {
    name: &'static str,
    pub flags: CommandLine,
    /// The operator's. Those that are not merged into `flags` replace them by name.
    pub own: OwnFlags,
    pub variables: Vec<(String, String)>,
    pub mounts: Vec<HostMount>,
    pub annotations: BTreeMap<&'static str, String>,
    /// Files that must exist before it starts.
    pub needs: Vec<ResourceId>,
    /// Files that it reads only once. Their hash is in the pod, so that a change restarts it.
    pub reads_once: Vec<ResourceId>,
}

impl StaticPod {
    pub fn new(own: &OwnFlags) -> Self {
        let name = own.program.name();
        let mut pod = Self {
            name,
            flags: CommandLine::default(),
            own: own.clone(),
            variables: Vec::new(),
            mounts: Vec::new(),
            annotations: BTreeMap::new(),
            needs: Vec::new(),
            reads_once: Vec::new(),
        };
        // The versions before TLS 1.2 have none of them.
        let oldest = own.get("tls-min-version");
        if !matches!(oldest, Some("VersionTLS10" | "VersionTLS11")) {
            (pod.flags).set_list("tls-cipher-suites", STRONG_CIPHER_SUITES);
        }
        // A directory, since a mounted file would not show its replacement.
        pod.mount(&format!("/etc/kubernetes/{name}"), false);
        pod
    }

    pub fn mount(&mut self, path: &str, writable: bool) {
        HostMount::add(&mut self.mounts, path, writable);
    }

    /// Adds the operator's mounts to nodeboot's, which must all be there.
    pub fn mount_own(&mut self, node: &ControlPlaneNode, out: &mut Builder) {
        mounts::add(self, self.own.program.of(node.plane), out);
    }

    /// Sets a comma-separated flag to the operator's items, and then those of `ours` that they lack.
    pub fn merge(&mut self, name: &str, ours: &[&str]) {
        let mut items = self.own.items(name);
        items.extend(ours);
        let mut seen = BTreeSet::new();
        items.retain(|item| seen.insert(*item));
        self.flags.set_list(name, items);
        self.own.take(name);
    }

    /// Adds the operator's values of a repeated flag to nodeboot's.
    fn append(&mut self, name: &str) {
        for value in self.own.take(name) {
            self.flags.repeat(name, value);
        }
    }

    pub fn path(&self, file: &str) -> String {
        format!("/etc/kubernetes/{}/{file}", self.name)
    }

    /// Writes a file into the pod's directory, and returns its path.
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

    /// Issues a certificate into the pod's directory, and returns its path without the ending.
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
        node: &ControlPlaneNode,
        health: Option<Health>,
        cpu: &str,
        out: &mut Builder,
    ) {
        let own = self.own.program.of(node.plane);
        let image = node.config.kubernetes_image(self.name, own.image.as_ref());
        let image = image.ok_or("missing; the control plane's images depend on it");
        let Some(image) = out.checked(at!["versions", "kubernetes"], image) else {
            return;
        };
        self.append("tls-sni-cert-key");
        self.append("service-account-key-file");

        // kubelet would expand `$(NAME)`, and turn `$$` into `$`.
        let escaped = |text: String| text.replace('$', "$$");
        let flags = self.flags.with(&self.own.to_flags());
        let flags = flags.into_iter().map(escaped);
        let mut container = json!({"resources": {"requests": {"cpu": cpu}}});
        if !self.variables.is_empty() {
            container["env"] = (self.variables.into_iter())
                .map(|(name, value)| json!({"name": name, "value": escaped(value)}))
                .collect();
        }
        let command = [self.name.to_owned()].into_iter().chain(flags).collect();
        let path = AbsolutePath::known(format!("{}/{}.yaml", kubelet::MANIFESTS, self.name));

        let labels = [("component", self.name), ("tier", "control-plane")];
        let pod = Pod {
            mounts: self.mounts,
            labels: labels.map(|(key, value)| (key, value.into())).into(),
            annotations: self.annotations,
            health,
            container,
            spec: json!({
                "priorityClassName": "system-node-critical",
                // kubelet cannot look the class up before the API server runs.
                "priority": 2_000_001_000,
                "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            }),
            ..Pod::new(self.name, path, Mode::PRIVATE, image, command)
        };
        manifest::render(&pod, self.needs, self.reads_once, out);
    }
}
