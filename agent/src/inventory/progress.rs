//! Showing what each of several hosts is doing: a line of its own on a terminal, and otherwise the log.

use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

use crate::logging::{BARS, printable};

#[derive(Clone)]
pub struct HostProgress {
    host: String,
    bar: ProgressBar,
}

impl HostProgress {
    /// Takes a line of the host's log.
    pub fn heard(&self, line: &str) {
        let host = &self.host;
        self.bar.set_message(printable(line));
        match line.strip_prefix("warning: ") {
            Some(warning) => log::warn!("{host}: {warning}"),
            None if self.bar.is_hidden() && line.starts_with("waiting") => {
                log::info!("{host}: {line}")
            }
            None => log::debug!("{host}: {line}"),
        }
    }
}

/// Runs `work` under the heading `doing`, such as "joining". A failure names the host.
pub async fn show<T>(
    host: &str,
    doing: &str,
    work: impl AsyncFnOnce(&HostProgress) -> Result<T>,
) -> Result<T> {
    let style = ProgressStyle::with_template("{elapsed:>4} {prefix}  {wide_msg}");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
    let progress = HostProgress {
        host: host.into(),
        bar: BARS.add(bar.with_prefix(format!("{host}: {doing}"))),
    };
    match progress.bar.is_hidden() {
        true => log::info!("{host}: {doing}"),
        false => progress.bar.enable_steady_tick(Duration::from_secs(1)),
    }
    let outcome = work(&progress).await;
    progress.bar.finish_and_clear();
    if outcome.is_ok() {
        log::info!(
            "{host}: {doing} took {} s",
            progress.bar.elapsed().as_secs()
        );
    }
    outcome.with_context(|| host.to_owned())
}
