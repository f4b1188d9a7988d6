//! The loop that keeps the database under its quota. It runs beside etcd's leader.

use anyhow::{Context, Result, bail};

use super::health::Problem;
use super::member::{ClusterView, EtcdMember, Server};
use super::membership::Entry;
use crate::clients::etcd::AlarmMember;

#[derive(Clone, Debug)]
struct Database {
    id: u64,
    member: String,
    leads: bool,
    size: u64,
    in_use: u64,
    /// Free bytes on its filesystem, if its daemon answered.
    free: Option<u64>,
}

#[derive(Clone, Copy)]
struct Situation {
    quota: u64,
    least_unused: u64,
    alarmed: bool,
    /// History has been dropped since the alarm was raised.
    compacted: bool,
}

#[derive(Debug, PartialEq)]
enum Action {
    Nothing,
    /// The API server cannot compact under the alarm, since it does that with a write.
    Compact,
    Defragment(u64),
    NoRoom(String),
    Disarm,
}

fn is_nearly_full(size: u64, quota: u64) -> bool {
    size > quota / 10 * 8
}

fn decide(databases: &[Database], now: Situation) -> Action {
    let has_room = |database: &Database| database.size < now.quota / 10 * 9;
    // First, so that writes resume as soon as a higher quota is in effect.
    if now.alarmed && databases.iter().all(has_room) {
        return Action::Disarm;
    }
    if now.alarmed && !now.compacted {
        return Action::Compact;
    }
    let is_worth_it = |database: &&Database| {
        let unused = database.size.saturating_sub(database.in_use);
        let is_pressed = now.alarmed || is_nearly_full(database.size, now.quota);
        unused >= now.least_unused.max(database.size / 2)
            || is_pressed && unused > database.size / 10
    };
    // A member serves nothing while it is rewritten, so the leader goes last.
    match (databases.iter().filter(is_worth_it)).min_by_key(|it| it.leads) {
        Some(next) if next.free > Some(2 * next.in_use) => Action::Defragment(next.id),
        Some(next) => Action::NoRoom(next.member.clone()),
        None => Action::Nothing,
    }
}

fn warning(databases: &[Database], quota: u64, alarms: &[AlarmMember]) -> Option<String> {
    let largest = databases.iter().max_by_key(|database| database.size)?;
    let advice = "delete objects or raise etcd.quotaMiB";
    if let Some(alarm) = alarms.iter().find(|alarm| !alarm.is_no_space()) {
        Some(format!(
            "etcd says that member {:x} is corrupt; replace it, then run `etcdctl alarm disarm`",
            alarm.member_id
        ))
    } else if !alarms.is_empty() {
        Some(format!(
            "etcd is over its quota and refuses writes; if that lasts, {advice}"
        ))
    } else {
        is_nearly_full(largest.size, quota).then(|| {
            format!(
                "etcd on member {} has used over 80% of its quota; if that lasts, {advice}",
                largest.member
            )
        })
    }
}

pub async fn run(member: &EtcdMember) {
    let mut compacted = false;
    loop {
        tokio::time::sleep(member.config.defragment.pause.0).await;
        let outcome = run_once(member, &mut compacted).await;
        let failure = outcome.err().map(|error| format!("{error:#}"));
        member.note("defragment", log::Level::Warn, failure);
    }
}

/// This member's etcd, if it leads a quorum.
fn own_leader(view: &ClusterView) -> Option<&Server> {
    let probe = view.seen.local.as_ref().filter(|probe| probe.leads)?;
    view.quorum().and(view.server(probe.identity.member))
}

