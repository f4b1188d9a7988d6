//! What a cloud's facts mean for kubelet.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::resource::ResourceId;
use super::{Builder, tuning};
use crate::config::NodeConfig;
use crate::config::network::AwsVpc;
use crate::config::node::LabelValue;
use crate::config::tuning::GracefulShutdown;
use crate::facts::Facts;
use crate::types::{Cloud, PodCapacity, Span};

/// For a unit that runs nodeboot, which must see the same facts as the run that wrote it.
pub fn flag(facts: &Facts) -> String {
    match &facts.cloud {
        Some(instance) => format!("--cloud={}", instance.provider),
        None => "--cloud=none".into(),
    }
}

/// The node's labels: the cloud's, and over them the config's.
pub fn labels(config: &NodeConfig, facts: &Facts) -> BTreeMap<String, String> {
    let mut labels = BTreeMap::new();
    if let Some(instance) = facts.cloud.as_ref().filter(|_| config.defaults.kubelet) {
        // Hetzner is retiring its zones, and its controller manager has a setting for the label.
        let is_controllers =
            instance.provider == Cloud::Hetzner && config.cluster.external_cloud_provider;
        let zone = instance.zone.as_deref().filter(|_| !is_controllers);
        let size = instance.instance_type.as_deref();
        let lifecycle = instance.spot.then_some("spot");
        for (key, value) in [
            ("topology.kubernetes.io/region", instance.region.as_deref()),
            ("topology.kubernetes.io/zone", zone),
            ("node.kubernetes.io/instance-type", size),
            ("node.kubernetes.io/lifecycle", lifecycle),
        ] {
            // A private cloud's names may hold anything, and kubelet would not start with them.
            if let Some(value) = value.filter(|value| value.parse::<LabelValue>().is_ok()) {
                labels.insert(key.into(), value.into());
            }
        }
    }
    let given = config.node.labels.iter();
    labels.extend(given.map(|(key, value)| (key.to_string(), value.to_string())));
    labels
}

/// In a warm pool all is prepared, but kubelet does not start, even after a reboot.
pub fn hold_back_kubelet(facts: &Facts, out: &mut Builder) {
    let kubelet = ResourceId::unit("kubelet.service");
    if facts.cloud.as_ref().is_some_and(|it| it.standby)
        && let Some(unit) = out.unit_mut(&kubelet)
    {
        (unit.enabled, unit.running) = (Some(false), Some(false));
    }
}

/// Compute Engine preempts a machine by pressing its power button, and cuts the power 30 s later.
/// Unless the config has settings for shutdowns, kubelet holds the shutdown for that long.
pub fn default_shutdown(config: &NodeConfig, facts: &Facts) -> Option<GracefulShutdown> {
    let is_preemptible = (facts.cloud.iter()).any(|it| it.provider == Cloud::Gce && it.spot);
    let own = json!(config.kubelet.config);
    let flags = json!(config.kubelet.flags).to_string();
    // kubelet refuses our periods beside periods by priority, or with the feature off.
    let is_configured = (config.kubelet.config.keys())
        .any(|key| key.starts_with("shutdownGracePeriod"))
        || own["featureGates"]["GracefulNodeShutdown"] == false
        || flags.contains("GracefulNodeShutdown")
        || config.tuning.graceful_shutdown.is_some();
    (is_preemptible && config.runs_kubelet() && !is_configured).then_some(GracefulShutdown {
        period: Span::seconds(30),
        critical_pods: None,
    })
}

/// Adds to a KubeletConfiguration.
pub fn extend_settings(config: &NodeConfig, facts: &Facts, settings: &mut Value) {
    let Some(instance) = &facts.cloud else { return };
    settings["providerID"] = json!(instance.provider_id);
    if let Some(shutdown) = default_shutdown(config, facts) {
        tuning::set_shutdown(shutdown, settings);
    }
}

/// Each interface keeps one address for itself. The CNI and kube-proxy need none.
pub fn max_pods(vpc: AwsVpc, capacity: PodCapacity) -> u64 {
    const HOST_NETWORK_PODS: u64 = 2;
    const PREFIX_SIZE: u64 = 16;
    let interfaces = (capacity.interfaces).saturating_sub(vpc.custom_networking.into());
    let slots =
        u64::from(interfaces) * u64::from(capacity.addresses_per_interface.saturating_sub(1));
    if !(vpc.prefix_delegation && capacity.takes_prefixes) {
        return slots + HOST_NETWORK_PODS;
    }
    // With prefixes the addresses never run out first, so AWS advises a limit by size.
    (slots * PREFIX_SIZE + HOST_NETWORK_PODS).min(if capacity.cpus > 30 { 250 } else { 110 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn max_pods_follow_the_interfaces_of_the_type() {
        let of = |interfaces, addresses_per_interface, cpus, takes_prefixes| {
            let capacity = PodCapacity {
                interfaces,
                addresses_per_interface,
                cpus,
                takes_prefixes,
            };
            let vpc = |prefix_delegation, custom_networking| AwsVpc {
                prefix_delegation,
                custom_networking,
            };
            [vpc(false, false), vpc(false, true), vpc(true, false)].map(|it| max_pods(it, capacity))
        };
        assert_eq!(of(3, 10, 2, true), [29, 20, 110], "m5.large");
        assert_eq!(of(2, 2, 2, true), [4, 3, 34], "t3.nano");
        assert_eq!(of(15, 50, 96, true), [737, 688, 250], "m5.24xlarge");
        assert_eq!(of(2, 10, 2, false), [20, 11, 20], "m4.large");
    }
}
