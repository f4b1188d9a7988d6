//! The one reader and writer of PEM.
//!
//! It finds every block that OpenSSL finds, and also those of files that were indented, or joined
//! without a line break.

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use yasna::models::ObjectIdentifier;

use crate::types::{quoted, text, text_lossy};

const BEGIN: &str = "-----BEGIN ";
const CERTIFICATE: &str = "CERTIFICATE";
/// OpenSSL's label for a certificate that is followed by what it may be trusted for.
const TRUSTED_CERTIFICATE: &str = "TRUSTED CERTIFICATE";
/// `serverAuth` and `anyExtendedKeyUsage`.
const SERVER_USAGES: [&[u64]; 2] = [&[1, 3, 6, 1, 5, 5, 7, 3, 1], &[2, 5, 29, 37, 0]];

pub fn encode(label: &str, der: &[u8]) -> String {
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), unix)
}

/// Each block of a text by itself, in the form that every program reads. A damaged text has none.
pub fn split(text: &str) -> Vec<String> {
    let blocks = blocks(text).unwrap_or_default();
    Vec::from_iter(blocks.iter().map(|it| encode(it.tag(), it.contents())))
}

/// The certificates of a bundle: at least one.
pub fn certificates(bundle: impl AsRef<[u8]>) -> Result<Vec<CertificateDer<'static>>> {
    let bundle = bundle.as_ref();
    let mut all = Vec::new();
    for block in blocks(&text_lossy(bundle))? {
        all.extend(certificate_in(&block)?.map(CertificateDer::from));
    }
    if all.is_empty() {
        let is_der = x509_parser::parse_x509_certificate(bundle).is_ok();
        ensure!(
            !is_der,
            "expected a PEM certificate, and found DER; convert it with `openssl x509 -inform der`"
        );
        text(bundle).map_err(|cause| anyhow!("expected a PEM certificate, but {cause}"))?;
        check_whole(bundle)?;
        bail!("expected a PEM certificate");
    }
    Ok(all)
}

/// The certificates of a bundle and nothing else, in the form that every program reads.
pub fn certificates_text(bundle: impl AsRef<[u8]>) -> Result<String> {
    let all = certificates(bundle)?;
    Ok(all.iter().map(|der| encode(CERTIFICATE, der)).collect())
}

/// Fails if a bundle has something that was meant as a certificate, and cannot serve as one.
pub fn check_whole(bundle: &[u8]) -> Result<()> {
    let text = text_lossy(bundle);
    let mut count = 0;
    for block in blocks(&text)? {
        ensure!(
            !["PKCS7", "CMS"].contains(&block.tag()),
            "it holds a PKCS #7 block; convert that with `openssl pkcs7 -print_certs`"
        );
        count += usize::from(block.tag().ends_with(CERTIFICATE));
        match certificate_in(&block)? {
            Some(der) => ensure!(
                x509_parser::parse_x509_certificate(&der).is_ok(),
                "its certificate {count} is damaged; a line of it may be missing"
            ),
            None => ensure!(
                block.tag() != TRUSTED_CERTIFICATE,
                "its certificate {count} is marked as not trusted for TLS servers; remove it, or \
                 remove the mark with `openssl x509`"
            ),
        }
    }
    let is_end = |line: &&str| line.contains("END ") && line.contains(CERTIFICATE);
    let ends = significant_lines(&text).filter(is_end);
    ensure!(
        ends.filter(|line| !line.contains(" REQUEST")).count() <= count,
        "a certificate in it lacks its first line, `-----BEGIN CERTIFICATE-----`"
    );
    Ok(())
}

/// The first private key, in PKCS #1, SEC 1 or PKCS #8.
pub fn private_key(file: impl AsRef<[u8]>) -> Result<PrivateKeyDer<'static>> {
    let file = file.as_ref();
    for block in blocks(&text_lossy(file))? {
        let der = block.contents().to_vec();
        return Ok(match block.tag() {
            "PRIVATE KEY" => PrivateKeyDer::Pkcs8(der.into()),
            "RSA PRIVATE KEY" => PrivateKeyDer::Pkcs1(der.into()),
            "EC PRIVATE KEY" => PrivateKeyDer::Sec1(der.into()),
            "ENCRYPTED PRIVATE KEY" => bail!(ENCRYPTED),
            _ => continue,
        });
    }
    text(file).map_err(|cause| anyhow!("expected a PEM private key, but {cause}"))?;
    bail!("no unencrypted PEM private key")
}

