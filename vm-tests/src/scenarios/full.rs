//! Blocks or inodes run out during a write.

use anyhow::Result;
use serde_json::json;

use crate::files;
use crate::lab::Lab;

const SMALL: &str = "/mnt/small";
const USE_UP_BLOCKS: &str = "cat /dev/zero >filler || true";
const USE_UP_INODES: &str = "n=0; while touch filler$((n += 1)); do :; done";

pub fn run(lab: &Lab) -> Result<()> {
    let guest = lab.boot("host")?;
    let config = |version: &str| {
        let url = lab.mirror.publish("/tool", version)?;
        let sha256 = files::sha256(lab.mirror.published("/tool"))?;
        anyhow::Ok(json!({
            "files": [{"path": format!("{SMALL}/file"), "content": version}],
            "assets": [{"name": "tool", "urls": [url], "sha256": sha256, "install": {"path": format!("{SMALL}/tool")}}],
        }))
    };
    let expect_version =
        |version: &str| guest.expect(&format!("cd {SMALL}; cat file tool"), &version.repeat(2));
    for folder in [SMALL, "/var/lib/nodeboot"] {
        guest.run(&format!(
            "mkdir -p {folder}; mount -t tmpfs -o size=1m,nr_inodes=64,mode=700 small {folder}"
        ))?;
    }
    let mut version = String::from("v");
    guest.apply(&config(&version)?)?;

    for (what, folder, use_up) in [
        ("the files' blocks", SMALL, USE_UP_BLOCKS),
        ("the files' inodes", SMALL, USE_UP_INODES),
        ("the state's blocks", "/var/lib/nodeboot", USE_UP_BLOCKS),
        ("the state's inodes", "/var/lib/nodeboot", USE_UP_INODES),
    ] {
        let step =
            format!("{what} run out: the old files stay, and the run converges once there is room");
        lab.step(&step, || {
            guest.run(&format!("cd {folder}; {use_up}"))?;
            let next = config(&format!("{version}+"))?;
            guest
                .try_apply(&next)?
                .expect_error(&[&format!("filesystem at {folder} ")])?;
            expect_version(&version)?;

            guest.run(&format!("rm {folder}/filler*"))?;
            guest.apply(&next)?;
            version.push('+');
            expect_version(&version)?;
            guest.expect(&format!("ls --almost-all {SMALL}"), "file\ntool")
        })?;
    }
    Ok(())
}
