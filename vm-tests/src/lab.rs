//! What a scenario is given: a network with a mirror on it, and guests on demand.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::cache::Cache;
use crate::files;
use crate::guest::container::Container;
use crate::guest::vm::{Vm, VmOptions};
use crate::guest::{Guest, Machine};
use crate::host::run_dir::RunDir;
use crate::mirror::Mirror;
use crate::network::{Network, Subnet};
use crate::payload::{Debian, KUBERNETES, Payload};
use crate::process::isolated;

/// A scenario's own threads, and the programs that it starts, are inside the lab's network at
/// [`crate::network::LAB`], and end with it.
pub struct Lab {
    pub mirror: Mirror,
    pub payload: Payload,
    /// What is written here outlasts the scenario.
    pub(crate) home: PathBuf,
    pub(crate) run: RunDir,
    pub binary: PathBuf,
    network: Arc<Network>,
    guests: Mutex<Vec<Guest>>,
}

impl Lab {
    pub(crate) fn new(home: &Path, run: RunDir, cache: Cache, binary: &Path) -> Result<Self> {
        let network = Arc::new(Network::create()?);
        let mirror = Mirror::start(8000, &run.path.join("mirror"))?;
        Ok(Self {
            payload: Payload::new(cache, mirror.clone(), binary),
            mirror,
            home: home.to_owned(),
            run,
            binary: binary.to_owned(),
            network,
            guests: Mutex::default(),
        })
    }

    /// Runs one step of a scenario, and reports it with its time.
    pub fn step<T>(&self, what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let value = work().with_context(|| format!("in the step \"{what}\""))?;
        println!("  {:>5.1} s  {what}", start.elapsed().as_secs_f32());
        Ok(value)
    }

    /// A new container guest, booted. It is blank but for `/usr/local/bin/nodeboot`.
    pub fn boot(&self, name: &str) -> Result<Guest> {
        let guest = self.container(name)?;
        guest.boot()?;
        Ok(guest)
    }

    /// A new container guest that has its address, and is still off.
    pub fn container(&self, name: &str) -> Result<Guest> {
        self.container_of(Debian::default(), name)
    }

    /// Like `container`, with a chosen release of Debian.
    pub fn container_of(&self, debian: Debian, name: &str) -> Result<Guest> {
        self.container_in(Subnet::First, debian, name)
    }

    /// Like `boot`, on a subnet that the others reach only through the router.
    pub fn boot_on_second_subnet(&self, name: &str) -> Result<Guest> {
        let guest = self.container_in(Subnet::Second, Debian::default(), name)?;
        guest.boot().map(|()| guest)
    }

    /// From now on the router knows no guest's pod range, as no real network does.
    pub fn route_no_pods(&self) {
        self.network.route_no_pods();
    }

    fn container_in(&self, subnet: Subnet, debian: Debian, name: &str) -> Result<Guest> {
        let cgroup = self.run.cgroup()?.child(&format!("guest-{name}"));
        self.add(
            name,
            subnet,
            Container::new(&self.payload.cache, debian, self.run.guest(name), cgroup)?,
        )
    }

    /// A new VM that has its address, and is still off. For what needs a kernel of its own.
    pub fn vm(&self, name: &str, options: VmOptions) -> Result<Guest> {
        self.add(
            name,
            Subnet::First,
            Vm::new(&self.payload, self.run.guest(name), options)?,
        )
    }

    fn add(&self, name: &str, subnet: Subnet, machine: impl Machine + 'static) -> Result<Guest> {
        let mut guests = self.guests.lock().unwrap();
        ensure!(
            guests.iter().all(|guest| guest.name() != name),
            "there is already a guest named {name}"
        );
        let guest = Guest::new(
            name,
            self.run.guest(name),
            machine,
            (Arc::clone(&self.network), subnet),
            &self.binary,
        )?;
        guests.push(guest.clone());
        Ok(guest)
    }

    pub fn guests(&self) -> Vec<Guest> {
        self.guests.lock().unwrap().clone()
    }

    /// The mirror's URL of one of Kubernetes's programs, and its hash.
    pub fn kubernetes_download(&self, program: &str) -> Result<(String, String)> {
        let path = format!("/release/v{KUBERNETES}/bin/linux/amd64/{program}");
        let sha256 = files::sha256(self.payload.kubernetes(KUBERNETES)?.join(program))?;
        Ok((self.mirror.url(&path), sha256))
    }

    /// A directory for the scenario's own files, removed when it ends.
    pub fn scratch(&self, name: &str) -> Result<PathBuf> {
        let dir = self.run.path.join("scratch").join(name);
        files::make_dir(&dir)?;
        Ok(dir)
    }

    /// The binary under test, as an operator's laptop would run it. It sees the host's files, so
    /// give `--root` to any command that changes a machine.
    pub fn nodeboot(&self) -> Command {
        isolated(&self.binary)
    }

    /// Shows the end of each guest's journal, and saves all of it in `dir`.
    pub(crate) fn dump_logs(&self, dir: &Path) -> Result<()> {
        files::remove_dir(dir)?;
        for guest in self.guests() {
            let logs = guest.logs();
            let path = dir.join(format!("{}.log", guest.name()));
            files::write(&path, &logs)?;
            let lines: Vec<_> = logs.lines().collect();
            eprintln!("\n--- {}: the end of {}", guest.name(), path.display());
            for line in &lines[lines.len().saturating_sub(25)..] {
                eprintln!("{line:.240}");
            }
        }
        Ok(())
    }
}
