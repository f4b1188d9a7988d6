//! Taking a host out of the layers of the cluster's config.

use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::cluster::Cluster;
use super::{composition, definition};
use crate::config::Problems;
use crate::config::control_plane::MemberName;
use crate::config::layer::Layer;
use crate::inspect::fleet::{Fleet, FleetNode, Position};
use crate::setup::signing;
use crate::source::revision::{self, Revision};
use crate::types::DnsName;

/// The control-plane nodes that stay, and that report.
fn staying_nodes(fleet: Fleet, leaving: &str) -> Vec<FleetNode> {
    let is_silent = |node: &FleetNode| node.summary.as_ref().is_none_or(|it| it.is_silent());
    let stays =
        |node: &FleetNode| node.is_control_plane() && node.name != leaving && !is_silent(node);
    fleet.nodes.into_iter().filter(stays).collect()
}

/// The new list of members would wait behind such a change, or as an emergency take it along untried.
pub(super) async fn check_no_other_change(cluster: &Cluster, leaving: &str) -> Result<()> {
    let (fleet, layers) = (Fleet::read(&cluster.api).await?, cluster.layers().await?);
    ensure!(
        !fleet.is_paused,
        Problems::one("rollouts are paused; run `nodeboot rollout resume` first")
    );
    let own = [Layer::Base, Layer::Members].map(|it| Revision::of(layers[&it].as_bytes()).id);
    let is_clear = |node: &FleetNode| match node.change {
        Position::Current => true,
        Position::Waiting | Position::Changing => {
            let change = node
                .summary
                .as_ref()
                .and_then(|it| it.report.requested_change().or(it.report.change()));
            change.is_some_and(|it| it.added.iter().all(|id| own.contains(id)))
        }
        _ => false,
    };
    match staying_nodes(fleet, leaving)
        .iter()
        .find(|it| !is_clear(it))
    {
        Some(node) => bail!(Problems::one(format!(
            "{} is paused, or is not through with a config change, as `nodeboot nodes` shows; let that change end, \
             or take it out of the cluster file and apply the file",
            node.name
        ))),
        None => Ok(()),
    }
}

/// Publishes the list of members without it, and fails until the others run on that.
pub(super) async fn drop_member(cluster: &Cluster, name: &str, member: &MemberName) -> Result<()> {
    let (stored, state) = (cluster.layers().await?, cluster.state().await?);
    let members = Vec::from_iter(state.members.iter().filter(|it| *it != member));
    let old = &stored[&Layer::Members];
    let mut body = definition::edited(
        &Layer::Members,
        old,
        &json!({"controlPlane": {"members": members}}),
    )?;
    let (before, id) = (
        Revision::of(old.as_bytes()),
        Revision::of(body.as_bytes()).id,
    );
    let has_it = |node: &FleetNode| {
        node.change == Position::Current
            && node.progress().is_some_and(|it| it.documents.contains(&id))
    };
    let staying = staying_nodes(Fleet::read(&cluster.api).await?, name);
    let Some(behind) = staying.iter().find(|it| !has_it(it)) else {
        ensure!(before.id == id, "none of them reports");
        return Ok(());
    };
    // No slot is granted while a member is down, and the one that leaves still counts.
    let is_blocked =
        state.nodes.get(name).is_none_or(|it| !it.works) || staying.len() < members.len();
    if is_blocked {
        body = revision::as_emergency(&body);
    }
    if before.id != id || is_blocked && !before.is_emergency {
        let signed = signing::layer(&cluster.keys.signing, &Layer::Members, &body, Some(old))?;
        cluster
            .publish(&stored, &[(Layer::Members, signed)].into())
            .await?;
    }
    bail!("{} has yet to take the new list of members", behind.name)
}

/// Takes its address out of the seeds, and empties its own layer, which may hold secrets.
pub(super) async fn forget_in_config(
    cluster: &Cluster,
    name: &DnsName,
    seed: Option<IpAddr>,
) -> Result<()> {
    let (stored, key) = (cluster.layers().await?, &cluster.keys.signing);
    let (mut next, mut seeds) = (
        stored.clone(),
        definition::merged(&stored, &[Layer::Base])?.discovery.seeds,
    );
    seeds.retain(|it| seed.is_none_or(|seed| it.host != seed.to_string()));
    if !seeds.is_empty() {
        composition::edit(
            &mut next,
            Layer::Base,
            &json!({"discovery": {"seeds": seeds}}),
            key,
        )?;
    }
    for layer in [
        Layer::Worker(name.clone()),
        Layer::ControlPlaneNode(name.clone()),
    ] {
        if stored.contains_key(&layer) {
            let empty = definition::layer_text(&layer, &json!({}));
            composition::put(&mut next, layer, &empty, key)?;
        }
    }
    cluster.publish(&stored, &next).await
}
