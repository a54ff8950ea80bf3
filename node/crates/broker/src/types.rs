//! The values of the layers below that the broker takes and returns.
//!
//! The front ends depend on none of those layers, so this list is all that they can name of them.

pub use raftlog_cluster::router::Consistency;
pub use raftlog_shard::peer_api::{
    Delivery, Empty, GroupAnswer, GroupPhase, GroupRefusal, MemberIdentity, group_request,
};
pub use raftlog_state::dedup::Sent;
pub use raftlog_state::delays::{Due, held_until_asked, is_held};
pub use raftlog_state::entry::batch::{AppendView, MessageId, ProducerView, RecordView};
pub use raftlog_state::entry::batch_writer::BatchWriter;
pub use raftlog_state::event_time::{TIME_HEADER, time_in};
pub use raftlog_state::limits::{MAX_PARTITIONS, MIN_RETAINED_BYTES};
pub use raftlog_state::stored::{
    Action, CommittedOffset, Ending, GroupMember, GroupProtocol, KafkaSettings,
    SubscriptionSettings, TopicConfigs, TopicSettings,
};
pub use raftlog_state::version::Version;
pub use raftlog_state::{
    GroupPosition, Partition, ROCKETMQ_DEAD_LETTER_PREFIX, Refusal, Topic, kafka_producer_id,
    kafka_producer_name,
};
pub use raftlog_store::queue::{Details, StuckKey};
pub use raftlog_store::read::page::{Limits, Page, StoredRecord};
