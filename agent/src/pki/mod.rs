//! Certificate authorities, leaf certificates and keys. Nothing here does I/O or reads the clock.

mod authority;
mod csr;
pub mod encryption;
mod issuer_name;
mod key;
pub mod key_files;
pub mod key_history;
pub mod key_set;
pub mod kubeconfig;
mod leaf;
pub mod pem;
pub mod pin;
pub mod rotation;
mod rsa;
mod subject;
#[cfg(test)]
mod tests;
pub mod token;
pub mod trust;
mod validity;

pub use self::pem::certificates;
pub use authority::{Authority, is_issued_by, is_usable};
pub use csr::Csr;
pub use key::{PrivateKey, ServiceAccountKey, check_pair, random};
pub use leaf::{Defect, Issued, LeafSpec, MASTERS, Usage};
pub use rsa::RsaKey;
pub use subject::Subject;
pub use validity::Validity;
