//! The `kubelet` section.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{AbsolutePath, Flags, Fragment};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Kubelet {
    /// A kubelet that is already on the machine, in place of the asset `kubelet`.
    pub binary: Option<AbsolutePath>,
    /// KubeletConfiguration fields, laid over the generated ones.
    pub config: Fragment,
    pub flags: Flags,
}
