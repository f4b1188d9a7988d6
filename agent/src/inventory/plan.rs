//! Which hosts arrive and which leave. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::Serialize;

use super::host_states::HostStates;
use super::records::Records;
use super::remote::{Arrival, NodeState, Usage};
use crate::config::Problems;
use crate::config::cluster_file::{ClusterFile, Host, HostRole};
use crate::config::control_plane::MemberName;
use crate::types::DnsName;

/// What the cluster's API shows.
#[derive(Default)]
pub struct ClusterState {
    pub nodes: BTreeMap<String, NodeEntry>,
    pub records: Records,
    /// `controlPlane.members`.
    pub members: Vec<MemberName>,
}

pub struct NodeEntry {
    pub is_control_plane: bool,
    /// Its kubelet reports, whether it is Ready or not.
    pub is_alive: bool,
    /// Its services work too. Rollouts go by this.
    pub works: bool,
    pub address: Option<IpAddr>,
}

impl ClusterState {
    pub fn is_member(&self, name: &str) -> bool {
        MemberName::of_node(name).is_ok_and(|it| self.members.contains(&it))
    }

    pub fn is_alive(&self, name: &str) -> bool {
        self.nodes.get(name).is_some_and(|node| node.is_alive)
    }

    /// The Nodes of the members. One that was replaced under another name is not among them.
    pub fn control_plane(&self) -> impl Iterator<Item = (&String, &NodeEntry)> {
        (self.nodes.iter()).filter(|(name, node)| node.is_control_plane && self.is_member(name))
    }

    /// While there is one, the other control-plane nodes take no change.
    pub fn members_down(&self) -> Vec<&MemberName> {
        let working = self.control_plane().filter(|(_, node)| node.works);
        let working = Vec::from_iter(working.flat_map(|(name, _)| MemberName::of_node(name)));
        Vec::from_iter(self.members.iter().filter(|it| !working.contains(it)))
    }

    pub fn is_down_member(&self, name: &str) -> bool {
        MemberName::of_node(name).is_ok_and(|it| self.members_down().contains(&&it))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    Bootstrap,
    FinishRemoval,
    Reconnect,
    /// A machine that has lost its disk takes its place again.
    Replace,
    Join,
    Remove,
    /// The file has another machine for a node. That joins once this one has left.
    Move,
}

impl Action {
    pub fn needs_confirmation(self) -> bool {
        matches!(self, Self::Remove | Self::Move)
    }

