//! Reading a kubeconfig on the node, with the files that it names, or a pod's service account.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use url::Url;

use crate::config::yaml;
use crate::host::Root;
use crate::pki::kubeconfig::Context as Current;
use crate::types::{text, text_lossy};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Certificates and keys are PEM.
#[derive(PartialEq)]
pub struct Access {
    pub server: Url,
    pub authority: String,
    pub credential: Credential,
}

#[derive(PartialEq)]
pub enum Credential {
    Certificate { certificate: String, key: String },
    Token(String),
}

impl Access {
    /// `host` and `port` are those of the Service `kubernetes`.
    pub fn of_service_account(root: &Root, host: &str, port: &str) -> Result<Self> {
        let read = |name: &str| {
            let path = format!("{SERVICE_ACCOUNT}/{name}");
            let bytes = (root.read(&path)?).with_context(|| format!("there is no {path}"))?;
            anyhow::Ok(text(&bytes)?.trim().to_owned())
        };
        let server = match host.contains(':') {
            true => format!("https://[{host}]:{port}"),
            false => format!("https://{host}:{port}"),
        };
        Ok(Self {
            server: (server.parse()).context("the pod's variables name no API server")?,
            authority: read("ca.crt")?,
            credential: Credential::Token(read("token")?),
        })
    }

    /// The cluster and the user of the current context.
    pub fn read(root: &Root, path: &str) -> Result<Self> {
        Self::of(root, path, read(root, path.as_ref())?)
    }

    /// The same for the `bytes` that were read at `path`.
    pub fn of(root: &Root, path: &str, bytes: Vec<u8>) -> Result<Self> {
        let documents = yaml::documents(bytes).map_err(|_| anyhow!("{path} is not YAML"))?;
        let (_, file) = (documents.first()).with_context(|| format!("{path} is empty"))?;
        let Current { cluster, user } = Current::of(file).with_context(|| path.to_owned())?;

        // A relative path starts at the kubeconfig's directory.
        let named = |name: &str| read(root, &Path::new(path).with_file_name("").join(name));
        let material = |data: Option<String>, file: Option<String>| match (data, file) {
            (None, Some(file)) => anyhow::Ok(text_lossy(&named(&file)?).into_owned()),
            (data, _) => Ok(data.unwrap_or_default()),
        };
        Ok(Self {
            server: (cluster.server.parse()).with_context(|| format!("{path} names no server"))?,
            authority: material(
                cluster.certificate_authority_data,
                cluster.certificate_authority,
            )?,
            credential: match (user.token, user.token_file) {
                (Some(token), _) => Credential::Token(token),
                (None, Some(file)) => Credential::Token(text(&named(&file)?)?.trim().into()),
                (None, None) => Credential::Certificate {
                    certificate: material(user.client_certificate_data, user.client_certificate)?,
                    key: material(user.client_key_data, user.client_key)?,
                },
            },
        })
    }
}

fn read(root: &Root, path: &Path) -> Result<Vec<u8>> {
    (root.read(path)?).with_context(|| format!("there is no {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "
clusters:
- {name: old, cluster: {server: 'https://old.test'}}
- {name: new, cluster: {server: 'https://new.test', certificate-authority: ca.crt}}
users:
- {name: a, user: {token: wrong}}
- {name: b, user: {tokenFile: /token}}
contexts:
- {name: first, context: {cluster: old, user: a}}
- {name: second, context: {cluster: new, user: b}}
";

    fn read(current: &str) -> Result<Access> {
        let tree = tempfile::tempdir().unwrap();
        let write = |name, text: &str| std::fs::write(tree.path().join(name), text).unwrap();
        std::fs::create_dir(tree.path().join("etc")).unwrap();
        write("etc/config", &format!("{FILE}current-context: '{current}'"));
        write("etc/ca.crt", "the CA");
        write("token", "right\n");
        Access::read(&Root::offline(tree.path()).unwrap(), "/etc/config")
    }

    #[test]
    fn the_current_context_chooses_the_cluster_and_the_user() {
        let access = read("second").unwrap();
        assert_eq!(access.server.as_str(), "https://new.test/");
        assert_eq!(access.authority, "the CA");
        assert!(matches!(access.credential, Credential::Token(token) if token == "right"));
    }

    #[test]
    fn no_cluster_is_guessed() {
        for (current, cause) in [("third", "no context `third`"), ("", "`current-context`")] {
            let error = format!("{:#}", read(current).err().unwrap());
            assert!(error.contains(cause), "{error}");
        }
    }
}