const ENCRYPTED: &str = "the private key is encrypted; decrypt it with `openssl pkey`";

/// The first private key and nothing else, in the form that every program reads.
pub fn private_key_text(file: impl AsRef<[u8]>) -> Result<String> {
    let key = private_key(file)?;
    let label = match key {
        PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
        PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
        _ => "PRIVATE KEY",
    };
    Ok(encode(label, key.secret_der()))
}

/// A file's certificates and key for another program, whose reader may be stricter than ours.
/// A file with neither stays as it is.
pub fn normalized(file: &[u8]) -> Vec<u8> {
    let parts = [certificates_text(file), private_key_text(file)];
    match String::from_iter(parts.into_iter().flatten()) {
        text if text.is_empty() => file.to_vec(),
        text => text.into(),
    }
}

/// Whether the file shows any sign of a private key, even a damaged one.
pub fn has_private_key(file: impl AsRef<[u8]>) -> bool {
    text_lossy(file.as_ref()).contains("PRIVATE KEY")
}

/// The DER of a CSR. Its signer has a reader of its own, so the text may hold no second block.
pub(super) fn request(bytes: &[u8]) -> Result<Vec<u8>> {
    let text = str::from_utf8(bytes).ok();
    let text = text.filter(|text| text.matches(BEGIN).count() == 1);
    let block = text.and_then(|text| blocks(text).ok()?.pop());
    let block = block.context("the CSR is not one PEM block")?;
    ensure!(
        block.tag() == "CERTIFICATE REQUEST",
        "the PEM block is not a CERTIFICATE REQUEST"
    );
    Ok(block.into_contents())
}

