//! Whether a node has anything to lose.

use super::change::gate::Role;
use super::control_plane;
use super::history::History;
use crate::config::NodeConfig;
use crate::config::cluster::Cluster;
use crate::config::saved::Loaded;
use crate::host::etcd_disk::EtcdDisk;
use crate::host::{Root, kubelet_credential};

/// Whether it has joined a cluster or has etcd's data. In doubt it has.
pub fn is_in_cluster(root: &Root, config: &NodeConfig) -> bool {
    // A control-plane node gives kubelet its certificate before there is a cluster.
    if config.runs_etcd() {
        let contents = EtcdDisk::new(root, &config.etcd).and_then(|disk| disk.contents());
        return contents.map_or(true, |it| it.has_data || it.has_aside);
    }
    config.runs_kubelet() && kubelet_credential::node_name(root).is_some()
}

/// `current` is the config of the current generation.
pub async fn role(root: &Root, current: &Loaded, history: &History) -> Role {
    let config = &current.config;
    let is_used = match config.cluster == Cluster::default() {
        // A kubelet with a kubeconfig of the operator's may run pods before any config is proved.
        true => history.has_good() || is_in_cluster(root, config),
        false => is_in_cluster(root, config),
    };
    if !is_used {
        Role::Unused
    } else if config.daemon.coordinated
        || config.uses_discovery()
        || control_plane::joins_nodeboot(root, current).await
    {
        Role::Coordinated
    } else {
        Role::Uncoordinated
    }
}
