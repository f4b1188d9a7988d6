//! Front ends: each lets nodeboot stand in for another tool, by translating that tool's input into
//! a `NodeConfig` and a profile.

pub mod kops;
pub mod kubeadm;

use std::any::Any;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;

use crate::cloud::CloudClient;
use crate::config::profile::Profile;
use crate::config::saved::Loaded;
use crate::config::{Document, Problems};
use crate::facts::Facts;
use crate::host::Root;

pub type Detected = Result<Option<Box<dyn FrontEnd>>, Problems>;

const FRONT_ENDS: [fn(&[Document]) -> Detected; 1] = [kops::Kops::detect];

/// One input of another tool. The methods are called in their order here, and a plan ends after
/// [`Self::load`].
pub trait FrontEnd: Any + Send + Sync {
    /// `None` unless the documents are this tool's.
    fn detect(documents: &[Document]) -> Detected
    where
        Self: Sized;

    /// Reads what else the input needs, and translates it. It changes nothing.
    fn load<'a>(
        &'a mut self,
        root: &'a Root,
        facts: Facts,
        via: &'a CloudClient,
    ) -> BoxFuture<'a, Result<Loaded>>;

    /// The resources, by name, that must be applied before [`Self::complete`] can work.
    fn prerequisites(&self) -> &[&'static str];

    /// Adds to the profile what a plan must not ask for, such as certificates. The caller holds
    /// the run's lock.
    fn complete<'a>(
        &'a self,
        profile: &'a mut Profile,
        root: &'a Root,
        facts: &'a Facts,
        via: &'a CloudClient,
    ) -> BoxFuture<'a, Result<()>>;

    /// Called after a run that did not fail, for example to report that the node is ready.
    fn finish<'a>(&'a self, root: &'a Root, via: &'a CloudClient) -> BoxFuture<'a, Result<()>>;
}

/// `None` for nodeboot's own config.
pub fn detect(documents: &[Document]) -> Detected {
    let mut found = FRONT_ENDS.iter().map(|detect| detect(documents));
    found.find_map(Result::transpose).transpose()
}

/// The translation, which keeps its front end for the run.
pub async fn load(
    mut front_end: Box<dyn FrontEnd>,
    root: &Root,
    facts: Facts,
    via: &CloudClient,
) -> Result<Loaded> {
    let mut loaded = front_end.load(root, facts, via).await?;
    loaded.front_end = Some(Arc::new(front_end));
    Ok(loaded)
}

/// The front end that made `loaded`, if one did.
pub fn front_end(loaded: &Loaded) -> Option<&dyn FrontEnd> {
    let kept = loaded.front_end.as_deref()?;
    Some(&**kept.downcast_ref::<Box<dyn FrontEnd>>()?)
}
