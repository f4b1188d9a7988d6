//! `nodeboot cluster`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::json;

use super::flags::Globals;
use super::{Exit, confirm, output, publish};
use crate::config::{Document, Problems, schema};
use crate::engine::report::Status;
use crate::host::{Root, fs};
use crate::inventory::backup::{self, Backup};
use crate::inventory::definition::Definition;
use crate::inventory::observation::{self, Plan, Workstation};
use crate::inventory::plan::{Action, Step};
use crate::inventory::remote::Remote;
use crate::inventory::removal::{self, Absence};
use crate::inventory::{Binaries, Decryption, Encryption, Locking, apply, host_side, keys};
use crate::logging::printable;
use crate::net::Deadline;
use crate::setup::keys::Directory;
use crate::types::{DnsName, Location, Mode};

const DEFAULT_FILE: &str = "cluster.yaml";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what apply would do. It changes nothing, on any machine
    Plan {
        /// Exit with 3 if there is something to do
        #[arg(long)]
        check: bool,
        #[command(flatten)]
        flags: ArrivalFlags,
    },
    /// Make the cluster match its file: create, grow, change, upgrade or shrink it
    Apply {
        #[command(flatten)]
        yes: Yes,
        #[command(flatten)]
        flags: ArrivalFlags,
    },
    /// Drain a host, take it out of the cluster and reset it
    Remove {
        /// The name of the host's Node
        host: DnsName,
        /// Its machine is gone for good. This is refused if it answers
        #[arg(long)]
        lost: bool,
        #[command(flatten)]
        yes: Yes,
        #[command(flatten)]
        access: Access,
    },
    /// Write one encrypted file with a snapshot, the keys and the configs
    Backup {
        /// An earlier backup there is replaced
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// Encrypt to this public key from age-keygen. Repeatable
        /// [default: a passphrase, from the terminal or NODEBOOT_PASSPHRASE]
        #[arg(long, value_name = "KEY")]
        recipient: Vec<String>,
        #[command(flatten)]
        access: Access,
    },
    /// Bring the cluster back from a backup, on blank control-plane hosts
    Restore {
        /// The backup
        #[arg(long, value_name = "FILE")]
        from: PathBuf,
        /// The file with a private key that the backup is encrypted to. Repeatable
        #[arg(long, value_name = "FILE")]
        identity: Vec<PathBuf>,
        #[command(flatten)]
        yes: Yes,
        #[command(flatten)]
        flags: ArrivalFlags,
    },
    /// Report every problem in a cluster file, without contacting any host
    Validate,
    /// Print the cluster file's JSON Schema, for editors
    Schema,
}

#[derive(clap::Args)]
pub struct Access {
    /// The directory for the cluster's keys and its kubeconfig [default: beside the cluster file, as
    /// cluster.secrets is beside cluster.yaml]
    #[arg(long, value_name = "DIR")]
    secrets: Option<PathBuf>,
    /// ssh's config, in place of ~/.ssh/config
    #[arg(long, value_name = "FILE")]
    ssh_config: Option<PathBuf>,
}

