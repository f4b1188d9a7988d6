//! Registries' mirrors, CAs and credentials. A mirror has those of the item named after its host.

use serde_json::{Value, json};

use super::REGISTRIES;
use crate::config::containerd::Registry;
use crate::config::values::{HttpUrl, Secrets};
use crate::config::{NodeConfig, at};
use crate::model::Builder;
use crate::model::formats::{self, NOTICE};
use crate::model::resource::Entry;

/// containerd reads these files at each pull, so they need no restart.
pub fn render(config: &NodeConfig, secrets: &Secrets, out: &mut Builder) {
    let registries = &config.containerd.registries;
    for (index, registry) in registries.iter().enumerate() {
        let path = |file| path(registry, file);
        for (key, secret, file) in [
            ("ca", &registry.ca, "ca.crt"),
            (
                "clientCertificate",
                &registry.client_certificate,
                "client.cert",
            ),
        ] {
            let pem = formats::certificates(secret, secrets);
            let pem = out.checked(at!["containerd", "registries", index, key], pem);
            if let Some(pem) = pem.filter(|_| secret.is_some()) {
                out.add(Entry::file(path(file), pem));
            }
        }
        if let Some(key) = &registry.client_key {
            let pem = secrets.get(key).unwrap_or_default();
            out.add(Entry::secret(path("client.key"), pem));
        }
        out.add(Entry::file(path("hosts.toml"), hosts(registry, config)));
    }
}

fn path(registry: &Registry, file: &str) -> String {
    format!("{REGISTRIES}/{}/{file}", registry.name)
}

fn tls(registry: Option<&Registry>) -> Value {
    let mut table = json!({});
    if let Some(registry) = registry.filter(|it| it.ca.is_some()) {
        table["ca"] = json!(path(registry, "ca.crt"));
    }
    if let Some(registry) = registry.filter(|it| it.client_key.is_some()) {
        let pair = ["client.cert", "client.key"].map(|it| path(registry, it));
        table["client"] = json!([pair]);
    }
    table
}

/// Table by table, since their order is the order of the mirrors and a map would sort them.
fn hosts(registry: &Registry, config: &NodeConfig) -> String {
    let all = &config.containerd.registries;
    let text = |table: Value| toml::to_string(&table).expect("TOML has strings and lists");
    let mirror = |url: &HttpUrl| {
        let host = &url.0[url::Position::BeforeHost..url::Position::AfterPort];
        let mut table = tls(all.iter().find(|other| *other.name == *host));
        table["capabilities"] = json!(["pull", "resolve"]);
        // Otherwise containerd would add another `/v2`, as it must not for a pull-through cache.
        if url.0.path().trim_end_matches('/').contains("/v2/") && config.foreign.is_none() {
            table["override_path"] = json!(true);
        }
        text(json!({"host": {url.trimmed(): table}}))
    };
    let mirrors: String = registry.mirrors.iter().map(mirror).collect();
    // containerd 1.7 ignores a file that has no such table.
    let or_none = if mirrors.is_empty() { "[host]\n" } else { "" };
    format!("{NOTICE}{}{mirrors}{or_none}", text(tls(Some(registry))))
}

/// The `configs` table of the CRI plugin's `registry`. Unlike a header in `hosts.toml`, it also
/// serves registries that hand out tokens.
pub fn credentials(config: &NodeConfig, secrets: &Secrets, out: &mut Builder) -> Value {
    let mut configs = Value::Null;
    for (index, registry) in config.containerd.registries.iter().enumerate() {
        let Some((username, password)) = registry.username.as_ref().zip(registry.password.as_ref())
        else {
            continue;
        };
        let [username, password] =
            [("username", username), ("password", password)].map(|(key, it)| {
                let line = out.checked(
                    at!["containerd", "registries", index, key],
                    secrets.line(it),
                );
                line.unwrap_or_default()
            });
        let host = match &*registry.name {
            "docker.io" => "registry-1.docker.io",
            host => host,
        };
        configs[host] = json!({"auth": {"username": username, "password": password}});
    }
    configs
}
