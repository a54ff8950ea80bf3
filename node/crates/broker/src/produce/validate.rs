//! Checks an append before it is logged, and turns it into an entry's body.
//!
//! Every replica must be able to apply the entry, and none opens its payload. So all that can be wrong with a
//! request by itself is found here, once, on the node that the client has called. What depends on the order of
//! entries, such as a producer's sequence, is for the state to check.
//!
//! A request that a node has built may have *extensions*: private fields for a partition's id, a
//! producer's epoch and message ids. The state trusts those, so a client may not send them.

use std::sync::Arc;

use bytes::Bytes;
use raftlog_cluster::router::Target;
use raftlog_core::PartitionId;
use raftlog_proto::v1::Ack;
use raftlog_proto::{Failure, limits};
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::budgets::{ClientQuota, WhenFull};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_runtime::stage::Stage;
use raftlog_shard::Shard;
use raftlog_shard::peer_api::ForwardedAppend;
use raftlog_shard::raft::Leader;
use raftlog_state::delays::is_held;
use raftlog_state::entry::append::{AppendCommand, EntryBuffer};
use raftlog_state::entry::batch::Payload;
use raftlog_state::entry::batches::{append_body, only_batch_checked, timestamp_of};
use raftlog_state::entry::request::{AppendView, ProducerView};
use raftlog_state::stored::{BatchHeader, BatchProducer, Codec, PayloadSummary};
use raftlog_state::version::Version;
use raftlog_state::{Partition, ShardState};

use crate::metadata::TopicPin;
use crate::produce::Appender;
use crate::produce::admission::AdmittedRequest;
use crate::produce::batch::{Fields, ValidatedBatch};
use crate::produce::packing::{Summarised, pack};
use crate::produce::partition_counts::PartitionCounts;

/// A Kafka batch whose records the port has checked.
pub struct KafkaPayload {
    pub bytes: Bytes,
    pub summary: PayloadSummary,
    /// As `Summary::finish` returns them.
    pub sums: BatchProducer,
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
    fields: Fields,
    summarised: Summarised,
    began: Instant,
}

impl Appender {
    /// Checks a client's request. If `pin` names a topic's id, the batch is refused once that topic
    /// has been deleted, even if another has its name now.
    pub async fn validate_pinned(
        &self,
        caller: &Caller,
        admitted: AdmittedRequest,
        pin: TopicPin,
        counts: &PartitionCounts,
    ) -> Result<ValidatedBatch, Error> {
        let checked = self.check(caller, admitted.buffer.request(), Origin::Client)?;
        let Fields { partition, deliver_at_ms, .. } = &checked.fields;
        self.check_partition_counts(counts, &[partition]).await?;
        let tied_to = match pin {
            TopicPin::Id(id) => Some(self.pinned_partition(partition, id).await?),
            TopicPin::Any | TopicPin::Present => None,
        };
        // Only a node may make a held batch, and the leader knows a node's batch by its
        // extensions. So a client's batch that asks to be held gets none.
        let tied_to = tied_to.filter(|_| !deliver_at_ms.is_some_and(is_held));
        Ok(self.finish(admitted, checked, tied_to).await)
    }

    /// Makes room for a Kafka batch, which is to be stored as it is.
    pub async fn validate_kafka(
        &self,
        caller: &Caller,
        quota: &ClientQuota,
        partition: &Partition,
        producer: Option<ProducerView<'_>>,
        payload: KafkaPayload,
    ) -> Result<ValidatedBatch, Error> {
        let shard = self.router.local(Target::Partition(&partition.name));
        if shard.is_none_or(|shard| shard.state().version() < Version::THIRD) {
            return Box::pin(self.validate_converted(caller, quota, partition, producer, payload))
                .await;
        }
        self.node.require(caller, Right::Append(&partition.name))?;
        let KafkaPayload { bytes, summary, sums } = payload;
        let arrived = Instant::now();
        let permit = Some(self.reserve_for_batch(Some(quota), bytes.len(), WhenFull::Wait).await?);
        let mut request = AppendView::default();
        request.partition = &partition.name;
        request.partition_id = Some(partition.id.0);
        request.producer = producer;
        let mut append = request.to_header();
        append.producer.iter_mut().for_each(|producer| producer.add_sums(&sums));
        let fields = Fields::of(&request, sums.fingerprint, Stage::Apply);
        let unpacked_bytes = Some(summary.unpacked_bytes as usize);
        let payload = Payload { summary, bytes: bytes[..].into() };
        let body = append_body(append, payload, self.node.env().unix_ms());
        Ok(ValidatedBatch { body, unpacked_bytes, fields, permit, arrived })
    }

