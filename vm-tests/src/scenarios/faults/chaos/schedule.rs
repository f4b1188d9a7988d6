//! Which faults strike whom. It follows from the seed alone, so a run can be repeated.

use std::time::Duration;

use fastrand::Rng;

use crate::cluster::MEMBERS;

/// The first is the daemon's.
const UNITS: [&str; 5] = [
    "nodeboot",
    "etcd",
    "kubelet",
    "containerd",
    "nodeboot-balancer",
];

pub type Member = &'static str;

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    Kill(Member, &'static str),
    PowerCut(Vec<Member>),
    Readdress(Vec<Member>),
    Partition(Member),
    DiskLoss(Member),
}

/// A fault, and another that strikes while the cluster is still recovering from it.
#[derive(Debug, PartialEq)]
pub struct Round {
    pub fault: Fault,
    pub aftershock: Fault,
    /// How long each lasts, and the time between them.
    pub pause: Duration,
}

pub struct Schedule {
    random: Rng,
    /// After the opening, this member's daemon is left to run, so that a leak would add up.
    pub witness: Member,
}

impl Schedule {
    pub fn new(mut random: Rng) -> Self {
        let witness = MEMBERS[random.usize(..MEMBERS.len())];
        Self { random, witness }
    }

    /// The faults that the witness's daemon does not outlive.
    pub fn opening(&mut self) -> Vec<Round> {
        self.rounds(vec![
            Fault::PowerCut(MEMBERS.into()),
            Fault::Readdress(MEMBERS.into()),
        ])
    }

    /// Every kind of fault once.
    pub fn deal(&mut self) -> Vec<Round> {
        let faults = vec![
            self.kill(),
            Fault::PowerCut(vec![self.victim()]),
            Fault::PowerCut(self.victims()),
            Fault::Readdress(vec![self.victim()]),
            Fault::Partition(self.anyone()),
            Fault::DiskLoss(self.victim()),
        ];
        self.rounds(faults)
    }

    fn rounds(&mut self, mut faults: Vec<Fault>) -> Vec<Round> {
        self.random.shuffle(&mut faults);
        let round = |fault| Round {
            fault,
            aftershock: match self.random.u8(..4) {
                0 => Fault::PowerCut(vec![self.victim()]),
                1 => Fault::Partition(self.anyone()),
                _ => self.kill(),
            },
            pause: Duration::from_millis(self.random.u64(..8000)),
        };
        faults.into_iter().map(round).collect()
    }

    fn kill(&mut self) -> Fault {
        let member = self.anyone();
        let first = usize::from(member == self.witness);
        Fault::Kill(member, UNITS[self.random.usize(first..UNITS.len())])
    }

    fn anyone(&mut self) -> Member {
        MEMBERS[self.random.usize(..MEMBERS.len())]
    }

    fn victims(&self) -> Vec<Member> {
        (MEMBERS.into_iter().filter(|member| *member != self.witness)).collect()
    }

    fn victim(&mut self) -> Member {
        self.victims()[self.random.usize(..MEMBERS.len() - 1)]
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Kill(member, unit) => write!(formatter, "{unit} is killed on {member}"),
            Self::PowerCut(members) => write!(formatter, "power is cut to {}", members.join("+")),
            Self::Readdress(members) => write!(formatter, "{} is readdressed", members.join("+")),
            Self::Partition(member) => write!(formatter, "{member} is cut off"),
            Self::DiskLoss(member) => write!(formatter, "{member} loses its disk"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_one_schedule() {
        let deal = |seed| Schedule::new(Rng::with_seed(seed)).deal();
        assert_eq!(deal(1), deal(1));
        assert_ne!(deal(1), deal(2));
    }
}
