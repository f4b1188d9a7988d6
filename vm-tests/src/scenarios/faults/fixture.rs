//! A small install, upgrade and rollback under a real systemd, and what must hold when one is cut
//! short.
//!
//! The assets are tiny, so that it can run hundreds of times.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::agent::config_file;
use crate::files;
use crate::guest::Guest;
use crate::lab::Lab;
use crate::process::{OWN_PROGRAM, Outcome, Run, isolated, quote};

const TEMPORARY: &str = ".nodeboot-tmp-";
const PLAN: &str = "nodeboot plan --check --cloud none --config /root/node.yaml";
const OBSERVE: &str = include_str!("../../../guest-files/observe.sh");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Install,
    Upgrade,
    Rollback,
}

/// In the order of one round.
pub const OPERATIONS: [Operation; 3] =
    [Operation::Install, Operation::Upgrade, Operation::Rollback];

impl Operation {
    fn command(self) -> &'static str {
        match self {
            Self::Rollback => "nodeboot rollback --cloud none --timeout 1m",
            _ => "nodeboot apply --cloud none --config /root/node.yaml --timeout 1m",
        }
    }

    /// Puts in place the config that the guest should match afterwards.
    fn preparation(self) -> String {
        let version = if self == Self::Upgrade { 2 } else { 1 };
        format!("cp /root/{version}.yaml /root/node.yaml")
    }
}

#[derive(Debug, Default, PartialEq)]
struct State {
    /// Each path's type, mode, owner, and content's hash or link's target.
    tree: BTreeMap<String, String>,
    /// For each service that runs, the inputs that it started with.
    running: BTreeSet<String>,
    /// The services that have started since the operation began, sorted.
    starts: Vec<String>,
    temporary: Vec<String>,
}

/// An operation that nothing disturbed.
pub struct Reference {
    pub steps: Vec<String>,
    pub duration: Duration,
    after: State,
}

pub struct Fixture {
    pub guest: Guest,
    blank: State,
    references: Vec<Reference>,
}

impl Fixture {
    /// Gives the guest what it has before nodeboot, and learns what each operation does.
    pub fn new(lab: &Lab, guest: Guest) -> Result<Self> {
        guest.upload(Path::new(OWN_PROGRAM), "/usr/local/bin/nodeboot-lab")?;
        for version in [1, 2] {
            guest.write(
                &format!("/root/{version}.yaml"),
                config_file(&config(lab, version)?)?,
            )?;
        }
        guest.write("/opt/site.conf", "the machine's own")?;
        guest.write(
            "/usr/lib/systemd/system/vendor.service",
            service("vendor", "${TUNING}"),
        )?;
        // Generators are most of what a reload costs.
        guest.run("rm /usr/lib/systemd/system-generators/*; touch /run/starts; systemctl daemon-reload; systemctl start vendor")?;
        let mut fixture = Self {
            guest,
            blank: State::default(),
            references: Vec::new(),
        };
        fixture.blank = fixture.observe()?;

        let mut durations = Vec::new();
        for operation in OPERATIONS {
            let start = Instant::now();
            fixture.attempt(operation, "")?.success("nodeboot")?;
            durations.push(start.elapsed());
        }
        fixture.reset()?;
        for (operation, duration) in OPERATIONS.into_iter().zip(durations) {
            let steps = fixture
                .attempt_traced(operation, "", "")?
                .success("nodeboot")?;
            ensure!(
                steps.contains("ask systemd for"),
                "the tracer saw no call to systemd: {steps}"
            );
            let (steps, after) = (
                steps.lines().map(String::from).collect(),
                fixture.observe()?,
            );
            let expected: &[&str] = match operation {
                Operation::Upgrade => &["app 2 2 2 2", "extra 2", "vendor tuned"],
                _ => &["app 1 1 1 1 dropped", "vendor"],
            };
            ensure!(
                after.running.iter().eq(expected),
                "{operation:?} left {after:#?}"
            );
            fixture.references.push(Reference {
                steps,
                duration,
                after,
            });
        }
        let [installed, _, returned] =
            OPERATIONS.map(|operation| &fixture.reference(operation).after.tree);
        ensure!(
            installed == returned,
            "{installed:#?} came back as {returned:#?}"
        );
        fixture.reset().map(|()| fixture)
    }

