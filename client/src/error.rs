//! What a call can fail with, and which failures are worth another try.

use std::io;
use std::time::Duration;

use raftlog_proto::{CLUSTER_ID_KEY, Failure, Reason};
use tonic::{Code, Status};

/// Why a call failed, after any retries.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages describe the fields.
pub enum Error {
    /// The request was refused, by a node or by this crate's own check of the limits.
    #[error(transparent)]
    Refused(#[from] Failure),

    #[error("{address:?} is not an endpoint: write it as HOST:PORT")]
    BadEndpoint { address: String },

    /// The call did not get through, or what answered is not raftlog.
    #[error("{address}: {problem}")]
    Transport { address: String, code: Code, problem: String },

    #[error("{problem}")]
    BadCredentials { problem: String },
    /// The node's certificate is not trusted, or only one side uses TLS.
    #[error("{address}: {problem}")]
    Handshake { address: String, problem: String },
    /// Attempts kept failing. A write may still commit.
    #[error("gave up after {timeout:?}: {last}")]
    TimedOut { timeout: Duration, last: Box<Error> },

    /// Offsets and producers from before mean nothing in the other cluster.
    #[error("{address} belongs to cluster {found}, and this client began with cluster {expected}")]
    ClusterChanged { address: String, expected: String, found: String },

    /// The node runs a release from before the call was added.
    #[error("{address} runs a raftlog that is too old for this call: replace the nodes' binaries")]
    NodeTooOld { address: String },

    #[error("the client's task is gone, because its runtime has shut down")]
    Stopped,
}

impl Error {
    /// The reason that a node gave, if one did.
    pub fn reason(&self) -> Option<Reason> {
        match self {
            Self::Refused(failure) => Some(failure.reason()),
            Self::TimedOut { last, .. } => last.reason(),
            _ => None,
        }
    }

    pub(crate) fn from_status(address: &str, status: &Status) -> Self {
        if let Some(failure) = Failure::from_status(status) {
            return Self::Refused(failure);
        }
        // Only raftlog names a cluster. Any other server would not know the call either.
        if status.code() == Code::Unimplemented && status.metadata().contains_key(CLUSTER_ID_KEY) {
            return Self::NodeTooOld { address: address.to_owned() };
        }
        let address = address.to_owned();
        let source = std::error::Error::source(status);
        let problem = source.map_or_else(|| status.message().to_owned(), innermost);
        let problem = if problem.is_empty() { status.code().description().into() } else { problem };
        // rustls reports all its refusals as invalid data.
        let causes = std::iter::successors(source, |cause| cause.source());
        let mut io_errors = causes.filter_map(|cause| cause.downcast_ref::<io::Error>());
        let is_tls = io_errors.any(|error| error.kind() == io::ErrorKind::InvalidData);
        match status.code() {
            // A GOAWAY with INADEQUATE_SECURITY.
            Code::PermissionDenied if source.is_some() => {
                Self::Handshake { address, problem: "this port needs TLS".into() }
            }
            // A GOAWAY or a reset with ENHANCE_YOUR_CALM. A status that a node has sent has no source.
            Code::ResourceExhausted if source.is_some() => {
                Self::Transport { address, code: Code::Unavailable, problem }
            }
            _ if is_tls => Self::Handshake { address, problem: format!("TLS failed: {problem}") },
            code => Self::Transport { address, code, problem },
        }
    }

    /// True if the error is specific to one node (a TLS failure, corrupt data), so that another
    /// node should be tried.
    pub(crate) fn is_node_local(&self) -> bool {
        matches!(self, Self::Handshake { .. } | Self::NodeTooOld { .. })
            || self.reason() == Some(Reason::DataDamaged)
    }

    /// For a topic whose name another topic has now.
    pub(crate) fn topic_deleted(topic: &str) -> Self {
        Failure::new(Reason::TopicNotFound, format!("topic {topic:?} has been deleted")).into()
    }

    pub(crate) fn unavailable(address: &str, problem: &str) -> Self {
        Self::from_status(address, &Status::unavailable(problem))
    }

    /// Whether another node, or the same node later, may well succeed.
    pub(crate) fn is_transient(&self) -> bool {
        use Code::*;
        use Reason::*;
        match self {
            Self::Refused(failure) => matches!(
                failure.reason(),
                Overloaded
                    | DiskFull
                    | NoLeader
                    | LeaderChanged
                    | StorageFailed
                    | PageCacheTimeout
                    | FlushTimeout
                    | QuorumTimeout
                    | ApplyTimeout
            ),
            Self::Transport { code, .. } => {
                matches!(code, Unavailable | Unknown | Cancelled | Internal | DeadlineExceeded)
            }
            _ => false,
        }
    }
}

/// The outer layers say "transport error". The innermost says what happened.
pub(crate) fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