/// What the commands need that bring hosts in.
#[derive(clap::Args)]
pub struct ArrivalFlags {
    #[command(flatten)]
    access: Access,
    /// nodeboot for the hosts of one architecture. Repeatable [default: this binary, and a
    /// nodeboot-linux-ARCH beside it]
    #[arg(long, value_name = "FILE")]
    binary: Vec<PathBuf>,
    /// Trust checksums that come over plain HTTP, which anybody on the network could forge
    #[arg(long)]
    allow_http: bool,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Yes {
    /// Remove a host that is missing from the file without asking
    #[arg(long, short)]
    yes: bool,
}

impl Yes {
    fn confirm_removal(self, hosts: &[&DnsName]) -> Result<()> {
        let names = Vec::from_iter(hosts.iter().map(|it| &***it)).join(", ");
        let consequence =
            format!("This drains and resets these machines, which the file no longer has: {names}");
        if !hosts.is_empty() && !self.yes && !confirm::asked(&consequence) {
            bail!(Problems::one(format!(
                "nothing was removed; to remove {names}, type yes on a terminal or pass --yes"
            )));
        }
        Ok(())
    }
}

impl ArrivalFlags {
    async fn prepare(&self, globals: &Globals) -> Result<(Binaries, Locking)> {
        let (machine, allow_http) = (globals.machine().await?, self.allow_http);
        Ok((
            Binaries::find(&self.binary)?,
            Locking {
                machine,
                allow_http,
            },
        ))
    }
}

pub async fn remote(globals: &Globals) -> Result<Exit> {
    let machine = globals.existing_node().await?;
    host_side::serve(&machine, globals.node_flags())
        .await
        .map(|()| Exit::Done)
}

pub async fn run(globals: &Globals, command: Command) -> Result<Exit> {
    if !globals.machine().await?.root.is_live()
        && !matches!(command, Command::Validate | Command::Schema)
    {
        bail!(Problems::one(
            "this works on the hosts of the cluster file, and takes no --root"
        ));
    }
    let work = Box::pin(dispatch(globals, command));
    globals
        .deadline()
        .bound(
            "working on the cluster; the next run goes on from here",
            work,
        )
        .await?
}

async fn dispatch(globals: &Globals, command: Command) -> Result<Exit> {
    match command {
        Command::Plan { check, flags } => {
            let station = workstation(globals, &flags.access).await?;
            let (binaries, locking) = flags.prepare(globals).await?;
            let plan = observation::observe(&station, &binaries, &locking)
                .await?
                .plan;
            let text = match plan.is_done() && plan.unreachable.is_empty() {
                true => "The cluster matches the file.
"
                .into(),
                false => describe(&plan),
            };
            finish(globals, &plan, !check || plan.is_done(), &text)
        }
        Command::Apply { yes, flags } => {
            let station = workstation(globals, &flags.access).await?;
            converge(globals, &station, yes, &flags.prepare(globals).await?).await
        }
        Command::Remove {
            host,
            lost,
            yes,
            access,
        } => {
            let station = workstation(globals, &access).await?;
            let absence = if lost {
                Absence::Lost
            } else {
                Absence::Unexplained
            };
            let behind =
                removal::remove(&station, &host, absence, || yes.confirm_removal(&[&host])).await?;
            let mut text = format!("{host} has been removed.\n");
            if station.definition.file.host(&host).is_some() {
                text += "Take it out of the cluster file, or the next apply joins it again.\n";
            }
            output::either(
                globals.json,
                &json!({"removed": host, "behind": behind}),
                &(text + &describe_behind(&behind)),
            )?;
            Ok(if behind.is_empty() {
                Exit::Done
            } else {
                Exit::Pending
            })
        }
        Command::Backup {
            out,
            recipient,
            access,
        } => {
            let (station, path) = (
                workstation(globals, &access).await?,
                Root::live().follow(std::path::absolute(&out)?)?,
            );
            backup::check_destination(&path)?;
            let host = &backup::back_up(&station, &path, &Encryption::new(&recipient)?)
                .await?
                .name;
            let text = format!("Wrote {}, with a snapshot from {host}.\n", out.display());
            output::either(globals.json, &json!({"backup": out, "host": host}), &text)
        }
        Command::Restore {
            from,
            identity,
            yes,
            flags,
        } => {
            let backup = Backup::read(&from, &Decryption(identity))?;
            log::info!("the backup was taken at {}", backup.taken);
            let default = std::path::absolute(DEFAULT_FILE)?;
            if !globals.has_config() && !default.exists() {
                fs::write(&default, backup.cluster_file.as_bytes(), Mode::PRIVATE)?;
                log::info!("wrote {DEFAULT_FILE} from the backup");
            }
            let (station, tools) = (
                workstation(globals, &flags.access).await?,
                flags.prepare(globals).await?,
            );
            backup::restore(&station, backup, &tools.0, &tools.1).await?;
            converge(globals, &station, yes, &tools).await
        }
        Command::Validate => {
            let object = json!({"status": "done", "problems": [], "warnings": definition(globals).await?.warnings});
            output::either(globals.json, &object, "The cluster file is valid.\n")
        }
        Command::Schema => output::json(&schema::of_cluster_file()).map(|()| Exit::Done),
    }
}

async fn definition(globals: &Globals) -> Result<Definition> {
    let mut documents = globals
        .documents(&globals.machine().await?, Deadline::NEVER)
        .await?;
    if !globals.has_config() {
        let missing = || {
            Problems::one(format!(
                "there is no {DEFAULT_FILE} here; name the cluster file with --config"
            ))
        };
        let bytes = fs::read(DEFAULT_FILE.as_ref())?.ok_or_else(missing)?;
        documents.push(Document {
            name: DEFAULT_FILE.into(),
            bytes,
        });
    }
    let definition = Definition::parse(documents)?;
    definition
        .warnings
        .iter()
        .for_each(|warning| log::warn!("{warning}"));
    Ok(definition)
}

async fn workstation(globals: &Globals, access: &Access) -> Result<Workstation> {
    let definition = definition(globals).await?;
    let first = match globals.has_config() {
        true => globals.locations(&Root::live())?.swap_remove(0).location,
        false => Location::Path(DEFAULT_FILE.into()),
    };
    let secrets = match (&access.secrets, first) {
        (Some(dir), _) => dir.clone(),
        (None, Location::Path(file)) if !file.starts_with("/dev") => file.with_extension("secrets"),
        (None, _) => bail!(Problems::one(
            "name a directory for the cluster's keys with --secrets"
        )),
    };
    if let Some(path) = access.ssh_config.as_deref().filter(|it| !Path::exists(it)) {
        bail!(Problems::one(format!(
            "--ssh-config: there is no {}",
            path.display()
        )));
    }
    Ok(Workstation {
        secrets: Directory(std::path::absolute(secrets)?),
        remote: Remote::new(access.ssh_config.clone(), globals.node_flags()),
        definition,
    })
}

async fn converge(
    globals: &Globals,
    station: &Workstation,
    yes: Yes,
    (binaries, locking): &(Binaries, Locking),
) -> Result<Exit> {
    let observed = observation::observe(station, binaries, locking).await?;
    if !globals.json {
        output::print(&describe(&observed.plan))?;
    }
    let leaving = observed
        .plan
        .steps
        .iter()
        .filter(|it| it.action.needs_confirmation());
    yes.confirm_removal(&Vec::from_iter(leaving.map(|it| &it.host)))?;
    let mut done = observed.plan.clone();
    let left = apply::apply(station, observed, binaries, locking).await?;
    let state = match (
        left.is_done() && left.unreachable.is_empty(),
        done.is_done(),
    ) {
        (true, true) => "The cluster matches the file, and nothing has changed.".into(),
        (true, false) => "The cluster matches the file.".into(),
        (false, _) if left.is_done() => {
            "The cluster matches the file on the hosts that answer.".into()
        }
        (false, _) => format!(
            "Left to do:
{}The cluster does not match the file yet.",
            describe(&left)
        ),
    };
    let kubeconfig = keys::kubeconfig(&station.secrets);
    let text = format!(
        "{state} Use it with:
  kubectl --kubeconfig {} get nodes
",
        kubeconfig.display()
    );
    let is_done = left.is_done();
    (done.unreachable, done.behind) = (left.unreachable, left.behind);
    finish(globals, &done, is_done, &text)
}

/// An unreachable host fails the command, once the rest is done.
fn finish(globals: &Globals, plan: &Plan, is_done: bool, text: &str) -> Result<Exit> {
    (plan.unreachable.iter())
        .for_each(|(host, cause)| log::error!("{host} was left as it is: {cause}"));
    let (status, exit) = match (plan.unreachable.is_empty(), is_done) {
        (false, _) => (Status::Failed, Exit::Failed),
        (true, false) => (Status::Pending, Exit::Pending),
        (true, true) => (Status::Done, Exit::Done),
    };
    let mut object = json!(plan);
    object["status"] = json!(status);
    output::either(globals.json, &object, text).map(|_| exit)
}

fn describe_behind(hosts: &[String]) -> String {
    String::from_iter(
        hosts
            .iter()
            .map(|host| format!("wait for {host} to take the published config\n")),
    )
}

fn describe(plan: &Plan) -> String {
    let line = |Step { action, host }: &Step| {
        let what = match action {
            Action::Bootstrap => format!("start a new cluster on {host}"),
            Action::FinishRemoval => format!("finish removing {host}"),
            Action::Reconnect => format!("reconnect {host} to the control plane"),
            Action::Replace => format!("join {host} again, whose machine is blank"),
            Action::Join => format!("join {host}"),
            Action::Remove => format!("remove {host}, which is missing from the file"),
            Action::Move => format!("remove {host}, and join it on another machine"),
        };
        let destinations = Vec::from_iter(plan.destinations[host].iter().map(|it| &**it));
        format!(
            "{what} ({})
",
            destinations.join(", then ")
        )
    };
    let mut text = String::from_iter(plan.steps.iter().map(line));
    if let Some(config) = &plan.config {
        for change in &config.layers {
            text += &format!(
                "publish cluster:{}\n{}",
                change.layer,
                publish::coloured(change.diff.as_deref().unwrap_or_default())
            );
        }
        text += &format!("Class: {}\n", config.class);
        text.extend(
            config
                .reasons
                .iter()
                .map(|it| format!("  {}\n", printable(it))),
        );
    }
    text += &describe_behind(&plan.behind);
    if !plan.unmanaged.is_empty() {
        text += &format!(
            "Not in the file, and left in the cluster: {}\n",
            output::count(plan.unmanaged.len(), "node")
        );
    }
    text
}
