//! What the units that run nodeboot itself need: its binary, and the config that it last applied.

use super::Builder;
use super::resource::{Asset, Entry, Kind, Placement, ResourceId, Retention};
use crate::config::assets::Download;
use crate::config::saved::{self, Loaded};
use crate::config::values::{AbsolutePath, Digest, Known, Mode, Name};
use crate::facts::{AgentBinary, Facts};
use crate::source::Location;

const ASSET: &str = "nodeboot";

/// The path of nodeboot's binary on the node, and the resource that puts it there, if any.
pub fn binary(facts: &Facts, out: &mut Builder) -> (AbsolutePath, Option<ResourceId>) {
    let home = AgentBinary::home(&facts.os);
    if let Some(resource) = out.resources.at(&home) {
        return (home, Some(resource.id.clone()));
    }
    let (path, sha256) = match &facts.agent {
        AgentBinary::Installed(path) => return (path.clone(), None),
        AgentBinary::Loose { path, sha256 } => (path, sha256),
    };
    out.add(Asset {
        name: Name::known(ASSET),
        download: Download {
            mirrors: vec![Location::Path(path.clone())],
            digest: Digest::Sha256(*sha256),
            size: None,
        },
        placement: Placement::File(home.clone(), Mode::EXECUTABLE),
    });
    // The installed binary does not render itself, and must not prune itself either.
    let id = ResourceId::new(Kind::Asset, ASSET);
    out.retain(&id, Retention::Kept);
    (home, Some(id))
}

/// Saves the config with its secrets, so that the daemon needs no config store.
pub fn saved_config(loaded: &Loaded, out: &mut Builder) -> ResourceId {
    out.add(Entry::secret(saved::PATH, loaded.to_saved()))
}
