//! What an operator prepares away from the nodes: a cluster's keys, its first configs, lock files
//! and signatures, and the config that is published to them.

pub mod access;
pub mod configs;
pub mod gitignore;
pub mod init;
pub mod keys;
pub mod lock_file;
pub mod new_cluster;
pub mod pack;
pub mod publish;
pub mod signing;
