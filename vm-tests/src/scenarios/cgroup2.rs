//! Most users' hosts have cgroup v2 only, and no root shell. A VM stands in for one.

use std::path::Path;

use anyhow::Result;

use crate::guest::vm::{VmOptions, Volume};
use crate::lab::Lab;
use crate::process::{OWN_PROGRAM, Run, isolated};

const LAB_AS_USER: &str =
    "runuser -u user -- env NODEBOOT_BINARY=/usr/local/bin/nodeboot nodeboot-lab";

pub fn run(lab: &Lab) -> Result<()> {
    let host = lab.step(
        "a VM gets the lab, its cache, and a user who may sudo",
        || {
            let host = lab.vm(
                "host",
                VmOptions {
                    volumes: vec![home_with_cache(lab)?],
                    ..VmOptions::default()
                },
            )?;
            host.boot()?;
            host.expect("stat -fc %T /sys/fs/cgroup", "cgroup2fs")?;
            host.upload(Path::new(OWN_PROGRAM), "/usr/local/bin/nodeboot-lab")?;
            host.write("/etc/sudoers.d/user", "user ALL=(ALL) NOPASSWD: ALL\n")?;
            host.run("useradd user; mount --mkdir /dev/nvme0n1 /var/cache/nodeboot-lab")?;
            Ok(host)
        },
    )?;

    lab.step("the user passes the scenario `guests` there", || {
        host.expect(
            &format!("{LAB_AS_USER} test guests | tail -1"),
            "1 passed, 0 failed",
        )
    })?;

    lab.step("the user runs the demo there", || {
        // Under emulation it takes longer than one command may.
        host.run(&format!(
            "systemd-run --unit demo --remain-after-exit {LAB_AS_USER} demo"
        ))?;
        host.outcome_of("demo", 1800)?.success("the demo")
    })?;

    lab.step("no control group or disk is left", || {
        host.expect(
            "find /sys/fs/cgroup -name 'nodeboot-lab-*'; ls /var/cache/nodeboot-lab/runs",
            "",
        )
    })
}

/// The VM has no way out, so it is given a copy of the cache.
fn home_with_cache(lab: &Lab) -> Result<Volume> {
    crate::demo::prepare(lab)?;
    let dir = lab.scratch("home")?;
    let copy = r#"mkdir -p tree/cache; for entry in "$0"/{container,runtime,kubernetes,cni,image}-*; do
        cp -al "$entry" tree/cache; done"#;
    isolated("bash")
        .args(["-ec", copy])
        .arg(lab.payload.cache.path(""))
        .current_dir(&dir)
        .run()?;
    let volume = Volume {
        file: dir.join("home.raw"),
        serial: "home".into(),
    };
    crate::guest::vm::make_filesystem(&lab.payload, &dir.join("tree"), &volume.file)?;
    Ok(volume)
}
