//! A worker that is adopted and handed back, and what it was like under kubeadm.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::WRITTEN_CONFIG;
use super::facts::Facts;
use crate::guest::Guest;
use crate::kubectl::Kubectl;
use crate::process::{OWN_PROGRAM, quote};
use crate::wait::wait_for;

pub const ADOPT: &str = "nodeboot adopt";
pub const UNDO: &str = "nodeboot adopt --undo";

pub struct Worker<'a> {
    pub guest: Guest,
    pub kubectl: &'a Kubectl,
    pub files: Facts,
    pub settings: Facts,
    pub containers: Facts,
    /// Of the programs that its own units start.
    programs: [String; 2],
}

/// `Guest::expect_refusal` would also count what a running node writes by itself.
pub fn expect_refusal(guest: &Guest, line: &str, words: &str) -> Result<()> {
    let before = Facts::of_files(guest)?;
    guest.expect_exit(line, 2, words)?;
    before.expect_same(&Facts::of_files(guest)?)
}

/// The file that a running service was started from.
fn program_of(guest: &Guest, service: &str) -> Result<String> {
    guest.run(&format!(
        "readlink /proc/$(systemctl show {service} --value -p MainPID)/exe"
    ))
}

pub fn expect_kubelet(guest: &Guest, path: &str, version: &str) -> Result<()> {
    let program = program_of(guest, "kubelet")?;
    ensure!(program == path, "it runs {program}");
    guest.expect(
        &format!("{path} --version"),
        &format!("Kubernetes v{version}"),
    )
}

fn programs(guest: &Guest) -> Result<[String; 2]> {
    Ok([
        program_of(guest, "containerd")?,
        program_of(guest, "kubelet")?,
    ])
}

impl<'a> Worker<'a> {
    /// Runs a pod on a guest that kubeadm has joined, and notes how it all stands.
    pub fn observe(guest: Guest, kubectl: &'a Kubectl) -> Result<Self> {
        kubectl.run_pod(&format!("{}-first", guest.name()), &guest, "true")?;
        Ok(Self {
            files: Facts::of_files(&guest)?,
            settings: Facts::of_settings(kubectl, &guest)?,
            containers: Facts::of_containers(&guest)?,
            programs: programs(&guest)?,
            guest,
            kubectl,
        })
    }

    pub fn adopt(&self) -> Result<()> {
        self.guest.type_in(ADOPT)?;
        self.guest.run(&format!(
            "test -s {WRITTEN_CONFIG}; systemctl is-active nodeboot"
        ))?;
        let programs = programs(&self.guest)?;
        ensure!(
            programs == ["/usr/local/bin/containerd", "/usr/local/bin/kubelet"],
            "it runs {programs:?}"
        );
        wait_for("the daemon reports to the Node", 120, || {
            let node = self.node()?;
            ensure!(
                node.contains("NodebootHealthy") && node.contains("nodeboot/report"),
                "{node}"
            );
            Ok(())
        })
    }

    pub fn undo(&mut self) -> Result<()> {
        self.guest.type_in(UNDO)?;
        self.expect_handed_back()
    }

    /// Nothing is left of nodeboot, on the machine or on its Node.
    pub fn expect_handed_back(&mut self) -> Result<()> {
        self.files.expect_same(&Facts::of_files(&self.guest)?)?;
        self.guest.expect("pgrep --exact nodeboot || true", "")?;
        let (programs, node) = (programs(&self.guest)?, self.node()?);
        ensure!(programs == self.programs, "it runs {programs:?}");
        ensure!(!node.to_lowercase().contains("nodeboot"), "{node}");
        self.expect_undisturbed()
    }

    pub fn expect_undisturbed(&mut self) -> Result<()> {
        self.expect_same_containers()?;
        self.settings
            .expect_same(&Facts::of_settings(self.kubectl, &self.guest)?)
    }

    /// From then on, the containers that have started meanwhile must last too.
    pub fn expect_same_containers(&mut self) -> Result<()> {
        // Once kubelet has started a new pod, it has also gone through the old ones.
        let pod = format!("{}-{:08x}", self.guest.name(), fastrand::u32(..));
        self.kubectl.run_pod(&pod, &self.guest, "true")?;
        let running = Facts::of_containers(&self.guest)?;
        self.containers
            .expect_among(&running)
            .context("a container has ended")?;
        self.containers = running;
        Ok(())
    }

    /// Runs a line of nodeboot, and kills it right after a `step` of the tracer's.
    pub fn kill(&self, line: &str, step: &str) -> Result<()> {
        self.guest
            .upload(Path::new(OWN_PROGRAM), "/root/nodeboot-lab")?;
        let outcome = self.guest.try_type_in(&format!(
            "/root/nodeboot-lab trace {} 'kill -KILL $1' -- {line}",
            quote(step)
        ))?;
        ensure!(
            outcome.code == Some(128 + 9),
            "it was not killed: {outcome:?}"
        );
        Ok(())
    }

    pub fn restart(&self, service: &str) -> Result<()> {
        self.guest.run(&format!(
            "systemctl daemon-reload; systemctl restart {service}"
        ))?;
        let healthy = "curl --silent --fail http://127.0.0.1:10248/healthz";
        self.guest
            .wait_for("kubelet is healthy", 120, healthy)
            .map(drop)
    }

    fn node(&self) -> Result<String> {
        Ok(self
            .kubectl
            .get(&format!("node/{}", self.guest.name()))?
            .to_string())
    }
}
