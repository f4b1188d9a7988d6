//! From a guest that is no node to a Ready one, in a cluster that kubeadm made.

use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::https::{Client, poll};
use super::table::{self, Times};
use super::{baseline, waterfall};
use crate::agent::{APPLY, CONFIG_DIR};
use crate::files;
use crate::guest::Guest;
use crate::kubeadm::{ControlPlane, Trust};
use crate::lab::Lab;
use crate::payload::{Containerd, Image};

const ROUNDS: usize = 20;
const NO_OPS: usize = 5;

struct Bench<'a> {
    lab: &'a Lab,
    control: ControlPlane,
    api: Client,
    guests: usize,
}

pub fn run(lab: &Lab) -> Result<()> {
    let control = ControlPlane::start(lab)?;
    let kubeconfig = control.guest.read("/etc/kubernetes/admin.conf")?;
    let mut bench = Bench {
        api: Client::of_api(&kubeconfig, control.guest.address().v4())?,
        lab,
        control,
        guests: 0,
    };
    let list = baseline::node_list(lab, &[Image::Pause])?;
    let join = format!(
        "{}; kubeadm join {} --skip-phases preflight",
        baseline::PREPARE,
        bench.control.join_arguments(),
    );
    let [mut own, mut kubeadm, mut in_place, mut baked, mut no_op] =
        [(); 5].map(|()| Times::default());
    let (mut reports, mut baked_reports) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let guest = bench.configured()?;
        let (seconds, report) = bench.until_ready(&guest, APPLY)?;
        own.add(seconds);
        reports.push((seconds, report));
        time_no_ops(&guest, &mut no_op)?;

        // As it was before kubelet first ran, with all that nodeboot had put there.
        guest.run(
            "systemctl stop nodeboot kubelet containerd; rm /var/lib/kubelet/pki/kubelet.{crt,key}",
        )?;
        bench.forget(&guest)?;
        let start = "systemctl start containerd kubelet";
        in_place.add(bench.until_ready(&guest, start)?.0);
        bench.discard(&guest)?;

        let guest = bench.blank()?;
        baseline::deliver(&guest, &list)?;
        kubeadm.add(bench.until_ready(&guest, &join)?.0);
        bench.discard(&guest)?;

        let guest = bench.configured()?;
        let bake = format!("nodeboot bake --no-seal --allow-secrets --json --config {CONFIG_DIR}");
        let report = guest.run(&bake)?;
        ensure!(report.contains("in containerd"), "bake did {report}");
        let (seconds, report) = bench.until_ready(&guest, APPLY)?;
        baked.add(seconds);
        baked_reports.push((seconds, report));
        bench.discard(&guest)?;
    }

    let peer = ("script and `kubeadm join`", &kubeadm);
    table::compare("Blank guest to Node Ready", &own, peer, &in_place);
    let spread = own.slowest() / own.median();
    println!("\nnodeboot's slowest round took {spread:.2} times its median.");
    table::head("Baked guest to Node Ready", &["Added to in place"]);
    let added = (baked.median() / in_place.median() - 1.0) * 100.0;
    println!("| nodeboot, with the pause image | {baked} | {added:.0}% |");
    table::head("No-op with systemd", &[]);
    println!("| nodeboot | {no_op} |");

    println!();
    draw(lab, &mut reports, ROUNDS / 2, "waterfall.svg")?;
    draw(lab, &mut reports, ROUNDS - 1, "waterfall-slowest.svg")?;
    draw(lab, &mut baked_reports, ROUNDS / 2, "waterfall-baked.svg")
}

/// Draws the run that `rank` others are faster than. Each is its seconds until Ready, and its report.
fn draw(lab: &Lab, runs: &mut [(f64, String)], rank: usize, file: &str) -> Result<()> {
    runs.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (seconds, report) = &runs[rank];
    let path = lab.home.join(file);
    files::write(&path, waterfall::draw(report, *seconds)?)?;
    println!("A run of {seconds:.3} s is drawn in {}.", path.display());
    Ok(())
}

impl Bench<'_> {
    fn blank(&mut self) -> Result<Guest> {
        self.guests += 1;
        self.lab.boot(&format!("w{}", self.guests))
    }

    fn configured(&mut self) -> Result<Guest> {
        let guest = self.blank()?;
        let mut config =
            (self.control).worker_config(self.lab, &guest, Containerd::V2, Trust::PinnedHash)?;
        config["images"] = self.lab.payload.images(&[Image::Pause])?;
        config["daemon"] = json!({"healthyFor": "1s", "checkInterval": "2s"});
        guest.lock(&config)?;
        Ok(guest)
    }

    /// The seconds from the start of `script` until the Node is Ready, and what the script printed.
    fn until_ready(&mut self, guest: &Guest, script: &str) -> Result<(f64, String)> {
        let boot = guest.boot_id()?;
        baseline::settle(self.lab, std::slice::from_ref(guest))?;
        thread::scope(|scope| {
            let start = Instant::now();
            let mut running = Some(scope.spawn(|| guest.run(script)));
            let mut outcome = Ok(String::new());
            poll("the node is Ready", || {
                if let Some(ended) = running.take_if(|running| running.is_finished()) {
                    outcome = ended.join().expect("a command does not panic");
                }
                match outcome {
                    Ok(_) => self.api.node_is_ready(guest.name(), &boot),
                    Err(_) => Ok(()),
                }
            })?;
            let seconds = start.elapsed().as_secs_f64();
            let late = running.map(|running| running.join().expect("a command does not panic"));
            Ok((seconds, late.unwrap_or(outcome)?))
        })
    }

    fn forget(&self, guest: &Guest) -> Result<()> {
        let delete = format!("delete node {}", guest.name());
        self.control.kubectl.run(&delete).map(drop)
    }

    fn discard(&self, guest: &Guest) -> Result<()> {
        guest.blank_disk()?;
        self.forget(guest)
    }
}

/// Timed inside the guest, once the daemon has no more to record of the boot.
fn time_no_ops(guest: &Guest, times: &mut Times) -> Result<()> {
    guest.wait_for_phase("ready")?;
    for _ in 0..NO_OPS {
        let output = guest.run(&format!(
            "touch /run/before; start=$EPOCHREALTIME; {APPLY} >/run/report; echo $start $EPOCHREALTIME
            find /etc /opt /usr/local /var/cache/nodeboot /var/lib/nodeboot -path '*/nodeboot/daemon' -prune \
                -o ! -type d -cnewer /run/before -print"
        ))?;
        let words = Vec::from_iter(output.split_whitespace());
        ensure!(
            words[2..] == ["/var/lib/nodeboot/last-run.json"],
            "a no-op wrote {:?}",
            &words[2..]
        );
        times.add(words[1].parse::<f64>()? - words[0].parse::<f64>()?);
    }
    Ok(())
}