    pub fn reference(&self, operation: Operation) -> &Reference {
        &self.references[operation as usize]
    }

    /// Begins the operation, with `wrapper` before its command.
    pub fn attempt(&self, operation: Operation, wrapper: &str) -> Result<Outcome> {
        let (preparation, command) = (operation.preparation(), operation.command());
        self.guest.try_run(&format!(
            "{preparation}; : >/run/starts; {wrapper} {command} || exit"
        ))
    }

    /// Begins the operation, and runs `fault` right after `step`. Standard output has the steps made.
    pub fn attempt_traced(&self, operation: Operation, step: &str, fault: &str) -> Result<Outcome> {
        self.attempt(
            operation,
            &format!("nodeboot-lab trace {} {} --", quote(step), quote(fault)),
        )
    }

    /// Runs the operation's command again.
    pub fn repeat(&self, operation: Operation) -> Result<Outcome> {
        let mut outcome = self.guest.try_run(operation.command())?;
        // A rollback that was cut short after its last step has nothing left to do.
        if operation == Operation::Rollback
            && outcome.stderr.contains("no good generation before 1")
        {
            outcome.code = Some(0);
        }
        Ok(outcome)
    }

    /// Every path must be as it was before the operation, or as it will be after it.
    pub fn expect_nothing_torn(&self, operation: Operation) -> Result<()> {
        let before = match (operation as usize).checked_sub(1) {
            Some(previous) => &self.references[previous].after.tree,
            None => &self.blank.tree,
        };
        let (now, after) = (self.observe()?.tree, &self.reference(operation).after.tree);
        for path in now.keys().chain(before.keys()) {
            let [now, old, new] = [&now, before, after].map(|tree| tree.get(path));
            // A new directory is private until it has its owner.
            let is_being_made = old.is_none() && now.is_some_and(|now| now.starts_with("d 700"));
            ensure!(
                now == old || now == new || is_being_made,
                "{path} is {now:?}, neither the old {old:?} nor the new {new:?}"
            );
        }
        Ok(())
    }

    /// The same command again must end as if nothing had happened, with each restart made once.
    pub fn expect_to_finish(&self, operation: Operation) -> Result<()> {
        let log = self.repeat(operation)?;
        let said = log.stderr.clone();
        log.success("the next run")?;
        let expected = &self.reference(operation).after;
        let check = || {
            let starts = self.expect_state(expected)?.starts;
            ensure!(
                starts == expected.starts,
                "the starts were {starts:?}, not {:?}",
                expected.starts
            );
            self.guest.run(PLAN).map(drop)
        };
        check().with_context(|| format!("the next run said:\n{said}"))
    }

    /// An upgrade that was cut short is given up for the old config.
    pub fn expect_to_abandon_upgrade(&self) -> Result<()> {
        self.attempt(Operation::Install, "")?
            .success("the old config")?;
        self.expect_state(&self.reference(Operation::Install).after)?;
        self.guest.run(PLAN).map(drop)
    }

    /// Takes everything away again, which shows that nodeboot has lost track of nothing.
    pub fn reset(&self) -> Result<()> {
        self.guest.run("nodeboot reset --yes --cloud none")?;
        self.expect_state(&self.blank)
            .context("after `reset`")
            .map(drop)
    }

    fn expect_state(&self, expected: &State) -> Result<State> {
        let now = self.observe()?;
        for path in now.tree.keys().chain(expected.tree.keys()) {
            let (found, wanted) = (now.tree.get(path), expected.tree.get(path));
            ensure!(found == wanted, "{path} is {found:?}, not {wanted:?}");
        }
        ensure!(now.temporary.is_empty(), "{:?} are left", now.temporary);
        ensure!(
            now.running == expected.running,
            "the services run with {:?}, not {:?}",
            now.running,
            expected.running
        );
        Ok(now)
    }

