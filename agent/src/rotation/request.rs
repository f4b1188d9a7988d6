//! What an operator has asked for, and what that means for the rotation that is under way. No I/O.

use std::collections::BTreeSet;

use super::End;
use crate::config::Problems;
use crate::pki::key_history::KeyName;
use crate::pki::rotation::{Phase, Unfinished};

#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    Ca,
    Secrets,
}

impl Command {
    pub fn of(rotation: &Unfinished) -> Self {
        match rotation.names.contains(&KeyName::Encryption) {
            true => Self::Secrets,
            false => Self::Ca,
        }
    }

    pub fn line(self, undo: bool) -> String {
        let noun = match self {
            Self::Ca => "ca",
            Self::Secrets => "secrets",
        };
        format!(
            "nodeboot {noun} rotate{}",
            if undo { " --undo" } else { "" }
        )
    }
}

pub struct Request {
    pub command: Command,
    /// None means all, or those of the rotation that is under way.
    pub named: BTreeSet<KeyName>,
    pub undo: bool,
    pub until: Option<Phase>,
    /// The workers not to wait for.
    pub skip: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Start {
    Begin,
    Resume,
    Undo,
}

impl Request {
    /// The keys of a new rotation.
    pub(super) fn names(&self) -> BTreeSet<KeyName> {
        match self.command {
            Command::Secrets => [KeyName::Encryption].into(),
            Command::Ca if self.named.is_empty() => KeyName::SIGNING.into(),
            Command::Ca => self.named.clone(),
        }
    }

    pub(super) fn start(&self, current: Option<&Unfinished>) -> Result<Start, Problems> {
        let Some(current) = current else {
            return match self.undo {
                true => Err(Problems::one(
                    "no rotation is under way, and one that has finished cannot be undone",
                )),
                false => Ok(Start::Begin),
            };
        };
        let is_other = Command::of(current) != self.command
            || !self.named.is_empty() && self.named != current.names;
        let cause = match (self.undo, current.is_undo) {
            _ if is_other => format!(
                "a rotation of {} is under way",
                super::status::listed(&current.names)
            ),
            (false, true) => "the rotation is being undone".into(),
            (true, false) if current.phase == Phase::Distrust => {
                "the rotation is in its last phase, and can no longer be undone".into()
            }
            (true, false) => return Ok(Start::Undo),
            _ if self.until.is_some_and(|until| until < current.phase) => {
                format!(
                    "the rotation is past --until, in the phase {}",
                    current.phase
                )
            }
            _ => return Ok(Start::Resume),
        };
        let line = Command::of(current).line(current.is_undo);
        Err(Problems::one(format!("{cause}; `{line}` finishes it")))
    }

    /// Why the run ends when every node has this phase, if it does.
    pub(super) fn stop_after(&self, current: &Unfinished, start: Start) -> Option<End> {
        // `--until` says that the pods have been replaced, unless nobody has been told to yet.
        let is_unprepared = start == Start::Begin || self.until.is_none();
        match current.phase {
            Phase::Distrust => None,
            Phase::Trust if current.cuts_off_clients() && is_unprepared => Some(End::NeedsRestarts),
            phase => (self.until.filter(|until| *until <= phase)).map(|_| End::Reached),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki::rotation::tests::{new_keys, phases};

    fn request(command: Command, undo: bool) -> Request {
        Request {
            command,
            named: BTreeSet::new(),
            undo,
            until: None,
            skip: Vec::new(),
        }
    }

    #[test]
    fn a_command_resumes_or_undoes_only_its_own_rotation() {
        let all = phases(&new_keys());
        let [signing, last] = [1, 3].map(|index| all[index].unfinished.clone());
        let undoing = all[1].undone().unwrap().unfinished;
        let start = |command, undo, current: &Option<Unfinished>| {
            (request(command, undo).start(current.as_ref())).map_err(|it| it.to_string())
        };
        for (undo, current, expected) in [
            (false, &None, Start::Begin),
            (false, &signing, Start::Resume),
            (true, &signing, Start::Undo),
            (true, &undoing, Start::Resume),
        ] {
            assert_eq!(start(Command::Ca, undo, current), Ok(expected));
        }
        for (command, undo, current, words) in [
            (Command::Ca, true, &None, "no rotation is under way"),
            (Command::Ca, true, &last, "can no longer be undone"),
            (Command::Ca, false, &undoing, "`nodeboot ca rotate --undo`"),
            (Command::Secrets, false, &signing, "`nodeboot ca rotate`"),
            (Command::Secrets, true, &signing, "`nodeboot ca rotate`"),
        ] {
            let refusal = start(command, undo, current).unwrap_err();
            assert!(refusal.contains(words), "{refusal}");
        }
        let only_etcd = Request {
            named: [KeyName::Etcd].into(),
            ..request(Command::Ca, false)
        };
        assert!(only_etcd.start(signing.as_ref()).is_err());
        let too_late = Request {
            until: Some(Phase::Trust),
            ..request(Command::Ca, false)
        };
        assert!(too_late.start(signing.as_ref()).is_err());
    }
}
