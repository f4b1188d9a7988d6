//! Running a step of `host.sh` on a host, as root, through the system's `ssh`.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;

use super::backup_file::PASSPHRASE;
use super::progress::HostProgress;
use crate::config::cluster_file::Destination;
use crate::types::shell_word;

const SCRIPT: &str = include_str!("host.sh");
const FIRST_LINE: &[u8] = b"nodeboot-ssh";
const AS_ROOT: &str = r#"if [ "$(id -u)" = 0 ]; then exec "$@"; else exec sudo -n "$@"; fi"#;
/// Nobody may be there to answer a question, and a user's own session is not wanted.
const OPTIONS: [&str; 7] = [
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ConnectTimeout=15",
    "ForwardAgent=no",
    "RemoteCommand=none",
    "RequestTTY=no",
    "ServerAliveInterval=15",
];
const LINES_KEPT: usize = 20;

#[derive(Debug, thiserror::Error)]
#[error(
    "ssh refuses the host key of {0} or of its bastion, which is unknown or has changed. Check it \
     with `ssh {0}`, and if the machine was replaced, remove the old key with `ssh-keygen -R`"
)]
pub struct BadHostKey(Destination);

#[derive(Clone)]
pub struct Ssh {
    /// In place of `~/.ssh/config`.
    pub config: Option<PathBuf>,
}

/// A step that runs. Dropping it ends the step.
pub struct Session {
    pub input: ChildStdin,
    pub output: BufReader<ChildStdout>,
    to: Destination,
    child: Child,
    last_lines: Arc<Mutex<VecDeque<String>>>,
    listener: JoinHandle<()>,
}

impl Ssh {
    fn command(&self) -> Command {
        let mut ssh = Command::new("ssh");
        ssh.env_remove(PASSPHRASE).kill_on_drop(true);
        if let Some(path) = &self.config {
            ssh.arg("-F").arg(path);
        }
        ssh
    }

    /// Whether the user's config would have ssh accept a key that has changed.
    async fn ignores_host_key(&self, to: &Destination) -> Result<bool> {
        let settings = self
            .command()
            .args(["-G", "--", to])
            .stdin(Stdio::null())
            .output()
            .await;
        let settings = settings
            .context("cannot run ssh; install OpenSSH's client")?
            .stdout;
        Ok((String::from_utf8_lossy(&settings).lines())
            .any(|it| it == "stricthostkeychecking false"))
    }

    /// Other users of both machines can read `arguments`, so a secret goes to the session's input.
    pub async fn start(
        &self,
        to: &Destination,
        arguments: &[&str],
        progress: Option<&HostProgress>,
    ) -> Result<Session> {
        let mut ssh = self.command();
        ssh.args(OPTIONS.iter().flat_map(|option| ["-o", option]));
        if self.ignores_host_key(to).await? {
            ssh.args(["-o", "StrictHostKeyChecking=accept-new"]);
        }
        let words = [
            &["sh", "-c", AS_ROOT, "sh", "sh", "-c", SCRIPT, "sh"],
            arguments,
        ]
        .concat();
        let line = Vec::from_iter(words.into_iter().map(shell_word)).join(" ");
        ssh.args(["--", to, &line]);
        ssh.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = ssh.spawn().context("cannot run ssh")?;
        let (Some(input), Some(output), Some(log)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are pipes");
        };
        let last_lines = Arc::default();
        let mut session = Session {
            listener: tokio::spawn(listen(log, Arc::clone(&last_lines), progress.cloned())),
            output: BufReader::new(output),
            to: to.clone(),
            input,
            child,
            last_lines,
        };
        let mut line = Vec::new();
        while !line.trim_ascii_end().ends_with(FIRST_LINE) {
            line.clear();
            if session.output.read_until(b'\n', &mut line).await? == 0 {
                let ended = session.finish().await.err();
                return Err(ended.unwrap_or_else(|| anyhow!("{to} does not run commands")));
            }
        }
        Ok(session)
    }
}

async fn listen(
    log: ChildStderr,
    last_lines: Arc<Mutex<VecDeque<String>>>,
    progress: Option<HostProgress>,
) {
    let mut lines = BufReader::new(log).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(line.trim_ascii_end()).into_owned();
        progress.iter().for_each(|it| it.heard(&line));
        let mut kept = last_lines.lock().expect("not poisoned");
        kept.push_back(line);
        if kept.len() > LINES_KEPT {
            kept.pop_front();
        }
    }
}

impl Session {
    /// Waits for the step's end, and fails with what the host or ssh said.
    pub async fn finish(mut self) -> Result<()> {
        let status = self.child.wait().await?;
        if status.success() {
            return Ok(());
        }
        // A proxy of a shared connection may keep the pipe open.
        _ = tokio::time::timeout(Duration::from_secs(1), &mut self.listener).await;
        let lines = Vec::from(self.last_lines.lock().expect("not poisoned").clone());
        Err(failure(&self.to, status.code(), &lines))
    }
}

fn failure(to: &Destination, code: Option<i32>, lines: &[String]) -> anyhow::Error {
    let first_error = lines.iter().position(|it| it.starts_with("error: "));
    let last = &lines[first_error.unwrap_or(lines.len().saturating_sub(3))..];
    let said = Vec::from_iter(
        last.iter()
            .map(|it| it.trim_start_matches("error: ").trim()),
    )
    .join("; ");
    let has = |words: &str| lines.iter().any(|it| it.contains(words));
    match code {
        Some(255) if has("Host key verification failed") => BadHostKey(to.clone()).into(),
        Some(255) | None => anyhow!("cannot reach {to}: {said}"),
        _ if first_error.is_none() && has("sudo") => {
            anyhow!("{to} must be root, or a user who may run sudo without a password: {said}")
        }
        _ => anyhow!("{said}"),
    }
}
