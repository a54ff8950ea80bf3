//! Checks an append before it is logged, and turns it into an entry's body.
//!
//! The entry holds the client's request as it came, and every replica must be able to apply it. So
//! all that can be wrong with a request by itself is found here. What depends on the order of
//! entries, such as a producer's sequence, is for the state to check.
//!
//! A request that a node has built may have *extensions*: private fields for a partition's id, a
//! producer's epoch and message ids. The state trusts those, so a client may not send them.

use std::hash::Hasher;
use std::sync::Arc;

use bytes::Bytes;
use raftlog_cluster::router::Target;
use raftlog_core::PartitionId;
use raftlog_proto::v1::Ack;
use raftlog_proto::{Failure, limits};
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::budgets::{ClientQuota, Permit, WhenFull};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_runtime::stage::Stage;
use raftlog_shard::{ProducerBatch, Shard};
use raftlog_state::delays::is_held;
use raftlog_state::entry::batch::{AppendView, ProducerView, RecordView};
use raftlog_state::entry::batch_writer::BatchWriter;
use raftlog_state::{Partition, ShardState};
use twox_hash::XxHash3_64;

use crate::keys::MAX_KEY_BYTES;
use crate::metadata::TopicPin;
use crate::produce::Appender;
use crate::produce::admission::AdmittedRequest;
use crate::produce::partition_counts::PartitionCounts;

/// A batch that is fit for the log, from a caller who may append it.
pub struct ValidatedBatch {
    pub(super) body: Bytes,
    pub(super) partition: String,
    pub(super) producer_batch: Option<ProducerBatch>,
    /// The stage after which the batch is answered.
    pub(super) goal: Stage,
    /// Not checked yet: only the leader's clock can say whether the time is too far ahead.
    pub(super) deliver_at_ms: Option<i64>,
    pub(super) is_extended: bool,
    pub(super) permit: Option<Permit>,
    pub(super) arrived: Instant,
}

/// Who has encoded a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Client,
    /// This node or another. Only such a request may have extensions.
    Node,
}

/// What checking a request has found out.
struct Checked {
    partition: String,
    producer_batch: Option<ProducerBatch>,
    goal: Stage,
    deliver_at_ms: Option<i64>,
    is_extended: bool,
    fingerprint: u64,
    began: Instant,
}

impl Appender {
    /// Checks a client's request. If `pin` names a topic's id, the batch is refused once that topic
    /// has been deleted, even if another has its name now.
    pub async fn validate_pinned(
        &self,
        caller: &Caller,
        mut admitted: AdmittedRequest,
        pin: TopicPin,
        counts: &PartitionCounts,
    ) -> Result<ValidatedBatch, Error> {
        let mut checked = self.check(caller, admitted.buffer.request(), Origin::Client)?;
        self.check_partition_counts(counts, &[&checked.partition]).await?;
        if let TopicPin::Id(id) = pin {
            let partition = self.pinned_partition(&checked.partition, id).await?;
            // Only a node may make a held batch, and the leader knows a node's batch by its
            // extensions. So a client's batch that asks to be held gets none.
            if !checked.deliver_at_ms.is_some_and(is_held) {
                checked.is_extended = admitted.buffer.tie_to(partition);
            }
        }
        Ok(self.finish(admitted, checked))
    }

    /// Makes room for records that a port has converted from another protocol, and checks them.
    pub async fn validate_converted(
        &self,
        caller: &Caller,
        quota: &ClientQuota,
        partition: &Partition,
        producer: Option<ProducerView<'_>>,
        records: BatchWriter,
    ) -> Result<ValidatedBatch, Error> {
        let buffer = records.finish(&partition.name, partition.id, producer);
        let admitted = self.admit_built(quota, buffer, WhenFull::Wait).await?;
        self.validate_from(caller, admitted, Origin::Node)
    }

    /// Checks a request that a peer has forwarded, or a client's request that has no conditions.
    pub(crate) fn validate(
        &self,
        caller: &Caller,
        admitted: AdmittedRequest,
    ) -> Result<ValidatedBatch, Error> {
        let origin = if matches!(caller, Caller::Peer) { Origin::Node } else { Origin::Client };
        self.validate_from(caller, admitted, origin)
    }

    pub(super) fn validate_from(
        &self,
        caller: &Caller,
        admitted: AdmittedRequest,
        origin: Origin,
    ) -> Result<ValidatedBatch, Error> {
        let checked = self.check(caller, admitted.buffer.request(), origin)?;
        Ok(self.finish(admitted, checked))
    }

