//! Showing a published revision's rollout until it ends.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::fleet::{Fleet, FleetNode, Position, words};
use super::publication::{End, Follower, Tally};
use crate::clients::kubernetes::Kubernetes;
use crate::cluster::rollout::standalone::START_A_COORDINATOR;
use crate::logging::notice::Notice;
use crate::logging::{BARS, printable};
use crate::net::Deadline;

const INTERVAL: Duration = Duration::from_secs(2);
const NAMES_SHOWN: usize = 5;

pub async fn follow(api: &Kubernetes, mut follower: Follower, deadline: Deadline) -> End {
    let style = ProgressStyle::with_template("{bar:30} {pos} of {len} nodes  {wide_msg}");
    let bar = BARS.add(ProgressBar::new(0).with_style(style.expect("the template is valid")));
    let (began, mut notice, mut logged) = (Instant::now(), Notice::default(), BTreeMap::new());
    let watch = async {
        loop {
            let asked = Instant::now();
            // The API server may be restarting for this very change.
            if let Some(fleet) = notice.check(Fleet::read(api).await) {
                let tally = follower.observe(&fleet, began.elapsed());
                show(&tally, &bar, &mut logged);
                if let Some(end) = tally.end {
                    warn_of(
                        "is unreachable or sends no report, and was not waited for",
                        &tally.dead,
                    );
                    if end == End::Pending && fleet.lacks_coordinator {
                        log::warn!("no coordinator runs; {START_A_COORDINATOR}");
                    }
                    if end == End::Pending {
                        warn_of(
                            "has not made the change; `nodeboot nodes` says why",
                            &tally.left,
                        );
                    }
                    return end;
                }
            }
            tokio::time::sleep(INTERVAL.max(asked.elapsed().min(5 * INTERVAL))).await;
        }
    };
    let end = deadline.bound("following the rollout", watch).await;
    bar.finish_and_clear();
    end.unwrap_or_else(|cause| {
        log::warn!("{cause:#}; it goes on, and `nodeboot rollout status` shows it");
        End::Pending
    })
}

/// A line for each step of a node that has its turn, since a log has no bar.
fn show(tally: &Tally, bar: &ProgressBar, logged: &mut BTreeMap<String, String>) {
    let (done, all) = (tally.done, tally.done + tally.left.len());
    let is_active =
        |node: &&&FleetNode| matches!(node.change, Position::Changing | Position::RollingBack);
    let active = Vec::from_iter(tally.left.iter().filter(is_active));
    let waiting = tally
        .left
        .iter()
        .find(|it| it.change != Position::Current && it.reason.is_some());
    let describe = |node: &FleetNode| {
        let reason = node.reason.as_ref().map(|it| format!(": {it}"));
        let verb = match node.change {
            Position::Failed => "has",
            _ => "is",
        };
        printable(&format!(
            "{} {verb} {}{}",
            node.name,
            words(node.change),
            reason.unwrap_or_default()
        ))
    };
    let shown = match active.is_empty() {
        true => Vec::from_iter(waiting),
        false => active,
    };
    let mut lines = Vec::from_iter(shown.iter().map(|node| (node.name.clone(), describe(node))));
    bar.set_message(
        lines
            .first()
            .map(|(_, line)| line.clone())
            .unwrap_or_default(),
    );
    bar.set_length(all as u64);
    bar.set_position(done as u64);
    let hint = match done + lines.len() {
        0 => "; they find it at their next poll",
        _ => "",
    };
    lines.push((
        String::new(),
        format!("{done} of {all} nodes have the config{hint}"),
    ));
    for (name, line) in lines {
        if bar.is_hidden() && logged.insert(name, line.clone()).as_ref() != Some(&line) {
            log::info!("{line}");
        }
    }
}

fn warn_of(what: &str, nodes: &[&FleetNode]) {
    for node in nodes.iter().take(NAMES_SHOWN) {
        log::warn!("{} {what}", node.name);
    }
    if nodes.len() > NAMES_SHOWN {
        log::warn!("the same goes for {} more nodes", nodes.len() - NAMES_SHOWN);
    }
}
