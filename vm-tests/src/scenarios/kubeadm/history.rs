//! Every state that some objects go through, since polling would miss the short ones.

use std::path::PathBuf;
use std::process::Child;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::files;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::wait::wait_for;

pub struct History {
    watch: Child,
    file: PathBuf,
}

#[derive(Deserialize)]
struct Event {
    object: Value,
}

impl History {
    /// Begins with the present state of the objects at the API's `path`.
    pub fn record(lab: &Lab, kubectl: &Kubectl, path: &str) -> Result<Self> {
        let file = lab.scratch("history")?.join(fastrand::u64(..).to_string());
        let url = format!("{path}?watch=true&timeoutSeconds=86400");
        let mut watch = kubectl.command();
        watch.args(["get", "--request-timeout=0", "--raw", &url]);
        let watch = watch.stdout(files::create(&file)?).spawn()?;
        wait_for("the watch has begun", 60, || {
            ensure!(!files::read(&file)?.is_empty(), "it has printed nothing");
            Ok(())
        })?;
        Ok(Self { watch, file })
    }

    /// Ends the recording, and returns the states in their order.
    pub fn states(mut self) -> Result<Vec<Value>> {
        ensure!(
            self.watch.try_wait()?.is_none(),
            "the watch has ended early"
        );
        self.watch.kill()?;
        self.watch.wait()?;
        let text = files::read(&self.file)?;
        let whole = text.split_inclusive('\n').filter(|it| it.ends_with('\n'));
        whole
            .map(|line| Ok(serde_json::from_str::<Event>(line)?.object))
            .collect()
    }
}
