//! An entry's parsed body, and the bodies that consist of one protobuf message.

use bytes::Bytes;
use prost::Message;

use crate::entry::append::AppendCommand;
use crate::entry::batches::{Batches, Purpose};
use crate::entry::kind::{
    APPENDS, ATOMIC_APPENDS, BOUNDARY, CONTROL, DELIVER, DELIVERIES, LEASE_BATCH, MOVE,
    MOVED_BATCHES, RELOCATE, RELOCATIONS, TRANSACTION, UnknownEntryKind,
};
use crate::entry::moves::Move;
use crate::entry::transaction::Transaction;
use crate::stored::{self, control};

/// Any entry but Raft's own.
pub enum Command<'a> {
    Batches(Batches<'a>),
    /// This and the next two hold one batch with no header.
    Append(AppendCommand<'a>),
    Deliver(AppendCommand<'a>),
    Relocate(AppendCommand<'a>),
    Control(control::Kind),
    Move(Move<'a>),
    Boundary(stored::Boundary),
    /// Of batches with no headers.
    Transaction(Transaction<'a>),
    LeaseBatch(stored::LeaseBatch),
}

impl<'a> Command<'a> {
    /// Whether the entry carries a stamp of the retention clock.
    pub fn sets_the_clock(&self) -> bool {
        match self {
            Self::Control(control::Kind::Tick(_)) | Self::LeaseBatch(_) => true,
            _ => self.effects().is_some_and(|effects| effects.clock_ms.is_some()),
        }
    }

    /// What a transaction does beside its appends.
    pub fn effects(&self) -> Option<&stored::Effects> {
        match self {
            Self::Transaction(Transaction { effects, .. })
            | Self::Batches(Batches { purpose: Purpose::Transact(effects), .. }) => Some(effects),
            _ => None,
        }
    }

    /// When the leader took the entry, if it appends or delivers records.
    pub fn timestamp_ms(&self) -> Option<i64> {
        match self {
            Self::Batches(batches) => Some(batches.timestamp_ms),
            Self::Append(append) | Self::Deliver(append) | Self::Relocate(append) => {
                Some(append.timestamp_ms)
            }
            _ => None,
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
            APPENDS | DELIVERIES | RELOCATIONS | ATOMIC_APPENDS => {
                Batches::parse(body).map(Self::Batches)
            }
            MOVE | MOVED_BATCHES => Move::parse(body).map(Self::Move),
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
