//! The copies of the keys that the control-plane nodes cannot keep up to date themselves.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cloud::CloudClient;
use crate::config::Problems;
use crate::config::control_plane::{ENCRYPTION_KEYS, SECRET_FILES};
use crate::net::Deadline;
use crate::node::admin_kubeconfig;
use crate::pki::key_files::Keys;
use crate::pki::rotation::Rotation;
use crate::setup::access::ADMIN_FILE;
use crate::setup::keys::Directory;
use crate::source::secret_store;
use crate::source::store::Store;
use crate::types::{Location, Source};

const STORE_TIMEOUT: Duration = Duration::from_secs(30);
/// An advanced parameter holds 8 KB, and each phase adds some bytes.
const SSM_LIMIT: usize = 8100;

pub struct Copies {
    /// The operator's own.
    pub directory: Option<Directory>,
    /// For the stores that the nodes read their keys from. A node that replaces another needs those.
    pub cloud: CloudClient,
}

impl Copies {
    /// Gives every copy the cluster's `present` keys, and refuses unless it can follow the `rotation`.
    pub(super) async fn check(
        &self,
        sources: &BTreeSet<&Source>,
        present: &Keys,
        rotation: &Rotation,
    ) -> Result<()> {
        if let Some(dir) = &self.directory {
            let (kept, known) = (dir.keys()?.encryption()?.ids(), present.encryption()?.ids());
            ensure!(
                kept.held.is_subset(&known.held),
                Problems::one(format!(
                    "{} has an encryption key that the cluster lacks, and that a snapshot may need; \
                 copy its {ENCRYPTION_KEYS} to every control-plane node, and run `nodeboot apply` there",
                    dir.0.display()
                ))
            );
        }
        let last = rotation
            .unfinished
            .as_ref()
            .map_or(&rotation.keys, |it| it.target());
        let is_in_ssm = sources.iter().any(|it| matches!(it.0, Location::Secret(_)));
        ensure!(
            !is_in_ssm || last.0.values().all(|text| text.len() <= SSM_LIMIT),
            Problems::one(format!(
                "{ENCRYPTION_KEYS} would outgrow an SSM parameter; move `controlPlane.secrets` to a bucket"
            ))
        );
        self.update(sources, present).await.map_err(|cause| {
            let fix = "run this where that may be written, since it must follow the rotation";
            Problems::one(format!("{cause:#}; {fix}")).into()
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
