//! From three blank guests to a healthy control plane.

use anyhow::{Context, Result};
use serde_json::json;

use super::baseline;
use super::https::{Client, poll};
use super::table::{self, Times};
use crate::agent::{APPLY, CONFIG_DIR, config_file};
use crate::cluster::{ETCDCTL, MEMBERS, NAME, Overview};
use crate::files;
use crate::guest::Guest;
use crate::kubeadm::{self, CERTIFICATE_KEY, TOKEN, images, tolerate_a_full_host};
use crate::lab::Lab;
use crate::payload::{Containerd, Image, REGISTRY};
use crate::process::Run;
use crate::wait::in_parallel;

const ROUNDS: usize = 3;
const UNITS: &str = "containerd kubelet etcd nodeboot nodeboot-balancer.socket";

pub fn run(lab: &Lab) -> Result<()> {
    let guests = in_parallel(MEMBERS, |name| lab.container(name))?;
    let [mut own, mut kubeadm, mut in_place] = [(); 3].map(|()| Times::default());
    for round in 0..ROUNDS {
        blank(&guests)?;
        let kubeconfig = configure(lab, &guests, round)?;
        own.add(until_healthy(lab, &guests, || {
            on_all(&guests, APPLY).map(|()| kubeconfig.clone())
        })?);
        Overview::with_voters(&guests[0], &MEMBERS)?;

        empty_the_cluster(&guests)?;
        in_place.add(until_healthy(lab, &guests, || {
            start_units(&guests).map(|()| kubeconfig)
        })?);

        blank(&guests)?;
        deliver_kubeadm(lab, &guests)?;
        kubeadm.add(until_healthy(lab, &guests, || run_kubeadm(&guests))?);
    }
    table::compare(
        "Three blank control-plane nodes to a healthy cluster",
        &own,
        ("script, `kubeadm init` and two joins", &kubeadm),
        &in_place,
    );
    Ok(())
}

fn blank(guests: &[Guest]) -> Result<()> {
    in_parallel(guests, Guest::blank_disk)?;
    in_parallel(guests, Guest::boot).map(drop)
}

/// Leaves all that is installed, and etcd's members, but no object of Kubernetes and no pod. The
/// guests then wait for [`start_units`].
pub fn empty_the_cluster(guests: &[Guest]) -> Result<()> {
    on_all(guests, &format!("systemctl disable {UNITS}; sync"))?;
    in_parallel(guests, Guest::cut_power)?;
    in_parallel(guests, Guest::boot)?;
    on_all(guests, "systemctl start etcd containerd")?;
    let delete = format!("{ETCDCTL} del --prefix /registry");
    guests[0].wait_for("etcd is emptied", 60, &delete)?;
    on_all(
        guests,
        "ctr -n k8s.io containers list -q | xargs ctr -n k8s.io containers rm
        systemctl stop etcd containerd; rm -r /var/lib/kubelet/pods",
    )
}

pub fn start_units(guests: &[Guest]) -> Result<()> {
    on_all(guests, &format!("systemctl enable --now {UNITS}"))
}

fn on_all(guests: &[Guest], script: &str) -> Result<()> {
    in_parallel(guests, |guest| guest.run(script)).map(drop)
}

/// The seconds until every API server is ready, which takes a voting etcd, every Node is Ready, and
/// both controllers have had a leader. `start` returns an administrator's kubeconfig.
pub fn until_healthy(
    lab: &Lab,
    guests: &[Guest],
    start: impl FnOnce() -> Result<String>,
) -> Result<f64> {
    let boots = in_parallel(guests, Guest::boot_id)?;
    baseline::settle(lab, guests)?;
    table::seconds(|| {
        let kubeconfig = start()?;
        for (guest, boot) in guests.iter().zip(&boots) {
            let mut api = Client::of_api(&kubeconfig, guest.address().v4())?;
            poll(&format!("{} is healthy", guest.name()), || {
                // The costly question comes last.
                api.node_is_ready(guest.name(), boot)?;
                for controller in ["kube-controller-manager", "kube-scheduler"] {
                    let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
                    api.get(&format!("{leases}/{controller}"))?;
                }
                api.get("/readyz").map(drop)
            })?;
        }
        Ok(())
    })
}

