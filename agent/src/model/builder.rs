//! Collects resources, and refuses those that cannot exist together.

use std::collections::{BTreeMap, HashMap};

use super::impact::Impact;
use super::resource::{Component, Resource, ResourceId, Retention, Spec, Tolerance, Unit};
use super::tuning::Policies;
use crate::config::{Findings, RESOURCE_LIMIT, Step};
use crate::types::AbsolutePath;

/// Everything that the node should have.
#[derive(Debug, Default)]
pub struct Resources {
    list: Vec<Resource>,
    by_id: HashMap<ResourceId, usize>,
    by_path: BTreeMap<AbsolutePath, usize>,
    pub warnings: Findings,
    /// The image of containerd's sandboxes, if nodeboot configures it.
    pub pause_image: String,
    pub runtime_socket: Option<AbsolutePath>,
    pub kubelet_policies: Option<Policies>,
}

impl std::ops::Deref for Resources {
    type Target = [Resource];

    fn deref(&self) -> &[Resource] {
        &self.list
    }
}

impl Resources {
    pub fn position(&self, id: &ResourceId) -> Option<usize> {
        self.by_id.get(id).copied()
    }

    pub fn has(&self, id: &ResourceId) -> bool {
        self.by_id.contains_key(id)
    }

    pub fn find(&self, id: &ResourceId) -> Option<&Resource> {
        Some(&self.list[self.position(id)?])
    }

    /// The resource that fills `path`.
    pub fn position_at(&self, path: &AbsolutePath) -> Option<usize> {
        self.by_path.get(path).copied()
    }

    pub fn at(&self, path: &AbsolutePath) -> Option<&Resource> {
        Some(&self.list[self.position_at(path)?])
    }

    /// The resources that fill `dir` or a path below it.
    pub fn within<'a>(&'a self, dir: &'a AbsolutePath) -> impl Iterator<Item = &'a Resource> {
        (self.by_path.range(dir..))
            .take_while(|(path, _)| path.as_str().starts_with(dir.as_str()))
            .filter(move |(path, _)| path.is_within(dir))
            .map(|(_, index)| &self.list[*index])
    }
}

#[derive(Default)]
pub struct Builder {
    pub resources: Resources,
    /// The part of the config that each resource comes from, for messages.
    origins: Vec<Vec<Step>>,
    origin: Vec<Step>,
    retention: Retention,
    pub findings: Findings,
    /// From [`Self::order`] and [`Self::add_input`], until all resources are here.
    orders: Vec<(ResourceId, ResourceId)>,
    inputs: Vec<(ResourceId, ResourceId)>,
}

impl Builder {
    pub fn new(findings: Findings) -> Self {
        Self {
            findings,
            ..Self::default()
        }
    }

    /// Says which part of the config the next resources come from.
    pub fn begin(&mut self, origin: Vec<Step>) {
        self.origin = origin;
        self.retention = Retention::Pruned;
    }

    /// Like [`Self::begin`], for the resources that make up `component`.
    pub fn begin_component(&mut self, origin: Vec<Step>, component: Component) {
        self.origin = origin;
        self.retention = Retention::PartOf(component);
    }

    pub fn add(&mut self, spec: impl Into<Spec>) -> ResourceId {
        self.add_after(spec, Vec::new())
    }

    pub fn add_after(&mut self, spec: impl Into<Spec>, after: Vec<ResourceId>) -> ResourceId {
        let spec = spec.into();
        let id = spec.id();
        let resources = &mut self.resources;
        let mut paths = spec.paths().into_iter();
        let conflict =
            (resources.position(&id)).or_else(|| paths.find_map(|p| resources.position_at(p)));
        if let Some(conflict) = conflict {
            let name = spec.location().map_or(id.to_string(), ToString::to_string);
            let message = format!("{name} is also set by `{}`", self.origin_of(conflict));
            self.problem(self.origin.clone(), message);
            return id;
        }
        let index = resources.list.len();
        resources.by_id.insert(id.clone(), index);
        (resources.by_path).extend(spec.paths().into_iter().map(|path| (path.clone(), index)));
        resources.list.push(Resource {
            id: id.clone(),
            spec,
            after,
            retention: self.retention,
            tolerance: Tolerance::None,
            impact: None,
        });
        self.origins.push(self.origin.clone());
        id
    }

