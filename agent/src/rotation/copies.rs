//! The copies of the keys that the control-plane nodes cannot keep up to date themselves.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::cloud::CloudClient;
use crate::config::Problems;
use crate::config::control_plane::{ENCRYPTION_KEYS, SECRET_FILES};
use crate::net::Deadline;
use crate::node::admin_kubeconfig;
use crate::pki::key_files::Keys;
use crate::setup::access::ADMIN_FILE;
use crate::setup::keys::Directory;
use crate::source::secret_store;
use crate::source::store::Store;
use crate::types::{Location, Source};

const STORE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Copies {
    /// The operator's own.
    pub directory: Option<Directory>,
    /// For the stores that the nodes read their keys from. A node that replaces another needs those.
    pub cloud: CloudClient,
}

impl Copies {
    /// Writes one of the `running` files again, to find out before a rotation whether that is allowed.
    pub(super) async fn check(
        &self,
        sources: &BTreeSet<&Source>,
        running: &Keys,
    ) -> Result<(), Problems> {
        let mut one = running.clone();
        one.0.retain(|name, _| name == ENCRYPTION_KEYS);
        let written = async {
            for (dir, text) in self.directory.iter().zip(one.0.values()) {
                dir.write(ENCRYPTION_KEYS, text)?;
            }
            self.update_stores(sources, &one).await
        };
        written.await.map_err(|cause| {
            Problems::one(format!(
                "{cause:#}; run this where that may be written, since it must follow the rotation"
            ))
        })
    }

    pub(super) async fn update(&self, sources: &BTreeSet<&Source>, keys: &Keys) -> Result<()> {
        if let Some(dir) = &self.directory {
            dir.update(keys)?;
            // `cluster apply` keeps one in the directory, and `init` beside it.
            for place in [Some(&*dir.0), dir.0.parent()].into_iter().flatten() {
                admin_kubeconfig::reissue(&place.join(ADMIN_FILE), keys)?;
            }
        }
        self.update_stores(sources, keys).await
    }

    async fn update_stores(&self, sources: &BTreeSet<&Source>, keys: &Keys) -> Result<()> {
        let via = self.cloud.with_deadline(Deadline::after(STORE_TIMEOUT));
        for Source(store) in sources {
            let files = SECRET_FILES
                .iter()
                .filter_map(|name| Some((name, keys.0.get(*name)?)));
            for (name, text) in files {
                let written = match store {
                    Location::Secret(prefix) => {
                        secret_store::replace(&via, &prefix.child(name), text).await
                    }
                    Location::Object(_) => {
                        Store::new(&via, store)?
                            .put_secret(name, text.clone())
                            .await
                    }
                    _ => Ok(()),
                };
                written.with_context(|| format!("cannot update the keys in {store}"))?;
            }
        }
        Ok(())
    }
}
