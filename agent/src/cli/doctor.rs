use anyhow::Result;
use serde_json::json;

use super::flags::Globals;
use super::{Exit, output};
use crate::inspect::doctor::{Finding, Severity};
use crate::logging::printable;

pub async fn run(globals: &Globals) -> Result<Exit> {
    let findings = globals.inspection().await?.diagnose().await;
    let describe = |Finding {
                        check,
                        severity,
                        cause,
                        fix,
                    }: &Finding| {
        let heading = format!("{severity:?} ({check:?})").to_lowercase();
        format!("{heading}: {cause}\n  fix: {fix}\n")
    };
    match (globals.json, findings.is_empty()) {
        (true, _) => output::json(&json!({"findings": findings}))?,
        (false, true) => output::print("Nothing is wrong.\n")?,
        (false, false) => output::print(&printable(
            &findings.iter().map(describe).collect::<String>(),
        ))?,
    }
    let is_ill = findings
        .iter()
        .any(|finding| finding.severity == Severity::Error);
    Ok(if is_ill { Exit::Failed } else { Exit::Done })
}