    /// Makes `then` wait for `first`. Either may be added later, or never.
    pub fn order(&mut self, first: &ResourceId, then: &ResourceId) {
        self.orders.push((first.clone(), then.clone()));
    }

    /// Makes `input` one of `unit`'s inputs. The unit may be added later, or never.
    pub fn add_input(&mut self, input: &ResourceId, unit: &ResourceId) {
        self.inputs.push((input.clone(), unit.clone()));
    }

    /// The part of the config that a resource comes from.
    pub fn origin(&self, id: &ResourceId) -> Vec<Step> {
        let index = self.resources.position(id);
        index.map_or_else(Vec::new, |index| self.origins[index].clone())
    }

    pub fn get_mut(&mut self, id: &ResourceId) -> Option<&mut Resource> {
        let index = self.resources.position(id)?;
        Some(&mut self.resources.list[index])
    }

    pub fn unit_mut(&mut self, id: &ResourceId) -> Option<&mut Unit> {
        match &mut self.get_mut(id)?.spec {
            Spec::Unit(unit) => Some(unit),
            _ => None,
        }
    }

    /// Adds a resource that stays on the node when the config drops it.
    pub fn add_kept(&mut self, spec: impl Into<Spec>) -> ResourceId {
        let id = self.add(spec);
        self.retain(&id, Retention::Kept);
        id
    }

    /// Overrides what happens to a resource once the config drops it.
    pub fn retain(&mut self, id: &ResourceId, retention: Retention) {
        if let Some(resource) = self.get_mut(id) {
            resource.retention = retention;
        }
    }

    pub fn tolerate(&mut self, id: &ResourceId, tolerance: Tolerance) {
        if let Some(resource) = self.get_mut(id) {
            resource.tolerance = tolerance;
        }
    }

    /// The resources so far that satisfy `wanted`.
    pub fn ids(&self, wanted: impl Fn(&Resource) -> bool) -> Vec<ResourceId> {
        let found = self.resources.iter().filter(|resource| wanted(resource));
        found.map(|resource| resource.id.clone()).collect()
    }

    /// The resources so far that write at or below `dir`.
    pub fn ids_within(&self, dir: &str) -> Vec<ResourceId> {
        self.ids(|it| it.spec.location().is_some_and(|path| path.is_within(dir)))
    }

    pub fn problem(&mut self, path: Vec<Step>, message: impl Into<String>) {
        self.findings.add(path, message);
    }

    /// The value, or a problem at `path`.
    pub fn checked<T>(&mut self, path: Vec<Step>, value: Result<T, impl ToString>) -> Option<T> {
        (value.map_err(|cause| self.problem(path, cause.to_string()))).ok()
    }

    fn origin_of(&self, index: usize) -> String {
        (self.origins[index].iter()).fold(String::new(), |path, step| step.after(&path))
    }

    pub fn finish(mut self) -> Result<Resources, Findings> {
        for (first, then) in std::mem::take(&mut self.orders) {
            if let Some(resource) = self.get_mut(&then) {
                resource.after.push(first);
            }
        }
        for (input, unit) in std::mem::take(&mut self.inputs) {
            if let Some(unit) = self.unit_mut(&unit) {
                unit.inputs.push(input);
            }
        }
        for resource in &mut self.resources.list {
            resource.impact = Impact::of(resource);
        }
        let resources = &self.resources;
        if resources.len() > RESOURCE_LIMIT {
            let count = resources.len();
            let message = format!("the config has {count} resources, over the limit of 100,000");
            self.findings.add(Vec::new(), message);
        }
        for (resource, origin) in resources.iter().zip(&self.origins) {
            let Some(path) = resource.spec.location() else {
                continue;
            };
            let is_archive = resource.spec.paths().is_empty();
            let own = Some(path.clone()).filter(|_| is_archive);
            let is_file = |above: &_| {
                resources
                    .at(above)
                    .is_some_and(|it| !it.spec.can_hold_paths())
            };
            if let Some(file) = own.into_iter().chain(path.ancestors()).find(is_file) {
                let message =
                    format!("{path} needs {file} to be a directory, but it is set as a file");
                self.findings.add(origin.clone(), message);
            } else if path.parent().is_none() && !is_archive {
                self.findings
                    .add(origin.clone(), "`/` itself cannot be set");
            }
        }
        self.resources.warnings = self.findings.take_warnings();
        match self.findings.is_empty() {
            true => Ok(self.resources),
            false => Err(self.findings),
        }
    }
}
