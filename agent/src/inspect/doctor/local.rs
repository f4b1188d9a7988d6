//! The checks that need no other machine.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use indicatif::HumanBytes;
use nix::sys::statvfs::{FsFlags, statvfs};

use super::{Check, Findings, Severity};
use crate::clients::kubeconfig::Access;
use crate::compat::kubeadm;
use crate::config::saved::Loaded;
use crate::host::journal;
use crate::host::{kubelet_credential, saved};
use crate::inspect::Inspection;
use crate::model::{etcd, join};
use crate::node::health::Problem;
use crate::node::readiness::{self, Lack};
use crate::node::{generations, layers, pause};
use crate::pki::key_files::Keys;
use crate::pki::{Validity, pin};
use crate::stored::files::{CACHE_DIR, STATE_DIR};

const DIRS: [&str; 8] = [
    "/",
    "/etc",
    "/usr/local",
    "/var/log",
    STATE_DIR,
    CACHE_DIR,
    "/var/lib/containerd",
    "/var/lib/kubelet",
];
/// Below this share of a disk, and this many bytes, kubelet is about to evict pods.
const LOW_PERCENT: u64 = 10;
const LOW_BYTES: u64 = 5 << 30;
const EXTEND_THE_CA: &str =
    "follow \"Extend a CA that has expired\" in the manual's page on rotating keys";
const ROLL_BACK: &str = "if a new config broke it, run `nodeboot rollback`";

pub fn disks(node: &Inspection, findings: &mut Findings) {
    let config = node.loaded.as_ref().map(|loaded| &loaded.config);
    let etcd = config
        .filter(|it| it.runs_etcd())
        .map(|it| it.etcd.data_dir.as_str());
    let mut devices = BTreeSet::new();
    for dir in DIRS.into_iter().chain(etcd) {
        let Ok(real) = node.machine.root.follow(dir) else {
            continue;
        };
        let (Ok(found), Ok(space)) = (real.metadata(), statvfs(&real)) else {
            continue;
        };
        if !devices.insert(found.dev()) || space.flags().contains(FsFlags::ST_RDONLY) {
            continue;
        }
        let free = space.blocks_available() * space.fragment_size();
        let fix = format!(
            "remove files, or grow the disk; `du -xh -d2 {dir} | sort -h` shows what takes the space, and with `--inodes` the inodes"
        );
        if let Some(cause) = readiness::why_full(dir, &space) {
            findings.error(Check::Disk, cause, &fix);
        } else if free < LOW_BYTES && space.blocks_available() * 100 < space.blocks() * LOW_PERCENT
        {
            let free = HumanBytes(free);
            let cause = format!("the disk is nearly full: the filesystem of {dir} has {free} free");
            findings.warning(Check::Disk, cause, &fix);
        }
    }
}

