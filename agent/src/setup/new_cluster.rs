//! The config of a cluster that `up` makes: the operator's, over defaults that need no choice.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use serde_json::{Value, json};

use super::publish::{check_partial, named};
use super::{configs, lock_file};
use crate::assets::lock;
use crate::config::assets::ImageName;
use crate::config::layer::Layer;
use crate::config::saved::Loaded;
use crate::config::versions::{Program, defaults};
use crate::config::{self, ApiVersion, Document, Kind, NodeConfig, Problems, sparse, yaml};
use crate::facts::Facts;
use crate::model::{images, packages};
use crate::net::Deadline;
use crate::node::Machine;
use crate::types::{Arch, Version};

/// It need not resolve, and the domain is set aside for private use.
const NAME: &str = "nodeboot.internal";

/// What `up` and `pack` share.
#[derive(clap::Args)]
#[group(id = "new_cluster")]
pub struct Options {
    /// The version of Kubernetes, in place of `versions.kubernetes`
    #[arg(long, value_name = "VERSION")]
    kubernetes: Option<Version>,
    /// Leave the pod network to a CNI add-on
    #[arg(long)]
    no_overlay: bool,
    #[command(flatten)]
    pub locking: lock_file::Options,
}

impl Options {
    /// The flags that stand for keys of the config.
    pub fn document(&self) -> Option<Document> {
        let mut sections = json!({});
        if let Some(version) = &self.kubernetes {
            sections["versions"]["kubernetes"] = json!(version);
        }
        if !self.locking.mirror.is_empty() {
            sections["versions"]["mirrors"] = json!(self.locking.mirror);
        }
        if self.no_overlay {
            sections["network"]["overlay"]["enabled"] = json!(false);
        }
        (sections != json!({})).then(|| named("the flags", &sections.to_string()))
    }
}

/// A config's `sections` as a whole document.
pub fn with_header(sections: &Value) -> Value {
    let header = json!({"apiVersion": ApiVersion::V1, "kind": Kind::NodeConfig});
    crate::model::formats::overlaid(header, sections)
}

/// What `documents` set, once they are merged.
pub fn written(documents: Vec<Document>) -> Result<(NodeConfig, Value), Problems> {
    let documents = [
        vec![named("the defaults", &with_header(&json!({})).to_string())],
        documents,
    ]
    .concat();
    let (config, origins) = config::read::<NodeConfig>(documents, |_, _| ())?;
    let written = sparse::of(&config, &origins);
    Ok((config, written))
}

#[derive(Clone)]
pub struct Draft {
    /// Those that do not depend on the machine come first.
    versions: Document,
    defaults: Document,
    chosen: Vec<Document>,
}

impl Draft {
    /// `addresses` are those of the first node, if it is known.
    pub fn new(
        machine: &Machine,
        mut chosen: Vec<Document>,
        options: &Options,
        addresses: &[IpAddr],
    ) -> Result<Self, Problems> {
        chosen.extend(options.document());
        let (given, _) = written(chosen.clone())?;
        let draft = Self {
            chosen,
            ..Self::defaults(&given, addresses)
        };
        check_partial(machine, &draft.documents())?;
        Ok(draft)
    }

    /// What a cluster with the `given` config gets besides.
    pub fn defaults(given: &NodeConfig, addresses: &[IpAddr]) -> Self {
        let mut versions = json!({});
        if given.version(Program::Kubelet).is_none() {
            versions["kubernetes"] = json!(defaults::KUBERNETES);
        }
        let (cluster, network) = (&given.cluster, &given.network);
        let mut sections = json!({});
        // A worker's config for some other cluster gets no control plane.
        if given.control_plane.is_some() || cluster.token.is_none() && !cluster.identity {
            let address = given.node.addresses.first().or(addresses.first()).copied();
            let (services, pods) =
                configs::ranges(&cluster.service_cidrs, &cluster.pod_cidrs, address);
            sections = json!({
                "cluster": {"name": NAME, "serviceCidrs": services, "podCidrs": pods},
                "controlPlane": {"schedulable": true},
            });
            if network.bridge.is_none() && network.aws_vpc.is_none() {
                sections["network"]["overlay"] = json!({});
            }
            if given.etcd.external.is_none() && given.version(Program::Etcd).is_none() {
                versions["etcd"] = json!(defaults::ETCD);
            }
        }
        Self {
            versions: named("the defaults", &json!({"versions": versions}).to_string()),
            defaults: named("the defaults", &with_header(&sections).to_string()),
            chosen: Vec::new(),
        }
    }

