//! Listing the nodes of the overlay, with their addresses and pod ranges, for all of them to read.

use std::time::Instant;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde_json::json;

use crate::clients::kubernetes::{CONFIG_MAPS, ConfigMap, Kubernetes, NODES, Node};
use crate::cluster::election::Election;
use crate::cluster::{RESYNC, RETRY};
use crate::config::NodeConfig;
use crate::logging::notice::Notice;
use crate::model::overlay::{CONFIG_MAP, PEERS, Peer};
use crate::types::Cidr;

pub async fn run(config: &NodeConfig, api: &Kubernetes, election: &Election) {
    let mut notice = Notice::default();
    while config.network.overlay().is_some() {
        election.won().await;
        let began = Instant::now();
        let version = round(&config.cluster.pod_cidrs, api).await;
        // Some Node of a large cluster always changes, and this must not keep a core busy.
        let rest = tokio::time::sleep((10 * began.elapsed()).clamp(RETRY / 2, RESYNC));
        match notice.check(version.context("listing the overlay's nodes")) {
            Some(version) => drop(tokio::join!(
                api.changed(&NODES, &[], &version, RESYNC),
                rest
            )),
            None => rest.await,
        }
    }
}

/// Returns the Nodes' resource version.
async fn round(cluster_ranges: &[Cidr], api: &Kubernetes) -> Result<String> {
    let path = [&CONFIG_MAPS[..], &[CONFIG_MAP]].concat();
    // Read first, so that the write fails if a newer leader has written meanwhile.
    let present = api.get::<ConfigMap>(&path).await?;
    let mut claims = Vec::new();
    let note = |node: Node| claims.push((node.metadata.creation_timestamp.parse(), peer(node)));
    let version = api.visit(&NODES, &[], note).await?;
    claims.sort_by_key(|(created, _)| *created);
    let peers = honoured(claims.into_iter().map(|(_, peer)| peer), cluster_ranges);
    let text = serde_json::to_string(&peers)?;
    let mut object = json!({"metadata": {"name": CONFIG_MAP}, "data": {PEERS: text}});
    match present {
        None => drop(api.create(&CONFIG_MAPS, &object).await?),
        Some(present) if present.get(PEERS) == Some(&text) => {}
        Some(present) => {
            object["metadata"]["resourceVersion"] = json!(present.metadata.resource_version);
            api.replace(&path, &object).await?;
        }
    }
    Ok(version)
}

fn peer(node: Node) -> Peer {
    let ranges = node.spec.pod_cidrs.iter().filter_map(|it| it.parse().ok());
    Peer {
        addresses: node
            .internal_ips()
            .filter_map(|it| it.parse().ok())
            .take(4)
            .collect(),
        ranges: ranges.map(|range: IpNet| range.trunc()).collect(),
        name: node.metadata.name,
    }
}

/// A kubelet may register its Node with any range. So a range counts only if it is the cluster's,
/// and no older Node has a part of it. `claims` come oldest first.
fn honoured(claims: impl Iterator<Item = Peer>, cluster_ranges: &[Cidr]) -> Vec<Peer> {
    let mut peers = Vec::<Peer>::new();
    for claim in claims {
        let is_free = |range: &IpNet| {
            let mut taken = peers.iter().flat_map(|peer| &peer.ranges);
            cluster_ranges.iter().any(|all| all.0.contains(range))
                && !taken.any(|other| other.contains(range) || range.contains(other))
        };
        if !claim.ranges.is_empty() && claim.ranges.iter().all(is_free) {
            peers.push(claim);
        }
    }
    peers
}

#[test]
fn no_node_gets_the_traffic_of_another_or_of_the_outside() {
    let claim = |range: &str| Peer {
        name: range.into(),
        addresses: Vec::new(),
        ranges: Vec::from_iter(range.parse()),
    };
    let (first, last) = ("10.244.1.0/24", "10.244.2.0/24");
    let claims = [
        first,
        "10.244.1.128/25",
        "10.244.0.0/16",
        "8.0.0.0/8",
        "",
        last,
    ];
    let peers = honoured(
        claims.map(claim).into_iter(),
        &[Cidr::v4([10, 244, 0, 0], 16)],
    );
    assert_eq!(peers, [first, last].map(claim));
}
