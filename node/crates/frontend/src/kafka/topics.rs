//! CreateTopics, CreatePartitions, DeleteTopics and DeleteRecords, and Kafka's rules for a topic's name.

use futures_util::future::join_all;
use raftlog_broker::types::TopicSettings;
use raftlog_broker::{Change, SettingsChange, TopicPartition};
use raftlog_core::Offset;
use raftlog_runtime::error::Error;

use crate::kafka::codes::{Code, Context, KafkaError};
use crate::kafka::configs::{self, Edit, may_be_truncated};
use crate::kafka::wire::{ByTopic, Malformed, Reader, Writer, partitions, repeated, with_items};
use crate::kafka::{Call, Request};

const MAX_NAME_BYTES: usize = 249;
/// So many changes of one request share a flush.
const CHANGES_AT_ONCE: usize = 128;
/// A count of partitions or a replication factor that the client leaves to the cluster.
const DEFAULT: i32 = -1;
const UP_TO_THE_END: i64 = -1;
const NO_OFFSET: i64 = -1;
/// Kafka's requests cannot make a change depend on a topic's revision.
const ANY_REVISION: Option<u64> = None;
/// Kafka keeps its own state in these topics. Tools that read them would take an ordinary topic for that state.
const INTERNAL_TOPICS: [&str; 4] =
    ["__consumer_offsets", "__transaction_state", "__share_group_state", "__cluster_metadata"];

pub fn is_internal(name: &str) -> bool {
    INTERNAL_TOPICS.contains(&name)
}

pub fn check_not_internal(name: &str) -> Result<(), KafkaError> {
    if is_internal(name) {
        let message = format!("{name:?} is the name of one of Kafka's internal topics");
        return Err(KafkaError::new(Code::InvalidTopic, message));
    }
    Ok(())
}

pub fn check_new_name(name: &str) -> Result<(), KafkaError> {
    check_not_internal(name)?;
    check_name(name)
}

/// Kafka's tools expect these names. A topic that exists can be used whatever its name.
pub fn check_name(name: &str) -> Result<(), KafkaError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if name.len() <= MAX_NAME_BYTES
        && name.bytes().all(is_allowed)
        && !["", ".", ".."].contains(&name)
    {
        return Ok(());
    }
    let message = "a topic's name has 1 to 249 letters, digits, dots, dashes and underscores";
    Err(KafkaError::new(Code::InvalidTopic, message))
}

/// Makes one change for each topic. A topic that is named twice is not changed.
async fn change_each<'a, T: Sync, F: Future<Output = Result<(), KafkaError>> + Send>(
    topics: &'a [(String, T)],
    change: impl Fn(&'a str, &'a T) -> F + Sync,
) -> Vec<(&'a str, Result<(), KafkaError>)> {
    let repeated = repeated(topics.iter().map(|(name, _)| name));
    let mut outcomes = Vec::new();
    for together in topics.chunks(CHANGES_AT_ONCE) {
        let changes =
            Vec::from_iter(together.iter().map(
                async |(name, details)| match repeated.contains(name) {
                    true => (name.as_str(), Err(KafkaError::named_twice())),
                    false => (name.as_str(), change(name, details).await),
                },
            ));
        outcomes.extend(join_all(changes).await);
    }
    outcomes
}

fn write_outcomes(
    out: &mut Writer,
    outcomes: Vec<(&str, Result<(), KafkaError>)>,
    message_since: i16,
) {
    out.array(outcomes, |out, (name, outcome)| {
        out.string(name);
        out.code_and_message_since(message_since, &outcome);
    });
}

pub struct CreateTopics {
    topics: Vec<(String, NewTopic)>,
    only_validates: bool,
}

struct NewTopic {
    partitions: i32,
    replication_factor: i32,
    /// The partitions for which the client has chosen nodes. Every node has every partition anyway.
    placed: Vec<i32>,
    configs: Vec<Edit>,
}

impl NewTopic {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let partitions = body.i32()?;
        let replication_factor = body.i16()?.into();
        let mut placed = body.array(|body| {
            let number = body.i32()?;
            let _nodes = body.array(Reader::i32)?;
            Ok(number)
        })?;
        placed.sort_unstable();
        let has_operation = false;
        let configs = body.array(|body| Edit::decode(body, has_operation))?;
        Ok(Self { partitions, replication_factor, placed, configs })
    }

    /// `None` asks for the default.
    fn partition_count(&self) -> Result<Option<u32>, KafkaError> {
        let placed = self.placed.len() as i32;
        if placed == 0 {
            Ok((self.partitions != DEFAULT).then_some(self.partitions.max(0) as u32))
        } else if (self.partitions, self.replication_factor) != (DEFAULT, DEFAULT) {
            let message = "with assignments, the partitions and the replication factor must be -1";
            Err(KafkaError::new(Code::InvalidRequest, message))
        } else if !self.placed.iter().copied().eq(0..placed) {
            let message = "the assigned partitions must be numbered from 0, each once";
            Err(KafkaError::new(Code::InvalidReplicaAssignment, message))
        } else {
            Ok(Some(placed as u32))
        }
    }

    async fn create(
        &self,
        call: &Call,
        name: &str,
        only_validates: bool,
    ) -> Result<(), KafkaError> {
        let refuse = |error| call.kafka_error(Context::Admin, error);
        let Call { broker, caller, .. } = call;
        check_new_name(name)?;
        // A caller that may not create the topic hears of that before anything else.
        let no_change = SettingsChange::default();
        broker
            .topics
            .check_settings(caller, name, no_change, TopicSettings::default())
            .map_err(refuse)?;
        let metadata = call.metadata().await.map_err(refuse)?;
        // Programs that create their topics at each start count on this error, whatever else they ask.
        if metadata.topic(name).is_ok() {
            let message = format!("topic {name:?} exists already");
            return Err(KafkaError::new(Code::TopicAlreadyExists, message));
        }
        let (settings, configs) = configs::for_new_topic(call, &self.configs)?;
        let size = SettingsChange { partitions: self.partition_count()?, ..Default::default() };
        let settings =
            broker.topics.check_settings(caller, name, size, settings).map_err(refuse)?;
        let nodes = metadata.cluster_size() as i32;
        if self.replication_factor != DEFAULT && !(1..=nodes).contains(&self.replication_factor) {
            let message =
                format!("the replication factor must be from 1 to {nodes}, the number of nodes");
            Err(KafkaError::new(Code::InvalidReplicationFactor, message))
        } else if only_validates {
            Ok(())
        } else {
            let name = name.to_owned();
            broker.topics.create_checked(caller, name, settings, configs).await.map_err(refuse)
        }
    }
}

