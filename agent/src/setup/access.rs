//! Where a new kubeconfig points, and which group makes its user an administrator.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::keys::ClusterCa;
use crate::clients::kubeconfig::{Access, Credential};
use crate::clients::kubernetes::SERVER_NAME;
use crate::config::NodeConfig;
use crate::config::control_plane::AdminGroup;
use crate::config::discovery::HostPort;
use crate::host::Root;
use crate::model::discovery::API_PORT;
use crate::pki::{self, Subject, Validity};

/// Of the kubeconfigs that nodeboot writes without being asked.
pub const ADMIN_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// The name of such a file.
pub const ADMIN_FILE: &str = "admin.kubeconfig";

#[derive(Clone, PartialEq)]
pub struct AdminAccess {
    pub server: String,
    pub group: AdminGroup,
}

impl AdminAccess {
    /// `host` is a control-plane node's address, for a cluster that has no `cluster.endpoint`.
    pub fn of(config: &NodeConfig, host: &str) -> Self {
        let (host, port) = (host.into(), Some(API_PORT));
        let direct = || format!("https://{}", HostPort { host, port });
        Self {
            server: (config.cluster.endpoint.as_ref()).map_or_else(direct, |url| url.trimmed()),
            group: config.control_plane.clone().unwrap_or_default().admin_group,
        }
    }

    /// That of a kubeconfig which nodeboot wrote, and when it expires.
    pub fn of_file(path: &Path) -> Option<(Self, SystemTime)> {
        let access = Access::read(&Root::live(), path.to_str()?).ok()?;
        let Credential::Certificate { certificate, .. } = access.credential else {
            return None;
        };
        let subject =
            Subject::of_certificate(pki::certificates(&certificate).ok()?.first()?).ok()?;
        let admin_access = Self {
            server: access.server.as_str().trim_end_matches('/').into(),
            group: subject.organizations.first()?.parse().ok()?,
        };
        Some((admin_access, Validity::of(&certificate)?.end))
    }

    /// For the user `admin`.
    pub fn kubeconfig(&self, ca: &ClusterCa) -> Result<String> {
        ca.kubeconfig(
            &self.server,
            Some(SERVER_NAME),
            ("admin", &[&self.group]),
            ADMIN_LIFETIME,
        )
    }
}
