//! What a node needs to join: the CA in public, tokens, and the right to a certificate.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{SYSTEM, Subject, binding, object, rbac};
use crate::config::NodeConfig;
use crate::config::components::Moment;
use crate::config::values::{Fragment, Secrets};
use crate::model::discovery::{API_PORT, Names};
use crate::model::formats;
use crate::pki::token::BootstrapToken;

/// The name by which API servers are known to kubelets.
pub const KUBELET_CLIENT: &str = "kube-apiserver-kubelet-client";
const JOINERS: &str = "system:bootstrappers:nodeboot";
const PUBLIC: &str = "kube-public";

pub fn objects(
    config: &NodeConfig,
    secrets: &Secrets,
    authority: &str,
    now: SystemTime,
) -> Vec<Value> {
    let approval = |kind| format!("system:certificates.k8s.io:certificatesigningrequests:{kind}");
    let internal = || format!("https://{}:{API_PORT}", Names::of(config).api());
    let cluster = json!({
        "server": config.cluster.endpoint.as_ref().map_or_else(internal, |url| url.trimmed()),
        "certificate-authority-data": BASE64_STANDARD.encode(authority),
    });
    let kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": cluster}]});
    let read_info = json!([{"apiGroups": [""], "resources": ["configmaps"], "resourceNames": ["cluster-info"], "verbs": ["get"]}]);
    let mut objects = vec![
        binding(
            "",
            "request-certificate",
            "system:node-bootstrapper",
            Subject::Group(JOINERS),
        ),
        binding(
            "",
            "approve-joining",
            &approval("nodeclient"),
            Subject::Group(JOINERS),
        ),
        binding(
            "",
            "approve-renewal",
            &approval("selfnodeclient"),
            Subject::Group("system:nodes"),
        ),
        binding(
            "",
            "kubelet-api",
            "system:kubelet-api-admin",
            Subject::User(KUBELET_CLIENT),
        ),
        object(
            "v1",
            "ConfigMap",
            PUBLIC,
            "cluster-info",
            json!({"data": {"kubeconfig": formats::yaml(&kubeconfig)}}),
        ),
        rbac(
            "Role",
            PUBLIC,
            "nodeboot:cluster-info",
            json!({"rules": read_info}),
        ),
        binding(
            PUBLIC,
            "cluster-info",
            "nodeboot:cluster-info",
            Subject::User("system:anonymous"),
        ),
    ];
    let tokens = config.control_plane.iter().flat_map(|plane| &plane.tokens);
    for listed in tokens.filter(|listed| listed.expires.is_none_or(|end| end.0 > now)) {
        let token = secrets
            .get(&listed.token)
            .and_then(|bytes| BootstrapToken::from_bytes(bytes).ok());
        objects.extend(
            token.map(|token| token_secret(&token, listed.expires, "From the members' config")),
        );
    }
    objects
}

/// The Secret that makes the cluster accept `token`.
pub fn token_secret(token: &BootstrapToken, expires: Option<Moment>, description: &str) -> Value {
    let expiration = expires.map(|end| end.to_string());
    let fields = [
        ("token-id", token.id.as_str()),
        ("token-secret", &token.secret),
        ("description", description),
        ("usage-bootstrap-authentication", "true"),
        ("usage-bootstrap-signing", "true"),
        ("auth-extra-groups", JOINERS),
    ];
    let fields = fields
        .into_iter()
        .chain(expiration.as_deref().map(|end| ("expiration", end)));
    let data: Fragment = fields
        .map(|(key, value)| (key.into(), BASE64_STANDARD.encode(value).into()))
        .collect();
    let name = format!("bootstrap-token-{}", token.id);
    object(
        "v1",
        "Secret",
        SYSTEM,
        &name,
        json!({"type": "bootstrap.kubernetes.io/token", "data": data}),
    )
}