    fn observe(&self) -> Result<State> {
        let mut state = State::default();
        for line in self.guest.run(OBSERVE)?.lines() {
            let (kind, rest) = line.split_once(' ').context("a line without a kind")?;
            match kind {
                "running" => drop(state.running.insert(rest.into())),
                "started" => state.starts.push(rest.into()),
                _ if rest.contains(TEMPORARY) => state.temporary.push(rest.into()),
                "path" => {
                    let (path, about) = rest.split_once(' ').context("a path alone")?;
                    state.tree.insert(path.into(), about.into());
                }
                hash => {
                    let path = rest.trim_start();
                    match state.tree.get_mut(path) {
                        Some(about) => about.push_str(hash),
                        None => ensure!(
                            path.ends_with(hash),
                            "{path} in the cache has the hash {hash}"
                        ),
                    }
                }
            }
        }
        Ok(state)
    }
}

/// A service that notes, before it counts as started, the `inputs` that it has.
fn service(name: &str, inputs: &str) -> String {
    format!(
        "[Unit]\nStartLimitIntervalSec=0\n[Service]\nRuntimeDirectory=service-{name}\n\
         ExecStartPre=sh -c 'echo {name} {inputs} >/run/service-{name}/inputs; echo {name} >>/run/starts'\n\
         ExecStart=sleep infinity\n[Install]\nWantedBy=multi-user.target\n"
    )
}

/// Between the two versions, each kind of thing is changed, added and dropped.
fn config(lab: &Lab, version: u32) -> Result<Value> {
    let tree = lab.scratch(&format!("app-{version}"))?;
    files::write(tree.join("bin/version"), version.to_string())?;
    files::write(tree.join(format!("only-{version}/data")), "data")?;
    files::symlink(format!("only-{version}"), tree.join("current"))?;
    let archive = lab.scratch("archives")?.join(version.to_string());
    isolated("tar")
        .arg("-czf")
        .arg(&archive)
        .arg("-C")
        .arg(&tree)
        .arg(".")
        .run()?;
    let asset = |name: &str, content: Vec<u8>| {
        let path = format!("/{name}-{version}");
        let url = lab.mirror.publish(&path, content)?;
        let sha256 = files::sha256(lab.mirror.published(&path))?;
        anyhow::Ok(json!({"name": name, "urls": [url], "sha256": sha256}))
    };
    let mut app = asset("app", std::fs::read(archive)?)?;
    app["extract"] = json!({"to": "/opt/app"});
    // Longer than a page, so that it can be half written.
    let mut tool = asset("tool", format!("{version:<9000}").into())?;
    tool["install"] = json!({"path": "/opt/tool", "mode": "0755"});

    let inputs = format!(
        "{version} `cat /opt/app/bin/version` `cat /opt/tool` `cat /opt/site.conf` ${{TUNING}}"
    );
    let dropin = |value: &str| json!([{"name": "tuning", "content": format!("[Service]\nEnvironment=TUNING={value}\n")}]);
    let mut units = vec![json!({
        "name": "app.service", "content": service("app", &inputs), "enabled": true,
        "restartOn": ["/opt/app", "/opt/tool", "/opt/site.conf"],
    })];
    match version {
        1 => units[0]["dropins"] = dropin("dropped"),
        _ => units.extend([
            json!({"name": "extra.service", "content": service("extra", "2"), "enabled": true}),
            json!({"name": "vendor.service", "dropins": dropin("tuned")}),
        ]),
    }
    Ok(json!({
        "assets": [app, tool],
        "files": [
            {"path": "/opt/site.conf", "content": version.to_string(), "mode": "0640"},
            {"path": format!("/opt/etc-{version}/key"), "content": "secret", "mode": "0600"},
        ],
        "units": units,
    }))
}
