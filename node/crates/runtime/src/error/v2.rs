//! What only an unfinished upgrade needs. A leader of version 2 sends no type with its errors.

use raftlog_proto::{Failure, Reason};
use raftlog_state::Refusal;

use super::Error;

/// The variant of an error that a port tells apart from the others of its reason.
pub(super) fn recognise(failure: &Failure) -> Option<Error> {
    let epoch = failure.get("epoch").filter(|_| failure.reason() == Reason::SequenceMismatch)?;
    let refusal = Refusal::Fenced { epoch: epoch.parse().ok()? };
    Some(Error::Refused { refusal, topic: String::new() })
}
