//! kubeadm's JoinConfiguration, in v1beta4 and v1beta3. No I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::config::{self, Document, Findings, Problems, at, yaml};
use crate::pki::token::BootstrapToken;
use crate::types::{AbsolutePath, HttpUrl, Sha256, ShortOrLong, go_duration, quoted};

const VERSIONS: [&str; 2] = ["kubeadm.k8s.io/v1beta4", "kubeadm.k8s.io/v1beta3"];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// A worker has nothing to do in these, or nothing that nodeboot lets it leave out.
const IDLE_PHASES: [&str; 5] = [
    "preflight",
    "control-plane-prepare",
    "etcd-join",
    "control-plane-join",
    "wait-control-plane",
];
pub const CONTROL_PLANE: &str = "nodeboot joins only workers to kubeadm's control plane; \
                                 a control-plane node needs the real kubeadm";

/// To Go an empty text is an absent one, so it is here too.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct JoinConfiguration {
    api_version: String,
    #[serde(rename = "kind")]
    _kind: IgnoredAny,
    pub ca_cert_path: Option<AbsolutePath>,
    pub discovery: Discovery,
    pub node_registration: NodeRegistration,
    control_plane: Option<IgnoredAny>,
    pub patches: Patches,
    pub skip_phases: Vec<String>,
    pub dry_run: bool,
    timeouts: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Discovery {
    pub bootstrap_token: Option<TokenDiscovery>,
    pub file: Option<FileDiscovery>,
    pub tls_bootstrap_token: String,
    /// Only v1beta3 has it here.
    pub timeout: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct TokenDiscovery {
    pub token: String,
    pub api_server_endpoint: String,
    pub ca_cert_hashes: Vec<Sha256>,
    #[serde(rename = "unsafeSkipCAVerification")]
    pub unsafe_skip_ca_verification: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct FileDiscovery {
    pub kube_config_path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct NodeRegistration {
    pub name: String,
    pub cri_socket: String,
    pub taints: Vec<Taint>,
    /// A list in v1beta4, and a map in v1beta3.
    kubelet_extra_args: Option<ShortOrLong<Vec<Argument>, BTreeMap<String, String>>>,
    /// nodeboot runs none of kubeadm's checks, and a worker's join pulls no image.
    #[serde(rename = "ignorePreflightErrors")]
    _ignore_preflight_errors: IgnoredAny,
    #[serde(rename = "imagePullPolicy")]
    _image_pull_policy: IgnoredAny,
    #[serde(rename = "imagePullSerial")]
    _image_pull_serial: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Argument {
    name: String,
    #[serde(default)]
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
    #[serde(rename = "timeAdded")]
    _time_added: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Patches {
    pub directory: String,
}

impl JoinConfiguration {
    /// Like kubeadm, it takes a file that has other kinds too.
    pub fn read(file: Document) -> Result<Self, Problems> {
        let refused = |cause: &str| Problems::one(format!("{}: {cause}", file.name));
        let mut documents = yaml::documents(file.bytes.clone()).map_err(|it| refused(&it))?;
        let is_alone = documents.len() == 1;
        documents.retain(|(_, document)| {
            let kind = document["kind"].as_str().unwrap_or_default();
            if kind != "JoinConfiguration" && !is_alone {
                log::warn!(
                    "{}: the {} in it has no part in a join",
                    file.name,
                    quoted(kind)
                );
            }
            kind == "JoinConfiguration"
        });
        let document = match &documents[..] {
            // Its lines keep their numbers.
            [_] if is_alone => file,
            [(text, _)] => Document {
                name: format!("the JoinConfiguration in {}", file.name),
                bytes: text.clone().into(),
            },
            _ => {
                return Err(refused(
                    "expected one document of the kind JoinConfiguration",
                ));
            }
        };
        let check = |config: &Self, findings: &mut Findings| {
            if !VERSIONS.contains(&config.api_version.as_str()) {
                findings.add(
                    at!["apiVersion"],
                    format!("expected {}", VERSIONS.join(" or ")),
                );
            }
            if config.control_plane.is_some() {
                findings.add(at!["controlPlane"], CONTROL_PLANE);
            }
        };
        Ok(config::read(vec![document], check)?.0)
    }

    /// What the file and the flags together must meet.
    pub fn check(&self) -> Result<(), Problems> {
        self.problem().map_err(Problems::one)
    }

    fn problem(&self) -> Result<(), String> {
        let is_needed =
            |phase: &&String| !IDLE_PHASES.contains(&phase.split('/').next().unwrap_or_default());
        if let Some(phase) = self.skip_phases.iter().find(is_needed) {
            return Err(format!("nodeboot cannot skip the phase {}", quoted(phase)));
        }
        let mut timeouts = self.timeouts.values().chain(&self.discovery.timeout);
        timeouts.try_for_each(|text| go_duration::check(text))?;
        self.kubelet_token()?;
        match (&self.discovery.bootstrap_token, &self.discovery.file) {
            (Some(by_token), None) => {
                by_token.token()?;
                by_token.endpoint()?;
                let is_unpinned = by_token.ca_cert_hashes.is_empty();
                match is_unpinned && !by_token.unsafe_skip_ca_verification {
                    true => Err("anyone who has the token could pose as the cluster; give \
                                 --discovery-token-ca-cert-hash, or `caCertHashes`"
                        .into()),
                    false => Ok(()),
                }
            }
            (None, Some(_)) => Ok(()),
            _ => {
                Err("give either the API server's endpoint and a token, or a discovery file".into())
            }
        }
    }

    /// `None` leaves it to the discovery file.
    pub fn kubelet_token(&self) -> Result<Option<BootstrapToken>, String> {
        match (
            self.discovery.tls_bootstrap_token.as_str(),
            &self.discovery.bootstrap_token,
        ) {
            ("", by_token) => by_token.as_ref().map(TokenDiscovery::token).transpose(),
            (text, _) => {
                (text.parse().map(Some)).map_err(|it| format!("the TLS bootstrap token {it}"))
            }
        }
    }

    /// One of `timeouts`.
    pub fn timeout(&self, name: &str) -> Duration {
        let older = self
            .discovery
            .timeout
            .as_ref()
            .filter(|_| name == "discovery");
        let seconds = (self.timeouts.get(name).or(older)).and_then(|it| go_duration::seconds(it));
        let given = seconds.and_then(|it| Duration::try_from_secs_f64(it).ok());
        given.filter(|it| !it.is_zero()).unwrap_or(DEFAULT_TIMEOUT)
    }
}

impl TokenDiscovery {
    pub fn token(&self) -> Result<BootstrapToken, String> {
        self.token
            .parse()
            .map_err(|cause| format!("the discovery token {cause}"))
    }

    pub fn endpoint(&self) -> Result<HttpUrl, String> {
        let text = &self.api_server_endpoint;
        let is_plain = !text.contains(['/', '@', '?', '#']);
        (format!("https://{text}").parse().ok().filter(|_| is_plain))
            .ok_or_else(|| "give the API server's endpoint as HOST:PORT, with no scheme".into())
    }
}

impl NodeRegistration {
    /// Each name and value, in order.
    pub fn extra_args(&self) -> Vec<(&str, &str)> {
        match &self.kubelet_extra_args {
            None => Vec::new(),
            Some(ShortOrLong::Short(list)) => {
                list.iter().map(|it| (&*it.name, &*it.value)).collect()
            }
            Some(ShortOrLong::Long(map)) => map
                .iter()
                .map(|(name, value)| (&**name, &**value))
                .collect(),
        }
    }
}
