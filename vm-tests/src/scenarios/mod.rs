//! The lab's scenarios. To add one, write a file and give it a line here.

mod apt;
mod aws;
mod bake;
mod baked;
mod cgroup2;
mod cis;
mod clock;
mod cloud_init;
mod daemon;
mod families;
mod faults;
mod from_release;
mod guests;
pub mod ha;
mod hosts;
mod install;
mod inventory;
mod kernel;
pub(crate) mod kops;
mod kubeadm;
mod monitoring;
mod packages;
mod pools;
mod rotation;
mod safe_defaults;
mod single;
mod stand_ins;
mod stores;
mod sysctls;
mod time_services;
mod unit_text;
mod units;
mod up;
mod upstream;
mod vms;
mod volume;
mod worker;

use anyhow::{Context, Result};

use crate::lab::Lab;

pub type Steps = fn(&Lab) -> Result<()>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suite {
    /// Run by a plain `cargo lab test`, and so by CI.
    Core,
    /// Run by name, or with `--all`.
    Extended,
}

pub struct Scenario {
    pub name: &'static str,
    pub suite: Suite,
    pub shows: &'static str,
    steps: Steps,
}

const fn core(name: &'static str, steps: Steps, shows: &'static str) -> Scenario {
    Scenario {
        name,
        suite: Suite::Core,
        shows,
        steps,
    }
}

const fn extended(name: &'static str, steps: Steps, shows: &'static str) -> Scenario {
    Scenario {
        name,
        suite: Suite::Extended,
        shows,
        steps,
    }
}

/// The one scenario that needs the last release's binary.
pub const FROM_RELEASE: &str = "from-release";