pub fn certificates(node: &Inspection, findings: &mut Findings) {
    let now = SystemTime::now();
    if let Some(problem) = node.clock_problem(now) {
        return findings.error(Check::Clock, problem, super::network::SET_THE_CLOCK);
    }
    let keys = node.loaded.as_ref().and_then(Loaded::keys);
    let runs_etcd = (node.loaded.as_ref()).is_some_and(|it| it.config.runs_etcd());
    let is_operators = |path: &str| path.ends_with("oidc-ca.crt") || path == etcd::CA && !runs_etcd;
    if (keys.as_ref()).is_some_and(|keys| !keys.half_rotated().is_empty()) {
        let cause = "a key rotation has not finished, so the old keys are still trusted";
        findings.warning(Check::Ca, cause, "see `nodeboot ca status`");
    }
    for (name, Validity { start, end, .. }) in keys.iter().flat_map(Keys::validities) {
        // As in the shipped alert. Pods must be replaced between a rotation and the old CA's end.
        let late = end.duration_since(start).unwrap_or_default() / 10;
        let (check, at) = (Check::Certificate, saved::time(end));
        let rotate = format!("run `nodeboot ca rotate {}`", name.argument());
        match end.duration_since(now) {
            Err(_) => findings.error(check, format!("{name} expired at {at}"), EXTEND_THE_CA),
            Ok(left) if left < late => {
                findings.warning(check, format!("{name} expires at {at}"), &rotate)
            }
            Ok(_) => {}
        }
    }
    for (path, validity) in node.certificates() {
        let fix = match path.ends_with("ca.crt") {
            true if keys.is_some() && validity.is_some() && !is_operators(&path) => continue,
            true if node.watched().is_some_and(|it| it.is_nodeboot_cluster) && keys.is_none() => {
                "run `nodeboot doctor` on a control-plane node"
            }
            true => "give the config a CA that is valid, and apply it",
            false => {
                "run `nodeboot certs renew`; a worker whose own has expired needs a valid token, and a restart of kubelet"
            }
        };
        let Some(Validity { start, end, .. }) = validity else {
            let cause = format!("{path} holds no certificate");
            findings.error(Check::Certificate, cause, "run `nodeboot apply`");
            continue;
        };
        // kubelet is the last to renew, when a tenth is left.
        let late = end.duration_since(start).unwrap_or_default() / 20;
        let (check, at) = (Check::Certificate, saved::time(end));
        match end.duration_since(now) {
            Err(_) => findings.error(check, format!("{path} expired at {at}"), fix),
            Ok(left) if left < late => {
                findings.warning(check, format!("{path} expires at {at}"), fix)
            }
            Ok(_) => {}
        }
    }
}

pub async fn services(node: &Inspection, findings: &mut Findings) {
    for problem in &node.problems {
        let mut cause = problem.to_string();
        let fix = match problem {
            Problem::Down(unit, _) => {
                cause += &journal::last_log_lines(unit).await;
                format!("fix the error in its log, and run `systemctl start {unit}`; {ROLL_BACK}")
            }
            Problem::Unresponsive(component, _) => {
                format!("it hangs; run `systemctl restart {}`", component.name())
            }
            Problem::Pod(name, _) | Problem::PodNotStarted(name) => {
                format!("read its log in /var/log/pods/kube-system_{name}-*; {ROLL_BACK}")
            }
            Problem::Unknown(_) => "check that systemd and dbus run".into(),
        };
        findings.error(Check::Service, cause, &fix);
    }
    if !node.machine.root.is_live() {
        let fix = format!("read its journal, which `nodeboot bundle` collects; {ROLL_BACK}");
        for problem in node.node_status.problems.iter().flatten() {
            let cause = format!("when the node last ran, {problem}");
            findings.error(Check::Service, cause, &fix);
        }
    }
}

pub async fn readiness(node: &Inspection, findings: &mut Findings) {
    let Some(watched) = node.watched() else {
        return;
    };
    for (lack, cause) in readiness::problems(&node.machine.root, watched).await {
        let (check, fix) = match lack {
            Lack::Pods => (
                Check::Network,
                "correct or remove a CNI config that is named here; otherwise install a CNI add-on in the cluster, or set `network.overlay`",
            ),
            Lack::MemberState => (
                Check::Etcd,
                "follow \"Replace a damaged member state\" in the manual's page on recovering a control plane",
            ),
            // `disks` looks at that filesystem with all the others.
            Lack::Disk => continue,
        };
        findings.error(check, cause, fix);
    }
}

pub fn joining(node: &Inspection, findings: &mut Findings) {
    let root = &node.machine.root;
    let kubelet = node.watched().and_then(|watched| watched.kubelet.as_ref());
    let bootstraps = kubelet.filter(|kubelet| kubelet.bootstrap_kubeconfig.is_some());
    let Some(kubeconfig) = bootstraps.and_then(|kubelet| kubelet.kubeconfig.as_ref()) else {
        return;
    };
    if kubelet_credential::node_name(root).is_none() && Access::read(root, kubeconfig).is_err() {
        // A tree may be waiting for its first boot.
        let severity = if root.is_live() {
            Severity::Error
        } else {
            Severity::Warning
        };
        let cause = "the node has not joined its cluster: kubelet has no client certificate";
        let fix = "remove any cause above; otherwise read `journalctl -u kubelet`, and look for its CSR with `kubectl get csr`";
        findings.add(severity, Check::Node, cause, fix);
    }
}

