//! Replacing what kubelet and its pods hold from the keys that a rotation retires.

use std::time::Duration;

use anyhow::Result;

use super::{privileges, renewal, rotation};
use crate::config::saved::Loaded;
use crate::host::systemd::{Job, Systemd};
use crate::host::{Root, fs, kubelet_credential};
use crate::model::join::CLIENT_CERTIFICATE;
use crate::model::resource::Component;
use crate::model::watched::{KUBELET_SERVING_CERTIFICATE, Watched, unit_of};
use crate::net::Deadline;
use crate::pki::is_issued_by;
use crate::pki::trust::Trust;

const TIMEOUT: Duration = Duration::from_secs(120);
/// Below kubelet's root directory.
const PROJECTED_FILES: &str = "pods/*/volumes/kubernetes.io~projected/*/..data/**/*";

#[derive(Default, PartialEq)]
pub struct Stale {
    client_certificate: bool,
    serving_certificate: bool,
    /// The path of one pod's token.
    token: Option<String>,
}

impl Stale {
    pub fn find(root: &Root, loaded: &Loaded) -> Self {
        let Some(trust) = &loaded.trust else {
            return Self::default();
        };
        let is_stale = |path| {
            let certificate = root.text(path).unwrap_or_default();
            !certificate.is_empty() && !is_issued_by(&certificate, &trust.issuers)
        };
        let kubelet_dir = (loaded.config.kubelet.flag("root-dir")).unwrap_or("/var/lib/kubelet");
        Self {
            // A control-plane node issues its own.
            client_certificate: loaded.config.control_plane.is_none()
                && is_stale(CLIENT_CERTIFICATE),
            serving_certificate: is_stale(KUBELET_SERVING_CERTIFICATE),
            token: stale_token(kubelet_dir, trust),
        }
    }

    /// `None` if nothing is stale.
    pub fn describe(&self) -> Option<String> {
        if self.client_certificate || self.serving_certificate {
            return Some("kubelet has a certificate from the outgoing CA".into());
        }
        (self.token.as_ref()).map(|path| format!("{path} is a token from the outgoing key"))
    }

    /// Restarts kubelet, which then asks for a serving certificate and for every pod's tokens.
    /// The pods keep running.
    pub async fn replace(&self, root: &Root, loaded: &Loaded, watched: &Watched) -> Result<()> {
        let (deadline, kubelet) = (Deadline::after(TIMEOUT), unit_of(Component::Kubelet));
        let is_locked_out = rotation::is_locked_out(root, loaded);
        let mut renewed = None;
        if self.client_certificate && !is_locked_out {
            renewed = Some(renewal::request_client_certificate(root, watched, deadline).await?);
        }
        let _lock = privileges::lock(root, deadline).await?;
        let systemd = Systemd::connect(deadline).await?;
        // Stopped first, so that no crash leaves it running on credentials that look replaced.
        systemd.run(Job::Stop, &kubelet).await?;
        if let Some(both) = renewed {
            kubelet_credential::install(root, both.as_bytes())?;
        }
        if is_locked_out {
            log::warn!(
                "the cluster's CA was replaced without this node, so kubelet joins again; `nodeboot doctor` says if that needs a new token"
            );
            fs::remove(&root.locate(CLIENT_CERTIFICATE)?)?;
        }
        if self.serving_certificate {
            fs::remove(&root.locate(KUBELET_SERVING_CERTIFICATE)?)?;
        }
        systemd.run(Job::Start, &kubelet).await.map(drop)
    }
}

fn stale_token(kubelet_dir: &str, trust: &Trust) -> Option<String> {
    if trust.stale_token_keys.is_empty() {
        return None;
    }
    let pattern = format!("{}/{PROJECTED_FILES}", glob::Pattern::escape(kubelet_dir));
    let mut files = glob::glob(&pattern)
        .ok()?
        .flatten()
        .filter(|it| it.is_file());
    let stale = files.find(|it| std::fs::read(it).is_ok_and(|it| trust.is_stale_token(&it)))?;
    Some(stale.display().to_string())
}
