//! The directory with a cluster's keys, and the credentials that its CA issues.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};

use crate::clients::daemon::joining::Role;
use crate::clients::kubeconfig::{self as access, Access};
use crate::clients::kubernetes::Kubernetes;
use crate::cluster::joining::tokens;
use crate::config::components::Moment;
use crate::config::control_plane::{
    ENCRYPTION_KEYS, SECRET_FILES, SERVICE_ACCOUNT_KEY, SERVICE_ACCOUNT_PUBLIC,
};
use crate::host::{Root, fs};
use crate::model::{authorities, formats};
use crate::node::generations;
use crate::pki::encryption::EncryptionKeys;
use crate::pki::key_files::Keys;
use crate::pki::kubeconfig::{self, Credential, Material};
use crate::pki::token::{BootstrapToken, PinnedToken};
use crate::pki::{Authority, Issued, LeafSpec, PrivateKey, ServiceAccountKey, Usage, pem, pin};
use crate::types::{Location, Mode, text_lossy};

const AUTHORITIES: [(&str, &str); 3] = [
    (authorities::CLUSTER, "kubernetes"),
    (authorities::ETCD, "etcd-ca"),
    (authorities::FRONT_PROXY, "front-proxy-ca"),
];

const OPERATOR: &str = "nodeboot:operator";
/// A command may follow a rollout through a weekend.
const LONGEST_COMMAND: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct Directory(pub PathBuf);

/// The text of each file of such a directory, by its name.
pub type KeyFiles = BTreeMap<String, String>;

/// Files that the directory lacks, by name.
pub type Missing = Vec<(String, String)>;

impl Directory {
    /// The one that a control-plane node's saved config names.
    pub fn of_node(root: &Root) -> Result<Self> {
        let saved = generations::saved_config(root).ok();
        let plane = saved.and_then(|saved| saved.config.control_plane);
        match plane.unwrap_or_default().secrets.0 {
            Location::Path(dir) => Ok(Self(root.follow(dir)?)),
            other => bail!(
                "the keys are in {other}; name the directory with the cluster's keys with --secrets"
            ),
        }
    }

    pub fn read(&self, name: &str) -> Result<Option<String>> {
        read_text(&self.0.join(name))
    }

    pub fn require(&self, name: &str) -> Result<String> {
        let dir = self.0.display();
        (self.read(name)?).with_context(|| {
            format!(
                "{dir} has no {name}; name the directory with the cluster's keys with --secrets"
            )
        })
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        fs::create_dir(&self.0, Mode::PRIVATE_DIR)?;
        fs::write(&self.0.join(name), text.as_bytes(), Mode::PRIVATE)
    }

    pub fn keys(&self) -> Result<Keys> {
        let file = |name: &str| Ok((name.into(), self.require(name)?));
        SECRET_FILES
            .into_iter()
            .map(file)
            .collect::<Result<_>>()
            .map(Keys)
    }

    /// Gives it the `keys` of a rotation. The file that says how far it has come is the last.
    pub fn update(&self, keys: &Keys) -> Result<()> {
        for name in SECRET_FILES {
            if let Some(text) = keys.0.get(name)
                && self.read(name)?.as_ref() != Some(text)
            {
                self.write(name, text)?;
            }
        }
        Ok(())
    }

    /// Whether it has any of a cluster's keys.
    pub fn has_keys(&self) -> Result<bool> {
        let names = fs::list(&self.0)?;
        Ok(names.iter().any(|name| SECRET_FILES.contains(&&**name)))
    }

    /// Checks the keys that are there, and makes the others without writing anything.
    /// `own_ca` is the operator's cluster CA.
    pub fn complete(&self, mut own_ca: Option<Issued>, now: SystemTime) -> Result<Missing> {
        let (mut missing, dir) = (Missing::new(), self.0.display());
        for (stem, name) in AUTHORITIES {
            let (certificate, key) = (format!("{stem}.crt"), format!("{stem}.key"));
            let own = own_ca.take_if(|_| stem == authorities::CLUSTER);
            let issued = match (self.read(&certificate)?, self.read(&key)?, own) {
                (None, None, None) => Authority::generate(name, now)?,
                // Its parents stay out: whatever is in this file may vouch for an administrator.
                (None, None, Some(own)) => Issued {
                    certificate: Authority::load(&own.certificate, &own.key)?.certificate_pem(),
                    key: own.key,
                },
                (Some(certificate), Some(key), own)
                    if own.as_ref().is_none_or(|own| own.key == key) =>
                {
                    Authority::load(&certificate, &key)
                        .with_context(|| format!("{stem}.crt and {stem}.key"))?;
                    continue;
                }
                (Some(_), Some(_), _) => {
                    bail!("{dir} has another CA already, and keys are never overwritten")
                }
                _ => bail!(
                    "{dir} has only one of {certificate} and {key}; copy the other from your backup or from a control-plane node"
                ),
            };
            missing.extend([(key, issued.key), (certificate, issued.certificate)]);
        }
        let private = self.read(SERVICE_ACCOUNT_KEY)?;
        match (private, self.read(SERVICE_ACCOUNT_PUBLIC)?) {
            (None, None) => {
                let ServiceAccountKey { private, public } = ServiceAccountKey::generate()?;
                missing.push((SERVICE_ACCOUNT_KEY.into(), private));
                missing.push((SERVICE_ACCOUNT_PUBLIC.into(), public));
            }
            (Some(key), public) => {
                let key = PrivateKey::from_pem(&key).context(SERVICE_ACCOUNT_KEY)?;
                if public.is_none() {
                    missing.push((SERVICE_ACCOUNT_PUBLIC.into(), key.public_pem()));
                }
            }
            (None, Some(_)) => bail!(
                "{dir} has {SERVICE_ACCOUNT_PUBLIC} without its key; copy that from your backup or from a control-plane node"
            ),
        }
        match self.read(ENCRYPTION_KEYS)? {
            Some(text) => drop(EncryptionKeys::parse(text.as_bytes())?),
            None => missing.push((
                ENCRYPTION_KEYS.into(),
                EncryptionKeys::generate()?.to_json(),
            )),
        }
        Ok(missing)
    }

