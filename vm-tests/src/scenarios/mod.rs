//! The stories that the lab can tell. To add one, write a file and give it a line here.

mod cgroup2;
mod guests;
mod vms;

use anyhow::{Context, Result};

use crate::lab::Lab;

pub type Story = fn(&Lab) -> Result<()>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suite {
    /// Run by a plain `cargo lab test`, and so by CI.
    Core,
    /// Run by name, or with `--all`.
    Extended,
}

pub struct Scenario {
    pub name: &'static str,
    pub suite: Suite,
    pub shows: &'static str,
    story: Story,
}

const fn core(name: &'static str, story: Story, shows: &'static str) -> Scenario {
    Scenario {
        name,
        suite: Suite::Core,
        shows,
        story,
    }
}

const fn extended(name: &'static str, story: Story, shows: &'static str) -> Scenario {
    Scenario {
        name,
        suite: Suite::Extended,
        shows,
        story,
    }
}

#[rustfmt::skip]
pub const SCENARIOS: &[Scenario] = &[
    core("guests", guests::run, "The lab itself: guests are confined, and its faults are real"),
    extended("vms", vms::run, "The lab itself: a VM takes user data and a volume, and loses unsynced writes"),
    extended("cgroup2", cgroup2::run, "The lab itself, run through sudo on a host with cgroup v2 only"),
];

pub fn find(name: &str) -> Result<&'static Scenario> {
    SCENARIOS
        .iter()
        .find(|scenario| scenario.name == name)
        .context("no such scenario: see `cargo lab list`")
}

pub fn story(name: &str) -> Result<Story> {
    Ok(find(name)?.story)
}
