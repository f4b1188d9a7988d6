//! A config as JSON with only what was set.
//!
//! An older nodeboot refuses a key that it does not know, and a newer one must be able to tell a
//! choice from a default that it has changed.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Document, Origins, read};

/// The defaults of 0.1.0, which saved them all. A list's one item stands for every item.
const RELEASE_DEFAULTS: &str = include_str!("release_defaults.json");

/// What the operator wrote, and what nodeboot has filled in since, such as `controlPlane.member`.
pub fn of<T: Serialize + DeserializeOwned>(config: &T, origins: &Origins) -> Value {
    let whole = json!(config);
    let mut sparse = whole.clone();
    origins.keep_written(&mut sparse);
    let document = Document {
        name: String::new(),
        bytes: sparse.to_string().into_bytes(),
    };
    match read::<T>(vec![document], |_, _| ()) {
        Ok((again, _)) => put_back(&mut sparse, &whole, &json!(again)),
        Err(_) => return whole,
    }
    sparse
}

/// Adds to `sparse`, which reads back as `again`, what it lacks of `whole`.
fn put_back(sparse: &mut Value, whole: &Value, again: &Value) {
    match (sparse, whole, again) {
        _ if whole == again => {}
        (Value::Object(sparse), Value::Object(whole), Value::Object(again)) => {
            for (key, value) in whole {
                match again.get(key) {
                    Some(same) if same == value => {}
                    Some(other) => put_back(sparse.entry(key).or_insert(json!({})), value, other),
                    None => drop(sparse.insert(key.clone(), value.clone())),
                }
            }
        }
        (Value::Array(sparse), Value::Array(whole), Value::Array(again))
            if whole.len() == again.len() =>
        {
            for ((sparse, whole), again) in sparse.iter_mut().zip(whole).zip(again) {
                put_back(sparse, whole, again);
            }
        }
        (sparse, whole, _) => *sparse = whole.clone(),
    }
}

/// Takes each default of 0.1.0 for a value that was not set.
pub fn drop_release_defaults(config: &mut Value) {
    let defaults = serde_json::from_str(RELEASE_DEFAULTS).expect("the file is JSON");
    drop_defaults(config, &defaults);
}

fn drop_defaults(config: &mut Value, defaults: &Value) {
    match (config, defaults) {
        (Value::Object(fields), Value::Object(defaults)) => fields.retain(|key, value| {
            defaults.get(key).is_none_or(|default| {
                let is_default = !default.is_object() && value == default;
                drop_defaults(value, default);
                !is_default
            })
        }),
        (Value::Array(items), Value::Array(_)) => {
            (items.iter_mut()).for_each(|item| drop_defaults(item, &defaults[0]))
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::NodeConfig;

    fn parsed(written: &Value) -> (NodeConfig, Origins) {
        let document = Document {
            name: "node.yaml".into(),
            bytes: written.to_string().into_bytes(),
        };
        read(vec![document], |_, _| ()).unwrap()
    }

    #[test]
    fn a_chosen_default_an_empty_section_and_a_null_that_passes_through_are_kept() {
        let written = json!({
            "controlPlane": {},
            "daemon": {"generations": 5},
            "files": [{"path": "/a", "content": {"from": "/b"}}],
            "kubelet": {"config": {"a": null, "b": {"c": [{"d": null}]}}},
        });
        let (config, origins) = parsed(&written);
        assert_eq!(of(&config, &origins), written);
    }

    #[test]
    fn what_nodeboot_filled_in_is_kept_without_the_defaults_beside_it() {
        let (mut config, origins) = parsed(&json!({"controlPlane": {"members": ["a"]}}));
        config.control_plane.as_mut().unwrap().member = Some("a".parse().unwrap());
        config.daemon.generations = 9;
        assert_eq!(
            of(&config, &origins),
            json!({"controlPlane": {"member": "a", "members": ["a"]}, "daemon": {"generations": 9}})
        );
    }

    #[test]
    fn only_the_releases_defaults_are_dropped_and_no_section() {
        let mut config = json!({
            "daemon": {"reboot": true, "generations": 9},
            "os": {"logRotation": {"fileMiB": 10, "keep": 4}},
            "users": [{"name": "a", "sudo": false}, {"name": "b", "sudo": true}],
        });
        drop_release_defaults(&mut config);
        let chosen = json!({
            "daemon": {"generations": 9},
            "os": {"logRotation": {}},
            "users": [{"name": "a"}, {"name": "b", "sudo": true}],
        });
        assert_eq!(config, chosen);
    }
}
