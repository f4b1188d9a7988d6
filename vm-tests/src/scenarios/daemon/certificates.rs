//! With lifetimes of minutes, everything is renewed twice while the API serves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::cluster::fleet::{Fleet, Layout};
use crate::guest::Guest;
use crate::lab::Lab;
use crate::wait::wait_for;

const LIFETIME: &str = "2m";
const LEAVES: &str = "find /etc/kubernetes $(ls -d /etc/etcd 2>/dev/null) /var/lib/kubelet/pki \\( -name '*.crt' -o -name '*-current.pem' \\) ! -name '*ca.crt'";

pub fn run(lab: &Lab) -> Result<()> {
    let plane = json!({"certificateLifetime": LIFETIME, "controllerManager": {"flags": {"cluster-signing-duration": LIFETIME}}});
    let layout = Layout {
        workers: 1,
        control_plane: json!({"controlPlane": plane}),
        ..Layout::default()
    };
    let fleet = Fleet::start(lab, layout)?;
    let (control_plane, worker) = (&fleet.control_plane, &fleet.workers[0]);
    fleet.kubectl.run_pod("early", worker, "echo hello")?;

    lab.step(
        "every certificate is renewed twice, and no request to the API fails",
        || {
            let (start, mut seen) = (Instant::now(), BTreeMap::<String, BTreeSet<String>>::new());
            loop {
                for _ in 0..5 {
                    // A write, so that it goes through to etcd.
                    fleet.kubectl.run(&format!(
                        "annotate --overwrite namespace default seen={}",
                        start.elapsed().as_millis()
                    ))?;
                    std::thread::sleep(Duration::from_secs(1));
                }
                for node in fleet.nodes() {
                    for (path, hash) in leaves(node)? {
                        seen.entry(format!("{}:{path}", node.name()))
                            .or_default()
                            .insert(hash);
                    }
                }
                let behind = Vec::from_iter(
                    seen.iter()
                        .filter(|(_, hashes)| hashes.len() < 3)
                        .map(|(path, _)| path),
                );
                ensure!(
                    start.elapsed().as_secs() < 480,
                    "{behind:?} were not renewed twice"
                );
                if behind.is_empty() {
                    ensure!(seen.len() >= 12, "only {:?} were found", seen.keys());
                    return Ok(());
                }
            }
        },
    )?;
    lab.step("their users have reloaded them", || {
        // Needs the controller manager, the scheduler and kubelet, whose first certificates have
        // all expired.
        fleet.kubectl.run("create namespace late")?;
        wait_for("the controller manager has made a service account", 60, || fleet.kubectl.run("get --namespace late serviceaccount default"))?;
        fleet.kubectl.run_pod("late", worker, "echo hello")?;
        fleet.kubectl.logs("late")?;
        fleet.nodes().try_for_each(|node| fleet.kubectl.wait_until_ready(node))?;
        for port in [6443, 2379, 10250] {
            control_plane.run(&format!("{{ openssl s_client -connect {}:{port} </dev/null || true; }} | openssl x509 -checkend 0", control_plane.address()))?;
        }
        control_plane.expect("ls /var/log/pods/*kube-apiserver*/*/ | wc -l", "1")?;
        ensure!(control_plane.starts("etcd.service")? == 1, "etcd was restarted");
        Ok(())
    })?;
    lab.step(
        "`certs renew` replaces all certificates of a worker and of a control-plane node",
        || {
            for node in [worker, control_plane] {
                let before = leaves(node)?;
                node.run("nodeboot certs renew")?;
                let after = leaves(node)?;
                let kept = Vec::from_iter(
                    before
                        .iter()
                        .filter(|(path, hash)| after.get(*path).is_none_or(|now| now == *hash)),
                );
                ensure!(kept.is_empty(), "{kept:?} are not new");
            }
            fleet.kubectl.run_pod("last", worker, "echo hello")?;
            fleet.kubectl.logs("last").map(drop)
        },
    )
}

/// The hash of each certificate that is no CA's, by its path.
fn leaves(node: &Guest) -> Result<BTreeMap<String, String>> {
    // kubelet removes its link for a moment when it renews.
    let hashes = wait_for("the certificates can be read", 10, || {
        node.run(&format!("{LEAVES} | xargs sha256sum"))
    })?;
    let pairs = hashes.lines().filter_map(|line| line.split_once("  "));
    Ok(pairs
        .map(|(hash, path)| (path.into(), hash.into()))
        .collect())
}
