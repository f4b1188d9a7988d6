//! Finding the control plane: its nodes exchange signed records of themselves, and workers read them.
//!
//! Nothing here needs etcd or the API server, since this is what brings those back.

mod credentials;
pub mod exchange;
pub mod hints;
mod member_list;
pub mod on_disk;
mod proof;
mod record;
pub mod server;
#[cfg(test)]
mod tests;
mod trust;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::{join_all, join3, maybe_done};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

pub use credentials::{ControlPlaneKeys, client_config};
pub use record::Record;
pub use trust::roots;

use crate::clients::daemon::{self, BOOTSTRAPPED, DaemonClient, MEMBER_LIST, seeds};
use crate::cloud::CloudClient;
use crate::config;
use crate::facts::member_list::{Addresses, SavedMemberList};
use crate::logging::notice::Notice;
use crate::model::discovery::Names;
use credentials::Keyring;
use member_list::MemberList;
use proof::Proof;
use record::{Signed, now_millis};

/// The longest that a node which hears no control-plane node waits before it reads tags and the store again.
pub const HINTS_INTERVAL: Duration = Duration::from_secs(30);

const SECOND_CLUSTER: &str = "a control-plane node belongs to another cluster than the one that this node joined, \
    and is not used; restore a snapshot there, or run `nodeboot reset` here and join again";

/// What two daemons send each other.
#[derive(Serialize, Deserialize)]
pub struct Exchange {
    /// The members that the sender's config names.
    named: BTreeSet<String>,
    records: Vec<Signed>,
}

impl Exchange {
    /// Whether it has a record of `member` that has not expired. It takes the sender's word.
    pub fn has_live(&self, member: &str) -> bool {
        let records = self
            .records
            .iter()
            .flat_map(|it| serde_json::from_str::<Record>(&it.record));
        records
            .filter(|it| it.member == member)
            .any(|it| it.is_live(now_millis()))
    }
}

/// What a control-plane node publishes about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Presence {
    pub addresses: Vec<IpAddr>,
    pub epoch: u64,
    pub cluster: Option<String>,
    pub has_joined: bool,
}

pub struct Discovery {
    pub names: Names,
    pub settings: config::discovery::Discovery,
    pub keyring: Keyring,
    pub instance: String,
    /// This node's member name, if it is a control-plane node.
    pub member: Option<String>,
    /// The last known addresses. It changes only when they do.
    pub addresses: watch::Sender<Addresses>,
    pub proof: watch::Sender<Option<Proof>>,
    /// What a machine that has only a pin chooses from. The pin may be from before a rotation.
    offered_authorities: String,
    started: u64,
    state: Mutex<State>,
}

struct State {
    member_list: MemberList,
    /// From a control-plane node's config. A worker has them from the last node that it asked.
    named: BTreeSet<String>,
    /// Who is in etcd's member list, or `None` until that is known. A voter needs its address
    /// even after the config has stopped naming it.
    listed: Option<BTreeSet<String>>,
    refusals: Notice,
    /// What tags and the store last led to.
    hints: Vec<IpAddr>,
}

impl Discovery {
    /// `membership` is a control-plane node's keys, and the members that its config names.
    pub fn new(
        names: Names,
        settings: config::discovery::Discovery,
        authority: String,
        membership: Option<(ControlPlaneKeys, BTreeSet<String>)>,
        saved: SavedMemberList,
    ) -> Result<Self> {
        let (keys, named) = membership.unzip();
        let earlier = keys.as_ref().map(|keys| keys.history.cross_signers());
        Ok(Self {
            offered_authorities: authority.clone() + &earlier.unwrap_or_default(),
            member: keys.as_ref().map(|keys| keys.member.clone()),
            keyring: Keyring::new(&names, &authority, keys)?,
            addresses: watch::Sender::new(saved.members.clone()),
            proof: watch::Sender::new(None),
            state: Mutex::new(State {
                member_list: MemberList::new(saved.members),
                named: named.unwrap_or_default(),
                listed: Some(BTreeSet::new()),
                refusals: Notice::default(),
                hints: Vec::new(),
            }),
            instance: saved.instance,
            started: now_millis(),
            names,
            settings,
        })
    }

    fn is_worker(&self) -> bool {
        self.member.is_none()
    }

    /// A client of the control-plane nodes' daemons.
    pub fn client(&self) -> Result<DaemonClient> {
        let (http, timeout) = (
            self.keyring.current()?.http.clone(),
            self.settings.timeout.0,
        );
        Ok(DaemonClient { http, timeout })
    }

