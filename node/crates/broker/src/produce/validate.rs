//! Checks an append before it is logged, and turns it into an entry's body.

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
use raftlog_state::entry::command::EntryBuffer;
use raftlog_state::{Partition, ShardState};
use twox_hash::XxHash3_64;

use crate::keys::MAX_KEY_BYTES;
use crate::metadata::TopicPin;
use crate::produce::{AdmittedRequest, Appender, PartitionCounts};

/// A batch that is fit for the log, from a caller who may append it.
pub struct ValidatedBatch {
    pub(crate) body: Bytes,
    pub(crate) partition: String,
    pub(crate) producer_batch: Option<ProducerBatch>,
    /// The stage after which it is answered.
    pub(crate) goal: Stage,
    /// Only the leader's clock can say whether it is too far ahead.
    pub(crate) deliver_at_ms: Option<i64>,
    pub(crate) is_extended: bool,
    pub(crate) permit: Option<Permit>,
    pub(crate) arrived: Instant,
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
    pub fn validate(
        &self,
        caller: &Caller,
        admitted: AdmittedRequest,
    ) -> Result<ValidatedBatch, Error> {
        let is_from_a_node = matches!(caller, Caller::Peer);
        self.validate_from(caller, admitted, is_from_a_node)
    }

    /// The same for a client that has named the topic's id. Its batch is refused if the topic has been
    /// deleted, even if another has its name now.
    pub async fn validate_pinned(
        &self,
        caller: &Caller,
        mut admitted: AdmittedRequest,
        pin: TopicPin,
        counts: &PartitionCounts,
    ) -> Result<ValidatedBatch, Error> {
        let is_from_a_node = false;
        let mut checked = self.check(caller, admitted.buffer.request(), is_from_a_node)?;
        self.check_partition_counts(counts, &[&checked.partition]).await?;
        if let TopicPin::Id(id) = pin {
            let partition = self.pinned_partition(&checked.partition, id).await?;
            // Only a node can make a held batch, and the leader tells that by the extensions.
            if !checked.deliver_at_ms.is_some_and(is_held) {
                checked.is_extended = admitted.buffer.tie_to(partition);
            }
        }
        Ok(self.finish(admitted, checked))
    }

    /// The id of the partition of this name, if `pin` is its own id or its topic's.
    async fn pinned_partition(&self, name: &str, pin: PartitionId) -> Result<PartitionId, Error> {
        let find = |state: &ShardState| {
            let partition = state.partition(name)?;
            [partition.id, partition.topic.id.first_partition()]
                .contains(&pin)
                .then_some(partition.id)
        };
        let found = self.router.look_up(Target::Partition(name), find).await?;
        found.ok_or_else(|| Error::TopicDeleted(name.to_owned()))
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
        let is_from_a_node = true;
        self.validate_from(caller, admitted, is_from_a_node)
    }

    /// Only a request that a node has built may have extensions.
    pub(crate) fn validate_from(
        &self,
        caller: &Caller,
        admitted: AdmittedRequest,
        is_from_a_node: bool,
    ) -> Result<ValidatedBatch, Error> {
        let checked = self.check(caller, admitted.buffer.request(), is_from_a_node)?;
        Ok(self.finish(admitted, checked))
    }

    fn check(
        &self,
        caller: &Caller,
        request: &[u8],
        is_from_a_node: bool,
    ) -> Result<Checked, Error> {
        let began = Instant::now();
        let request = AppendView::parse(request)?;
        if !is_from_a_node {
            request.check_public()?;
        }
        let goal = check_fields(&request)?;
        let fingerprint = check_records(&request)?;
        self.node.require(caller, Right::Append(request.topic))?;
        // The Kafka port has measured its batches as Kafka does.
        if request.topic_id.is_none() {
            self.check_topics_limit(&request)?;
        }
        // An answer from the page cache promises that the payload itself is there.
        let producer = request.producer.filter(|_| goal == Stage::Apply);
        Ok(Checked {
            producer_batch: producer.map(|it| ProducerBatch {
                producer: it.id.to_owned(),
                sequence: it.sequence,
                epoch: it.epoch,
                fingerprint,
            }),
            partition: request.topic.to_owned(),
            deliver_at_ms: request.deliver_at_ms,
            is_extended: request.is_extended(),
            fingerprint,
            goal,
            began,
        })
    }

    /// Holds each record to the topic's `max.message.bytes`. Other protocols' clients fill their batches
    /// without knowing of it.
    pub(crate) fn check_topics_limit(&self, request: &AppendView<'_>) -> Result<(), Failure> {
        let limit = |shard: Arc<Shard>| {
            shard.state().partition(request.topic)?.topic.settings.max_batch_bytes
        };
        let Some(limit) = self.router.local(Target::Partition(request.topic)).and_then(limit)
        else {
            return Ok(());
        };
        let largest = request.records().map(<[u8]>::len).max().unwrap_or(0);
        limits::check_size(
            "record",
            largest,
            limit as usize,
            "bytes, by the topic's max.message.bytes",
        )
    }

    fn finish(&self, admitted: AdmittedRequest, checked: Checked) -> ValidatedBatch {
        let AdmittedRequest { buffer, permit, waited } = admitted;
        let Checked {
            partition,
            producer_batch,
            goal,
            deliver_at_ms,
            is_extended,
            fingerprint,
            began,
        } = checked;
        let finish = if is_extended { EntryBuffer::finish_extended } else { EntryBuffer::finish };
        let body = finish(buffer, self.node.env().unix_ms(), fingerprint);
        let arrived = began - waited;
        ValidatedBatch {
            body,
            partition,
            producer_batch,
            goal,
            deliver_at_ms,
            is_extended,
            permit,
            arrived,
        }
    }
}

/// Returns the stage after which the request wants its answer.
pub(crate) fn check_fields(request: &AppendView<'_>) -> Result<Stage, Error> {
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
pub(crate) fn check_records(request: &AppendView<'_>) -> Result<u64, Failure> {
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
