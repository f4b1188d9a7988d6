//! Blank guests join a control plane that kubeadm made: one with each generation of containerd.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::guest::Guest;
use crate::kubeadm::{ControlPlane, Trust};
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Containerd, Image};
use crate::process::{Run, isolated};
use crate::wait::{in_parallel, wait_for};

struct Worker {
    guest: Guest,
    config: Value,
}

pub fn run(lab: &Lab) -> Result<()> {
    let control = lab.step("kubeadm makes a control plane", || ControlPlane::start(lab))?;
    let kubectl = &control.kubectl;

    let mut workers = lab.step("two blank guests boot, and lock their versions", || {
        let kinds = [
            ("w1", Containerd::V1, Trust::PinnedHash),
            ("w2", Containerd::V2, Trust::InlineCertificate),
        ];
        in_parallel(kinds, |(name, containerd, trust)| {
            let guest = lab.boot(name)?;
            let mut config = control.worker_config(lab, &guest, containerd, trust)?;
            config["containerd"]["registries"] =
                json!([{"name": "registry.test", "mirrors": [lab.mirror.url("")]}]);
            guest.lock(&config)?;
            Ok(Worker { guest, config })
        })
    })?;

    let mut each = |what: &str, work: &(dyn Fn(&mut Worker) -> Result<()> + Sync)| {
        lab.step(what, || {
            in_parallel(&mut workers, |worker| {
                work(worker).with_context(|| worker.guest.name().to_owned())
            })
        })
    };
    each(
        "apply makes each a Ready node, with containerd 1.7 and 2.x",
        &|worker| worker.joins(kubectl),
    )?;
    each(
        "kubelet had its certificate when it started, and asked for no other",
        &|worker| worker.asked_once(kubectl),
    )?;
    each("each runs a pod, and kubectl shows its logs", &|worker| {
        worker.runs_a_pod(kubectl)
    })?;
    lab.mirror.take_requests();
    each(
        "a second apply changes nothing and restarts nothing",
        &|worker| worker.is_converged(),
    )?;
    let requests = lab.mirror.take_requests();
    ensure!(
        requests.is_empty(),
        "the second apply asked the mirror for {requests:?}"
    );
    each(
        "containerd has the pause image, cgroup driver and mirror",
        &|worker| worker.has_its_runtime_config(lab, kubectl),
    )?;
    each(
        "kubelet refuses anonymous requests, and has no read-only port",
        &|worker| worker.is_locked_down(),
    )?;
    each("systemd finds no fault in the units", &|worker| {
        worker.has_valid_units()
    })?;
    each(
        "a CNI's routes and rules survive a restart of networkd",
        &|worker| worker.keeps_foreign_routes(&control.guest),
    )?;
    each(
        "a changed setting restarts kubelet alone, once, and the pod lives on",
        &|worker| worker.changes_a_setting(kubectl),
    )?;
    each(
        "an unknown flag is refused before kubelet is touched",
        &|worker| worker.refuses_an_unknown_flag(),
    )?;
    lab.step("a kubelet that cannot start leaves no certificate", || {
        let guest = lab.boot("w3")?;
        let mut config = control.worker_config(lab, &guest, Containerd::V2, Trust::PinnedHash)?;
        config["kubelet"]["config"]["showHiddenMetricsForVersion"] = json!("0.1");
        guest.lock(&config)?;
        guest
            .try_apply(&config)?
            .expect_error(&["show-hidden-metrics"])?;
        let all = kubectl.run("get csr --output=name")?;
        ensure!(all.matches("/nodeboot-").count() == 3, "{all}");
        guest.expect("ls /var/lib/kubelet/pki", "")?;
        guest.cut_power()
    })?;
    lab.mirror.take_down()?;
    each(
        "with the mirror down, apply restores a removed pause image",
        &|worker| worker.restores_the_pause_image(),
    )?;
    each(
        "with the mirror down, each is Ready again after a reboot that changes its host name",
        &|worker| worker.reboots(kubectl),
    )?;
    Ok(())
}

