//! Tests of the binary from outside. They need neither root nor any installed program, work under
//! `--root`, and talk only to servers of their own on loopback.
//!
//! The exceptions have a real program check the result. They are ignored unless asked for, as CI does:
//! `cargo test --test blackbox -- --ignored`.

mod archives;
mod bake;
mod clouds;
mod cluster_file;
mod config_forms;
mod config_locations;
mod control_plane;
mod coordinator;
mod destructive_steps;
mod disruptions;
mod downloads;
mod examples;
mod file_modes;
mod generations;
mod hosts;
mod hosts_file;
mod inspect;
mod install;
mod install_script;
mod invalid_configs;
mod kops;
mod kubeadm;
mod large_configs;
mod lock;
mod manual;
mod node_features;
mod ownership;
mod pack;
mod package_pins;
mod pem_files;
mod plan_and_apply;
mod properties;
mod pruning;
mod publish;
mod reset;
mod rotation;
mod safe_defaults;
mod schema_and_validate;
mod secrets;
mod ssh_keys;
mod stored_files;
mod stored_state;
mod support;
mod sysctls;
mod unit_links;
mod user_data;
mod users;
mod verification;
mod version_rules;
mod worker;
