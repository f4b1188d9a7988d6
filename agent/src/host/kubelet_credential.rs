//! Giving kubelet a client certificate, which it renews from then on.

use anyhow::Result;

use super::{Root, fs};
use crate::config::values::Mode;
use crate::model::join::CLIENT_CERTIFICATE;

/// `both` is the certificate and its key, as PEM.
pub fn install(root: &Root, both: &[u8]) -> Result<()> {
    // kubelet rotates its certificate by moving this link, and fails if it finds a file.
    let link = root.locate(CLIENT_CERTIFICATE)?;
    let file = link.with_file_name("kubelet-client-enrolled.pem");
    fs::write(&file, both, Mode::PRIVATE)?;
    fs::rename(&fs::stage_symlink(&link, &file)?, &link)
}