    fn check(&self, caller: &Caller, request: &[u8], origin: Origin) -> Result<Checked, Error> {
        let began = Instant::now();
        let request = AppendView::parse(request)?;
        if origin == Origin::Client {
            request.check_public()?;
        }
        let goal = check_fields(&request)?;
        let fingerprint = check_records(&request)?;
        self.node.require(caller, Right::Append(request.partition))?;
        // The Kafka port has measured its batches as Kafka does.
        if request.partition_id.is_none() {
            self.check_max_message_bytes(&request)?;
        }
        // An answer from the page cache promises that the payload itself is there.
        let producer = request.producer.filter(|_| goal == Stage::Apply);
        Ok(Checked {
            producer_batch: producer.map(|producer| ProducerBatch {
                producer: producer.id.to_owned(),
                sequence: producer.sequence,
                epoch: producer.epoch,
                fingerprint,
            }),
            partition: request.partition.to_owned(),
            deliver_at_ms: request.deliver_at_ms,
            is_extended: request.is_extended(),
            fingerprint,
            goal,
            began,
        })
    }

    /// Holds each record, and not the whole batch, to the topic's `max.message.bytes`. Only Kafka's
    /// clients know of that setting when they fill a batch.
    pub(crate) fn check_max_message_bytes(&self, request: &AppendView<'_>) -> Result<(), Failure> {
        let limit_in = |shard: Arc<Shard>| {
            shard.state().partition(request.partition)?.topic.settings.max_batch_bytes
        };
        let shard = self.router.local(Target::Partition(request.partition));
        let Some(limit) = shard.and_then(limit_in) else { return Ok(()) };
        let largest = request.records().map(<[u8]>::len).max().unwrap_or(0);
        let unit = "bytes, by the topic's max.message.bytes";
        limits::check_size("record", largest, limit as usize, unit)
    }

    /// The id of the partition of this name, if `pin` is its own id or its topic's.
    async fn pinned_partition(&self, name: &str, pin: PartitionId) -> Result<PartitionId, Error> {
        let find = |state: &ShardState| {
            let partition = state.partition(name)?;
            let is_pinned = pin == partition.id || pin == partition.topic.id.first_partition();
            is_pinned.then_some(partition.id)
        };
        let found = self.router.look_up(Target::Partition(name), find).await?;
        found.ok_or_else(|| Error::TopicDeleted(name.to_owned()))
    }

    fn finish(&self, admitted: AdmittedRequest, checked: Checked) -> ValidatedBatch {
        let AdmittedRequest { buffer, permit, waited } = admitted;
        let now_ms = self.node.env().unix_ms();
        let body = if checked.is_extended {
            buffer.finish_extended(now_ms, checked.fingerprint)
        } else {
            buffer.finish(now_ms, checked.fingerprint)
        };
        ValidatedBatch {
            body,
            partition: checked.partition,
            producer_batch: checked.producer_batch,
            goal: checked.goal,
            deliver_at_ms: checked.deliver_at_ms,
            is_extended: checked.is_extended,
            permit,
            arrived: checked.began - waited,
        }
    }
}

/// Checks all but the records. Returns the stage after which the request wants its answer.
pub(crate) fn check_fields(request: &AppendView<'_>) -> Result<Stage, Error> {
    limits::check_name("topic", request.partition)?;
    // Other protocols' clients fill a batch by its bytes alone.
    if request.partition_id.is_none() || request.record_count == 0 {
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
enum RecordPart {
    Value = 1,
    Key = 2,
    Tag = 3,
    HeaderName = 4,
    HeaderValue = 5,
}

/// Checks each record against the limits. Returns the batch's fingerprint, or 0 if there is no
/// producer to need one.
///
/// The fingerprint is taken over the records' parts and not their encoding, so a retry from another
/// protobuf library is still a retry.
pub(crate) fn check_records(request: &AppendView<'_>) -> Result<u64, Failure> {
    let mut hasher = request.producer.map(|_| XxHash3_64::new());
    let mut absorb = |kind: RecordPart, part: &[u8]| {
        if let Some(hasher) = &mut hasher {
            hasher.write(&(part.len() as u32 | (kind as u32) << 24).to_le_bytes());
            hasher.write(part);
        }
    };
    for record in request.records() {
        let mut header_bytes = 0;
        let RecordView { value, key, tag } = RecordView::parse(record, |name, value| {
            header_bytes += limits::header_bytes(name.len(), value.len());
            absorb(RecordPart::HeaderName, name.as_bytes());
            absorb(RecordPart::HeaderValue, value);
        })?;
        // Another protocol's key is held only to the higher limit below.
        let limited_key_bytes = if request.partition_id.is_some() { 0 } else { key.len() };
        limits::check_record(value.len(), limited_key_bytes, tag.len(), header_bytes)?;
        limits::check_size("key", key.len(), MAX_KEY_BYTES, "bytes")?;
        for (kind, part) in [(RecordPart::Key, key), (RecordPart::Tag, tag.as_bytes())] {
            if !part.is_empty() {
                absorb(kind, part);
            }
        }
        absorb(RecordPart::Value, value);
    }
    Ok(hasher.map_or(0, |hasher| hasher.finish()))
}
