//! Waiting until a new or restored cluster can run pods.

use std::time::Duration;

use anyhow::{Result, bail};

use super::first_run::{self, READY_TIMEOUT};
use crate::clients::cluster_config::Object;
use crate::clients::kubernetes::{self, Kubernetes, Pod, SYSTEM_PODS};
use crate::cluster::controllers::admins;
use crate::config::NodeConfig;
use crate::config::layer::Layer;
use crate::config::saved::Loaded;
use crate::logging::notice::Notice;
use crate::model::{addons, control_plane};
use crate::net::Deadline;
use crate::node::Machine;
use crate::setup::keys::ClusterCa;

pub(super) async fn wait(machine: &Machine, loaded: &Loaded, deadline: Deadline) -> Result<()> {
    let deadline = deadline.or_after(READY_TIMEOUT);
    // Without a pod network the node cannot turn Ready, and the operator needs the API to add one.
    let plane = loaded.config.control_plane.as_ref();
    let has_network =
        loaded.config.network.has_bridge() || plane.is_some_and(|it| !it.manifests.is_empty());
    if has_network {
        first_run::wait_until_ready(machine, loaded, deadline).await?;
    }
    let api = ClusterCa::of_node(&machine.root)?.connect(&control_plane::local_url())?;
    let mut notice = Notice::default();
    while let Err(cause) = works(&api, &loaded.config, has_network).await {
        if deadline.remaining().is_some_and(|left| left.is_zero()) {
            bail!("the cluster does not work yet: {cause:#}; `nodeboot doctor` says more");
        }
        notice.say(
            log::Level::Info,
            format!("waiting for the cluster: {cause:#}"),
        );
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    if !has_network {
        log::warn!("the node turns Ready once you have installed a CNI add-on");
    }
    Ok(())
}

/// Fails with what is missing before pods can be created, use Services and look up names.
async fn works(api: &Kubernetes, config: &NodeConfig, has_network: bool) -> Result<()> {
    let account = [
        "api",
        "v1",
        "namespaces",
        "default",
        "serviceaccounts",
        "default",
    ];
    anyhow::ensure!(
        api.get::<kubernetes::Object>(&account).await?.is_some()
            && admins::was_bound(
                api,
                &config.control_plane.clone().unwrap_or_default().admin_group
            )
            .await?
            && Object::config(&Layer::Members)
                .read(api)
                .await?
                .bytes
                .is_some(),
        "it is still starting"
    );
    let add_ons = [
        (
            "kube-proxy",
            "k8s-app=kube-proxy",
            addons::kube_proxy_image(config),
        ),
        (
            "CoreDNS",
            addons::CORE_DNS_SELECTOR,
            addons::core_dns_image(config).filter(|_| has_network),
        ),
    ];
    for (name, label, _) in add_ons.iter().filter(|(.., image)| image.is_some()) {
        let (pods, _) = api
            .list::<Pod>(&SYSTEM_PODS, &[("labelSelector", label)])
            .await?;
        if !pods.iter().any(|pod| pod.status.conditions.is_ready()) {
            match pods.iter().flat_map(Pod::missing_images).next() {
                Some(image) => bail!("{name} cannot pull its image {image}"),
                None => bail!("{name} is not ready"),
            }
        }
    }
    Ok(())
}
