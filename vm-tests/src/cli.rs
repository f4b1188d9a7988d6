//! The command line.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};

use crate::bench::{self, BENCHES};
use crate::cache::Cache;
use crate::guest::{self, container};
use crate::host::binary::Profile;
use crate::host::run_dir::RunDir;
use crate::host::sandbox::{self, Supervisor};
use crate::host::{binary, requirements};
use crate::lab::Lab;
use crate::scenarios::{self, SCENARIOS, Scenario, Suite};
use crate::{demo, files};

/// Runs nodeboot in guests with real systemd, containerd and Kubernetes.
#[derive(Parser)]
#[command(bin_name = "cargo lab")]
struct Cli {
    /// Where the lab keeps its cache, its guests' disks and the logs of failures
    #[arg(
        long,
        global = true,
        env = "NODEBOOT_LAB_HOME",
        default_value = "/var/cache/nodeboot-lab"
    )]
    home: PathBuf,
    /// The nodeboot to test, in place of a fresh build
    #[arg(long, global = true, env = "NODEBOOT_BINARY")]
    binary: Option<PathBuf>,
    /// Test the release build, which takes minutes to optimise. The benches always do
    #[arg(long, global = true)]
    release: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the scenarios
    List,
    /// Build what the scenarios run, and print the path of the nodeboot under test
    Build,
    /// Run the core scenarios, or those named
    Test {
        #[arg(value_name = "SCENARIO", value_parser = scenarios::find)]
        scenarios: Vec<&'static Scenario>,
        /// Run the extended scenarios too
        #[arg(long, conflicts_with = "scenarios")]
        all: bool,
        /// Stop at the first failure, and leave its guests up
        #[arg(long)]
        keep: bool,
    },
    /// Turn blank guests into a cluster, and run a pod on it
    Demo {
        /// Leave the cluster up
        #[arg(long)]
        keep: bool,
        /// A config to lay over every node's
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Time nodeboot beside a shell script and kubeadm: in every bench, or in those named
    Bench {
        #[arg(value_name = "BENCH", value_parser = BENCHES.map(|(name, _)| name))]
        names: Vec<String>,
    },
    /// Compare what nodeboot makes of each kOps case in DIR with what nodeup made of it
    Kops { dir: PathBuf },
    /// Open a shell, or run a command, in a guest that --keep left up
    Enter {
        guest: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Run kubectl against the cluster that --keep left up
    #[command(disable_help_flag = true)]
    Kubectl {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Remove the guests that --keep left up
    Down,
    #[command(hide = true)]
    Sandbox {
        run: PathBuf,
        name: String,
        keep: Keep,
        /// The demo's.
        config: Option<PathBuf>,
    },
    #[command(hide = true)]
    ContainerInit { dir: PathBuf },
    #[command(hide = true)]
    ContainerExec { dir: PathBuf, script: String },
    #[command(hide = true)]
    Trace {
        at: String,
        script: String,
        command: Vec<String>,
    },
}

/// When a scenario's guests stay up.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Keep {
    Never,
    OnFailure,
    Always,
}

pub fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Returns whether everything passed.
fn run(cli: Cli) -> Result<bool> {
    let home = &std::path::absolute(&cli.home)?;
    let profile = match cli.release || matches!(cli.command, Command::Bench { .. }) {
        true => Profile::Release,
        false => Profile::Quick,
    };
    let under_test = || binary_under_test(cli.binary.as_deref(), profile);
    match cli.command {
        Command::Build => {
            println!("{}", under_test()?.display());
            binary::build_last_release(home).map(|()| true)
        }
        Command::List => {
            for Scenario {
                name, suite, shows, ..
            } in SCENARIOS
            {
                println!(
                    "{name:<20}{:<10}{shows}",
                    format!("{suite:?}").to_lowercase()
                );
            }
            Ok(true)
        }
        Command::Test {
            mut scenarios,
            all,
            keep,
        } => {
            if scenarios.is_empty() {
                scenarios.extend(
                    SCENARIOS
                        .iter()
                        .filter(|scenario| all || scenario.suite == Suite::Core),
                );
            }
            if scenarios
                .iter()
                .any(|it| it.name == scenarios::FROM_RELEASE)
            {
                binary::build_last_release(home)?;
            }
            test(&supervisor(home, under_test, keep)?, &scenarios, keep)
        }
        Command::Demo { keep, config } => {
            let mut arguments = vec!["demo", if keep { "always" } else { "never" }];
            let config = config.map(std::path::absolute).transpose()?;
            if let Some(file) = &config {
                // A mistyped name should not cost a build.
                files::read(file)?;
                arguments.push(file.to_str().context("the config's path is not UTF-8")?);
            }
            supervisor(home, under_test, keep)?.run(&arguments)
        }
        Command::Bench { names } => bench(&supervisor(home, under_test, false)?, &names),
        Command::Kops { dir } => {
            let binary = under_test()?;
            requirements::become_root(Some(&binary))?;
            crate::kops::compare_all(&dir, &binary)
        }
        Command::Enter { guest, command } => {
            let run = kept(home)?;
            let shell = guest::kept_shell(&run.guest(&guest), &command)
                .with_context(|| format!("no guest named {guest} is up"))?;
            Err(sandbox::enter(&run)?.args(shell).exec().into())
        }
        Command::Kubectl { arguments } => {
            let run = kept(home)?;
            ensure!(run.kubectl().exists(), "the kept guests have no cluster");
            Err(sandbox::enter(&run)?
                .arg(run.kubectl())
                .args(arguments)
                .exec()
                .into())
        }
        Command::Down => {
            requirements::become_root(None)?;
            match sandbox::kept(home)? {
                Some(run) => sandbox::take_down(home, run)?,
                None => println!("No guests are up."),
            }
            Ok(true)
        }
        Command::Sandbox {
            run,
            name,
            keep,
            config,
        } => {
            let binary = cli.binary.context("no binary to test")?;
            let config = config.map(files::read).transpose()?;
            let steps = |lab: &Lab| match name.as_str() {
                "demo" => demo::run(lab, config.as_deref()),
                name => scenarios::steps(name)?(lab),
            };
            run_in_sandbox(home, &binary, &run, &name, keep, steps)
        }
        Command::ContainerInit { dir } => match container::init(&dir)? {},
        Command::ContainerExec { dir, script } => match container::exec(&dir, &script)? {},
        Command::Trace {
            at,
            script,
            command,
        } => std::process::exit(crate::tracer::trace(&command, &at, &script)?),
    }
}

/// Gets the binary as the invoking user, then becomes root and prepares the host.
fn supervisor(
    home: &Path,
    binary: impl FnOnce() -> Result<PathBuf>,
    will_keep: bool,
) -> Result<Supervisor> {
    requirements::check_platform()?;
    let binary = binary()?;
    requirements::become_root(Some(&binary))?;
    requirements::prepare(home)?;
    ensure!(
        !will_keep || sandbox::kept(home)?.is_none(),
        "guests from an earlier --keep are still up: remove them with `cargo lab down`"
    );
    Supervisor::new(home, &binary)
}

fn binary_under_test(given: Option<&Path>, profile: Profile) -> Result<PathBuf> {
    match given {
        Some(path) => {
            (path.canonicalize()).with_context(|| format!("cannot find {}", path.display()))
        }
        None => binary::build(profile),
    }
}

fn kept(home: &Path) -> Result<RunDir> {
    requirements::become_root(None)?;
    sandbox::kept(home)?.context("no guests are up: start some with `cargo lab demo --keep`")
}

fn test(supervisor: &Supervisor, scenarios: &[&Scenario], keep: bool) -> Result<bool> {
    let (mut passed, mut failed) = (0, Vec::new());
    for Scenario { name, .. } in scenarios {
        println!("scenario {name}");
        let start = Instant::now();
        let ok = supervisor.run(&[name, if keep { "on-failure" } else { "never" }])?;
        let result = if ok { "ok" } else { "FAILED" };
        println!(
            "scenario {name} ... {result} ({} s)\n",
            start.elapsed().as_secs()
        );
        if ok {
            passed += 1;
        } else {
            failed.push(*name);
            if keep {
                break;
            }
        }
    }
    if !failed.is_empty() {
        println!("failed: {}", failed.join(", "));
    }
    println!("{passed} passed, {} failed", failed.len());
    Ok(failed.is_empty())
}

fn bench(supervisor: &Supervisor, names: &[String]) -> Result<bool> {
    println!("On {}", bench::hardware()?);
    let mut all_ran = true;
    for (name, _) in BENCHES {
        if names.is_empty() || names.iter().any(|named| named == name) {
            println!("\nbench {name}");
            all_ran &= supervisor.run(&[&format!("bench-{name}"), "never"])?;
        }
    }
    Ok(all_ran)
}

/// Runs one scenario, inside its sandbox.
fn run_in_sandbox(
    home: &Path,
    binary: &Path,
    run: &Path,
    name: &str,
    keep: Keep,
    steps: impl FnOnce(&Lab) -> Result<()>,
) -> Result<bool> {
    // Guests' unprivileged users must be able to read what the lab makes for them.
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    let cache = Cache::open(&home.join("cache"))?;
    sandbox::isolate()?;
    let lab = Lab::new(home, RunDir::open(run)?, cache, binary)?;
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| steps(&lab)))
        .unwrap_or_else(|_| Err(anyhow::anyhow!("the scenario panicked")));
    if let Err(error) = &result {
        if let Err(error) = lab.dump_logs(&home.join("failures").join(name)) {
            eprintln!("cannot save the guests' logs: {error:#}");
        }
        eprintln!("\nerror: {error:#}");
    }
    if keep == Keep::Always || (keep == Keep::OnFailure && result.is_err()) {
        println!("\nThe guests stay up:");
        if lab.run.kubectl().exists() {
            println!("  cargo lab kubectl get nodes");
        }
        for guest in lab.guests() {
            println!("  cargo lab enter {}", guest.name());
        }
        println!("  cargo lab down");
        sandbox::linger(&lab.run, result.is_ok())?;
    }
    Ok(result.is_ok())
}
