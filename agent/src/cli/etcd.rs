use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::{Value, json};

use super::flags::Globals;
use super::{Exit, output};
use crate::cluster::Services;
use crate::cluster::etcd::check_may_start;
use crate::cluster::etcd::commands::{self, Overview};
use crate::cluster::etcd::restore::{Origin, Overrides, restore};
use crate::cluster::etcd::snapshots::{Listed, Listing};
use crate::config::Problems;
use crate::logging::printable;
use crate::stored::snapshot_name::{Kind, Snapshot};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the members, and what they are waiting for. Exits 1 without quorum
    Members,
    /// Take, verify and store a snapshot now
    Snapshot,
    /// List the snapshots in the store, the newest last
    Snapshots,
    /// Start a new epoch on this member, from the newer of its data and the newest snapshot
    Restore {
        /// Use this snapshot: its name in the store, a path, a URL, or aside-TIME
        #[arg(long, value_name = "SNAPSHOT")]
        from: Option<String>,
        /// Start with no data, when none is left anywhere
        #[arg(long, conflicts_with = "from")]
        empty: bool,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Take a snapshot, and remove a member
    Remove { member: String },
    /// The check that etcd's unit runs before each start
    #[command(hide = true)]
    MayStart { launch: String },
}

pub async fn run(globals: &Globals, command: Command) -> Result<Exit> {
    let deadline = globals.deadline();
    let machine = globals.machine().await?;
    let services = Services::load(&machine)?;
    let etcd_member = services.etcd_member()?;
    if !matches!(command, Command::MayStart { .. }) {
        // Only a fresh round shows two machines that claim one name. A silent node is reported later.
        _ = services.discovery.round(&mut None).await;
    }
    let mut exit = Exit::Done;
    let (text, object) = match command {
        Command::MayStart { launch } => {
            return check_may_start(etcd_member, &launch).await.map(|()| exit);
        }
        Command::Members => {
            let overview = commands::overview(etcd_member);
            let overview = deadline.bound("asking the members", overview).await??;
            if !overview.quorum {
                exit = Exit::Failed;
            }
            (table(&overview), json!(overview))
        }
        Command::Snapshot => {
            let snapshot = commands::snapshot(etcd_member);
            let snapshot = deadline.bound("taking the snapshot", snapshot).await??;
            let object = json!({"name": snapshot.to_string(), "revision": snapshot.revision});
            (format!("{snapshot}\n"), object)
        }
        Command::Snapshots => snapshots(
            &deadline
                .bound("listing the store", etcd_member.store.list())
                .await??,
        ),
        Command::Restore {
            from,
            empty,
            overrides,
        } => {
            let origin = origin(from, empty)?;
            let restored = restore(&machine, etcd_member, origin, &overrides, deadline).await?;
            let text = format!(
                "Restored {} as epoch {}. The other members join by themselves.\n",
                restored.source, restored.epoch
            );
            (text, json!(restored))
        }
        Command::Remove { member } => {
            let deadline = deadline.or_after(Duration::from_secs(120));
            let removed = commands::remove(etcd_member, &member, deadline).await?;
            let text = match removed {
                true => format!("{member} has been removed.\n"),
                false => format!("{member} is not a member.\n"),
            };
            (text, json!({"member": member, "removed": removed}))
        }
    };
    output::either(globals.json, &object, &printable(&text)).map(|_| exit)
}

fn snapshots(listing: &Listing) -> (String, Value) {
    let (mut rows, mut objects) = (
        vec![["NAME", "TAKEN", "KIND", "SIZE"].map(String::from).into()],
        Vec::new(),
    );
    for Listed { snapshot, bytes } in &listing.usable {
        let (name, kind) = (snapshot.to_string(), snapshot.kind().map(Kind::word));
        let taken = humantime::format_rfc3339_seconds(snapshot.taken).to_string();
        objects.push(json!({
            "name": name, "taken": taken, "kind": kind, "epoch": snapshot.epoch(),
            "revision": snapshot.revision, "bytes": bytes,
        }));
        rows.push(vec![
            name,
            taken,
            kind.unwrap_or("-").into(),
            HumanBytes(*bytes).to_string(),
        ]);
    }
    let mut lines = output::table(rows);
    if listing.foreign > 0 {
        lines.push(format!(
            "note: the store also has {} of another cluster",
            output::count(listing.foreign, "snapshot")
        ));
    }
    (
        lines.join("\n") + "\n",
        json!({"snapshots": objects, "foreign": listing.foreign}),
    )
}

fn origin(from: Option<String>, empty: bool) -> Result<Origin, Problems> {
    Ok(match from {
        None if empty => Origin::Nothing,
        None => Origin::Newest,
        Some(from) => match Snapshot::parse(&from).filter(|_| !Path::new(&from).exists()) {
            Some(snapshot) => Origin::Stored(snapshot),
            None => Origin::Elsewhere(
                from.parse()
                    .map_err(|cause| Problems::one(format!("--from: {cause}")))?,
            ),
        },
    })
}

pub fn table(overview: &Overview) -> String {
    let or_dash = |value: Option<String>| value.unwrap_or_else(|| "-".into());
    let yes_no = |value| String::from(if value { "yes" } else { "no" });
    let header = [
        "MEMBER", "ADDRESS", "ROLE", "HEALTHY", "HAS DATA", "REVISION", "SIZE",
    ];
    let mut rows = vec![header.map(String::from).into()];
    for member in &overview.members {
        rows.push(vec![
            member.name.clone(),
            or_dash(member.addresses.first().map(ToString::to_string)),
            format!("{:?}", member.role).to_lowercase(),
            yes_no(member.healthy),
            or_dash(member.has_data.map(yes_no)),
            or_dash(member.revision.map(|revision| revision.to_string())),
            or_dash(member.database_bytes.map(|it| HumanBytes(it).to_string())),
        ]);
    }
    let mut lines = output::table(rows);
    lines.extend(overview.notes.iter().map(|note| format!("note: {note}")));
    lines.join("\n") + "\n"
}