#[rustfmt::skip]
pub const SCENARIOS: &[Scenario] = &[
    core("guests", guests::run, "The lab itself: guests are confined, and its faults are real"),
    core("up", up::run, "`up` and `join` make a cluster with a pod network across subnets, which grows to three control-plane nodes and loses the first"),
    extended("air-gap", up::air_gap::run, "Three nodes come from one bundle, with no mirror, registry or name server"),
    extended("overlay", up::overlay::run, "The overlay carries both families over IPv6, is repaired, and gives way to another CNI"),
    extended("inventory", inventory::run, "From one file and over SSH, a cluster is created, grown, upgraded, shrunk, backed up and restored"),
    extended("inventory-faults", inventory::faults::run, "`cluster` gets past a harmful config, a lost disk, lost machines and a killed removal, and never costs the quorum"),
    extended("rotate-ca", rotation::run, "Five nodes replace every key under writes, past kills and a worker that is off, undo a rotation, and restore an earlier snapshot"),
    extended("rotate-late", rotation::late::run, "A worker that missed a rotation, and one with the old pin, come to the new CA"),
    core("alert-rules", monitoring::rules, "promtool passes the tests of the shipped alert rules"),
    extended("monitoring", monitoring::run, "Prometheus fires the alerts for a read-only store and for lost quorum, and none for a healthy cluster"),
    core("worker", worker::run, "Blank guests join a kubeadm cluster, with containerd 1.7 and 2.x, and stay in it"),
    core("adopt-worker", kubeadm::adopt::run, "A running kubeadm worker is adopted and handed back, also past kills, and neither its settings nor its containers change"),
    extended("adopt-faults", kubeadm::adopt_faults::run, "An adoption that fails, an undo over a reboot, a pod with its own CPU, and programs that are in /usr/local already"),
    extended("kubeadm-rollout", kubeadm::rollout::run, "On a kubeadm cluster, the coordinator takes two adopted workers from 1.33 to 1.34, stops a harmful config, and leaves a third alone"),
    extended("kubeadm-join", kubeadm::join::run, "Ten JoinConfigurations give kubelet the same settings as the real kubeadm does, bad joins are refused, and a blank guest joins"),
    extended("capi-worker", kubeadm::capi::run, "A VM with no Kubernetes in it joins from Cluster API's bootstrap data, and its start-up taint stays away"),
    core("units", units::run, "Units start, restart once, fail, queue and are pruned under a real systemd"),
    core("unit-text", unit_text::run, "Any text reaches a program as its argument or variable, through a real systemd"),
    core("apt", apt::run, "Packages install despite a held lock, a torn install and bad repositories"),
    core("sysctls", sysctls::run, "Kernel parameters are read back, persist, and report overrides"),
    core("families", families::run, "Config and assets arrive while IPv4 or IPv6 drops every packet"),
    core("options", single::options::run, "One dual-stack control-plane node with its own CA, audit, admission, OIDC, manifests, tokens and key rotation"),
    core("safe-defaults", safe_defaults::run, "Pods cannot reach the metadata service, a live Node keeps its name, no Event has a secret, a read-only mount is rolled back, and `reset` costs no quorum and no file of another's"),
    extended("cis", cis::run, "A cluster with a workload passes the CIS benchmark's scored checks, but for those that the manual lists, without and with `hardening: cis`"),
    extended("ipv6", single::ipv6::run, "A cluster without IPv4, with an outside etcd, load balancer and cloud controller"),
    extended("ipvs", single::ipvs::run, "kube-proxy in IPVS mode on a VM, and turned off"),
    extended("add-ons", single::add_ons::run, "The README's worker has Services and logs, and drift repair undoes nothing that add-ons do"),
    extended("ha", ha::all, "The next five, one after another on one cluster"),
    core("cluster", ha::cluster, "Three control-plane nodes and a worker, booted in random order, become a working cluster"),
    core("failover", ha::failover, "etcd's leader loses power, and a worker has the API again within 5 s"),
    extended("partition", ha::partition, "A control-plane node is cut off and let back, and there is never a second cluster"),
    extended("replace", ha::replace, "A control-plane node comes back with a blank disk, and is replaced unaided"),
    extended("readdress", ha::readdress, "One control-plane node gets a new address over a power cut, one while it runs, and then all three"),
    core("restore", ha::restore::run, "Two disks of three are lost and then all, and one command restores each time"),
    core("safe-recovery", ha::safe_recovery::run, "No restore, lost disk, copied disk, wrong key or bad store loses data under default settings"),
    extended("etcd", ha::etcd::run, "etcd grows to five and shrinks, and meets its quota, a late volume and a restore"),
    extended("snapshots", ha::snapshots::run, "Large snapshots leave the daemon no larger"),
    extended("renewal", ha::renewal::run, "etcd's certificates are renewed with quorum held, and after a member was off"),
    extended("dns", ha::dns::run, "The responder, Knot and moto's Route 53 follow the member list"),
    core("drift", daemon::drift, "The daemon repairs and reports drift, refuses bad configs, keeps labels, and is paused and reset"),
    core("rollback", daemon::rollback, "A node rolls back a config that breaks kubelet or nodeboot, unaided, and says why"),
    core("upgrade", daemon::upgrade::run, "One config change takes a control-plane node and two workers from 1.33 to 1.34 within a PodDisruptionBudget"),
    core("bad-config", daemon::bad_config::run, "Eight bad configs harm one worker of three at most, which recovers unaided, and an API outage rejects no config"),
    extended("upgrade-ha", daemon::upgrade_ha::run, "Three control-plane nodes and two pools go from 1.33 to 1.34 under writes, past a paused node, a dead Node and a change of coordinator"),
    extended("gating", daemon::gating::run, "`apply --wait`, a crawling download, a failed first config, a 404 in a drain, a moved etcd and a full one"),
    core(FROM_RELEASE, from_release::run, "A cluster of the last release upgrades to this build, and a worker whose upgrade fails returns"),
    extended("failed-upgrade", daemon::failed_upgrade::run, "A control-plane node whose new Kubernetes fails is not downgraded, and takes a corrected config"),
    extended("lifecycle", daemon::lifecycle::run, "A warm pool, a hung containerd and a spot notice"),
    extended("certificates", daemon::certificates::run, "Certificates of two minutes are all renewed twice while the API serves"),
    extended("doctor", daemon::doctor, "Planted faults are named, a healthy node gets no warning, and the bundle has no secret"),
    extended("kernel", kernel::run, "In a VM: modules, sysctls, swap and a worker on cgroup v2, over a reboot"),
    extended("clock", clock::run, "A control-plane node issues no certificate while its time service has not set the clock"),
    extended("hooks", pools::hooks::run, "Over several boots each hook runs as often as it should, and a failed one blocks kubelet"),
    extended("registry", pools::registry::run, "Images come through a mirror with a private CA and a password, with containerd 1.7 and 2.x"),
    extended("runtimes", pools::runtimes::run, "containerd 1.7 and 2.x take NVIDIA's and gVisor's config, and run a pod under a second handler"),
    extended("distros", pools::distros::run, "dnf installs packages, and a guest with a read-only /usr turns Ready"),
    extended("hosts", hosts::run, "Workers turn Ready on Debian 12, 13 and testing, beside firewalld, ufw, NetworkManager, resolved and timesyncd"),
    extended("disks", pools::disks::run, "In a VM: RAID 0 under containerd is kept, rebuilt when blank, and never made over data"),
    extended("capabilities", pools::capabilities::run, "nodeboot's units install a demanding package with the capabilities that they keep"),
    extended("capabilities-vm", pools::capabilities::kernel, "In a VM: they also load modules, set sysctls and make an array"),
    extended("tuning", pools::tuning::run, "In a VM: users, huge pages, CPU policies and an immutable runc"),
    extended("upstream", upstream::run, "The lab itself: fetching its payload without micromamba"),
    extended("stores", stores::run, "Every kind of location, against an emulator or a mock of its service"),
    extended("install", install::run, "User data outlasts bad mirrors; the node reboots offline; a copy of its disk is a new node"),
    extended("cloud-init", cloud_init::run, "A stock VM with cloud-init and only the output of user-data becomes a Ready node"),
    extended("bake", bake::run, "A running container is baked and sealed, and then turns Ready with no download"),
    extended("baked", baked::run, "Two VMs from one baked image turn Ready with no download, as distinct nodes"),
    extended("kops-worker", kops::worker::run, "In nodeup's place: kOps's user data and a mock kops-controller make a Ready node"),
    extended("kops-control-plane", kops::control_plane::run, "In nodeup's place: a state store in MinIO gives a healthy control plane"),
    extended("packages", packages::run, "The .deb, the .rpm, install.sh, the SBOMs, the arm64 binary, and the Terraform and Packer files"),
    extended("installed", packages::installed::run, "`up` makes a cluster with nodeboot from the .deb, from its crate and from git"),
    extended("aws", aws::run, "On emulated AWS: config from S3, keys from SSM, seeds from tags, and joining by identity"),
    extended("volume", volume::run, "In VMs: a new control-plane node takes over the NVMe volume and the data of a destroyed one"),
    extended("kill", faults::kill::run, "SIGKILL after every step and at 200 random moments tears no file and loses no restart"),
    extended("disk-full", faults::disk_full::run, "Blocks or inodes run out at 20 points: old files stay whole, and the next run converges"),
    extended("power", faults::power::run, "QEMU is killed at 20 moments of a bootstrap or an upgrade, and the node comes back Ready"),
    extended("chaos", faults::chaos::run, "15 minutes of seeded faults on three control-plane nodes lose no write, split nothing and leak nothing"),
    extended("vms", vms::run, "The lab itself: a VM takes user data and a volume, and loses unsynced writes"),
    extended("cgroup2", cgroup2::run, "`up`, `join` and the lab itself, on a host with cgroup v2 only"),
];

pub fn find(name: &str) -> Result<&'static Scenario> {
    SCENARIOS
        .iter()
        .find(|scenario| scenario.name == name)
        .context("no such scenario: see `cargo lab list`")
}

pub fn steps(name: &str) -> Result<Steps> {
    Ok(match name.strip_prefix("bench-") {
        Some(bench) => crate::bench::find(bench)?,
        None => find(name)?.steps,
    })
}
