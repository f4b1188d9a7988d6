//! The config in an instance's user data, which may be compressed and may have other parts.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;

use super::TooLarge;
use super::retry::Fault;
use crate::cloud::Session;

const PART_TYPE: &str = "application/vnd.nodeboot";
const LIMIT: usize = 16 << 20;

pub(super) async fn read(session: &Session) -> Result<Vec<u8>, Fault> {
    let cloud = session
        .home
        .context("user data comes from a cloud; name it with `--cloud`")?;
    let data = cloud.user_data(session).await?;
    Ok(unwrap(data.context("the instance has no user data")?)?)
}

/// `data` itself, or our parts of it if it is a MIME message. Several become a YAML stream.
pub fn unwrap(data: Vec<u8>) -> Result<Vec<u8>> {
    let data = inflate(data)?;
    if !is_mime(&data) {
        return Ok(data);
    }
    let message = mailparse::parse_mail(&data).context("the MIME message is damaged")?;
    let (mut documents, mut size) = (Vec::new(), 0);
    for part in message
        .parts()
        .filter(|part| part.ctype.mimetype == PART_TYPE)
    {
        let document = inflate(part.get_body_raw().context("a MIME part is damaged")?)?;
        size += document.len();
        ensure!(size <= LIMIT, TooLarge(LIMIT));
        documents.push(document);
    }
    ensure!(!documents.is_empty(), "it has no part of type {PART_TYPE}");
    Ok(documents.join(&b"\n---\n"[..]))
}

/// A YAML mapping looks like headers too, but has none of these at its left margin.
fn is_mime(data: &[u8]) -> bool {
    let lines = data.split(|byte| *byte == b'\n');
    lines
        .take_while(|line| !line.trim_ascii().is_empty())
        .any(|line| {
            let name = line.split(|byte| *byte == b':').next().unwrap_or_default();
            name.eq_ignore_ascii_case(b"content-type") || name.eq_ignore_ascii_case(b"mime-version")
        })
}

pub(super) fn inflate(data: Vec<u8>) -> Result<Vec<u8>> {
    if !data.starts_with(&[0x1f, 0x8b]) {
        return Ok(data);
    }
    let mut inflated = Vec::new();
    let mut reader = MultiGzDecoder::new(data.as_slice()).take(LIMIT as u64 + 1);
    reader
        .read_to_end(&mut inflated)
        .context("the gzip data is damaged")?;
    ensure!(inflated.len() <= LIMIT, TooLarge(LIMIT));
    Ok(inflated)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn gzip(data: &[u8]) -> Vec<u8> {
        let mut packed = Vec::new();
        flate2::read::GzEncoder::new(data, flate2::Compression::fast())
            .read_to_end(&mut packed)
            .unwrap();
        packed
    }

    const MESSAGE: &str = "Content-Type: multipart/mixed; boundary=\"B\"\nMIME-Version: 1.0\n\n\
        --B\nContent-Type: text/x-shellscript\n\n#!/bin/sh\n\
        --B\nContent-Type: Application/Vnd.Nodeboot; charset=utf-8\n\na: 1\n\n\
        --B\nContent-Type: application/vnd.nodeboot\nContent-Transfer-Encoding: base64\n\nYjogMgo=\n\
        --B--\n";

    #[test]
    fn our_parts_are_taken_in_order_whatever_their_encoding() {
        for data in [MESSAGE.into(), gzip(MESSAGE.as_bytes())] {
            assert_eq!(
                String::from_utf8(unwrap(data).unwrap()).unwrap(),
                "a: 1\n\n---\nb: 2\n"
            );
        }
    }

    #[test]
    fn a_config_that_mentions_mime_is_not_taken_for_it() {
        let config = b"files:\n- content: |\n    Content-Type: text/plain\n";
        assert_eq!(unwrap(gzip(config)).unwrap(), config);
    }

    #[test]
    fn a_message_without_our_part_a_bomb_and_endless_nesting_are_refused() {
        let foreign = MESSAGE.to_lowercase().replace("nodeboot", "other");
        let level = |n| format!("Content-Type: multipart/mixed; boundary=b{n}x\n\n--b{n}x\n");
        let nested: String = (0..2000).map(level).collect();
        for data in [foreign.into(), gzip(&vec![0; LIMIT + 1]), nested.into()] {
            assert!(unwrap(data).is_err());
        }
    }
}
