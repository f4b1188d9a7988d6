//! Stand-ins for the rest of a kOps cluster, and `cargo lab kops`. See `docs/nodes/kops.md`.

pub mod ca;
mod case;
pub mod controller;
mod differences;
pub mod instance;
mod observed;
pub mod syntax;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sched::{CloneFlags, unshare};
use ring::digest::{SHA256, digest};

use crate::files;
use crate::network::ip;
use crate::wait::in_parallel;
use case::Case;
use differences::{ALLOWED, Comparison};

/// As a boot config names its node config.
pub fn config_hash(text: &str) -> String {
    BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes()))
}

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}

/// Prints each fact that differs, and says whether none does.
pub fn compare_all(dir: &Path, binary: &Path) -> Result<bool> {
    let listed =
        std::fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))?;
    let mut cases: Vec<_> = listed.flatten().map(|entry| entry.path()).collect();
    cases.retain(|case| case.is_dir());
    cases.sort();
    ensure!(!cases.is_empty(), "{} has no case", dir.display());
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    let scratch = nix::unistd::mkdtemp(&std::env::temp_dir().join("nodeboot-kops-XXXXXX"))?;

    let (mut compared, mut differing, mut matching) = (0, 0, 0);
    let mut allowed_counts = [0; ALLOWED.len()];
    for batch in cases.chunks(std::thread::available_parallelism()?.get()) {
        let outcomes = in_parallel(batch, |case| {
            let name = case.file_name().unwrap_or_default();
            Ok((name, compare(case, &scratch.join(name), binary)))
        })?;
        for (name, outcome) in outcomes {
            let comparison = outcome.unwrap_or_else(|error| Comparison {
                differences: vec![format!("it did not run: {error:#}")],
                ..Comparison::default()
            });
            for difference in &comparison.differences {
                println!("{}: {difference}", name.display());
            }
            compared += comparison.compared;
            differing += comparison.differences.len();
            matching += usize::from(comparison.differences.is_empty());
            (allowed_counts.iter_mut().zip(comparison.allowed_counts))
                .for_each(|(sum, count)| *sum += count);
        }
    }
    files::remove_dir(scratch)?;
    for (allowed, count) in ALLOWED.iter().zip(allowed_counts) {
        println!("allowed, {count} facts: {}", allowed.reason);
    }
    println!(
        "{matching} of {} cases match; {differing} of {compared} facts differ",
        cases.len()
    );
    Ok(differing == 0)
}

/// Runs in a thread of its own.
fn compare(dir: &Path, scratch: &Path, binary: &Path) -> Result<Comparison> {
    // A network in which every address that a case names is this machine, and no other is reached.
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
    ip("link set lo up")?;
    ip("route add local 0.0.0.0/0 dev lo")?;
    // A kernel may lack IPv6, and few cases need it.
    drop(ip("-6 route add local ::/0 dev lo"));

    let case = Case::stage(dir, scratch)?;
    let report = case.run(binary)?;
    let observed = observed::facts(&case, &report)?;
    let mut comparison = Comparison::of(&case.expected, &observed);
    comparison.differences.extend(case.run_again(binary)?);
    Ok(comparison)
}
