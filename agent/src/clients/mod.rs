//! Thin clients of the services around the node.

pub mod cluster_info;
pub mod route53;
