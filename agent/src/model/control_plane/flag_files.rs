//! What nodeboot needs of the files that the operator's flags name. It can read only those that
//! the config writes.

use serde_json::Value;

use super::api_server::LIVENESS;
use crate::config::components::{AUDIT_VERSION, OwnFlags, Settings};
use crate::config::yaml;
use crate::model::Builder;
use crate::types::AbsolutePath;

const AUTHENTICATION: &str = "authentication-config";

pub fn document(path: &AbsolutePath, out: &Builder) -> Option<Value> {
    let documents = yaml::documents(out.resources.at(path)?.bytes()?.to_vec()).ok()?;
    Some(documents.into_iter().next()?.1).filter(Value::is_object)
}

fn file_of(flags: &OwnFlags, name: &str, out: &Builder) -> Option<Value> {
    document(&flags.parsed(name)?, out)
}

fn has(list: &Value, key: &str, value: &str) -> bool {
    let mut items = list.as_array().into_iter().flatten();
    items.any(|item| item[key] == value)
}

/// The first of `paths` that the API server answers without credentials.
pub fn open_path(flags: &OwnFlags, paths: &[&'static str], out: &Builder) -> Option<&'static str> {
    let file = file_of(flags, AUTHENTICATION, out).unwrap_or_default();
    let (anonymous, conditions) = (&file["anonymous"], &file["anonymous"]["conditions"]);
    let is_open = |path: &str| {
        let plain = path.split('?').next().unwrap_or(path);
        let is_listed = conditions[0].is_null() || has(conditions, "path", plain);
        anonymous.is_null() || anonymous["enabled"] == true && is_listed
    };
    paths.iter().copied().find(|path| is_open(path))
}

pub fn check(settings: &Settings, out: &mut Builder) {
    let mut check = |flags: &OwnFlags, name, is_right: &dyn Fn(&Value) -> bool, message: &str| {
        if file_of(flags, name, out).is_some_and(|file| !is_right(&file)) {
            flags.refuse(name, message, &mut out.findings);
        }
    };
    let api_server = &settings.api_server;
    check(
        api_server,
        AUTHENTICATION,
        &|file| file["anonymous"].is_null() || !api_server.has("anonymous-auth"),
        "the file has `anonymous`, so leave out the flag `anonymous-auth`",
    );
    check(
        api_server,
        "authorization-config",
        &|file| ["Node", "RBAC"].map(|it| has(&file["authorizers"], "type", it)) == [true; 2],
        "nodes and controllers need `{type: Node, name: node}` and `{type: RBAC, name: rbac}` \
         among the file's `authorizers`",
    );
    check(
        api_server,
        "audit-policy-file",
        &|file| file["apiVersion"] == AUDIT_VERSION && file["rules"][0].is_object(),
        "the file needs `apiVersion: audit.k8s.io/v1` and `rules`",
    );
    check(
        &settings.scheduler,
        "config",
        &|file| file["clientConnection"]["kubeconfig"].is_string(),
        "with this flag kube-scheduler ignores nodeboot's `kubeconfig` flag; write \
         `clientConnection: {kubeconfig: /etc/kubernetes/scheduler.conf}` in the file",
    );
    if open_path(api_server, &LIVENESS, out).is_none() {
        let message = "kubelet's probes are anonymous, so it would keep restarting the API server; \
                       write `anonymous: {enabled: true, conditions: [{path: /livez}, \
                       {path: /readyz}]}` in the file";
        api_server.refuse(AUTHENTICATION, message, &mut out.findings);
    }
}
