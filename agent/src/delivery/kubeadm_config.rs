//! The config that `adopt` and `kubeadm join` write, and the locations that such a node follows.

use anyhow::{Result, bail};

use super::first_run;
use crate::config::saved::{Feed, Loaded};
use crate::config::{Document, Problems};
use crate::host::{Root, fs};
use crate::net::Deadline;
use crate::node::{Machine, following, generations, loading, sources};
use crate::setup::publish::named;
use crate::source::trust::Pinned;
use crate::stored::files::KUBEADM_CONFIG;
use crate::types::{Location, Mode};

#[derive(clap::Args)]
pub struct FollowFlag {
    /// Also follow the config at this location, as `nodeboot publish --to` names it. It overrides
    /// the node's own. Repeatable
    #[arg(
        long,
        value_name = "LOCATION",
        env = "NODEBOOT_FOLLOW",
        hide_env_values = true
    )]
    follow: Vec<String>,
}

/// What the node follows besides its config directory.
pub struct Follow(Vec<Pinned>);

impl Follow {
    /// Parsed here, because clap would repeat a bad URL with its password.
    pub fn of(flag: &FollowFlag, root: &Root) -> Result<Self, Problems> {
        let refused = |cause: String| Problems::one(format!("--follow: {cause}"));
        let parsed = flag.follow.iter().map(|text| text.parse());
        let locations: Vec<Pinned> = parsed.collect::<Result<_, _>>().map_err(refused)?;
        let can_read_again = |it: &Pinned| match &it.location {
            Location::Path(path) => path.is_absolute(),
            other => !other.is_local(),
        };
        if !locations.iter().all(can_read_again) {
            return Err(refused("give a URL or an absolute path".into()));
        }
        match following::first_exposed(root, &locations) {
            Some(exposed) => Err(refused(exposed.to_string())),
            None => Ok(Self(locations)),
        }
    }

    pub fn exposed(&self) -> Vec<String> {
        self.0.iter().map(Pinned::expose).collect()
    }

    /// For the plan of a config that is not in its directory yet.
    pub fn feed(&self, root: &Root) -> Result<Feed> {
        let locations = self.locations(root)?.iter().map(Pinned::expose).collect();
        Ok(Feed {
            locations,
            facts: None,
        })
    }

    /// All of the node's locations, in the order in which they merge.
    pub fn locations(&self, root: &Root) -> Result<Vec<Pinned>> {
        let own = Pinned {
            location: Location::Path(root.follow(fs::parent(KUBEADM_CONFIG.path.as_ref()))?),
            pin: None,
        };
        Ok([own].into_iter().chain(self.0.clone()).collect())
    }
}

/// It is not named by its path, since a message about it comes before that file exists.
pub fn document(text: &str) -> Document {
    named("kubeadm's settings, as translated", text)
}

/// The config that the node would follow if it had `text` as its own.
pub async fn merged(
    machine: &Machine,
    text: &str,
    follow: &Follow,
    deadline: Deadline,
) -> Result<Loaded> {
    let (root, sources) = (
        &machine.root,
        sources::without_config(&machine.session, deadline),
    );
    let mut documents = first_run::config_dir_with(root, KUBEADM_CONFIG.path, document(text))?;
    documents.extend(loading::read(root, &follow.0, &sources).await?.0);
    let mut loaded = Loaded::parse(documents)?;
    loaded.feed = follow.feed(root)?;
    loading::resolve(machine, &mut loaded, deadline).await?;
    Ok(loaded)
}

/// It may hold a token, or a registry's password.
pub fn write(root: &Root, text: &str) -> Result<()> {
    fs::write(
        &root.follow(KUBEADM_CONFIG.path)?,
        text.as_bytes(),
        Mode::PRIVATE,
    )
}

/// Refuses a machine that nodeboot has made a node in another way.
pub fn refuse_own_node(root: &Root) -> Result<()> {
    let current = generations::current_config(root).map(|it| it.config);
    if current.is_ok_and(|it| it.has_daemon() || it.runs_kubelet()) {
        bail!(Problems::one(
            "nodeboot manages this node already; `nodeboot status` shows how"
        ));
    }
    Ok(())
}
