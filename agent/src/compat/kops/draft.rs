//! The config that a translation writes.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::pending::Pending;
use crate::config::defaults::Defaults;
use crate::config::profile::{FlagsFile, Layout, Profile, Runtime, Settings};
use crate::config::saved::Loaded;
use crate::config::{Document, Problems};
use crate::types::{AbsolutePath, Known, Mode, UnitName};

pub const KUBELET_UNIT: &str = "kubelet.service";
pub const CONTAINERD_UNIT: &str = "containerd.service";
/// Only root reads it, and nobody writes it.
pub const READ_ONLY: Mode = Mode::from_bits(0o400);
pub const SYSCTLS_FILE: &str = "/etc/sysctl.d/99-k8s-general.conf";

/// Where a kOps node has the files that nodeboot generates. Hooks and add-ons know these paths.
const LAYOUT: Layout = Layout {
    kubelet_config: "/var/lib/kubelet/kubelet.conf",
    kubelet_flags: Some(FlagsFile {
        path: "/etc/sysconfig/kubelet",
        variable: "DAEMON_ARGS",
    }),
    credential_providers: "/var/lib/kubelet/credential-provider.conf",
    containerd_flags: Some(FlagsFile {
        path: "/etc/sysconfig/containerd",
        variable: "CONTAINERD_OPTS",
    }),
    sysctls: Some(SYSCTLS_FILE),
};

pub struct Draft {
    /// In the form that an operator would write, so that it passes the same checks.
    pub sections: Value,
    pub profile: Profile,
    pub pending: Pending,
    pub warnings: Vec<String>,
}

impl Draft {
    pub fn new(socket: AbsolutePath) -> Self {
        Self {
            sections: json!({
                "apiVersion": "nodeboot/v1",
                "kind": "NodeConfig",
                "daemon": {"enabled": false},
                "defaults": Defaults::all(false),
            }),
            profile: Profile {
                settings: Settings::AsGiven,
                layout: LAYOUT,
                runtime: Runtime::Preinstalled,
                containerd_socket: Some(socket),
                // kOps gives a provider only the region.
                has_public_provider_variables: true,
                ..Profile::default()
            },
            pending: Pending::default(),
            warnings: Vec::new(),
        }
    }

    /// Adds an item to one of the lists, and returns it for further settings.
    pub fn push(&mut self, section: &str, item: Value) -> &mut Value {
        let list = &mut self.sections[section];
        match list {
            Value::Array(items) => items.push(item),
            _ => *list = json!([item]),
        }
        let last = list.as_array().map_or(0, |items| items.len() - 1);
        &mut list[last]
    }

    /// A file. Unless everybody may read it, no diff shows it.
    pub fn file(&mut self, path: &str, content: impl AsRef<[u8]>, mode: Mode) -> &mut Value {
        let file = json!({
            "path": path, "mode": mode, "sensitive": !mode.is_world_readable(),
            "content": BASE64_STANDARD.encode(content), "encoding": "base64",
        });
        self.push("files", file)
    }

    pub fn dir(&mut self, path: &str) -> &mut Value {
        self.push("files", json!({"path": path, "directory": true}))
    }

    /// A file that everybody may read.
    pub fn public_file(&mut self, path: &str, content: impl AsRef<[u8]>) -> &mut Value {
        self.file(path, content, Mode::PUBLIC)
    }

    /// An entry of `units` with these `settings`.
    pub fn unit(&mut self, name: &str, mut settings: Value) -> &mut Value {
        settings["name"] = json!(name);
        self.push("units", settings)
    }

    /// A unit that is enabled and runs.
    pub fn service(&mut self, name: &str, content: &str) -> &mut Value {
        self.unit(name, json!({"content": content, "enabled": true}))
    }

    /// Has nodeboot start `then` only once `first` is up.
    pub fn order(&mut self, first: &str, then: &str) {
        let pair = (UnitName::known(first), UnitName::known(then));
        self.profile.unit_order.push(pair);
    }

    pub fn package(&mut self, name: &str) {
        let mut listed = self.sections["packages"].as_array().into_iter().flatten();
        if listed.all(|other| other != name) {
            self.push("packages", json!(name));
        }
    }

    /// An account that a pod runs as, and that owns its keys.
    pub fn user(&mut self, name: &str, uid: u32, home: Option<&str>) {
        let user = json!({"name": name, "uid": uid, "system": true, "shell": "/sbin/nologin", "home": home});
        self.push("users", user);
    }

    pub fn finish(self, name: &str) -> Result<(Loaded, Pending), Problems> {
        let document = Document {
            name: format!("{name}, as translated"),
            bytes: self.sections.to_string().into_bytes(),
        };
        let mut loaded = Loaded::parse(vec![document])?;
        loaded.profile = self.profile;
        self.pending.write_to(&mut loaded.profile);
        Ok((loaded, self.pending))
    }
}
