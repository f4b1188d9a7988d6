//! The `containerd` section.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::assets::{ImageName, is_host, reads_as_host};
use super::{Findings, Step, at};
use crate::types::{
    AbsolutePath, Fragment, HttpUrl, Name, Secret, ShortOrLong, UnitName, checked_text, expect,
    made_of,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Containerd {
    /// A containerd that is already on the machine, in place of the asset `containerd`.
    pub binary: Option<AbsolutePath>,
    /// By default the one that the Kubernetes version was released with.
    pub pause_image: Option<ImageName>,
    pub registries: Vec<Registry>,
    /// One of containerd's own by name, or one that is a service of its own.
    pub snapshotter: Option<ShortOrLong<Name, RemoteSnapshotter>>,
    /// Laid over the generated config: a map, or TOML text.
    pub config: Option<ShortOrLong<String, Fragment>>,
    /// The whole of `config.toml`, in place of the generated one. An empty text takes it back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub whole_config: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Registry {
    pub name: RegistryName,
    /// Tried in order, before the registry itself.
    #[serde(default)]
    pub mirrors: Vec<HttpUrl>,
    /// PEM. This and the rest hold for the host, also where it is another registry's mirror.
    pub ca: Option<Secret>,
    pub username: Option<Secret>,
    pub password: Option<Secret>,
    pub client_certificate: Option<Secret>,
    pub client_key: Option<Secret>,
}

/// A snapshotter such as stargz or SOCI, which starts a container before all its image is here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoteSnapshotter {
    pub name: Name,
    pub socket: AbsolutePath,
    /// The unit that runs it, which then starts before containerd.
    pub unit: Option<UnitName>,
}

checked_text!(
    /// A registry's host, such as `docker.io`, or `_default` for all others.
    RegistryName,
    |text| expect(
        made_of(text, "._-:[]", 255) && !text.starts_with('.'),
        text,
        "a registry's host, such as `docker.io`"
    )
);

impl RegistryName {
    /// The host that containerd asks.
    pub fn server(&self) -> &str {
        match &**self {
            "docker.io" => "registry-1.docker.io",
            host => host,
        }
    }

    /// A URL leaves out its scheme's own port, and has its host in lower case.
    pub fn is_host_of(&self, HttpUrl(url): &HttpUrl) -> bool {
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or_default();
        self.eq_ignore_ascii_case(&format!("{host}:{port}"))
            || url.port().is_none() && self.eq_ignore_ascii_case(host)
    }

    /// Why containerd never looks for an image's registry under this name, if it does not.
    fn flaw(&self) -> Option<&'static str> {
        // It also takes `HOST_PORT_` as the directory of `HOST:PORT`.
        let host = (self.strip_suffix('_')).map_or(self.to_string(), |it| it.replace('_', ":"));
        match host.as_str() {
            "_default" => None,
            "index.docker.io" => Some("containerd knows Docker Hub as `docker.io`; write that"),
            "default" => {
                Some("no image names this host; for all other registries write `_default`")
            }
            host if !is_host(host) => {
                Some("expected HOST or HOST:PORT, with an IPv6 address in brackets")
            }
            host if !reads_as_host(host) => Some(
                "an image that starts with this name is pulled from Docker Hub; add the host's domain or port",
            ),
            _ => None,
        }
    }
}

/// The settings that containerd would silently ignore, each with the reason.
pub fn unused_settings(registries: &[Registry]) -> Vec<(Vec<Step>, &'static str)> {
    let mut found = Vec::new();
    for (index, registry) in registries.iter().enumerate() {
        let name = &registry.name;
        let mut mirrors = registries.iter().flat_map(|it| &it.mirrors);
        let is_mirror = mirrors.any(|url| name.is_host_of(url));
        if let Some(flaw) = name.flaw().filter(|_| !is_mirror) {
            found.push((at!["containerd", "registries", index, "name"], flaw));
        }
        let has_login = |it: &Registry| it.password.is_some() && it.name.server() == name.server();
        if has_login(registry) && registries[..index].iter().any(has_login) {
            let why = "an earlier item has the password for the same server; leave one out";
            found.push((at!["containerd", "registries", index, "password"], why));
        }
        for (position, HttpUrl(url)) in registry.mirrors.iter().enumerate() {
            let has_user = !url.username().is_empty() && url.password().is_none();
            if has_user || url.query().is_some() || url.fragment().is_some() {
                let why = "containerd takes only the scheme, the host and the path of a mirror; leave the rest out";
                let place = at!["containerd", "registries", index, "mirrors", position];
                found.push((place, why));
            }
        }
    }
    found
}

impl Containerd {
    pub fn whole_config(&self) -> Option<&str> {
        self.whole_config.as_deref().filter(|text| !text.is_empty())
    }

    /// The key that has the operator's settings.
    pub fn settings_key(&self) -> &'static str {
        self.whole_config().map_or("config", |_| "wholeConfig")
    }

    /// The operator's settings, in whichever form they were written.
    pub fn fragment(&self) -> Result<Fragment, String> {
        let text = match (self.whole_config(), &self.config) {
            (Some(text), _) => text,
            (None, Some(ShortOrLong::Short(text))) => text,
            (None, Some(ShortOrLong::Long(fragment))) => return Ok(fragment.clone()),
            (None, None) => "",
        };
        // The parser's own display would quote the line, which may hold a password.
        toml::from_str(text).map_err(|cause| {
            let before = cause.span().and_then(|span| text.get(..span.start));
            let line = before.unwrap_or_default().matches('\n').count() + 1;
            format!("not valid TOML on its line {line}: {}", cause.message())
        })
    }

    pub fn remote_snapshotter(&self) -> Option<&RemoteSnapshotter> {
        match self.snapshotter.as_ref()? {
            ShortOrLong::Short(_) => None,
            ShortOrLong::Long(remote) => Some(remote),
        }
    }

    pub(super) fn private_values(&self) -> impl Iterator<Item = &Secret> {
        (self.registries.iter()).flat_map(|it| it.password.iter().chain(&it.client_key))
    }

    pub(super) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        let public =
            (self.registries.iter()).flat_map(|it| [&it.ca, &it.username, &it.client_certificate]);
        public.flatten().chain(self.private_values())
    }

    pub(super) fn check(&self, findings: &mut Findings) {
        if let Err(message) = self.fragment() {
            findings.add(at!["containerd", self.settings_key()], message);
        }
        for (index, registry) in self.registries.iter().enumerate() {
            if (registry.mirrors.iter()).any(|mirror| mirror.0.password().is_some()) {
                let message = "containerd does not read a password from a mirror's URL; \
                               give it in an item that is named after the mirror's host";
                findings.add(at!["containerd", "registries", index, "mirrors"], message);
            }
            let mut problem =
                |message| findings.add(at!["containerd", "registries", index], message);
            if registry.username.is_some() != registry.password.is_some() {
                problem("give `username` and `password` together");
            } else if registry.password.is_some() && *registry.name == *"_default" {
                problem("a password belongs to one host; name that");
            }
            if registry.client_certificate.is_some() != registry.client_key.is_some() {
                problem("give `clientCertificate` and `clientKey` together");
            }
        }
    }
}