impl Request for CreateTopics {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let topics = body.array(|body| Ok((body.string()?, NewTopic::decode(body)?)))?;
        let _timeout_ms = body.i32()?;
        Ok(Self { topics, only_validates: body.since(1, Reader::bool)? })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let outcomes =
            change_each(&self.topics, |name, topic| topic.create(call, name, self.only_validates))
                .await;
        out.throttle_time_since(2);
        let message_since = 1;
        write_outcomes(out, outcomes, message_since);
        Ok(())
    }
}

pub struct CreatePartitions {
    /// With the count of partitions that each topic is to have.
    topics: Vec<(String, u32)>,
    only_validates: bool,
}

async fn add_partitions(
    call: &Call,
    name: &str,
    count: u32,
    only_validates: bool,
) -> Result<(), KafkaError> {
    let refuse = |error| call.kafka_error(Context::Admin, error);
    let Call { broker, caller, .. } = call;
    let before = call.metadata().await.and_then(|metadata| Ok(metadata.topic(name)?.settings));
    let before = before.map_err(refuse)?;
    let settings = SettingsChange { partitions: Some(count), ..SettingsChange::default() };
    broker.topics.check_settings(caller, name, settings, before).map_err(refuse)?;
    if count == before.partitions {
        let message = format!("topic {name:?} has {count} partitions already");
        Err(KafkaError::new(Code::InvalidPartitions, message))
    } else if only_validates {
        Ok(())
    } else {
        let change = Change::Update(settings);
        broker.topics.change(caller, name, ANY_REVISION, change).await.map_err(refuse)
    }
}

impl Request for CreatePartitions {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let topics = body.array(|body| {
            let name = body.string()?;
            let count = body.amount()?;
            let _placement = body.array(|body| body.array(Reader::i32))?;
            Ok((name, count))
        })?;
        let _timeout_ms = body.i32()?;
        Ok(Self { topics, only_validates: body.bool()? })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let outcomes = change_each(&self.topics, |name, count| {
            add_partitions(call, name, *count, self.only_validates)
        })
        .await;
        out.throttle_time_since(0);
        let message_since = 0;
        write_outcomes(out, outcomes, message_since);
        Ok(())
    }
}

pub struct DeleteTopics(Vec<(String, ())>);

async fn delete(call: &Call, name: &str) -> Result<(), KafkaError> {
    let outcome = call.broker.topics.change(&call.caller, name, ANY_REVISION, Change::Delete).await;
    outcome.map_err(|error| call.kafka_error(Context::Admin, error))
}

impl Request for DeleteTopics {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        body.array(|body| Ok((body.string()?, ()))).map(Self)
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let outcomes = change_each(&self.0, |name, ()| delete(call, name)).await;
        out.throttle_time_since(1);
        let no_version_has_a_message = i16::MAX;
        write_outcomes(out, outcomes, no_version_has_a_message);
        Ok(())
    }
}

/// With the first offset that is to stay in each partition.
pub struct DeleteRecords(ByTopic<i64>);

/// Returns where the partition now begins.
async fn truncate(call: &Call, named: &TopicPartition, before: i64) -> Result<Offset, Code> {
    let refuse = |error| call.code(Context::Read, error);
    check_not_internal(&named.topic).map_err(|error| error.code)?;
    let partition =
        call.metadata().await.map_err(refuse)?.partition(named).map_err(refuse)?.clone();
    if !may_be_truncated(call, &partition.topic) {
        return Err(Code::PolicyViolation);
    }
    // Any other negative offset wraps to an offset that is past the end.
    let before = if before == UP_TO_THE_END { partition.end } else { Offset(before as u64) };
    let change = Change::Truncate { partition: Some(named.number), before };
    let Call { broker, caller, .. } = call;
    broker.topics.change(caller, &named.topic, ANY_REVISION, change).await.map_err(refuse)?;
    Ok(before.max(partition.first))
}

impl Request for DeleteRecords {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        body.by_topic(Reader::i64).map(Self)
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let mut outcomes = Vec::new();
        for (partition, before) in partitions(&self.0) {
            outcomes.push(truncate(call, partition, *before).await);
        }
        out.throttle_time_since(0);
        out.by_topic(with_items(self.0, outcomes), |out, _, outcome| {
            out.i64(outcome.map_or(NO_OFFSET, |first| first.0 as i64));
            out.code_of(&outcome);
        });
        Ok(())
    }
}
