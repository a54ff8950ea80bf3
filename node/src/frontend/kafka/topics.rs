//! The requests that create, widen, truncate and delete topics.

use raftlog_core::Offset;

use super::configs::{self, Config};
use super::wire::{ByTopic, partitions, with_items};
use super::{Call, Code, Context, Malformed, Reader, Refusal, Request, Writer};
use crate::broker::{Change, Partition, SettingsChange};
use crate::types::error::Error;
use crate::types::pb::stored::TopicSettings;

const MAX_NAME_BYTES: usize = 249;
const DEFAULT: i32 = -1;
const UP_TO_THE_END: i64 = -1;

/// Kafka's tools expect these names. A topic that exists can be used whatever its name.
pub fn check_new_name(name: &str) -> Result<(), Refusal> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if name.len() <= MAX_NAME_BYTES
        && name.bytes().all(is_allowed)
        && !["", ".", ".."].contains(&name)
    {
        return Ok(());
    }
    let message = "a topic's name has 1 to 249 letters, digits, dots, dashes and underscores";
    Err(Refusal::new(Code::InvalidTopic, message))
}

fn write_outcomes(
    out: &mut Writer,
    outcomes: Vec<(String, Result<(), Refusal>)>,
    message_since: i16,
) {
    out.array(outcomes, |out, (name, outcome)| {
        out.string(&name);
        out.outcome(&outcome, message_since);
    });
}

pub struct CreateTopics {
    topics: Vec<NewTopic>,
    only_validates: bool,
}

struct NewTopic {
    name: String,
    partitions: i32,
    replication_factor: i32,
    configs: Vec<Config>,
}

impl NewTopic {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let (name, partitions, replication_factor) =
            (body.string()?, body.i32()?, body.i16()?.into());
        // Every node has every partition, so only their number counts.
        let placed = body.array(|body| Ok((body.i32()?, body.array(Reader::i32)?)))?.len() as i32;
        let configs = body.array(|body| Config::decode(body, false))?;
        Ok(Self {
            name,
            partitions: if placed > 0 { placed } else { partitions },
            replication_factor,
            configs,
        })
    }

    async fn create(&self, call: &Call, only_validates: bool) -> Result<(), Refusal> {
        let refuse = |error| call.refusal(Context::Admin, error);
        let (name, broker) = (&self.name, &call.broker);
        check_new_name(name)?;
        let partitions = (self.partitions != DEFAULT).then_some(self.partitions.max(0) as u32);
        let settings = SettingsChange { partitions, ..configs::for_new_topic(&self.configs)? };
        broker
            .check_settings(&call.caller, name, settings, TopicSettings::default())
            .map_err(refuse)?;
        let catalog = call.catalog().await.map_err(refuse)?;
        let nodes = catalog.cluster_size() as i32;
        if self.replication_factor != DEFAULT && !(1..=nodes).contains(&self.replication_factor) {
            let message =
                format!("the replication factor must be from 1 to {nodes}, the number of nodes");
            Err(Refusal::new(Code::InvalidReplicationFactor, message))
        } else if catalog.topic(name).is_ok() {
            Err(Refusal::new(Code::TopicAlreadyExists, format!("topic {name:?} exists already")))
        } else if only_validates {
            Ok(())
        } else {
            broker.create_topic(&call.caller, name.clone(), settings).await.map_err(refuse)
        }
    }
}

impl Request for CreateTopics {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let (topics, _timeout_ms) = (body.array(NewTopic::decode)?, body.i32()?);
        Ok(Self { topics, only_validates: body.since(1, Reader::bool)? })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let mut outcomes = Vec::new();
        for topic in self.topics {
            let outcome = topic.create(call, self.only_validates).await;
            outcomes.push((topic.name, outcome));
        }
        out.throttle_time_since(2);
        write_outcomes(out, outcomes, 1);
        Ok(())
    }
}

pub struct CreatePartitions {
    /// With the count that each is to have.
    topics: Vec<(String, u32)>,
    only_validates: bool,
}

async fn widen(call: &Call, name: &str, count: u32, only_validates: bool) -> Result<(), Refusal> {
    let refuse = |error| call.refusal(Context::Admin, error);
    let before =
        call.catalog().await.and_then(|it| Ok(it.topic(name)?.settings)).map_err(refuse)?;
    let settings = SettingsChange { partitions: Some(count), ..SettingsChange::default() };
    call.broker.check_settings(&call.caller, name, settings, before).map_err(refuse)?;
    if count == before.partitions {
        Err(Refusal::new(
            Code::InvalidPartitions,
            format!("topic {name:?} has {count} partitions already"),
        ))
    } else if only_validates {
        Ok(())
    } else {
        call.broker
            .change_topic(&call.caller, name, None, Change::Update(settings))
            .await
            .map_err(refuse)
    }
}

impl Request for CreatePartitions {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let topics = body.array(|body| {
            let (name, count) = (body.string()?, body.amount()?);
            let _placement = body.array(|body| body.array(Reader::i32))?;
            Ok((name, count))
        })?;
        let _timeout_ms = body.i32()?;
        Ok(Self { topics, only_validates: body.bool()? })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let mut outcomes = Vec::new();
        for (name, count) in self.topics {
            let outcome = widen(call, &name, count, self.only_validates).await;
            outcomes.push((name, outcome));
        }
        out.throttle_time_since(0);
        write_outcomes(out, outcomes, 0);
        Ok(())
    }
}

pub struct DeleteTopics(Vec<String>);

impl Request for DeleteTopics {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        body.array(Reader::string).map(Self)
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let mut outcomes = Vec::new();
        for name in self.0 {
            let outcome = call.broker.change_topic(&call.caller, &name, None, Change::Delete).await;
            outcomes.push((name, outcome.map_err(|error| call.refusal(Context::Admin, error))));
        }
        out.throttle_time_since(1);
        let no_version_has_a_message = i16::MAX;
        write_outcomes(out, outcomes, no_version_has_a_message);
        Ok(())
    }
}

/// With the first offset that is to stay in each partition.
pub struct DeleteRecords(ByTopic<i64>);

/// Returns where the partition now begins.
async fn truncate(call: &Call, partition: &Partition, before: i64) -> Result<Offset, Error> {
    let topic = call.catalog().await?.partition(partition)?.clone();
    let before = if before == UP_TO_THE_END { topic.end } else { Offset(before as u64) };
    let change = Change::Truncate { partition: Some(partition.number), before };
    call.broker.change_topic(&call.caller, &partition.topic, None, change).await?;
    Ok(before.max(topic.first))
}

impl Request for DeleteRecords {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        body.by_topic(Reader::i64).map(Self)
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let mut outcomes = Vec::new();
        for (partition, before) in partitions(&self.0) {
            outcomes.push(
                truncate(call, partition, *before)
                    .await
                    .map_err(|error| call.code(Context::Read, error)),
            );
        }
        out.throttle_time_since(0);
        out.by_topic(with_items(self.0, outcomes), |out, _, outcome| {
            out.i64(outcome.map_or(-1, |first| first.0 as i64));
            out.code_of(&outcome);
        });
        Ok(())
    }
}
