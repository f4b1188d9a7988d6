//! A control-plane node's certificate authorities, from its secrets directory.

pub mod bundles;

use std::sync::Arc;

use super::Builder;
use super::resource::{Certificate, ResourceId};
use crate::config::at;
use crate::config::certificate_files::CertificateFiles;
use crate::config::control_plane::ControlPlane;
use crate::pki::{self, Issued, LeafSpec};
use crate::types::{Mode, Secrets};

/// The stems of the authorities' files.
pub const CLUSTER: &str = "ca";
pub const FRONT_PROXY: &str = "front-proxy-ca";
pub const ETCD: &str = "etcd-ca";

/// An authority's two files, or `None` if they were not read, as under `validate`.
pub fn files(plane: &ControlPlane, secrets: &Secrets, stem: &str) -> Option<Issued> {
    Some(Issued {
        certificate: plane.secret(&format!("{stem}.crt"), secrets)?,
        key: plane.secret(&format!("{stem}.key"), secrets)?,
    })
}

pub struct Authority {
    /// As PEM, for those who trust it.
    pub certificate: String,
    signer: Arc<pki::Authority>,
}

impl Authority {
    /// `None` if its files were not read, or have a problem, which is reported.
    pub fn load(
        plane: &ControlPlane,
        secrets: &Secrets,
        stem: &str,
        out: &mut Builder,
    ) -> Option<Self> {
        let Issued { certificate, key } = files(plane, secrets, stem)?;
        let signer = match pki::pem::has_private_key(&certificate) {
            true => Err(anyhow::anyhow!(
                "the certificate's file, which is public, holds a private key"
            )),
            false => pki::Authority::load(&certificate, &key),
        };
        // Only the cluster's CA is cross-signed.
        let keys = (stem == CLUSTER).then(|| plane.keys(secrets)).flatten();
        let history = keys.and_then(|keys| keys.history().ok());
        let chain = history.unwrap_or_default().server_chain();
        let signer = signer.map(|signer| signer.with_server_chain(chain));
        let signer = signer.map_err(|cause| format!("{stem}.crt and {stem}.key: {cause:#}"));
        Some(Self {
            signer: Arc::new(out.checked(at!["controlPlane", "secrets"], signer)?),
            certificate,
        })
    }

    /// The certificate that signs, if others are trusted beside it.
    pub fn signer_among_several(&self) -> Option<String> {
        let has_several = pki::certificates(&self.certificate).is_ok_and(|all| all.len() > 1);
        has_several.then(|| self.signer.certificate_pem())
    }

    /// Adds `<stem>.crt` and `<stem>.key`.
    pub fn issue(&self, stem: &str, leaf: LeafSpec, out: &mut Builder) -> ResourceId {
        out.add(Certificate {
            files: CertificateFiles::pair(stem, Mode::PRIVATE),
            leaf,
            authority: self.signer.clone(),
        })
    }
}
