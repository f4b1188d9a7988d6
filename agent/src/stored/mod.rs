//! The form of the JSON that one release leaves for the next: an object with a `format`.
//!
//! A field may be added if it has a default. Any other change raises the format, and must still
//! open the files in `tests/stored-format-1`.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub const FORMAT: u64 = 1;

/// It never quotes the file, which may hold secrets.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("a newer nodeboot wrote it (format {0}; this one knows {FORMAT})")]
    Newer(u64),
    #[error("it is damaged")]
    Damaged,
}

/// `content` is a struct.
pub fn encode(content: &impl Serialize) -> String {
    let mut object = json!(content);
    object["format"] = FORMAT.into();
    format!("{object:#}\n")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Unreadable> {
    serde_json::from_value(content(bytes)?).map_err(|_| Unreadable::Damaged)
}

/// The format is looked at first, since the rest of a newer file may have any shape.
fn content(bytes: &[u8]) -> Result<Value, Unreadable> {
    let mut object: Value = serde_json::from_slice(bytes).unwrap_or_default();
    let format = (object.as_object_mut()).and_then(|fields| fields.remove("format")?.as_u64());
    match format {
        Some(1..=FORMAT) => Ok(object),
        Some(0) | None => Err(Unreadable::Damaged),
        Some(newer) => Err(Unreadable::Newer(newer)),
    }
}

#[cfg(test)]
pub mod fixture;

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn a_newer_file_is_told_from_a_damaged_one_whatever_its_shape() {
        let read = |text: &str| decode::<BTreeMap<String, u8>>(text.as_bytes());
        assert_eq!(read(r#"{"format": 1, "a": 2}"#).unwrap()["a"], 2);
        assert_eq!(read(r#"{"a": [], "format": 2}"#), Err(Unreadable::Newer(2)));
        for text in [
            "",
            "[1]",
            "{}",
            r#"{"format": 0}"#,
            r#"{"format": 1, "a": []}"#,
        ] {
            assert_eq!(read(text), Err(Unreadable::Damaged), "{text}");
        }
    }
}
