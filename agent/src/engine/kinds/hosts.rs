//! The block in `/etc/hosts`.

use std::net::IpAddr;

use anyhow::Result;

use super::{Verdict, entry};
use crate::engine::report::{Action, Change};
use crate::engine::run::Run;
use crate::engine::state::Detail;
use crate::host::hosts_file;
use crate::model::resource::Resource;

pub fn observe(run: &Run, resource: &Resource, entries: &[(IpAddr, String)]) -> Result<Verdict> {
    let current = run.root.read(hosts_file::PATH)?.unwrap_or_default();
    let wanted = hosts_file::render(&current, entries);
    if wanted == current {
        return Ok(Verdict::Unchanged);
    }
    Ok(Verdict::Change(Change {
        diff: entry::text_diff(&current, &wanted).filter(|_| run.options.diffs),
        ..Change::new(&resource.id, Action::Update, "")
    }))
}

pub fn apply(run: &Run, resource: &Resource, entries: &[(IpAddr, String)]) -> Result<()> {
    let mut events = run.debts(&resource.id);
    events.extend(run.record(resource, Detail::Plain));
    run.ledger.commit(events)?;
    write(run, entries)
}

pub fn write(run: &Run, entries: &[(IpAddr, String)]) -> Result<()> {
    hosts_file::write(&run.root.follow(hosts_file::PATH)?, entries)
}
