//! A batch that is fit for the log, and what the way there needs to know of it.

use bytes::Bytes;
use raftlog_runtime::budgets::Permit;
use raftlog_runtime::env::Instant;
use raftlog_runtime::stage::Stage;
use raftlog_shard::ProducerBatch;
use raftlog_shard::peer_api::ForwardedAppend;
use raftlog_state::entry::append::AppendCommand;
use raftlog_state::entry::request::{AppendView, MessageId};

/// A batch that is fit for the log, from a caller who may append it.
pub struct ValidatedBatch {
    /// An entry with this batch alone.
    pub(super) body: Bytes,
    /// What the payload unpacks to. `None` for a batch with no header.
    pub(super) unpacked_bytes: Option<usize>,
    pub(super) fields: Fields,
    pub(super) permit: Option<Permit>,
    pub(super) arrived: Instant,
}

/// What an append asks for, apart from its records.
pub(super) struct Fields {
    pub partition: String,
    pub producer_batch: Option<ProducerBatch>,
    /// The stage after which the batch is answered.
    pub goal: Stage,
    /// Not checked yet: only the leader's clock can say whether the time is too far ahead.
    pub deliver_at_ms: Option<i64>,
    pub is_extended: bool,
    pub first_message_id: Option<MessageId>,
}

impl Fields {
    pub fn of(request: &AppendView<'_>, fingerprint: u64, goal: Stage) -> Self {
        // An answer from the page cache promises that the payload itself is there.
        let producer = request.producer.filter(|_| goal == Stage::Apply);
        Self {
            partition: request.partition.to_owned(),
            producer_batch: producer.map(|producer| ProducerBatch {
                producer: producer.id.to_owned(),
                sequence: producer.sequence,
                epoch: producer.epoch,
                fingerprint,
            }),
            goal,
            deliver_at_ms: request.deliver_at_ms,
            is_extended: request.is_extended(),
            first_message_id: request.message_ids().next(),
        }
    }
}

impl ValidatedBatch {
    /// A batch with a header goes to the leader as it is, and is not opened again there.
    pub(super) fn to_forwarded(&self) -> ForwardedAppend {
        if self.unpacked_bytes.is_none() {
            return ForwardedAppend {
                request: AppendCommand::request_of(&self.body),
                ..ForwardedAppend::default()
            };
        }
        ForwardedAppend {
            body: self.body.clone(),
            is_answered_from_page_cache: self.fields.goal == Stage::PageCache,
            ..ForwardedAppend::default()
        }
    }
}
