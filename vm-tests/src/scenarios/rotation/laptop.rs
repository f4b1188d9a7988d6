//! An operator's machine, with a copy of the cluster's keys.

use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::{Result, ensure};

use crate::files;
use crate::guest::Guest;
use crate::lab::Lab;
use crate::process::Run;
use crate::wait::wait_for;

const SECRETS: &str = "/etc/nodeboot/secrets";
/// A phase takes minutes on a busy machine.
const SECONDS: u64 = 1200;

pub struct Laptop<'a> {
    lab: &'a Lab,
    dir: PathBuf,
    server: String,
}

/// A command that has been started.
pub struct Running {
    child: Child,
    log: PathBuf,
}

impl<'a> Laptop<'a> {
    /// It talks to the API server of the `node` whose keys it copies.
    pub fn copy(lab: &'a Lab, name: &str, node: &Guest) -> Result<Self> {
        let dir = lab.scratch(name)?;
        for file in node.run(&format!("ls {SECRETS}"))?.lines() {
            files::write(dir.join(file), node.read(&format!("{SECRETS}/{file}"))?)?;
        }
        let server = format!("https://{}:6443", node.address());
        Ok(Self { lab, dir, server })
    }

    fn command(&self, words: &str) -> Command {
        let mut command = self.lab.nodeboot();
        let flags = format!(
            "--cloud none --timeout {SECONDS}s --server {} --secrets",
            self.server
        );
        command
            .args(words.split(' '))
            .args(flags.split(' '))
            .arg(&self.dir);
        command
    }

    pub fn run(&self, words: &str) -> Result<String> {
        self.command(words).run()
    }

    pub fn start(&self, words: &str) -> Result<Running> {
        let log = self.dir.with_extension("log");
        let child = self.command(words).stderr(files::create(&log)?).spawn()?;
        Ok(Running { child, log })
    }

    pub fn expect_keys_of(&self, node: &Guest) -> Result<()> {
        for file in node.run(&format!("ls {SECRETS}"))?.lines() {
            let theirs = node.read(&format!("{SECRETS}/{file}"))?;
            ensure!(
                files::read(self.dir.join(file))? == theirs,
                "the copy of {file} differs"
            );
        }
        Ok(())
    }
}

impl Running {
    /// Sends SIGKILL as soon as it has logged the `words`.
    pub fn kill_at(mut self, words: &str) -> Result<()> {
        let (log, has_ended) = wait_for(&format!("the command says {words:?}"), SECONDS, || {
            let has_ended = self.child.try_wait()?.is_some();
            let log = files::read(&self.log)?;
            ensure!(has_ended || log.contains(words), "it has said:\n{log}");
            Ok((log, has_ended))
        })?;
        ensure!(!has_ended, "the command has ended by itself:\n{log}");
        self.child.kill()?;
        Ok(self.child.wait().map(drop)?)
    }
}
