//! The phases of a key rotation, and the files that each gives the control plane.
//!
//! Nodes in two neighbouring phases accept each other, so a phase may reach them in any order.

use std::collections::BTreeSet;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::key_files::{Keys, block_id, private_file, public_file};
use super::key_history::{CrossCertificate, KeyName};
use super::{Authority, Issued, ServiceAccountKey, is_issued_by, pem};
use crate::stored::{Stored, files};
use crate::types::Sha256;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Trust both keys
    Trust,
    /// Sign with the new one
    Sign,
    /// Replace all that the old one signed
    Reissue,
    /// Stop trusting the old one
    Distrust,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Where the latest rotation stands. Every control-plane node keeps a copy.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    /// Of two copies, the one with the higher step counts.
    pub step: u64,
    /// What the control plane is to run with now.
    pub keys: Keys,
    /// The hash of every text that the files have had, which tells a copy that is merely behind
    /// from one that an operator has changed.
    known_texts: BTreeSet<Sha256>,
    pub unfinished: Option<Unfinished>,
}

impl Stored for Rotation {
    const FILE: files::File = files::ROTATION;
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Unfinished {
    pub names: BTreeSet<KeyName>,
    pub phase: Phase,
    /// An undo is the same rotation in the other direction.
    pub is_undo: bool,
    from: Keys,
    to: Keys,
}

/// A store may drop the last line break.
fn hash(text: &str) -> Sha256 {
    Sha256::of(text.trim().as_bytes())
}

impl Rotation {
    /// Makes new keys in the place of those `names` of the `running` ones.
    pub fn begin(
        running: &Keys,
        last: Option<&Self>,
        names: BTreeSet<KeyName>,
        now: SystemTime,
    ) -> Result<Self> {
        let (mut from, mut to) = (running.clone(), running.clone());
        if names.contains(&KeyName::Encryption) {
            let added = running.encryption()?.with_new_key()?;
            from.set_encryption(&added);
            to.set_encryption(&added.promoted());
        }
        for name in signing(&names) {
            let new = generate(name, now)?;
            let (mut ids, unrelated) = partition(running, name)?;
            let trusted = new.certificate + &unrelated;
            to.0.insert(public_file(name), trusted);
            to.0.insert(private_file(name), new.key);
            ids.push(to.id(name)?);
            for keys in [&mut from, &mut to] {
                keys.edit_history(|it| ids.iter().for_each(|id| it.add(name, id.clone())))?;
            }
        }
        if names.contains(&KeyName::Cluster) {
            let old = running.signer(KeyName::Cluster)?;
            let cross = old.cross_sign(&to.signer(KeyName::Cluster)?, now)?;
            let issuer = old.certificate_pem();
            to.edit_history(|history| match cross {
                Some(certificate) => history.add_cross_certificate(CrossCertificate {
                    issuer,
                    certificate,
                }),
                None => history.cross_certificates.clear(),
            })?;
        }
        let mut known_texts = last.map(|it| it.known_texts.clone()).unwrap_or_default();
        known_texts.extend(running.0.values().map(|text| hash(text)));
        // The time, since workers remember steps that a control plane from a backup does not know.
        let seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let before = Self {
            step: seconds
                .max(running.history()?.step)
                .max(last.map_or(0, |it| it.step)),
            keys: running.clone(),
            known_texts,
            unfinished: None,
        };
        before.entering(Unfinished {
            names,
            phase: Phase::Trust,
            is_undo: false,
            from,
            to,
        })
    }

    /// The next phase, or after the last one the end, which forgets the old private keys.
    pub fn advanced(&self) -> Result<Self> {
        let mut next = self.unfinished.clone().context("it has ended")?;
        next.phase = match next.phase {
            Phase::Trust => Phase::Sign,
            Phase::Sign => Phase::Reissue,
            Phase::Reissue => Phase::Distrust,
            Phase::Distrust => {
                return Ok(Self {
                    step: self.step + 1,
                    unfinished: None,
                    ..self.clone()
                });
            }
        };
        self.entering(next)
    }

    /// The first phase of the way back.
    pub fn undone(&self) -> Result<Self> {
        let current = self.unfinished.clone().context("it has ended")?;
        ensure!(
            current.phase < Phase::Distrust && !current.is_undo,
            "it is past the point where it can be undone"
        );
        self.entering(Unfinished {
            names: current.names,
            phase: match current.phase {
                // The new keys have signed nothing.
                Phase::Trust => Phase::Distrust,
                _ => Phase::Sign,
            },
            is_undo: true,
            from: current.to,
            to: current.from,
        })
    }

