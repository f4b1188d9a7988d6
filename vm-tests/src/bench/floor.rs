//! The least that a cold install could take, from each of its bare steps run alone.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::time::{ClockId, clock_gettime};
use ring::digest::{SHA256, digest};

use super::table::{self, Times};
use crate::agent::LockedAsset;
use crate::files;

const BUFFER: usize = 256 << 10;
const STEPS: [&str; 4] = ["serve", "hash", "inflate", "write"];

struct Asset {
    url: String,
    packed: Vec<u8>,
    /// `None` for one that is installed as it comes.
    unpacked: Option<Vec<u8>>,
}

pub struct Floor {
    dir: PathBuf,
    assets: Vec<Asset>,
    /// Processor time, by step.
    steps: [Times; 4],
    all_steps: Times,
    slowest_stream: Times,
    flush: Times,
}

impl Floor {
    pub fn new(assets: &[LockedAsset], dir: &Path) -> Result<Self> {
        let load = |LockedAsset { url, size, .. }: &LockedAsset| {
            let mut packed = Vec::new();
            request(url)?.read_to_end(&mut packed)?;
            ensure!(packed.len() as u64 == *size, "{url} has the wrong size");
            let mut unpacked = None;
            if url.ends_with("gz") {
                inflate(&packed).read_to_end(unpacked.insert(Vec::new()))?;
            }
            let url = url.clone();
            Ok(Asset {
                url,
                packed,
                unpacked,
            })
        };
        Ok(Self {
            dir: dir.join("floor"),
            assets: assets.iter().map(load).collect::<Result<_>>()?,
            steps: Default::default(),
            all_steps: Times::default(),
            slowest_stream: Times::default(),
            flush: Times::default(),
        })
    }

    pub fn measure(&mut self) -> Result<()> {
        files::remove_dir(&self.dir)?;
        files::make_dir(&self.dir)?;
        table::settle_disk(&self.dir)?;
        let (mut totals, mut slowest) = ([0.0; 4], 0_f64);
        for (index, asset) in self.assets.iter().enumerate() {
            let mut file = files::create(self.dir.join(index.to_string()))?;
            let installed = asset.unpacked.as_ref().unwrap_or(&asset.packed);
            let steps: [&mut dyn FnMut() -> Result<()>; 4] = [
                &mut || drain(request(&asset.url)?),
                &mut || {
                    std::hint::black_box(digest(&SHA256, &asset.packed));
                    Ok(())
                },
                &mut || match asset.unpacked {
                    Some(_) => drain(inflate(&asset.packed)),
                    None => Ok(()),
                },
                &mut || Ok((installed.chunks(BUFFER)).try_for_each(|part| file.write_all(part))?),
            ];
            let mut stream = 0.0;
            for (total, step) in totals.iter_mut().zip(steps) {
                let before = processor_seconds()?;
                stream += table::seconds(step)?;
                *total += processor_seconds()? - before;
            }
            slowest = slowest.max(stream);
        }
        (self.flush).add(table::seconds(|| table::settle_disk(&self.dir))?);
        self.slowest_stream.add(slowest);
        self.all_steps.add(totals.iter().sum());
        (self.steps.iter_mut().zip(totals)).for_each(|(times, total)| times.add(total));
        Ok(())
    }

    pub fn print(&self, nodeboot: &Times) -> Result<()> {
        let cores = std::thread::available_parallelism()?.get() as f64;
        table::head("The floor", &["Bound"]);
        for (step, times) in STEPS.iter().zip(&self.steps) {
            println!("| processor time to {step} | {times} | |");
        }
        let bounds = [
            ("all four, shared by the cores", &self.all_steps, cores),
            ("the slowest single stream", &self.slowest_stream, 1.0),
            ("the flush", &self.flush, 1.0),
        ];
        let mut floor = 0_f64;
        for (name, times, divisor) in bounds {
            let bound = times.median() / divisor;
            println!("| {name} | {times} | {bound:.3} s |");
            floor = floor.max(bound);
        }
        let ratio = nodeboot.median() / floor;
        println!("\nnodeboot takes {ratio:.2} times the floor of {floor:.3} s.");
        Ok(())
    }
}

/// Of this process, whose threads are both the mirror and its client.
fn processor_seconds() -> Result<f64> {
    let time = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)?;
    Ok(std::time::Duration::from(time).as_secs_f64())
}

/// The body of the mirror's answer.
fn request(url: &str) -> Result<impl Read> {
    let (host, path) = (url.strip_prefix("http://"))
        .and_then(|rest| rest.split_once('/'))
        .context("not a URL of the mirror")?;
    let mut stream = TcpStream::connect(host)?;
    stream.write_all(format!("GET /{path} HTTP/1.1\r\nConnection: close\r\n\r\n").as_bytes())?;
    let mut reader = BufReader::new(stream);
    while reader.skip_until(b'\n')? > 2 {}
    Ok(reader)
}

fn inflate(packed: &[u8]) -> impl Read {
    flate2::bufread::GzDecoder::new(packed)
}

fn drain(mut reader: impl Read) -> Result<()> {
    let mut buffer = vec![0; BUFFER];
    while reader.read(&mut buffer)? > 0 {}
    Ok(())
}
