//! What `status` shows. This is also its JSON.

use std::time::SystemTime;

use serde::Serialize;

use super::Inspection;
use crate::cluster::etcd::commands::Overview;
use crate::daemon::status::{ChangeStatus, Event, Pending, Phase};
use crate::delivery::adopt;
use crate::facts::member_list::Addresses;
use crate::host::enablement::existing_links;
use crate::host::saved;
use crate::node::following;
use crate::node::history::{self, Standing};
use crate::node::pause::{self, Pause};
use crate::node::timeline::{Span, Timeline};
use crate::pki::Validity;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub phase: Phase,
    pub reason: String,
    pub generation: Option<u64>,
    pub generations: Vec<Generation>,
    pub paused: Option<Pause>,
    pub pending: Option<Pending>,
    pub change: ChangeStatus,
    pub config_error: Option<String>,
    pub problems: Vec<String>,
    pub drift: Vec<String>,
    pub units: Vec<Unit>,
    pub certificates: Vec<Certificate>,
    #[serde(rename = "roster")]
    pub member_list: Addresses,
    pub etcd: Option<Overview>,
    pub events: Vec<Event>,
    pub waterfall: Vec<Span>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Generation {
    pub number: u64,
    pub applied: String,
    pub config: Vec<String>,
    pub standing: &'static str,
    /// Why it was rejected.
    pub reason: Option<String>,
}

#[derive(Serialize)]
pub struct Unit {
    pub name: String,
    /// On a machine that is off, only whether it is enabled.
    pub state: String,
}

#[derive(Serialize)]
pub struct Certificate {
    pub path: String,
    pub subject: String,
    pub expires: String,
}

impl Status {
    pub async fn of(node: &Inspection) -> Self {
        let (root, node_status) = (&node.machine.root, node.node_status.clone());
        let certificate = |(path, validity): (String, Option<Validity>)| {
            let Validity { subject, end, .. } = validity?;
            Some(Certificate {
                path,
                subject,
                expires: saved::time(end),
            })
        };
        let mut warnings = node.unreadable.clone();
        warnings.extend(adopt::unfinished(root).map(|fix| format!("{}; {fix}", adopt::UNFINISHED)));
        if let Some(loaded) = &node.loaded {
            warnings.extend(following::warnings(root, loaded));
        }
        warnings.extend(node.clock_problem(SystemTime::now()));
        let (phase, reason) = node_status.phase();
        Self {
            phase,
            reason,
            generation: node_status.generation,
            generations: node.history.generations.iter().map(generation).collect(),
            paused: pause::current(root),
            problems: node_status.all_problems(),
            pending: node_status.pending,
            change: node_status.change,
            config_error: node_status.config_error,
            drift: node_status.drift,
            units: units(node),
            certificates: Vec::from_iter(node.certificates().into_iter().flat_map(certificate)),
            member_list: saved::member_list(root).unwrap_or_default().members,
            etcd: node.etcd().await,
            events: node_status.events,
            waterfall: Timeline::read(root).spans,
            warnings,
        }
    }
}

fn generation(generation: &history::Generation) -> Generation {
    let (standing, reason) = match &generation.standing {
        Standing::Applying => ("applying", None),
        Standing::Verifying => ("onTrial", None),
        Standing::Good => ("good", None),
        Standing::Rejected(reason) => ("rejected", Some(reason.clone())),
    };
    Generation {
        number: generation.number,
        applied: generation.applied.clone(),
        config: generation.scope.0.clone(),
        standing,
        reason,
    }
}

fn units(node: &Inspection) -> Vec<Unit> {
    let unit = |name: &str, state: &str| Unit {
        name: name.into(),
        state: state.into(),
    };
    if node.machine.root.is_live() {
        return Vec::from_iter(node.units.iter().map(|it| unit(&it.name, &it.description)));
    }
    let names = node.watched().into_iter().flat_map(|it| &it.units);
    let units = names.map(|name| {
        let is_enabled = existing_links(&node.machine.root, name).is_ok_and(|it| !it.is_empty());
        unit(name, if is_enabled { "enabled" } else { "not enabled" })
    });
    units.collect()
}
