//! The details of a failed call, and the one place that maps them to and from a gRPC status.

use std::collections::HashMap;
use std::fmt;

#[cfg(feature = "grpc")]
use tonic::{Code, Status};
#[cfg(feature = "grpc")]
use tonic_types::{ErrorDetails, StatusExt};

#[cfg(feature = "grpc")]
const DOMAIN: &str = "raftlog";

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $code:ident;)*) => {
        /// Why a call failed: the `reason` of its `google.rpc.ErrorInfo`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            /// Every reason that this crate knows.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name on the wire, such as `NO_LEADER`.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            #[cfg(feature = "grpc")]
            fn code(self) -> Code {
                match self {
                    $(Self::$variant => Code::$code,)*
                }
            }

            #[cfg(feature = "grpc")]
            fn parse(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

reasons! {
    /// The request is malformed. Has `field`.
    InvalidRequest = "INVALID_REQUEST", InvalidArgument;
    /// Part of the request is past a limit. Has `field` and `limit`.
    TooLarge = "TOO_LARGE", InvalidArgument;
    /// The topic does not exist, or has been deleted.
    TopicNotFound = "TOPIC_NOT_FOUND", NotFound;
    /// The topic does not hold that offset. Has `first_offset` and `end_offset`.
    OffsetOutOfRange = "OFFSET_OUT_OF_RANGE", OutOfRange;
    /// The topic does not end at the expected offset. Has `end_offset`.
    OffsetMismatch = "OFFSET_MISMATCH", Aborted;
    /// The producer skipped a sequence, or reused one for other records. Has `next_sequence`.
    SequenceMismatch = "SEQUENCE_MISMATCH", FailedPrecondition;
    /// The cluster no longer remembers that batch or producer. Has `next_sequence`.
    SequenceTooOld = "SEQUENCE_TOO_OLD", FailedPrecondition;
    /// The cluster holds as many of something as it may. Has `field` and `limit`.
    LimitReached = "LIMIT_REACHED", ResourceExhausted;
    /// Too many bytes are in flight.
    Overloaded = "OVERLOADED", ResourceExhausted;
    /// There is no room on the disk.
    DiskFull = "DISK_FULL", ResourceExhausted;
    /// The node is not in touch with a leader that has a majority.
    NoLeader = "NO_LEADER", Unavailable;
    /// The leader was lost or replaced while it held the batch.
    LeaderChanged = "LEADER_CHANGED", Unavailable;
    /// A write or sync failed, and the node is stopping.
    StorageFailed = "STORAGE_FAILED", Unavailable;
    /// The batch did not reach the leader's page cache in time.
    PageCacheTimeout = "PAGE_CACHE_TIMEOUT", DeadlineExceeded;
    /// The leader did not flush the batch in time.
    FlushTimeout = "FLUSH_TIMEOUT", DeadlineExceeded;
    /// A majority did not flush the batch in time. Has `lagging`.
    QuorumTimeout = "QUORUM_TIMEOUT", DeadlineExceeded;
    /// The batch is committed, but was not applied in time.
    ApplyTimeout = "APPLY_TIMEOUT", DeadlineExceeded;
    /// Stored data fails its checksum. Has `segment`.
    DataDamaged = "DATA_DAMAGED", DataLoss;
    /// The call has no valid credentials.
    Unauthenticated = "UNAUTHENTICATED", Unauthenticated;
    /// The credentials do not allow the call.
    PermissionDenied = "PERMISSION_DENIED", PermissionDenied;
    /// No member has that name.
    MemberNotFound = "MEMBER_NOT_FOUND", NotFound;
    /// A change of the members or of the leader is not safe, or not possible, at present.
    ChangeRefused = "CHANGE_REFUSED", FailedPrecondition;
    /// The call needs a later cluster version than the active one. Has `version`.
    UpgradeRequired = "UPGRADE_REQUIRED", FailedPrecondition;
    /// A topic of that name, or of the name of one of its partitions, exists already.
    TopicExists = "TOPIC_EXISTS", AlreadyExists;
    /// The topic has changed since the revision that the request names.
    TopicChanged = "TOPIC_CHANGED", Aborted;
    /// The group has no position.
    GroupNotFound = "GROUP_NOT_FOUND", NotFound;
    /// A transaction's lease is not its record's any more, or the record is settled. Has `field`.
    LeaseLost = "LEASE_LOST", Aborted;
    /// The subscription does not exist, or has been deleted.
    SubscriptionNotFound = "SUBSCRIPTION_NOT_FOUND", NotFound;
}

/// What a failed attempt to write left behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nothing: the batch is safe to send again as it is.
    NotWritten,
    /// It may still commit: send it again with the same producer and sequence.
    Unknown,
}

/// A refusal by a raftlog node: a reason, a message for people, and metadata for programs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    reason: Reason,
    message: String,
    metadata: HashMap<String, String>,
}

impl Failure {
    /// A failure with no metadata.
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), metadata: HashMap::new() }
    }

    /// An `INVALID_REQUEST`, whose message is the field's name followed by `problem`.
    pub fn invalid(field: &str, problem: impl fmt::Display) -> Self {
        Self::new(Reason::InvalidRequest, format!("{field} {problem}"))
            .with_outcome(Outcome::NotWritten)
            .with("field", field)
    }

    /// Sets one item of metadata.
    pub fn with(mut self, key: &str, value: impl ToString) -> Self {
        self.metadata.insert(key.to_owned(), value.to_string());
        self
    }

    /// Sets the outcome of a write.
    pub fn with_outcome(self, outcome: Outcome) -> Self {
        match outcome {
            Outcome::NotWritten => self.with("outcome", "not_written"),
            Outcome::Unknown => self.with("outcome", "unknown"),
        }
    }

    /// Reads the details of a status. `None` means that no raftlog node made it (the connection
    /// broke, say), or that its reason is newer than this crate.
    #[cfg(feature = "grpc")]
    pub fn from_status(status: &Status) -> Option<Self> {
        let info = status.get_details_error_info().filter(|info| info.domain == DOMAIN)?;
        let reason = Reason::parse(&info.reason)?;
        Some(Self { reason, message: status.message().to_owned(), metadata: info.metadata })
    }

    /// Why the call failed.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// What a write left behind. It is unknown unless the node said otherwise.
    pub fn outcome(&self) -> Outcome {
        match self.get("outcome") {
            Some("not_written") => Outcome::NotWritten,
            _ => Outcome::Unknown,
        }
    }

    /// One item of metadata, such as `end_offset`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.message, self.reason.as_str())
    }
}

impl std::error::Error for Failure {}

#[cfg(feature = "grpc")]
impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let Failure { reason, message, metadata } = failure;
        let details = ErrorDetails::with_error_info(reason.as_str(), DOMAIN, metadata);
        Status::with_error_details(reason.code(), message, details)
    }
}

#[cfg(all(test, feature = "grpc"))]
mod tests {
    use super::*;

    #[test]
    fn a_failure_survives_the_trip_through_a_status() {
        let failure = Failure::new(Reason::SequenceMismatch, "skipped")
            .with_outcome(Outcome::NotWritten)
            .with("next_sequence", 7);
        let status = Status::from(failure.clone());
        assert_eq!(status.code(), Code::FailedPrecondition);
        assert_eq!(Failure::from_status(&status), Some(failure));
    }

    #[test]
    fn a_status_without_details_is_not_ours() {
        assert_eq!(Failure::from_status(&Status::unavailable("connection reset")), None);
    }
}