impl Worker {
    fn joins(&self, kubectl: &Kubectl) -> Result<()> {
        self.guest.apply(&self.config)?;
        kubectl.wait_until_ready(&self.guest)?;
        let runtime = &self.node(kubectl)?["status"]["nodeInfo"]["containerRuntimeVersion"];
        let wanted = format!(
            "containerd://{}",
            self.config["versions"]["containerd"].as_str().unwrap()
        );
        ensure!(
            runtime
                .as_str()
                .is_some_and(|runtime| runtime.starts_with(&wanted)),
            "it runs {runtime}"
        );
        Ok(())
    }

    fn asked_once(&self, kubectl: &Kubectl) -> Result<()> {
        let all = kubectl.run("get csr --output=name")?;
        ensure!(all.matches("/nodeboot-").count() == 2, "{all}");
        let files = "cd /var/lib/kubelet/pki; echo kubelet-client-*";
        let expected = "kubelet-client-current.pem kubelet-client-enrolled.pem";
        self.guest.expect(files, expected)
    }

    fn runs_a_pod(&self, kubectl: &Kubectl) -> Result<()> {
        let serve = "httpd -p 8080 -h /tmp; cat /proc/sys/kernel/random/uuid >/tmp/born; echo hello from $(hostname)";
        kubectl.run_pod(&self.pod(), &self.guest, serve)?;
        let logs = kubectl.logs(&self.pod())?;
        ensure!(
            logs == format!("hello from {}", self.pod()),
            "the pod said {logs:?}"
        );
        self.ask_the_pod(kubectl).map(drop)
    }

    fn is_converged(&self) -> Result<()> {
        let before = self.starts()?;
        self.guest.apply(&self.config)?.expect_no_change()?;
        ensure!(
            self.starts()? == before,
            "kubelet or containerd was restarted"
        );
        Ok(())
    }

    fn has_its_runtime_config(&self, lab: &Lab, kubectl: &Kubectl) -> Result<()> {
        let dump = self
            .guest
            .run("containerd config dump")?
            .replace('\'', "\"");
        for setting in [
            &format!(" = \"{}\"", Image::Pause.name()),
            "SystemdCgroup = true",
            "config_path = \"/etc/containerd/",
        ] {
            ensure!(
                dump.contains(setting),
                "`containerd config dump` lacks {setting}:\n{dump}"
            );
        }
        // The dump only names the registries' directory. A pull shows that containerd reads it.
        let name = format!("pull-{}", self.guest.name());
        let place = json!({"spec": {"nodeName": self.guest.name()}});
        kubectl.run(&format!(
            "run {name} --image=registry.test/{name}:1 --overrides={place}"
        ))?;
        wait_for("containerd asks the mirror for the image", 120, || {
            ensure!(
                lab.mirror
                    .requests()
                    .iter()
                    .any(|request| request.path == format!("/v2/{name}/manifests/1"))
            );
            Ok(())
        })?;
        kubectl
            .run(&format!("delete pod {name} --wait=false"))
            .map(drop)
    }

    fn is_locked_down(&self) -> Result<()> {
        let address = self.guest.address();
        self.guest.expect(
            &format!("curl -sk -o /dev/null -w '%{{http_code}}' https://{address}:10250/pods"),
            "401",
        )?;
        self.guest.expect("ss -Htln sport = :10255", "")
    }

    fn has_valid_units(&self) -> Result<()> {
        self.guest.expect(
            "systemd-analyze verify --man=no kubelet.service containerd.service 2>&1",
            "",
        )
    }

    fn keeps_foreign_routes(&self, unmanaged: &Guest) -> Result<()> {
        let survivors = "flock /run/lock/routes bash -ec '
            ip route replace 192.0.2.0/24 dev eth0; ip rule add from 192.0.2.0/24 lookup 77
            systemctl restart systemd-networkd; /usr/lib/systemd/systemd-networkd-wait-online -i eth0
            { ip route; ip rule; } | grep -c 192.0.2.0 || true'";
        unmanaged
            .expect(survivors, "0")
            .context("without nodeboot, networkd should remove them")?;
        self.guest.expect(survivors, "2")
    }

