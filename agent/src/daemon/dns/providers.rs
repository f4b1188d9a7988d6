//! The DNS services that nodeboot can write to.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use hickory_proto::rr::{Name, RecordType};

use super::outside::{Change, MANAGED, Provider, Set, Sets, sets};
use super::zone::absolute;
use crate::clients::rfc2136::Rfc2136;
use crate::clients::route53::{self, RecordSet, Route53};
use crate::config::discovery::Dns;
use crate::config::values::Secrets;
use crate::source::Sources;

pub fn configured(
    config: &Dns,
    secrets: &Secrets,
    sources: &Sources,
) -> Result<Vec<Box<dyn Provider>>> {
    let mut providers = Vec::<Box<dyn Provider>>::new();
    if let Some(server) = &config.rfc2136 {
        let key = secrets
            .get(&server.key)
            .context("discovery.dns.rfc2136.key was not read")?;
        providers.push(Box::new(Rfc2136::new(server, key)?));
    }
    if let Some(zone) = &config.route53 {
        providers.push(Box::new(Route53::new(sources, &zone.zone_id)?));
    }
    Ok(providers)
}

impl Provider for Rfc2136 {
    fn read<'a>(&'a self, names: &'a BTreeSet<Name>) -> BoxFuture<'a, Result<Sets>> {
        Box::pin(async move {
            let mut records = Vec::new();
            for name in names {
                for kind in MANAGED.into_iter().chain([RecordType::TXT]) {
                    records.extend(self.query(name, kind).await?);
                }
            }
            Ok(sets(&records))
        })
    }

    fn write<'a>(&'a self, changes: &'a [Change]) -> BoxFuture<'a, Result<()>> {
        let replaced = changes.iter().filter(|change| change.old.is_some());
        let delete = replaced
            .map(|change| (change.name.clone(), change.kind))
            .collect();
        Box::pin(
            self.update(
                delete,
                changes
                    .iter()
                    .flat_map(|change| change.new.clone())
                    .collect(),
            ),
        )
    }
}

impl Provider for Route53 {
    fn read<'a>(&'a self, _: &'a BTreeSet<Name>) -> BoxFuture<'a, Result<Sets>> {
        let convert = |set: RecordSet| {
            let values = set
                .values
                .iter()
                .map(|value| value.trim_matches('"').to_owned())
                .collect();
            Some((
                (absolute(&set.name).ok()?, set.kind.parse().ok()?),
                Set {
                    ttl: set.ttl,
                    values,
                },
            ))
        };
        Box::pin(async move { Ok(self.list().await?.into_iter().filter_map(convert).collect()) })
    }

    fn write<'a>(&'a self, changes: &'a [Change]) -> BoxFuture<'a, Result<()>> {
        let convert = |change: &Change| {
            let quote = if change.kind == RecordType::TXT {
                "\""
            } else {
                ""
            };
            let wire = |set: &Set| RecordSet {
                name: change.name.to_ascii(),
                kind: change.kind.to_string(),
                ttl: set.ttl,
                values: set
                    .values
                    .iter()
                    .map(|value| format!("{quote}{value}{quote}"))
                    .collect(),
            };
            match (&change.old, sets(&change.new).values().next()) {
                (None, Some(new)) => Some(route53::Change::Create(wire(new))),
                (Some(_), Some(new)) => Some(route53::Change::Upsert(wire(new))),
                (old, None) => old.as_ref().map(|old| route53::Change::Delete(wire(old))),
            }
        };
        Box::pin(async move {
            self.change(&Vec::from_iter(changes.iter().filter_map(convert)))
                .await
        })
    }
}
