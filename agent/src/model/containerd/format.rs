//! The versions of `config.toml`, and where each keeps a setting.

use serde_json::{Value, json};

use crate::types::{Fragment, Version};

/// In version 2 all of CRI is under this name. Later ones keep only the server's settings there.
pub const CRI_SERVER: &str = "io.containerd.grpc.v1.cri";
pub const CRI_IMAGES: &str = "io.containerd.cri.v1.images";
pub const CRI_RUNTIME: &str = "io.containerd.cri.v1.runtime";
pub const OVERLAYFS: &str = "io.containerd.snapshotter.v1.overlayfs";
pub const GRPC: &str = "io.containerd.server.v1.grpc";
pub const GRPC_TCP: &str = "io.containerd.server.v1.grpc-tcp";
pub const TTRPC: &str = "io.containerd.server.v1.ttrpc";
pub const DEBUG: &str = "io.containerd.server.v1.debug";
pub const METRICS: &str = "io.containerd.server.v1.metrics";
pub const GRPC_METRICS: &str = "io.containerd.metrics.v1.grpc-prometheus";

/// The way to a setting, from the top of the file.
pub type Keys<'a> = Vec<&'a str>;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    V2 = 2,
    V3 = 3,
    V4 = 4,
}

impl Format {
    /// The newest that `version` reads. It refuses a drop-in that is newer than the main file.
    pub fn of(version: &Version) -> Self {
        match version.series() {
            series if series < (2, 0) => Self::V2,
            series if series < (2, 3) => Self::V3,
            _ => Self::V4,
        }
    }

    /// The plugin that has CRI's settings for running containers.
    pub fn runtime_plugin(self) -> &'static str {
        match self {
            Self::V2 => CRI_SERVER,
            Self::V3 | Self::V4 => CRI_RUNTIME,
        }
    }

    pub fn runtime<'a>(self, keys: &[&'a str]) -> Keys<'a> {
        [&["plugins", self.runtime_plugin()], keys].concat()
    }

    pub fn handler<'a>(self, name: &'a str, keys: &[&'a str]) -> Keys<'a> {
        self.runtime(&[&["containerd", "runtimes", name], keys].concat())
    }

    pub fn images<'a>(self, keys: &[&'a str]) -> Keys<'a> {
        match self {
            Self::V2 => [&["plugins", CRI_SERVER], keys].concat(),
            Self::V3 | Self::V4 => [&["plugins", CRI_IMAGES], keys].concat(),
        }
    }

    pub fn pause_image(self) -> Keys<'static> {
        match self {
            Self::V2 => self.images(&["sandbox_image"]),
            Self::V3 | Self::V4 => self.images(&["pinned_images", "sandbox"]),
        }
    }

    /// `snapshotter`, or a key beside it.
    pub fn unpacking(self, key: &str) -> Keys<'_> {
        match self {
            Self::V2 => self.runtime(&["containerd", key]),
            Self::V3 | Self::V4 => self.images(&[key]),
        }
    }
}

/// Null if it is not there.
pub fn get<'a>(settings: &'a Value, keys: &[&str]) -> &'a Value {
    keys.iter().fold(settings, |table, key| &table[key])
}

pub fn entries(table: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let entries = table.as_object().into_iter().flat_map(Fragment::iter);
    entries.map(|(key, value)| (key.as_str(), value))
}

/// Makes the tables on the way, in place of whatever else is there.
pub fn set(settings: &mut Value, keys: &[&str], value: Value) {
    *keys.iter().fold(settings, |table, key| {
        if !table.is_object() {
            *table = json!({});
        }
        &mut table[key]
    }) = value;
}

/// Whether it is Go's zero value, which sets nothing.
pub fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(table) => table.values().all(is_blank),
    }
}

/// Version 4 ignores the servers' top-level tables. containerd would move their keys to plugins
/// as it reads version 3, so this does the same.
pub fn move_servers_to_plugins(settings: &mut Value) {
    const SOCKET: &[&str] = &["address", "uid", "gid"];
    const SIZES: &[&str] = &["max_recv_message_size", "max_send_message_size"];
    const TCP: &[&str] = &[
        "tcp_address",
        "tcp_tls_ca",
        "tcp_tls_cert",
        "tcp_tls_key",
        "tcp_tls_common_name",
    ];
    if let Some(address) = settings["grpc"]["address"].as_str()
        && !address.is_empty()
        && is_blank(&settings["ttrpc"]["address"])
    {
        let beside = json!(format!("{address}.ttrpc"));
        set(settings, &["ttrpc", "address"], beside);
    }
    for (table, keys, plugin) in [
        ("grpc", SOCKET, GRPC),
        ("grpc", SIZES, GRPC),
        ("grpc", TCP, GRPC_TCP),
        ("ttrpc", SOCKET, TTRPC),
        ("debug", SOCKET, DEBUG),
        ("metrics", &["address"], METRICS),
        ("metrics", &["grpc_histogram"], GRPC_METRICS),
    ] {
        for key in keys {
            let old = settings.get_mut(table).and_then(Value::as_object_mut);
            let value = old.and_then(|old| old.remove(*key)).unwrap_or_default();
            let new = ["plugins", plugin, key.trim_start_matches("tcp_")];
            if !is_blank(&value) && get(settings, &new).is_null() {
                set(settings, &new, value);
            }
        }
    }
    if let Some(tables) = settings.as_object_mut() {
        tables.retain(|_, table| table.as_object().is_none_or(|it| !it.is_empty()));
    }
}
