//! A kOps worker's first run, against its downloads and its packages by themselves.

use anyhow::{Result, ensure};
use serde_json::json;

use super::baseline;
use super::table::{self, Times};
use crate::agent::APPLY;
use crate::guest::Guest;
use crate::kops::ca::Pair;
use crate::lab::Lab;
use crate::payload::Containerd;
use crate::scenarios::kops::BOOT_CONFIG;
use crate::scenarios::kops::worker::{self, Cloud};

const ROUNDS: usize = 7;
/// The one package that the guest lacks.
const INSTALL_PACKAGES: &str =
    "DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends chrony";

pub fn run(lab: &Lab) -> Result<()> {
    let guest = &lab.container(worker::NODE)?;
    let mut config = worker::node_config(lab)?;
    // A worker has neither by default.
    (config["images"], config["Hooks"]) = (json!({}), json!([]));
    let cloud = Cloud::serve(guest, &config, Pair::ca("kubernetes")?, || false)?;
    let (url, sha256) = lab.kubernetes_download("kubectl")?;
    let kubectl = json!({"path": "/usr/local/bin/kubectl", "mode": "0755"});
    let assets = json!({
        "versions": lab.payload.versions(Containerd::V2)?,
        "assets": [{"name": "kubectl", "urls": [url], "sha256": sha256, "install": kubectl}],
    });

    let [mut own, mut install, mut packages] = [(); 3].map(|()| Times::default());
    for _ in 0..ROUNDS {
        blank(lab, guest)?;
        guest.lock(&assets)?;
        install.add(time(lab, guest, APPLY)?);
        packages.add(time(lab, guest, INSTALL_PACKAGES)?);

        blank(lab, guest)?;
        guest.run("mv /usr/local/bin/nodeboot /root/nodeup")?;
        guest.write(BOOT_CONFIG, serde_yaml::to_string(&cloud.boot_config)?)?;
        let nodeup =
            format!("set -a; . /etc/environment; /root/nodeup -conf {BOOT_CONFIG} -retries 0");
        own.add(time(lab, guest, &nodeup)?);
        let states = guest.run("systemctl is-active chrony kubelet")?;
        ensure!(states == "active\nactive", "the units are {states}");
    }
    table::head("A kOps worker, cold", &[]);
    println!("| nodeboot as nodeup, until kubelet runs | {own} |");
    println!("| A cold install of its assets | {install} |");
    println!("| apt-get alone | {packages} |");
    let ratio = own.median() / (install.median() + packages.median());
    println!("\nThe worker takes {ratio:.2} times the other two together.");
    Ok(())
}

fn blank(lab: &Lab, guest: &Guest) -> Result<()> {
    guest.blank_disk()?;
    guest.boot()?;
    worker::prepare(lab, guest)
}

fn time(lab: &Lab, guest: &Guest, script: &str) -> Result<f64> {
    baseline::settle(lab, std::slice::from_ref(guest))?;
    table::seconds(|| guest.run(script))
}
