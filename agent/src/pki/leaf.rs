//! What a leaf certificate should say, and whether one on disk still does.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{CertificateParams, DistinguishedName, DnType, IsCa, KeyUsagePurpose, SanType};
use x509_parser::prelude::X509Certificate;

use super::authority::{self, Authority};
use super::{PrivateKey, Subject};

/// Which ends of a TLS connection may present the certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Server,
    Client,
    ServerAndClient,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeafSpec {
    pub common_name: String,
    /// Kubernetes reads these as groups. At most two.
    pub organizations: Vec<String>,
    pub dns_names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub usage: Usage,
    pub lifetime: Duration,
}

/// A certificate, followed by its chain, and its key, as PEM.
#[derive(Clone, Default, PartialEq)]
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

/// Why a key and certificate must be issued again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Defect {
    #[error("the key is empty or unreadable")]
    UnreadableKey,
    #[error("the certificate is empty or unreadable")]
    UnreadableCertificate,
    #[error("the key does not belong to the certificate")]
    KeyMismatch,
    #[error("another authority signed it")]
    OtherIssuer,
    #[error("its subject is different")]
    OtherSubject,
    #[error("its names are [{found}], not [{wanted}]")]
    OtherNames { found: String, wanted: String },
    #[error("its usages are different")]
    OtherUsage,
    #[error("it lasts longer than is configured")]
    TooLong,
    #[error("it is not valid yet")]
    NotYetValid,
    #[error("it has expired")]
    Expired,
    #[error("it is due for renewal")]
    DueForRenewal,
}

/// The group whose rights the API server never checks.
pub const MASTERS: &str = "system:masters";

impl LeafSpec {
    /// A spec without organizations or alternative names.
    pub fn new(common_name: impl Into<String>, usage: Usage, lifetime: Duration) -> Self {
        Self {
            common_name: common_name.into(),
            organizations: Vec::new(),
            dns_names: Vec::new(),
            addresses: Vec::new(),
            usage,
            lifetime,
        }
    }

    /// A client that may do anything, even before the cluster has any role.
    pub fn admin(name: &str, lifetime: Duration) -> Self {
        Self {
            organizations: vec![MASTERS.into()],
            ..Self::new(name, Usage::Client, lifetime)
        }
    }

    /// Says whether a PEM key and certificate still satisfy this spec at `now`.
    pub fn check(
        &self,
        authority: &Authority,
        certificate: &str,
        key: &str,
        now: SystemTime,
    ) -> Result<(), Defect> {
        let unreadable = |_| Defect::UnreadableCertificate;
        let key = PrivateKey::from_pem(key).map_err(|_| Defect::UnreadableKey)?;
        let chain = super::certificates(certificate).map_err(unreadable)?;
        let leaf = authority::parse(&chain[0]).map_err(unreadable)?;
        if !key.matches(leaf.public_key()) {
            return Err(Defect::KeyMismatch);
        }
        let issuer = authority.parsed().map_err(|_| Defect::OtherIssuer)?;
        if leaf.issuer().as_raw() != issuer.subject().as_raw()
            || leaf.verify_signature(Some(issuer.public_key())).is_err()
        {
            return Err(Defect::OtherIssuer);
        }
        self.check_subject(&Subject::of_certificate(&chain[0]).map_err(unreadable)?)?;
        let usages = leaf.extended_key_usage().ok().flatten();
        let usages = usages.map(|found| (found.value.server_auth, found.value.client_auth));
        if usages != Some((self.usage != Usage::Client, self.usage != Usage::Server)) {
            return Err(Defect::OtherUsage);
        }
        self.check_time(&leaf, &issuer, now)
    }

    fn check_subject(&self, found: &Subject) -> Result<(), Defect> {
        let wanted = self.subject();
        if (&found.common_name, &found.organizations)
            != (&wanted.common_name, &wanted.organizations)
        {
            return Err(Defect::OtherSubject);
        }
        if *found != wanted {
            return Err(Defect::OtherNames {
                found: names(found),
                wanted: names(&wanted),
            });
        }
        Ok(())
    }

    fn check_time(
        &self,
        leaf: &X509Certificate,
        issuer: &X509Certificate,
        now: SystemTime,
    ) -> Result<(), Defect> {
        let validity = leaf.validity();
        let end = SystemTime::from(validity.not_after.to_datetime());
        let issued = authority::issued_at(leaf);
        let lifetime = end.duration_since(issued).unwrap_or_default();
        // Renewal falls between 60% and 80% of the lifetime. The serial number is random, so
        // nodes that were set up together do not restart together.
        let stagger = f64::from(leaf.raw_serial().last().copied().unwrap_or(0)) / 255.0;
        let renewal = issued + lifetime.mul_f64(0.6 + 0.2 * stagger);
        let can_be_extended = validity.not_after < issuer.validity().not_after;
        if now < SystemTime::from(validity.not_before.to_datetime()) {
            Err(Defect::NotYetValid)
        } else if now > end {
            Err(Defect::Expired)
        } else if lifetime > self.lifetime.saturating_add(Duration::from_secs(1)) {
            Err(Defect::TooLong)
        } else if now >= renewal && can_be_extended {
            Err(Defect::DueForRenewal)
        } else {
            Ok(())
        }
    }

    fn subject(&self) -> Subject {
        Subject {
            common_name: self.common_name.clone(),
            organizations: self.organizations.iter().cloned().collect(),
            dns_names: self.dns_names.iter().cloned().collect(),
            addresses: self.addresses.iter().copied().collect(),
            other_names: BTreeSet::new(),
        }
    }

    pub(super) fn params(&self) -> Result<CertificateParams> {
        let subject = self.subject();
        let mut name = DistinguishedName::new();
        // rcgen keeps one value per attribute, but does not know that these two are the same.
        let slots = [
            DnType::OrganizationName,
            DnType::CustomDnType(vec![2, 5, 4, 10]),
        ];
        ensure!(
            subject.organizations.len() <= slots.len(),
            "the certificate for {} can have at most two organizations",
            self.common_name
        );
        for (slot, organization) in slots.into_iter().zip(subject.organizations) {
            name.push(slot, organization);
        }
        name.push(DnType::CommonName, subject.common_name);
        let mut params = CertificateParams::default();
        params.distinguished_name = name;
        for name in subject.dns_names {
            let ascii = name.as_str().try_into();
            let ascii = ascii.with_context(|| format!("{name:?} is not ASCII"))?;
            params.subject_alt_names.push(SanType::DnsName(ascii));
        }
        let addresses = subject.addresses.into_iter().map(SanType::IpAddress);
        params.subject_alt_names.extend(addresses);
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = match self.usage {
            Usage::Server => vec![ServerAuth],
            Usage::Client => vec![ClientAuth],
            Usage::ServerAndClient => vec![ServerAuth, ClientAuth],
        };
        Ok(params)
    }
}

impl fmt::Debug for Issued {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Issued")
            .field("certificate", &self.certificate)
            .finish_non_exhaustive()
    }
}

fn names(subject: &Subject) -> String {
    let addresses = subject.addresses.iter().map(IpAddr::to_string);
    let texts = subject.dns_names.iter().chain(&subject.other_names);
    Vec::from_iter(texts.cloned().chain(addresses)).join(", ")
}