    pub fn cluster_ca(&self) -> Result<ClusterCa> {
        Ok(ClusterCa(Issued {
            certificate: self.require("ca.crt")?,
            key: self.require("ca.key")?,
        }))
    }
}

/// The cluster's CA with its key, which can issue credentials for an administrator.
pub struct ClusterCa(pub Issued);

impl ClusterCa {
    /// A control-plane node has saved its CA with its config, wherever it read it from.
    pub fn of_node(root: &Root) -> Result<Self> {
        if let Ok(saved) = generations::saved_config(root)
            && let Some(plane) = &saved.config.control_plane
            && let Some(files) = authorities::files(plane, &saved.secrets, authorities::CLUSTER)
        {
            return Ok(Self(files));
        }
        Directory::of_node(root)?.cluster_ca()
    }

    fn signer(&self) -> Result<Authority> {
        Authority::load(&self.0.certificate, &self.0.key)
    }

    /// An administrator's connection to `server`.
    pub fn connect(&self, server: &str) -> Result<Kubernetes> {
        let (ca, signer) = (&self.0.certificate, self.signer()?);
        Kubernetes::as_admin(server, OPERATOR, ca, &signer)
    }

    /// The same for a command that may run for long. The credential never leaves memory.
    pub fn connect_for_long(&self, server: &str) -> Result<Kubernetes> {
        let spec = LeafSpec::admin(OPERATOR, LONGEST_COMMAND);
        let Issued { certificate, key } = self.signer()?.issue(&spec, SystemTime::now())?;
        Kubernetes::new(&Access {
            server: server.parse()?,
            authority: self.0.certificate.clone(),
            credential: access::Credential::Certificate { certificate, key },
        })
    }

    /// Makes a token, and stores it in the cluster.
    pub async fn create_token(
        &self,
        api: &Kubernetes,
        role: Role,
        lifetime: Duration,
        description: &str,
    ) -> Result<PinnedToken> {
        let (expires, key) = (
            Moment(SystemTime::now() + lifetime),
            pem::private_key(&self.0.key)?,
        );
        self.pinned(
            tokens::create(api, &key, role, expires, description).await?,
            expires,
        )
    }

    pub fn pinned(&self, token: BootstrapToken, Moment(expires): Moment) -> Result<PinnedToken> {
        let ca = pin::of_pem(&self.0.certificate)?
            .parse()
            .map_err(anyhow::Error::msg)?;
        Ok(PinnedToken { token, ca, expires })
    }

    /// `server_name` is what to expect in the server's certificate.
    pub fn kubeconfig(
        &self,
        server: &str,
        server_name: Option<&str>,
        (user, groups): (&str, &[&str]),
        lifetime: Duration,
    ) -> Result<String> {
        let (ca, authority) = (&self.0.certificate, self.signer()?);
        let spec = LeafSpec {
            organizations: groups.iter().map(ToString::to_string).collect(),
            ..LeafSpec::new(user, Usage::Client, lifetime)
        };
        let issued = authority.issue(&spec, SystemTime::now())?;
        let credential = Credential::Certificate {
            certificate: Material::Pem(&issued.certificate),
            key: Material::Pem(&issued.key),
        };
        let mut kubeconfig = kubeconfig::build(server, Material::Pem(ca), credential);
        if let Some(name) = server_name {
            kubeconfig["clusters"][0]["cluster"]["tls-server-name"] = name.into();
        }
        Ok(formats::yaml(&kubeconfig).replace(formats::NOTICE, ""))
    }
}

pub(super) fn read_text(path: &Path) -> Result<Option<String>> {
    Ok(fs::read(path)?.map(|bytes| text_lossy(&bytes).into_owned()))
}

#[test]
fn a_directory_of_the_first_release_is_complete_and_its_ca_issues() {
    use crate::stored::fixture;
    let dir = Directory(fixture::path("secrets"));
    let now = humantime::parse_rfc3339("2030-01-01T00:00:00Z").unwrap();
    assert_eq!(dir.complete(None, now).unwrap(), []);
    let signer = dir.cluster_ca().unwrap().signer().unwrap();
    let leaf = LeafSpec::admin("admin", Duration::from_secs(3600));
    let issued = signer.issue(&leaf, now).unwrap();
    assert_eq!(
        leaf.check(&signer, &issued.certificate, &issued.key, now),
        Ok(())
    );
    fixture::opened::<EncryptionKeys>("secrets/encryption-keys.json");
}
