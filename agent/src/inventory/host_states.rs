//! What the hosts of a cluster file say of themselves, and what follows from that alone.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Result, bail};

use super::binary::arch_of;
use super::remote::{Arrival, NodeState, Probe, Remote};
use super::ssh::BadHostKey;
use super::waiting::side_by_side;
use crate::config::Problems;
use crate::config::cluster_file::{Host, HostRole};
use crate::types::{Arch, DnsName};

#[derive(Default)]
pub struct HostStates {
    pub probes: BTreeMap<DnsName, Probe>,
    /// With the cause.
    pub unreachable: BTreeMap<DnsName, String>,
}

impl HostStates {
    /// A host key that ssh refuses is no outage: it stops everything.
    pub async fn ask<'a>(
        hosts: impl IntoIterator<Item = &'a Host>,
        remote: &Remote,
    ) -> Result<Self> {
        let probe = async |host: &'a Host| (host.name.clone(), remote.probe(&host.ssh).await);
        let (mut seen, mut refused) = (Self::default(), Vec::new());
        for (name, probe) in side_by_side(hosts.into_iter().map(probe)).await {
            match probe {
                Ok(probe) => drop(seen.probes.insert(name, probe)),
                Err(cause) if cause.is::<BadHostKey>() => {
                    refused.extend(Problems::one(format!("{name}: {cause}")))
                }
                Err(cause) => drop(seen.unreachable.insert(name, format!("{cause:#}"))),
            }
        }
        if !refused.is_empty() {
            bail!(Problems::from_iter(refused));
        }
        Ok(seen)
    }

    pub fn node(&self, host: &Host) -> Option<&NodeState> {
        self.probes.get(&host.name)?.node()
    }

    /// Whether it is a control-plane node that has arrived.
    pub fn serves(&self, host: &Host) -> bool {
        (self.node(host))
            .is_some_and(|it| it.role == HostRole::ControlPlane && it.arrival == Arrival::Done)
    }

    /// `None` until it has a nodeboot that can tell.
    pub fn address(&self, host: &Host) -> Option<IpAddr> {
        let reported = || {
            self.probes
                .get(&host.name)?
                .state
                .addresses
                .first()
                .copied()
        };
        host.given_address().or_else(reported)
    }

    pub fn arches(&self) -> Vec<Arch> {
        Vec::from_iter(self.probes.values().filter_map(|it| arch_of(&it.machine)))
    }

    /// Names the unreachable hosts, with the causes.
    pub fn describe_unreachable(&self) -> String {
        String::from_iter(
            self.unreachable
                .iter()
                .map(|(name, cause)| format!("\n{name}: {cause}")),
        )
    }
}
