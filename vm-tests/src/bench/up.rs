//! From a blank guest to a cluster with DNS, by `nodeboot up`.

use anyhow::{Result, ensure};

use super::control_plane::{cut_power_without_units, start_units, until_healthy};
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
            wait_for_dns(guest, &[])
        })?);

        let former = ready_dns_containers(&mut client(guest)?)?;
        cut_power_without_units(guests)?;
        in_place.add(until_healthy(lab, guests, || {
            start_units(guests)?;
            wait_for_dns(guest, &former)
        })?);
    }
    table::head("A blank guest to a cluster with DNS", &["Times in place"]);
    let ratio = own.median() / in_place.median();
    println!("| `nodeboot up` | {own} | {ratio:.2} |");
    println!("| everything in place | {in_place} | |");
    Ok(())
}

fn client(guest: &Guest) -> Result<Client> {
    Client::of_api(&guest.read(KUBECONFIG)?, guest.address().v4())
}

/// After a power cut, the API still shows the `former` containers as ready. Returns the kubeconfig.
fn wait_for_dns(guest: &Guest, former: &[String]) -> Result<String> {
    let mut api = client(guest)?;
    poll("CoreDNS is ready", || {
        let ready = ready_dns_containers(&mut api)?;
        ensure!(ready.iter().any(|id| !former.contains(id)), "it is not");
        Ok(())
    })?;
    guest.read(KUBECONFIG)
}

fn ready_dns_containers(api: &mut Client) -> Result<Vec<String>> {
    let pods = api.json("/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3Dkube-dns")?;
    let pods = pods["items"].as_array().into_iter().flatten();
    let ready = (pods.map(|pod| &pod["status"]["containerStatuses"][0]))
        .filter(|container| container["ready"] == true);
    Ok(ready.map(|it| it["containerID"].to_string()).collect())
}
