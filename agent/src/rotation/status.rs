//! Where a rotation stands. This is also the JSON of `ca status`.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Serialize;

use super::confirmation::{self, Behind};
use super::observation::Observation;
use crate::config::components::Moment;
use crate::pki::Validity;
use crate::pki::key_files::Keys;
use crate::pki::key_history::KeyName;
use crate::pki::rotation::{Phase, Unfinished};

#[derive(Serialize)]
pub struct Status {
    /// `None` unless a rotation is under way.
    pub phase: Option<Phase>,
    pub rotating: BTreeSet<KeyName>,
    pub undo: bool,
    /// The keys of which two are trusted, although the rotation that did this has been lost.
    pub abandoned: BTreeSet<KeyName>,
    pub behind: Vec<Behind>,
    pub authorities: Vec<AuthorityStatus>,
    #[serde(skip)]
    pub unfinished: Option<Unfinished>,
}

/// A CA that signs.
#[derive(Serialize)]
pub struct AuthorityStatus {
    pub name: KeyName,
    pub sha256: String,
    pub expires: Moment,
}

impl Status {
    pub async fn read(server: &str, keys: &Keys) -> Result<Self> {
        let seen = Observation::read(server, keys).await?;
        if let Err(cause) = seen.check_complete() {
            log::warn!("{cause:#}");
        }
        let rotation = seen.rotation();
        let current = rotation.and_then(|it| it.unfinished.clone());
        let keys =
            (rotation.filter(|_| current.is_some())).map_or(seen.first_nodes_keys(), |it| &it.keys);
        let authority = |(name, validity): (_, Validity)| {
            Ok(AuthorityStatus {
                name,
                sha256: keys.id(name)?,
                expires: Moment(validity.end),
            })
        };
        let behind = rotation.map(|it| confirmation::behind(&seen.nodes, it, &[]));
        Ok(Self {
            phase: current.as_ref().map(|it| it.phase),
            rotating: current.iter().flat_map(|it| it.names.clone()).collect(),
            undo: current.as_ref().is_some_and(|it| it.is_undo),
            abandoned: current
                .as_ref()
                .map_or_else(|| keys.half_rotated(), |_| BTreeSet::new()),
            behind: behind.transpose()?.unwrap_or_default(),
            authorities: keys
                .validities()
                .into_iter()
                .map(authority)
                .collect::<Result<_>>()?,
            unfinished: current,
        })
    }
}

/// What the nodes do in this phase.
pub fn purpose(current: &Unfinished) -> String {
    let (outgoing, incoming) = match current.is_undo {
        true => ("new", "old"),
        false => ("old", "new"),
    };
    match (current.phase, current.names.contains(&KeyName::Encryption)) {
        (Phase::Trust, false) => "the nodes trust both the old and the new keys".into(),
        (Phase::Sign, false) => format!("the control plane signs with the {incoming} keys"),
        (Phase::Reissue, false) => format!("what the {outgoing} keys have signed is replaced"),
        (Phase::Distrust, false) => format!("the nodes stop trusting the {outgoing} keys"),
        (Phase::Trust, true) => "the API servers learn to decrypt with the new key".into(),
        (Phase::Sign, true) => format!("the API servers encrypt with the {incoming} key"),
        (Phase::Reissue, true) => "every Secret is written again".into(),
        (Phase::Distrust, true) => format!("the {outgoing} key is kept only for snapshots"),
    }
}

/// Such as "etcd's CA and the service-account key".
pub fn listed(names: &BTreeSet<KeyName>) -> String {
    let mut names = Vec::from_iter(names.iter().map(KeyName::to_string));
    let last = names.pop().unwrap_or_default();
    match names.is_empty() {
        true => last,
        false => format!("{} and {last}", names.join(", ")),
    }
}
