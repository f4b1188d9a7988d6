//! Which changes disturb what runs on the node, and so wait for a slot. No I/O.

use super::report::{Action, Change};
use super::state::{Detail, State};
use crate::model::resource::{Kind, Resource, Retention, Spec};
use crate::model::{agent, etcd, kubelet};

const CONTROL_PLANE: [&str; 3] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];

/// What `change` disturbs, if anything. `state` is from before it.
pub fn of(resource: &Resource, change: &Change, state: &State) -> Option<String> {
    let name = &resource.id.name;
    match (&resource.spec, resource.retention, change.action) {
        (Spec::Asset(asset), Retention::Vital(component), _) => {
            // By component and not by name, since the asset may have been renamed.
            let mut records = state.resources.values();
            let replaces = records.any(|record| {
                record.retention == resource.retention
                    && matches!(&record.detail, Detail::Asset(was) if was.digest != asset.download.digest)
            });
            replaces.then(|| format!("replaces the binary of {}", component.name()))
        }
        (Spec::Asset(asset), ..) if agent::is_binary(asset) => {
            let is_same = matches!(state.detail(&resource.id),
                Some(Detail::Asset(was)) if was.digest == asset.download.digest);
            let runs = state.detail(&agent::daemon()).is_some();
            (runs && !is_same).then(|| "replaces the binary of nodeboot".into())
        }
        (Spec::Unit(_), _, Action::Restart) if name == etcd::UNIT => Some("restarts etcd".into()),
        (_, _, Action::Update) if resource.id.kind == Kind::File => {
            let file = name.strip_prefix(kubelet::MANIFESTS)?.strip_prefix('/')?;
            let (pod, _) = file.split_once('.')?;
            CONTROL_PLANE
                .contains(&pod)
                .then(|| format!("restarts {pod}"))
        }
        _ => None,
    }
}
