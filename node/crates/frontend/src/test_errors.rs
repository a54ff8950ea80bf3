//! Errors of the broker's, for the tests of each port's codes.

use std::time::Duration;

use raftlog_broker::types::Refusal;
use raftlog_proto::v1::Timings;
use raftlog_proto::{Failure, Outcome, limits};
use raftlog_runtime::error::{Error, Stall};
use raftlog_runtime::stage::Stage;

pub fn refused(refusal: Refusal) -> Error {
    Error::Refused { refusal, topic: "orders".into() }
}

pub fn invalid(field: &str) -> Error {
    Failure::invalid(field, "is wrong").into()
}

pub fn too_large(field: &str) -> Error {
    let limit = 10;
    limits::check_size(field, limit + 1, limit, "bytes").unwrap_err().into()
}

pub fn denied() -> Error {
    Error::PermissionDenied { token_name: "ann".into(), action: "do that".into() }
}

pub fn overloaded() -> Error {
    Error::Overloaded("too much is in flight".into())
}

pub fn write_failed() -> Error {
    Error::WriteFailed(raftlog_core::Error::Closed.into())
}

pub fn stalled(stage: Stage, outcome: Outcome) -> Error {
    Error::Stalled(Box::new(Stall {
        stage,
        timeout: Duration::from_secs(5),
        outcome,
        timings: Timings::default(),
        lagging: Vec::new(),
    }))
}
