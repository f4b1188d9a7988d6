//! Certificate authorities: our own, or an operator's.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyUsagePurpose,
};
use rustls::pki_types::CertificateDer;
use time::OffsetDateTime;
use x509_parser::prelude::{ParsedExtension, X509Certificate};

use super::issuer_name;
use super::key::{self, PrivateKey};
use super::leaf::{Issued, LeafSpec, Usage};
use super::pem::{self, certificates};

const LIFETIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// Certificates start a little in the past, for peers whose clocks are behind.
const BACKDATE: Duration = Duration::from_secs(5 * 60);

/// A CA's certificate with its key.
#[derive(Debug)]
pub struct Authority {
    certificate: CertificateDer<'static>,
    /// What a leaf presents after itself: nothing for a root, the chain for an intermediate.
    chain: String,
    /// What only a server presents, after that.
    server_chain: String,
    issuer: rcgen::Issuer<'static, PrivateKey>,
}

impl Authority {
    /// Makes a self-signed ECDSA P-256 authority that lasts ten years.
    pub fn generate(common_name: &str, now: SystemTime) -> Result<Issued> {
        let mut params = authority_params(common_name);
        params.not_before = (now - BACKDATE).into();
        params.not_after = (now + LIFETIME).into();
        let key = key::generate()?;
        Ok(Issued {
            certificate: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
        })
    }

    /// Loads an authority from PEM. The bundle may hold more certificates, in any order, such as
    /// the parents of an intermediate: the one that matches the key signs.
    pub fn load(bundle: &str, key: &str) -> Result<Self> {
        let key = PrivateKey::from_pem(key).context("cannot read the CA's key")?;
        let all = certificates(bundle).context("cannot read the CA's certificate")?;
        let mut own = None;
        let mut intermediates = String::new();
        for der in &all {
            let parsed = parse(der)?;
            if !is_root(&parsed) {
                intermediates += &pem::encode("CERTIFICATE", der);
            }
            if own.is_none() && key.matches(parsed.public_key()) {
                own = Some((der, parsed));
            }
        }
        let Some((der, parsed)) = own else {
            bail!("the CA's key does not belong to its certificate");
        };
        check_can_sign(&parsed)?;
        if is_root(&parsed) {
            intermediates.clear();
        }
        Ok(Self {
            certificate: der.clone(),
            chain: intermediates,
            server_chain: String::new(),
            issuer: issuer(&parsed, key),
        })
    }

    /// Has its servers present these certificates too.
    pub fn with_server_chain(self, server_chain: String) -> Self {
        Self {
            server_chain,
            ..self
        }
    }

    /// Certifies `successor`, which [`Self::generate`] made. That holds only for servers, so the
    /// successor of a rotation that is undone vouches for no client. `None` if this authority may
    /// have none below it.
    pub fn cross_sign(&self, successor: &Self, now: SystemTime) -> Result<Option<String>> {
        let limits = self
            .parsed()?
            .basic_constraints()?
            .map(|it| it.value.path_len_constraint);
        if limits == Some(Some(0)) {
            return Ok(None);
        }
        let name = super::Subject::of_certificate(&successor.certificate)?.common_name;
        let mut params = authority_params(&name);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let signed = self.sign_params(params, successor.issuer.key(), LIFETIME, now);
        signed.map(Some)
    }

    /// Makes a new key and its certificate, which never outlives the authority.
    pub fn issue(&self, spec: &LeafSpec, now: SystemTime) -> Result<Issued> {
        let key = key::generate()?;
        Ok(Issued {
            certificate: self.sign(spec, &key, now)?,
            key: key.serialize_pem(),
        })
    }

    /// A certificate for the key of a CSR in PEM. All else comes from `spec`.
    pub fn certify(&self, spec: &LeafSpec, request: &str, now: SystemTime) -> Result<String> {
        let request = pem::request(request.as_bytes())?.into();
        let request = rcgen::CertificateSigningRequestParams::from_der(&request)
            .context("the CSR is not valid")?;
        self.sign(spec, &request.public_key, now)
    }

    fn sign(
        &self,
        spec: &LeafSpec,
        key: &impl rcgen::PublicKeyData,
        now: SystemTime,
    ) -> Result<String> {
        let leaf = self.sign_params(spec.params()?, key, spec.lifetime, now)?;
        Ok(match spec.usage {
            Usage::Server => leaf + &self.chain + &self.server_chain,
            Usage::Client | Usage::ServerAndClient => leaf + &self.chain,
        })
    }

