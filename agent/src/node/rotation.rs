//! What a key rotation makes of a node's config.
//!
//! The config may name a store or a pin that the node cannot change. So the daemon saves what it
//! learns of a rotation, and that is laid over each config that is read. A phase thereby becomes a
//! generation, with a slot, probes and a rollback.

use anyhow::Result;

use crate::config::saved::Loaded;
use crate::host::{Root, saved};
use crate::model::join;
use crate::pki::is_issued_by;
use crate::pki::rotation::Rotation;
use crate::pki::trust::{Statement, Trust};

/// The references of `loaded` have been read.
pub fn lay_over(root: &Root, loaded: &mut Loaded) -> Result<()> {
    let Some((plane, keys)) = loaded.config.control_plane.as_ref().zip(loaded.keys()) else {
        loaded.trust = statement(root, loaded)?.map(|it| it.trust);
        return Ok(());
    };
    if let Some(rotation) = saved::read::<Rotation>(root)? {
        for (name, text) in rotation.updates(&keys) {
            loaded.secrets.0.insert(plane.file(name), text.into());
        }
    }
    // Rendering reports damaged keys.
    loaded.trust = loaded.keys().and_then(|keys| Trust::of(&keys).ok()?);
    Ok(())
}

/// What a worker has last heard from the cluster that `loaded` names.
pub fn statement(root: &Root, loaded: &Loaded) -> Result<Option<Statement>> {
    let given = join::given_pins(&loaded.config.cluster, &loaded.secrets);
    if given.is_empty() {
        return Ok(None);
    }
    let statement = saved::read::<Statement>(root)?;
    Ok(statement.filter(|it| !it.trust.pins.is_disjoint(&given)))
}

/// Whether the cluster refuses this worker's certificate, since it missed the end of a rotation.
pub fn is_locked_out(root: &Root, loaded: &Loaded) -> bool {
    let certificate = root.text(join::CLIENT_CERTIFICATE).unwrap_or_default();
    loaded.config.control_plane.is_none()
        && !certificate.is_empty()
        && (loaded.trust.as_ref()).is_some_and(|it| !is_issued_by(&certificate, &it.trusted))
}
