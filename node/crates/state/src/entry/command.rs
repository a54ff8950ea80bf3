//! An entry's parsed body, and the bodies that consist of one protobuf message.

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
    /// Whether the entry carries a stamp of the retention clock.
    pub fn sets_the_clock(&self) -> bool {
        match self {
            Self::Control(control::Kind::Tick(_)) | Self::LeaseBatch(_) => true,
            Self::Transaction(transaction) => transaction.effects.clock_ms.is_some(),
            _ => false,
        }
    }

    pub fn parse(body: &'a [u8]) -> Result<Self, UnknownEntryKind> {
        let Some((&kind, message)) = body.split_first() else {
            return Err(UnknownEntryKind { kind: None });
        };
        let batch = || AppendCommand::parse(body).ok();
        let command = match kind {
            CONTROL => {
                let control = stored::Control::decode(message).ok();
                control.and_then(|control| control.kind).map(Self::Control)
            }
            MOVE => Move::parse(body).map(Self::Move),
            BOUNDARY => stored::Boundary::decode(message).ok().map(Self::Boundary),
            TRANSACTION => Transaction::parse(body).map(Self::Transaction),
            LEASE_BATCH => stored::LeaseBatch::decode(message).ok().map(Self::LeaseBatch),
            DELIVER => batch().map(Self::Deliver),
            RELOCATE => batch().map(Self::Relocate),
            _ => batch().map(Self::Append),
        };
        command.ok_or(UnknownEntryKind { kind: Some(kind) })
    }
}

fn body_of(kind: u8, message: &impl Message) -> Bytes {
    [vec![kind], message.encode_to_vec()].concat().into()
}

pub fn control_body(kind: control::Kind) -> Bytes {
    body_of(CONTROL, &stored::Control { kind: Some(kind) })
}

pub fn boundary_body(boundary: stored::Boundary) -> Bytes {
    body_of(BOUNDARY, &boundary)
}

pub fn lease_batch_body(batch: &stored::LeaseBatch) -> Bytes {
    body_of(LEASE_BATCH, batch)
}
