//! What ten times as much of one thing costs, under `--root`.

use std::io::{Read, Write};
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::install::{Installer, Samples};
use super::table;
use crate::agent::config_file;
use crate::files;
use crate::lab::Lab;
use crate::process::{Run, isolated};

const ROUNDS: usize = 5;

type Sections = fn(&Lab, usize) -> Result<Value>;

/// The smaller amounts are large enough that the start of the process does not flatter the ratio.
const WORKS: [(&str, usize, Sections); 4] = [
    ("files", 2000, plain_files),
    ("units", 500, units),
    ("archive entries", 5000, archive),
    ("MiB of asset", 64, asset),
];

pub fn run(lab: &Lab) -> Result<()> {
    let dir = lab.scratch("bench")?;
    let time = lab.payload.debian_tools(&["time"])?;
    table::head("Cold install of", &["Ratio", "Peak memory", "No-op"]);
    for (what, amount, sections) in WORKS {
        let mut sizes = Vec::new();
        for amount in [amount, 10 * amount] {
            let config = dir.join(format!("{amount}.yaml"));
            files::write(&config, config_file(&sections(lab, amount)?)?)?;
            let installer = Installer::nodeboot(lab, &config, dir.join("root"));
            sizes.push((amount, installer, Samples::default(), Samples::default()));
        }
        for round in 0..=ROUNDS {
            for (_, installer, cold, no_op) in &mut sizes {
                installer.clear()?;
                if round == 0 {
                    installer.probe(&time, cold)?;
                } else {
                    installer.time(cold)?;
                    installer.time(no_op)?;
                }
            }
        }
        for (amount, _, cold, no_op) in &sizes {
            let ratio = cold.times.median() / sizes[0].2.times.median();
            println!(
                "| {amount} {what} | {} | {ratio:.1} | {:.1} MiB | {:.3} s |",
                cold.times,
                cold.peak_mib,
                no_op.times.median()
            );
        }
    }
    Ok(())
}

fn plain_files(_: &Lab, count: usize) -> Result<Value> {
    let file =
        |n| json!({"path": format!("/etc/many/{}/{n}", n / 100), "content": format!("{n}\n")});
    Ok(json!({"files": Vec::from_iter((0..count).map(file))}))
}

fn units(_: &Lab, count: usize) -> Result<Value> {
    let content = "[Service]\nExecStart=/bin/true\n[Install]\nWantedBy=multi-user.target\n";
    let unit =
        |n| json!({"name": format!("many-{n}.service"), "content": content, "enabled": true});
    Ok(json!({"units": Vec::from_iter((0..count).map(unit))}))
}

fn archive(lab: &Lab, count: usize) -> Result<Value> {
    let tree = lab.scratch(&format!("entries-{count}"))?;
    for n in 0..count {
        files::write(tree.join(format!("{}/{n}", n / 100)), format!("{n}\n"))?;
    }
    let mut tar = isolated("tar");
    tar.args(["-czf-", "-C"]).arg(&tree).arg(".");
    served(lab, json!({"extract": {"to": "/opt/many"}}), |path| {
        tar.stdout(files::create(path)?).run().map(drop)
    })
}

fn asset(lab: &Lab, mebibytes: usize) -> Result<Value> {
    let mut block = vec![0; 1 << 20];
    files::open("/dev/urandom")?.read_exact(&mut block)?;
    served(lab, json!({"install": {"path": "/opt/large"}}), |path| {
        let mut file = files::create(path)?;
        Ok((0..mebibytes).try_for_each(|_| file.write_all(&block))?)
    })
}

/// A config whose one asset is what `write` puts on the mirror.
fn served(lab: &Lab, mut asset: Value, write: impl FnOnce(&Path) -> Result<()>) -> Result<Value> {
    let path = format!("/{:08x}", fastrand::u32(..));
    let file = lab.mirror.published(&path);
    write(&file)?;
    asset["name"] = "many".into();
    asset["urls"] = json!([lab.mirror.url(&path)]);
    asset["sha256"] = files::sha256(&file)?.into();
    asset["size"] = file.metadata()?.len().into();
    Ok(json!({"assets": [asset]}))
}
