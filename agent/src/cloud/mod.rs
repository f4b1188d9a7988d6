//! What clouds tell an instance about itself, and the credentials that they give it.

pub mod aws;
mod expiring;
mod metadata;
#[cfg(test)]
pub(crate) mod mock;
mod session;

use serde::{Deserialize, Serialize};

pub use session::Session;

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
