//! The command line: each command parses its flags, calls the library and prints.

mod adopt;
mod apply;
mod bake;
mod bundle;
mod cluster;
mod config_commands;
mod confirm;
mod coordinator;
mod credentials;
mod doctor;
mod etcd;
mod flags;
pub mod go_flags;
mod init;
mod install;
mod kubeadm;
mod kubeconfig_flag;
mod node_commands;
mod nodeup;
mod output;
mod pack;
mod plan;
mod publish;
mod reset;
mod rollout;
mod rotation;
mod status;
mod token;
mod unit_commands;
mod up;
mod user_data;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use nix::sys::stat::{Mode, umask};

use crate::config::schema;
use crate::host::fs::At;
use crate::logging;
use crate::setup::{self, lock_file, signing};
use flags::Globals;

/// As the main thread has. In a debug build, the daemon's task overflows the usual 2 MiB.
const STACK_BYTES: usize = 8 << 20;

/// Turns a plain Linux instance into a Kubernetes node, and keeps it one.
#[derive(Parser)]
#[command(name = "nodeboot", version)]
#[command(
    after_help = "Exit codes: 0 done, 1 failed, 2 bad usage or bad config, 3 changes pending."
)]
struct Cli {
    #[command(flatten)]
    globals: Globals,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make this machine a cluster of one node, which others can join
    Up(crate::delivery::up::Args),
    /// Make this machine a node of a cluster that up made
    Join(crate::delivery::join::Args),
    /// Take over a running worker that kubeadm made, or hand it back
    Adopt(adopt::Args),
    /// Stand in for `kubeadm join` on a worker
    #[command(subcommand)]
    Kubeadm(kubeadm::Command),
    /// Create, change, back up and restore a whole cluster from one file, over SSH
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// What `cluster` runs on a host
    #[command(hide = true)]
    Remote,
    /// Make the machine match the config
    Apply(apply::Args),
    /// Show what apply would change, without changing or downloading anything
    Plan(plan::Args),
    /// Report every problem in a config
    Validate,
    /// Show what state the node is in, and where its last boot's time went
    Status,
    /// Name what is wrong with the node, and the fix. Exits 1 if something is
    Doctor,
    /// Write a redacted archive for a bug report
    Bundle(bundle::Args),
    /// Return to the last good generation
    Rollback(flags::Force),
    /// Stop the daemon from changing the node
    Pause(node_commands::Pause),
    /// Let the daemon change the node again
    Resume,
    /// Undo the node, after confirmation
    Reset(reset::Args),
    /// Renew certificates
    #[command(subcommand)]
    Certs(node_commands::Certs),
    /// Turn the config's versions into URLs and hashes
    Lock(lock_file::Args),
    /// Create a cluster's keys and its nodes' configs
    Init(Box<setup::init::Args>),
    /// Collect every download and image that a cluster needs, for machines with no internet
    Pack(setup::pack::Args),
    /// List the container images that a cluster needs
    Images(setup::new_cluster::Options),
    /// Make, list and delete join tokens
    #[command(subcommand)]
    Token(token::Command),
    /// Print a short-lived kubeconfig for a user
    Kubeconfig(credentials::Kubeconfig),
    /// Rotate the cluster's CAs and its service-account key
    #[command(subcommand)]
    Ca(rotation::Ca),
    /// Rotate the key that encrypts Secrets
    #[command(subcommand)]
    Secrets(rotation::Secrets),
    /// Run the service that manages the node
    Daemon,
    /// Operate etcd, on a control-plane node
    #[command(subcommand)]
    Etcd(etcd::Command),
    /// Get kubelet's certificate by the instance's identity, unless it has one. kubelet's unit runs this
    Enrol,
    /// Run the loopback balancer's service
    Balance {
        /// The file that lists the API servers
        settings: PathBuf,
    },
    /// Sign a config, so that nodes can refuse any other
    Sign(signing::Args),
    /// Validate, lock and sign a config, and put it where nodes follow it
    Publish(publish::Args),
    /// Act on a change to the fleet
    #[command(subcommand)]
    Rollout(rollout::Command),
    /// List each node's pool, versions, generation and health, and what it waits for
    Nodes(kubeconfig_flag::KubeconfigFlag),
    /// Coordinate rollouts on a cluster whose control plane nodeboot does not run
    ///
    /// --config names a file with the keys of `controlPlane.rollout`.
    Coordinator(coordinator::Args),
    /// Print user data that fetches nodeboot and runs install
    UserData(user_data::Args),
    /// Install and start the units that apply the config at every boot
    Install(install::Args),
    /// Put what the config downloads into a machine image, and seal the image
    Bake(bake::Args),
    /// Stand in for kOps's nodeup, with its flags
    Nodeup(nodeup::Args),
    /// What the units of install run
    #[command(hide = true)]
    Boot { step: unit_commands::Step },
    /// What the units of disks run
    #[command(hide = true)]
    Disk {
        /// The file that describes the disk
        settings: PathBuf,
    },
    /// Write the man pages into a directory, for packages
    #[command(hide = true)]
    Man { dir: PathBuf },
    /// Print the config's JSON Schema, for editors
    Schema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    Pending = 3,
}

