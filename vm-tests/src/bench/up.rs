//! From a blank guest to a cluster with DNS, by `nodeboot up`.

use anyhow::{Result, ensure};

use super::control_plane::{empty_the_cluster, start_units, until_healthy};
use super::https::{Client, poll};
use super::table::{self, Times};
use crate::cluster::quick_start::{self, KUBECONFIG};
use crate::guest::Guest;
use crate::lab::Lab;

const ROUNDS: usize = 3;

pub fn run(lab: &Lab) -> Result<()> {
    let guests = &[lab.container("a")?];
    let [guest] = guests;
    let [mut own, mut in_place] = [(); 2].map(|()| Times::default());
    for _ in 0..ROUNDS {
        guest.blank_disk()?;
        guest.boot()?;
        let up = quick_start::up_command(lab, guest, &quick_start::sections(lab)?)?;
        own.add(until_healthy(lab, guests, || {
            guest.type_in(&up)?;
            wait_for_dns(guest)
        })?);

        empty_the_cluster(guests)?;
        in_place.add(until_healthy(lab, guests, || {
            start_units(guests)?;
            wait_for_dns(guest)
        })?);
    }
    table::head("A blank guest to a cluster with DNS", &["Times in place"]);
    let ratio = own.median() / in_place.median();
    println!("| `nodeboot up` | {own} | {ratio:.2} |");
    println!("| everything in place | {in_place} | |");
    Ok(())
}

/// Returns the kubeconfig.
fn wait_for_dns(guest: &Guest) -> Result<String> {
    let kubeconfig = guest.read(KUBECONFIG)?;
    let mut api = Client::of_api(&kubeconfig, guest.address().v4())?;
    poll("CoreDNS is ready", || {
        let path = "/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3Dkube-dns";
        let pods = api.json(path)?;
        let mut pods = pods["items"].as_array().into_iter().flatten();
        let is_ready = pods.any(|pod| pod["status"]["containerStatuses"][0]["ready"] == true);
        ensure!(is_ready, "it is not");
        Ok(())
    })?;
    Ok(kubeconfig)
}
