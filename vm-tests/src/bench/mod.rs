//! `cargo lab bench`.

mod idle;
mod install;

use anyhow::Result;

use crate::lab::Lab;

pub fn run(lab: &Lab) -> Result<()> {
    install::run(lab)?;
    println!();
    idle::run(lab)
}