    fn sign_params(
        &self,
        mut params: CertificateParams,
        key: &impl rcgen::PublicKeyData,
        lifetime: Duration,
        now: SystemTime,
    ) -> Result<String> {
        let own = self.parsed()?;
        let start = own.validity().not_before.to_datetime();
        let end = own.validity().not_after.to_datetime();
        let clock = OffsetDateTime::from(now);
        ensure!(
            start <= clock,
            "the clock ({clock}) is before the CA's start ({start}); no certificate is issued until the time is right"
        );
        ensure!(
            clock < end,
            "the CA expired at {end}, or the clock ({clock}) is wrong"
        );

        params.not_before = clock - BACKDATE;
        params.not_after = clock + lifetime.min((end - clock).unsigned_abs());
        let certificate =
            (params.signed_by(key, &self.issuer)).context("cannot sign a certificate")?;
        let name = own.subject().as_raw();
        let der = issuer_name::replace(certificate.der(), name, self.issuer.key())?;
        Ok(pem::encode("CERTIFICATE", &der))
    }

    /// The signing certificate alone.
    pub fn certificate_pem(&self) -> String {
        pem::encode("CERTIFICATE", &self.certificate)
    }

    pub(super) fn parsed(&self) -> Result<X509Certificate<'_>> {
        parse(&self.certificate)
    }
}

fn authority_params(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    (params.distinguished_name).push(DnType::CommonName, common_name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![
        KeyUsagePurpose::DigitalSignature,
        KeyUsagePurpose::KeyCertSign,
        KeyUsagePurpose::CrlSign,
    ];
    params
}

/// Whether `holds` is true of the first certificate of a PEM text.
fn first_is(pem: &str, holds: impl FnOnce(&X509Certificate) -> bool) -> bool {
    certificates(pem).is_ok_and(|chain| parse(&chain[0]).is_ok_and(|first| holds(&first)))
}

fn any_is(bundle: &str, holds: impl Fn(&X509Certificate) -> bool) -> bool {
    let all = certificates(bundle).unwrap_or_default();
    all.iter().any(|der| parse(der).is_ok_and(|it| holds(&it)))
}

/// Whether a CA of `bundle` signed the first certificate of `chain`.
pub fn is_issued_by(chain: &str, bundle: &str) -> bool {
    first_is(chain, |leaf| {
        any_is(bundle, |ca| {
            leaf.verify_signature(Some(ca.public_key())).is_ok()
        })
    })
}

/// The same for a CA's certificate. Every kubelet has one from the cluster's CA that is not.
pub(super) fn is_cross_signed_by(certificate: &str, bundle: &str) -> bool {
    first_is(certificate, |it| check_can_sign(it).is_ok()) && is_issued_by(certificate, bundle)
}

pub(super) fn is_self_issued(certificate: &str) -> bool {
    first_is(certificate, is_root)
}

#[expect(
    deprecated,
    reason = "only its signatures are used, and no key exchange"
)]
pub(super) fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Whether the key of a CA of `bundle` made the `signature`.
pub(super) fn has_signed(bundle: &str, message: &[u8], signature: &[u8]) -> bool {
    let algorithms = provider().signature_verification_algorithms;
    any_is(bundle, |ca| {
        let key = &ca.public_key().subject_public_key.data;
        (algorithms.all.iter()).any(|it| it.verify_signature(key, message, signature).is_ok())
    })
}

/// Whether `both`, a certificate and its key in one PEM text, is for `common_name`, has not
/// expired, and was signed by a CA of `bundle`.
pub fn is_usable(both: &str, common_name: &str, bundle: &str, now: SystemTime) -> bool {
    let check = || {
        let chain = certificates(both)?;
        let leaf = parse(&chain[0])?;
        anyhow::Ok(
            PrivateKey::from_pem(both)?.matches(leaf.public_key())
                && super::Subject::of_certificate(&chain[0])?.common_name == common_name
                && now < SystemTime::from(leaf.validity().not_after.to_datetime())
                && is_issued_by(both, bundle),
        )
    };
    check().unwrap_or(false)
}

/// When a certificate of ours was issued.
pub(super) fn issued_at(certificate: &X509Certificate) -> SystemTime {
    SystemTime::from(certificate.validity().not_before.to_datetime()) + BACKDATE
}

/// A signer with the CA's key identifier. Its name is left to [`issuer_name`].
fn issuer(certificate: &X509Certificate, key: PrivateKey) -> rcgen::Issuer<'static, PrivateKey> {
    let mut params = CertificateParams::default();
    for extension in certificate.extensions() {
        if let ParsedExtension::SubjectKeyIdentifier(id) = extension.parsed_extension() {
            params.key_identifier_method = rcgen::KeyIdMethod::PreSpecified(id.0.into());
        }
    }
    rcgen::Issuer::new(params, key)
}

pub(super) fn parse(der: &[u8]) -> Result<X509Certificate<'_>> {
    let parsed = x509_parser::parse_x509_certificate(der);
    Ok(parsed.context("not an X.509 certificate")?.1)
}

fn is_root(certificate: &X509Certificate) -> bool {
    certificate.subject().as_raw() == certificate.issuer().as_raw()
}

fn check_can_sign(certificate: &X509Certificate) -> Result<()> {
    let name = certificate.subject();
    let usage = certificate.key_usage()?;
    let may_sign = certificate.is_ca() && usage.is_none_or(|usage| usage.value.key_cert_sign());
    ensure!(may_sign, "\"{name}\" is not a CA certificate");
    Ok(())
}
