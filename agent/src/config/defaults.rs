//! The `defaults` section, for a node that must match the others of a cluster which another tool made.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What nodeboot sets without being asked. What the config itself gives is applied either way.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    /// kubelet gets nodeboot's reservations, limits and access rules, the machine's addresses and
    /// the cloud's labels.
    pub kubelet: bool,
    /// Swap is off, and the kernel gets the modules and sysctls that Kubernetes needs.
    pub kernel: bool,
    /// The host's firewall, packet filter and network managers are set up for pods, and pods are
    /// kept from the metadata service.
    pub network: bool,
    /// kubelet waits while the instance is in a warm pool, and pods are ended before the cloud
    /// takes a spot instance back.
    pub cloud: bool,
}

impl Defaults {
    pub const fn all(on: bool) -> Self {
        Self {
            kubelet: on,
            kernel: on,
            network: on,
            cloud: on,
        }
    }
}

impl Default for Defaults {
    fn default() -> Self {
        Self::all(true)
    }
}
