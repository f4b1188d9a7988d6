//! What `nodeboot etcd members` says.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::guest::Guest;
use crate::wait::wait_for;

/// etcd's own client, for what nodeboot has no command for.
pub const ETCDCTL: &str = "etcdctl --endpoints https://127.0.0.1:2379 --cacert /etc/kubernetes/pki/etcd/ca.crt \
    --cert /etc/etcd/pki/server.crt --key /etc/etcd/pki/server.key";

#[derive(Debug, Deserialize)]
pub struct Overview {
    pub quorum: bool,
    pub epoch: Option<u64>,
    pub cluster: Option<String>,
    pub members: Vec<Member>,
    pub notes: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Member {
    pub name: String,
    pub id: Option<String>,
    pub role: String,
    pub healthy: bool,
}

impl Overview {
    pub fn of(guest: &Guest) -> Result<Self> {
        let outcome = guest.try_run("nodeboot --cloud none etcd members --json")?;
        serde_json::from_str(&outcome.stdout).with_context(|| format!("{outcome:?}"))
    }

    /// Waits until exactly these members are in etcd, all as healthy voters.
    pub fn with_voters(guest: &Guest, names: &[&str]) -> Result<Self> {
        wait_for(&format!("the voters are {names:?}"), 180, || {
            let overview = Self::of(guest)?;
            let listed = || {
                overview
                    .members
                    .iter()
                    .filter(|member| member.role != "outside")
            };
            let voting = listed().all(|member| member.healthy && member.role != "learner");
            ensure!(
                overview.quorum && voting && listed().map(|member| &member.name).eq(names),
                "{overview:?}"
            );
            Ok(overview)
        })
    }

    /// Waits until one of the notes contains `words`.
    pub fn with_note(guest: &Guest, words: &str) -> Result<Self> {
        wait_for(
            &format!("`nodeboot etcd members` says {words:?}"),
            120,
            || {
                let overview = Self::of(guest)?;
                ensure!(
                    overview.notes.iter().any(|note| note.contains(words)),
                    "{overview:?}"
                );
                Ok(overview)
            },
        )
    }

    pub fn leader(&self) -> Result<&str> {
        let leader = self.members.iter().find(|member| member.role == "leader");
        Ok(&leader
            .with_context(|| format!("there is no leader: {self:?}"))?
            .name)
    }

    pub fn id(&self, name: &str) -> Option<&str> {
        self.members
            .iter()
            .find(|member| member.name == name)?
            .id
            .as_deref()
    }

    /// Fails unless this is the same cluster, with the same members, as `before`.
    pub fn expect_same_as(&self, before: &Self) -> Result<()> {
        let same_members = before
            .members
            .iter()
            .all(|member| self.id(&member.name) == member.id.as_deref());
        ensure!(
            self.cluster == before.cluster && self.epoch == before.epoch && same_members,
            "{before:?} became {self:?}"
        );
        Ok(())
    }
}