    fn entering(&self, next: Unfinished) -> Result<Self> {
        let (step, mut keys) = (self.step + 1, next.keys());
        keys.edit_history(|history| {
            (history.step, history.is_reissuing) = (step, next.phase == Phase::Reissue);
        })?;
        let mut known_texts = self.known_texts.clone();
        known_texts.extend(keys.0.values().map(|text| hash(text)));
        Ok(Self {
            step,
            keys,
            known_texts,
            unfinished: Some(next),
        })
    }

    /// The files that replace those of `copy`, where that is out of date.
    pub fn updates<'a>(&'a self, copy: &Keys) -> Vec<(&'a str, &'a str)> {
        if self.is_older_than(copy) {
            return Vec::new();
        }
        let has_this_step = copy.history().ok() == self.keys.history().ok();
        // An operator may take out again a CA of their own, which gives a text that the file has had.
        let lacks_only_extras = |theirs: &str, ours: &str| {
            let (theirs, ours) = (pem::split(theirs), pem::split(ours));
            theirs.first() == ours.first() && theirs.iter().all(|it| ours.contains(it))
        };
        let is_outdated = |(name, ours): &(&String, &String)| {
            copy.0.get(*name).is_some_and(|theirs| {
                let is_edited =
                    self.unfinished.is_none() && has_this_step && lacks_only_extras(theirs, ours);
                theirs != *ours && self.known_texts.contains(&hash(theirs)) && !is_edited
            })
        };
        let outdated = self.keys.0.iter().filter(is_outdated);
        outdated.map(|(name, text)| (&**name, &**text)).collect()
    }

    /// Whether `keys` come from a later step, as when an operator has copied them to a node that
    /// missed it.
    pub fn is_older_than(&self, keys: &Keys) -> bool {
        keys.history().is_ok_and(|history| history.step > self.step)
    }
}

impl Unfinished {
    fn keys(&self) -> Keys {
        let (signing_keys, other) = match self.phase {
            Phase::Trust => (&self.from, &self.to),
            Phase::Sign | Phase::Reissue => (&self.to, &self.from),
            Phase::Distrust => return self.to.clone(),
        };
        let mut keys = signing_keys.clone();
        for name in signing(&self.names) {
            let mut trusted = pem::split(keys.trusted(name));
            for block in pem::split(other.trusted(name)) {
                if !trusted.contains(&block) {
                    trusted.push(block);
                }
            }
            keys.0.insert(public_file(name), trusted.concat());
        }
        keys
    }

    /// The keys at its end.
    pub fn target(&self) -> &Keys {
        &self.to
    }

    /// Whether `later` is a step of this rotation, and not of its undo or of another.
    pub fn is_continued_by(&self, later: &Rotation) -> bool {
        let target = later.unfinished.as_ref().map_or(&later.keys, |it| &it.to);
        let names = |keys: &Keys| keys.encryption().map(|it| it.names()).ok();
        names(target) == names(&self.to)
            && (KeyName::SIGNING.iter()).all(|it| target.private(*it) == self.to.private(*it))
    }

    /// Whether a client that knows only the old CA will refuse the API servers from `sign` on.
    pub fn cuts_off_clients(&self) -> bool {
        let has_none = |keys: &Keys| {
            keys.history()
                .is_ok_and(|it| it.cross_certificates.is_empty())
        };
        self.names.contains(&KeyName::Cluster) && !self.is_undo && has_none(&self.to)
    }
}

fn signing(names: &BTreeSet<KeyName>) -> impl Iterator<Item = KeyName> {
    (KeyName::SIGNING.into_iter()).filter(|name| names.contains(name))
}

fn generate(name: KeyName, now: SystemTime) -> Result<Issued> {
    if name == KeyName::ServiceAccount {
        let ServiceAccountKey { private, public } = ServiceAccountKey::generate()?;
        return Ok(Issued {
            certificate: public,
            key: private,
        });
    }
    // Some clients try only the first trusted CA of a name.
    let suffix = hex::encode(super::random::<4>()?);
    Authority::generate(&format!("{}-{suffix}", name.stem()), now)
}

/// The IDs of the keys to retire, the signing one first, and as PEM what else the operator trusts.
/// The parents of an intermediate CA go with it, since they would vouch for all that it signs.
fn partition(keys: &Keys, name: KeyName) -> Result<(Vec<String>, String)> {
    let (history, mut retired) = (keys.history()?, vec![keys.id(name)?]);
    let (mut own, mut others): (Vec<_>, Vec<_>) = (pem::split(keys.trusted(name)).into_iter())
        .partition(|it| {
            retired.contains(&block_id(it)) || history.of(name).contains(&block_id(it))
        });
    while let Some(index) =
        (others.iter()).position(|it| own.iter().any(|own| is_issued_by(own, it)))
    {
        retired.push(block_id(&others[index]));
        own.push(others.remove(index));
    }
    Ok((retired, others.concat()))
}

#[cfg(test)]
pub(crate) mod tests;