    fn changes_a_setting(&mut self, kubectl: &Kubectl) -> Result<()> {
        let (kubelet, containerd) = self.starts()?;
        let born = self.ask_the_pod(kubectl)?;
        self.config["kubelet"]["config"]["maxPods"] = 42.into();
        self.guest.apply(&self.config)?;
        wait_for("the node reports its new capacity", 120, || {
            ensure!(self.node(kubectl)?["status"]["capacity"]["pods"] == "42");
            Ok(())
        })?;
        kubectl.wait_until_ready(&self.guest)?;
        let starts = self.starts()?;
        ensure!(
            starts == (kubelet + 1, containerd),
            "kubelet and containerd have started {starts:?} times"
        );
        ensure!(
            self.ask_the_pod(kubectl)? == born,
            "the pod was started again"
        );
        Ok(())
    }

    fn refuses_an_unknown_flag(&self) -> Result<()> {
        let before = self.starts()?;
        let mut config = self.config.clone();
        config["kubelet"]["flags"] = json!({"network-plugin": "cni"}); // removed in Kubernetes 1.24
        self.guest
            .try_apply(&config)?
            .expect_error(&["network-plugin"])?;
        self.is_converged()?;
        // Only kubelet itself knows the right value.
        let mut config = self.config.clone();
        config["kubelet"]["config"]["showHiddenMetricsForVersion"] = json!("0.1");
        self.guest
            .try_apply(&config)?
            .expect_error(&["left running", "show-hidden-metrics"])?;
        ensure!(
            self.starts()? == before,
            "kubelet or containerd was restarted"
        );
        // A flag that was written, and only not used yet, would break the next reboot.
        self.guest.run(
            "systemctl is-active kubelet; ! grep -r -e network-plugin -e showHidden /etc /var/lib/kubelet/*.yaml",
        )?;
        // That run got as far as saving its config for the daemon.
        self.guest.apply(&self.config)?;
        ensure!(
            self.starts()? == before,
            "going back restarted kubelet or containerd"
        );
        self.is_converged()
    }

    fn restores_the_pause_image(&self) -> Result<()> {
        let pause = Image::Pause.name();
        let list = format!("ctr --namespace k8s.io images list name=={pause} | tail -n +2");
        // A daemon that has just restarted would repair it first.
        self.guest.run("nodeboot pause")?;
        self.guest.run(&format!(
            "ctr --namespace k8s.io images remove --sync {pause}"
        ))?;
        self.guest.expect(&list, "")?;
        let report = self.guest.apply(&self.config)?;
        ensure!(
            report.changed(&format!("image:{pause}")),
            "the image is not in the report: {report}"
        );
        self.guest.run("nodeboot resume")?;
        let image = self.guest.run(&list)?;
        ensure!(
            image.contains("io.cri-containerd.pinned=pinned"),
            "it is not back and pinned: {image:?}"
        );
        Ok(())
    }

    fn reboots(&self, kubectl: &Kubectl) -> Result<()> {
        let hostname = format!("{}.dhcp.lab.test", self.guest.name());
        self.guest.write("/etc/hostname", &hostname)?;
        self.guest.reboot()?;
        self.guest.expect("uname -n", &hostname)?;
        kubectl.wait_until_ready(&self.guest)?;
        self.ask_the_pod(kubectl)?;
        self.is_converged()
    }

    fn pod(&self) -> String {
        format!("pod-{}", self.guest.name())
    }

    /// Asks the pod, from outside its node, for the random name that it took when it started.
    fn ask_the_pod(&self, kubectl: &Kubectl) -> Result<String> {
        wait_for("the pod answers", 120, || {
            let address = kubectl.run(&format!(
                "get pod {} --output=jsonpath={{.status.podIP}}",
                self.pod()
            ))?;
            isolated("curl")
                .args(["-fsS", "-m", "2", &format!("http://{address}:8080/born")])
                .run()
        })
    }

    fn node(&self, kubectl: &Kubectl) -> Result<Value> {
        kubectl.get(&format!("node/{}", self.guest.name()))
    }

    fn starts(&self) -> Result<(usize, usize)> {
        Ok((
            self.guest.starts("kubelet.service")?,
            self.guest.starts("containerd.service")?,
        ))
    }
}
