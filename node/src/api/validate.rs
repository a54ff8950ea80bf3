//! Checks an append before it is logged, and turns it into an entry's body.

use std::hash::Hasher;
use std::time::Instant;

use bytes::Bytes;
use raftlog_proto::v1::Ack;
use raftlog_proto::{Failure, limits};
use twox_hash::XxHash3_64;

use super::admission::Admitted;
use super::failures::unsupported;
use crate::state::batch::{AppendView, RecordView};
use crate::state::command::now_ms;
use crate::types::trace::{Permit, Stage};

/// An append, or a group's position, that is fit for the log.
pub struct ValidatedBatch {
    pub body: Bytes,
    pub topic: String,
    /// The stage after which it is answered.
    pub goal: Stage,
    /// Only the leader's clock can say whether it is too far ahead.
    pub deliver_at_ms: Option<i64>,
    pub permit: Permit,
    pub arrived: Instant,
}

pub fn validate(Admitted { draft, permit, arrived }: Admitted) -> Result<ValidatedBatch, Failure> {
    let request = AppendView::parse(draft.request())?;
    limits::check_name("topic", request.topic)?;
    limits::check_record_count(request.record_count)?;
    if let Some(producer) = request.producer {
        limits::check_name("producer.id", producer.id)?;
    }
    let goal = match i32::try_from(request.ack).ok().and_then(|ack| Ack::try_from(ack).ok()) {
        Some(Ack::Unspecified | Ack::Committed) => Stage::Apply,
        Some(Ack::PageCache) => Stage::PageCache,
        None => return Err(unsupported("ack")),
    };
    if request.expected_offset.is_some()
        && (goal != Stage::Apply || request.deliver_at_ms.is_some())
    {
        return Err(Failure::invalid(
            "expected_offset",
            "cannot go with ACK_PAGE_CACHE or deliver_at_ms",
        ));
    }
    let deliver_at_ms = request.deliver_at_ms;
    let (topic, fingerprint) = (request.topic.to_owned(), check_records(&request)?);
    Ok(ValidatedBatch {
        body: draft.finish(now_ms(), fingerprint),
        topic,
        goal,
        deliver_at_ms,
        permit,
        arrived,
    })
}

/// Returns the fingerprint, or 0 if there is no producer to need one. It is taken over the parts
/// and not the encoding, so a retry from another protobuf library is still a retry.
fn check_records(request: &AppendView<'_>) -> Result<u64, Failure> {
    let mut hasher = request.producer.map(|_| XxHash3_64::new());
    let mut absorb = |kind: u8, part: &[u8]| {
        if let Some(hasher) = &mut hasher {
            hasher.write(&(part.len() as u32 | u32::from(kind) << 24).to_le_bytes());
            hasher.write(part);
        }
    };
    for record in request.records() {
        let mut headers = 0;
        let RecordView { value, key, tag } = RecordView::parse(record, |name, value| {
            headers += limits::header_bytes(name.len(), value.len());
            absorb(4, name.as_bytes());
            absorb(5, value);
        })?;
        limits::check_record(value.len(), key.len(), tag.len(), headers)?;
        for (kind, part) in [(2, key), (3, tag.as_bytes())] {
            if !part.is_empty() {
                absorb(kind, part);
            }
        }
        absorb(1, value);
    }
    Ok(hasher.map_or(0, |hasher| hasher.finish()))
}
