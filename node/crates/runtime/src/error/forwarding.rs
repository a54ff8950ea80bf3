//! How an error goes from the leader to the node that forwarded the request.
//!
//! The status is the one that a client would get, with the error itself as one more item of metadata. A
//! node that cannot read that item, because it runs another release, still has the [`Failure`].

use raftlog_proto::v1::Timings;
use raftlog_proto::{Failure, Outcome, Reason};
use serde::{Deserialize, Serialize};
use tonic::Status;
use tonic::metadata::MetadataValue;

use super::{Error, v2};

const ERROR_KEY: &str = "raftlog-error-bin";
/// A status must fit in HTTP/2's headers. Only an error that quotes an overlong name is larger.
const MAX_ERROR_BYTES: usize = 2 << 10;

impl Error {
    pub fn into_peer_status(self) -> Status {
        let encoded = serde_json::to_vec(&self).ok().filter(|bytes| bytes.len() <= MAX_ERROR_BYTES);
        let mut status = Status::from(self);
        if let Some(encoded) = encoded {
            status.metadata_mut().insert_bin(ERROR_KEY, MetadataValue::from_bytes(&encoded));
        }
        status
    }

    /// `None` if no node has made the status, as when the connection broke.
    pub fn from_peer_status(status: &Status) -> Option<Self> {
        let failure = Failure::from_status(status)?;
        let typed = decode(status).or_else(|| v2::recognise(&failure));
        Some(typed.unwrap_or_else(|| match failure.reason() {
            // Such a failure is all that its error holds.
            Reason::InvalidRequest | Reason::TooLarge => failure.into(),
            _ => Self::Untyped(failure),
        }))
    }
}

fn decode(status: &Status) -> Option<Error> {
    let encoded = status.metadata().get_bin(ERROR_KEY)?.to_bytes().ok()?;
    serde_json::from_slice(&encoded).ok()
}

// `raftlog_proto` does not depend on serde, so its types are described to serde here.

#[derive(Serialize, Deserialize)]
#[serde(remote = "Outcome")]
pub(super) enum OutcomeFields {
    NotWritten,
    Unknown,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Timings")]
pub(super) struct TimingsFields {
    queue_us: u64,
    page_cache_us: u64,
    flush_us: u64,
    quorum_us: u64,
    apply_us: u64,
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use raftlog_core::Offset;
    use raftlog_state::Refusal;
    use raftlog_state::stored::Ending;

    use super::*;
    use crate::error::{Field, Stall};
    use crate::stage::Stage;

    fn refused(refusal: Refusal) -> Error {
        Error::Refused { refusal, topic: "orders".into() }
    }

    /// A leader of version 2 sends what a client would get.
    fn from_version_2(error: Error) -> Error {
        Error::from_peer_status(&error.into()).unwrap()
    }

    #[test]
    fn a_forwarded_error_keeps_its_type() {
        let stall = Stall {
            stage: Stage::Quorum,
            timeout: Duration::from_millis(1500),
            outcome: Outcome::Unknown,
            timings: Timings { flush_us: 7, ..Timings::default() },
            lagging: vec!["n2".into()],
        };
        for error in [
            refused(Refusal::NotPending),
            refused(Refusal::Ended(Some(Ending::Abandoned))),
            refused(Refusal::OffsetMismatch { expected: Offset(u64::MAX), end: Offset(3) }),
            Error::Stalled(Box::new(stall)),
            Error::WriteFailed(raftlog_core::Error::Closed.into()),
            Error::LeaderDiskFull,
            Error::unsupported("ack"),
        ] {
            assert_eq!(Error::from_peer_status(&error.clone().into_peer_status()), Some(error));
        }
    }

    #[test]
    fn a_node_of_version_2_reads_the_failure_that_it_always_did() {
        let error = refused(Refusal::TopicChanged);
        let status = error.clone().into_peer_status();
        assert_eq!(Failure::from_status(&status), Some(error.into()));
    }

    #[test]
    fn the_error_of_an_older_leader_reaches_the_client_unchanged() {
        for refusal in [Refusal::TopicChanged, Refusal::Fenced { epoch: 4 }, Refusal::OrderChanged]
        {
            let received = from_version_2(refused(refusal));
            assert_eq!(Failure::from(received), Failure::from(refused(refusal)));
        }
    }

    #[test]
    fn the_ports_can_tell_an_older_leaders_errors_apart() {
        let fenced = from_version_2(refused(Refusal::Fenced { epoch: 4 }));
        assert!(matches!(fenced, Error::Refused { refusal: Refusal::Fenced { epoch: 4 }, .. }));
        let unfit = from_version_2(refused(Refusal::OrderedSubscription));
        assert_eq!(unfit.unfit_field(), Some(Field::Partitions));
    }

    #[test]
    fn a_variant_of_a_later_release_falls_back_on_its_failure() {
        let mut status = Status::from(Error::LeaderDiskFull);
        status.metadata_mut().insert_bin(ERROR_KEY, MetadataValue::from_bytes(b"\"Novel\""));
        let expected = Error::Untyped(Error::LeaderDiskFull.into());
        assert_eq!(Error::from_peer_status(&status), Some(expected));
    }
}
