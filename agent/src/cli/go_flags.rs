//! The command lines of nodeup and kubeadm, which are in Go's syntax, rewritten as nodeboot's.

use std::ffi::OsString;
use std::path::Path;

use clap::CommandFactory;

use super::Cli;

pub const NODEUP: &str = "nodeup";
const KUBEADM: &str = "kubeadm";

/// Flags that take no value, unless it follows an `=`.
const SWITCHES: [&str; 5] = ["dryrun", "install-systemd-unit", "json", "quiet", "verbose"];
/// klog's flags. nodeboot logs to the journal or to standard error, whatever they say.
const LOG_SWITCHES: &str = "add_dir_header alsologtostderr legacy_stderr_threshold_behavior \
                            logtostderr one_output skip_headers skip_log_headers";
const LOG_SETTINGS: &str = "alsologtostderrthreshold log_backtrace_at log_dir log_file \
                            log_file_max_size stderrthreshold vmodule";

/// The process's arguments, changed only if it is to be one of those programs.
pub fn rewritten(mut words: Vec<OsString>) -> Vec<OsString> {
    let program = words.first().and_then(|it| Path::new(it).file_name());
    if let Some(name) = [NODEUP, KUBEADM]
        .into_iter()
        .find(|it| program == Some(it.as_ref()))
    {
        // A usage line would otherwise have the name twice.
        words.splice(..1, ["nodeboot".into(), name.into()]);
    }
    if let Some(flags) = take_after(&mut words, KUBEADM) {
        words.extend(without_log_level(flags));
    } else if let Some(flags) = take_after(&mut words, NODEUP) {
        words.extend(in_our_syntax(flags));
    }
    words
}

/// Removes the words after `command`, if that is the command and no flag's value.
fn take_after(words: &mut Vec<OsString>, command: &str) -> Option<Vec<OsString>> {
    let is_command = |end: &usize| {
        let parse = || (Cli::command().ignore_errors(true)).try_get_matches_from(&words[..=*end]);
        words[*end] == command && parse().is_ok_and(|it| it.subcommand_name() == Some(command))
    };
    let end = (1..words.len()).find(is_command)?;
    Some(words.split_off(end + 1))
}

/// What it does not understand passes through, for clap to refuse.
fn in_our_syntax(words: Vec<OsString>) -> Vec<OsString> {
    let (mut words, mut ours) = (words.into_iter(), Vec::new());
    while let Some(word) = words.next() {
        let flag = word.to_str().and_then(|text| text.strip_prefix('-'));
        let Some(flag) = flag.map(|text| text.strip_prefix('-').unwrap_or(text)) else {
            ours.push(word);
            continue;
        };
        let (name, given) = flag
            .split_once('=')
            .map_or((flag, None), |(name, it)| (name, Some(it)));
        let is_in = |list: &str| list.split(' ').any(|listed| listed == name);
        if matches!(name, "h" | "help") {
            ours.push("--help".into());
        } else if SWITCHES.contains(&name) {
            // As in Go, the last one counts.
            ours.retain(|earlier| *earlier != *format!("--{name}"));
            match given.unwrap_or("true") {
                "1" | "t" | "T" | "true" | "True" | "TRUE" => ours.push(format!("--{name}").into()),
                "0" | "f" | "F" | "false" | "False" | "FALSE" => {}
                _ => ours.push(format!("--{flag}").into()),
            }
        } else if !is_in(LOG_SWITCHES) {
            let mut rewritten = OsString::from(format!("--{name}"));
            if let Some(value) = given.map(OsString::from).or_else(|| words.next()) {
                rewritten.extend(["=".into(), value]);
            }
            ours.extend((!is_in(LOG_SETTINGS)).then_some(rewritten));
        }
    }
    ours
}

/// kubeadm takes klog's level anywhere on its line. Without a level, `-v` is nodeboot's own flag.
fn without_log_level(words: Vec<OsString>) -> Vec<OsString> {
    let is_level = |text: &str| text.parse::<u32>().is_ok();
    let (mut words, mut ours) = (words.into_iter().peekable(), Vec::new());
    while let Some(word) = words.next() {
        let text = word.to_str().unwrap_or_default();
        let is_dropped = match text.strip_prefix("--v").or(text.strip_prefix("-v")) {
            Some("") => words
                .next_if(|it| it.to_str().is_some_and(is_level))
                .is_some(),
            Some(rest) => is_level(rest.trim_start_matches('=')),
            None => false,
        };
        ours.extend((!is_dropped).then_some(word));
    }
    ours
}

#[cfg(test)]
mod tests {
    fn rewritten(line: &str) -> String {
        let words = super::rewritten(line.split(' ').map(Into::into).collect());
        words.join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn every_spelling_of_go_becomes_ours() {
        assert_eq!(
            rewritten(
                "./nodeup -conf a -retries -1 --v=8 -logtostderr -vmodule x=1 -dryrun -json=0"
            ),
            "nodeboot nodeup --conf=a --retries=-1 --v=8 --dryrun"
        );
        assert_eq!(
            rewritten("nodeboot --root nodeup nodeup -dryrun -dryrun=false -conf=a"),
            "nodeboot --root nodeup nodeup --conf=a"
        );
    }

    #[test]
    fn kubeadms_log_level_is_dropped_wherever_it_stands() {
        assert_eq!(
            rewritten("/usr/bin/kubeadm --v=5 join a:6443 -v 2"),
            "nodeboot kubeadm join a:6443"
        );
    }

    #[test]
    fn another_command_keeps_its_words() {
        for line in [
            "nodeboot apply -c nodeup -v",
            "nodeboot apply -c kubeadm -v 2",
        ] {
            assert_eq!(rewritten(line), line);
        }
    }
}
