//! Checks an append before it is logged, and turns it into an entry's body.

use std::hash::Hasher;

use bytes::Bytes;
use raftlog_proto::v1::Ack;
use raftlog_proto::{Failure, limits};
use twox_hash::XxHash3_64;

use super::{AdmittedRequest, Broker};
use crate::auth::{Caller, Right};
use crate::env::Instant;
use crate::raft::tracker::Permit;
use crate::shard::ProducerBatch;
use crate::state::batch::{AppendView, RecordView};
use crate::state::command::EntryBuffer;
use crate::types::error::Error;
use crate::types::stage::Stage;

/// In a batch of another protocol, whose clients know of no limit. A request to erase it must still fit.
pub(super) const MAX_KEY_BYTES: usize = 32 << 10;

/// A batch that is fit for the log, from a caller who may append it.
pub struct ValidatedBatch {
    pub(super) body: Bytes,
    pub(super) topic: String,
    pub(super) producer_batch: Option<ProducerBatch>,
    /// The stage after which it is answered.
    pub(super) goal: Stage,
    /// Only the leader's clock can say whether it is too far ahead.
    pub(super) deliver_at_ms: Option<i64>,
    pub(super) is_extended: bool,
    pub(super) permit: Option<Permit>,
    pub(super) arrived: Instant,
}

impl Broker {
    pub fn validate(
        &self,
        caller: &Caller,
        admitted: AdmittedRequest,
    ) -> Result<ValidatedBatch, Error> {
        let is_from_a_node = matches!(caller, Caller::Peer);
        self.validate_from(caller, admitted, is_from_a_node)
    }

    /// Only a request that a node has built may have extensions.
    pub(super) fn validate_from(
        &self,
        caller: &Caller,
        admitted: AdmittedRequest,
        is_from_a_node: bool,
    ) -> Result<ValidatedBatch, Error> {
        let AdmittedRequest { buffer, permit, waited } = admitted;
        let arrived = Instant::now() - waited;
        let request = AppendView::parse(buffer.request())?;
        if !is_from_a_node {
            request.check_public()?;
        }
        let finish =
            if request.is_extended() { EntryBuffer::finish_extended } else { EntryBuffer::finish };
        let goal = check_fields(&request)?;
        let fingerprint = check_records(&request)?;
        self.require(caller, Right::Append(request.topic))?;
        // An answer from the page cache promises that the payload itself is there.
        let producer = request.producer.filter(|_| goal == Stage::Apply);
        Ok(ValidatedBatch {
            producer_batch: producer.map(|it| ProducerBatch {
                producer: it.id.to_owned(),
                sequence: it.sequence,
                epoch: it.epoch,
                fingerprint,
            }),
            topic: request.topic.to_owned(),
            deliver_at_ms: request.deliver_at_ms,
            is_extended: request.is_extended(),
            body: finish(buffer, self.node.env().unix_ms(), fingerprint),
            goal,
            permit,
            arrived,
        })
    }
}

/// Returns the stage after which the request wants its answer.
pub(super) fn check_fields(request: &AppendView<'_>) -> Result<Stage, Error> {
    limits::check_name("topic", request.topic)?;
    // Other protocols' clients fill a batch by its bytes alone.
    if request.topic_id.is_none() || request.record_count == 0 {
        limits::check_record_count(request.record_count)?;
    }
    if let Some(producer) = request.producer {
        limits::check_name("producer.id", producer.id)?;
    }
    let goal = match i32::try_from(request.ack).ok().and_then(|ack| Ack::try_from(ack).ok()) {
        Some(Ack::Unspecified | Ack::Committed) => Stage::Apply,
        Some(Ack::PageCache) => Stage::PageCache,
        None => return Err(Error::unsupported("ack")),
    };
    if request.expected_offset.is_some()
        && (goal != Stage::Apply || request.deliver_at_ms.is_some())
    {
        let problem = "cannot go with ACK_PAGE_CACHE or deliver_at_ms";
        return Err(Failure::invalid("expected_offset", problem).into());
    }
    Ok(goal)
}

/// What each part of a record is hashed under. Fingerprints are stored, so these never change.
#[derive(Clone, Copy)]
enum Part {
    Value = 1,
    Key = 2,
    Tag = 3,
    HeaderName = 4,
    HeaderValue = 5,
}

/// Returns the fingerprint, or 0 if there is no producer to need one. It is taken over the parts
/// and not the encoding, so a retry from another protobuf library is still a retry.
pub(super) fn check_records(request: &AppendView<'_>) -> Result<u64, Failure> {
    let mut hasher = request.producer.map(|_| XxHash3_64::new());
    let mut absorb = |kind: Part, part: &[u8]| {
        if let Some(hasher) = &mut hasher {
            hasher.write(&(part.len() as u32 | (kind as u32) << 24).to_le_bytes());
            hasher.write(part);
        }
    };
    for record in request.records() {
        let mut headers = 0;
        let RecordView { value, key, tag } = RecordView::parse(record, |name, value| {
            headers += limits::header_bytes(name.len(), value.len());
            absorb(Part::HeaderName, name.as_bytes());
            absorb(Part::HeaderValue, value);
        })?;
        let is_extended = request.topic_id.is_some();
        limits::check_record(
            value.len(),
            if is_extended { 0 } else { key.len() },
            tag.len(),
            headers,
        )?;
        limits::check_size("key", key.len(), MAX_KEY_BYTES, "bytes")?;
        for (kind, part) in [(Part::Key, key), (Part::Tag, tag.as_bytes())] {
            if !part.is_empty() {
                absorb(kind, part);
            }
        }
        absorb(Part::Value, value);
    }
    Ok(hasher.map_or(0, |hasher| hasher.finish()))
}
