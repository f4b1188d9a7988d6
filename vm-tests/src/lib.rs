//! Runs nodeboot in guests with real systemd, containerd and Kubernetes. See `docs/lab.md`.

pub mod agent;
mod bench;
pub mod cache;
pub mod cli;
pub mod cluster;
mod delivery;
mod demo;
pub mod emulators;
pub mod files;
pub mod guest;
mod host;
mod kops;
pub mod kubeadm;
pub mod kubectl;
pub mod lab;
pub mod mirror;
pub mod network;
pub mod payload;
pub mod process;
mod scenarios;
mod tracer;
pub mod wait;

#[expect(
    deprecated,
    reason = "ring is the one provider that the lab is built with"
)]
fn tls_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
