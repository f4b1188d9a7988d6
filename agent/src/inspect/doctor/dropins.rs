//! Others' drop-ins that replace the command of a unit which nodeboot starts.

use super::{Check, Findings};
use crate::host::running_service;
use crate::inspect::Inspection;
use crate::model::unit_file::{DROPIN, sets_command};

pub fn check(node: &Inspection, findings: &mut Findings) {
    let (root, Some(watched)) = (&node.machine.root, node.watched()) else {
        return;
    };
    let sets_command = |path: &String| sets_command(&root.text(path).unwrap_or_default());
    for unit in &watched.units {
        let dropins = running_service::dropins(root, unit);
        let is_ours = |path: &String| watched.dropins.contains(path);
        if !(dropins.get(DROPIN)).is_some_and(|path| is_ours(path) && sets_command(path)) {
            continue;
        }
        // They apply in the order of their names, so the last one decides.
        if let Some(path) = dropins
            .into_values()
            .rfind(sets_command)
            .filter(|it| !is_ours(it))
        {
            let cause =
                format!("{path} overrides ExecStart, so {unit} does not run as the config says");
            let fix = format!(
                "remove it, or move its settings into the config; then run `systemctl daemon-reload` and `systemctl restart {unit}`"
            );
            findings.warning(Check::Service, cause, &fix);
        }
    }
}