pub fn main() -> ExitCode {
    let Cli { globals, command } =
        Cli::parse_from(go_flags::rewritten(std::env::args_os().collect()));
    logging::start(globals.log_level());
    // Directories that nodeboot creates must not depend on who started it.
    umask(Mode::from_bits_truncate(0o022));
    match command {
        Command::Daemon | Command::Coordinator(_) => crate::host::heap::keep_small(),
        _ => crate::host::heap::limit_heaps(),
    }
    let outcome = tokio::runtime::Builder::new_multi_thread()
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
        .map_err(Into::into)
        .and_then(|runtime| {
            let outcome = runtime.block_on(run(&globals, command));
            // A read from standard input may be blocked still.
            runtime.shutdown_background();
            outcome
        });
    let exit = outcome.unwrap_or_else(|error| output::failure(&error, globals.json));
    ExitCode::from(exit as u8)
}

async fn run(globals: &Globals, command: Command) -> Result<Exit> {
    match command {
        Command::Up(args) => up::up(globals, &args).await,
        Command::Join(args) => up::join(globals, &args).await,
        Command::Adopt(args) => adopt::run(globals, args).await,
        Command::Kubeadm(command) => kubeadm::run(globals, command).await,
        Command::Cluster(command) => cluster::run(globals, command).await,
        Command::Remote => cluster::remote(globals).await,
        Command::Pack(args) => pack::pack(globals, &args).await,
        Command::Images(options) => pack::images(globals, &options).await,
        Command::Apply(args) => apply::run(globals, args).await,
        Command::Plan(args) => plan::run(globals, args).await,
        Command::Validate => config_commands::validate(globals).await,
        Command::Status => status::run(globals).await,
        Command::Doctor => doctor::run(globals).await,
        Command::Bundle(args) => bundle::run(globals, args).await,
        Command::Rollback(force) => node_commands::rollback(globals, force).await,
        Command::Pause(args) => node_commands::pause(globals, args).await,
        Command::Resume => node_commands::resume(globals).await,
        Command::Reset(args) => reset::run(globals, args).await,
        Command::Certs(command) => node_commands::certs(globals, command).await,
        Command::Lock(args) => config_commands::lock(globals, args).await,
        Command::Init(args) => init::run(globals, &args).await,
        Command::Token(command) => token::run(globals, command).await,
        Command::Kubeconfig(args) => credentials::kubeconfig(globals, args).await,
        Command::Ca(command) => rotation::ca(globals, command).await,
        Command::Secrets(command) => rotation::secrets(globals, command).await,
        Command::Daemon => unit_commands::daemon(globals).await,
        Command::Etcd(command) => etcd::run(globals, command).await,
        Command::Enrol => unit_commands::enrol(globals).await,
        Command::Balance { settings } => unit_commands::balance(settings).await,
        Command::Sign(args) => config_commands::sign(globals, &args),
        Command::Publish(args) => publish::run(globals, args).await,
        Command::Nodes(cluster) => rollout::nodes(globals, cluster).await,
        Command::Rollout(command) => rollout::run(globals, command).await,
        Command::Coordinator(args) => coordinator::run(globals, args).await,
        Command::UserData(args) => user_data::run(globals, args).await,
        Command::Install(args) => install::run(globals, args).await,
        Command::Bake(args) => bake::run(globals, args).await,
        Command::Nodeup(args) => nodeup::run(globals, args).await,
        Command::Boot { step } => unit_commands::boot(globals, step).await,
        Command::Disk { settings } => unit_commands::disk(globals, &settings).await,
        Command::Man { dir } => {
            clap_mangen::generate_to(Cli::command(), &dir).at("write into", &dir)?;
            Ok(Exit::Done)
        }
        Command::Schema => output::json(&schema::of_node_config()).map(|()| Exit::Done),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "nodeboot", &mut script);
            output::print(&String::from_utf8_lossy(&script))?;
            Ok(Exit::Done)
        }
    }
}
