//! The layers of the config that a cluster holds for its nodes.

use std::fmt;
use std::str::FromStr;

use super::NodeConfig;
use super::node::LabelValue;
use crate::types::DnsName;

/// Of a node that can have a layer of its own. It is a label's limit, and leaves room in a file's name.
pub const LONGEST_NAME: usize = 63;

/// A node merges its layers in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    /// What `up` chose or was given, for every node.
    Base,
    /// The same for control-plane nodes.
    BaseControlPlane,
    All,
    ControlPlane,
    Workers,
    /// `controlPlane.members`, which `join --control-plane` adds to.
    Members,
    Pool(LabelValue),
    /// For the one worker with this name.
    Worker(DnsName),
    /// The same for a control-plane node. It is another layer, so that no worker is ever served it.
    ControlPlaneNode(DnsName),
}

impl Layer {
    pub const OF_CONTROL_PLANE: [Self; 5] = [
        Self::Base,
        Self::BaseControlPlane,
        Self::All,
        Self::ControlPlane,
        Self::Members,
    ];

    pub fn of_control_plane(node: Option<&DnsName>) -> Vec<Self> {
        let own = node.filter(|it| it.len() <= LONGEST_NAME).cloned();
        (Self::OF_CONTROL_PLANE.into_iter())
            .chain(own.map(Self::ControlPlaneNode))
            .collect()
    }

    pub fn of_worker(pool: Option<&LabelValue>, node: Option<&DnsName>) -> Vec<Self> {
        let own = node.filter(|it| it.len() <= LONGEST_NAME).cloned();
        let pool = pool.filter(|it| !it.is_empty()).cloned().map(Self::Pool);
        [Self::Base, Self::All, Self::Workers]
            .into_iter()
            .chain(pool)
            .chain(own.map(Self::Worker))
            .collect()
    }

    pub fn of_node(config: &NodeConfig, name: Option<&DnsName>) -> Vec<Self> {
        match config.control_plane {
            Some(_) => Self::of_control_plane(name),
            None => Self::of_worker(config.node.pool.as_ref(), name),
        }
    }

    pub fn reaches_workers(&self) -> bool {
        !matches!(
            self,
            Self::BaseControlPlane | Self::ControlPlane | Self::Members | Self::ControlPlaneNode(_)
        )
    }

    pub fn is_of_one_node(&self) -> bool {
        matches!(self, Self::Worker(_) | Self::ControlPlaneNode(_))
    }

    /// The layers that every node which has this one merges before it.
    pub fn below(&self) -> Vec<Self> {
        let mut layers = match self.reaches_workers() {
            true => Self::of_worker(None, None),
            false => Self::OF_CONTROL_PLANE.into(),
        };
        layers.retain(|layer| layer < self);
        layers
    }

    /// The name of a node's copy, which is also the signed name. The names sort as the layers do.
    pub fn file_name(&self) -> String {
        let rank = match self {
            Self::Base => 10,
            Self::BaseControlPlane => 15,
            Self::All => 20,
            Self::ControlPlane | Self::Workers => 30,
            Self::Members | Self::Pool(_) => 40,
            Self::Worker(_) | Self::ControlPlaneNode(_) => 50,
        };
        format!("{rank}-{}.yaml", self.to_string().replace('/', "-"))
    }

    pub fn of_file_name(name: &str) -> Option<Self> {
        let (_rank, text) = name.strip_suffix(".yaml")?.split_once('-')?;
        let named = |kind| {
            Some(format!(
                "{kind}/{}",
                text.strip_prefix(kind)?.strip_prefix('-')?
            ))
        };
        let text = ["pool", "worker", "control-plane"]
            .into_iter()
            .find_map(named)
            .unwrap_or(text.into());
        text.parse().ok().filter(|it: &Self| it.file_name() == name)
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Base => "base",
            Self::BaseControlPlane => "base-control-plane",
            Self::All => "all",
            Self::ControlPlane => "control-plane",
            Self::Workers => "workers",
            Self::Members => "members",
            Self::Pool(name) => return write!(out, "pool/{name}"),
            Self::Worker(name) => return write!(out, "worker/{name}"),
            Self::ControlPlaneNode(name) => return write!(out, "control-plane/{name}"),
        })
    }
}

impl FromStr for Layer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('/') {
            Some((_, name)) if name.is_empty() || name.len() > LONGEST_NAME => {}
            Some(("pool", name)) => return name.parse().map(Self::Pool),
            Some(("worker", name)) => return name.parse().map(Self::Worker),
            Some(("control-plane", name)) => return name.parse().map(Self::ControlPlaneNode),
            _ => {}
        }
        let mut named = Self::OF_CONTROL_PLANE.into_iter().chain([Self::Workers]);
        let expected = "expected all, control-plane, workers, pool/NAME, worker/NAME, control-plane/NAME, members, base or base-control-plane";
        (named.find(|layer| layer.to_string() == text)).ok_or(expected.into())
    }
}

#[test]
fn the_copies_of_a_nodes_layers_sort_in_their_order() {
    let (pool, node) = ("Batch_1".parse().unwrap(), "a-1.example".parse().unwrap());
    for layers in [
        Layer::of_control_plane(Some(&node)),
        Layer::of_worker(Some(&pool), Some(&node)),
    ] {
        assert!(layers.is_sorted_by_key(Layer::file_name));
        for (index, layer) in layers.iter().enumerate() {
            assert_eq!(layer.to_string().parse().as_ref(), Ok(layer));
            assert_eq!(
                Layer::of_file_name(&layer.file_name()).as_ref(),
                Some(layer)
            );
            assert!(layer.below().iter().all(|it| layers[..index].contains(it)));
        }
    }
}
