//! Thin clients of the services around the node.

pub mod cloud_dns;
pub mod cluster_config;
pub mod cluster_dns;
pub mod cluster_info;
pub mod containerd;
pub mod cri;
pub mod daemon;
pub mod etcd;
mod grpc;
pub mod kubeconfig;
pub mod kubelet_csr;
pub mod kubernetes;
pub mod registry;
pub mod rfc2136;
pub mod route53;