async fn run_once(member: &EtcdMember, compacted: &mut bool) -> Result<()> {
    let mut view = member.observe().await?;
    let mut alarms = match own_leader(&view) {
        Some(leader) => leader.client.alarms().await?,
        None => Vec::new(),
    };
    // Sizes from before an alarm would seem to allow clearing it.
    if !alarms.is_empty() {
        view = member.observe().await?;
    }
    let (Some(leader), Some((list, healthy))) = (own_leader(&view), view.quorum()) else {
        member.set_problem(Problem::Space, None);
        return Ok(());
    };
    let databases = Vec::from_iter(list.iter().filter_map(|entry| database(&view, entry)));
    let (quota, limits) = (member.config.quota_bytes(), member.config.defragment);
    member.set_problem(Problem::Space, warning(&databases, quota, &alarms));
    alarms.retain(AlarmMember::is_no_space);
    let alarmed = !alarms.is_empty();
    // With one member down, defragmenting another would stop the cluster. Under the alarm it has stopped.
    if healthy.len() < list.len() && !alarmed {
        return Ok(());
    }
    let now = Situation {
        quota,
        least_unused: u64::from(limits.unused_mib) << 20,
        alarmed,
        compacted: *compacted,
    };
    let action = decide(&databases, now);
    // While the alarm stays, an operator's deletions need compacting too.
    *compacted = matches!(action, Action::Compact | Action::Defragment(_)) && alarmed;
    match action {
        Action::Nothing => {}
        Action::Compact => {
            let client = leader.client.with_timeout(limits.timeout.0);
            client.compact(leader.status.header.revision).await?;
        }
        Action::Defragment(id) => {
            let server = view.server(id).context("the member is gone")?;
            let client = server.client.with_timeout(limits.timeout.0);
            client.defragment().await?;
            log::info!("defragmented etcd's member {id:x}");
        }
        Action::NoRoom(name) => {
            bail!("member {name} is not defragmented: its disk needs room for twice its data")
        }
        Action::Disarm => {
            for alarm in alarms {
                leader.client.disarm(alarm).await?;
            }
            log::info!("cleared etcd's quota alarm");
        }
    }
    Ok(())
}

fn database(view: &ClusterView, entry: &Entry) -> Option<Database> {
    let server = view.server(entry.id)?;
    let identity = Some(server.probe.identity);
    let daemon = (view.statuses.iter()).find(|status| status.report.joined_as() == identity);
    Some(Database {
        id: entry.id,
        member: entry.member.clone(),
        leads: server.probe.leads,
        size: server.status.db_size,
        in_use: server.status.db_size_in_use,
        free: daemon.and_then(|status| status.free_bytes),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALM: Situation = Situation {
        quota: 1000,
        least_unused: 100,
        alarmed: false,
        compacted: false,
    };

    fn three(size: u64, in_use: u64) -> Vec<Database> {
        let database = |id: u64| Database {
            id,
            member: id.to_string(),
            leads: id == 0,
            size,
            in_use,
            free: Some(5000),
        };
        (0..3).map(database).collect()
    }

    #[test]
    fn a_warning_comes_before_the_quota_is_reached() {
        assert_eq!(warning(&three(800, 800), 1000, &[]), None);
        let text = warning(&three(801, 800), 1000, &[]).unwrap();
        assert!(text.contains("80%"));
    }

    #[test]
    fn under_the_alarm_members_are_defragmented_in_turn_with_the_leader_last() {
        let mut databases = three(1000, 300);
        let mut now = CALM;
        now.alarmed = true;
        assert_eq!(decide(&databases, now), Action::Compact);
        now.compacted = true;
        for id in [1, 2, 0] {
            assert_eq!(decide(&databases, now), Action::Defragment(id));
            databases[id as usize].size = 300;
        }
        assert_eq!(decide(&databases, now), Action::Disarm);
        assert_eq!(decide(&three(1000, 990), now), Action::Nothing);
        (now.quota, now.compacted) = (2000, false);
        assert_eq!(decide(&three(1000, 300), now), Action::Disarm);
    }

    #[test]
    fn defragmenting_needs_enough_to_gain_and_room_to_do_it() {
        assert_eq!(decide(&three(90, 10), CALM), Action::Nothing);
        assert_eq!(decide(&three(700, 400), CALM), Action::Nothing);
        let mut databases = three(700, 300);
        for free in [None, Some(600)] {
            databases[1].free = free;
            assert_eq!(decide(&databases, CALM), Action::NoRoom("1".into()));
        }
    }
}
