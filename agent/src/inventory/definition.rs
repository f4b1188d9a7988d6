//! A cluster file as the layers of a cluster's config. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use serde_json::{Value, json};

use crate::assets::lock;
use crate::config::cluster_file::{ClusterFile, Host, Section};
use crate::config::control_plane::MemberName;
use crate::config::layer::Layer;
use crate::config::saved::Loaded;
use crate::config::skew;
use crate::config::versions::Program;
use crate::config::{
    self, Document, Findings, NodeConfig, Origins, Problem, Problems, Step, sparse, stream, yaml,
};
use crate::model::formats::overlaid;
use crate::node::validation;
use crate::setup::new_cluster::{Draft, with_header, written};
use crate::setup::publish::named;
use crate::source::revision;
use crate::stored::files::JOIN_TOKEN;
use crate::types::Sha256;

/// Each layer's text, signed or not.
type Texts = BTreeMap<Layer, String>;

pub struct Definition {
    pub file: ClusterFile,
    /// As the operator wrote it.
    pub text: String,
    /// The layers that the file has something for, without their locks.
    pub layers: Texts,
    pub warnings: Vec<String>,
    origins: Origins,
}

pub fn document(layer: &Layer, text: &str) -> Document {
    named(&format!("cluster:{layer}"), text)
}

/// The comment also gives each layer a revision of its own.
pub fn layer_text(layer: &Layer, sections: &Value) -> String {
    let text = stream::join(&[&yaml::to_string(&with_header(sections))]);
    format!("# cluster:{layer}, which `nodeboot cluster apply` replaces.\n{text}")
}

/// The unsigned text of a layer, with `changes` laid over it.
pub fn edited(layer: &Layer, text: &str, changes: &Value) -> Result<String, Problems> {
    let (_, sections) = written(vec![document(layer, text)])?;
    let next = overlaid(sections.clone(), changes);
    Ok(match next == sections {
        true => revision::body(text).into(),
        false => yaml::to_string(&with_header(&next)),
    })
}

/// What the `wanted` layers set, of those that there are.
pub fn merged(texts: &Texts, wanted: &[Layer]) -> Result<NodeConfig, Problems> {
    Ok(written(documents(texts, wanted))?.0)
}

fn documents(texts: &Texts, wanted: &[Layer]) -> Vec<Document> {
    Vec::from_iter(
        wanted
            .iter()
            .filter_map(|it| Some(document(it, texts.get(it)?))),
    )
}

impl Definition {
    /// Refuses a file that would give any host a bad config.
    pub fn parse(documents: Vec<Document>) -> Result<Self, Problems> {
        let texts = Vec::from_iter(documents.iter().filter_map(Document::text));
        let (file, origins) = config::read(documents, ClusterFile::check).map_err(|problems| {
            // The other problems of another kind of file would only mislead.
            let is_other_kind = problems.iter().any(|it| it.path == "kind");
            Problems::from_iter(
                problems
                    .into_iter()
                    .filter(|it| !is_other_kind || it.path == "kind"),
            )
        })?;
        let whole = sparse::of(&file, &origins);
        let mut sections =
            BTreeMap::from([(Layer::All, json!({})), (Layer::ControlPlane, json!({}))]);
        for section in file.sections() {
            let value = section.path.iter().fold(&whole, |value, step| match step {
                Step::Key(key) => &value[key],
                Step::Index(index) => &value[index],
            });
            sections.insert(section.layer, value.clone());
        }
        let is_schedulable = file.hosts.iter().all(Host::is_control_plane);
        let text = |(layer, value): (Layer, Value)| {
            let defaults = match layer {
                Layer::ControlPlane => json!({"controlPlane": {"schedulable": is_schedulable}}),
                _ => json!({}),
            };
            let text = layer_text(&layer, &overlaid(defaults, &value));
            (layer, text)
        };
        let mut definition = Self {
            text: stream::join(&Vec::from_iter(texts.iter().map(String::as_str))),
            layers: sections.into_iter().map(text).collect(),
            warnings: origins.warnings(&Findings::default()),
            file,
            origins,
        };
        let mut all = definition.base_layers(Ipv4Addr::LOCALHOST.into())?;
        all.extend(definition.layers.clone());
        let warnings = definition.check(&all)?;
        definition.warnings.extend(warnings);
        Ok(definition)
    }

