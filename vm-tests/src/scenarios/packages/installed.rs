//! nodeboot as its users get it, far from a checkout, makes a cluster.

use anyhow::{Result, ensure};

use super::{built, dist};
use crate::cluster::quick_start::{self, expect_reach, serve};
use crate::guest::Guest;
use crate::lab::Lab;

pub fn run(lab: &Lab) -> Result<()> {
    let dist = dist()?;
    ensure!(
        dist.join("cargo").exists(),
        "run `packaging/check-install dist/cargo` first"
    );
    lab.step("from the .deb, `up` makes a cluster", || {
        let guest = without_nodeboot(lab, "deb")?;
        guest.upload(&built(&dist, "_amd64.deb")?, "/root/nodeboot.deb")?;
        guest.run("dpkg -i /root/nodeboot.deb")?;
        comes_up(lab, &guest, "/usr/bin")
    })?;
    for source in ["crate", "git"] {
        lab.step(&format!("and so it does from cargo's {source}"), || {
            let guest = without_nodeboot(lab, source)?;
            let binary = dist.join(format!("cargo/from-{source}"));
            guest.upload(&binary, "/root/.cargo/bin/nodeboot")?;
            comes_up(lab, &guest, "/root/.cargo/bin")
        })?;
    }
    Ok(())
}

fn without_nodeboot(lab: &Lab, name: &str) -> Result<Guest> {
    let guest = lab.boot(name)?;
    guest.run("rm /usr/local/bin/nodeboot").map(|_| guest)
}

/// `dir` holds the binary.
fn comes_up(lab: &Lab, guest: &Guest, dir: &str) -> Result<()> {
    let up = quick_start::up_command(lab, guest, &quick_start::sections(lab)?)?;
    guest.type_in(&format!("{dir}/{up}"))?;
    let kubectl = quick_start::kubectl(lab, guest)?;
    serve(&kubectl, guest)?;
    expect_reach(&kubectl, guest, guest)?;
    guest.blank_disk()
}
