//! nodeboot turns a plain Linux instance into a Kubernetes node, and keeps it one.
//!
//! Its interface is the command line. `docs/contributing/architecture.md` says how the modules fit together.

mod assets;
mod cli;
mod clients;
mod cloud;
mod cluster;
mod compat;
mod config;
mod daemon;
mod delivery;
mod engine;
mod facts;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(all(test, not(fuzzing)))]
mod fuzzing;
mod host;
mod inspect;
mod inventory;
mod logging;
mod model;
mod net;
mod node;
mod pki;
mod rotation;
mod sensitive;
mod setup;
mod source;
mod stored;
#[cfg(test)]
mod tests;
mod types;

pub use cli::main;
