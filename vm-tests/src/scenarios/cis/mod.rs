//! A cluster from `up` and `join` against the CIS benchmark, without and with `hardening: cis`.

mod checks;
mod effects;
mod node;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use self::checks::Check;
use self::effects::Limits;
use crate::agent::config_file;
use crate::cluster::quick_start::{self, expect_reach, serve};
use crate::guest::Guest;
use crate::lab::Lab;
use crate::wait::{in_parallel, wait_for};

const PAGE: &str = include_str!("../../../../docs/reference/cis.md");

pub fn run(lab: &Lab) -> Result<()> {
    lab.route_no_pods();
    let guests = in_parallel(["a", "w1"], |name| lab.boot(name))?;
    let (first, worker) = (&guests[0], &guests[1]);
    let kubectl = lab.step("a cluster with default settings runs a workload", || {
        let mut sections = quick_start::sections(lab)?;
        sections["daemon"] =
            json!({"pollInterval": "2s", "checkInterval": "2s", "healthyFor": "6s"});
        let printed = first.type_in(&quick_start::up_command(lab, first, &sections)?)?;
        worker.type_in(&quick_start::join_line(&printed)?)?;
        let kubectl = quick_start::kubectl(lab, first)?;
        serve(&kubectl, worker)?;
        expect_reach(&kubectl, worker, worker)?;
        Ok(kubectl)
    })?;
    lab.step("it fails only the checks that the manual lists", || {
        expect_score(first, worker, Column::Default, 53)
    })?;
    lab.step(
        "etcd's user, the ciphers and the audit log are real",
        || {
            effects::etcd_is_confined(first)?;
            effects::weak_ciphers_are_refused(first)?;
            effects::metrics_stay_local(first)?;
            effects::requests_are_audited(&kubectl, first)
        },
    )?;
    let expect_limits = |name, on| {
        let found = Limits::observe(&kubectl, worker, name)?;
        ensure!(found == Limits::all(on), "{found:?}");
        Ok(())
    };
    lab.step("no workload is restricted", || expect_limits("free", false))?;

    lab.step("`hardening: cis` is published to both nodes", || {
        first.write("/root/cis.yaml", config_file(&json!({"hardening": "cis"}))?)?;
        first.type_in("nodeboot publish --config /root/cis.yaml --wait")
    })?;
    lab.step(
        "it fails only the checks that the manual lists for that",
        || expect_score(first, worker, Column::Hardened, 61),
    )?;
    lab.step(
        "the workload still serves, and new ones are restricted",
        || {
            expect_reach(&kubectl, worker, worker)?;
            expect_limits("restricted", true)
        },
    )
}

/// Of the manual's table of scored checks.
#[derive(Clone, Copy)]
enum Column {
    Default = 2,
    Hardened = 3,
}

fn listed_as_failing(column: Column) -> Result<BTreeSet<&'static str>> {
    let mut sections = PAGE.split("\n## ");
    let section = sections.find(|it| it.starts_with("Scored checks that fail"));
    let rows = section.context("the page has no such table")?.lines();
    let rows = rows.map(|row| Vec::from_iter(row.split('|').map(str::trim)));
    let failing = rows.filter(|cells| cells.get(column as usize) == Some(&"Fails"));
    Ok(failing.flat_map(|cells| cells[1].split(", ")).collect())
}

fn failing(checks: &[Check]) -> BTreeSet<&'static str> {
    let failed = checks.iter().filter(|(_, passes)| !passes);
    failed.map(|(id, _)| *id).collect()
}

fn expect_score(first: &Guest, worker: &Guest, column: Column, least: usize) -> Result<()> {
    let checks = wait_for("every program runs", 60, || checks::of_control_plane(first))?;
    let all = BTreeSet::from_iter(checks.iter().map(|(id, _)| id)).len();
    let (failed, listed) = (failing(&checks), listed_as_failing(column)?);
    let passed = all - failed.len();
    println!("           {passed} of {all} pass, and these fail: {failed:?}");
    ensure!(all == 65 && passed >= least, "{least} of 65 must pass");
    ensure!(failed == listed, "the manual lists {listed:?}");
    let failed = failing(&checks::of_worker(worker)?);
    ensure!(failed == ["4.1.1"].into(), "the worker fails {failed:?}");
    Ok(())
}
