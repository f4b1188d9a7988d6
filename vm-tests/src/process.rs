//! Running programs, with errors that show what ran and what it said.

use std::io::Write;
use std::process::{Command, Output, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};

/// The search path in guests, and of programs that must not see the user's environment.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// How a program ended.
#[derive(Debug)]
pub struct Outcome {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    /// Standard output without its last line break, or an error that names `what` failed.
    pub fn success(self, what: &str) -> Result<String> {
        ensure!(
            self.succeeded(),
            "{what} {}\n{}{}",
            self.code
                .map_or("was killed".into(), |code| format!("exited with {code}")),
            self.stdout,
            self.stderr.trim_end()
        );
        Ok(self.stdout.trim_end().to_owned())
    }
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

pub trait Run {
    /// Runs to the end, however that turns out.
    fn outcome(&mut self) -> Result<Outcome>;
    /// Like `outcome`, with `input` on standard input.
    fn feed(&mut self, input: &[u8]) -> Result<Outcome>;
    /// Runs to a successful end and returns standard output.
    fn run(&mut self) -> Result<String>;
}

impl Run for Command {
    fn outcome(&mut self) -> Result<Outcome> {
        let output = self.output();
        Ok(output
            .with_context(|| format!("cannot start {}", describe(self)))?
            .into())
    }

    fn feed(&mut self, input: &[u8]) -> Result<Outcome> {
        self.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let child = self.spawn();
        let mut child = child.with_context(|| format!("cannot start {}", describe(self)))?;
        let mut stdin = child.stdin.take().context("no pipe to standard input")?;
        thread::scope(|scope| {
            // A program that stops reading early explains itself through its outcome.
            scope.spawn(move || stdin.write_all(input));
            Ok(child.wait_with_output()?.into())
        })
    }

    fn run(&mut self) -> Result<String> {
        self.outcome()?.success(&describe(self))
    }
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    format!("`{}`", words.join(" "))
}

/// A command that inherits no proxy, credential or locale from the user's environment.
pub fn isolated(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", SYSTEM_PATH)
        .env("HOME", "/root");
    command
}

/// The path by which the lab starts itself again. It holds even if cargo replaces the file.
pub(crate) const OWN_PROGRAM: &str = "/proc/self/exe";

/// Quotes text as one word for a shell.
pub fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Runs `work` on a thread of its own, so that the namespaces it enters end with it.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_word_survives_the_shell() {
        let word = "it's $HOME; `id` \"x\"\\";
        let script = format!("printf %s {}", quote(word));
        assert_eq!(
            Command::new("sh").args(["-c", &script]).run().unwrap(),
            word
        );
    }

    #[test]
    fn a_failure_shows_the_code_and_what_was_said() {
        let error = Command::new("sh")
            .args(["-c", "expr 6 '*' 7 >&2; exit 3"])
            .run()
            .unwrap_err();
        assert!(error.to_string().ends_with("exited with 3\n42"), "{error}");
    }
}
