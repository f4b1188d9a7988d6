//! The lab's dealings with the machine that it runs on.

pub mod binary;
pub mod cgroups;
pub mod requirements;
pub mod run_dir;
pub mod sandbox;
