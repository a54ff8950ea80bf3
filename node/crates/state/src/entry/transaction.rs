//! A *transaction*: batches, positions and acknowledgements that take effect all or none. This is its request,
//! and its body if the batches have no headers. `batches.rs` has the other.
//!
//! ```text
//! kind (1) | timestamp (8) | count of batches (4) | batches | stored.Effects
//! batch:  fingerprint (8) | length (4) | AppendRequest
//! ```
//!
//! The index has one item for each partition in an entry. That works because a transaction's batches for
//! one partition get consecutive offsets.

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use raftlog_proto::{Failure, limits};

use crate::entry::append::AppendCommand;
use crate::entry::kind::TRANSACTION;
use crate::entry::request::{AppendView, Fields, Value, malformed, unknown};
use crate::stored::Effects;

const PREFIX_BYTES: usize = 13;
const BATCH_HEADER_BYTES: usize = 12;

pub struct Transaction<'a> {
    pub batches: Vec<AppendCommand<'a>>,
    pub effects: Effects,
}

impl<'a> Transaction<'a> {
    pub fn parse(body: &'a [u8]) -> Option<Self> {
        let (batches, effects) = Self::split(body)?;
        Some(Self { batches, effects: Effects::decode(effects).ok()? })
    }

    /// `None` unless the body is that of a transaction.
    pub fn batches_in(body: &'a [u8]) -> Option<Vec<AppendCommand<'a>>> {
        Self::split(body).map(|(batches, _)| batches)
    }

    /// Returns the batches, and the effects still encoded.
    fn split(body: &'a [u8]) -> Option<(Vec<AppendCommand<'a>>, &'a [u8])> {
        let (mut prefix, mut rest) = body.split_at_checked(PREFIX_BYTES)?;
        if prefix.get_u8() != TRANSACTION {
            return None;
        }
        let timestamp_ms = prefix.get_i64_le();
        let batch_count = prefix.get_u32_le();
        let mut batches = Vec::new();
        for _ in 0..batch_count {
            let mut header = rest.split_off(..BATCH_HEADER_BYTES)?;
            let fingerprint = header.get_u64_le();
            let length = header.get_u32_le() as usize;
            let request = AppendView::parse(rest.split_off(..length)?).ok()?;
            batches.push(AppendCommand { timestamp_ms, fingerprint, request, batch: None });
        }
        Some((batches, rest))
    }

    /// Each batch is an encoded `AppendRequest`, after its fingerprint.
    pub fn body(timestamp_ms: i64, batches: &[(u64, &[u8])], effects: &Effects) -> Bytes {
        let bytes: usize =
            batches.iter().map(|(_, request)| BATCH_HEADER_BYTES + request.len()).sum();
        let mut body = Vec::with_capacity(PREFIX_BYTES + bytes + effects.encoded_len());
        body.put_u8(TRANSACTION);
        body.put_i64_le(timestamp_ms);
        body.put_u32_le(batches.len() as u32);
        for (fingerprint, request) in batches {
            body.put_u64_le(*fingerprint);
            body.put_u32_le(request.len() as u32);
            body.put_slice(request);
        }
        body.extend(effects.encode_to_vec());
        body.into()
    }
}

/// The parts of a `TransactRequest`, each still encoded.
#[derive(Default)]
pub struct TransactView<'a> {
    pub appends: Vec<&'a [u8]>,
    pub positions: Vec<&'a [u8]>,
    pub acks: Vec<&'a [u8]>,
}

impl<'a> TransactView<'a> {
    pub fn parse(encoded: &'a [u8]) -> Result<Self, Failure> {
        let mut view = Self::default();
        for field in Fields::of(encoded) {
            let (name, parts, part) = match field.ok_or_else(|| malformed("request"))? {
                (1, Value::Bytes(part)) => ("appends", &mut view.appends, part),
                (2, Value::Bytes(part)) => ("positions", &mut view.positions, part),
                (3, Value::Bytes(part)) => ("acks", &mut view.acks, part),
                (number, _) => return Err(unknown("request", number)),
            };
            parts.push(part);
            limits::check_size(name, parts.len(), limits::SETTLEMENTS, "or more")?;
        }
        Ok(view)
    }
}
