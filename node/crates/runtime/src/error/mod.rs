//! Every way in which an operation of the node can fail.
//!
//! A client may call any node, on any of three protocols, and must be told the same thing: why the request
//! failed, and whether it may have been written. So there is one [`Error`], and code decides by its variant,
//! never by its text.
//!
//! Say that a Kafka producer's batch reaches a follower, and the leader refuses it with `Refusal::Fenced`.
//! The error keeps that variant on its way back to the follower (`forwarding.rs`). There the Kafka port
//! maps the variant to its own code, in one place. The reason, the outcome and the words are the same for all
//! ports, and come from the conversion into a [`Failure`] in this file.

mod field;
mod forwarding;
mod refusal;
mod v2;

use std::time::Duration;

pub use field::Field;
use raftlog_core::Offset;
use raftlog_proto::Outcome::{NotWritten, Unknown};
use raftlog_proto::v1::Timings;
use raftlog_proto::{Failure, Outcome, Reason};
use raftlog_state::version::Version;
use raftlog_state::{Partition, Refusal};
use refusal::refused;
use serde::{Deserialize, Serialize};

use crate::format::listed;
use crate::stage::Stage;

/// The names of the variants and their fields go between nodes. Renaming a variant is safe, but during an
/// upgrade it then arrives as [`Error::Untyped`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Error {
    /// The request breaks the API's rules or limits, which the client crate checks alike.
    #[serde(skip)]
    Invalid(Field, Failure),
    /// The answer of a leader that runs another release, for which this release has no variant. The
    /// failure reaches the client unchanged.
    #[serde(skip)]
    Untyped(Failure),
    Unauthenticated {
        has_token: bool,
    },
    PermissionDenied {
        token_name: String,
        action: String,
    },

    TopicNotFound(String),
    OffsetOutOfRange {
        topic: String,
        offset: Offset,
        first: Offset,
        end: Offset,
    },
    /// The topic that a reader began with is gone, whether or not another topic has its name now.
    TopicDeleted(String),
    /// The state machine's decision on an entry for this topic, or group.
    Refused {
        refusal: Refusal,
        topic: String,
    },
    SubscriptionNotFound {
        topic: String,
        name: String,
    },
    UpgradeRequired(Version),

    /// No leader could be found in time, and nothing was written.
    NoLeader,
    /// This node has no open shard.
    Starting,
    /// This node has yet to apply what a linearizable read must see.
    CatchingUp,
    /// The log is of version 1, and a leader with an older binary leaves it so.
    StillAtVersion1,
    /// This node can call the leader, but the leader's calls do not arrive here.
    OutOfLeadersReach,
    Stopping,
    /// The leader was lost while it held the request, which may still take effect.
    LeaderChanged,
    /// The text says what there is too much of.
    Overloaded(String),
    /// A backup's client has stopped reading.
    BackupAbandoned,
    LeaderDiskFull,
    MajorityDisksFull,
    /// These members lack the free `bytes` that a cleaning needs on each.
    NoRoomToClean {
        members: Vec<String>,
        bytes: u64,
    },
    Stalled(Box<Stall>),

    ReadFailed(StorageError),
    WriteFailed(StorageError),
    /// The index is damaged, and the shard is being reopened to rebuild it.
    RebuildingIndex(StorageError),
    /// The text is the cause.
    BackupFailed(String),

    MemberNotFound(String),
    /// A change of members, leader or version would be unsafe now. The text says why, and what to do.
    ChangeRefused(String),
    /// The same for an upgrade, with the members that are in its way.
    UpgradeRefused {
        problem: String,
        too_old: Vec<String>,
        unheard: Vec<String>,
    },
    /// The leader or the members changed during such a change. The change is safe to repeat.
    ChangeInterrupted,
}

/// What is kept of an error of the commit log or the index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StorageError {
    message: String,
    /// The name of the file, if it is damaged or missing.
    damaged_file: Option<String>,
}

impl From<raftlog_core::Error> for StorageError {
    fn from(error: raftlog_core::Error) -> Self {
        use raftlog_core::Error::{Damaged, Missing};
        let damaged_file = match &error {
            Damaged { path, .. } | Missing { path, .. } => {
                Some(path.file_name().unwrap_or_default().to_string_lossy().into_owned())
            }
            _ => None,
        };
        Self { message: error.to_string(), damaged_file }
    }
}

