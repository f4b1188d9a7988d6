//! Stand-ins for clouds, inside the lab's network. They end with the scenario.

pub mod aws;
pub mod aws_cluster;
pub mod imds;
pub mod server;
pub mod stores;

use std::net::TcpStream;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::files;
use crate::lab::Lab;
use crate::network::LAB;
use crate::process::isolated;
use crate::wait::wait_for;

pub type Variables = Vec<(&'static str, String)>;

/// The emulators have no TLS, which nodeboot must be told to accept.
pub fn allow_http() -> (&'static str, String) {
    ("NODEBOOT_ALLOW_HTTP", LAB.v4().to_string())
}

pub fn url(port: u16) -> String {
    format!("http://{}:{port}", LAB.v4())
}

/// Starts `command`, and gives its URL once it listens on `port`.
pub(crate) fn start(lab: &Lab, port: u16, command: &mut Command) -> Result<String> {
    let dir = lab.scratch(&format!("emulator-{port}"))?;
    let log = files::create(dir.join("log"))?;
    command
        .current_dir(&dir)
        .env("HOME", &dir)
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()?;
    wait_for(&format!("an emulator listens on port {port}"), 120, || {
        Ok(TcpStream::connect((LAB.v4(), port))?)
    })
    .with_context(|| files::read(dir.join("log")).unwrap_or_default())?;
    Ok(url(port))
}

/// Sets emulators up with a client that is not the one under test.
pub fn curl(method: &str, url: &str) -> Command {
    let mut command = isolated("curl");
    command.args([
        "--silent",
        "--show-error",
        "--fail-with-body",
        "--request",
        method,
        url,
    ]);
    command
}

/// Sends `body` as the body of a request.
pub fn send(command: &mut Command, body: &[u8]) -> Result<String> {
    use crate::process::Run;
    command
        .args(["--data-binary", "@-"])
        .feed(body)?
        .success("curl")
}