/// Gives each guest its keys and its config from `nodeboot init`. Returns the kubeconfig.
fn configure(lab: &Lab, guests: &[Guest], round: usize) -> Result<String> {
    let dir = lab.scratch(&format!("cluster-{round}"))?;
    let entry = |guest: &Guest| format!("{}={}", guest.name(), guest.address());
    let entries = Vec::from_iter(guests.iter().map(entry)).join(",");
    let mut init = lab.nodeboot();
    init.args(["init", "--no-overlay", "--cloud", "none", "--name", NAME]);
    init.args(["--control-plane", &entries, "--out"]);
    init.arg(&dir).run()?;
    in_parallel(guests, |guest| {
        let mut config = json!({
            "versions": lab.payload.versions(Containerd::V2)?,
            "cluster": {"imageRepository": REGISTRY, "kubeProxy": {"mode": "off"}},
            "controlPlane": {"coreDns": {"enabled": false}},
            "network": {"bridge": {"podCidrs": [guest.pod_cidr()]}},
            "images": lab.payload.images(&images())?,
            "kubelet": {"config": tolerate_a_full_host()},
            "daemon": {},
        });
        config["versions"]["etcd"] = lab.payload.runtime(Containerd::V2)?.etcd.into();
        guest.upload(&dir.join("secrets"), "/etc/nodeboot/secrets")?;
        let own = dir.join(format!("{}.yaml", guest.name()));
        guest.upload(&own, &format!("{CONFIG_DIR}/init.yaml"))?;
        guest.write(&format!("{CONFIG_DIR}/node.yaml"), config_file(&config)?)?;
        guest.run(&format!(
            "cd {CONFIG_DIR}; nodeboot lock --allow-http --cloud none --config init.yaml --config node.yaml --arch amd64 --out versions.yaml"
        ))
    })?;
    files::read(dir.join("admin.kubeconfig"))
}

fn deliver_kubeadm(lab: &Lab, guests: &[Guest]) -> Result<()> {
    let etcd = lab.payload.runtime(Containerd::V2)?.etcd;
    let list = baseline::node_list(lab, &[&images()[..], &[Image::Etcd(&etcd)]].concat())?;
    in_parallel(guests, |guest| baseline::deliver(guest, &list))?;
    let cluster = json!({
        "controlPlaneEndpoint": format!("{}:6443", guests[0].address()),
        "etcd": {"local": {"imageTag": etcd}},
        // nodeboot's kind of key. The default, RSA, is far slower to make.
        "encryptionAlgorithm": "ECDSA-P256",
        // nodeboot's limits too.
        "controllerManager": {"extraArgs": [
            {"name": "kube-api-qps", "value": "50"},
            {"name": "kube-api-burst", "value": "100"},
        ]},
    });
    guests[0].write("/root/kubeadm.yaml", kubeadm::config(&guests[0], cluster))
}

/// The scripts run side by side, and so do the two joins.
fn run_kubeadm(guests: &[Guest]) -> Result<String> {
    let (first, others) = guests
        .split_first()
        .context("there is no control-plane node")?;
    let init = "kubeadm init --config /root/kubeadm.yaml --upload-certs";
    let outputs = in_parallel(guests, |guest| match guest.name() == first.name() {
        true => guest.run(&format!("{}; {init}", baseline::PREPARE)),
        false => guest.run(baseline::PREPARE),
    })?;
    let join = format!(
        "kubeadm join {}:6443 --token {TOKEN} --discovery-token-ca-cert-hash sha256:{} \
         --control-plane --certificate-key {CERTIFICATE_KEY} --skip-phases preflight",
        first.address(),
        kubeadm::printed_pin(&outputs[0])?
    );
    on_all(others, &join)?;
    first.read("/etc/kubernetes/admin.conf")
}
