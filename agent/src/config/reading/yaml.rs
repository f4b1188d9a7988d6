//! The only module that knows serde_yaml, which is archived upstream.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::tree::{Meaning, Node, Origin, Value};
use super::{
    DEPTH_LIMIT, NO_BREAK_HINT, NO_BREAK_SPACE, SIZE_LIMIT, TOO_DEEP, TOO_LARGE, Unreadable,
    VALUE_LIMIT, guard,
};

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
        let is_marker = line
            .strip_prefix("---")
            .is_some_and(|rest| rest.trim().is_empty() || rest.trim().starts_with('#'));
        match sources.last_mut() {
            Some(source) if !is_marker => *source += line,
            _ => sources.push(String::new()),
        }
    }
    let mut documents = Vec::new();
    for (index, source) in sources.into_iter().enumerate() {
        let fault = |cause: String| format!("its document {}: {cause}", index + 1);
        let nodes =
            parse(&source, 0, &mut Budget::default()).map_err(|error| fault(error.message))?;
        for node in nodes
            .iter()
            .filter(|node| !matches!(node.value, Value::Null))
        {
            let value = serde::Deserialize::deserialize(super::decode::Decoder(node));
            documents.push((source.clone(), value.map_err(|error| fault(error.message))?));
        }
    }
    Ok(documents)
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

/// What all files together have used of the limits.
#[derive(Clone, Copy, Default)]
pub(super) struct Budget {
    bytes: usize,
    values: usize,
}

/// The documents in a file of YAML or JSON.
pub(super) fn parse(
    text: &str,
    document: usize,
    budget: &mut Budget,
) -> Result<Vec<Node>, Unreadable> {
    let breaks = text.match_indices('\n').map(|(at, _)| at).collect();
    let mut file = File {
        text,
        breaks,
        document,
        budget: *budget,
        exceeded: None,
    };
    // libyaml refuses some valid JSON, such as an escaped surrogate pair.
    let is_json = serde_json::from_str::<IgnoredAny>(text).is_ok();
    let nodes = match is_json {
        true => parse_json(&mut file),
        false => parse_yaml(&mut file),
    };
    *budget = file.budget;
    nodes.map_err(|error| Unreadable {
        message: file.exceeded.map_or(error.message, String::from),
        ..error
    })
}

fn parse_json(file: &mut File) -> Result<Vec<Node>, Unreadable> {
    let mut input = serde_json::Deserializer::from_str(file.text);
    let node = Build { file, depth: 0 }.deserialize(&mut input);
    node.map(|node| vec![node])
        .map_err(|error| Unreadable::new(error.line(), format!("not valid JSON: {error}")))
}

fn parse_yaml(file: &mut File) -> Result<Vec<Node>, Unreadable> {
    guard::check(file.text)?;
    let text = file.text;
    let unreadable = |error: serde_yaml::Error| {
        let line = error.location().map_or(0, |location| location.line());
        match error.to_string() {
            cause if cause.starts_with("repetition limit") => Unreadable::new(line, TOO_LARGE),
            // The parser's message would quote the value, which may be a secret.
            cause if cause.contains("invalid value: string") => {
                Unreadable::new(line, "a value does not fit its `!!tag`")
            }
            cause => Unreadable::new(line, format!("not valid YAML: {cause}{}", hint(text, line))),
        }
    };
    let mut nodes = Vec::new();
    for input in serde_yaml::Deserializer::from_str(file.text) {
        let node = Build { file, depth: 0 }.deserialize(input);
        nodes.push(node.map_err(unreadable)?);
    }
    // A visitor gets a number's value or its spelling, never both, so that takes a second pass.
    if nodes.iter().any(has_typed_scalar) {
        for (node, input) in (nodes.iter_mut()).zip(serde_yaml::Deserializer::from_str(file.text)) {
            let respell = Respell { file, node };
            respell.deserialize(input).map_err(unreadable)?;
        }
    }
    Ok(nodes)
}

/// The likely cause of a syntax error, where that is hard to see. It may lie on the line before.
fn hint(text: &str, line: usize) -> &'static str {
    let hint_for = |line: &str| match line.trim_start_matches(' ') {
        rest if rest.starts_with('\t') => Some("; indent with spaces, not tabs"),
        rest if rest.starts_with("```") => Some("; remove the Markdown fence around the config"),
        rest if rest.contains(NO_BREAK_SPACE) => Some(NO_BREAK_HINT),
        _ => None,
    };
    let mut near = text.lines().skip(line.saturating_sub(2)).take(2);
    near.find_map(hint_for).unwrap_or_default()
}

fn has_typed_scalar(node: &Node) -> bool {
    match &node.value {
        Value::Null => false,
        Value::Scalar(_, meaning) => *meaning != Meaning::Text,
        Value::List(items) => items.iter().any(has_typed_scalar),
        Value::Map(entries) => entries.iter().any(|(_, node)| has_typed_scalar(node)),
    }
}

struct File<'de> {
    text: &'de str,
    breaks: Vec<usize>,
    document: usize,
    budget: Budget,
    /// The limit that stopped the parse, in our own words.
    exceeded: Option<&'static str>,
}

