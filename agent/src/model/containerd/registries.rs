//! Registries' mirrors, CAs and credentials. A mirror has those of the item named after its host.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::REGISTRIES;
use crate::config::containerd::{self, Registry};
use crate::config::profile::{Profile, Settings};
use crate::config::{NodeConfig, at};
use crate::model::Builder;
use crate::model::formats::{self, NOTICE};
use crate::model::resource::Entry;
use crate::pki::pem::normalized;
use crate::types::{HttpUrl, Secrets, Version};

/// containerd has announced that this release drops `registry.configs`.
const WITHOUT_CONFIGS: (u64, u64) = (2, 4);

/// User names and passwords, by the name of their registry.
type Logins<'a> = BTreeMap<&'a str, [String; 2]>;

#[derive(Serialize)]
struct HostsFile {
    #[serde(flatten)]
    server: Host,
    /// Also when empty, since containerd 1.7 ignores a file that has no such table.
    #[serde(serialize_with = "in_order")]
    host: Vec<(String, Host)>,
}

#[derive(Default, Serialize)]
struct Host {
    ca: Option<String>,
    capabilities: Option<[&'static str; 2]>,
    client: Option<[[String; 2]; 1]>,
    override_path: Option<bool>,
    header: Option<BTreeMap<&'static str, String>>,
}

/// The order of the tables is the order in which the mirrors are tried.
fn in_order<S: Serializer>(hosts: &[(String, Host)], out: S) -> Result<S::Ok, S::Error> {
    out.collect_map(hosts.iter().map(|(url, host)| (url, host)))
}

/// containerd reads these files at each pull, so they need no restart. Returns the table `configs`
/// for the CRI plugin's `registry`, or null.
pub fn render(
    config: &NodeConfig,
    profile: &Profile,
    secrets: &Secrets,
    version: &Version,
    out: &mut Builder,
) -> Value {
    let registries = &config.containerd.registries;
    for (path, message) in containerd::unused_settings(registries) {
        match profile.settings {
            Settings::Checked => out.findings.refuse_new(path, message),
            Settings::AsGiven => out.findings.warn(path, message),
        }
    }
    let logins = logins(registries, secrets, out);
    // A header goes with every request, even for a pod that has a pull secret, so it is second choice.
    let (in_configs, in_headers) = match version.series() < WITHOUT_CONFIGS {
        true => (logins, Logins::new()),
        false => (Logins::new(), logins),
    };
    for (index, registry) in registries.iter().enumerate() {
        let path = |file| path(registry, file);
        let client = &registry.client_certificate;
        for (key, secret, file) in [
            ("ca", &registry.ca, "ca.crt"),
            ("clientCertificate", client, "client.cert"),
        ] {
            let pem = formats::certificates(secret, secrets);
            let pem = out.checked(at!["containerd", "registries", index, key], pem);
            if let Some(pem) = pem.filter(|_| secret.is_some()) {
                out.add(Entry::file(path(file), pem));
            }
        }
        if let Some(key) = &registry.client_key {
            let pem = normalized(secrets.get(key).unwrap_or_default());
            out.add(Entry::secret(path("client.key"), pem));
        }
        let file = hosts_file(registry, config, profile, &in_headers);
        let text = NOTICE.to_owned() + &toml::to_string(&file).expect("TOML has strings and lists");
        let mut hosts = file.host.iter().map(|(_, host)| host).chain([&file.server]);
        let is_secret = hosts.any(|host| host.header.is_some());
        out.add(Entry::file_or_secret(is_secret, path("hosts.toml"), text));
    }
    configs(registries, &in_configs)
}

fn path(registry: &Registry, file: &str) -> String {
    format!("{REGISTRIES}/{}/{file}", registry.name)
}

/// How to reach the host that `registry` is named after.
fn access(registry: &Registry, logins: &Logins) -> Host {
    let pair = ["client.cert", "client.key"].map(|file| path(registry, file));
    let basic = |login: &[String; 2]| format!("Basic {}", BASE64_STANDARD.encode(login.join(":")));
    Host {
        ca: registry.ca.as_ref().map(|_| path(registry, "ca.crt")),
        client: registry.client_key.as_ref().map(|_| [pair]),
        header: (logins.get(&*registry.name)).map(|login| [("authorization", basic(login))].into()),
        ..Host::default()
    }
}

fn hosts_file(
    registry: &Registry,
    config: &NodeConfig,
    profile: &Profile,
    logins: &Logins,
) -> HostsFile {
    let mut host: Vec<(String, Host)> = Vec::new();
    for url in &registry.mirrors {
        if host.iter().any(|(listed, _)| *listed == url.trimmed()) {
            continue;
        }
        // Otherwise containerd would add another `/v2`, as it must not for a pull-through cache.
        let is_whole = url.0.path().trim_end_matches('/').contains("/v2/")
            && profile.settings == Settings::Checked;
        let own = item_of(url, &config.containerd.registries);
        let mirror = Host {
            capabilities: Some(["pull", "resolve"]),
            override_path: is_whole.then_some(true),
            ..own.map(|own| access(own, logins)).unwrap_or_default()
        };
        host.push((url.trimmed(), mirror));
    }
    let server = access(registry, logins);
    HostsFile { server, host }
}

fn item_of<'a>(mirror: &HttpUrl, registries: &'a [Registry]) -> Option<&'a Registry> {
    let exact = registries.iter().find(|it| *it.name == *authority(mirror));
    exact.or_else(|| registries.iter().find(|it| it.name.is_host_of(mirror)))
}

fn authority(url: &HttpUrl) -> &str {
    &url.0[url::Position::BeforeHost..url::Position::AfterPort]
}

fn logins<'a>(registries: &'a [Registry], secrets: &Secrets, out: &mut Builder) -> Logins<'a> {
    let mut logins = Logins::new();
    for (index, registry) in registries.iter().enumerate() {
        if let (Some(username), Some(password)) = (&registry.username, &registry.password) {
            let login = [("username", username), ("password", password)].map(|(key, secret)| {
                let path = at!["containerd", "registries", index, key];
                let line = out.checked(path, secrets.line(secret));
                line.unwrap_or_default()
            });
            logins.insert(&registry.name, login);
        }
    }
    logins
}

/// containerd looks a login up by the host that it asks, spelled just as in the request.
fn configs(registries: &[Registry], logins: &Logins) -> Value {
    let own = registries.iter().map(|it| (it.name.server(), it));
    let mirrors = registries.iter().flat_map(|it| &it.mirrors);
    let mirrors = mirrors.filter_map(|url| Some((authority(url), item_of(url, registries)?)));
    let mut configs = Value::Null;
    for (host, registry) in own.chain(mirrors) {
        if let Some([username, password]) = logins.get(&*registry.name) {
            configs[host] = json!({"auth": {"username": username, "password": password}});
        }
    }
    configs
}
