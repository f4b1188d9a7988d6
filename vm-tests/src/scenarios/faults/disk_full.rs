//! The filesystem really fills up in the middle of a run, at points spread over its steps.

use anyhow::{Context, Result, ensure};

use super::setting;
use super::site::{FOLDERS, OPERATIONS, Operation, Site};
use crate::lab::Lab;
use crate::process::Outcome;

const USE_UP: [(&str, &str); 2] = [
    ("blocks", "cat /dev/zero >/mnt/small/filler || true"),
    (
        "inodes",
        "n=0; while true >/mnt/small/filler$((n += 1)); do :; done",
    ),
];
const ADVICE: &str = "free some blocks or inodes on the filesystem at /";
/// A run that is nearly over may need no more room. Such a point does not count.
const POINTS: usize = 20;

pub fn run(lab: &Lab) -> Result<()> {
    let site = lab.step("an install, an upgrade and a rollback are traced, on one small filesystem", || {
        let guest = lab.boot("host")?;
        guest.run(&format!(
            "mkdir /mnt/small; mount -t tmpfs -o size=2m,nr_inodes=256 small /mnt/small
             for folder in {FOLDERS}; do
                 mkdir -p $folder; cp -a --parents $folder /mnt/small; mount --bind /mnt/small$folder $folder
             done"
        ))?;
        Site::new(lab, guest)
    })?;
    let rounds = setting("ROUNDS")?.unwrap_or(12_usize);
    let mut points = 0;
    for round in 0..rounds {
        for (index, operation) in OPERATIONS.into_iter().enumerate() {
            let steps = &site.reference(operation).steps;
            let step = &steps[steps.len() * round / rounds];
            let (what, use_up) = USE_UP[(round + index) % 2];
            lab.step(
                &format!("{operation:?}: {what} run out after `{step}`"),
                || {
                    points += usize::from(run_out(&site, operation, step, use_up)?);
                    Ok(())
                },
            )?;
        }
        site.reset()?;
    }
    println!("           the run failed for want of room at {points} points");
    ensure!(points >= POINTS, "that is fewer than {POINTS}");
    Ok(())
}

/// Returns whether the run failed.
fn run_out(site: &Site, operation: Operation, step: &str, use_up: &str) -> Result<bool> {
    let failed = has_failed(&site.attempt_traced(operation, step, use_up)?)?;
    site.expect_nothing_torn(operation)?;
    // As the daemon would, with whatever the failed run gave back used up too.
    site.guest.run(&use_up.replace("filler", "filler-more"))?;
    has_failed(&site.repeat(operation)?).context("in a second run without room")?;
    site.expect_nothing_torn(operation)?;

    site.guest.run("rm -f /mnt/small/filler*")?;
    site.expect_to_finish(operation).map(|()| failed)
}

fn has_failed(outcome: &Outcome) -> Result<bool> {
    let Outcome { code, stderr, .. } = outcome;
    ensure!(
        outcome.succeeded() || *code == Some(1) && stderr.contains(ADVICE),
        "it should say which filesystem is full, but exited with {code:?}:\n{stderr}"
    );
    Ok(!outcome.succeeded())
}
