//! Finding secrets in a config that others will be able to read. No I/O.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::config::values::Fragment;
use crate::config::{self, Document};

/// A key in a kubeconfig in a base64 file is encoded twice.
const ENCODINGS: usize = 2;
/// No key is shorter, in base64.
const SHORTEST_KEY: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exposure {
    SensitiveFile,
    Password,
    Token,
    PrivateKey,
}

impl Exposure {
    pub fn describe(self) -> &'static str {
        match self {
            Self::SensitiveFile => "a sensitive file",
            Self::Password => "a password",
            Self::Token => "a token",
            Self::PrivateKey => "a private key",
        }
    }
}

/// The worst that `document` gives away, be it in a comment or in a value that another overrides.
pub fn exposure(document: &Document) -> Option<Exposure> {
    let in_text = in_text(&document.text().unwrap_or_default(), ENCODINGS);
    let values = config::read::<Fragment>(vec![document.clone()], |_, _| ()).ok();
    in_text.max(values.and_then(|(values, _)| in_value(&Value::Object(values))))
}

fn in_value(value: &Value) -> Option<Exposure> {
    match value {
        Value::String(text) => in_text(text, ENCODINGS),
        Value::Array(items) => items.iter().filter_map(in_value).max(),
        Value::Object(map) => {
            let has = |key| value[key].is_string();
            let own = [
                (has("token"), Exposure::Token),
                (has("password"), Exposure::Password),
                (
                    has("content") && value["sensitive"] == true,
                    Exposure::SensitiveFile,
                ),
            ];
            worst(own).max(map.values().filter_map(in_value).max())
        }
        _ => None,
    }
}

fn in_text(text: &str, encodings: usize) -> Option<Exposure> {
    let has_password = |word| url::Url::parse(word).is_ok_and(|url| url.password().is_some());
    let mut words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    let plain = worst([
        (text.contains("PRIVATE KEY-----"), Exposure::PrivateKey),
        (words.any(is_bootstrap_token), Exposure::Token),
        (
            text.split_whitespace().any(has_password),
            Exposure::Password,
        ),
    ]);
    if encodings == 0 {
        return plain;
    }
    let unwrapped: String = text.split_whitespace().collect();
    let decoded = (text.split(|c: char| !c.is_ascii_alphanumeric() && !"+/=".contains(c)))
        .chain([&*unwrapped])
        .filter(|word| word.len() >= SHORTEST_KEY)
        .filter_map(|word| BASE64_STANDARD.decode(word).ok());
    let encoded = decoded.map(|bytes| in_text(&String::from_utf8_lossy(&bytes), encodings - 1));
    plain.max(encoded.flatten().max())
}

fn is_bootstrap_token(word: &str) -> bool {
    let parts: Vec<_> = word.split('.').map(str::len).collect();
    parts == [6, 16] && !word.contains(|c: char| c.is_ascii_uppercase())
}

fn worst(signs: impl IntoIterator<Item = (bool, Exposure)>) -> Option<Exposure> {
    (signs.into_iter())
        .filter_map(|(is_seen, exposure)| is_seen.then_some(exposure))
        .max()
}
