//! Saying which privilege is missing before anything is attempted.

use anyhow::{Result, ensure};
use caps::{CapSet, Capability};

/// Fails unless this process has every capability. `purpose` completes "it is needed ...".
pub fn require(needed: &[Capability], purpose: &str) -> Result<()> {
    let held = caps::read(None, CapSet::Effective)?;
    let missing = needed.iter().filter(|cap| !held.contains(cap));
    let missing: Vec<_> = missing.map(Capability::to_string).collect();
    ensure!(
        missing.is_empty(),
        "nodeboot lacks {}, which it needs {purpose}; run it as root, or use --root DIR to work on a folder",
        missing.join(", ")
    );
    Ok(())
}

/// Whether the services that systemd starts can have `capability`. Ours may be fewer.
pub fn services_can_have(capability: Capability) -> bool {
    let status = std::fs::read_to_string("/proc/1/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_none_or(|mask| mask & capability.bitmask() != 0)
}