/// A stage that is not getting done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    pub stage: Stage,
    pub timeout: Duration,
    #[serde(with = "forwarding::OutcomeFields")]
    pub outcome: Outcome,
    #[serde(with = "forwarding::TimingsFields")]
    pub timings: Timings,
    /// The followers that the quorum waits for.
    pub lagging: Vec<String>,
}

impl Error {
    /// The class of the error, as the public API names it. An untyped error has one too.
    pub fn reason(&self) -> Reason {
        Failure::from(self.clone()).reason()
    }

    /// The part of the request that is at fault, if the request is invalid or too large.
    pub fn unfit_field(&self) -> Option<Field> {
        match self {
            Self::Invalid(field, _) => Some(*field),
            Self::Refused { refusal, .. } => match refusal {
                Refusal::OrderedSubscription => Some(Field::Partitions),
                Refusal::Ended(_) => Some(Field::Handle),
                Refusal::CompactsDeadLetters | Refusal::OrderChanged => Some(Field::Other),
                _ => None,
            },
            _ => None,
        }
    }

    pub fn out_of_range(partition: &Partition, offset: Offset) -> Self {
        let Partition { first, end, .. } = *partition;
        Self::OffsetOutOfRange { topic: partition.name.to_string(), offset, first, end }
    }

    pub fn unsupported(field: &str) -> Self {
        Failure::invalid(field, "has a value that this server does not support").into()
    }
}

/// For the checks of `raftlog_proto::limits`.
impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Invalid(Field::of(&failure), failure)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(_, failure) | Error::Untyped(failure) => failure,
            Error::Unauthenticated { has_token: true } => {
                not_written(Reason::Unauthenticated, "the token is not one that this node knows")
            }
            Error::Unauthenticated { has_token: false } => not_written(
                Reason::Unauthenticated,
                "this node needs a token, as the header `authorization: Bearer TOKEN`",
            ),
            Error::PermissionDenied { token_name, action } => not_written(
                Reason::PermissionDenied,
                format!("the token of {token_name:?} may not {action}"),
            ),

            Error::TopicNotFound(topic) => topic_not_found(&topic),
            Error::TopicDeleted(topic) => {
                Self::new(Reason::TopicNotFound, format!("topic {topic:?} has been deleted"))
            }
            Error::OffsetOutOfRange { topic, offset, first, end } => {
                out_of_range(&topic, offset, first, end)
            }
            Error::Refused { refusal, topic } => refused(refusal, &topic),
            Error::SubscriptionNotFound { topic, name } => not_written(
                Reason::SubscriptionNotFound,
                format!(
                    "topic {topic:?} has no subscription {name:?}, or it has been deleted: see \
                     `raftlog subscription list`, or create it"
                ),
            ),
            Error::UpgradeRequired(version) => {
                let message = format!(
                    "this needs cluster version {version}: once every node runs a raftlog that \
                     supports it, run `raftlog upgrade finish`"
                );
                not_written(Reason::UpgradeRequired, message).with("version", version)
            }

            Error::NoLeader => not_written(
                Reason::NoLeader,
                "no leader is in touch with a majority of the nodes: see `raftlog status`",
            ),
            Error::Starting => Self::new(Reason::NoLeader, "this node is still starting"),
            Error::CatchingUp => {
                Self::new(Reason::NoLeader, "this node is still catching up: use another")
            }
            Error::StillAtVersion1 => Self::new(
                Reason::NoLeader,
                "the cluster is at version 1, which cannot be upgraded node by node: stop all \
                 nodes, and start them with the new binary",
            ),
            Error::OutOfLeadersReach => Self::new(
                Reason::NoLeader,
                "the leader cannot reach this node: check the peer address that it advertises",
            ),
            Error::Stopping => not_written(Reason::NoLeader, "this node is stopping: use another"),
            Error::LeaderChanged => {
                Self::new(Reason::LeaderChanged, "the leader was lost while it held the batch")
                    .with_outcome(Unknown)
            }
            Error::Overloaded(what) => {
                not_written(Reason::Overloaded, format!("{what}: slow down"))
            }
            Error::BackupAbandoned => {
                Self::new(Reason::Overloaded, "the client took nothing of the backup for a minute")
            }
            Error::LeaderDiskFull => disk_full("the leader's disk is"),
            Error::MajorityDisksFull => disk_full("the disks of a majority are"),
            Error::NoRoomToClean { members, bytes } => {
                let members = listed(&members);
                let size = bytesize::ByteSize(bytes);
                not_written(Reason::DiskFull, format!("cleaning needs {size} free on {members}"))
            }
            Error::Stalled(stall) => stalled(&stall),

            Error::ReadFailed(error) => storage(error),
            Error::WriteFailed(error) => storage(error).with_outcome(Unknown),
            Error::RebuildingIndex(error) => {
                Self::new(Reason::StorageFailed, format!("{}: rebuilding it", error.message))
            }
            Error::BackupFailed(cause) => Self::new(Reason::StorageFailed, cause),

            Error::MemberNotFound(name) => {
                // gRPC's clients drop an error whose headers are large.
                let name = &name[..name.floor_char_boundary(raftlog_proto::limits::NAME_BYTES)];
                let message = format!("there is no member {name:?}: see `raftlog member list`");
                Self::new(Reason::MemberNotFound, message)
            }
            Error::ChangeRefused(problem) => Self::new(Reason::ChangeRefused, problem),
            Error::UpgradeRefused { problem, too_old, unheard } => {
                Self::new(Reason::ChangeRefused, problem)
                    .with("too_old", too_old.join(","))
                    .with("unheard", unheard.join(","))
            }
            Error::ChangeInterrupted => Self::new(
                Reason::LeaderChanged,
                "the leader or the members changed meanwhile: try again",
            ),
        }
    }
}

impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        Failure::from(error).into()
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Failure::from(self.clone()).fmt(f)
    }
}

fn not_written(reason: Reason, message: impl Into<String>) -> Failure {
    Failure::new(reason, message).with_outcome(NotWritten)
}

fn disk_full(whose: &str) -> Failure {
    not_written(
        Reason::DiskFull,
        format!("{whose} full, or below storage.min_free: free some space"),
    )
}

fn topic_not_found(topic: &str) -> Failure {
    let message = format!("there is no topic {topic:?}: see `raftlog topics`");
    Failure::new(Reason::TopicNotFound, message)
}

fn out_of_range(topic: &str, offset: Offset, first: Offset, end: Offset) -> Failure {
    let message = if offset < first {
        format!(
            "retention has deleted offset {offset} of topic {topic:?}, which now begins at {first}"
        )
    } else {
        format!("topic {topic:?} runs from offset {first} to its end at {end}, not to {offset}")
    };
    Failure::new(Reason::OffsetOutOfRange, message)
        .with("first_offset", first)
        .with("end_offset", end)
}

fn storage(StorageError { message, damaged_file }: StorageError) -> Failure {
    match damaged_file {
        Some(name) => Failure::new(Reason::DataDamaged, message).with("segment", name),
        None => Failure::new(Reason::StorageFailed, message),
    }
}

fn stalled(Stall { stage, timeout, outcome, timings, lagging }: &Stall) -> Failure {
    let (reason, what) = match stage {
        Stage::Queue | Stage::PageCache => (Reason::PageCacheTimeout, "write to its page cache"),
        Stage::Flush => (Reason::FlushTimeout, "flush"),
        Stage::Quorum => (Reason::QuorumTimeout, "get a quorum"),
        Stage::Apply => (Reason::ApplyTimeout, "apply the batch"),
    };
    let message = match outcome {
        Unknown => format!("the leader did not {what} within {timeout:?}"),
        NotWritten => format!("the leader cannot {what} at present"),
    };
    let mut failure = match stage {
        Stage::Quorum => {
            Failure::new(reason, format!("{message}; waiting for {}", lagging.join(", ")))
                .with("lagging", lagging.join(","))
        }
        _ => Failure::new(reason, message),
    };
    for stage in Stage::ALL {
        failure = failure.with(&format!("{}_us", stage.name()), stage.micros(timings));
    }
    failure.with_outcome(*outcome)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feature_of_a_later_version_is_refused_with_the_command_that_enables_it() {
        let failure = Failure::from(Error::UpgradeRequired(Version::MAX));
        assert_eq!((failure.reason(), failure.outcome()), (Reason::UpgradeRequired, NotWritten));
        assert!(failure.to_string().contains("`raftlog upgrade finish`"));
    }

    #[test]
    fn only_the_start_of_an_overlong_member_name_is_quoted() {
        let failure = Failure::from(Error::MemberNotFound("é".repeat(5000)));
        assert!(failure.to_string().contains(&format!("member \"{}\":", "é".repeat(127))));
    }
}