fn significant_lines(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.split(['\n', '\r']).map(str::trim);
    lines.filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn blocks(text: &str) -> Result<Vec<pem::Pem>> {
    let text = Vec::from_iter(significant_lines(text)).join("\n");
    // One at a time, since the parser passes over a block that has no end.
    let read = |(index, rest): (usize, &str)| {
        ensure!(!rest.contains("Proc-Type: 4,ENCRYPTED"), ENCRYPTED);
        // The parser's errors can quote the input, so they are dropped.
        pem::parse(format!("{BEGIN}{rest}")).map_err(|_| {
            let mut label = rest.split(|c: char| !c.is_ascii_uppercase() && c != ' ');
            let fault = match rest.contains("-----END ") {
                true => "is not base64 between matching BEGIN and END lines",
                false => "has no END line",
            };
            let (number, label) = (index + 1, quoted(label.next().unwrap_or_default()));
            anyhow!("the PEM text is damaged: block {number} ({label}) {fault}")
        })
    };
    text.split(BEGIN).skip(1).enumerate().map(read).collect()
}

/// `None` for another kind of block, and for a certificate that OpenSSL would not trust.
fn certificate_in(block: &pem::Pem) -> Result<Option<Vec<u8>>> {
    let der = block.contents();
    match block.tag() {
        CERTIFICATE | "X509 CERTIFICATE" => Ok(Some(der.to_vec())),
        TRUSTED_CERTIFICATE => {
            let damaged = "a TRUSTED CERTIFICATE block is damaged";
            let parsed = x509_parser::parse_x509_certificate(der).ok();
            let (settings, _) = parsed.context(damaged)?;
            let is_trusted =
                settings.is_empty() || trusts_servers(settings).ok().context(damaged)?;
            Ok(is_trusted.then(|| der[..der.len() - settings.len()].to_vec()))
        }
        _ => Ok(None),
    }
}

/// Reads OpenSSL's `X509_CERT_AUX`: the trusted usages, the rejected ones, and then names.
fn trusts_servers(settings: &[u8]) -> yasna::ASN1Result<bool> {
    fn has_servers(list: yasna::BERReader) -> yasna::ASN1Result<bool> {
        let is_for_servers = |it: &ObjectIdentifier| SERVER_USAGES.contains(&&it.components()[..]);
        let usages = list.collect_sequence_of(|usage| usage.read_oid())?;
        Ok(usages.iter().any(is_for_servers))
    }
    let rejected = yasna::Tag::context(0);
    let verdicts = yasna::parse_der(settings, |fields| {
        fields.collect_sequence_of(|field| match field.lookahead_tag()? {
            yasna::tags::TAG_SEQUENCE => has_servers(field),
            tag if tag == rejected => Ok(!field.read_tagged_implicit(tag, has_servers)?),
            _ => field.read_der().map(|_| true),
        })
    })?;
    Ok(!verdicts.contains(&false))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: &str = include_str!("testdata/rsa-root.crt");
    const TWO: &str = include_str!("testdata/ec-intermediate.crt");
    const KEY: &str = include_str!("testdata/rsa-pkcs1.key");

    #[test]
    fn no_way_to_save_or_join_a_bundle_loses_a_certificate() {
        let both = format!("{ONE}{TWO}");
        let utf16 = format!("\u{feff}{both}");
        for bundle in [
            format!("\u{feff}{ONE}\u{feff}{TWO}").into_bytes(),
            format!("{}{TWO}", ONE.trim_end()).into(),
            format!("subject=one\n{ONE}{KEY}{TWO}the end").into(),
            format!("{both}{}", format!("\n{ONE}").replace('\n', "\n# ")).into(),
            both.replace("CERTIFICATE", "X509 CERTIFICATE").into(),
            both.replace("CERTIFICATE", TRUSTED_CERTIFICATE).into(),
            both.replace('\n', " \r\n\r\n  ").into(),
            both.replace('\n', "\r").into(),
            both.replace('\n', " ").into(),
            [b"Z\xfcrich\n", both.as_bytes()].concat(),
            utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ] {
            let shown = text_lossy(&bundle);
            assert_eq!(certificates_text(&bundle).unwrap(), both, "{shown}");
            assert!(check_whole(&bundle).is_ok(), "{shown}");
        }
    }

    #[test]
    fn a_damaged_bundle_is_refused_with_the_cause() {
        let without = |line| {
            let mut lines = Vec::from_iter(TWO.split_inclusive('\n'));
            lines.remove(line);
            format!("{ONE}{}{ONE}", lines.concat()).into_bytes()
        };
        for (bundle, cause) in [
            (without(0), "lacks its first line"),
            (without(3), "certificate 2 is damaged"),
            (
                without(TWO.lines().count() - 1),
                "block 2 (`CERTIFICATE`) has no END",
            ),
            (ONE.replace("MII", "M?I").into(), "not base64"),
            (encode("PKCS7", b"a").into(), "openssl pkcs7"),
            (certificates(ONE).unwrap()[0].to_vec(), "found DER"),
            (ONE.bytes().flat_map(|it| [it, 0]).collect(), "UTF-16"),
        ] {
            let read = certificates(&bundle).and_then(|_| check_whole(&bundle));
            let error = read.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_key_is_found_among_other_blocks_and_an_encrypted_one_is_named() {
        let file = format!("\u{feff}{}{KEY}", ONE.trim_end());
        let expected = format!("{ONE}{KEY}");
        assert_eq!(normalized(file.as_bytes()), expected.as_bytes());
        assert_eq!(private_key_text(file).unwrap(), KEY);
        let legacy = KEY.replacen('\n', "\nProc-Type: 4,ENCRYPTED\n\n", 1);
        for file in [encode("ENCRYPTED PRIVATE KEY", b"a"), legacy] {
            assert_eq!(private_key(file).unwrap_err().to_string(), ENCRYPTED);
        }
    }

    #[test]
    fn a_request_with_a_second_block_is_refused() {
        let csr = include_str!("testdata/node.csr");
        assert!(request(csr.as_bytes()).is_ok());
        assert!(request(format!(" {csr}{csr}").as_bytes()).is_err());
    }
}
