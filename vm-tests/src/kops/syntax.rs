//! Reading the formats on a node, as systemd and Go's programs would.

use serde_json::{Value, json};

/// The `key=value` lines of a unit or a file like one, in order.
pub fn settings(text: &str) -> Vec<(String, String)> {
    let joined = text.replace("\\\n", " ");
    let lines = joined.lines().filter(|line| !line.starts_with(['#', ';']));
    let pairs = lines.filter_map(|line| line.split_once('='));
    pairs
        .map(|(key, value)| (key.trim().into(), value.trim().into()))
        .collect()
}

/// Splits at spaces, except within double quotes or after a backslash.
pub fn words(text: &str) -> Vec<String> {
    let (mut words, mut word, mut is_quoted) = (Vec::new(), None::<String>, false);
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        match letter {
            ' ' if !is_quoted => words.extend(word.take()),
            '"' => is_quoted = !is_quoted,
            '\\' => word.get_or_insert_default().extend(letters.next()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    words.into_iter().chain(word).collect()
}

/// Adds a value that may be given several times, and then becomes a list.
pub fn accumulate(map: &mut Value, key: &str, value: Value) {
    match map.get_mut(key) {
        None => map[key] = value,
        Some(Value::Array(values)) => values.push(value),
        Some(first) => *first = json!([first.take(), value]),
    }
}

/// The words that are not flags, and the flags by name. A bare flag is null.
pub fn command_line(words: &[String]) -> (Vec<&str>, Value) {
    let (mut others, mut flags) = (Vec::new(), json!({}));
    for word in words {
        match word
            .strip_prefix("--")
            .map(|flag| flag.split_once('=').ok_or(flag))
        {
            Some(Ok((name, value))) => accumulate(&mut flags, name, value.into()),
            Some(Err(name)) => accumulate(&mut flags, name, Value::Null),
            None => others.push(&**word),
        }
    }
    (others, flags)
}

/// The seconds in a duration of Go's, such as `1h30m`.
pub fn seconds(text: &str) -> Option<f64> {
    let (mut total, mut rest) = (0.0, text);
    loop {
        let (number, after) = rest.split_at(rest.find(char::is_alphabetic)?);
        let units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
        let (unit, length) = units
            .into_iter()
            .find(|(unit, _)| after.starts_with(unit))?;
        total += number.parse::<f64>().ok()? * length;
        rest = &after[unit.len()..];
        if rest.is_empty() {
            return Some(total);
        }
    }
}
