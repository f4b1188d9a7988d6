//! Unpacking images into containerd, through the `ctr` that comes with it.

use std::io::PipeWriter;

use anyhow::{Context, Result};
use tokio::process::Command;

use super::command::{self, command};
use super::fs;
use crate::model::resource::ImageStore;
use crate::net::Deadline;

pub struct Ctr<'a>(pub &'a ImageStore);

impl Ctr<'_> {
    /// Loads and unpacks the images of the tar archive that `archive` writes. `alias` names them all.
    pub async fn import(
        &self,
        archive: impl FnOnce(&mut PipeWriter) -> std::io::Result<u64> + Send + 'static,
        alias: Option<&str>,
        deadline: Deadline,
    ) -> Result<()> {
        let (input, mut feed) = std::io::pipe()?;
        let mut import = self.ctr();
        import.args(["images", "import"]);
        import.args(alias.map(|name| format!("--index-name={name}")));
        import.args(["--local", "--snapshotter", &self.0.snapshotter, "-"]);
        let child = command::spawn(import.stdin(input))?;
        // Closes our copy of the reading end, so that the feed stops if ctr does.
        import.stdin(std::process::Stdio::null());
        let fed = tokio::task::spawn_blocking(move || archive(&mut feed));
        command::finish(&import, child, deadline).await?;
        match fed.await? {
            // ctr need not read the padding after the last entry.
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            outcome => outcome.map(drop).context("cannot read the archive"),
        }
    }

    /// Drops unpacked layers, so that an import makes them anew. One that is in use stays.
    pub async fn discard(&self, snapshots: &[String], deadline: Deadline) {
        for snapshot in snapshots {
            let mut remove = self.ctr();
            remove.args(["snapshots", "--snapshotter", &self.0.snapshotter]);
            remove.args(["rm", "--", snapshot]);
            if let Err(cause) = command::run(&mut remove, deadline).await {
                log::debug!("{cause:#}");
            }
        }
    }

    /// containerd records a layer as unpacked without flushing its files.
    pub fn flush(&self) -> Result<()> {
        fs::flush_filesystem(self.0.root.as_ref())
    }

    fn ctr(&self) -> Command {
        let mut ctr = command(self.0.ctr.as_str());
        ctr.args(["--address", self.0.socket.as_str()]);
        ctr.args(["--namespace", ImageStore::NAMESPACE]);
        ctr
    }
}
