//! Decoding the text files that an operator supplies.

use std::borrow::Cow;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{cause}; save it as UTF-8")]
pub struct NotText {
    cause: Cause,
    /// Where the first bad byte is.
    pub line: usize,
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum Cause {
    #[error("the text is not valid {0}")]
    Invalid(&'static str),
    #[error("the text has NUL bytes, as UTF-16 without a byte order mark and UTF-32 do")]
    Nul,
}

/// Decodes UTF-8, or what a byte order mark names.
pub fn text(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    let (cause, at) = match text.find('\0') {
        None if !is_damaged => return Ok(text),
        None => {
            let at = text.find(char::REPLACEMENT_CHARACTER);
            (Cause::Invalid(encoding.name()), at.unwrap_or_default())
        }
        Some(at) => (Cause::Nul, at),
    };
    let line = text[..at].matches('\n').count() + 1;
    Err(NotText { cause, line })
}

/// As [`text`], for a format that is ASCII apart from its comments, which may be in any encoding.
pub fn text_lossy(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// `text` as one word of a shell's command.
pub fn shell_word(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
