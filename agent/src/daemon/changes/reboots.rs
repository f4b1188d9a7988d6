//! What the reboot that an update of the system asks for waits for.

use std::time::SystemTime;

use crate::config::NodeConfig;
use crate::config::daemon::Permission;
use crate::daemon::status::Pending;
use crate::host::kernel;
use crate::node::change::decision::SlotView;
use crate::node::plan::NEEDS_REBOOT;
use crate::types::{Sha256, ShortDigest};

/// Outside a window, only an operator reboots the node.
pub fn pending(config: &NodeConfig, has_coordinator: bool, now: SystemTime) -> Pending {
    let (configured, window) = (
        config.permission(has_coordinator),
        &config.daemon.reboot_window,
    );
    let permission = match (configured, window) {
        (permission, Some(window)) if window.is_open(now) => permission,
        // The coordinator has a window of its own, or grants no slot for it.
        (Permission::Slot, None) => Permission::Slot,
        _ => Permission::Operator,
    };
    let waiting_for = match (configured, window) {
        _ if permission != Permission::Operator => "",
        (Permission::Operator, _) => "an operator to reboot",
        (_, Some(_)) => "`daemon.rebootWindow` to open",
        (_, None) => {
            "an operator to reboot, or a window such as \
             `daemon: {rebootWindow: {start: \"02:00\", length: 4h}}`"
        }
    };
    Pending {
        id: ShortDigest::from(Sha256::of(kernel::boot_id().as_bytes())).to_string(),
        disruptions: vec![NEEDS_REBOOT.into()],
        kubernetes: None,
        permission,
        waiting_for: waiting_for.into(),
    }
}

pub fn may_go(reboot: &Pending, slot: &SlotView) -> bool {
    match reboot.permission {
        Permission::Immediate => true,
        Permission::Slot => matches!(slot, SlotView::Granted(grant) if grant.id == reboot.id),
        Permission::Operator => false,
    }
}

#[test]
fn a_node_reboots_by_itself_only_in_a_window() {
    use Permission::{Immediate, Operator, Slot};
    let window = |start| serde_json::json!({"start": start, "length": "1h"});
    let windows = [serde_json::Value::Null, window("02:00"), window("23:30")];
    // With no window, a closed one and an open one.
    for (disruptive, expected) in [
        (Immediate, [Operator, Operator, Immediate]),
        (Slot, [Slot, Operator, Slot]),
        (Operator, [Operator; 3]),
    ] {
        let found = windows.each_ref().map(|window| {
            let daemon = serde_json::json!({"disruptive": disruptive, "rebootWindow": window});
            let config = serde_json::from_value(serde_json::json!({"daemon": daemon})).unwrap();
            pending(&config, true, SystemTime::UNIX_EPOCH).permission
        });
        assert_eq!(found, expected, "{disruptive:?}");
    }
}
