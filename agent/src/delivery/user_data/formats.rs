//! Wrapping a script so that a first-boot system runs it once.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::config::values::Sha256;
use crate::config::yaml;

/// The unit names it too.
const IGNITION_SCRIPT: &str = "/etc/nodeboot-user-data.sh";
const IGNITION_UNIT: &str = include_str!("../../../../packaging/cloud-init/ignition.service");

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    /// For cloud-init
    CloudConfig,
    /// For anything that runs a script
    Shell,
    /// A multipart message, for services that merge their own parts into user data
    Mime,
    /// For Ignition, in its format 3.3
    Ignition,
}

impl Format {
    pub(super) fn wrap(self, script: &str) -> String {
        let program = format!("#!/bin/sh\n{script}");
        match self {
            Self::Shell => program,
            // cloud-init joins all commands in one script, so ours keeps its settings to itself.
            Self::CloudConfig => {
                let config = json!({"runcmd": [format!("(\n{script})\n")]});
                format!("#cloud-config\n{}", yaml::to_string(&config))
            }
            Self::Mime => {
                // No text holds its own hash.
                let boundary = Sha256::of(script.as_bytes());
                format!(
                    "Content-Type: multipart/mixed; boundary=\"{boundary}\"\nMIME-Version: 1.0\n\n\
                     --{boundary}\nContent-Type: text/x-shellscript; charset=\"utf-8\"\n\n\
                     {program}\n--{boundary}--\n"
                )
            }
            Self::Ignition => {
                let source = format!("data:;base64,{}", BASE64_STANDARD.encode(program));
                let config = json!({
                    "ignition": {"version": "3.3.0"},
                    "storage": {"files": [
                        {"path": IGNITION_SCRIPT, "mode": 0o600, "contents": {"source": source}},
                    ]},
                    "systemd": {"units": [
                        {"name": "nodeboot-user-data.service", "enabled": true, "contents": IGNITION_UNIT},
                    ]},
                });
                format!("{config:#}\n")
            }
        }
    }
}
