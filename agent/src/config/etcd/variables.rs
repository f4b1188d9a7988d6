//! The settings of etcd's config file, as the environment variables that mean the same.
//!
//! With a config file etcd ignores its flags, which is where auditors look. And it ignores a
//! variable that it does not know, while it exits on such a flag.

use serde_json::Value;

use super::settings::is_duration;
use crate::types::Fragment;

pub fn of(settings: &Fragment) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    for (name, value) in settings {
        match (name.as_str(), value) {
            ("socket-options", Value::Object(options)) => variables.extend(
                (options.iter()).filter_map(|(name, it)| variable(&format!("socket-{name}"), it)),
            ),
            ("experimental-snapshot-catch-up-entries", _) => {
                variables.extend(variable("experimental-snapshot-catchup-entries", value))
            }
            _ => variables.extend(variable(name, value)),
        }
    }
    variables
}

/// `None` for what can be no setting of etcd's.
fn variable(name: &str, value: &Value) -> Option<(String, String)> {
    let text = match value {
        Value::Number(nanoseconds) if is_duration(name) => format!("{nanoseconds}ns"),
        Value::Array(items) => Vec::from_iter(items.iter().filter_map(scalar)).join(","),
        other => scalar(other)?,
    };
    let is_name = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let variable = format!("ETCD_{}", name.to_ascii_uppercase().replace('-', "_"));
    name.chars().all(is_name).then_some((variable, text))
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}
