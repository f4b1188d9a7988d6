//! QEMU is killed in the middle of a worker's bootstrap, and then of its upgrade, ten times over.
//!
//! An emulated boot is slow, so one VM serves all rounds and is reset between them.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::setting;
use crate::agent::{config_file, lock_file};
use crate::delivery::wait_until_applied;
use crate::files;
use crate::guest::Guest;
use crate::guest::vm::VmOptions;
use crate::kubeadm::{ControlPlane, Trust};
use crate::lab::Lab;
use crate::payload::{Containerd, KUBERNETES};
use crate::process::{isolated, quote};
use crate::wait::wait_for;

const CONFIG: &str = "/etc/nodeboot/own";
/// Generators are most of what a reload costs, and kubelet may take minutes to start on a busy host.
const REDUCE_EMULATOR_LOAD: &str = r"
    find /usr/lib/systemd/system-generators ! -type d ! -name systemd-fstab-generator -delete
    systemctl mask --quiet serial-getty@.service getty@.service timers.target e2scrub_reap.service
    printf '[Manager]\nDefaultTimeoutStartSec=10min\n' >>/etc/systemd/system.conf; systemctl daemon-reload";

#[derive(Clone, Copy)]
enum Moment {
    /// As soon as the journal has these words.
    At(&'static str),
    /// When ext4 has committed the names of the files written by then, but not yet their content.
    SoonAfter(&'static str),
    /// As soon as the mirror is asked for a path with this in it.
    Downloading(&'static str),
}

use Moment::{At, Downloading, SoonAfter};

/// ext4 commits every 5 s, and writes content back after 30 s.
const COMMIT: Duration = Duration::from_secs(6);

/// What kubelet logs once it has a certificate that it asked for itself. It does not flush that.
const KUBELET_HAS_ASKED: &str = "Certificate rotation detected";

/// Each round's moment in the bootstrap, and in the upgrade.
#[rustfmt::skip]
const ROUNDS: [(Moment, Moment); 10] = [
    (SoonAfter(KUBELET_HAS_ASKED), At("update asset:kubelet")),
    (At("tmpmounts-containerd"), At("update asset:containerd")),
    (SoonAfter("Started kubelet.service"), At("Stopping containerd.service")),
    (At("create image:"), At("Stopping kubelet.service")),
    (At("Started containerd.service"), At("update file:/var/lib/nodeboot/config.json")),
    (At("create asset:containerd"), At("Started containerd.service")),
    (At("create asset:kubelet"), At("Started kubelet.service")),
    (At("create asset:runc"), At("update asset:runc")),
    (Downloading("/kubelet"), Downloading("/kubelet")),
    (At("Starting nodeboot-bootstrap.service"), SoonAfter("restart unit:kubelet.service")),
];

impl std::fmt::Display for Moment {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            At(words) => write!(formatter, "at {words:?}"),
            SoonAfter(words) => write!(formatter, "{COMMIT:?} after {words:?}"),
            Downloading(path) => write!(formatter, "while {path} downloads"),
        }
    }
}

/// A worker's config with its downloads locked, and what its Node should then report.
struct Release {
    config: Value,
    kubernetes: &'static str,
    containerd: String,
}

impl Release {
    /// With this flag, nodeboot leaves the first certificate to kubelet.
    fn where_kubelet_asks(&self) -> Value {
        let mut config = self.config.clone();
        config["kubelet"]["flags"]["cert-dir"] = "/var/lib/kubelet/pki".into();
        config
    }
}

struct Worker<'a> {
    lab: &'a Lab,
    control: ControlPlane,
    vm: Guest,
}

pub fn run(lab: &Lab) -> Result<()> {
    let vm = lab.vm(
        "vm",
        VmOptions {
            has_one_processor: true,
            ..VmOptions::default()
        },
    )?;
    let control = lab.step("kubeadm makes a control plane, and a VM boots", || {
        std::thread::scope(|scope| {
            let booting = scope.spawn(|| vm.boot());
            let control = ControlPlane::start(lab)?;
            booting.join().ok().context("the boot panicked")??;
            vm.run(REDUCE_EMULATOR_LOAD)?;
            Ok(control)
        })
    })?;
    let worker = Worker { lab, control, vm };
    let old = worker.release("1.33.4", Containerd::V1)?;
    let new = worker.release(KUBERNETES, Containerd::V2)?;

    let first = setting("FIRST_ROUND")?.unwrap_or(1);
    for (round, (in_bootstrap, in_upgrade)) in (1..).zip(ROUNDS).skip_while(|(n, _)| *n < first) {
        lab.step(
            &format!("{round}: a bootstrap is cut {in_bootstrap}"),
            || {
                match in_bootstrap {
                    SoonAfter(KUBELET_HAS_ASKED) => worker.configure(&old.where_kubelet_asks())?,
                    _ => worker.configure(&old.config)?,
                }
                worker
                    .vm
                    .run(&format!("mv {CONFIG}.next {CONFIG}/node.yaml; sync"))?;
                let install = format!("nodeboot install --cloud none --config {CONFIG}");
                worker.cut(&install, in_bootstrap)?;
                worker.expect_recovery(&old, "bootstrapped")
            },
        )?;
        lab.step(&format!("{round}: an upgrade is cut {in_upgrade}"), || {
            worker.configure(&new.config)?;
            let publish =
                format!("sync {CONFIG}.next; mv {CONFIG}.next {CONFIG}/node.yaml; sync {CONFIG}");
            worker.cut(&publish, in_upgrade)?;
            worker.expect_recovery(&new, "upgraded")?;
            worker.make_blank()
        })?;
    }
    Ok(())
}

