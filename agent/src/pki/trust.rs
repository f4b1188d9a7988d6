//! What every node must know of a cluster whose keys are or have been rotated, and the signed
//! statement from which workers learn it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};

use super::key_files::Keys;
use super::key_history::{CrossCertificate, KeyName};
use super::{PrivateKey, authority, pem, pin};
use crate::stored::{Stored, files};
use crate::types::{Sha256, ShortDigest};

/// Keeps the CA's signature from meaning anything else.
const CONTEXT: &str = "nodeboot trust v1\n";

/// It stays the same through a phase that changes nothing for a worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trust {
    /// The CAs to trust, as PEM.
    pub trusted: String,
    /// Those of them whose certificates may stay in use.
    pub issuers: String,
    /// Of every CA that the cluster has had, since a worker's config may name any.
    pub pins: BTreeSet<String>,
    /// The IDs of the service-account keys whose tokens are to be replaced.
    pub stale_token_keys: BTreeSet<String>,
}

impl Trust {
    /// `None` until the cluster's CA or the service-account key has been rotated.
    pub fn of(keys: &Keys) -> Result<Option<Self>> {
        let (history, names) = (keys.history()?, [KeyName::Cluster, KeyName::ServiceAccount]);
        let [authorities, token_keys] = names.map(|name| history.of(name));
        if authorities.is_empty() && token_keys.is_empty() {
            return Ok(None);
        }
        let [mut trusted, mut accepted] = names.map(|name| pem::split(keys.trusted(name)));
        trusted.sort();
        let mut issuers = trusted.clone();
        if history.is_reissuing {
            let signer = keys.id(KeyName::Cluster)?;
            let is_outgoing = |pin: String| pin != signer && authorities.contains(&pin);
            issuers.retain(|it| !pin::of_pem(it).is_ok_and(is_outgoing));
            accepted = vec![keys.id(KeyName::ServiceAccount)?];
        }
        let stale = token_keys.iter().filter(|it| !accepted.contains(it));
        Ok(Some(Self {
            pins: history.cluster_pins(&trusted.concat()),
            trusted: trusted.concat(),
            issuers: issuers.concat(),
            stale_token_keys: stale.map(|it| token_key_id(it)).collect::<Result<_>>()?,
        }))
    }

    pub fn digest(&self) -> ShortDigest {
        Sha256::of(serde_json::json!(self).to_string().as_bytes()).into()
    }

    /// Whether `token` is a JWT from a service-account key that is on its way out.
    pub fn is_stale_token(&self, token: &[u8]) -> bool {
        let key_id = || {
            let header = token.split(|byte| *byte == b'.').next()?;
            let header = BASE64_URL_SAFE_NO_PAD.decode(header).ok()?;
            let header: serde_json::Value = serde_json::from_slice(&header).ok()?;
            Some(header["kid"].as_str()?.to_owned())
        };
        key_id().is_some_and(|id| self.stale_token_keys.contains(&id))
    }
}

/// The `kid` that Kubernetes gives a public key: the hash of its DER.
pub(super) fn token_key_id(public_pem: &str) -> Result<String> {
    let der = ::pem::parse(public_pem).context("expected a PEM public key")?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(Sha256::of(der.contents()).0))
}

/// A worker keeps the newest one that it has verified.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Statement {
    pub step: u64,
    pub trust: Trust,
    pub cross_certificates: Vec<CrossCertificate>,
}

impl Stored for Statement {
    const FILE: files::File = files::TRUST;
}

#[derive(Serialize, Deserialize)]
pub struct SignedStatement {
    /// JSON, kept as text so that a later release may add fields.
    statement: String,
    signature: String,
}

impl SignedStatement {
    pub fn of(keys: &Keys) -> Result<Option<Self>> {
        let (Some(trust), history) = (Trust::of(keys)?, keys.history()?) else {
            return Ok(None);
        };
        let statement = serde_json::to_string(&Statement {
            step: history.step,
            trust,
            cross_certificates: history.cross_certificates,
        })?;
        let key = PrivateKey::from_pem(keys.private(KeyName::Cluster))?;
        let signature = hex::encode(key.sign(format!("{CONTEXT}{statement}").as_bytes())?);
        Ok(Some(Self {
            statement,
            signature,
        }))
    }

    pub fn unverified(&self) -> Result<Statement> {
        serde_json::from_str(&self.statement).context("it is malformed")
    }

    /// Fails unless a CA of `trusted` signed it, or one that such a CA has cross-signed.
    pub fn verify(&self, trusted: &str) -> Result<Statement> {
        let (statement, mut trusted) = (self.unverified()?, trusted.to_owned());
        for cross in &statement.cross_certificates {
            if authority::is_cross_signed_by(&cross.certificate, &trusted) {
                trusted += &pem::split(&cross.certificate)[0];
            }
        }
        let message = format!("{CONTEXT}{}", self.statement);
        let signature = hex::decode(&self.signature).unwrap_or_default();
        ensure!(
            authority::has_signed(&trusted, message.as_bytes(), &signature),
            "no CA that this node trusts has signed it"
        );
        Ok(statement)
    }
}
