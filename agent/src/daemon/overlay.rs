//! The loop that keeps this node's part of the overlay.

use std::time::Duration;

use anyhow::Context;
use tokio::time::sleep;

use super::rendered::LastRendered;
use crate::clients::kubernetes::{CONFIG_MAPS, ConfigMap};
use crate::cluster::OwnAddresses;
use crate::config::NodeConfig;
use crate::host::{Root, overlay};
use crate::logging::notice::Notice;
use crate::model::overlay::{CONFIG_MAP, PEERS, Peer, Setup, Underlay};
use crate::net::addresses;
use crate::net::retry::Backoff;
use crate::node::api_access;

const INTERVAL: Duration = Duration::from_secs(60);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

pub async fn run(
    root: &Root,
    config: &NodeConfig,
    own: Option<&OwnAddresses>,
    rendered: &LastRendered,
) {
    let (Some(settings), Some(own)) = (config.network.overlay(), own) else {
        if overlay::is_set_up(root).unwrap_or_default() {
            log::info!("removing the overlay, which the config no longer has");
            Notice::default().check(overlay::remove(root).await);
        }
        return;
    };
    let selector = format!("metadata.name={CONFIG_MAP}");
    let selector = [("fieldSelector", selector.as_str())];
    let (mut reading, mut applying) = (Notice::default(), Notice::default());
    let mut backoff = Backoff::new(SHORTEST_INTERVAL, LONGEST_RETRY);
    // The node's name and its peers. They outlast an outage of the API, so that repairs go on.
    let mut known = None;
    let mut applied = None;
    loop {
        let read = async {
            let watched = rendered.watched().await;
            let (api, name) = api_access::connect(root, &watched)?;
            let (found, version) = api.list::<ConfigMap>(&CONFIG_MAPS, &selector).await?;
            if let Some(text) = found.first().and_then(|it| it.get(PEERS)) {
                known = Some((name, serde_json::from_str::<Vec<Peer>>(text)?));
            }
            anyhow::Ok((api, version))
        };
        let watch = (read.await)
            .inspect_err(|cause| {
                reading.say(log::Level::Info, format!("the overlay waits: {cause:#}"))
            })
            .ok();
        let apply = async {
            let Some((name, peers)) = &known else {
                return Ok(());
            };
            let address = *own.now().first().context("the node has no address")?;
            let mtu = addresses::mtu_at(address)
                .with_context(|| format!("no interface has the node's address {address}"))?;
            let (underlay, ranges) = (Underlay { address, mtu }, &config.cluster.pod_cidrs);
            let Some(setup) = Setup::of(name, peers, underlay, settings, ranges) else {
                reading.say(log::Level::Info, format!("the overlay waits: the Node {name} has no free range within `cluster.podCidrs` yet"));
                return Ok(());
            };
            overlay::apply(&setup, applied.take().as_ref()).await?;
            let unreachable = applied.insert(setup).unreachable.join(", ");
            anyhow::ensure!(
                unreachable.is_empty(),
                "pods on {unreachable} are out of reach, since no address there has the family of {address}"
            );
            Ok(())
        };
        let is_settled = applying.check(apply.await.context("the overlay")).is_some();
        match watch.filter(|_| is_settled || applied.is_some()) {
            Some((api, version)) => {
                backoff.reset();
                let changed = api.changed(&CONFIG_MAPS, &selector, &version, INTERVAL);
                tokio::join!(changed, sleep(SHORTEST_INTERVAL));
            }
            None => sleep(backoff.next_delay()).await,
        }
    }
}
