//! What clouds tell an instance about itself, and the credentials that they give it.

pub mod aws;
pub mod azure;
mod digitalocean;
mod dmi;
mod expiring;
pub mod fleet;
pub mod gce;
mod hetzner;
mod instance;
mod metadata;
#[cfg(test)]
pub(crate) mod mock;
pub mod openstack;
mod session;

use std::fmt;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

pub use dmi::Dmi;
pub use instance::{Instance, PodCapacity};
pub(crate) use metadata::{from_base64, json};
pub use session::Session;

use crate::source::Deadline;
use crate::source::retry::{Fault, retry};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[value(rename_all = "lower")]
pub enum Cloud {
    Aws,
    Gce,
    Azure,
    OpenStack,
    DigitalOcean,
    Hetzner,
}

type Attempt<'a, T> = BoxFuture<'a, Result<T, Fault>>;

/// One cloud's metadata service. Callers retry.
trait Provider: Sync {
    fn is_named_by(&self, dmi: &Dmi) -> bool;

    fn instance<'a>(&self, session: &'a Session) -> Attempt<'a, Instance>;

    /// As the operator gave it, or `None` if they gave none.
    fn user_data<'a>(&self, session: &'a Session) -> Attempt<'a, Option<Vec<u8>>>;
}

impl Cloud {
    fn provider(self) -> &'static dyn Provider {
        match self {
            Self::Aws => &aws::Ec2Metadata,
            Self::Gce => &gce::GceMetadata,
            Self::Azure => &azure::Azure,
            Self::OpenStack => &openstack::OpenStack,
            Self::DigitalOcean => &digitalocean::DigitalOcean,
            Self::Hetzner => &hetzner::Hetzner,
        }
    }

    /// The cloud that the firmware names. Nothing is probed.
    pub fn named_by(dmi: &Dmi) -> Option<Self> {
        let mut all = <Self as clap::ValueEnum>::value_variants().iter().copied();
        all.find(|cloud| cloud.provider().is_named_by(dmi))
    }

    pub async fn instance(self, session: &Session, deadline: Deadline) -> Result<Instance> {
        let what = format!("asking the {self} metadata service");
        let asked = retry(&what, deadline, || self.provider().instance(session)).await;
        asked.with_context(|| format!("failed {what}; off that cloud, pass `--cloud none`"))
    }

    pub(crate) async fn user_data(self, session: &Session) -> Result<Option<Vec<u8>>, Fault> {
        let data = self.provider().user_data(session).await?;
        Ok(data.filter(|data| !data.is_empty()))
    }
}

impl fmt::Display for Cloud {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}
