//! The `units` section.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{AbsolutePath, Name, UnitName};
use super::{Findings, at};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Unit {
    pub name: UnitName,
    /// The unit file. Leave it out for a unit that the system or nodeboot supplies.
    pub content: Option<String>,
    #[serde(default)]
    pub dropins: Vec<Dropin>,
    /// Whether it starts at boot. Left alone by default.
    pub enabled: Option<bool>,
    /// Whether it runs now. The same as `enabled` by default.
    pub running: Option<bool>,
    /// Stop it and make it impossible to start.
    #[serde(default)]
    pub masked: bool,
    /// Restart it when nodeboot changes one of these paths, or something below one.
    #[serde(default)]
    pub restart_on: Vec<AbsolutePath>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Dropin {
    /// The file's name. `.conf` is added if it is missing.
    pub name: Name,
    pub content: String,
}

pub(super) fn check(units: &[Unit], findings: &mut Findings) {
    for (index, unit) in units.iter().enumerate() {
        let wanted = unit.enabled == Some(true) || unit.running == Some(true);
        if unit.masked && (wanted || unit.content.is_some()) {
            let message = "a masked unit cannot be enabled, run or have content";
            findings.add(at!["units", index, "masked"], message);
        }
        if unit.content.as_ref().is_some_and(|t| t.trim().is_empty()) {
            let message = "is empty, which systemd takes for `masked: true`";
            findings.add(at!["units", index, "content"], message);
        }
        if unit.name.is_template() && wanted {
            let message = "a template cannot be enabled or run; list an instance of it";
            findings.add(at!["units", index, "name"], message);
        }
    }
}
