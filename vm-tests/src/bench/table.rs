//! Samples, and the Markdown that they are printed as.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use crate::files;
use crate::process::{Run, isolated};

pub const MIB: f64 = (1 << 20) as f64;

/// Seconds, in rising order.
#[derive(Default)]
pub struct Times(Vec<f64>);

impl Times {
    pub fn add(&mut self, seconds: f64) {
        self.0.push(seconds);
        self.0.sort_by(f64::total_cmp);
    }

    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    pub fn slowest(&self) -> f64 {
        self.0[self.0.len() - 1]
    }
}

/// Three cells: the median, the fastest and the slowest.
impl std::fmt::Display for Times {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (median, fastest, slowest) = (self.median(), self.0[0], self.slowest());
        write!(out, "{median:.3} s | {fastest:.3} s | {slowest:.3} s")
    }
}

pub fn seconds<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

/// So that a run does not pay for the writes of the one before.
pub fn settle_disk(dir: &Path) -> Result<()> {
    let mut sync = isolated("sync");
    sync.arg("--file-system").arg(dir).run().map(drop)
}

/// Starts a table whose first column is followed by those of [`Times`], and then by `more`.
pub fn head(first: &str, more: &[&str]) {
    let columns = [&[first, "Median", "Fastest", "Slowest"], more].concat();
    println!("\n| {} |", columns.join(" | "));
    println!("|{}", " --- |".repeat(columns.len()));
}

/// Whole times. `in_place` is what Kubernetes takes, whoever installed it.
pub fn compare(title: &str, own: &Times, (name, peer): (&str, &Times), in_place: &Times) {
    head(title, &["Times nodeboot's", "Times in place"]);
    for (name, times) in [
        ("nodeboot", own),
        (name, peer),
        ("everything in place", in_place),
    ] {
        let [of_own, of_in_place] = [own, in_place].map(|it| times.median() / it.median());
        println!("| {name} | {times} | {of_own:.2} | {of_in_place:.2} |");
    }
}

pub fn hardware() -> Result<String> {
    let cpuinfo = files::read("/proc/cpuinfo")?;
    let model = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name\t: "))
        .unwrap_or("an unknown processor");
    let sha = if cpuinfo.contains(" sha_ni") {
        "with"
    } else {
        "without"
    };
    Ok(format!(
        "{} cores of {model}, {sha} SHA extensions",
        std::thread::available_parallelism()?
    ))
}