    pub fn named(&self) -> BTreeSet<String> {
        self.state().named.clone()
    }

    /// Their addresses are kept even if the config does not name them. `None` keeps every address.
    pub fn set_etcd_members(&self, listed: Option<BTreeSet<String>>) {
        self.state().listed = listed;
    }

    /// The control-plane nodes whose records have not expired.
    pub fn live(&self) -> Vec<Record> {
        let state = self.state();
        Vec::from_iter(state.member_list.live(now_millis()).into_iter().cloned())
    }

    /// Every address where a control-plane node's daemon has been seen.
    pub fn daemons(&self) -> BTreeSet<SocketAddr> {
        let state = self.state();
        let addresses = state.member_list.machines().into_iter().flatten();
        addresses
            .map(|address| SocketAddr::new(*address, self.settings.port))
            .collect()
    }

    /// The addresses of every machine that has this member's name.
    pub fn addresses_of(&self, member: &str) -> BTreeSet<IpAddr> {
        let member_list = &self.state().member_list;
        let mut all = member_list.addresses_where(|record| record.member == member);
        all.extend(member_list.last_known().get(member).into_iter().flatten());
        all
    }

    /// How long a worker that has lost every control-plane node may take to find and answer a new one.
    pub fn rediscovery_time(&self) -> Duration {
        let rounds = 2 * (self.settings.interval.0 + self.settings.timeout.0);
        rounds + HINTS_INTERVAL * u32::from(self.settings.has_hints())
    }

    /// Signs a new record if ours has changed, or has used a third of its time.
    pub fn publish(&self, presence: Presence) -> Result<()> {
        let Some(member) = &self.member else {
            return Ok(());
        };
        let credentials = self.keyring.current()?;
        let credentials = credentials.control_plane()?;
        let (now, lifetime) = (now_millis(), self.settings.expiry.0.as_millis() as u64);
        let mut state = self.state();
        // After a restart this is an earlier record of ours, as a peer passed it back.
        let last = state.member_list.get(member, &self.instance);
        let record = Record {
            member: member.clone(),
            instance: self.instance.clone(),
            addresses: presence.addresses,
            epoch: presence.epoch,
            cluster: presence.cluster,
            has_joined: presence.has_joined,
            sequence: last.map_or(now, |last| now.max(last.sequence.saturating_add(1))),
            started: self.started,
            issued: now,
            expires: now + lifetime,
        };
        let is_current = last.is_some_and(|last| {
            let same = Record {
                sequence: last.sequence,
                issued: last.issued,
                expires: last.expires,
                ..record.clone()
            };
            now.abs_diff(last.issued) < lifetime / 3 && *last == same
        });
        if !is_current {
            let signed = record.sign(&credentials.certificate, &credentials.key)?;
            state.member_list.insert(record, signed, now);
        }
        self.prune_and_notify(&mut state, now);
        Ok(())
    }

    pub fn offer(&self) -> Exchange {
        let state = self.state();
        Exchange {
            named: state.named.clone(),
            records: state.member_list.signed().cloned().collect(),
        }
    }

    pub fn absorb(&self, exchange: Exchange) {
        let now = now_millis();
        let mut state = self.state();
        for signed in exchange.records {
            if state.member_list.holds(&signed) {
                continue;
            }
            match signed.verify(&self.keyring.trust, now) {
                Ok(record) if self.is_of_second_cluster(&record) => {
                    state.member_list.forget(&record);
                    state.refusals.say(log::Level::Warn, SECOND_CLUSTER);
                }
                Ok(record) => {
                    self.keep_proof(&record, &signed);
                    state.member_list.insert(record, signed, now);
                }
                Err(error) => {
                    let error = error.context("refused a control-plane node's record");
                    state.refusals.say(log::Level::Warn, error);
                }
            }
        }
        if self.is_worker() {
            state.named = exchange.named;
        }
        self.prune_and_notify(&mut state, now);
    }