impl Worker<'_> {
    fn release(&self, kubernetes: &'static str, containerd: Containerd) -> Result<Release> {
        let Self { lab, control, vm } = self;
        lab.payload.kubernetes(kubernetes)?;
        let mut config = control.worker_config(lab, vm, containerd, Trust::PinnedHash)?;
        config["versions"]["kubernetes"] = kubernetes.into();
        config["daemon"] = json!({
            "disruptive": "immediate", "spread": "1s", "pollInterval": "5s", "healthyFor": "1s", "healthDeadline": "20m", "checkInterval": "20s",
        });
        config["versions"]["cni"] = "none".into();
        let lock = lock_file(lab.nodeboot(), &config)?;
        config["assets"] = serde_yaml::from_str::<Value>(&lock)?["assets"].take();
        let assets = config["assets"].as_array_mut().context("no assets")?;
        assets.push(self.few_plugins()?);
        Ok(Release {
            config,
            kubernetes,
            containerd: lab.payload.runtime(containerd)?.containerd,
        })
    }

    /// The CNI plugins that a pod needs. The rest would double the time that unpacking takes.
    fn few_plugins(&self) -> Result<Value> {
        let mut tar = isolated("tar");
        tar.arg("-cC").arg(self.lab.payload.cni_plugins()?);
        let archive = tar
            .args(["bridge", "host-local", "loopback", "portmap"])
            .output()?;
        ensure!(archive.status.success(), "cannot archive the CNI plugins");
        let url = self.lab.mirror.publish("/cni.tar", archive.stdout)?;
        let sha256 = files::sha256(self.lab.mirror.published("/cni.tar"))?;
        Ok(
            json!({"name": "cni", "urls": [url], "sha256": sha256, "extract": {"to": "/opt/cni/bin"}}),
        )
    }

    /// Puts the config beside the directory that nodeboot reads.
    fn configure(&self, config: &Value) -> Result<()> {
        self.vm
            .write(&format!("{CONFIG}.next"), config_file(config)?)?;
        self.vm.run(&format!("mkdir -p {CONFIG}")).map(drop)
    }

    /// Runs `script`, kills QEMU at the moment, and starts it again.
    fn cut(&self, script: &str, moment: Moment) -> Result<()> {
        self.lab.mirror.take_requests();
        let cursor = self
            .vm
            .run("journalctl -qn 1 -o cat --show-cursor | sed -n 's/^-- cursor: //p'")?;
        let follow = format!("journalctl -f -o cat --after-cursor {}", quote(&cursor));
        let mut journal = self.vm.command(&follow)?;
        let mut journal = journal
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let mut lines = BufReader::new(journal.stdout.take().context("no pipe")?).split(b'\n');
        self.vm.run(script)?;
        match moment {
            At(words) | SoonAfter(words) => {
                let has_words = |line: Vec<u8>| String::from_utf8_lossy(&line).contains(words);
                let came = lines.any(|line| line.is_ok_and(has_words));
                ensure!(came, "the journal never said {words:?}");
            }
            Downloading(path) => wait_for("the download has begun", 300, || {
                let requests = self.lab.mirror.requests();
                ensure!(requests.iter().any(|request| request.path.contains(path)));
                Ok(())
            })?,
        }
        if let SoonAfter(_) = moment {
            std::thread::sleep(COMMIT);
        }
        self.vm.cut_power()?;
        journal.kill()?;
        journal.wait()?;
        self.vm.boot()
    }

    /// With no help, the node must get to `release`, and be whole enough to run a new pod.
    fn expect_recovery(&self, release: &Release, pod: &str) -> Result<()> {
        let (vm, kubectl) = (&self.vm, &self.control.kubectl);
        // Asked from outside, since every command slows the emulated node down.
        let boot = vm.boot_id()?;
        wait_for("the Node reports the config's versions", 600, || {
            std::thread::sleep(Duration::from_secs(2));
            let info = &kubectl.get("node/vm")?["status"]["nodeInfo"];
            let has = |field: &str, version: &str| info[field].to_string().contains(version);
            ensure!(
                info["bootID"] == boot
                    && has("kubeletVersion", release.kubernetes)
                    && has("containerRuntimeVersion", &release.containerd),
                "it reports {info}"
            );
            Ok(())
        })?;
        kubectl.wait_until_ready(vm)?;
        kubectl.run_pod(pod, vm, "true")?;
        wait_until_applied(vm)?;
        vm.wait_for_metric("nodeboot_phase{phase=\"Ready\"}")?;
        vm.run(&format!(
            "nodeboot plan --check --cloud none --config {CONFIG}"
        ))?;
        let dirs = "/etc /opt /usr/local /var/cache/nodeboot /var/lib/nodeboot";
        vm.expect(&format!("find {dirs} -name '.nodeboot-tmp-*'"), "")
    }

    fn make_blank(&self) -> Result<()> {
        let kubectl = &self.control.kubectl;
        self.vm.run(&format!(
            "nodeboot reset --yes --cloud none
             rm -rf /var/lib/{{containerd,kubelet,cni}} /run/containerd {CONFIG}"
        ))?;
        kubectl.run("delete pods --all --force")?;
        kubectl.run("delete node vm")?;
        self.vm.run("test ! -e /usr/local/bin/kubelet").map(drop)
    }
}
