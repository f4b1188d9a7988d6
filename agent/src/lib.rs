//! nodeboot turns a plain Linux instance into a Kubernetes node, and keeps it one.
//!
//! Its interface is the command line. `docs/architecture.md` says how the modules fit together.

pub mod agent;
pub mod assets;
mod cli;
pub mod clients;
pub mod cloud;
pub mod config;
pub mod daemon;
mod delivery;
pub mod engine;
pub mod facts;
pub mod host;
pub mod logging;
pub mod model;
pub mod pki;
pub mod setup;
pub mod source;

pub use cli::main;
