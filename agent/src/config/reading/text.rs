//! A file's bytes as text.

use std::io::Read;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use flate2::read::MultiGzDecoder;

use super::{SIZE_LIMIT, TOO_LARGE, Unreadable};

pub(super) fn decode(mut bytes: Vec<u8>) -> Result<String, Unreadable> {
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let mut inflated = Vec::new();
        MultiGzDecoder::new(bytes.as_slice())
            .take(SIZE_LIMIT as u64 + 1)
            .read_to_end(&mut inflated)
            .map_err(|cause| Unreadable::new(0, format!("the gzip data is damaged: {cause}")))?;
        bytes = inflated;
    }
    if bytes.len() > SIZE_LIMIT {
        return Err(Unreadable::new(0, TOO_LARGE));
    }
    // Without a byte order mark, YAML tells UTF-16 by the zero in its first character.
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or(match bytes[..] {
        [0, 1..=255, ..] => (UTF_16BE, 0),
        [1..=255, 0, ..] => (UTF_16LE, 0),
        _ => (UTF_8, 0),
    });
    let (text, damaged) = encoding.decode_without_bom_handling(&bytes[mark..]);
    if damaged {
        let good = text.split(char::REPLACEMENT_CHARACTER).next();
        return Err(Unreadable::new(
            good.unwrap_or_default().matches('\n').count() + 1,
            format!(
                "the text is not valid {}; save the file as UTF-8",
                encoding.name()
            ),
        ));
    }
    Ok(text.into_owned())
}