    /// Exchanges records once. `preferred` is a daemon that answered in the last round.
    pub async fn round(&self, preferred: &mut Option<SocketAddr>) -> Result<()> {
        let client = self.client()?;
        let offer = (!self.is_worker()).then(|| serde_json::json!(self.offer()));
        // Each answer counts as it arrives, so that a dead address delays no other answer.
        let ask = async |to| {
            self.absorb(client.json(to, MEMBER_LIST, offer.as_ref()).await?);
            Ok(to)
        };

        // One daemon is enough for a worker, unless it may be cut off from the others. One that is
        // slow may have moved, and then the others know where to.
        let trusted = preferred.filter(|_| self.is_worker() && self.hears_everyone());
        let mut first = pin!(maybe_done(join_all(trusted.map(&ask))));
        _ = timeout(client.timeout / 4, first.as_mut()).await;
        if (first.as_mut().output_mut()).is_some_and(|outcomes| matches!(outcomes[..], [Ok(_)])) {
            return Ok(());
        }
        let mut known = self.daemons();
        if !self.hears_everyone() {
            let at = |address: &_| SocketAddr::new(*address, self.settings.port);
            known.extend(self.state().hints.iter().map(at));
        }
        let others = known.iter().filter(|to| trusted != Some(**to));
        let ((), direct, seeded) = join3(
            first.as_mut(),
            join_all(others.map(|to| ask(*to))),
            seeds::ask_all(&self.settings, &known, &ask),
        )
        .await;

        let first = first.take_output().into_iter().flatten();
        let outcomes: Vec<_> = first.chain(direct).chain(seeded).collect();
        let answered: Vec<_> = outcomes.iter().flatten().copied().collect();
        *preferred = fastrand::choice(answered);
        match outcomes.into_iter().find_map(Result::err) {
            Some(error) if !self.hears_everyone() => {
                Err(error.context("not every control-plane node has been heard from"))
            }
            _ => Ok(()),
        }
    }

    pub async fn refresh_hints(&self, cloud: &CloudClient) -> Result<()> {
        let found = daemon::hints::find(&self.settings, cloud).await?;
        self.state().hints = found;
        Ok(())
    }

    pub fn hears_everyone(&self) -> bool {
        let (live, named) = (self.live(), self.named());
        let is_live = |name: &String| live.iter().any(|record| record.member == *name);
        !named.is_empty() && named.iter().all(is_live)
    }

    /// Keeps a verified record as the proof, if it is one and is newer than the last.
    fn keep_proof(&self, record: &Record, signed: &Signed) {
        let rank = |record: &Record| (record.epoch, record.cluster.is_some());
        self.proof.send_if_modified(|proof| {
            // A daemon that started later may sign under a CA that outlasts the held one's.
            let is_better = proof.as_ref().is_none_or(|Proof { record: held, .. }| {
                rank(held) < rank(record)
                    || (held.epoch, &held.cluster) == (record.epoch, &record.cluster)
                        && held.started < record.started
            });
            let is_kept = is_better && record.has_joined && record.epoch > 0;
            if is_kept {
                *proof = Some(Proof {
                    record: record.clone(),
                    signed: signed.clone(),
                });
            }
            is_kept
        });
    }

    /// Takes a proof from the disk or from another node. It holds for ever, so it is verified as of
    /// the time when it was signed.
    pub fn accept_proof(&self, signed: &Signed) -> Result<()> {
        if self.proof.borrow().is_none() {
            let Record { issued, .. } = serde_json::from_str(&signed.record)?;
            self.keep_proof(&signed.verify(&self.keyring.trust, issued)?, signed);
        }
        ensure!(
            self.proof.borrow().is_some(),
            "the node that signed it had no etcd data"
        );
        Ok(())
    }

    /// Sends the proof to the control-plane nodes that know of no cluster.
    async fn send_proof(&self) -> Result<()> {
        let Some(proof) = self.proof.borrow().clone() else {
            return Ok(());
        };
        let unaware = self.state().member_list.addresses_where(|record| {
            !record.has_joined && record.epoch == 0 && record.is_live(now_millis())
        });
        if unaware.is_empty() {
            return Ok(());
        }
        let (client, body) = (self.client()?, serde_json::json!(proof.signed));
        let send = |ip| client.send((ip, self.settings.port).into(), BOOTSTRAPPED, Some(&body));
        // A node that does not answer gets it in the next round.
        join_all(unaware.into_iter().map(send)).await;
        Ok(())
    }

    /// kubelet would delete every pod that such a cluster does not know.
    fn is_of_second_cluster(&self, record: &Record) -> bool {
        let proof = self.proof.borrow();
        self.is_worker() && proof.as_ref().is_some_and(|it| it.contradicts(record))
    }

    fn prune_and_notify(&self, state: &mut State, now: u64) {
        if let Some(listed) = &state.listed {
            state.member_list.retain(&(&state.named | listed), now);
        }
        let known = state.member_list.last_known();
        if *self.addresses.borrow() != *known {
            self.addresses.send_replace(known.clone());
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("not poisoned")
    }
}
