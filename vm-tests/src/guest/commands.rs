//! Running scripts in a guest, and moving files in and out.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::Guest;
use crate::files;
use crate::process::{Outcome, Run, quote};
use crate::wait::wait_for;

/// Ends a command that would never end.
const COMMAND_SECONDS: u32 = 600;

impl Guest {
    /// A command that runs `script` as root in the guest, with bash's `-euo pipefail`.
    ///
    /// Start what should outlive the script with `systemd-run`.
    pub fn command(&self, script: &str) -> Result<Command> {
        ensure!(self.is_on(), "{} is off", self.name());
        let shell = self.0.machine.shell(self.address());
        let mut command = Command::new(&shell[0]);
        command.args(&shell[1..]);
        command.arg(format!(
            "exec timeout -vk 5 {COMMAND_SECONDS} bash -euo pipefail -c {}",
            quote(script)
        ));
        Ok(command)
    }

    /// Runs a script, however that turns out.
    pub fn try_run(&self, script: &str) -> Result<Outcome> {
        self.command(script)?.outcome()
    }

    /// Runs a script that must succeed, and returns its output without the last line break.
    pub fn run(&self, script: &str) -> Result<String> {
        self.try_run(script)?.success(&self.describe(script))
    }

    /// Like `run`, with a file of the host on standard input.
    pub fn run_with_file(&self, script: &str, input: &Path) -> Result<String> {
        self.command(script)?
            .stdin(files::open(input)?)
            .outcome()?
            .success(&self.describe(script))
    }

    /// Runs a script, and fails unless it prints `expected`.
    pub fn expect(&self, script: &str, expected: &str) -> Result<()> {
        let output = self.run(script)?;
        ensure!(
            output == expected,
            "{} printed {output:?}, not {expected:?}",
            self.describe(script)
        );
        Ok(())
    }

    /// Runs a script until it succeeds.
    pub fn wait_for(&self, what: &str, seconds: u64, script: &str) -> Result<String> {
        wait_for(what, seconds, || self.run(script))
    }

    fn describe(&self, script: &str) -> String {
        format!("on {}, `{script}`", self.name())
    }

    pub fn read(&self, path: &str) -> Result<String> {
        let script = format!("cat {}", quote(path));
        let outcome = self.try_run(&script)?;
        let content = outcome.stdout.clone();
        outcome.success(&self.describe(&script)).map(|_| content)
    }

    /// Writes a file with mode 0644, making its directory if need be.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let script = install(path, 0o644);
        self.command(&script)?
            .feed(content.as_ref())?
            .success(&self.describe(&script))
            .map(drop)
    }

    /// Copies a file or directory of the host into the guest, with its modes.
    pub fn upload(&self, from: &Path, to: &str) -> Result<()> {
        use std::os::unix::fs::PermissionsExt;
        let metadata = files::open(from)?.metadata()?;
        if metadata.is_file() {
            return self
                .run_with_file(&install(to, metadata.permissions().mode() & 0o777), from)
                .map(drop);
        }
        let archive = Command::new("tar").arg("-cC").arg(from).arg(".").output()?;
        ensure!(
            archive.status.success(),
            "cannot archive {}",
            from.display()
        );
        let script = format!("mkdir -p {0}; tar -xC {0}", quote(to));
        self.command(&script)?
            .feed(&archive.stdout)?
            .success(&self.describe(&script))
            .map(drop)
    }

    /// Gives the guest's containerd the image in an archive of the host.
    pub fn import_image(&self, archive: &Path) -> Result<()> {
        self.run_with_file("ctr --namespace k8s.io images import -", archive)
            .map(drop)
    }

    /// Waits for the end of a unit that has `RemainAfterExit`. Its journal stands for standard error.
    pub fn outcome_of(&self, unit: &str, seconds: u64) -> Result<Outcome> {
        let show = format!("systemctl show {unit} --value -p");
        let ended =
            format!("{show} SubState | grep -Ex 'exited|failed' >&2; {show} ExecMainStatus");
        let code = self.wait_for(&format!("{unit} has ended"), seconds, &ended)?;
        Ok(Outcome {
            code: Some(code.parse()?),
            stdout: String::new(),
            stderr: self.run(&format!("journalctl --sync; journalctl -o cat -u {unit}"))?,
        })
    }

    /// How often systemd has started the unit since the guest booted.
    pub fn starts(&self, unit: &str) -> Result<usize> {
        let ids = self.run(&format!(
            "journalctl --sync; journalctl -b -o cat --output-fields=INVOCATION_ID _PID=1 UNIT={}",
            quote(unit)
        ))?;
        Ok(ids
            .split_whitespace()
            .collect::<std::collections::HashSet<_>>()
            .len())
    }
}

fn install(path: &str, mode: u32) -> String {
    format!("install -D -m {mode:o} <(cat) {}", quote(path))
}
