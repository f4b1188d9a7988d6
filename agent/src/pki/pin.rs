//! The pin of a certificate authority, as kubeadm's `--discovery-token-ca-cert-hash` has it.

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

/// The SHA-256 of a DER certificate's SubjectPublicKeyInfo, in lower-case hex.
pub fn of_der(certificate: &[u8]) -> Result<String> {
    let (_, parsed) =
        x509_parser::parse_x509_certificate(certificate).context("not an X.509 certificate")?;
    Ok(hex::encode(Sha256::digest(parsed.public_key().raw)))
}

/// The pin of the first certificate in a PEM bundle.
pub fn of_pem(bundle: &str) -> Result<String> {
    let blocks = certificate_blocks(bundle)?;
    of_der(blocks.first().context("no PEM certificate")?.contents())
}

/// The certificate of an untrusted bundle that has this pin, alone, so that nothing which came
/// along with it gains trust.
pub fn select(bundle: &str, pin: &str) -> Result<String> {
    let mut offered = Vec::new();
    for block in certificate_blocks(bundle)? {
        let found = of_der(block.contents())?;
        if found.eq_ignore_ascii_case(pin) {
            let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
            return Ok(pem::encode_config(&block, unix));
        }
        offered.push(found);
    }
    anyhow::bail!(
        "no certificate has the pinned key {pin} (offered: [{}]); check cluster.ca.sha256, and that this is the right cluster",
        offered.join(", ")
    )
}

fn certificate_blocks(bundle: &str) -> Result<Vec<pem::Pem>> {
    let mut blocks = pem::parse_many(bundle).context("not PEM")?;
    blocks.retain(|block| block.tag() == "CERTIFICATE");
    Ok(blocks)
}