    fn documents(&self) -> Vec<Document> {
        [
            &[self.versions.clone(), self.defaults.clone()],
            &self.chosen[..],
        ]
        .concat()
    }

    /// It is not a whole config, since it lacks what sets a node apart.
    pub fn loaded(&self) -> Result<Loaded, Problems> {
        let (config, origins) = config::read(self.documents(), |_, _| ())?;
        Ok(Loaded {
            config,
            origins,
            ..Loaded::default()
        })
    }

    /// Adds a lock, unless it has one.
    pub async fn lock(
        &mut self,
        machine: &Machine,
        options: &lock_file::Options,
        arches: &[Arch],
        deadline: Deadline,
    ) -> Result<()> {
        let loaded = self.loaded()?;
        let wanted = lock::unlocked(&loaded.config);
        let assets = options
            .assets((machine, &loaded), wanted, arches, &[], deadline)
            .await?;
        self.chosen
            .push(named("the lock", &lock_file::document(&assets).to_string()));
        Ok(())
    }

    /// What the operator chose, with the versions and their lock.
    pub fn chosen(&self) -> Result<Value, Problems> {
        Ok(written([std::slice::from_ref(&self.versions), &self.chosen].concat())?.1)
    }

    /// The text of the two base layers, and the sections that are the first node's own.
    pub fn split(&self) -> Result<([(Layer, String); 2], Value), Problems> {
        let (config, mut base) = written(self.documents())?;
        let of_control_plane = images::of_control_plane(&config);
        let (mut plane, mut own) = (json!({}), json!({}));
        transfer(&mut base, &mut own, &["node"]);
        transfer(&mut base, &mut own, &["controlPlane", "member"]);
        for path in [&["controlPlane"][..], &["etcd"], &["versions", "etcd"]] {
            transfer(&mut base, &mut plane, path);
        }
        for provider in ["rfc2136", "route53", "cloudDns"] {
            transfer(&mut base, &mut plane, &["discovery", "dns", provider]);
        }
        let is_for_control_plane = |item: &Value| {
            let name = item["name"].as_str().unwrap_or_default();
            let is_its_image = |name: ImageName| of_control_plane.contains(&name.normalized());
            name == Program::Etcd.asset() || name.parse().is_ok_and(is_its_image)
        };
        for key in ["assets", "images"] {
            let items = base.get_mut(key).and_then(Value::as_array_mut);
            let taken =
                items.map(|all| Vec::from_iter(all.extract_if(.., |it| is_for_control_plane(it))));
            if let Some(taken) = taken.filter(|it| !it.is_empty()) {
                plane[key] = taken.into();
            }
        }
        let text = |sections| yaml::to_string(&with_header(sections));
        Ok((
            [
                (Layer::Base, text(&base)),
                (Layer::BaseControlPlane, text(&plane)),
            ],
            own,
        ))
    }
}

/// Moves the value at `path`, if there is one.
fn transfer(from: &mut Value, to: &mut Value, path: &[&str]) {
    let Some((last, parents)) = path.split_last() else {
        return;
    };
    let parent = parents
        .iter()
        .try_fold(from, |value, key| value.get_mut(key));
    if let Some(value) = parent.and_then(|it| it.as_object_mut()?.remove(*last)) {
        *path.iter().fold(to, |value, key| &mut value[key]) = value;
    }
}

/// As Debian names them.
pub fn packages_by_name(loaded: &Loaded) -> BTreeSet<String> {
    let mut facts = Facts::example();
    facts.os.id = "debian".into();
    let config = &loaded.config;
    let implied = packages::implied(config, &facts).into_iter();
    let implied = implied
        .filter(|name| !packages::is_listed(config, name))
        .map(String::from);
    let listed = config.packages.iter().filter_map(|package| match package {
        config::assets::Package::Short(name) => Some(name.to_string()),
        config::assets::Package::Long(_) => None,
    });
    implied.chain(listed).collect()
}
