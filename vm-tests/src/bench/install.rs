//! A worker's assets, installed by nodeboot and by a shell script in turn.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::json;

use crate::agent::{self, LockedAsset};
use crate::files;
use crate::lab::Lab;
use crate::payload::{Containerd, Tools};
use crate::process::{Run, isolated};

const ROUNDS: usize = 7;
/// Memory and reads are measured in runs of their own, so that the probes add nothing to the times.
const PROBED_ROUNDS: usize = 3;
const MIB: f64 = (1 << 20) as f64;

/// A command that installs the assets under `root`.
struct Installer {
    name: &'static str,
    words: Vec<OsString>,
    root: PathBuf,
}

#[derive(Default)]
struct Samples {
    seconds: Vec<f64>,
    /// Of the largest process.
    peak_kib: u64,
    bytes_read: u64,
}

pub fn run(lab: &Lab) -> Result<()> {
    let dir = lab.scratch("bench")?;
    let installers = installers(lab, &dir)?;
    let time = lab.payload.debian_tools(&["time"])?;

    // By work (cold, no-op), then by installer. They take turns, so that both meet the same noise.
    let mut results: [[Samples; 2]; 2] = Default::default();
    for round in 0..PROBED_ROUNDS + ROUNDS {
        for (index, installer) in installers.iter().enumerate() {
            files::remove_dir(&installer.root)?;
            files::make_dir(&installer.root)?;
            for work in &mut results {
                isolated("sync").arg("--file-system").arg(&dir).run()?;
                if round < PROBED_ROUNDS {
                    installer.probe(&time, &mut work[index])?;
                } else {
                    installer.time(&mut work[index])?;
                }
            }
        }
    }
    for installed in ["usr/local", "opt/cni/bin"] {
        let trees = installers
            .iter()
            .map(|installer| installer.root.join(installed));
        isolated("diff")
            .arg("--recursive")
            .args(trees)
            .run()
            .context("the two did not install the same")?;
    }

    let [own_reads, script_reads] = results[1]
        .each_ref()
        .map(|no_op| no_op.bytes_read as f64 / MIB);
    println!("{ROUNDS} rounds, on {}\n", hardware()?);
    println!("| Work | By | Median | Fastest | Slowest | Ratio | Peak memory |");
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    for (work, mut samples) in ["Cold install", "No-op"].into_iter().zip(results) {
        samples
            .iter_mut()
            .for_each(|samples| samples.seconds.sort_by(f64::total_cmp));
        let own_median = samples[0].seconds[ROUNDS / 2];
        for (
            installer,
            Samples {
                seconds, peak_kib, ..
            },
        ) in installers.iter().zip(&samples)
        {
            let [median, fastest, slowest] = [ROUNDS / 2, 0, ROUNDS - 1].map(|rank| seconds[rank]);
            println!(
                "| {work} | {} | {median:.3} s | {fastest:.3} s | {slowest:.3} s | {:.1} | {:.1} MiB |",
                installer.name,
                median / own_median,
                *peak_kib as f64 / 1024.0,
            );
        }
    }
    println!(
        "\nIn a no-op, nodeboot reads {own_reads:.2} MiB and the script {script_reads:.2} MiB."
    );
    Ok(())
}

fn installers(lab: &Lab, dir: &Path) -> Result<[Installer; 2]> {
    let versions = json!({"versions": lab.payload.versions(Containerd::V2)?});
    let overlay = agent::lock_file(lab.nodeboot(), &versions)?;
    let assets = LockedAsset::parse_all(&overlay)?;
    let mut list = String::new();
    for LockedAsset {
        name,
        url,
        sha256,
        size,
    } in &assets
    {
        println!("{:>6.1} MiB  {url}", *size as f64 / MIB);
        list += &format!("{name} {url} {sha256}\n");
    }
    let (config, script) = (dir.join("assets.yaml"), dir.join("install.sh"));
    let (own_root, script_root) = (dir.join("nodeboot"), dir.join("script"));
    files::write(&config, overlay)?;
    files::write(&script, include_str!("../../guest-files/install.sh"))?;
    files::write(script_root.with_extension("assets"), list)?;

    let mut nodeboot = lab.nodeboot();
    nodeboot
        .args(["apply", "--cloud", "none", "--config"])
        .arg(config)
        .arg("--root")
        .arg(&own_root);
    let words = [nodeboot.get_program()]
        .into_iter()
        .chain(nodeboot.get_args())
        .map(OsString::from)
        .collect();
    Ok([
        Installer {
            name: "nodeboot",
            words,
            root: own_root,
        },
        Installer {
            name: "script",
            words: vec!["sh".into(), script.into(), script_root.clone().into()],
            root: script_root,
        },
    ])
}

impl Installer {
    fn time(&self, samples: &mut Samples) -> Result<()> {
        let start = Instant::now();
        isolated(&self.words[0]).args(&self.words[1..]).run()?;
        samples.seconds.push(start.elapsed().as_secs_f64());
        Ok(())
    }

    /// GNU time, since a child's peak memory counts that of the process which started it. A shell's
    /// I/O counters include those of the children that it has waited for.
    fn probe(&self, time: &Tools, samples: &mut Samples) -> Result<()> {
        let script = r#""$@" >&2 && sed -n 's/^rchar: //p' /proc/$$/io"#;
        let mut command = time.command("usr/bin/time");
        command
            .args([
                "--format=%M",
                "--output=/dev/stdout",
                "sh",
                "-c",
                script,
                "sh",
            ])
            .args(&self.words);
        let output = command.run()?;
        let (bytes_read, peak_kib) = output
            .split_once('\n')
            .context("the probe printed too little")?;
        samples.bytes_read = samples.bytes_read.max(bytes_read.parse()?);
        samples.peak_kib = samples.peak_kib.max(peak_kib.parse()?);
        Ok(())
    }
}

fn hardware() -> Result<String> {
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
