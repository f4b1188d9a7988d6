//! The one writer of systemd's formats. Whatever text goes in, systemd reads the same text back.

use std::fmt::Write;

use super::formats::NOTICE;
use super::resource::{Command, Entry};
use crate::types::{AbsolutePath, UnitName};

const DIR: &str = "/etc/systemd/system";

/// The name of the drop-in that has a unit's command.
pub const DROPIN: &str = "00-nodeboot.conf";

pub fn path(name: &str) -> AbsolutePath {
    AbsolutePath::known(format!("{DIR}/{name}"))
}

/// Where nodeboot's drop-in for `unit` is.
pub fn dropin_path(unit: &str) -> AbsolutePath {
    path(&format!("{unit}.d/{DROPIN}"))
}

/// Every value that a unit's file and its drop-ins give to `key`, in order.
fn values(texts: &[String], key: &str) -> Vec<String> {
    let text = texts.join("\n").replace("\\\n", " ");
    let assignments = text.lines().filter_map(|line| line.split_once('='));
    let own = assignments.filter(|(name, _)| name.trim() == key);
    own.map(|(_, value)| value.trim().to_owned()).collect()
}

/// The program that a service with these files runs. It has one, so the last command counts.
pub fn program(texts: &[String]) -> Option<AbsolutePath> {
    let command = values(texts, "ExecStart").pop()?;
    let command = command.trim_start_matches(['@', '-', ':', '+', '!']);
    let word = match command.strip_prefix('"') {
        Some(quoted) => quoted.split('"').next(),
        None => command.split_whitespace().next(),
    };
    word?.replace("%%", "%").parse().ok()
}

/// The files that a service with these files takes variables from.
pub fn environment_files(texts: &[String]) -> Vec<String> {
    let files = values(texts, "EnvironmentFile").into_iter();
    files.map(|it| it.trim_start_matches('-').into()).collect()
}

pub fn sets_command(text: &str) -> bool {
    without_command(text) != text
}

/// The text without its `ExecStart` settings.
pub fn without_command(text: &str) -> String {
    let (mut section, mut is_continued, mut is_command) = ("", false, false);
    let is_kept = |line: &&str| {
        let line = line.trim();
        // A comment neither continues a setting nor ends one.
        if line.starts_with(['#', ';']) {
            return true;
        }
        if !is_continued {
            section = match line {
                "[Service]" => "Service",
                _ if line.starts_with('[') => "",
                _ => section,
            };
            let key = line.split_once('=').map(|(key, _)| key.trim_end());
            is_command = section == "Service" && key == Some("ExecStart");
        }
        is_continued = line.ends_with('\\');
        !is_command
    };
    text.split_inclusive('\n').filter(is_kept).collect()
}

/// The units whose stop or restart systemd passes on to the unit with these files.
pub fn requirements(texts: &[String]) -> Vec<UnitName> {
    let lists = ["Requires", "BindsTo", "PartOf"].map(|key| values(texts, key));
    let names = lists.iter().flatten().flat_map(|it| it.split_whitespace());
    names.filter_map(|name| name.parse().ok()).collect()
}

/// One of the units in `units/`.
pub fn shipped(name: &str, text: &str) -> Entry {
    Entry::file(path(name).as_str(), format!("{NOTICE}{text}"))
}

pub struct UnitFile(String);

impl UnitFile {
    pub fn section(name: &str) -> Self {
        Self(format!("{NOTICE}[{name}]\n"))
    }

    /// Starts another section.
    pub fn then(mut self, name: &str) -> Self {
        self.0 += &format!("\n[{name}]\n");
        self
    }

    /// A setting that takes the rest of its line, such as a path. The value has no line break.
    pub fn set(mut self, key: &str, value: &str) -> Self {
        debug_assert!(!value.contains(['\n', '\r']));
        // A final backslash would continue the line; systemd trims the space that protects it.
        let guard = if value.ends_with('\\') { " " } else { "" };
        self.0 += &format!("{key}={}{guard}\n", value.replace('%', "%%"));
        self
    }

    /// A setting that takes words which need no quoting, such as units' names. No words, no line.
    pub fn set_list(self, key: &str, words: impl IntoIterator<Item = impl ToString>) -> Self {
        let words: Vec<_> = words.into_iter().map(|word| word.to_string()).collect();
        match words.is_empty() {
            true => self,
            false => self.set(key, &words.join(" ")),
        }
    }

    /// The operator's own lines, as they are.
    pub fn and_text(mut self, text: &str) -> Self {
        self.0 += &format!("{text}\n");
        self
    }

    pub fn wanted_at_boot(self) -> Self {
        (self.then("Install")).set("WantedBy", "multi-user.target")
    }

    /// Replaces a command setting, such as `ExecStart`.
    pub fn command(mut self, key: &str, command: &Command) -> Self {
        self.0 += &format!("{key}=\n");
        self.another_command(key, command)
    }

    /// Adds to a command setting.
    pub fn another_command(self, key: &str, command: &Command) -> Self {
        self.prefixed_command(key, "", command)
    }

