//! A containerd that runs only to take images, on a machine that is not a node yet.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tempfile::TempDir;
use tokio::process::Child;

use super::command::{self, command};
use super::fs::{self, At};
use crate::clients::containerd::Images;
use crate::model::resource::ImageStore;
use crate::net::Deadline;
use crate::types::{AbsolutePath, Mode};

const TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// These would create files outside containerd's directories.
const DISABLED_PLUGINS: [&str; 5] = [
    "io.containerd.cri.v1.images",
    "io.containerd.cri.v1.runtime",
    "io.containerd.grpc.v1.cri",
    "io.containerd.internal.v1.opt",
    "io.containerd.nri.v1.nri",
];
/// Below containerd's root. Each machine must have its own.
const SERVER_ID: &str = "io.containerd.grpc.v1.introspection/uuid";

/// Dropping it kills containerd.
pub struct TemporaryContainerd {
    /// The given store, with this containerd's socket.
    pub store: ImageStore,
    child: Child,
    _state: TempDir,
}

impl TemporaryContainerd {
    pub async fn start(program: &AbsolutePath, store: &ImageStore) -> Result<Self> {
        let state = fs::temporary_dir("/run".as_ref())?;
        let [config, log, socket] = ["config.toml", "log", "sock"].map(|it| state.path().join(it));
        // Later versions still read this format.
        let settings = json!({
            "version": 2,
            "imports": [],
            "root": store.root,
            "state": state.path().join("state"),
            "grpc": {"address": socket},
            "disabled_plugins": DISABLED_PLUGINS,
        });
        fs::write(
            &config,
            toml::to_string(&settings)?.as_bytes(),
            Mode::PRIVATE,
        )?;
        let mut start = command(program.as_str());
        start.arg("--config").arg(&config).stdout(Stdio::null());
        start.stderr(std::fs::File::create(&log).at("create", &log)?);
        let mut child = command::spawn(&mut start)?;
        let socket = socket.to_string_lossy().parse();
        let socket: AbsolutePath = socket.map_err(anyhow::Error::msg)?;
        let listening = async {
            while Images::connect(&socket).is_none() {
                if let Some(status) = child.try_wait()? {
                    let said = std::fs::read(&log).at("read", &log)?;
                    let said = command::quote(&String::from_utf8_lossy(&said));
                    bail!("{program} failed ({status}){said}");
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            Ok(())
        };
        (Deadline::after(TIMEOUT).wait("waiting for containerd to start", listening)).await??;
        Ok(Self {
            store: ImageStore {
                socket,
                ..store.clone()
            },
            child,
            _state: state,
        })
    }

    pub async fn stop(mut self) -> Result<()> {
        let id = self.child.id().context("containerd has ended early")?;
        kill(Pid::from_raw(id.try_into()?), Signal::SIGTERM)?;
        let what = "waiting for containerd to stop";
        (Deadline::after(TIMEOUT).wait(what, self.child.wait())).await??;
        fs::remove(&self.store.root.as_ref().join(SERVER_ID))
    }
}
