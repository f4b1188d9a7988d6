//! Bootstrap tokens.

use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::hmac;

use crate::types::Sha256;

const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789";
const ID_LENGTH: usize = 6;
const SECRET_LENGTH: usize = 16;
const MALFORMED: &str =
    "is not a bootstrap token: 6 lower-case letters or digits, a dot, and 16 more";

/// It has no `Display` or `Debug`, so that it cannot slip into a log.
#[derive(Clone)]
pub struct BootstrapToken {
    /// Public: it names the token.
    pub id: String,
    pub secret: String,
}

impl BootstrapToken {
    pub fn generate() -> Result<Self> {
        let mut text = String::new();
        while text.len() < ID_LENGTH + SECRET_LENGTH {
            // Taking a remainder instead would favour some letters.
            let [byte] = super::random()?;
            text.extend(ALPHABET.get(usize::from(byte & 63)).map(|c| char::from(*c)));
        }
        let secret = text.split_off(ID_LENGTH);
        Ok(Self { id: text, secret })
    }

    /// Reads the token from the bytes of a file or a variable.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, &'static str> {
        let text = crate::types::text(bytes).map_err(
            |_| "is not a bootstrap token in UTF-8, or in UTF-16 with a byte order mark",
        )?;
        text.trim().parse()
    }

    /// Whether `signature` is this token's detached JWS of `content`, as in `cluster-info`.
    pub fn has_signed(&self, content: &str, signature: &str) -> bool {
        let Some((header, tag)) = signature.split_once("..") else {
            return false;
        };
        // Kubernetes signs with HS256 alone, so the header gets no say in the algorithm.
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.secret.as_bytes());
        let signed = format!("{header}.{}", BASE64_URL_SAFE_NO_PAD.encode(content));
        let tag = BASE64_URL_SAFE_NO_PAD.decode(tag).unwrap_or_default();
        hmac::verify(&key, signed.as_bytes(), &tag).is_ok()
    }

    pub fn expose(&self) -> String {
        format!("{}.{}", self.id, self.secret)
    }
}

impl FromStr for BootstrapToken {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_part = |part: &str, length| {
            part.len() == length && part.bytes().all(|b| ALPHABET.contains(&b))
        };
        let is_token =
            |(id, secret): &(&str, &str)| is_part(id, ID_LENGTH) && is_part(secret, SECRET_LENGTH);
        let (id, secret) = (text.split_once('.').filter(is_token)).ok_or(MALFORMED)?;
        let (id, secret) = (id.into(), secret.into());
        Ok(Self { id, secret })
    }
}

/// What `join` takes: a token, with all that a blank machine needs to trust the cluster.
#[derive(Clone)]
pub struct PinnedToken {
    pub token: BootstrapToken,
    /// The hash of the CA's public key.
    pub ca: Sha256,
    /// Only for messages, since the cluster forgets a token when it expires.
    pub expires: SystemTime,
}

impl PinnedToken {
    pub fn expose(&self) -> String {
        let expires = self.expires.duration_since(UNIX_EPOCH).unwrap_or_default();
        format!("{}.{}.{}", self.token.expose(), self.ca, expires.as_secs())
    }
}

impl FromStr for PinnedToken {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().parse::<BootstrapToken>().is_ok() {
            return Err("lacks the hash of the cluster's CA");
        }
        let parse = || {
            let (rest, expires) = text
                .trim()
                .rsplit_once('.')
                .filter(|(_, end)| end.len() == 10)?;
            let (token, ca) = rest.rsplit_once('.')?;
            Some(Self {
                token: token.parse().ok()?,
                ca: ca.parse().ok()?,
                expires: UNIX_EPOCH + Duration::from_secs(expires.parse::<u32>().ok()?.into()),
            })
        };
        parse().ok_or("is cut short, or is no join token")
    }
}
