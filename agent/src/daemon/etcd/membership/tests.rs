//! Single situations, by name. The simulation covers their combinations.

use std::time::Duration;

use super::*;
use crate::facts::seat::{Identity, Stage};

const CLUSTER: u64 = 7;
const MINUTE: Duration = Duration::from_secs(60);

fn lineage(epoch: u64) -> Lineage {
    Lineage {
        epoch,
        id: format!("id{epoch}"),
    }
}

fn identity(member: &str) -> Identity {
    Identity {
        cluster: CLUSTER,
        member: member.as_bytes()[0].into(),
    }
}

fn blank(member: &str) -> Report {
    Report {
        member: member.into(),
        named: ["a", "b", "c"].map(String::from).into(),
        known: None,
        seat: None,
        has_data: false,
        fault: None,
    }
}

fn seated(member: &str) -> Report {
    let seat = Seat::first(member, lineage(1), Stage::Seated(identity(member)));
    Report {
        known: Some(lineage(1)),
        seat: Some(seat),
        has_data: true,
        ..blank(member)
    }
}

fn voter(member: &str) -> Entry {
    Entry {
        id: identity(member).member,
        member: member.into(),
        learner: false,
        started: true,
    }
}

/// What the leader `a` sees while `b` is healthy, and `c` is listed so and does not run etcd.
fn from_leader(c: Entry, claimants_of_c: &[Report]) -> Observation {
    let list = Some(vec![voter("a"), voter("b"), c]);
    let probe = |member| Probe {
        identity: identity(member),
        leads: member == "a",
        list: list.clone(),
    };
    Observation {
        own: seated("a"),
        peers: [&[seated("b")], claimants_of_c].concat(),
        local: Some(probe("a")),
        remote: vec![probe("b")],
        claim: Claim::Unknown,
    }
}

fn without_etcd(own: Report, peers: &[Report], claim: Claim) -> Observation {
    Observation {
        own,
        peers: peers.to_vec(),
        local: None,
        remote: Vec::new(),
        claim,
    }
}

fn watched(seen: &Observation, lasting: Duration) -> Patience {
    let mut patience = Patience::new(Limits {
        replace_after: MINUTE,
        learner_deadline: 5 * MINUTE,
    });
    patience.update(seen, Duration::ZERO);
    patience.update(seen, lasting);
    patience
}

fn after(lasting: Duration, seen: &Observation) -> Step {
    decide(seen, &watched(seen, lasting))
}

#[test]
fn only_the_lowest_name_founds_and_only_when_all_are_blank_and_the_store_is_empty() {
    let step =
        |own, peers: &[Report], claim| after(MINUTE, &without_etcd(blank(own), peers, claim));
    let others = [blank("b"), blank("c")];
    assert_eq!(step("a", &others, Claim::Free), Step::Found);
    assert_eq!(
        step("a", &others, Claim::Unknown),
        Step::Wait(Reason::Store)
    );
    assert_eq!(
        step("a", &others, Claim::Snapshots),
        Step::Wait(Reason::FoundedBefore)
    );
    assert_eq!(
        step("a", &others[..1], Claim::Free),
        Step::Wait(Reason::Silent("c".into()))
    );
    assert_eq!(
        step("b", &[blank("a"), blank("c")], Claim::Free),
        Step::Wait(Reason::Founder("a".into()))
    );
    let alone = Report {
        named: ["c".into()].into(),
        ..blank("c")
    };
    assert_eq!(
        step("a", &[blank("b"), alone], Claim::Free),
        Step::Wait(Reason::OtherMembers("c".into()))
    );
}

#[test]
fn a_member_with_a_blank_disk_is_removed_after_a_wait_and_a_snapshot() {
    let seen = from_leader(voter("c"), &[blank("c")]);
    assert_eq!(
        after(MINUTE / 2, &seen),
        Step::Wait(Reason::Lost("c".into()))
    );
    let mut patience = watched(&seen, MINUTE);
    assert_eq!(decide(&seen, &patience), Step::SnapshotBefore(voter("c")));
    patience.note_snapshot_before(&voter("c"));
    assert_eq!(decide(&seen, &patience), Step::Remove(voter("c")));
}

#[test]
fn a_silent_member_or_one_whose_volume_is_late_is_never_replaced() {
    let late = Report {
        fault: Some("not mounted".into()),
        ..blank("c")
    };
    for claimants in [&[][..], &[late]] {
        let seen = from_leader(voter("c"), claimants);
        assert_eq!(
            after(999 * MINUTE, &seen),
            Step::Wait(Reason::Unhealthy("c".into()))
        );
    }
}

#[test]
fn two_live_claimants_of_one_name_block_its_replacement() {
    let seen = from_leader(voter("c"), &[blank("c"), seated("c")]);
    assert_eq!(
        after(999 * MINUTE, &seen),
        Step::Wait(Reason::TwoClaimants("c".into()))
    );
}

#[test]
fn a_peer_that_never_starts_gets_no_vote_and_is_removed_at_the_deadline() {
    let learner = Entry {
        learner: true,
        started: false,
        ..voter("c")
    };
    let seen = from_leader(learner.clone(), &[blank("c")]);
    assert_eq!(
        after(4 * MINUTE, &seen),
        Step::Wait(Reason::Learner("c".into()))
    );
    assert_eq!(after(5 * MINUTE, &seen), Step::Remove(learner));
}

#[test]
fn with_two_of_three_lost_nothing_is_wiped_or_founded() {
    let informed = |member| Report {
        known: Some(lineage(1)),
        ..blank(member)
    };
    let survivor = without_etcd(seated("c"), &[informed("a"), informed("b")], Claim::Free);
    let lowest = without_etcd(informed("a"), &[informed("b"), seated("c")], Claim::Free);
    for seen in [survivor, lowest] {
        assert_eq!(after(999 * MINUTE, &seen), Step::Wait(Reason::NoQuorum));
    }
}

#[test]
fn a_member_of_an_older_epoch_retires() {
    let restored = Report {
        known: Some(lineage(2)),
        ..blank("b")
    };
    let mut seen = without_etcd(seated("a"), &[restored], Claim::Unknown);
    assert_eq!(after(MINUTE, &seen), Step::Remember(lineage(2)));
    seen.own.known = Some(lineage(2));
    assert_eq!(
        after(MINUTE, &seen),
        Step::Save(seated("a").seat.unwrap().at(Stage::Retiring))
    );
}

#[test]
fn data_of_unknown_origin_is_left_alone() {
    let own = Report {
        has_data: true,
        ..blank("a")
    };
    let seen = without_etcd(own, &[blank("b"), blank("c")], Claim::Free);
    assert_eq!(after(MINUTE, &seen), Step::Wait(Reason::ForeignData));
}
