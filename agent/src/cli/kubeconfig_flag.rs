//! `--kubeconfig`, for the commands that work on a cluster from anywhere.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::clients::kubeconfig::{Access, Credential};
use crate::clients::kubernetes::Kubernetes;
use crate::config::Problems;
use crate::host::Root;
use crate::model::control_plane;
use crate::setup::keys::ClusterCa;

#[derive(clap::Args)]
pub struct KubeconfigFlag {
    /// The cluster's kubeconfig [default: $KUBECONFIG, or else ~/.kube/config, or else this
    /// control-plane node's own keys]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl From<Option<PathBuf>> for KubeconfigFlag {
    fn from(kubeconfig: Option<PathBuf>) -> Self {
        Self { kubeconfig }
    }
}

impl KubeconfigFlag {
    /// Sends nothing yet.
    pub fn connect(&self) -> Result<Kubernetes, Problems> {
        (self.client())
            .map_err(|cause| Problems::one(format!("cannot use the kubeconfig: {cause:#}")))
    }

    pub fn is_named(&self) -> bool {
        self.kubeconfig.is_some() || std::env::var_os("KUBECONFIG").is_some_and(|it| !it.is_empty())
    }

    fn client(&self) -> Result<Kubernetes> {
        if !self.is_named()
            && !self.path()?.exists()
            && let Ok(ca) = ClusterCa::of_node(&Root::live())
        {
            return ca.connect_for_long(&control_plane::local_url());
        }
        Kubernetes::new(&self.access()?)
    }

    pub fn access(&self) -> Result<Access> {
        let path = std::path::absolute(self.path()?)?;
        let path = path.to_str().context("its path is not UTF-8")?;
        let access = Access::read(&Root::live(), path)?;
        let has_none =
            matches!(&access.credential, Credential::Certificate { key, .. } if key.is_empty());
        ensure!(
            !has_none,
            "{path} has neither a client certificate nor a token, and nodeboot runs no credential \
             plugin; `nodeboot kubeconfig` makes one that works"
        );
        Ok(access)
    }

    fn path(&self) -> Result<PathBuf> {
        if let Some(path) = &self.kubeconfig {
            return Ok(path.clone());
        }
        let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
        let mut listed = std::env::split_paths(&listed).filter(|it| !it.as_os_str().is_empty());
        match (listed.next(), listed.next()) {
            (Some(path), None) => Ok(path),
            // kubectl would merge them, and the first alone may name another cluster.
            (Some(_), Some(_)) => {
                anyhow::bail!("$KUBECONFIG lists several files; name one with --kubeconfig")
            }
            (None, _) => Ok(std::env::home_dir()
                .context("name one with --kubeconfig")?
                .join(".kube/config")),
        }
    }
}
