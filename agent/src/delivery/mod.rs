//! How nodeboot and a config get onto a machine: user data, the boot units, and baked images.

pub mod adopt;
pub mod bake;
mod bake_images;
mod cluster_readiness;
pub mod first_node;
pub mod first_run;
mod image_secrets;
pub mod install;
pub mod join;
pub mod kubeadm_config;
pub mod kubeadm_join;
mod new_member;
pub mod parts;
mod preflight;
pub mod secrets;
pub mod up;
pub mod user_data;
