//! Other programs' YAML: writing it, and reading their manifests.

use super::parse::{Budget, parse};
use super::tree::Value;

/// Writes YAML that nodeboot and Go programs read alike.
pub fn to_string(value: &serde_json::Value) -> String {
    // Go reads YAML 1.1, where some words that serde_yaml leaves bare are no strings. JSON is safe.
    match serde_yaml::to_string(value) {
        Ok(yaml) if !misread_by_go(value) => yaml,
        _ => format!("{value:#}\n"),
    }
}

/// The documents of a manifest, each with its own text: Kubernetes reads YAML 1.1, so it should
/// get what the author wrote.
pub fn documents(bytes: Vec<u8>) -> Result<Vec<(String, serde_json::Value)>, String> {
    let text = super::text::decode(bytes).map_err(|error| error.message)?;
    let mut sources = vec![String::new()];
    for line in text.split_inclusive('\n') {
        let rest = line.strip_prefix("---").map(str::trim);
        let is_marker = rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('#'));
        match sources.last_mut() {
            Some(source) if !is_marker => *source += line,
            _ => sources.push(String::new()),
        }
    }
    let (mut documents, mut budget) = (Vec::new(), Budget::default());
    for (index, source) in sources.into_iter().enumerate() {
        let fault = |cause: String| format!("its document {}: {cause}", index + 1);
        let nodes = parse(&source, 0, &mut budget).map_err(|error| fault(error.message))?;
        for node in nodes.iter().filter(|it| !matches!(it.value, Value::Null)) {
            let value = serde::Deserialize::deserialize(super::decode::Decoder(node));
            documents.push((source.clone(), value.map_err(|error| fault(error.message))?));
        }
    }
    Ok(documents)
}

/// For a file that should have one document. It is null if there is none.
pub fn last_document(bytes: Vec<u8>) -> Result<serde_json::Value, String> {
    Ok(documents(bytes)?.pop().unwrap_or_default().1)
}

fn misread_by_go(value: &serde_json::Value) -> bool {
    let is_special = |text: &str| {
        let words = ["y", "n", "yes", "no", "on", "off", "<<"];
        words.iter().any(|word| text.eq_ignore_ascii_case(word))
            || text.contains('_') && text.replace('_', "").parse::<f64>().is_ok()
    };
    match value {
        serde_json::Value::String(text) => is_special(text),
        serde_json::Value::Array(items) => items.iter().any(misread_by_go),
        serde_json::Value::Object(entries) => {
            (entries.iter()).any(|(key, value)| is_special(key) || misread_by_go(value))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_word_that_go_takes_for_a_boolean_is_written_quoted() {
        assert_eq!(to_string(&json!({"a": "word"})), "a: word\n");
        assert!(to_string(&json!({"a": ["No"]})).contains("\"No\""));
    }
}
