//! The commands and flags in the manual, against `--help`.

use std::collections::{BTreeMap, BTreeSet};

use super::assert_none;
use super::page::{Code, Page};
use crate::support::Node;

const REFERENCE: &str = "docs/reference/commands.md";
const COMMON_FLAGS: &str = "Common flags";

struct Help {
    subcommands: Vec<String>,
    flags: BTreeSet<String>,
}

impl Help {
    fn of(command: &str) -> Self {
        let text = Node::new().run(&format!("{command} -h")).exits(0).stdout;
        let subcommands = (text.lines())
            .skip_while(|line| *line != "Commands:")
            .take_while(|line| !line.is_empty())
            .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
            .filter(|name| !["", "help"].contains(name));
        // A description is indented further, and stands two spaces after its flag.
        let flags = (text.lines())
            .filter(|line| line.starts_with("  -") || line.starts_with("      --"))
            .flat_map(|line| flags_in(line.trim_start().split("  ").next().unwrap()));
        Self {
            subcommands: subcommands.map(Into::into).collect(),
            flags: flags.collect(),
        }
    }

    /// By command, such as "etcd restore". That of nodeboot itself is under "".
    fn of_all_commands() -> BTreeMap<String, Self> {
        let (mut all, mut pending) = (BTreeMap::new(), vec![String::new()]);
        while let Some(command) = pending.pop() {
            let help = Self::of(&command);
            pending.extend(help.subcommands.iter().map(|name| join(&command, name)));
            all.insert(command, help);
        }
        all
    }
}

fn join(command: &str, subcommand: &str) -> String {
    format!("{command} {subcommand}").trim_start().into()
}

fn flags_in(text: &str) -> Vec<String> {
    (text.split([' ', '`', ',', '[', ']']))
        .filter(|word| word.starts_with('-') && word.contains(char::is_alphabetic))
        .map(|word| word.split('=').next().unwrap().into())
        .collect()
}

/// What follows `nodeboot` in each command line of `code`. Inline code may leave that word out.
fn invocations(code: &Code, top: &Help) -> Vec<String> {
    let text = code.text.replace("\\\n", " ");
    let lines = match code.language.as_deref() {
        None | Some("sh") => Vec::from_iter(text.lines()),
        Some("console") => Vec::from_iter(text.lines().filter_map(|it| it.strip_prefix("$ "))),
        Some(_) => Vec::new(),
    };
    // By itself, `kubeadm` is the real one.
    let is_command = |word: &str| word != "kubeadm" && top.subcommands.iter().any(|it| it == word);
    let arguments = |command: &str| {
        let is_prefix = |word: &&str| *word == "sudo" || word.contains('=');
        let words = Vec::from_iter(command.split_whitespace().skip_while(is_prefix));
        match words.split_first()? {
            (&"nodeboot", rest) => Some(rest.join(" ")),
            (first, _) if code.language.is_none() && is_command(first) => Some(words.join(" ")),
            _ => None,
        }
    };
    (lines.iter())
        .flat_map(|line| line.split(" # ").next().unwrap().split(['|', ';', '&']))
        .filter_map(arguments)
        .collect()
}

fn check(invocation: &str, helps: &BTreeMap<String, Help>) -> Result<(), String> {
    let mut command = String::new();
    // A placeholder is in capitals.
    let names = (invocation.split(' ')).take_while(|word| word.starts_with(char::is_lowercase));
    for name in names {
        if helps[&command].subcommands.is_empty() {
            break;
        }
        command = join(&command, name);
        if !helps.contains_key(&command) {
            return Err(format!("there is no command `{command}`"));
        }
    }
    let mut flags = flags_in(invocation).into_iter();
    match flags.find(|flag| !helps[&command].flags.contains(flag)) {
        Some(flag) => Err(format!("`nodeboot {command}` has no flag {flag}")),
        None => Ok(()),
    }
}

#[test]
fn every_command_and_flag_that_the_manual_shows_exists() {
    let (helps, mut problems) = (Help::of_all_commands(), Vec::new());
    for page in Page::current() {
        let shown = (page.code.iter()).flat_map(|code| invocations(code, &helps[""]));
        let wrong = shown.filter_map(|invocation| check(&invocation, &helps).err());
        problems.extend(wrong.map(|what| page.problem(&what)));
    }
    assert_none(problems);
}

#[test]
fn the_reference_has_each_command_with_exactly_its_flags() {
    let reference = Page::read(REFERENCE);
    let flags_under = |heading: &str| -> BTreeSet<String> {
        (reference.rows.iter())
            .filter(|row| row.section == heading && row.first_column == "Flag")
            .flat_map(|row| flags_in(&row.cells[0]))
            .collect()
    };
    let (common, mut problems) = (flags_under(COMMON_FLAGS), Vec::new());
    for (command, help) in Help::of_all_commands() {
        let (heading, flags) = match command.as_str() {
            "" => (COMMON_FLAGS, help.flags),
            _ if help.subcommands.is_empty() => (&*command, &help.flags - &common),
            _ => continue,
        };
        if !reference.headings.iter().any(|it| it == heading) {
            problems.push(reference.problem(&format!("add the section `{heading}`")));
        }
        let shown = flags_under(heading);
        if shown != flags {
            let what = format!("`{heading}` lists {shown:?}, but --help has {flags:?}");
            problems.push(reference.problem(&what));
        }
    }
    assert_none(problems);
}
