//! Quoting a unit's log in a message.

use std::time::Duration;

use super::command::{self, command};
use crate::net::Deadline;

pub async fn last_log_lines(unit: &str) -> String {
    // The run's own deadline may have passed already.
    let deadline = Deadline::after(Duration::from_secs(3));
    // The last lines of a process that has just died may not be in the journal yet.
    drop(command::run(command("journalctl").arg("--sync"), deadline).await);
    let mut read = command("journalctl");
    read.args(["--boot", "--lines=30", "--output=cat", "--quiet"]);
    read.args(["--unit", unit]);
    match command::run(&mut read, deadline).await {
        Ok(lines) if !lines.trim().is_empty() => {
            let lines = crate::logging::redact_log(unit, &lines);
            format!("; its last log lines:{}", command::quote(&lines))
        }
        _ => format!("; see `journalctl --unit {unit}`"),
    }
}