impl File<'_> {
    /// The parsers tell no positions, but they lend slices of the input, and those have one.
    fn line_of(&self, slice: &str) -> usize {
        match slice.as_ptr().addr().checked_sub(self.text.as_ptr().addr()) {
            Some(at) if at <= self.text.len() => self.breaks.partition_point(|end| *end < at) + 1,
            _ => 0,
        }
    }

    fn exceed<E: de::Error>(&mut self, limit: &'static str) -> E {
        E::custom(self.exceeded.insert(limit))
    }

    fn charge<E: de::Error>(&mut self, bytes: usize) -> Result<(), E> {
        self.budget.bytes += bytes + 1;
        self.budget.values += 1;
        match self.budget.bytes > SIZE_LIMIT || self.budget.values > VALUE_LIMIT {
            true => Err(self.exceed(TOO_LARGE)),
            false => Ok(()),
        }
    }
}

/// Reads any scalar as it was written, with its line.
struct Spelling<'a, 'de>(&'a File<'de>);

impl<'de> DeserializeSeed<'de> for Spelling<'_, 'de> {
    type Value = (String, usize);

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Self::Value, D::Error> {
        input.deserialize_str(self)
    }
}

impl<'de> Visitor<'de> for Spelling<'_, 'de> {
    type Value = (String, usize);

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a plain key (is a template's placeholder left in?)")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok((text.to_owned(), self.0.line_of(text)))
    }
}

struct Build<'a, 'de> {
    file: &'a mut File<'de>,
    depth: usize,
}

impl<'de> Build<'_, 'de> {
    fn node<E: de::Error>(self, value: Value, line: usize) -> Result<Node, E> {
        let origin = Origin {
            document: self.file.document,
            line,
            ..Origin::default()
        };
        let node = Node { value, origin };
        self.file.charge(node.text().map_or(0, str::len))?;
        Ok(node)
    }

    fn scalar<E: de::Error>(self, text: impl ToString, meaning: Meaning) -> Result<Node, E> {
        self.node(Value::Scalar(text.to_string(), meaning), 0)
    }

    fn child<E: de::Error>(&mut self) -> Result<Build<'_, 'de>, E> {
        match self.depth < DEPTH_LIMIT {
            true => Ok(Build {
                file: self.file,
                depth: self.depth + 1,
            }),
            false => Err(self.file.exceed(TOO_DEEP)),
        }
    }
}

impl<'de> DeserializeSeed<'de> for Build<'_, 'de> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Node, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Build<'_, 'de> {
    type Value = Node;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a value without a `!tag` (quote text that starts with `!`)")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Node, E> {
        self.node(Value::Null, 0)
    }

    fn visit_none<E: de::Error>(self) -> Result<Node, E> {
        self.visit_unit()
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Node, E> {
        self.scalar(value, Meaning::Bool(value))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Node, E> {
        self.scalar(value, Meaning::Unsigned(value))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Node, E> {
        self.scalar(value, Meaning::Signed(value))
    }

    fn visit_u128<E: de::Error>(self, value: u128) -> Result<Node, E> {
        self.scalar(value, Meaning::Float(value as f64))
    }

    fn visit_i128<E: de::Error>(self, value: i128) -> Result<Node, E> {
        self.scalar(value, Meaning::Float(value as f64))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Node, E> {
        self.scalar(format!("{value:?}"), Meaning::Float(value))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node, E> {
        let line = self.file.line_of(text);
        self.node(Value::Scalar(text.to_owned(), Meaning::Text), line)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut input: A) -> Result<Node, A::Error> {
        let mut items = Vec::new();
        while let Some(mut item) = input.next_element_seed(self.child()?)? {
            item.origin.position = items.len();
            items.push(item);
        }
        let line = items.first().map_or(0, |item| item.origin.line);
        self.node(Value::List(items), line)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut input: A) -> Result<Node, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, line)) = input.next_key_seed(Spelling(self.file))? {
            self.file.charge(key.len())?;
            let mut node = input.next_value_seed(self.child()?)?;
            node.origin.line = line;
            entries.push((key, node));
        }
        let line = entries.first().map_or(0, |(_, node)| node.origin.line);
        self.node(Value::Map(entries), line)
    }
}

/// Walks a document again, giving its numbers and booleans their original spelling.
struct Respell<'a, 'de> {
    file: &'a File<'de>,
    node: &'a mut Node,
}

impl<'de> DeserializeSeed<'de> for Respell<'_, 'de> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        match &mut self.node.value {
            Value::List(_) | Value::Map(_) => input.deserialize_any(self),
            Value::Scalar(text, meaning) if *meaning != Meaning::Text => {
                let (spelling, line) = Spelling(self.file).deserialize(input)?;
                *text = spelling;
                if self.node.origin.line == 0 {
                    self.node.origin.line = line;
                }
                Ok(())
            }
            _ => input.deserialize_ignored_any(IgnoredAny).map(drop),
        }
    }
}

impl<'de> Visitor<'de> for Respell<'_, 'de> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the same document again")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<(), A::Error> {
        let Self { file, node } = self;
        if let Value::List(items) = &mut node.value {
            for node in items {
                input.next_element_seed(Respell { file, node })?;
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<(), A::Error> {
        let Self { file, node } = self;
        if let Value::Map(entries) = &mut node.value {
            for (_, node) in entries {
                input.next_key::<IgnoredAny>()?;
                input.next_value_seed(Respell { file, node })?;
            }
        }
        Ok(())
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
