//! A real Prometheus evaluates the shipped alert rules on a cluster's metrics.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::cluster::Fleet;
use crate::cluster::fleet::Layout;
use crate::emulators::{self, curl};
use crate::files;
use crate::lab::Lab;
use crate::process::Run;
use crate::wait::wait_for;

const RULES: &str = include_str!("../../../packaging/prometheus/alerts.yaml");
const RULE_TESTS: &str = include_str!("../../../packaging/prometheus/alerts.test.yaml");
const PORT: u16 = 9090;
const STORE: &str = "/var/lib/etcd-snapshots";

pub fn rules(lab: &Lab) -> Result<()> {
    lab.step("`promtool test rules` passes", || {
        let dir = lab.scratch("promtool")?;
        files::write(dir.join("alerts.yaml"), RULES)?;
        files::write(dir.join("alerts.test.yaml"), RULE_TESTS)?;
        let mut promtool = lab
            .payload
            .debian_tools(&["promtool"])?
            .command("usr/bin/promtool");
        promtool
            .args(["test", "rules"])
            .arg(dir.join("alerts.test.yaml"))
            .run()
            .map(drop)
    })
}

pub fn run(lab: &Lab) -> Result<()> {
    let layout = Layout {
        peers: &["b", "c"],
        workers: 1,
        shared: json!({"daemon": {"listen": "0.0.0.0:6446"}}),
        control_plane: json!({"etcd": {"snapshots": {"interval": "20s"}}}),
        ..Layout::default()
    };
    let fleet = Fleet::start(lab, layout)?;
    lab.step(
        "Prometheus scrapes every node, and has every metric that a rule uses",
        || {
            start_prometheus(lab, &fleet)?;
            let words = RULES.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
            let metrics = BTreeSet::from_iter(words.filter(|it| it.starts_with("nodeboot_")));
            wait_for("all are there", 60, || {
                ensure!(
                    query("up == 1")?.len() == fleet.nodes().count(),
                    "{:?}",
                    query("up")?
                );
                for metric in &metrics {
                    ensure!(!query(metric)?.is_empty(), "there is no {metric}");
                }
                Ok(())
            })
        },
    )?;
    lab.step(
        "a healthy cluster has no alert, not even a pending one",
        || {
            wait_for(
                "the rules have been evaluated for 30 s without one",
                120,
                || {
                    let evaluated = query("count_over_time(lab_marker[30s]) > 10")?;
                    let alerts = query("count_over_time(ALERTS[30s])")?;
                    ensure!(!evaluated.is_empty() && alerts.is_empty(), "{alerts:?}");
                    Ok(())
                },
            )
        },
    )?;

    let first = &fleet.control_plane;
    lab.step(
        "a read-only store fires its alert, which ends with the cause",
        || {
            first.run(&format!("mount --bind -o ro {STORE} {STORE}"))?;
            expect_firing(&["NodebootSnapshotsFailing"])?;
            let instance = &query("ALERTS{alertstate='firing'}")?[0]["metric"]["instance"];
            ensure!(
                *instance == format!("{}:6446", first.address()),
                "{instance}"
            );
            first.run(&format!("umount {STORE}"))?;
            expect_firing(&[])
        },
    )?;
    lab.step("lost quorum fires its alert", || {
        fleet.peers.iter().try_for_each(|peer| peer.cut_power())?;
        expect_firing(&["NodebootEtcdNoQuorum"])
    })
}

fn start_prometheus(lab: &Lab, fleet: &Fleet) -> Result<()> {
    let dir = lab.scratch("prometheus")?;
    let targets = Vec::from_iter(fleet.nodes().map(|node| format!("{}:6446", node.address())));
    let config = json!({
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": ["alerts.yaml", "marker.yaml"],
        "scrape_configs": [{"job_name": "nodeboot", "static_configs": [{"targets": targets}]}],
    });
    // It shows that rules are evaluated at all.
    let marker = json!({"groups": [{"name": "lab", "rules": [{"record": "lab_marker", "expr": "vector(1)"}]}]});
    files::write(dir.join("prometheus.yaml"), config.to_string())?;
    files::write(dir.join("marker.yaml"), marker.to_string())?;
    files::write(dir.join("alerts.yaml"), RULES)?;
    let mut prometheus = lab
        .payload
        .debian_tools(&["prometheus"])?
        .command("usr/bin/prometheus");
    prometheus
        .arg(format!(
            "--config.file={}",
            dir.join("prometheus.yaml").display()
        ))
        .arg(format!(
            "--storage.tsdb.path={}",
            dir.join("data").display()
        ))
        .arg(format!("--web.listen-address=:{PORT}"));
    emulators::start(lab, PORT, &mut prometheus).map(drop)
}

fn query(expression: &str) -> Result<Vec<Value>> {
    let mut request = curl("POST", &format!("{}/api/v1/query", emulators::url(PORT)));
    let answer: Value = serde_json::from_str(
        &request
            .args(["--data-urlencode", &format!("query={expression}")])
            .run()?,
    )?;
    answer["data"]["result"]
        .as_array()
        .cloned()
        .with_context(|| answer.to_string())
}

fn expect_firing(names: &[&str]) -> Result<()> {
    wait_for(&format!("exactly {names:?} fire"), 300, || {
        let firing = query("ALERTS{alertstate='firing'}")?;
        let firing = Vec::from_iter(firing.iter().map(|it| &it["metric"]["alertname"]));
        ensure!(json!(firing) == json!(names), "{firing:?} do");
        Ok(())
    })
}