    /// Adds a command with one of systemd's prefixes: `!` runs it as root within the unit's limits,
    /// and `+` without them.
    pub fn prefixed_command(mut self, key: &str, prefix: &str, command: &Command) -> Self {
        // Variables are expanded in arguments, but not in the program's path.
        self.0 += &format!("{key}={prefix}{}", word(command.program.as_str()));
        for argument in &command.arguments {
            self.0 += &format!(" \\\n    {}", word(&argument.replace('$', "$$")));
        }
        self.0.push('\n');
        self
    }

    /// Replaces `ExecStart` with `program`, whose arguments are the words of a variable.
    pub fn start_with_variable(mut self, program: &AbsolutePath, variable: &str) -> Self {
        let program = word(program.as_str());
        self.0 += &format!("ExecStart=\nExecStart={program} ${variable}\n");
        self
    }

    pub fn text(self) -> String {
        self.0
    }

    /// As nodeboot's drop-in for `unit`. It sorts first, so that the operator's win.
    pub fn dropin(self, unit: &str) -> Entry {
        self.at(dropin_path(unit).as_str())
    }

    /// As one more drop-in for `unit`, which sorts after [`Self::dropin`].
    pub fn named_dropin(self, unit: &str, name: &str) -> Entry {
        self.at(path(&format!("{unit}.d/{name}.conf")).as_str())
    }

    pub fn at(self, path: &str) -> Entry {
        Entry::file(path, self.0)
    }
}

fn word(text: &str) -> String {
    let text = text.replace('%', "%%");
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_=/.,:+@%$".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text;
    }
    let mut quoted = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => quoted.extend(['\\', c]),
            _ if c.is_ascii_control() || is_noncharacter(c) => {
                for byte in c.to_string().bytes() {
                    _ = write!(quoted, "\\x{byte:02x}");
                }
            }
            _ => quoted.push(c),
        }
    }
    quoted + "\""
}

/// systemd does not take these for UTF-8, and refuses a line that has one.
fn is_noncharacter(c: char) -> bool {
    matches!(c, '\u{fdd0}'..='\u{fdef}') || u32::from(c) & 0xfffe == 0xfffe
}

/// The content of an `EnvironmentFile=`.
pub fn environment(variables: &[(String, String)]) -> String {
    let mut text = String::from(NOTICE);
    for (name, value) in variables {
        let escape = |c| "\"\\`$".contains(c).then_some('\\').into_iter().chain([c]);
        let value: String = value.chars().flat_map(escape).collect();
        text += &format!("{name}=\"{value}\"\n");
    }
    text
}

/// The variables of a text that [`environment`] wrote.
pub fn read_environment(text: &str) -> Vec<(String, String)> {
    crate::types::Variables::parse(text).assignments
}

/// The value of a variable that systemd splits into `words` again.
pub fn splittable(words: &[String]) -> String {
    let special = [' ', '\t', '\n', '\r', '"', '\'', '\\'];
    let quoted = |word: &String| match word.is_empty() || word.contains(special) {
        true => format!("\"{}\"", word.replace('\\', "\\\\").replace('"', "\\\"")),
        false => word.clone(),
    };
    Vec::from_iter(words.iter().map(quoted)).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_argument_stays_one_word_of_text() {
        let arguments = ["--a=b", "", ";", "$HOME %h", "say \"x\"\\\n[Unit]"];
        let command = Command {
            program: AbsolutePath::known("/opt/my app"),
            arguments: arguments.map(String::from).into(),
        };
        let UnitFile(text) = UnitFile::section("Service").command("ExecStart", &command);
        let expected =
            r#"ExecStart="/opt/my app" --a=b "" ";" "$$HOME %%h" "say \"x\"\\\x0a[Unit]""#;
        assert_eq!(text.replace("\\\n    ", "").lines().last(), Some(expected));
    }

    #[test]
    fn a_drop_in_replaces_the_program_and_adds_to_the_requirements() {
        let texts = [
            "Requires=a.service b.mount\nExecStart=-/bin/old \\\n  --flag",
            "# ExecStart=/bin/no\nExecStartPre=/bin/pre\nBindsTo = c.service",
            "ExecStart=\nExecStart=\"/opt/my app\" x",
        ]
        .map(String::from);
        assert_eq!(program(&texts[..2]).unwrap().as_str(), "/bin/old");
        assert_eq!(program(&texts).unwrap().as_str(), "/opt/my app");
        let names = Vec::from_iter(requirements(&texts).iter().map(ToString::to_string));
        assert_eq!(names, ["a.service", "b.mount", "c.service"]);
    }

    #[test]
    fn a_variable_may_have_several_lines() {
        let variables = [("A", "x\nB=\"y\"\r\n"), ("C", "")].map(|(k, v)| (k.into(), v.into()));
        assert_eq!(read_environment(&environment(&variables)), variables);
    }

    #[test]
    fn a_flag_in_a_variable_stays_one_word() {
        let flags = ["--a=x\n--b", "", "c"].map(String::from);
        assert_eq!(splittable(&flags), "\"--a=x\n--b\" \"\" c");
    }

    #[test]
    fn a_variable_is_not_expanded() {
        let text = environment(&[("A".into(), "$b \"c\"".into())]);
        assert_eq!(text.lines().last(), Some(r#"A="\$b \"c\"""#));
        assert_eq!(read_environment(&text)[0].1, "$b \"c\"");
    }
}
