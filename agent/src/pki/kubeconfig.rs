//! Kubeconfigs.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

/// A certificate or a key.
#[derive(Clone, Copy)]
pub enum Material<'a> {
    /// By path, so that its user picks up a renewed one.
    File(&'a str),
    Pem(&'a str),
}

#[derive(Clone, Copy)]
pub enum Credential<'a> {
    Token(&'a str),
    TokenFile(&'a str),
    Certificate {
        certificate: Material<'a>,
        key: Material<'a>,
    },
}

pub fn build(server: &str, authority: Material, credential: Credential) -> Value {
    let mut cluster = json!({"server": server});
    authority.set(&mut cluster, "certificate-authority");
    let mut user = json!({});
    match credential {
        Credential::Token(token) => user["token"] = json!(token),
        Credential::TokenFile(path) => user["tokenFile"] = json!(path),
        Credential::Certificate { certificate, key } => {
            certificate.set(&mut user, "client-certificate");
            key.set(&mut user, "client-key");
        }
    }
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "cluster", "cluster": cluster}],
        "users": [{"name": "user", "user": user}],
        "contexts": [{"name": "default", "context": {"cluster": "cluster", "user": "user"}}],
        "current-context": "default",
    })
}

impl Material<'_> {
    fn set(self, entry: &mut Value, key: &str) {
        match self {
            Self::File(path) => entry[key] = json!(path),
            Self::Pem(pem) => entry[format!("{key}-data")] = json!(BASE64_STANDARD.encode(pem)),
        }
    }
}

/// The CA bundle of a kubeconfig's first cluster.
pub fn authority_of(kubeconfig: &Value) -> Option<String> {
    embedded(&kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"])
}

/// The certificate and key inside a kubeconfig's first user. What is missing is empty.
pub fn client_of(kubeconfig: &Value) -> super::Issued {
    let user = &kubeconfig["users"][0]["user"];
    super::Issued {
        certificate: embedded(&user["client-certificate-data"]).unwrap_or_default(),
        key: embedded(&user["client-key-data"]).unwrap_or_default(),
    }
}

fn embedded(data: &Value) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(data.as_str()?).ok()?).ok()
}
