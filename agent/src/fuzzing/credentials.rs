//! Locations, pins, signatures, user data, certificates and keys.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use super::{Parser, Target, files, gzip, round_trip, text, texts};
use crate::assets::lock::find_checksum;
use crate::pki::encryption::EncryptionKeys;
use crate::pki::token::BootstrapToken;
use crate::pki::{self, Authority, Csr, LeafSpec, PrivateKey, Subject, Usage, Validity};
use crate::source::trust::Pinned;
use crate::source::trust::signature::SigningKey;
use crate::source::user_data;
use crate::stored::snapshot_name::Snapshot;

pub const CREDENTIALS: Target = Target {
    name: "credentials",
    parsers: &[
        Parser::new(
            |data| round_trip(text(data)?, Pinned::expose),
            || {
                let hex = "ab".repeat(32);
                texts(&[
                    &format!("http://u:p@[::1]:8/a?b#sha256={hex}"),
                    &format!("s3://bucket/a%20b#ed25519={hex}&serial=2"),
                    "gs://bucket/a",
                    "file:///a/b",
                    "env:NAME",
                ])
            },
        ),
        Parser::new(signature, || vec![SIGNER.sign("a: b\n", 1, "a").into()]),
        Parser::new(
            |data| user_data::unwrap(data.into()).ok().map(drop),
            || vec![MIME.into(), gzip(MIME.as_bytes())],
        ),
        Parser::new(der, || {
            let last = |text| pem::parse_many(text).unwrap().pop();
            let blocks = files("agent/src/pki/testdata/*.*").into_iter();
            Vec::from_iter(blocks.map(|text| last(text).unwrap().into_contents()))
        }),
        Parser::new(
            |data| {
                EncryptionKeys::parse(data)
                    .ok()
                    .map(|it| drop(it.history.server_chain()))
            },
            || texts(&[&EncryptionKeys::generate().unwrap().to_json()]),
        ),
        Parser::new(short_text, || {
            texts(&[
                "abcdef.0123456789abcdef",
                "etcd-20260102T030405Z-r1234.db",
                &format!("{} *./a\n", "ab".repeat(32)),
            ])
        }),
    ],
};

const MIME: &str = "Content-Type: multipart/mixed; boundary=b\n\n--b\n\
    Content-Type: application/vnd.nodeboot\nContent-Transfer-Encoding: base64\n\nYTogYg==\n--b--\n";

static SIGNER: LazyLock<SigningKey> =
    LazyLock::new(|| SigningKey::from_pem(&SigningKey::generate().unwrap()).unwrap());

/// Only the seed is signed; and any text can be.
fn signature(data: &[u8]) -> Option<()> {
    let key = SIGNER.public();
    let signed = SIGNER.sign(text(data)?, 7, "a");
    assert_eq!(key.verify(&signed).unwrap().serial, 7);
    assert_eq!(key.verify(text(data)?).ok()?.serial, 1);
    assert!(data.ends_with(b"\na: b\n"));
    Some(())
}

/// As DER, which a fuzzer can change more usefully than base64.
fn der(data: &[u8]) -> Option<()> {
    static AUTHORITY: LazyLock<(Authority, String)> = LazyLock::new(|| {
        let made = Authority::generate("ca", SystemTime::now()).unwrap();
        let authority = Authority::load(&made.certificate, &made.key).unwrap();
        (authority, made.key)
    });
    let ((authority, own_key), now) = (&*AUTHORITY, SystemTime::now());
    let labelled = |label| pem::encode(&pem::Pem::new(label, data));
    let (certificate, request) = (labelled("CERTIFICATE"), labelled("CERTIFICATE REQUEST"));
    let spec = LeafSpec::new("a", Usage::Client, Duration::from_secs(60));
    Validity::of(&certificate);
    _ = pki::pin::of_pem(&certificate);
    _ = Authority::load(&certificate, own_key);
    assert!(spec.check(authority, &certificate, own_key, now).is_err());
    let is_request = Csr::from_pem(request.as_bytes()).is_ok()
        && authority.certify(&spec, &request, now).is_ok();
    let is_key = ["PRIVATE KEY", "EC PRIVATE KEY", "RSA PRIVATE KEY"]
        .into_iter()
        .any(|label| PrivateKey::from_pem(&labelled(label)).is_ok());
    let is_certificate = x509_parser::parse_x509_certificate(data).is_ok();
    _ = Subject::of_certificate(data);
    (is_request || is_key || is_certificate).then_some(())
}

fn short_text(data: &[u8]) -> Option<()> {
    let text = text(data)?;
    let accepted = [
        BootstrapToken::from_bytes(data).is_ok(),
        Snapshot::parse(text).is_some(),
        find_checksum(text, "a").is_some(),
    ];
    accepted.contains(&true).then_some(())
}