    /// Makes room for an append that a peer has forwarded. The peer has checked a batch with a header, so only
    /// its checksum is.
    pub(crate) async fn validate_forwarded(
        &self,
        ForwardedAppend { request, body, is_answered_from_page_cache }: ForwardedAppend,
        when_full: WhenFull,
    ) -> Result<ValidatedBatch, Error> {
        if body.is_empty() {
            let mut admitted = self.admit(None, request.len(), when_full).await?;
            admitted.extend(&request);
            return self.validate_from(&Caller::Peer, admitted, Origin::Node).await;
        }
        let arrived = Instant::now();
        let permit = Some(self.reserve_for_batch(None, body.len(), when_full).await?);
        let batch = only_batch_checked(&body)
            .ok_or_else(|| Failure::invalid("batch", "was damaged between two nodes"))?;
        let command = AppendCommand::of_batch(&batch, timestamp_of(&body));
        let goal = if is_answered_from_page_cache { Stage::PageCache } else { Stage::Apply };
        Ok(ValidatedBatch {
            fields: Fields::of(&command.request, command.fingerprint, goal),
            unpacked_bytes: Some(batch.summary().unpacked_bytes as usize),
            // A slice would keep the connection's whole buffer in the log's cache.
            body: Bytes::copy_from_slice(&body),
            permit,
            arrived,
        })
    }

    pub(super) async fn validate_from(
        &self,
        caller: &Caller,
        admitted: AdmittedRequest,
        origin: Origin,
    ) -> Result<ValidatedBatch, Error> {
        let checked = self.check(caller, admitted.buffer.request(), origin)?;
        Ok(self.finish(admitted, checked, None).await)
    }

    fn check(&self, caller: &Caller, request: &[u8], origin: Origin) -> Result<Checked, Error> {
        let began = Instant::now();
        let request = AppendView::parse(request)?;
        if origin == Origin::Client {
            request.check_public()?;
        }
        let goal = check_fields(&request)?;
        let summarised = Summarised::of(&request)?;
        self.node.require(caller, Right::Append(request.partition))?;
        // The Kafka port has measured its batches as Kafka does.
        if request.partition_id.is_none() {
            self.check_max_message_bytes(&request)?;
        }
        Ok(Checked {
            fields: Fields::of(&request, summarised.fingerprint(), goal),
            summarised,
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

    /// The codec for a batch of the API's records. `None` if the batch is to have no header: the cluster's version
    /// has none, or only the leader can know the topic's settings.
    fn codec_for(&self, partition: &str) -> Option<Codec> {
        let shard = self.router.local(Target::Partition(partition))?;
        let state = shard.state();
        let has_headers = state.version() >= Version::THIRD;
        let of_topic = state.partition(partition).map(|partition| partition.topic.settings.codec());
        drop(state);
        of_topic
            .or_else(|| (shard.leader() == Leader::Local).then_some(Codec::None))
            .filter(|_| has_headers)
    }

    /// With `tied_to`, the state refuses the batch for any other partition of its name.
    async fn finish(
        &self,
        admitted: AdmittedRequest,
        checked: Checked,
        tied_to: Option<PartitionId>,
    ) -> ValidatedBatch {
        let AdmittedRequest { mut buffer, permit, waited } = admitted;
        let Checked { mut fields, mut summarised, began } = checked;
        let now_ms = self.node.env().unix_ms();
        summarised.append.partition_id = tied_to.map(|id| id.0).or(summarised.append.partition_id);
        let (body, unpacked_bytes) = match self.codec_for(&fields.partition) {
            None => {
                fields.is_extended |= tied_to.is_some_and(|id| buffer.tie_to(id));
                let finish = if fields.is_extended {
                    EntryBuffer::finish_extended
                } else {
                    EntryBuffer::finish
                };
                (finish(buffer, now_ms, summarised.fingerprint()), None)
            }
            Some(Codec::None) => {
                let Summarised { append, summary, records } = summarised;
                let header =
                    BatchHeader { payload: Some(summary), append: Some(append), origin: None };
                (buffer.finish_with_header(records, &header, now_ms), Some(0))
            }
            Some(codec) => {
                let bytes = summarised.records.len();
                let build = move || {
                    let (append, payload) = summarised.into_batch(buffer.request(), codec);
                    let unpacked_bytes = payload.summary.unpacked_bytes as usize;
                    (append_body(append, payload, now_ms), Some(unpacked_bytes))
                };
                pack(&self.node.budgets().work, bytes, build).await
            }
        };
        ValidatedBatch { body, unpacked_bytes, fields, permit, arrived: began - waited }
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
