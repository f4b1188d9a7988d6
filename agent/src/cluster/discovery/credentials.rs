//! The daemon's own certificates. A control-plane node issues them in memory, so they cannot have
//! expired while the machine was off.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{ClientConfig, ServerConfig};

use super::trust::{self, Trust};
use crate::model::discovery::Names;
use crate::net::{http, tls};
use crate::pki::key_history::KeyHistory;
use crate::pki::{self, Authority, Issued, LeafSpec, PrivateKey, Usage};

const RENEW_AFTER: Duration = Duration::from_secs(24 * 3600);
const LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

/// A control-plane node's member name, and the CAs whose keys only such nodes have.
#[derive(Clone)]
pub struct ControlPlaneKeys {
    pub member: String,
    pub cluster: Issued,
    pub etcd: Issued,
    pub history: KeyHistory,
}

pub struct Credentials {
    /// A client of other daemons. Only on a control-plane node does it present a certificate.
    pub http: reqwest::Client,
    control_plane: Option<ControlPlaneCredentials>,
    issued: SystemTime,
}

pub struct ControlPlaneCredentials {
    /// The serving certificate and its chain, as PEM. Its key also signs this node's record.
    pub certificate: String,
    pub key: PrivateKey,
    pub server: Arc<ServerConfig>,
    pub etcd: ClientConfig,
    /// Accepts only the certificates of control-plane nodes. The server also takes kubelets'.
    pub peers: Arc<dyn ClientCertVerifier>,
}

impl Credentials {
    pub fn control_plane(&self) -> Result<&ControlPlaneCredentials> {
        (self.control_plane.as_ref()).context("this is not a control-plane node")
    }
}

pub struct Keyring {
    pub trust: Arc<Trust>,
    names: Names,
    keys: Option<ControlPlaneKeys>,
    current: Mutex<Option<Arc<Credentials>>>,
}

impl Keyring {
    pub fn new(names: &Names, authority: &str, keys: Option<ControlPlaneKeys>) -> Result<Self> {
        let trust = Arc::new(Trust::new(names, authority)?);
        Ok(Self {
            trust,
            names: names.clone(),
            keys,
            current: Mutex::default(),
        })
    }

    /// Issues new certificates daily, and when the clock has gone back.
    pub fn current(&self) -> Result<Arc<Credentials>> {
        let mut current = self.current.lock().expect("not poisoned");
        let is_fresh =
            |held: &Arc<Credentials>| held.issued.elapsed().is_ok_and(|age| age < RENEW_AFTER);
        match current.clone().filter(is_fresh) {
            Some(held) => Ok(held),
            None => Ok(current.insert(Arc::new(self.issue()?)).clone()),
        }
    }

    /// Drops the client with its open connections, which hang after a change of address.
    pub fn discard(&self) {
        self.current.lock().expect("not poisoned").take();
    }

    fn issue(&self) -> Result<Credentials> {
        let issued = SystemTime::now();
        let to_daemons = tls::client_builder()
            .dangerous()
            .with_custom_certificate_verifier(self.trust.clone());
        let Some(keys) = &self.keys else {
            let http = http::direct(to_daemons.with_no_client_auth()).build()?;
            return Ok(Credentials {
                http,
                control_plane: None,
                issued,
            });
        };
        let issue = |authority: &Issued, spec| {
            let signer = Authority::load(&authority.certificate, &authority.key)?;
            (signer.with_server_chain(keys.history.server_chain())).issue(&spec, issued)
        };
        let spec = trust::member_spec(&self.names, &keys.member, LIFETIME);
        let serving = issue(&keys.cluster, spec)?;
        // Client certificates come from etcd's CA, because it signs no CSRs.
        let spec = LeafSpec::new(format!("nodeboot:{}", keys.member), Usage::Client, LIFETIME);
        let client = issue(&keys.etcd, spec)?;
        let verifier = |bundle: &str| {
            anyhow::Ok(WebPkiClientVerifier::builder_with_provider(
                trust::roots(bundle)?,
                tls::provider(),
            ))
        };
        let clients = verifier(&format!(
            "{}\n{}",
            keys.etcd.certificate, keys.cluster.certificate
        ))?;
        let mut server = ServerConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(clients.allow_unauthenticated().build()?)
            .with_single_cert(chain(&serving)?, key(&serving)?)?;
        // A resumed session would keep a client authenticated after its certificate has expired.
        server.send_tls13_tickets = 0;
        let control_plane = ControlPlaneCredentials {
            key: PrivateKey::from_pem(&serving.key)?,
            certificate: serving.certificate,
            server: Arc::new(server),
            peers: verifier(&keys.etcd.certificate)?.build()?,
            etcd: tls::mutual(&keys.etcd.certificate, &client.certificate, &client.key)?,
        };
        let http = http::direct(to_daemons.with_client_auth_cert(chain(&client)?, key(&client)?)?);
        Ok(Credentials {
            http: http.build()?,
            control_plane: Some(control_plane),
            issued,
        })
    }
}

/// For a client of the daemons that is none itself. `identity` has a certificate and its key as PEM.
pub fn client_config(
    names: &Names,
    authority: &str,
    identity: Option<&str>,
) -> Result<ClientConfig> {
    let trust = Arc::new(Trust::new(names, authority)?);
    let builder = tls::client_builder()
        .dangerous()
        .with_custom_certificate_verifier(trust);
    Ok(match identity {
        Some(pem) => {
            builder.with_client_auth_cert(pki::certificates(pem)?, pki::pem::private_key(pem)?)?
        }
        None => builder.with_no_client_auth(),
    })
}

fn chain(issued: &Issued) -> Result<Vec<CertificateDer<'static>>> {
    pki::certificates(&issued.certificate)
}

fn key(issued: &Issued) -> Result<PrivateKeyDer<'static>> {
    pki::pem::private_key(&issued.key)
}
