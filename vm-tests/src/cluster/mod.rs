//! A cluster that nodeboot makes by itself, from `nodeboot init` on.

mod control_plane;
mod etcd;
pub mod fleet;
pub mod name_server;
pub mod quick_start;
mod writer;

use std::thread;

use anyhow::{Context, Result};
use serde_json::Value;

pub use control_plane::ControlPlane;
pub use etcd::{ETCDCTL, Overview};
pub use fleet::Fleet;
pub use writer::Writer;

use crate::guest::Guest;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::payload::{Containerd, Image, KUBERNETES};
use crate::wait::{in_parallel, wait_for};

pub const NAME: &str = "ha.lab.test";
/// The names of the control-plane nodes, and so of etcd's members.
pub const MEMBERS: [&str; 3] = ["a", "b", "c"];

pub const CONTAINERD: Containerd = Containerd::V1;
const ON_EVERY_NODE: [Image; 4] = [
    Image::Pause,
    Image::Busybox,
    Image::CoreDns,
    Image::KubeProxy(KUBERNETES),
];

pub fn control_plane_images() -> Vec<Image<'static>> {
    [&ON_EVERY_NODE[..], &Image::control_plane(KUBERNETES)].concat()
}

/// Three control-plane nodes and a worker.
pub struct Cluster<'a> {
    pub plane: ControlPlane<'a>,
    pub worker: Guest,
    kubeconfig: String,
}

impl<'a> Cluster<'a> {
    /// Boots the machines in a random order. `extra` holds sections for the control plane's configs.
    pub fn start(lab: &'a Lab, extra: Value) -> Result<Self> {
        let mut plane = ControlPlane::init(lab, &control_plane_images(), extra)?;
        plane.create_machines()?;
        let worker = lab.container("w1")?;
        let mut order = Vec::from_iter(plane.nodes.iter().chain([&worker]));
        fastrand::shuffle(&mut order);
        let names = Vec::from_iter(order.iter().map(|node| node.name())).join(", ");
        lab.step(
            &format!("blank guests boot and apply the configs from init, in the order {names}"),
            || {
                thread::scope(|scope| {
                    let mut joining = None;
                    for node in order {
                        node.boot()?;
                        // A control-plane node's apply must end on its own. A worker's waits for an
                        // API server.
                        match node.name() == worker.name() {
                            true => {
                                joining =
                                    Some(scope.spawn(|| plane.join_worker(&worker, &ON_EVERY_NODE)))
                            }
                            false => plane.join(node)?,
                        }
                    }
                    joining
                        .and_then(|thread| thread.join().ok())
                        .context("the worker's thread failed")?
                })
            },
        )?;
        let cluster = Self {
            kubeconfig: plane.kubeconfig()?,
            plane,
            worker,
        };
        lab.step("etcd has three voters, and the worker is Ready", || {
            Overview::with_voters(&cluster.plane.nodes[0], &MEMBERS)?;
            cluster.wait_for_api_servers()?;
            cluster.kubectl()?.wait_until_ready(&cluster.worker)
        })?;
        Ok(cluster)
    }

    /// A kubectl for any node whose API server is ready now.
    pub fn kubectl(&self) -> Result<Kubectl> {
        wait_for("an API server is ready", 180, || {
            let mut running = self.plane.nodes.iter().filter(|node| node.is_on());
            running
                .find_map(|node| self.ready_kubectl(node).ok())
                .context("none is")?
                .with_rights()
        })
    }

    pub fn wait_for_api_servers(&self) -> Result<()> {
        let wait = |node: &Guest| {
            wait_for(
                &format!("the API server of {} is ready", node.name()),
                180,
                || self.ready_kubectl(node),
            )
        };
        in_parallel(&self.plane.nodes, wait).map(drop)
    }

    fn ready_kubectl(&self, node: &Guest) -> Result<Kubectl> {
        // curl is much cheaper than kubectl, and leaves the processor to what is awaited.
        node.run("curl --silent --fail --max-time 2 --cacert /etc/kubernetes/pki/ca.crt https://127.0.0.1:6443/readyz")?;
        let mut config: Value = serde_yaml::from_str(&self.kubeconfig)?;
        config["clusters"][0]["cluster"]["server"] =
            format!("https://{}:6443", node.address()).into();
        Kubectl::new(self.plane.lab, &config.to_string())
    }
}