    /// The defaults that a new cluster keeps for life. `address` is that of its first node.
    pub fn base_layers(&self, address: IpAddr) -> Result<Texts, Problems> {
        let given = merged(&self.layers, &Layer::OF_CONTROL_PLANE).map_err(|it| self.locate(it))?;
        let mut layers = Texts::from(Draft::defaults(&given, &[address]).split()?.0);
        let seeds = json!({"discovery": {"seeds": [address]}});
        let base = edited(&Layer::Base, &layers[&Layer::Base], &seeds)?;
        layers.insert(Layer::Base, base);
        Ok(layers)
    }

    /// One host of each set of hosts that get the same of these `layers`.
    pub fn distinct_hosts(&self, layers: &Texts) -> Vec<&Host> {
        let mut seen = BTreeSet::new();
        let followed = |host: &Host| {
            Vec::from_iter(
                host.layers()
                    .into_iter()
                    .filter(|it| layers.contains_key(it)),
            )
        };
        Vec::from_iter(
            self.file
                .hosts
                .iter()
                .filter(|host| seen.insert(followed(host))),
        )
    }

    /// Checks the whole config that each host gets from `layers`. Returns the warnings.
    pub fn check(&self, layers: &Texts) -> Result<Vec<String>, Problems> {
        let of_control_plane = merged(layers, &Layer::OF_CONTROL_PLANE).unwrap_or_default();
        let check = |host: &Host| {
            let mut loaded = whole_config(layers, host)?;
            let versions =
                [&loaded.config, &of_control_plane].map(|it| it.version(Program::Kubelet));
            if let [Some(own), Some(server)] = versions {
                skew::kubelet(own, server)
                    .map_err(|cause| Problems::one(format!("{}: {cause}", host.name)))?;
            }
            let unlocked = lock::unlocked(&loaded.config);
            loaded
                .config
                .assets
                .extend(unlocked.into_iter().map(lock::placeholder));
            validation::check(&loaded, None)
        };
        let (mut warnings, mut problems) = (BTreeSet::new(), BTreeMap::new());
        for host in self.distinct_hosts(layers) {
            match check(host) {
                Ok(found) => warnings.extend(found),
                Err(found) => problems.extend(
                    self.locate(found)
                        .into_iter()
                        .map(|it| (it.to_string(), it)),
                ),
            }
        }
        match problems.is_empty() {
            true => Ok(warnings.into_iter().collect()),
            false => Err(problems.into_values().collect()),
        }
    }

    /// Moves problems from a layer's text to their place in the cluster file.
    pub fn locate(&self, problems: Problems) -> Problems {
        let sections = self.file.sections();
        let locate = |problem: Problem| {
            let is_its = |layer: &Layer| problem.file == Some(format!("cluster:{layer}"));
            let section = sections.iter().find(|it| is_its(&it.layer));
            // A merged section has the place of its lowest layer, which may not be in the file.
            let place = |it: &Section| self.origins.place_of(&it.path, &problem);
            let likeliest = || {
                sections
                    .iter()
                    .rev()
                    .map(place)
                    .filter(|it| it.0 > 0)
                    .max_by_key(|it| it.0)
            };
            let located = section
                .map(place)
                .or_else(likeliest)
                .map(|(_, located)| located);
            located.unwrap_or(Problem {
                file: None,
                line: None,
                ..problem
            })
        };
        problems.into_iter().map(locate).collect()
    }
}

/// A host's layers, under what `join` would give it.
pub fn whole_config(layers: &Texts, host: &Host) -> Result<Loaded, Problems> {
    let mut own = json!({"node": {"name": host.name, "pool": host.pool}});
    if host.is_control_plane() {
        let member = MemberName::of_node(&host.name).map_err(Problems::one)?;
        own["controlPlane"] = json!({"member": member, "members": [member]});
    } else {
        own["cluster"] =
            json!({"ca": {"sha256": Sha256::of(b"")}, "token": {"from": JOIN_TOKEN.path}});
    }
    let own = named("the host's own config", &own.to_string());
    Loaded::parse([documents(layers, &host.layers()), vec![own]].concat())
}
