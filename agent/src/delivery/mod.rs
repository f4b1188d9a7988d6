//! How nodeboot and a config get onto a machine: user data, the boot units, and baked images.

pub mod bake;
pub mod install;
pub mod parts;
mod secrets;
pub mod user_data;
