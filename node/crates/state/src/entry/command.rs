//! The body of a log entry: one byte for its kind, then what that kind holds.

use bytes::Bytes;
use prost::Message;

use crate::entry::append::AppendCommand;
use crate::entry::kind::{
    BOUNDARY, CONTROL, DELIVER, LEASE_BATCH, MOVE, RELOCATE, TRANSACTION, UnknownEntryKind,
};
use crate::entry::moves::Move;
use crate::entry::transaction::Transaction;
use crate::stored::{self, control};

/// Any entry but Raft's own.
pub enum Command<'a> {
    Append(AppendCommand<'a>),
    Deliver(AppendCommand<'a>),
    Relocate(AppendCommand<'a>),
    Control(control::Kind),
    Move(Move<'a>),
    Boundary(stored::Boundary),
    Transaction(Transaction<'a>),
    LeaseBatch(stored::LeaseBatch),
}

impl<'a> Command<'a> {
    /// Whether it carries a stamp of the retention clock.
    pub fn sets_the_clock(&self) -> bool {
        match self {
            Self::Control(control::Kind::Tick(_)) | Self::LeaseBatch(_) => true,
            Self::Transaction(transaction) => transaction.effects.clock_ms.is_some(),
            _ => false,
        }
    }

    pub fn parse(body: &'a [u8]) -> Result<Self, UnknownEntryKind> {
        match body.split_first() {
            Some((&CONTROL, rest)) => {
                let kind = stored::Control::decode(rest).ok().and_then(|control| control.kind);
                kind.map(Self::Control).ok_or(UnknownEntryKind { kind: Some(CONTROL) })
            }
            Some((&MOVE, _)) => {
                Move::parse(body).map(Self::Move).ok_or(UnknownEntryKind { kind: Some(MOVE) })
            }
            Some((&BOUNDARY, rest)) => stored::Boundary::decode(rest)
                .map(Self::Boundary)
                .map_err(|_| UnknownEntryKind { kind: Some(BOUNDARY) }),
            Some((&TRANSACTION, _)) => Transaction::parse(body)
                .map(Self::Transaction)
                .ok_or(UnknownEntryKind { kind: Some(TRANSACTION) }),
            Some((&LEASE_BATCH, rest)) => stored::LeaseBatch::decode(rest)
                .map(Self::LeaseBatch)
                .map_err(|_| UnknownEntryKind { kind: Some(LEASE_BATCH) }),
            Some((&DELIVER, _)) => AppendCommand::parse(body).map(Self::Deliver),
            Some((&RELOCATE, _)) => AppendCommand::parse(body).map(Self::Relocate),
            _ => AppendCommand::parse(body).map(Self::Append),
        }
    }
}

pub fn boundary_body(boundary: stored::Boundary) -> Bytes {
    [vec![BOUNDARY], boundary.encode_to_vec()].concat().into()
}

pub fn lease_batch_body(lease_batch: &stored::LeaseBatch) -> Bytes {
    [vec![LEASE_BATCH], lease_batch.encode_to_vec()].concat().into()
}

pub fn control_body(kind: control::Kind) -> Bytes {
    [vec![CONTROL], stored::Control { kind: Some(kind) }.encode_to_vec()].concat().into()
}
