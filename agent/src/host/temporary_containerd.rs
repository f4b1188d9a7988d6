//! A containerd that runs only to take images, on a machine that is not a node yet.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::process::Child;

use super::command::{self, command};
use super::fs::{self, At};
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
const DATABASE: &str = "io.containerd.metadata.v1.bolt/meta.db";
/// Its time says until when the database has only had images loaded into it.
const BAKED: &str = "nodeboot-baked";

/// Whether `dir` is the root of a containerd that has not run since `bake`. A node can do without it.
pub fn holds_only_baked_images(dir: &Path) -> bool {
    let modified = |name| dir.join(name).metadata().and_then(|it| it.modified()).ok();
    modified(BAKED).is_some_and(|baked| modified(DATABASE).is_some_and(|used| used <= baked))
}

/// Dropping it kills containerd.
pub struct TemporaryContainerd {
    /// The given store, with this containerd's socket.
    pub store: ImageStore,
    child: Child,
    has_only_images: bool,
    _state: TempDir,
}

impl TemporaryContainerd {
    /// Call it on the main thread, since containerd ends with the thread that starts it.
    pub async fn start(program: &AbsolutePath, store: &ImageStore) -> Result<Self> {
        let root: &Path = store.root.as_ref();
        let has_only_images = holds_only_baked_images(root) || fs::list(root)?.is_empty();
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
        // A containerd that outlived a killed `bake` would keep the next one from its database.
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe {
            start.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?));
        }
        let mut child = command::spawn(&mut start)?;
        let socket = socket.to_string_lossy().parse();
        let socket: AbsolutePath = socket.map_err(anyhow::Error::msg)?;
        let listening = async {
            while UnixStream::connect(&socket).await.is_err() {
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
            has_only_images,
            _state: state,
        })
    }

    pub async fn stop(mut self) -> Result<()> {
        let id = self.child.id().context("containerd has ended early")?;
        kill(Pid::from_raw(id.try_into()?), Signal::SIGTERM)?;
        let what = "waiting for containerd to stop";
        (Deadline::after(TIMEOUT).wait(what, self.child.wait())).await??;
        let root: &Path = self.store.root.as_ref();
        if self.has_only_images {
            fs::write(&root.join(BAKED), b"", Mode::PRIVATE)?;
        }
        fs::remove(&root.join(SERVER_ID))
    }
}

#[test]
fn a_disk_may_hide_baked_images_until_containerd_has_run() {
    use super::mount_check::first_foreign_file;
    let tree = tempfile::tempdir().unwrap();
    let root = tree.path().join("containerd");
    let write = |name, seconds| {
        fs::write(&root.join(name), b"", Mode::PRIVATE).unwrap();
        let time = std::time::UNIX_EPOCH + Duration::from_secs(seconds);
        let file = std::fs::File::open(root.join(name)).unwrap();
        file.set_modified(time).unwrap();
    };
    let hides = |dir: &Path| first_foreign_file(dir, &|_| false).unwrap().is_some();
    write(DATABASE, 1);
    assert!(hides(&root));
    write(BAKED, 2);
    assert!(!hides(&root) && !hides(tree.path()));
    write(DATABASE, 3);
    assert!(hides(&root) && hides(tree.path()));
}
