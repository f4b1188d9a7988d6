//! A quick look at YAML text before the real scanner gets it.
//!
//! That scanner takes time quadratic in the depth of brackets, and reads a whole document before
//! anyone can object. This one only skips scalars and counts. Its limit is lax, so that a rough
//! reading refuses no valid file; the exact limit is applied to the parsed values.

use super::{DEPTH_LIMIT, TOO_DEEP, TOO_LARGE, Unreadable, VALUE_LIMIT};

const LAX_DEPTH_LIMIT: usize = 4 * DEPTH_LIMIT;

pub(super) fn check(text: &str) -> Result<(), Unreadable> {
    let bytes = text.as_bytes();
    let refuse = |at: usize, message| {
        let line = bytes[..at].iter().filter(|byte| **byte == b'\n').count() + 1;
        Err(Unreadable::new(line, message))
    };
    let (mut at, mut brackets, mut dashes) = (0, 0usize, 0);
    let mut separators = 0;
    while let Some(&byte) = bytes.get(at) {
        let rest = &bytes[at..];
        // Each of these starts a value, and the scanner would hold them all in memory.
        separators += usize::from(matches!(byte, b',' | b'-' | b':'));
        if separators > VALUE_LIMIT {
            return refuse(at, TOO_LARGE);
        }
        at += match byte {
            b'\n' | b'\r' => {
                dashes = 0;
                1
            }
            b' ' | b'\t' | b',' => 1,
            b'#' => line_length(rest),
            b'"' | b'\'' => quoted_length(rest),
            b'[' | b'{' => {
                brackets += 1;
                1
            }
            b']' | b'}' => {
                brackets = brackets.saturating_sub(1);
                1
            }
            b':' if brackets > 0 || is_break(rest.get(1)) => 1,
            b'-' | b'?' if is_break(rest.get(1)) => {
                dashes += usize::from(brackets == 0);
                1
            }
            // serde_yaml drops this tag, and the file would silently get the base64 text.
            b'!' if rest.starts_with(b"!!binary") => {
                return refuse(at, "`!!binary` is not supported; use `encoding: base64`");
            }
            b'&' | b'!' | b'*' => length_until(rest, |i| is_break(rest.get(i)) || is_flow(rest[i])),
            b'-' if rest.starts_with(b"---") && is_break(rest.get(3)) => 3,
            b'|' | b'>' if brackets == 0 => block_length(bytes, at),
            _ => length_until(rest, |i| match rest[i] {
                b'\n' | b'\r' => true,
                b':' => is_break(rest.get(i + 1)),
                b'#' => is_break(rest.get(i - 1)),
                other => brackets > 0 && is_flow(other),
            }),
        };
        if brackets + dashes > LAX_DEPTH_LIMIT {
            return refuse(at, TOO_DEEP);
        }
    }
    Ok(())
}

fn is_break(byte: Option<&u8>) -> bool {
    byte.is_none_or(u8::is_ascii_whitespace)
}

fn is_flow(byte: u8) -> bool {
    b",[]{}".contains(&byte)
}

/// At least 1, so that the scan always moves on.
fn length_until(bytes: &[u8], ends: impl Fn(usize) -> bool) -> usize {
    (1..bytes.len()).find(|i| ends(*i)).unwrap_or(bytes.len())
}

fn line_length(bytes: &[u8]) -> usize {
    length_until(bytes, |i| matches!(bytes[i], b'\n' | b'\r'))
}

fn quoted_length(bytes: &[u8]) -> usize {
    let mut at = 1;
    while at < bytes.len() && bytes[at] != bytes[0] {
        at += if bytes[0] == b'"' && bytes[at] == b'\\' {
            2
        } else {
            1
        };
    }
    (at + 1).min(bytes.len())
}

/// The length of the block scalar whose `|` or `>` is at `start`.
fn block_length(bytes: &[u8], start: usize) -> usize {
    let indent = |line: &[u8]| line.iter().take_while(|byte| **byte == b' ').count();
    let header = bytes[..start].rsplit(|byte| *byte == b'\n').next();
    let mut least = indent(header.unwrap_or_default()) + 1;
    let mut lines = bytes[start..].split_inclusive(|byte| *byte == b'\n');
    let mut length = lines.next().map_or(1, <[u8]>::len);
    let mut first = true;
    for line in lines {
        if !line.trim_ascii().is_empty() {
            if indent(line) < least {
                break;
            }
            if std::mem::take(&mut first) {
                least = indent(line);
            }
        }
        length += line.len();
    }
    length
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_inside_scalars_and_comments_do_not_count() {
        let many = "[{".repeat(500);
        for text in [
            format!("a: |\n  {many}\n\n  - {many}\nb: 1"),
            format!("- a: \"\\\"{many}\"\n  b: 'it''s {many}' # {many}"),
            format!("a: plain {many}"),
        ] {
            assert!(check(&text).is_ok(), "{text}");
        }
    }

    #[test]
    fn deep_nesting_is_found_however_it_is_dressed() {
        for unit in ["[", "{a: ", "[\"]\",", "- ", "[ # ]\n", "&a [", "{\"a\":"] {
            let text = format!("--- \nx: |\n  it's\ny:\n  {}", unit.repeat(1000));
            assert_eq!(check(&text).unwrap_err().message, TOO_DEEP, "{unit}");
        }
    }

    #[test]
    fn millions_of_tiny_values_are_refused_unparsed() {
        let text = format!("[{}]", "a,".repeat(VALUE_LIMIT + 1));
        assert_eq!(check(&text).unwrap_err().message, TOO_LARGE);
    }

    #[test]
    fn no_text_makes_the_scan_panic_or_hang() {
        let alphabet: Vec<char> = "[]{}\"'\\|>-?:#&!*, \n\raé".chars().collect();
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            let length = random.usize(..24);
            let text: String = (0..length)
                .map(|_| alphabet[random.usize(..alphabet.len())])
                .collect();
            assert!(check(&text).is_ok(), "{text:?}");
        }
    }
}
