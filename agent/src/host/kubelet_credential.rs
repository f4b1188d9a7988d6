//! kubelet's client certificate, which it renews by itself once it has one.

use std::time::SystemTime;

use anyhow::Result;

use super::{Root, fs};
use crate::model::control_plane::KUBELET_CLIENT;
use crate::model::join::CLIENT_CERTIFICATE;
use crate::pki::Validity;
use crate::types::Mode;

const INSTALLED: &str = "kubelet-client-enrolled.pem";

/// The node name in kubelet's client certificate, even if that has expired.
pub fn node_name(root: &Root) -> Option<String> {
    let name = |path: &str| {
        let subject = Validity::of(&root.text(path).ok()?)?.subject;
        let mut parts = subject.split(", ");
        parts.find_map(|part| part.strip_prefix("CN=system:node:").map(String::from))
    };
    name(&format!("{KUBELET_CLIENT}.crt")).or_else(|| name(CLIENT_CERTIFICATE))
}

/// Whether a worker's kubelet has a client certificate that has not expired.
pub fn is_unexpired(root: &Root) -> bool {
    let validity = Validity::of(&root.text(CLIENT_CERTIFICATE).unwrap_or_default());
    validity.is_some_and(|validity| validity.end > SystemTime::now())
}

/// `both` is the certificate and its key, as PEM.
pub fn install(root: &Root, both: &[u8]) -> Result<()> {
    // kubelet rotates its certificate by moving this link, and fails if it finds a file.
    let link = root.locate(CLIENT_CERTIFICATE)?;
    let file = link.with_file_name(INSTALLED);
    fs::write(&file, both, Mode::PRIVATE)?;
    fs::rename(&fs::stage_symlink(&link, &file)?, &link)?;
    fs::flush_dir(fs::parent(&link))
}

/// Takes back what [`install`] has written.
pub fn remove_installed(root: &Root) -> Result<()> {
    let link = root.locate(CLIENT_CERTIFICATE)?;
    fs::remove(&link)?;
    fs::remove(&link.with_file_name(INSTALLED))
}