/// A machine that boots with such a config trusts the retired CA until its daemon has learned better.
pub fn retired_pin(node: &Inspection, findings: &mut Findings) {
    let Some((loaded, trust)) =
        (node.loaded.as_ref()).and_then(|it| Some((it, it.trust.as_ref()?)))
    else {
        return;
    };
    let (given, trusted) = (
        join::given_pins(&loaded.config.cluster, &loaded.secrets),
        pin::all(&trust.trusted),
    );
    // `join` wrote the pin of a node that follows the cluster's layers, for that machine alone.
    if !given.is_empty() && given.is_disjoint(&trusted) && layers::signer(loaded).is_none() {
        let fix = match loaded.config.cluster.ca.certificate {
            Some(_) => format!("set `cluster.ca.certificate` to the text of {}", join::CA),
            None => format!(
                "set `cluster.ca.sha256` to {}",
                Vec::from_iter(trusted).join(" or ")
            ),
        };
        findings.warning(
            Check::Ca,
            "`cluster.ca` names a CA that has been replaced",
            &fix,
        );
    }
}

pub fn runs(node: &Inspection, findings: &mut Findings) {
    let status = &node.node_status;
    let fix = "remove that cause, and run `nodeboot apply`";
    if let Some(error) = &status.run_error {
        findings.error(Check::Run, format!("the last run failed: {error}"), fix);
    } else if status.generation.is_none() {
        let fix = match kubeadm::dropin(&node.machine.root) {
            Some(_) => "if this is a worker that kubeadm made, run `nodeboot adopt`",
            None => "run `nodeboot apply --config LOCATION`",
        };
        findings.warning(Check::Run, "nodeboot has applied nothing here", fix);
    }
    for error in node.diff.iter().flat_map(|diff| &diff.report.errors) {
        if status
            .run_error
            .as_ref()
            .is_none_or(|known| !known.contains(&error.message))
        {
            findings.error(Check::Run, format!("the next run will fail: {error}"), fix);
        }
    }
    for change in &status.drift {
        let cause = format!("the node differs from its config: {change}");
        let fix = "run `nodeboot apply`; `nodeboot plan` shows the difference";
        findings.warning(Check::Drift, cause, fix);
    }
    if let Some(failure) = &status.failure {
        let fix = "publish a corrected config, or the earlier one, unless `nodeboot ca status` shows a key rotation; \
                   `nodeboot apply` tries the same again";
        findings.warning(Check::Config, failure, fix);
    }
    if let Some(error) = status
        .config_error
        .as_ref()
        .filter(|_| !findings.has(Check::Config))
    {
        let fix = "publish a config that `nodeboot plan` accepts here";
        findings.warning(Check::Config, error, fix);
    }
    if let Some(pending) = &status.pending {
        let fix = "let it wait, or drain the node and run `nodeboot apply`";
        findings.warning(Check::Daemon, pending.to_string(), fix);
    }
    if let Some(pause) = pause::current(&node.machine.root) {
        let cause = format!("the daemon is paused since {}", pause.since);
        findings.warning(Check::Daemon, cause, "run `nodeboot resume`");
    }
    for path in generations::damaged_files(&node.machine.root) {
        findings.warning(
            Check::State,
            format!("{path} is damaged"),
            "run `nodeboot apply`",
        );
    }
    for error in &node.unreadable {
        let cause = format!("not all could be checked: {error}");
        findings.warning(Check::State, cause, "give --config, or remove that cause");
    }
}
