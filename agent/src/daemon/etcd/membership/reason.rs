//! Why a sidecar does nothing, and what an operator can do about it.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    #[error("{0}")]
    Disk(String),
    #[error(
        "etcd's folder holds data that nodeboot did not put there; move it away, or adopt it with `nodeboot etcd restore`"
    )]
    ForeignData,
    #[error(
        "etcd's folder belongs to member {0}; attach the right volume, or correct controlPlane.member"
    )]
    OtherMembersData(String),
    #[error("waiting for member {0} to answer")]
    Silent(String),
    #[error("two machines claim to be member {0}; shut one of them down")]
    TwoClaimants(String),
    #[error("member {0} has another controlPlane.members; make them agree")]
    OtherMembers(String),
    #[error("member {0} is not blank, so no cluster is founded; see `nodeboot etcd members`")]
    NotBlank(String),
    #[error("member {0} cannot join while it holds other data, or its disk is at fault")]
    NotVacant(String),
    #[error("waiting for member {0} to start the cluster")]
    Founder(String),
    #[error("waiting for the snapshot store, which must show that this cluster is new")]
    Store,
    #[error(
        "the snapshot store shows that this cluster was founded before; bring its members back, or run `nodeboot etcd restore` on one member"
    )]
    FoundedBefore,
    #[error("waiting for member {0} to record the founding")]
    Unacknowledged(String),
    #[error(
        "member {0} knows another cluster of the same epoch; run `nodeboot etcd restore --force` on a member of the one to keep"
    )]
    Rival(String),
    #[error("waiting for etcd to start; see `journalctl -u etcd`")]
    Starting,
    #[error(
        "etcd has no quorum, and nothing is changed without it; bring the lost members back, or run `nodeboot etcd restore` on a member that still has its data (on any, if none has)"
    )]
    NoQuorum,
    #[error(
        "waiting for etcd's leader to admit this member, which its controlPlane.members must name"
    )]
    Admission,
    #[error("waiting for member {0} to catch up as a learner")]
    Learner(String),
    #[error("member {0} has lost its data, and is replaced after etcd.replaceAfter")]
    Lost(String),
    #[error("member {0} cannot be removed until a majority of the others is healthy")]
    Fragile(String),
    #[error("etcd on member {0} does not answer; bring it back, or replace the machine")]
    Unhealthy(String),
}
