//! kubeadm's patches for kubelet's config, in files named `TARGET[SUFFIX][+TYPE].EXTENSION`.

use anyhow::{Result, bail};
use serde_json::Value;

use crate::config::{Problems, yaml};
use crate::host::Root;

const TARGET: &str = "kubeletconfiguration";
/// A directory may serve control-plane nodes too.
const OTHER_TARGETS: [&str; 5] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "corednsdeployment",
];

pub struct Patch {
    path: String,
    kind: Kind,
    document: Value,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Strategic,
    Merge,
    Json,
}

/// In the order in which they apply. Like kubeadm, it goes into subdirectories.
pub fn read(root: &Root, dir: &str) -> Result<Vec<Patch>> {
    if !root.follow(dir)?.is_dir() {
        bail!(Problems::one(format!(
            "the patches' directory {dir} does not exist"
        )));
    }
    let mut patches = Vec::new();
    for name in root.list(dir)? {
        let path = format!("{}/{name}", dir.trim_end_matches('/'));
        let refused = |cause: String| Problems::one(format!("{path}: {cause}"));
        if root.locate(&path)?.symlink_metadata()?.is_dir() {
            patches.extend(read(root, &path)?);
        } else if let Some(kind) = kind_of(&name).map_err(refused)? {
            let documents = yaml::documents(root.read(&path)?.unwrap_or_default());
            patches.extend(
                documents
                    .map_err(refused)?
                    .into_iter()
                    .map(|(_, document)| {
                        let path = path.clone();
                        Patch {
                            path,
                            kind,
                            document,
                        }
                    }),
            );
        } else if !OTHER_TARGETS.iter().any(|it| name.starts_with(it)) {
            log::warn!(
                "{path} is ignored, as by kubeadm: a patch is named {TARGET}*.yaml or .json"
            );
        }
    }
    Ok(patches)
}

/// `None` unless it is a patch for kubelet.
fn kind_of(name: &str) -> Result<Option<Kind>, String> {
    let stem = name.strip_suffix(".yaml").or(name.strip_suffix(".json"));
    let Some(rest) = stem.and_then(|it| it.strip_prefix(TARGET)) else {
        return Ok(None);
    };
    let before_dot = rest.split('.').next().unwrap_or_default();
    Ok(Some(
        match before_dot.split_once('+').map(|(_, kind)| kind) {
            None | Some("strategic") => Kind::Strategic,
            Some("merge") => Kind::Merge,
            Some("json") => Kind::Json,
            Some(_) => return Err("expected `strategic`, `merge` or `json` after the `+`".into()),
        },
    ))
}

impl Patch {
    pub fn apply(&self, config: &mut Value) -> Result<(), String> {
        let applied = match self.kind {
            Kind::Json => serde_json::from_value::<json_patch::Patch>(self.document.clone())
                .map_err(|cause| cause.to_string())
                .and_then(|patch| json_patch::patch(config, &patch).map_err(|it| it.to_string())),
            _ if !self.document.is_object() => Err("expected a map of kubelet's fields".into()),
            Kind::Merge => {
                json_patch::merge(config, &self.document);
                Ok(())
            }
            Kind::Strategic => merge_strategically(config, &self.document),
        };
        applied.map_err(|cause| format!("{}: {cause}", self.path))
    }
}

/// No list of a KubeletConfiguration merges, so this is a merge patch with the directive `$patch`.
fn merge_strategically(base: &mut Value, patch: &Value) -> Result<(), String> {
    let Value::Object(fields) = patch else {
        *base = patch.clone();
        return Ok(());
    };
    let directive = fields
        .get("$patch")
        .map(|it| it.as_str().unwrap_or_default());
    if !base.is_object() || matches!(directive, Some("replace" | "delete")) {
        *base = Value::Object(Default::default());
    }
    if directive == Some("delete") {
        return Ok(());
    }
    for (key, value) in fields {
        match (key.as_str(), value) {
            ("$patch", _) if directive == Some("replace") => {}
            _ if key.starts_with('$') => {
                return Err(format!("nodeboot does not take this `{key}`"));
            }
            (_, Value::Null) => drop(base.as_object_mut().and_then(|it| it.remove(key))),
            _ => merge_strategically(&mut base[key], value)?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_files_name_gives_its_kind_as_for_kubeadm() {
        for (name, kind) in [
            ("kubeletconfiguration.yaml", Some(Kind::Strategic)),
            ("kubeletconfiguration0+merge.json", Some(Kind::Merge)),
            ("kubeletconfiguration-a+json.v2.yaml", Some(Kind::Json)),
            ("kubeletconfiguration.a+json.yaml", Some(Kind::Strategic)),
            ("kubeletconfiguration.yml", None),
            ("etcd+merge.yaml", None),
        ] {
            assert_eq!(kind_of(name), Ok(kind), "{name}");
        }
        assert!(kind_of("kubeletconfiguration+merg.yaml").is_err());
    }

    #[test]
    fn a_strategic_patch_merges_maps_replaces_lists_and_heeds_its_directive() {
        let mut config =
            json!({"a": {"x": 1, "y": 2}, "b": {"x": 1}, "c": [1], "d": 1, "e": {"x": 1}});
        let patch = json!({
            "a": {"y": null, "z": 3},
            "b": {"$patch": "replace", "y": 2},
            "c": [2],
            "d": null,
            "e": {"$patch": "delete"},
        });
        merge_strategically(&mut config, &patch).unwrap();
        assert_eq!(
            config,
            json!({"a": {"x": 1, "z": 3}, "b": {"y": 2}, "c": [2], "e": {}})
        );
        assert!(merge_strategically(&mut config, &json!({"$retainKeys": ["a"]})).is_err());
    }
}
