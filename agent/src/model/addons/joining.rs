//! What a node needs to join: the CA in public, tokens, and the right to a certificate.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::Subject::{Group, User};
use super::{SYSTEM, binding, core_object, object, role};
use crate::config::NodeConfig;
use crate::config::components::Moment;
use crate::model::discovery::{API_PORT, Names};
use crate::model::formats;
use crate::pki::token::BootstrapToken;
use crate::pki::trust::SignedStatement;
use crate::types::{Fragment, Secrets};

/// The name by which API servers are known to kubelets.
pub const KUBELET_CLIENT: &str = "kube-apiserver-kubelet-client";
/// The group of whoever has a join token.
pub const JOINERS: &str = "system:bootstrappers:nodeboot";
/// In `cluster-info`: what workers are to trust, once keys have been rotated.
pub const TRUST_KEY: &str = "nodeboot-trust";
const PUBLIC: &str = "kube-public";
/// Tells the config's tokens from those of `token create`. Clusters have it stored, so it must not change.
pub const LISTED: &str = "From the members' config";

fn approval(kind: &str) -> String {
    format!("system:certificates.k8s.io:certificatesigningrequests:{kind}")
}

/// With this binding, which version 0.1.0 made, the controller manager gives a token any node's name.
pub fn approval_of_any_name() -> Value {
    let role = approval("nodeclient");
    binding("", "approve-joining", &role, Group(JOINERS))
}

pub fn objects(
    config: &NodeConfig,
    secrets: &Secrets,
    authority: &str,
    now: SystemTime,
) -> Vec<Value> {
    let internal = || format!("https://{}:{API_PORT}", Names::of(config).api());
    let cluster = json!({
        "server": config.cluster.endpoint.as_ref().map_or_else(internal, |url| url.trimmed()),
        "certificate-authority-data": BASE64_STANDARD.encode(authority),
    });
    let kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": cluster}]});
    let read_info = json!([{"apiGroups": [""], "resources": ["configmaps"], "resourceNames": ["cluster-info"], "verbs": ["get"]}]);
    let read_dns = json!([{"apiGroups": [""], "resources": ["services"], "resourceNames": ["kube-dns"], "verbs": ["get"]}]);
    let mut info = json!({"data": {"kubeconfig": formats::yaml(&kubeconfig)}});
    let keys = (config.control_plane.as_ref()).and_then(|plane| plane.keys(secrets));
    if let Some(statement) = keys.and_then(|keys| SignedStatement::of(&keys).ok()?) {
        info["data"][TRUST_KEY] = json!(json!(statement).to_string());
    }
    let (dns_reader, info_reader) = ("nodeboot:find-dns", "nodeboot:cluster-info");
    let (bootstrapper, kubelet_admin) = ("system:node-bootstrapper", "system:kubelet-api-admin");
    let renewer = approval("selfnodeclient");
    let anonymous = User("system:anonymous");
    let mut objects = vec![
        role(SYSTEM, dns_reader, read_dns),
        binding(SYSTEM, "find-dns", dns_reader, Group(JOINERS)),
        binding("", "request-certificate", bootstrapper, Group(JOINERS)),
        binding("", "approve-renewal", &renewer, Group("system:nodes")),
        binding("", "kubelet-api", kubelet_admin, User(KUBELET_CLIENT)),
        object("v1", "ConfigMap", PUBLIC, "cluster-info", info),
        role(PUBLIC, info_reader, read_info),
        binding(PUBLIC, "cluster-info", info_reader, anonymous),
        binding(
            PUBLIC,
            "nodes-cluster-info",
            info_reader,
            Group("system:nodes"),
        ),
    ];
    let tokens = config.control_plane.iter().flat_map(|plane| &plane.tokens);
    for listed in tokens.filter(|listed| listed.end().is_none_or(|end| end.0 > now)) {
        let bytes = secrets.get(&listed.token);
        let token = bytes.and_then(|bytes| BootstrapToken::from_bytes(bytes).ok());
        objects.extend(token.map(|token| token_secret(&token, listed.end(), LISTED)));
    }
    objects
}

/// Whether a Secret is a token that came from the config, and is not among the `wanted` objects.
pub fn is_dropped_token(name: &str, description_base64: &str, wanted: &[Value]) -> bool {
    let is_it = |object: &Value| object["kind"] == "Secret" && object["metadata"]["name"] == name;
    description_base64 == BASE64_STANDARD.encode(LISTED) && !wanted.iter().any(is_it)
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
    let expiration = expiration.as_deref().map(|end| ("expiration", end));
    let data: Fragment = (fields.into_iter().chain(expiration))
        .map(|(key, value)| (key.into(), BASE64_STANDARD.encode(value).into()))
        .collect();
    let secret = json!({"type": "bootstrap.kubernetes.io/token", "data": data});
    core_object("Secret", &format!("bootstrap-token-{}", token.id), secret)
}

#[test]
fn only_a_listed_token_that_is_dropped_or_has_expired_is_revoked() {
    let token = |id: &str| format!("{id}.0123456789abcdef");
    let listed = json!([
        {"token": token("always"), "expires": "never"},
        {"token": token("lapsed"), "expires": "2020-01-01T00:00:00Z"},
    ]);
    let config = serde_json::from_value(json!({"controlPlane": {"tokens": listed}})).unwrap();
    let wanted = objects(&config, &Secrets::default(), "", SystemTime::now());
    let is_revoked = |id, description| {
        let token = BootstrapToken::from_bytes(token(id).as_bytes()).unwrap();
        let secret = token_secret(&token, None, description);
        let text = |path| secret.pointer(path).and_then(Value::as_str).unwrap();
        is_dropped_token(text("/metadata/name"), text("/data/description"), &wanted)
    };
    assert!(is_revoked("lapsed", LISTED) && is_revoked("absent", LISTED));
    assert!(!is_revoked("always", LISTED) && !is_revoked("absent", "From nodeboot token create"));
    assert!(!wanted.contains(&approval_of_any_name()));
}
