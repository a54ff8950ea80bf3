//! The values of the layers below that the broker takes and returns.
//!
//! The front ends depend on none of those layers, so this list is all that they can name of them.

pub use raftlog_cluster::router::Consistency;
pub use raftlog_shard::peer_api::{
    Delivery, Empty, GroupAnswer, GroupPhase, GroupRefusal, MemberIdentity, group_request,
};
pub use raftlog_state::dedup::Sent;
pub use raftlog_state::delays::{Due, held_until_asked, is_held};
pub use raftlog_state::entry::batch::{Payload, Summary, kafka as kafka_batch, record_field_bytes};
pub use raftlog_state::entry::records::Records;
pub use raftlog_state::entry::request::{AppendView, MessageId, ProducerView, RecordView};
pub use raftlog_state::entry::system_headers;
pub use raftlog_state::limits::{MAX_KEY_BYTES, MAX_PARTITIONS, MIN_RETAINED_BYTES};
pub use raftlog_state::stored::{
    Action, BatchProducer, Codec, CommittedOffset, Ending, GroupMember, GroupProtocol,
    KafkaSettings, PayloadSummary, SubscriptionSettings, TopicConfigs, TopicSettings,
};
pub use raftlog_state::version::Version;
pub use raftlog_state::{
    GroupPosition, Partition, ROCKETMQ_DEAD_LETTER_PREFIX, Refusal, Topic, kafka_producer_id,
    kafka_producer_name,
};
pub use raftlog_store::queue::{Details, StuckKey};
pub use raftlog_store::read::page::{KafkaBatch, Limits, Page, Query, StoredRecord};
