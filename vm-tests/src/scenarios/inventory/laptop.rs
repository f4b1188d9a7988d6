//! An operator's machine, and hosts that have only sshd and sudo.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::guest::Guest;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::Debian;
use crate::process::{Outcome, quote};
use crate::wait::in_parallel;

pub const HOME: &str = "/home/op";
pub const KUBECONFIG: &str = "/home/op/cluster.secrets/admin.kubeconfig";

pub struct Laptop<'a> {
    lab: &'a Lab,
    pub guest: Guest,
    commands: AtomicU32,
}

fn install(lab: &Lab, guest: &Guest, packages: &[&str]) -> Result<()> {
    guest.write(
        "/etc/apt/sources.list",
        lab.payload.apt_source(Debian::Thirteen, packages)?,
    )?;
    let packages = packages.join(" ");
    guest.run(&format!(
        "apt-get update; DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends {packages}"
    ))?;
    guest.write("/etc/apt/sources.list", "")
}

impl<'a> Laptop<'a> {
    /// Its user is not root.
    pub fn boot(lab: &'a Lab) -> Result<Self> {
        let guest = lab.boot("laptop")?;
        install(lab, &guest, &["openssh-client", "age"])?;
        guest.run("useradd --create-home op")?;
        let laptop = Self {
            lab,
            guest,
            commands: AtomicU32::new(0),
        };
        laptop.shell("mkdir -m 700 .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519")?;
        Ok(laptop)
    }

    /// Runs a script as the user, at home.
    pub fn shell(&self, script: &str) -> Result<String> {
        self.guest.run(&format!(
            "cd {HOME}; runuser -u op -- bash -euo pipefail -c {}",
            quote(script)
        ))
    }

    /// Blank machines on which the user may log in as `admin`, and whose host keys it knows.
    pub fn boot_hosts(&self, names: &[&str]) -> Result<Vec<Guest>> {
        let hosts = in_parallel(names, |name| {
            let host = self.lab.boot(name)?;
            self.prepare_host(&host).map(|()| host)
        })?;
        hosts.iter().try_for_each(|host| self.trust(host))?;
        Ok(hosts)
    }

    pub fn prepare_host(&self, host: &Guest) -> Result<()> {
        let key = self.shell("cat .ssh/id_ed25519.pub")?;
        install(self.lab, host, &["openssh-server", "sudo"])?;
        host.run("rm /usr/local/bin/nodeboot; useradd --create-home --password '*' --shell /bin/bash admin")?;
        host.write("/etc/sudoers.d/admin", "admin ALL=(ALL) NOPASSWD: ALL\n")?;
        host.write("/home/admin/.ssh/authorized_keys", format!("{key}\n"))?;
        // As many do, and it must not get into a command's output.
        host.write("/home/admin/.bashrc", "echo Welcome; echo Be careful >&2\n")?;
        host.run("systemctl start ssh").map(drop)
    }

    pub fn trust(&self, host: &Guest) -> Result<()> {
        let (address, key) = (
            host.address(),
            host.run("cat /etc/ssh/ssh_host_ed25519_key.pub")?,
        );
        let line = quote(&format!("{address} {key}"));
        self.shell(&format!(
            "touch .ssh/known_hosts; ssh-keygen -R {address}; echo {line} >>.ssh/known_hosts"
        ))
        .map(drop)
    }

    /// Whether the API servers' port is open to it.
    pub fn set_direct_access(&self, is_open: bool) -> Result<()> {
        let verb = if is_open { "-D" } else { "-A" };
        self.guest
            .run(&format!(
                "iptables {verb} OUTPUT -p tcp --dport 6443 -j DROP"
            ))
            .map(drop)
    }

    pub fn save(&self, file: &Value) -> Result<()> {
        self.guest.write(
            &format!("{HOME}/cluster.yaml"),
            serde_yaml::to_string(file)?,
        )
    }

    /// Starts `nodeboot cluster ARGUMENTS` with no terminal, and returns the name of its unit.
    pub fn start(&self, arguments: &str) -> Result<String> {
        let unit = format!("command-{}", self.commands.fetch_add(1, Ordering::Relaxed));
        self.guest.run(&format!(
            "systemd-run --quiet --remain-after-exit --unit {unit} --uid op --working-directory {HOME} \
             --setenv NODEBOOT_PASSPHRASE='correct horse' nodeboot cluster {arguments} --cloud none --timeout 20m"
        ))?;
        Ok(unit)
    }

    /// Fails if the command has ended already.
    pub fn kill(&self, unit: &str) -> Result<()> {
        let pid = format!("systemctl show {unit} --value -p MainPID | grep -vx 0");
        self.guest.run(&format!("kill -KILL $({pid})")).map(drop)
    }

    /// Fails unless it exits with `code` and says all of `words`.
    pub fn expect(&self, arguments: &str, code: i32, words: &[&str]) -> Result<String> {
        let Outcome {
            code: found,
            stderr: said,
            ..
        } = self.guest.outcome_of(&self.start(arguments)?, 1300)?;
        ensure!(
            found == Some(code) && words.iter().all(|word| said.contains(word)),
            "`cluster {arguments}` should exit with {code} and say {words:?}, but exited with {found:?}:\n{said}"
        );
        Ok(said)
    }

    /// Applies `file`, and expects the next run to change nothing.
    pub fn apply(&self, file: &Value, words: &[&str]) -> Result<()> {
        self.save(file)?;
        self.expect("apply --allow-http", 0, words)?;
        self.expect_settled()
    }

    pub fn expect_settled(&self) -> Result<()> {
        let said = self.expect("apply", 0, &["nothing has changed"])?;
        ensure!(!said.contains("publish"), "{said}");
        Ok(())
    }

    /// With the kubeconfig as it is now.
    pub fn kubectl(&self) -> Result<Kubectl> {
        Kubectl::new(self.lab, &self.guest.read(KUBECONFIG)?)
    }
}