    pub fn is_arrival(self) -> bool {
        matches!(
            self,
            Self::Bootstrap | Self::Replace | Self::Join | Self::Move
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Step {
    pub action: Action,
    pub host: DnsName,
}

/// Refuses hosts that are something else than the file says. `pins` are those of the cluster, if there is one.
pub fn check_hosts(
    file: &ClusterFile,
    seen: &HostStates,
    pins: Option<&BTreeSet<String>>,
) -> Result<(), Problems> {
    let (mut machines, mut problems) = (BTreeMap::new(), Vec::new());
    for host in &file.hosts {
        let Some(probe) = seen.probes.get(&host.name) else {
            continue;
        };
        let cause = match (
            machines.insert(&probe.boot_id, &host.name),
            &probe.state.usage,
        ) {
            (Some(other), _) => Some(format!("it is the same machine as {other}")),
            (None, Usage::Unusable(cause)) => Some(cause.clone()),
            (None, Usage::Node(node)) => mismatch(host, node, pins),
            (None, Usage::Blank) => None,
        };
        problems.extend(
            cause
                .into_iter()
                .flat_map(|it| Problems::one(format!("{} ({}): {it}", host.name, host.ssh))),
        );
    }
    match problems.is_empty() {
        true => Ok(()),
        false => Err(problems.into_iter().collect()),
    }
}

fn mismatch(host: &Host, node: &NodeState, pins: Option<&BTreeSet<String>>) -> Option<String> {
    let name = node.name.as_ref().unwrap_or(&host.name);
    let pool = node
        .pool
        .as_ref()
        .filter(|it| !it.is_empty() && node.role == HostRole::Worker);
    let what = if pins.is_none_or(|pins| !node.ca.iter().all(|own| pins.contains(own))) {
        return Some("it is a node of a cluster that no control-plane host of the file belongs to; check the hosts' `ssh`. If that control plane is lost, `nodeboot cluster restore` brings it back, and otherwise `nodeboot reset` frees this machine".into());
    } else if *name != host.name {
        "name"
    } else if node.role != host.role {
        "role"
    } else if pool != host.pool() {
        "pool"
    } else {
        return node.check_member(name).err();
    };
    Some(format!(
        "it is the node {name} already, and cannot change its {what} in place; `nodeboot cluster remove {name}` frees it to join again"
    ))
}

/// For a cluster that does not exist yet.
pub fn for_new_cluster(file: &ClusterFile, seen: &HostStates, first: &Host) -> Vec<Step> {
    let mut steps = for_cluster(file, seen, &ClusterState::default());
    steps.retain(|step| step.host != first.name);
    let host = first.name.clone();
    steps.insert(
        0,
        Step {
            action: Action::Bootstrap,
            host,
        },
    );
    steps
}

/// The hosts must have passed [`check_hosts`]. Nothing is planned for one that is unreachable.
pub fn for_cluster(file: &ClusterFile, seen: &HostStates, state: &ClusterState) -> Vec<Step> {
    let running = running_addresses(file, seen, state);
    let action = |host: &Host| {
        let (probe, record) = (seen.probes.get(&host.name)?, state.records.get(&host.name));
        let has_node = state.nodes.contains_key(&*host.name);
        match probe.node() {
            _ if record.is_some_and(|it| it.leaving) => None,
            Some(node) if node.arrival == Arrival::Done => {
                let knows_none = !node.control_plane.iter().any(|it| running.contains(it));
                (!has_node || knows_none && !host.is_control_plane()).then_some(Action::Reconnect)
            }
            Some(_) => Some(Action::Join),
            None if record.is_some_and(|it| it.ssh != host.ssh) => Some(Action::Move),
            None if state.is_member(&host.name) || has_node => Some(Action::Replace),
            None => Some(Action::Join),
        }
    };
    let listed = file
        .hosts
        .iter()
        .filter_map(|host| Some((action(host)?, &host.name)));
    let recorded = state
        .records
        .iter()
        .filter_map(|(name, record)| match record.leaving {
            true => Some((Action::FinishRemoval, name)),
            false => file.host(name).is_none().then_some((Action::Remove, name)),
        });
    let mut steps = Vec::from_iter(listed.chain(recorded).map(|(action, host)| Step {
        action,
        host: host.clone(),
    }));
    steps.sort();
    steps
}

/// Refuses what would change a node's role behind its back, or leave the cluster with no control plane.
pub fn check_steps(
    file: &ClusterFile,
    seen: &HostStates,
    state: &ClusterState,
    steps: &[Step],
) -> Result<(), Problems> {
    for host in &file.hosts {
        let (name, node) = (&host.name, state.nodes.get(&*host.name));
        let was_control_plane = state
            .is_member(name)
            .then_some(true)
            .or(node.map(|it| it.is_control_plane));
        let is_arriving = steps
            .iter()
            .any(|it| it.host == *name && it.action == Action::Replace);
        if is_arriving && was_control_plane == Some(!host.is_control_plane()) {
            return Err(Problems::one(format!(
                "the cluster has {name} in another role; `nodeboot cluster remove {name}` frees it to join again"
            )));
        }
    }
    let stays = |host: &Host| {
        let joins = |step: &Step| {
            step.host == host.name && matches!(step.action, Action::Join | Action::Bootstrap)
        };
        seen.serves(host) || steps.iter().any(joins)
    };
    match steps
        .iter()
        .find(|it| it.action.needs_confirmation() && state.is_member(&it.host))
    {
        Some(Step { host, .. }) if !file.control_plane().any(stays) => Err(Problems::one(format!(
            "{host} cannot leave while no other control-plane host of the file runs and answers; add one under a new name first"
        ))),
        _ => Ok(()),
    }
}

/// What to do before the hosts are looked at again.
#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    /// These steps, which have one action, at once.
    Now(Vec<Step>),
    Publish,
    /// These steps, once the running nodes have the config. There are none at the end.
    AfterRollout(Vec<Step>),
}

/// No rollout passes a member that is down, so that is dealt with first. Hosts arrive before others
/// leave, and only one node is without a machine at a time.
pub fn next(steps: &[Step], state: &ClusterState, has_config_change: bool) -> Next {
    let pick = |is_wanted: &dyn Fn(&Step) -> bool| {
        let mut picked = Vec::from_iter(steps.iter().filter(|it| is_wanted(it)).cloned());
        let first = picked.first()?.action;
        picked.retain(|it| it.action == first);
        picked.truncate(if first == Action::Move { 1 } else { usize::MAX });
        Some(picked)
    };
    let is_down = |step: &Step| state.is_down_member(&step.host);
    let urgent = pick(&|it| match it.action {
        Action::Bootstrap | Action::FinishRemoval | Action::Replace => true,
        Action::Remove | Action::Move => is_down(it),
        Action::Reconnect | Action::Join => false,
    });
    // These may have failed for the very config that the file corrects.
    let repairs = pick(&|it| {
        it.action == Action::Reconnect || state.is_member(&it.host) && it.action == Action::Join
    });
    (urgent.map(Next::Now))
        .or(has_config_change.then_some(Next::Publish))
        .or(repairs.map(Next::Now))
        .unwrap_or_else(|| Next::AfterRollout(pick(&|_| true).unwrap_or_default()))
}

/// The addresses of the control-plane nodes that there are now.
pub fn running_addresses(
    file: &ClusterFile,
    seen: &HostStates,
    state: &ClusterState,
) -> BTreeSet<IpAddr> {
    let reported = file.control_plane().filter(|host| seen.serves(host));
    let others = state.control_plane().filter(|(name, node)| {
        let has_answered = |host: &Host| seen.probes.contains_key(&host.name);
        (file.host(name))
            .is_none_or(|host| !has_answered(host) || node.is_alive && !seen.serves(host))
    });
    (reported.filter_map(|host| seen.address(host)))
        .chain(others.filter_map(|(_, node)| node.address))
        .collect()
}

/// Those, and the addresses of the ones that are to come.
pub fn seeds(file: &ClusterFile, seen: &HostStates, state: &ClusterState) -> BTreeSet<IpAddr> {
    let mut seeds = running_addresses(file, seen, state);
    seeds.extend(file.control_plane().filter_map(|host| seen.address(host)));
    seeds
}

#[cfg(test)]
mod tests {
    use super::super::records::Record;
    use super::super::remote::{HostState, Probe};
    use super::*;
    use Action::*;

    const CA: &str = "pin";

    /// The control-plane node `a` and the worker `w`, which match their file.
    struct World {
        file: ClusterFile,
        seen: HostStates,
        state: ClusterState,
    }

    fn name(text: &str) -> DnsName {
        text.parse().unwrap()
    }

    fn address(last: u8) -> IpAddr {
        [10, 0, 0, last].into()
    }

    impl World {
        fn new() -> Self {
            let file = serde_yaml::from_str(
                "{apiVersion: nodeboot/v1, kind: Cluster, hosts: [{name: a, ssh: a, role: control-plane}, {name: w, ssh: w}]}",
            );
            let (file, mut seen, mut state): (ClusterFile, _, _) = (
                file.unwrap(),
                HostStates::default(),
                ClusterState::default(),
            );
            for (host, address) in file.hosts.iter().zip([1, 2].map(address)) {
                let (role, ssh) = (host.role, host.ssh.clone());
                let node = NodeState {
                    name: Some(host.name.clone()),
                    role,
                    member: None,
                    pool: None,
                    ca: Some(CA.into()),
                    key_step: 0,
                    arrival: Arrival::Done,
                    control_plane: vec![self::address(1)],
                };
                let host_state = HostState {
                    addresses: vec![address],
                    usage: Usage::Node(node),
                };
                let probe = Probe {
                    boot_id: host.name.to_string(),
                    state: host_state,
                    ..Probe::default()
                };
                seen.probes.insert(host.name.clone(), probe);
                let entry = NodeEntry {
                    is_control_plane: host.is_control_plane(),
                    is_alive: true,
                    works: true,
                    address: Some(address),
                };
                state.nodes.insert(host.name.to_string(), entry);
                state.records.insert(
                    host.name.clone(),
                    Record {
                        ssh,
                        role,
                        leaving: false,
                    },
                );
            }
            state.members = vec!["a".parse().unwrap()];
            Self { file, seen, state }
        }

        fn probe(&mut self, host: &str) -> &mut Probe {
            self.seen.probes.get_mut(&name(host)).unwrap()
        }

        fn node(&mut self, host: &str) -> &mut NodeState {
            match &mut self.probe(host).state.usage {
                Usage::Node(node) => node,
                _ => panic!("it is no node"),
            }
        }

        fn wipe(&mut self, host: &str) {
            self.probe(host).state.usage = Usage::Blank;
        }
    }

    fn after(change: impl FnOnce(&mut World)) -> Result<Vec<Action>, String> {
        let mut world = World::new();
        change(&mut world);
        let World { file, seen, state } = &world;
        check_hosts(file, seen, Some(&[CA.into()].into())).map_err(|it| it.to_string())?;
        let steps = for_cluster(file, seen, state);
        check_steps(file, seen, state, &steps).map_err(|it| it.to_string())?;
        Ok(steps.iter().map(|it| it.action).collect())
    }

    #[test]
    fn only_a_host_that_the_file_has_dropped_is_removed() {
        assert_eq!(after(|_| ()), Ok(vec![]));
        assert_eq!(after(|it| drop(it.file.hosts.pop())), Ok(vec![Remove]));
        let unreachable = |it: &mut World| {
            it.seen.probes.remove(&name("w"));
            it.state.nodes.clear();
        };
        assert_eq!(
            after(unreachable),
            Ok(vec![Reconnect]),
            "only a, whose Node is gone"
        );
        let never_listed = |it: &mut World| {
            it.file.hosts.pop();
            it.state.records.remove(&name("w"));
        };
        assert_eq!(after(never_listed), Ok(vec![]));
    }

    #[test]
    fn a_blank_machine_joins_or_takes_the_place_of_its_node() {
        assert_eq!(after(|it| it.wipe("w")), Ok(vec![Replace]));
        let new = |it: &mut World| {
            it.wipe("w");
            it.state.nodes.remove("w");
        };
        assert_eq!(after(new), Ok(vec![Join]));
        let moved = |it: &mut World| {
            it.wipe("w");
            it.file.hosts[1].ssh = "other".parse().unwrap();
        };
        assert_eq!(after(moved), Ok(vec![Move]));
    }

    #[test]
    fn what_was_interrupted_is_finished() {
        assert_eq!(
            after(|it| it.node("w").arrival = Arrival::Begun),
            Ok(vec![Join])
        );
        assert_eq!(
            after(|it| it.node("a").arrival = Arrival::Begun),
            Ok(vec![Join])
        );
        let leaving = |it: &mut World| it.state.records.get_mut(&name("w")).unwrap().leaving = true;
        assert_eq!(after(leaving), Ok(vec![FinishRemoval]));
    }

    #[test]
    fn a_worker_that_knows_only_lost_addresses_is_reconnected() {
        assert_eq!(
            after(|it| it.probe("a").state.addresses = vec![address(9)]),
            Ok(vec![Reconnect])
        );
    }

    #[test]
    fn a_down_member_goes_first_and_arrivals_come_before_departures() {
        let mut state = World::new().state;
        let step = |action, host| Step {
            action,
            host: name(host),
        };
        let steps = [
            step(Join, "n"),
            step(Remove, "a"),
            step(Move, "v"),
            step(Move, "w"),
        ];
        assert_eq!(next(&steps, &state, true), Next::Publish);
        assert_eq!(
            next(&steps, &state, false),
            Next::AfterRollout(steps[..1].into())
        );
        assert_eq!(
            next(&steps[2..], &state, false),
            Next::AfterRollout(steps[2..3].into())
        );
        state.nodes.get_mut("a").unwrap().works = false;
        assert_eq!(next(&steps, &state, true), Next::Now(steps[1..2].into()));
        let resumed = [step(Join, "a"), step(Join, "n")];
        assert_eq!(next(&resumed, &state, true), Next::Publish);
        assert_eq!(
            next(&resumed, &state, false),
            Next::Now(resumed[..1].into())
        );
    }

    #[test]
    fn a_machine_that_is_something_else_is_refused() {
        let refusal = |change: fn(&mut World)| after(change).unwrap_err();
        assert!(
            refusal(|it| it.node("w").ca = Some("other".into())).contains("no control-plane host")
        );
        assert!(refusal(|it| it.file.hosts[1].role = HostRole::ControlPlane).contains("its role"));
        assert!(refusal(|it| it.file.hosts[1].pool = "batch".parse().ok()).contains("its pool"));
        assert!(refusal(|it| it.node("w").name = Some(name("v"))).contains("cluster remove v"));
        assert!(refusal(|it| it.node("a").member = "x".parse().ok()).contains("member is named x"));
        let demoted = |it: &mut World| {
            it.wipe("a");
            it.file.hosts[0].role = HostRole::Worker;
        };
        assert!(refusal(demoted).contains("in another role"));
        let moved = |it: &mut World| {
            it.wipe("a");
            it.file.hosts[0].ssh = "other".parse().unwrap();
        };
        assert!(refusal(moved).contains("a cannot leave"));
        assert!(refusal(|it| it.probe("w").boot_id = "a".into()).contains("the same machine as a"));
        let world = World::new();
        assert!(check_hosts(&world.file, &world.seen, None).is_err());
    }
}
